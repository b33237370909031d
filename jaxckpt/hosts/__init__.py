"""The other processes of a job under `jax.distributed`.

They agree through the key-value store of JAX's coordination service (`coordination.py`), on which
`meeting.py` builds rounds with a time limit that also pass errors on. Arrays never go that way:
`all_gather.py` and `exchange.py` move their bytes through the devices, once all are known to be
coming.
"""
