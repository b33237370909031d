"""What `transfer` does between its arguments and its result.

`arguments.py` takes the arguments apart, and gives the key under which their plan is kept.
`fitting.py` fits and places as a restore does, and `planning.py` divides the arrays between the
devices and the host. `recipes.py` has what a device program computes for one array, and
`scheduling.py` says where.
"""
