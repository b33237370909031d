"""The local tier: steps of a run on each host's own disk, and their way back from there.

No host holds a whole step. Each process writes its pieces as a *part*, into a private folder that
`folder.py` lays out, and `writing.py` commits the step once all have. With two copies, `copies.py`
first sends each piece that has no replica to another host. To resume, `inventory.py` has every host
say which parts it holds, and the pure functions of `recovery.py` decide which steps are whole, and
who sends what to whom. `peers.py` then shows such a step as a source, which reads what lies on
other hosts through the devices. When to save, and what to upload, is decided in the package `run`.
"""
