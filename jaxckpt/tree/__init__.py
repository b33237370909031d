"""Pytrees as plain data: their structure, their leaves, and how a saved one fits a template.

Every format describes what it holds as an `Outline` (`outline.py`): a tree of nodes and Python
values in which each array is only a number, with a list of the arrays' shapes and dtypes. To save,
`describe.py` takes a live pytree apart into such a tree and its arrays, and `encoding.py` turns the
tree into plain data for a file. To restore, `fitting.py` applies the caller's `at`, `rename` and
`select` to the saved outline (`rearrange.py`). If the caller gave a template, which is a pytree of
the form that the result should have, `matching.py` then pairs its leaves with the saved ones by
path (`paths.py`), and refuses any that do not fit. The outcome is a list of the arrays to read, and
a way to put the pytree together from them (`rebuild.py`). The other modules each deal with one
special case, such as NNX modules, values that differ by process, a class whose static data has
changed, or a `select` on a live pytree. Nothing here touches a file.
"""
