"""What a run's folder holds. Nothing here decides what to save or delete.

Every call that reads a run asks `RunState`, in `state.py`. It compares two witnesses. One is the
folder itself: `listing.py` tells what each entry is, and `steps.py` reads a step's manifest and its
`notes.py`. The other is the hidden folder `.history`: `journal.py` has the `events.py` that say
which steps were durable and which were deleted, `intents.py` the changes that are under way, and
`settings.py` the rules that the run remembers. `losses.py` judges where the two disagree, and
`passed_over.py` puts that in words. `history.py` makes curves and ranks of both.
"""
