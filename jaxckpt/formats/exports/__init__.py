"""What it takes to write a pytree in a format that knows less of pytrees than ours does.

`leaf_names.py` gives each leaf the name that the format allows, or refuses it before a byte is
written. `embedded_outline.py` keeps the classes, keys and Python values where that format's own
reader does not look, so that `restore` still gives the tree that was saved.
"""
