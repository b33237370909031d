"""`Opaque` and `Stateful`: parts of a state that are restored whole, and not leaf by leaf.

The state of one of PyTorch's objects may hold tensors, so their conversion is here too.

So is the whole state of NumPy's random generators, as plain data. A bit generator's own `state`
lacks its seed sequence, from which `spawn` makes new streams.
"""

import functools
import numbers
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import BitGenerator, Generator, SeedSequence

from jaxckpt.errors import UnsupportedError

T = TypeVar("T")

OPAQUE = "jaxckpt:Opaque"
"""The name of the node that an `Opaque`, or the state of a `Stateful`, is stored as."""
TENSOR = "jaxckpt:torch.Tensor"
"""The name of the node that a tensor of PyTorch inside one of those is stored as."""
_METHODS = (("get_state", "set_state"), ("state_dict", "load_state_dict"), ("getstate", "setstate"))
"""The pairs of methods through which an object may give and take its state."""
_SEED_SEQUENCE_KEY = "seed_sequence"
"""The key that we add to a bit generator's state.

NumPy ignores a key that it does not know, so a reader that knows nothing of it still sets the rest.
"""


@jax.tree_util.register_dataclass
@dataclass
class Opaque(Generic[T]):
    """Plain data and arrays that come back as they were saved, whatever the template's holds.

    Use it for a list that grows, or a `None` that becomes a number. Read it as `.value`.

    Examples:
        >>> jaxckpt.save({"losses": jaxckpt.Opaque([0.9, 0.5])}, "ckpt")
        >>> jaxckpt.restore("ckpt", {"losses": jaxckpt.Opaque([])})["losses"].value
        [0.9, 0.5]
    """

    value: T


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Stateful(Generic[T]):
    """Stands in a state for a live object, such as a data loader. To JAX it has no leaves.

    A save copies the object's state. A restore with this in its template sets the state on that
    very object, once all else has been read and checked. Without a template, the state comes back
    as an `Opaque`.

    Attributes:
        obj: Something with `get_state` and `set_state`, or with `state_dict` and
            `load_state_dict`, or a random generator of NumPy or Python, or a `SeedSequence`.
            NumPy's also go on with the streams that they `spawn`.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> jaxckpt.save(jaxckpt.Stateful(rng), "ckpt")
        >>> first = rng.random()
        >>> _ = jaxckpt.restore("ckpt", jaxckpt.Stateful(rng))
        >>> rng.random() == first
        True
    """

    obj: T

    def __post_init__(self) -> None:
        if not has_state(self.obj):
            raise UnsupportedError(
                f"A {type(self.obj).__name__} cannot be Stateful: it needs get_state and "
                "set_state, or state_dict and load_state_dict. Of a Grain dataset, pass "
                "iter(dataset). For plain data, use jaxckpt.Opaque."
            )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stateful) and other.obj is self.obj

    def __hash__(self) -> int:
        return id(self.obj)


class _Accessors(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _accessors(obj: Any) -> _Accessors | None:
    """Return the functions that get and set an object's state, if it has such a pair."""
    if isinstance(obj, np.random.Generator | np.random.BitGenerator | np.random.SeedSequence):
        return _Accessors(
            get=functools.partial(_random_state, obj),
            set=functools.partial(_set_random_state, obj),
        )
    if isinstance(obj, type):  # A class has the methods too, but no state to give.
        return None
    for getter_name, setter_name in _METHODS:
        try:
            getter = getattr(obj, getter_name, None)
            setter = getattr(obj, setter_name, None)
        except KeyError:  # Some mappings look their attributes up among their keys.
            return None
        if callable(getter) and callable(setter):
            return _Accessors(getter, setter)
    return None


def has_state(obj: Any) -> bool:
    """Tell whether an object can be `Stateful`."""
    return _accessors(obj) is not None


def get_state(stateful: Stateful[Any]) -> Any:
    """Ask the live object for its state."""
    accessors = _accessors(stateful.obj)
    assert accessors is not None
    return accessors.get()


def set_state(stateful: Stateful[Any], state: Any) -> None:
    """Give the live object a state."""
    accessors = _accessors(stateful.obj)
    assert accessors is not None
    accessors.set(state)


# --- PyTorch's tensors ---


def is_tensor(thing: Any) -> bool:
    """Tell whether this is one of PyTorch's tensors. Whoever has one has imported PyTorch."""
    return type(thing) is getattr(sys.modules.get("torch"), "Tensor", None)


def tensor_values(tensor: Any) -> np.ndarray:
    """Return a NumPy view of a tensor, which must be on the CPU."""
    torch = sys.modules["torch"]
    try:
        # PyTorch does not exchange bfloat16 with NumPy, so the bits travel as integers.
        if tensor.dtype is torch.bfloat16:
            return tensor.detach().view(torch.int16).numpy().view(jnp.bfloat16)
        return tensor.detach().numpy()
    except (TypeError, RuntimeError) as error:
        raise UnsupportedError(f"it is a tensor that NumPy cannot hold ({error})") from None


def as_tensor(values: Any) -> Any:
    """Return the tensor of `tensor_values`, or None if PyTorch is not imported."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    array = np.array(values)
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


# --- NumPy's random generators ---


def _random_state(source: Generator | BitGenerator | SeedSequence) -> dict[str, Any]:
    """Return all that decides what an object will draw and spawn."""
    if isinstance(source, SeedSequence):
        return {name: _plain_seed(value) for name, value in source.state.items()}
    bits = source.bit_generator if isinstance(source, Generator) else source
    state = dict(bits.state)
    if isinstance(bits.seed_seq, SeedSequence):
        state[_SEED_SEQUENCE_KEY] = _random_state(bits.seed_seq)
    return state


def _set_random_state(
    target: Generator | BitGenerator | SeedSequence, state: dict[str, Any]
) -> None:
    """Give an object what `_random_state` has returned."""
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
        _set_random_state(bits.seed_seq, state[_SEED_SEQUENCE_KEY])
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
