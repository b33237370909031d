"""Orbax checkpoints. Importing this does not import Orbax, and only writing needs it.

A manager's folder holds steps, a step holds items, and an item is a tree or JSON. `folders.py`
tells these apart, with `handlers.py`, and `incomplete.py` refuses one that is unfinished or has
lost something. `reader.py` opens a step as a join of its items. `trees.py` reads each tree, whose
arrays are Zarr, and `shardings.py` and `records.py` read what Orbax notes beside them.

`writer.py` has Orbax (`library.py`) describe the tree and write the arrays that are on devices,
while `streamed.py` writes the other leaves in bounded memory. On a local disk, `replacing.py` then
gives the finished folder its name. In a bucket, `in_place.py` writes under the final name.
`format.py` has the `FORMAT`.
"""
