"""The whole state of NumPy's random generators, as plain data, for a `Stateful` to save and set.

A bit generator's own `state` lacks its seed sequence, from which `spawn` makes new streams.
"""

import numbers
from typing import Any

from numpy.random import BitGenerator, Generator, SeedSequence

_SEED_SEQUENCE_KEY = "seed_sequence"
"""The key that we add to a bit generator's state.

NumPy ignores a key that it does not know, so a reader that knows nothing of it still sets the rest.
"""


def state_of(source: Generator | BitGenerator | SeedSequence) -> dict[str, Any]:
    """Return all that decides what an object will draw and spawn."""
    if isinstance(source, SeedSequence):
        return {name: _plain_seed(value) for name, value in source.state.items()}
    bits = source.bit_generator if isinstance(source, Generator) else source
    state = dict(bits.state)
    if isinstance(bits.seed_seq, SeedSequence):
        state[_SEED_SEQUENCE_KEY] = state_of(bits.seed_seq)
    return state


def put_state(target: Generator | BitGenerator | SeedSequence, state: dict[str, Any]) -> None:
    """Give an object what `state_of` has returned."""
    if isinstance(target, SeedSequence):
        # Its fields are read-only. It must stay the same object, since generators may share it.
        SeedSequence.__init__(target, **state)
        return
    bits = target.bit_generator if isinstance(target, Generator) else target
    numpy_state = {key: value for key, value in state.items() if key != _SEED_SEQUENCE_KEY}
    bits.state = numpy_state
    if _SEED_SEQUENCE_KEY not in state:
        return
    if isinstance(bits.seed_seq, SeedSequence):
        put_state(bits.seed_seq, state[_SEED_SEQUENCE_KEY])
    else:
        # A generator such as `Philox(key=...)` has no seed sequence. The only way to give it one is
        # the method that unpickling uses.
        seeds = SeedSequence(**state[_SEED_SEQUENCE_KEY])
        bits.__setstate__((numpy_state, seeds))  # type: ignore[attr-defined]


def _plain_seed(seed: Any) -> Any:
    """Return a seed, which may be an array, a range or nested lists, as integers and lists."""
    if isinstance(seed, numbers.Integral):
        return int(seed)
    return seed if isinstance(seed, str) else [_plain_seed(part) for part in seed]
