"""What every call needs from the process that it runs in. Nothing here knows of checkpoints.

`context.py` holds what the code inside one call shares: the meeting of processes, progress, signs
of life, warnings and the log. `threads.py` runs a call's jobs on a few threads, and holds signal
handlers back where they must not run. `save_queue.py` finishes saves in the background, and
`exit_status.py` sees to it that one which fails is never missed.
"""
