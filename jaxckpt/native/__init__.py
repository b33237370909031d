"""Our own format, which docs/format.md specifies: a folder with a manifest and data files.

Each array is cut into pieces, and each piece into blocks with a checksum. `manifest.py` knows where
every block lies. To save, `plan.py` decides which pieces this process writes, `write.py` puts them
into new files, and `commit.py` publishes the manifest in one step. `reuse.py` links the files of an
earlier checkpoint instead, `many_hosts.py` joins the parts of several processes, and `trim.py`
rewrites a checkpoint with fewer leaves. `read.py` opens a folder as a source, and checks each block
of the ranges that `segments.py` plans. `parts.py` does the same for the pieces that one host keeps
in a run's local tier.
"""
