"""Arrays that have not been read yet, as users hold them.

A `LazyArray` (`lazy_array.py`) is a handle on an `Expression` (`base.py`): an array of an open
source, a cast, an index (`indexing.py`) or a user's function (`functions.py`). An expression does
no I/O. It says which regions of its inputs a region of its own needs, and makes that from them.
An `ExpressionSource` (`evaluation.py`) is a source like any other. It follows those needs down to
the stored arrays, and asks each checkpoint for many of them at once.
"""
