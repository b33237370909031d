"""The whole state of NumPy's random generators, as plain data.

A bit generator's own `state` lacks its seed sequence, from which `spawn` makes new streams.
"""

import numbers
from typing import Any

from numpy.random import BitGenerator, Generator, SeedSequence

_SEEDS = "seed_sequence"
"""A bit generator ignores a key that it does not know, so an older jaxckpt still sets the rest."""


def state_of(source: Generator | BitGenerator | SeedSequence) -> dict[str, Any]:
    """Return all that decides what an object will draw and spawn."""
    if isinstance(source, SeedSequence):
        return {name: _plain(value) for name, value in source.state.items()}
    bits = source.bit_generator if isinstance(source, Generator) else source
    state = dict(bits.state)
    if isinstance(bits.seed_seq, SeedSequence):
        state[_SEEDS] = state_of(bits.seed_seq)
    return state


def put_state(target: Generator | BitGenerator | SeedSequence, state: dict[str, Any]) -> None:
    """Give an object what `state_of` has returned."""
    if isinstance(target, SeedSequence):
        # Its fields are read-only. It must stay the same object, since generators may share it.
        SeedSequence.__init__(target, **state)
        return
    bits = target.bit_generator if isinstance(target, Generator) else target
    own = {key: value for key, value in state.items() if key != _SEEDS}
    bits.state = own
    if _SEEDS not in state:
        return
    if isinstance(bits.seed_seq, SeedSequence):
        put_state(bits.seed_seq, state[_SEEDS])
    else:
        # One that was made from a key has no sequence, and takes one only as it does in a pickle.
        seeds = SeedSequence(**state[_SEEDS])
        bits.__setstate__((own, seeds))  # type: ignore[attr-defined]


def _plain(seed: Any) -> Any:
    """Return a seed, which may be an array, a range or nested lists, as integers and lists."""
    if isinstance(seed, numbers.Integral):
        return int(seed)
    return seed if isinstance(seed, str) else [_plain(part) for part in seed]
