"""The public functions, one module for each, and the steps that several of them share.

A function checks its arguments, opens a `context.Call`, and drives the layers below with straight
code. To read, `opening.py` finds the checkpoint, which `detection.py` may have to recognise among
the formats of `registry.py`, and `assembly.py` puts its arrays on devices. To write, `save.py`
prepares, copies, writes and commits, and leaves other libraries' formats to `export.py`.
`leaves.py` and `statistics.py` serve the reports. When a call fails for a slip in its arguments,
`argument_errors.py` says which, with Orbax's names looked up in `counterparts.py`.
"""
