"""Training runs: numbered checkpoints, which of them to keep, and surviving preemption.

`run.py` is the public class. Its `schedule.py` says when a step is due, and `saver.py` owns the one
save that may be pending. On the caller's thread, `ordering.py` checks that the step may come next.
In the background, `step_save.py` commits it, `remembering.py` stores the rules, and `pruning.py`
carries out the plan of `retention.py`. All that goes is removed by `deleting.py`, and all that the
journal learns passes through `recording.py`. What they know of the folder is a `RunState`.
"""
