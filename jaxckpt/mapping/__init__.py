"""Weight mappings as plain data: from a table and some shapes, what goes where. No I/O.

`table.py` parses the user's table into entries, with `names.py` for names such as
`layers.{l}.weight` and `axes.py` for einops' patterns. `planning.py` matches the entries against a
tree. It returns the new tree (`trees.py`) and how each of its arrays is built, with `numbering.py`
for those that are stacked or unstacked, and reports all faulty entries at once (`problems.py`).
When an array is read, `copies.py` says which stored regions it needs, and `via.py` applies the
entry's function. The reading itself is in `sources/mapped.py`.
"""
