"""Training runs: numbered checkpoints, which of them to keep, and surviving preemption.

`run.py` is the public class. A call of `Run.save` has its numbers checked by `arguments.py`, and
asks `schedule.py` whether it is due: by count, by the clock, or because SIGTERM has come. If so,
`saver.py`, which owns the one save that may be pending, copies the state and queues the work of
`step_save.py`. That checks the step's order with `standing.py`, and writes and commits it. Then
`retention.py`, which has the `keep_` rules and says how to add one, plans which older steps go, and
`pruning.py` records that and deletes them. `feedback.py` tells the user. All that these know of the
folder is a `RunState`, from the package `runfolder`, whose docstring explains the words journal,
intent, first save and hold. On many hosts every process makes the same calls, only process 0 reads
or changes the run's records, and `joint_actions.py` makes all act at the same call.

With a local tier, `tiered_saver.py` takes the saver's place. It begins and ends an attempt with
`local_attempt.py`, writes through the package `localtier`, and queues the work of `uploading.py`.
`local_resuming.py` offers a resume the local steps.

The other methods of `Run` have a file each: `resuming.py`, `reporting.py`, `following.py`,
`trimming.py`, and `editing.py` for `delete` and `rewind`. They find a step with `opening.py`.
`first_state.py` wraps a resume for its `init`. `scanning.py` runs `scan` in chunks of the program
that `compiled_steps.py` makes. Both replace a state's leaves through `live_state.py`.
`display.py` makes the table that a `Run` shows in a notebook.
"""
