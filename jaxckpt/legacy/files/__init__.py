"""The layers of a legacy file: compression, archives, npy, HDF5 and pickles.

Old files are often nested, such as a pickle in a zip in a gzip. `reading.py` recognises each layer
by its content and returns a tree of parts (`parts.py`), reading through streams that enforce the
limits on size (`streams.py`). `unpacking.py` is the way in: it opens a path, and makes one root
object of the parts, with the arrays that a pickle only refers to (`references.py`). `writing.py`
puts the parts together again, for `legacy.rewrite`.
"""
