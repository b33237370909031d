"""`to_host` and `to_device`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from jaxckpt.api.assembly import assemble, warn_of_narrowing
from jaxckpt.devices.placement import Place, Target, place
from jaxckpt.errors import UnsupportedError
from jaxckpt.runtime import context
from jaxckpt.sources.expressions.lazy_array import expression_of, source_of
from jaxckpt.text import printable
from jaxckpt.tree.describe import describe
from jaxckpt.tree.dtypes import is_numeric, on_device
from jaxckpt.tree.float_casts import cast_in_range
from jaxckpt.tree.outline import ArraySpec, Value, leaves
from jaxckpt.tree.paths import KeyPath, label
from jaxckpt.tree.rebuild import rebuild_like
from jaxckpt.tree.record import Unread
from jaxckpt.tree.wanted import Wanted

Tree = TypeVar("Tree")
_Move = tuple[Any, Target]
"""An array's number, and where it goes."""


def to_host(tree: Any) -> Any:
    """Return a tree with NumPy arrays in place of JAX and lazy ones. Other leaves pass through.

    As with `jax.device_get`, the arrays may be read-only, and PRNG keys keep their type.

    Examples:
        >>> jaxckpt.to_host(state)["params"]["b"]
        array([0., 0.], dtype=float32)
    """
    return to_device(tree, "numpy")


def to_device(tree: Tree, to: Any = None) -> Tree:
    """Return a tree with its numeric arrays on devices. Other leaves pass through.

    An array that is already in place is not copied, and tied arrays stay tied. The result does not
    change when a NumPy array that has gone to a device does. A lazy array is read straight into
    its shards, and goes where a restore would put it.

    Args:
        tree: Any pytree.
        to: As in `restore`. Left out, NumPy arrays go to the default device and JAX arrays stay.

    Examples:
        >>> jaxckpt.to_device({"x": np.arange(3)}, "cpu")
        {'x': Array([0, 1, 2], dtype=int32)}
    """
    described = describe(
        tree, "template", is_array=lambda leaf: isinstance(leaf, jax.Array | np.ndarray | Unread)
    )
    entries = leaves(described.root)
    wanted = [
        _wanted(path, leaf, described.arrays[leaf])
        for path, leaf in entries
        if isinstance(leaf, int)
    ]
    targets = place(wanted, to, keeps_64_bits=False)
    # A tied array that goes to one target from several paths is one move, and so stays tied.
    moves = [(leaf.array, target) for leaf, target in zip(wanted, targets, strict=True)]
    moved = _move(dict(zip(moves, wanted, strict=True)), described.arrays)
    arrays = (moved[move] for move in moves)
    values = [leaf.data if isinstance(leaf, Value) else next(arrays) for _, leaf in entries]
    return rebuild_like(described.root, values)


def placed_like(
    arrays: Mapping[KeyPath, Any], template: Mapping[KeyPath, Any], to: Any
) -> dict[KeyPath, Any]:
    """Return arrays where a restore into a template's leaves would put them.

    An array for which neither the template nor `to` names a place stays where it is.
    """
    by_id = {id(array): array for array in arrays.values()}
    numbers = {key: number for number, key in enumerate(by_id)}
    wanted = []
    for path, array in arrays.items():
        leaf = _wanted(path, numbers[id(array)], array)
        is_committed = isinstance(array, jax.Array) and array.committed
        if _has_place(template[path]) or not is_committed:
            leaf = leaf._replace(template=template[path])
        wanted.append(leaf)
    placed = dict(arrays)
    moves = {}
    unplaced = (Place.UNCOMMITTED, Place.PYTHON_SCALAR, Place.NUMPY_SCALAR)
    for leaf, target in zip(wanted, place(wanted, to), strict=True):
        if target not in unplaced:
            moves[leaf.path] = ((leaf.array, target), leaf)
    moved = _move(dict(moves.values()), list(by_id.values()))
    for path, (move, _) in moves.items():
        placed[path] = moved[move]
    return placed


def _has_place(leaf: Any) -> bool:
    """Tell whether a leaf names the host, or some devices. An abstract mesh has none."""
    if isinstance(leaf, jax.Array):
        return leaf.committed
    sharding = getattr(leaf, "sharding", None)
    if sharding is None:
        return isinstance(leaf, np.ndarray)
    return not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)


def _move(moves: dict[_Move, Wanted], arrays: list[Any]) -> dict[_Move, Any]:
    """Make each distinct move once. The copies to the host all run at the same time."""
    lazy_moves = {move: leaf for move, leaf in moves.items() if isinstance(arrays[move[0]], Unread)}
    moved = _read(lazy_moves, arrays) if lazy_moves else {}
    downloads = {}
    narrowed = []
    for move, leaf in moves.items():
        if move in lazy_moves:
            continue
        number, target = move
        array = _prepared(arrays[number], leaf, target)
        if leaf.dtype.kind in "fc" and array.dtype.itemsize < leaf.dtype.itemsize:
            narrowed.append(leaf)
        if target is not Place.NUMPY:
            moved[move] = _put(array, target)
        elif isinstance(array, jax.Array):
            downloads[move] = array
        else:
            moved[move] = array
    warn_of_narrowing(narrowed)
    downloaded = jax.device_get(list(downloads.values()))
    return moved | dict(zip(downloads, downloaded, strict=True))


def _read(moves: dict[_Move, Wanted], arrays: list[Any]) -> dict[_Move, Any]:
    """Read lazy arrays to their targets, as a restore does."""
    source = source_of(
        [arrays[number] for number, _ in moves], [leaf.path for leaf in moves.values()]
    )
    wanted = [leaf._replace(array=position) for position, leaf in enumerate(moves.values())]
    with context.Call():
        results = assemble(source, wanted, [target for _, target in moves])
    return dict(zip(moves, results, strict=True))


def _wanted(path: Any, number: int, array: Any) -> Wanted:
    """Describe an array as if it were being restored, which is the form that `place` takes."""
    if isinstance(array, Unread):
        spec = expression_of(array).spec
        if spec.kind == "numpy" and is_numeric(spec.dtype):  # Here it too goes to a device.
            spec = dataclasses.replace(spec, kind="any")
        return Wanted(path, number, spec, spec.dtype, None)
    if isinstance(array, np.ndarray):
        kind: Any = "jax" if is_numeric(array.dtype) else "numpy"
        return Wanted(path, number, ArraySpec(array.shape, array.dtype, kind), array.dtype, None)
    if isinstance(array.dtype, np.dtype):
        spec = ArraySpec(array.shape, array.dtype, "jax")
    else:  # The spec of a PRNG key has one more axis, for its data, whose length is not used here.
        spec = ArraySpec(
            (*array.shape, 1), np.dtype("u4"), "jax", prng=str(jax.random.key_impl(array))
        )
    return Wanted(path, number, spec, spec.dtype, array)


def _prepared(array: Any, leaf: Wanted, target: Target) -> Any:
    """Return an array as it is to be moved, or refuse one that cannot go to the target."""
    if isinstance(array, np.ndarray):
        if target is Place.NUMPY:
            return array
        narrowed = cast_in_range(array, on_device(array.dtype), leaf.path)
        # The device gets a copy, since the caller may go on to change the array. The CPU backend
        # may adopt its memory, and any other backend reads it some time later.
        return array.copy() if narrowed is array else narrowed
    if target is Place.NUMPY and not (array.is_fully_addressable or array.is_fully_replicated):
        raise UnsupportedError(
            f"{printable(label(leaf.path))} has shards on other processes. Gather it first, with "
            "jax.experimental.multihost_utils.process_allgather(x, tiled=True)."
        )
    return array


def _put(array: Any, target: Target) -> Any:
    if isinstance(target, Place):
        return array if isinstance(array, jax.Array) else jax.device_put(array)
    if isinstance(array, jax.Array) and array.committed and array.sharding == target:
        return array
    return jax.device_put(array, target)
