"""What a run's folder holds. Nothing here decides what to save or delete.

A run's folder has two accounts of itself. One is the steps that lie in it (`steps.py`). The other
is the hidden folder `.history` (`journal.py`), which says what should be there. Every call that
reads a run asks a `RunState` (`state.py`), which reads both and judges where they disagree: a step
that was saved and never deleted is lost, and files that a killed job has announced are debris.
`passed_over.py` puts such findings in words, and `history.py` makes curves and ranks of the
metrics. Several processes may work in the folder at once, and nothing is locked.

These words are used here and in the package `run`:

- The *journal* is the record of every save, report and deletion. Each is an *event*, and its *turn*
  is its place in their order.
- An *intent* is an empty file that announces a save, a trim or a deletion until it is complete.
- Every *save* has a unique name, with which its files begin. A step's *first save* is the one that
  first stored its weights. It identifies them, also after a trim has rewritten the step.
- A *hold* is a file in a step's folder by which a follower asks that the step not be deleted yet.
- A step is *pinned* if a keep rule was keeping it when that rule was replaced. It then stays until
  the user deletes it.
"""
