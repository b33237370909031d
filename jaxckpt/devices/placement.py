"""Where each array goes: the rules behind the `to` argument. Nothing here moves data."""

import enum
import math
from collections.abc import Collection, Container, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.experimental.layout import Layout as DeviceLayout
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxckpt.devices import layouts
from jaxckpt.devices.layouts import find_device
from jaxckpt.errors import MismatchError, warn
from jaxckpt.text import count, printable, size, text_table
from jaxckpt.tree.describe import describe
from jaxckpt.tree.dtypes import is_numeric, native, on_device
from jaxckpt.tree.leaf_matching import NUMBERS
from jaxckpt.tree.outline import Layout, Node, Value, walk
from jaxckpt.tree.paths import format_path, key_text, label
from jaxckpt.tree.wanted import Wanted

LARGE_REPLICA = 64_000_000
"""Bytes that may be copied to every device of a mesh, unasked, before that earns a warning."""


class Place(enum.Enum):
    """The destinations that are no sharding."""

    NUMPY = enum.auto()
    NUMPY_SCALAR = enum.auto()
    PYTHON_SCALAR = enum.auto()
    UNCOMMITTED = enum.auto()
    """The default device, in such a way that `jit` may move the array."""


Target = Place | Sharding | Format
_SINGLE = (str, jax.Device, Mesh, Sharding, PartitionSpec, Format)
"""The kinds of `to` that hold for every array, unlike a tree or a function."""
_Keys = tuple[str, ...]


def place(
    wanted: Sequence[Wanted], to: Any, *, alone: bool = False, keeps_64_bits: bool = True
) -> list[Target]:
    """Return the target of each array.

    Args:
        wanted: The arrays.
        to: The argument of `restore`.
        alone: Whether this process restores without the others, so that a saved mesh is looked
            for among its own devices.
        keeps_64_bits: Whether an array that a device would narrow stays on the host, unless `to`
            names a place for it.
    """
    placer = _Placer(alone, keeps_64_bits)
    # `to` speaks of the tree's own leaves, and not of the arrays that lie within another value.
    for_leaves = iter(_choices([leaf for leaf in wanted if leaf.within is None], to))
    choices = [
        next(for_leaves) if leaf.within is None else _inner_choice(leaf, to) for leaf in wanted
    ]
    # Most arrays of a large tree are alike, so each kind is placed only once.
    known: dict[Any, tuple[Target, bool]] = {}
    targets = []
    misfits = []
    replicated = []
    for leaf, choice in zip(wanted, choices, strict=True):
        key = (
            id(leaf.spec),
            id(leaf.dtype),
            id(choice),
            leaf.resized,
            _template_key(leaf.template),
        )
        placed = known.get(key)
        if placed is None:
            try:
                placed = known[key] = placer.place(leaf, choice)
            except _UnfitError as problem:
                misfits.append((leaf.path, str(problem)))
                continue
        target, is_replicated_unasked = placed
        targets.append(target)
        if is_replicated_unasked:
            replicated.append(leaf)
    if misfits:
        raise MismatchError(
            f"{count(len(misfits), 'leaf', 'leaves')} cannot be sharded as asked\n"
            f"{text_table([(label(path), problem) for path, problem in misfits], 20)}\n"
            "As to=, pass a Mesh, which replicates what does not divide, or shardings that fit.",
            leaves=tuple(format_path(path) for path, _ in misfits),
        )
    _warn_of_replicas(replicated)
    return targets


def _inner_choice(leaf: Wanted, to: Any) -> Any:
    """Return what `to` says about an array within another value. None restores it as it was saved.

    Only the JAX arrays of an `Opaque` follow `to`, and only a `to` that suits every shape.
    """
    follows = leaf.within == "opaque" and leaf.spec.kind == "jax"
    return to if follows and isinstance(to, str | jax.Device | Mesh) else None


def _template_key(leaf: Any) -> Any:
    """Return what placement depends on in a leaf of the template, as a key for a dict."""
    if leaf is None:
        return None
    if isinstance(leaf, jax.core.Tracer):
        return jax.core.Tracer
    sharding = getattr(leaf, "sharding", None)
    special = None if sharding is None else special_format(leaf)
    return type(leaf), special or sharding, getattr(leaf, "committed", None)


def _choices(wanted: Sequence[Wanted], to: Any) -> list[Any]:
    """Return what `to` says about each array. A function or a tree prefix is resolved here."""
    if to is None or isinstance(to, _SINGLE):
        if isinstance(to, str) and to != "numpy":
            to = find_device(to)
        return [to] * len(wanted)
    given: dict[_Keys, Any] = {
        tuple(map(key_text, path)): child.data if isinstance(child, Value) else None
        for path, child in walk(describe(to, "template", is_array=lambda _: False).root)
        if not isinstance(child, Node) or child.kind == "none"
    }
    prefixes = [_prefix_in(given, leaf) for leaf in wanted]
    # NNX's own state has a shared array at only one of its paths, and so has a tree of shardings
    # that is made from it. The array's other paths take the entry of that one.
    by_array: dict[int, _Keys] = {}
    for leaf, prefix in zip(wanted, prefixes, strict=True):
        if prefix is not None and type(leaf.array) is int:
            by_array.setdefault(leaf.array, prefix)

    choices = []
    for leaf, prefix in zip(wanted, prefixes, strict=True):
        if prefix is None and type(leaf.array) is int:
            prefix = by_array.get(leaf.array)
        if prefix is None:
            raise MismatchError(
                f"to is a tree with no entry for {printable(label(leaf.path))}. "
                "Add one; None leaves the choice to the template or the checkpoint."
            )
        choice = given[prefix]
        if callable(choice) and not isinstance(choice, _SINGLE):
            choice = choice(format_path(leaf.path), _abstract(leaf))
        choices.append(choice)
    return choices


def _prefix_in(given: Container[_Keys], leaf: Wanted) -> _Keys | None:
    """Return the shortest start of an array's path for which `to` has an entry."""
    keys = tuple(map(key_text, leaf.path))
    for length in range(len(keys) + 1):
        if keys[:length] in given:
            return keys[:length]
    return None


def _abstract(leaf: Wanted) -> jax.ShapeDtypeStruct:
    spec = leaf.result_spec
    return spec.abstract() if spec.prng else jax.ShapeDtypeStruct(spec.shape, leaf.dtype)


class _UnfitError(Exception):
    """A sharding that was asked for does not suit an array."""


class _Placer:
    """Places one array at a time, and remembers the saved meshes that it has looked for."""

    def __init__(self, alone: bool, keeps_64_bits: bool) -> None:
        self.alone = alone
        self.keeps_64_bits = keeps_64_bits
        self.meshes: dict[tuple[str, int], Mesh | None] = {}

    def place(self, leaf: Wanted, to: Any) -> tuple[Target, bool]:
        """Return the target, and whether it replicates what might have been sharded."""
        spec = leaf.result_spec
        template = leaf.template
        if to is not None and not isinstance(to, _SINGLE):
            raise TypeError(
                'to takes "numpy", a device or its name, a Mesh, a Sharding, a PartitionSpec, '
                f"a Format, or a tree or function of those, not {to!r:.80}"
            )
        if type(template) in NUMBERS:
            return Place.PYTHON_SCALAR, False
        if isinstance(template, np.generic) or (template is None and spec.kind == "scalar"):
            return Place.NUMPY_SCALAR, False
        if isinstance(template, np.ndarray) or not is_numeric(leaf.dtype) or _is_numpy(to):
            return Place.NUMPY, False
        if to is None and self.keeps_64_bits and _stays_on_host(leaf):
            on_host = Place.NUMPY_SCALAR if spec.kind == "scalar" else Place.NUMPY
            return on_host, False
        if to is None:
            return self._unasked(leaf), False
        if isinstance(to, Mesh):
            return _fitted(to, _preferred(leaf), spec.leaf_shape)
        if isinstance(to, Format):
            return self._in_format(leaf, to), False
        return _checked(_as_sharding(to), spec.leaf_shape), False

    def _in_format(self, leaf: Wanted, to: Format) -> Target:
        shape = leaf.result_spec.leaf_shape
        layout = to.layout
        # A Format may leave the order in memory open, and a PRNG key takes none.
        if not isinstance(layout, DeviceLayout) or leaf.spec.prng:
            return self.place(leaf, to.sharding)[0]
        if len(layout.major_to_minor) != len(shape):
            raise _UnfitError(f"shape {shape} does not have the axes of {layout}")
        return Format(layout, _checked(_as_sharding(to.sharding), shape))

    def _unasked(self, leaf: Wanted) -> Target:
        """Return the target where `to` is silent: the template's place, or else the saved one."""
        spec = leaf.result_spec
        template = leaf.template
        if isinstance(template, jax.core.Tracer):
            return Place.UNCOMMITTED
        if isinstance(template, jax.Array):
            if not template.committed:
                return Place.UNCOMMITTED
            return special_format(template) or template.sharding
        sharding = getattr(template, "sharding", None)
        if sharding is not None:
            if not isinstance(getattr(sharding, "mesh", None), AbstractMesh):
                _checked(sharding, spec.leaf_shape)
                return special_format(template) or sharding
            # An abstract mesh, as `jax.eval_shape` gives, has axes but no devices.
            mesh = _current_mesh() or self._saved_mesh(spec.layout)
            if mesh is not None:
                return _fitted(mesh, _preferred(leaf), spec.leaf_shape)[0]
        if spec.kind == "numpy" and template is None:
            return Place.NUMPY
        layout = spec.layout
        if layout is None:
            return Place.UNCOMMITTED
        if layout.mesh is None:
            return layouts.find_single_device(layout) or Place.UNCOMMITTED
        mesh = self._saved_mesh(layout)
        if mesh is None:
            return Place.UNCOMMITTED
        return _fitted(mesh, _saved(layout), spec.leaf_shape)[0]

    def _saved_mesh(self, layout: Layout | None) -> Mesh | None:
        if layout is None:
            return None
        key = layout.platform, id(layout.mesh)
        if key not in self.meshes:
            self.meshes[key] = layouts.find_mesh(layout, self.alone)
        return self.meshes[key]


def _stays_on_host(leaf: Wanted) -> bool:
    """Tell whether an array has 64 bits while x64 is off, and nothing has asked for fewer."""
    if on_device(leaf.dtype) == native(leaf.dtype):
        return False
    template = leaf.template
    if template is None or leaf.dtype.kind in "fc" or template.dtype == leaf.dtype:
        return True
    # Integers arrive exactly or not at all, so they may go where a template has its own.
    return isinstance(template, jax.ShapeDtypeStruct) and template.sharding is None


def _is_numpy(to: Any) -> bool:
    return isinstance(to, str) and to == "numpy"


def _current_mesh() -> Mesh | None:
    with jax.core.eval_context():  # JAX does not tell the mesh during a trace.
        mesh = jax.sharding.get_mesh()
    return None if mesh.empty else mesh


class _Preference(NamedTuple):
    """How an array would lie on a mesh, if the mesh has those axes and they divide its shape."""

    spec: Sequence[Any] | None = None
    memory_kind: str | None = None
    reduced: Collection[str] = ()


def _preferred(leaf: Wanted) -> _Preference:
    """Return how the template lies on a mesh, or else how the saved array did."""
    sharding = getattr(leaf.template, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return _Preference() if leaf.spec.layout is None else _saved(leaf.spec.layout)
    spec = sharding.spec
    return _Preference(spec.partitions, layouts.special_memory(sharding), spec.reduced)


def _saved(layout: Layout) -> _Preference:
    spec = None if layout.mesh is None else layout.spec
    return _Preference(spec, layout.memory_kind, layout.reduced)


def _fitted(mesh: Mesh, preferred: _Preference, shape: tuple[int, ...]) -> tuple[Sharding, bool]:
    """Put a spec on a mesh by axis name, replicating over the axes that do not suit.

    Also return whether the array is now replicated where it might have been sharded.
    """
    unused = dict(mesh.shape)
    partitions: list[Any] = []
    has_lost_axes = preferred.spec is None
    for entry, length in zip(preferred.spec or (), shape, strict=False):
        kept = []
        for name in _axis_names(entry):
            if name in unused and length % unused[name] == 0:
                length //= unused.pop(name)
                kept.append(name)
            else:
                has_lost_axes = True
        if not kept:
            partitions.append(None)
        elif len(kept) == 1:
            partitions.append(kept[0])
        else:
            partitions.append(tuple(kept))
    reduced = [name for name in preferred.reduced if name in unused and name in mesh.explicit_axes]
    sharding = layouts.on_mesh(mesh, partitions, preferred.memory_kind, reduced)
    return sharding, has_lost_axes and math.prod(unused.values()) > 1


def _axis_names(entry: Any) -> tuple[str, ...]:
    """Return the mesh axes that one entry of a PartitionSpec names."""
    if isinstance(entry, tuple):
        return entry
    return (entry,) if isinstance(entry, str) else ()


def _as_sharding(to: Any) -> Sharding:
    if isinstance(to, str | jax.Device):
        return layouts.one_device(find_device(to) if isinstance(to, str) else to)
    if isinstance(to, Sharding) and not isinstance(getattr(to, "mesh", None), AbstractMesh):
        return to
    mesh = _current_mesh()
    if mesh is None:
        raise MismatchError(f"to={to} needs a mesh. Call this under jax.set_mesh(mesh).")
    try:
        return NamedSharding(mesh, getattr(to, "spec", to))
    except ValueError as error:
        raise _UnfitError(str(error)) from None


def _checked(sharding: Sharding, shape: tuple[int, ...]) -> Sharding:
    """Return a sharding if it divides a shape evenly, and otherwise raise `_UnfitError`."""
    spec = getattr(sharding, "spec", None)
    if spec is not None and len(spec.partitions) > len(shape):
        raise _UnfitError(f"shape {shape} has fewer axes than {spec}")
    try:
        sharding.shard_shape(shape)
    except (ValueError, IndexError):
        shown = sharding if spec is None else spec
        raise _UnfitError(f"shape {shape} does not divide as {shown}") from None
    return sharding


def _identity(leaf: Wanted) -> tuple[Any, int]:
    saved = leaf.array if type(leaf.array) is int else leaf.path
    return saved, id(leaf.template)


def _warn_of_replicas(arrays: list[Wanted]) -> None:
    # An array at several paths counts once, unless the template has two objects there.
    arrays = list({_identity(leaf): leaf for leaf in arrays}.values())
    total = sum(math.prod(leaf.result_spec.shape) * leaf.dtype.itemsize for leaf in arrays)
    if total >= LARGE_REPLICA:
        largest = max(arrays, key=lambda leaf: leaf.result_spec.nbytes)
        warn(
            f"{size(total)} ({total:,} bytes) in {count(len(arrays), 'leaf', 'leaves')}, such as "
            f"{printable(label(largest.path))}, will be replicated across the mesh, for want of a "
            "PartitionSpec that fits it. To shard them, pass a sharding for each as to=."
        )


def special_format(leaf: Any) -> Format | None:
    """Return an array's sharding and order in memory, unless that is plain row-major order."""
    if leaf.ndim < 2:
        return None
    leaf_format = getattr(leaf, "format", None)
    if leaf_format is None or leaf_format.layout is None:
        return None
    layout = leaf_format.layout
    is_plain = layout.major_to_minor == tuple(range(leaf.ndim)) and not layout.tiling
    return None if is_plain else leaf_format
