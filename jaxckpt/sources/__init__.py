"""Checkpoints that are open for reading, whatever their format.

A `Source` (`base.py`) is an outline of a tree, some `Facts`, and a `read` that returns regions of
the tree's arrays. It never changes once it is made, and no result of `read` lets the caller change
it, so one open checkpoint can be read any number of times. Another library's file becomes a
`TreeSource` of `Lazy` arrays (`lazy.py`), and the user's own state a `LiveSource` (`live.py`).

What changes how a source looks is a `SourceView`, which reads nothing until it is read itself: a
part in another dtype (`views.py`), the result of a weight mapping (`mapped.py`), the same source
with its reads shared out among hosts (`read_once.py`), or every host's shards as process 0 sees
them (`gathered.py`). `views.fit_source` decides which arrays a restore needs, and returns the
source to read them from. `expressions/` has the arrays that users hold unread.
"""
