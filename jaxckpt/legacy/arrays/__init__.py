"""The arrays in a legacy file, and the paths that lead to them.

A pickle is a graph, in which many routes may lead to one array. `object_paths.py` picks the most
natural route to each object, and `graphs.py` finds the variables inside Theano's symbolic graphs.
The `Inventory` lists each array once, with its route. The adapters then claim each entry as a
parameter, as state or as left out, and `tree_builder.py` makes nested dicts and lists of them.
"""
