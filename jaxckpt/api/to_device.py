"""`to_host` and `to_device`."""

from typing import Any, TypeVar

import jax
import numpy as np

from jaxckpt.api.assembly import warn_of_narrowing
from jaxckpt.devices.placement import Place, Target, place
from jaxckpt.errors import UnsupportedError
from jaxckpt.text import printable
from jaxckpt.tree.describe import describe
from jaxckpt.tree.dtypes import is_numeric, on_device
from jaxckpt.tree.float_casts import cast_in_range
from jaxckpt.tree.outline import ArraySpec, Value, leaves
from jaxckpt.tree.paths import label
from jaxckpt.tree.rebuild import rebuild_like
from jaxckpt.tree.wanted import Wanted

Tree = TypeVar("Tree")
_Move = tuple[Any, Target]
"""An array's number, and where it goes."""


def to_host(tree: Any) -> Any:
    """Return a tree with NumPy arrays in place of JAX arrays. Other leaves pass through.

    As with `jax.device_get`, the arrays may be read-only, and PRNG keys keep their type.

    Examples:
        >>> jaxckpt.to_host(state)["params"]["b"]
        array([0., 0.], dtype=float32)
    """
    return to_device(tree, "numpy")


def to_device(tree: Tree, to: Any = None) -> Tree:
    """Return a tree with its numeric arrays on devices. Other leaves pass through.

    An array that is already in place is not copied, and tied arrays stay tied. The result does not
    change when a NumPy array that has gone to a device does.

    Args:
        tree: Any pytree.
        to: As in `restore`. Left out, NumPy arrays go to the default device and JAX arrays stay.

    Examples:
        >>> jaxckpt.to_device({"x": np.arange(3)}, "cpu")
        {'x': Array([0, 1, 2], dtype=int32)}
    """
    found = describe(
        tree, "template", is_array=lambda leaf: isinstance(leaf, jax.Array | np.ndarray)
    )
    entries = leaves(found.root)
    wanted = [_wanted(path, n, found.arrays[n]) for path, n in entries if isinstance(n, int)]
    targets = place(wanted, to, keeps_64_bits=False)
    moves = [(one.array, target) for one, target in zip(wanted, targets, strict=True)]
    moved = _move(dict(zip(moves, wanted, strict=True)), found.arrays)
    results = map(moved.__getitem__, moves)
    return rebuild_like(
        found.root, [v.data if isinstance(v, Value) else next(results) for _, v in entries]
    )


def _move(moves: dict[_Move, Wanted], arrays: list[Any]) -> dict[_Move, Any]:
    """Make each distinct move once. The copies to the host all run at the same time."""
    moved, downloads, narrowed = {}, {}, []
    for move, one in moves.items():
        number, target = move
        array = _prepared(arrays[number], one, target)
        if one.dtype.kind in "fc" and array.dtype.itemsize < one.dtype.itemsize:
            narrowed.append(one)
        if target is not Place.NUMPY:
            moved[move] = _put(array, target)
        elif isinstance(array, jax.Array):
            downloads[move] = array
        else:
            moved[move] = array
    warn_of_narrowing(narrowed)
    return moved | dict(zip(downloads, jax.device_get(list(downloads.values())), strict=True))


def _wanted(path: Any, number: int, array: Any) -> Wanted:
    if isinstance(array, np.ndarray):
        kind: Any = "jax" if is_numeric(array.dtype) else "numpy"
        return Wanted(path, number, ArraySpec(array.shape, array.dtype, kind), array.dtype, None)
    if isinstance(array.dtype, np.dtype):
        spec = ArraySpec(array.shape, array.dtype, "jax")
    else:
        spec = ArraySpec(
            (*array.shape, 1), np.dtype("u4"), "jax", prng=str(jax.random.key_impl(array))
        )
    return Wanted(path, number, spec, spec.dtype, array)


def _prepared(array: Any, one: Wanted, target: Target) -> Any:
    where = printable(label(one.path))
    if isinstance(array, np.ndarray):
        if target is Place.NUMPY:
            return array
        # The CPU backend may adopt the caller's memory, and any other reads it some time later.
        narrowed = cast_in_range(array, on_device(array.dtype), one.path)
        return array.copy() if narrowed is array else narrowed
    if target is Place.NUMPY and not (array.is_fully_addressable or array.is_fully_replicated):
        raise UnsupportedError(
            f"{where} has shards on other processes. Gather it first, with "
            "jax.experimental.multihost_utils.process_allgather(x, tiled=True)."
        )
    return array


def _put(array: Any, target: Target) -> Any:
    if isinstance(target, Place):
        return array if isinstance(array, jax.Array) else jax.device_put(array)
    if isinstance(array, jax.Array) and array.committed and array.sharding == target:
        return array
    return jax.device_put(array, target)
