"""Where each array goes: the rules behind the `to` argument. Nothing here moves data."""

import enum
import math
from collections.abc import Collection, Sequence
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
    free = iter(_choices([one for one in wanted if one.within is None], to))
    choices = [next(free) if one.within is None else _as_saved(one, to) for one in wanted]
    known: dict[Any, tuple[Target, bool]] = {}
    targets, misfits, replicated = [], [], []
    for one, choice in zip(wanted, choices, strict=True):
        key = (id(one.spec), id(one.dtype), id(choice), _template_key(one.template))
        try:
            target, unasked = known.get(key) or known.setdefault(key, placer.place(one, choice))
        except _UnfitError as problem:
            misfits.append((one.path, str(problem)))
            continue
        targets.append(target)
        if unasked:
            replicated.append(one)
    if misfits:
        raise MismatchError(
            f"{count(len(misfits), 'leaf', 'leaves')} cannot be sharded as asked\n"
            f"{text_table([(label(path), problem) for path, problem in misfits], 20)}\n"
            "As to=, pass a Mesh, which replicates what does not divide, or shardings that fit.",
            leaves=tuple(format_path(path) for path, _ in misfits),
        )
    _warn_of_replicas(replicated)
    return targets


def _as_saved(one: Wanted, to: Any) -> Any:
    """Only the JAX arrays of an `Opaque` follow `to`, and only one that suits every shape."""
    follows = one.within == "opaque" and one.spec.kind == "jax"
    return to if follows and isinstance(to, str | jax.Device | Mesh) else None


def _template_key(leaf: Any) -> Any:
    if leaf is None:
        return None
    if isinstance(leaf, jax.core.Tracer):
        return jax.core.Tracer
    sharding = getattr(leaf, "sharding", None)
    special = None if sharding is None else layouts.special_format(leaf)
    return type(leaf), special or sharding, getattr(leaf, "committed", None)


def _choices(wanted: Sequence[Wanted], to: Any) -> list[Any]:
    """Return what `to` says about each array. A function or a tree prefix is resolved here."""
    if to is None or isinstance(to, _SINGLE):
        if isinstance(to, str) and to != "numpy":
            to = find_device(to)
        return [to] * len(wanted)
    given = {
        tuple(map(key_text, path)): child.data if isinstance(child, Value) else None
        for path, child in walk(describe(to, "template", is_array=lambda _: False).root)
        if not isinstance(child, Node) or child.kind == "none"
    }

    def entry(one: Wanted) -> tuple[str, ...] | None:
        keys = tuple(map(key_text, one.path))
        return next((keys[:n] for n in range(len(keys) + 1) if keys[:n] in given), None)

    # NNX's own state, and so a tree of shardings that is made from it, has a shared array once.
    numbered = [one for one in wanted[::-1] if type(one.array) is int]
    by_array = {one.array: found for one in numbered if (found := entry(one)) is not None}

    def choose(one: Wanted) -> Any:
        if (prefix := entry(one)) is None and type(one.array) is int:
            prefix = by_array.get(one.array)
        if prefix is None:
            raise MismatchError(
                f"to is a tree with no entry for {printable(label(one.path))}. "
                "Add one; None leaves the choice to the template or the checkpoint."
            )
        choice = given[prefix]
        if callable(choice) and not isinstance(choice, _SINGLE):
            return choice(format_path(one.path), _abstract(one))
        return choice

    return [choose(one) for one in wanted]


def _abstract(one: Wanted) -> jax.ShapeDtypeStruct:
    spec = one.spec
    return spec.abstract() if spec.prng else jax.ShapeDtypeStruct(spec.shape, one.dtype)


class _UnfitError(Exception):
    """A sharding that was asked for does not suit an array."""


class _Placer:
    def __init__(self, alone: bool, keeps_64_bits: bool) -> None:
        self.alone, self.keeps_64_bits = alone, keeps_64_bits
        self.meshes: dict[tuple[str, int], Mesh | None] = {}

    def place(self, one: Wanted, to: Any) -> tuple[Target, bool]:
        """Return the target, and whether it replicates what might have been sharded."""
        spec, template = one.spec, one.template
        if to is not None and not isinstance(to, _SINGLE):
            raise TypeError(
                'to takes "numpy", a device or its name, a Mesh, a Sharding, a PartitionSpec, '
                f"a Format, or a tree or function of those, not {to!r:.80}"
            )
        if type(template) in NUMBERS:
            return Place.PYTHON_SCALAR, False
        if isinstance(template, np.generic) or (template is None and spec.kind == "scalar"):
            return Place.NUMPY_SCALAR, False
        if isinstance(template, np.ndarray) or not is_numeric(one.dtype) or _is_numpy(to):
            return Place.NUMPY, False
        if to is None and self.keeps_64_bits and _stays_on_host(one):
            return Place.NUMPY_SCALAR if spec.kind == "scalar" else Place.NUMPY, False
        if to is None:
            return self._unasked(one), False
        if isinstance(to, Mesh):
            return _fitted(to, _preferred(one), spec.leaf_shape)
        if isinstance(to, Format):
            return self._in_format(one, to), False
        return _checked(_as_sharding(to), spec.leaf_shape), False

    def _in_format(self, one: Wanted, to: Format) -> Target:
        shape, layout = one.spec.leaf_shape, to.layout
        if not isinstance(layout, DeviceLayout) or one.spec.prng:  # It leaves the order open.
            return self.place(one, to.sharding)[0]
        if len(layout.major_to_minor) != len(shape):
            raise _UnfitError(f"shape {shape} does not have the axes of {layout}")
        return Format(layout, _checked(_as_sharding(to.sharding), shape))

    def _unasked(self, one: Wanted) -> Target:
        spec, template = one.spec, one.template
        if isinstance(template, jax.core.Tracer):
            return Place.UNCOMMITTED
        if isinstance(template, jax.Array):
            if not template.committed:
                return Place.UNCOMMITTED
            return layouts.special_format(template) or template.sharding
        sharding = getattr(template, "sharding", None)
        if sharding is not None and not isinstance(getattr(sharding, "mesh", None), AbstractMesh):
            _checked(sharding, spec.leaf_shape)
            return layouts.special_format(template) or sharding
        if sharding is not None and (mesh := _current_mesh() or self._saved_mesh(spec.layout)):
            return _fitted(mesh, _preferred(one), spec.leaf_shape)[0]
        if spec.kind == "numpy" and template is None:
            return Place.NUMPY
        layout = spec.layout
        if layout is not None and layout.mesh is None:
            return layouts.find_single_device(layout) or Place.UNCOMMITTED
        if layout is not None and (mesh := self._saved_mesh(layout)):
            return _fitted(mesh, _saved(layout), spec.leaf_shape)[0]
        return Place.UNCOMMITTED

    def _saved_mesh(self, layout: Layout | None) -> Mesh | None:
        if layout is None:
            return None
        key = layout.platform, id(layout.mesh)
        if key not in self.meshes:
            self.meshes[key] = layouts.find_mesh(layout, self.alone)
        return self.meshes[key]


def _stays_on_host(one: Wanted) -> bool:
    """Tell whether an array has 64 bits while x64 is off, and nothing has asked for fewer."""
    if on_device(one.dtype) == native(one.dtype):
        return False
    template = one.template
    if template is None or one.dtype.kind in "fc" or template.dtype == one.dtype:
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
    spec: Sequence[Any] | None = None
    memory_kind: str | None = None
    reduced: Collection[str] = ()


def _preferred(one: Wanted) -> _Preference:
    """Return how the template lies on a mesh, or else how the saved array did."""
    sharding = getattr(one.template, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return _Preference() if one.spec.layout is None else _saved(one.spec.layout)
    spec = sharding.spec
    return _Preference(spec.partitions, layouts.special_memory(sharding), spec.reduced)


def _saved(layout: Layout) -> _Preference:
    spec = None if layout.mesh is None else layout.spec
    return _Preference(spec, layout.memory_kind, layout.reduced)


def _fitted(mesh: Mesh, preferred: _Preference, shape: tuple[int, ...]) -> tuple[Sharding, bool]:
    """Put a spec on a mesh by axis name, replicating over the axes that do not suit."""
    spec, memory_kind, reduced = preferred
    free, parts, lost = dict(mesh.shape), [], spec is None
    for entry, length in zip(spec or (), shape, strict=False):
        names = entry if isinstance(entry, tuple) else (entry,) if isinstance(entry, str) else ()
        kept = []
        for name in names:
            if name in free and length % free[name] == 0:
                length //= free.pop(name)
                kept.append(name)
        lost |= len(kept) < len(names)
        parts.append(tuple(kept) if len(kept) > 1 else kept[0] if kept else None)
    reduced = [name for name in reduced if name in free and name in mesh.explicit_axes]
    return layouts.on_mesh(mesh, parts, memory_kind, reduced), lost and math.prod(free.values()) > 1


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
    spec = getattr(sharding, "spec", None)
    try:
        if spec is None or len(spec.partitions) <= len(shape):
            sharding.shard_shape(shape)
            return sharding
    except (ValueError, IndexError):
        pass
    raise _UnfitError(f"shape {shape} does not divide as {sharding if spec is None else spec}")


def _identity(one: Wanted) -> tuple[Any, int]:
    return one.array if type(one.array) is int else one.path, id(one.template)


def _warn_of_replicas(arrays: list[Wanted]) -> None:
    # An array at several paths is one, unless the template has two objects there.
    arrays = list({_identity(one): one for one in arrays}.values())
    total = sum(math.prod(one.spec.shape) * one.dtype.itemsize for one in arrays)
    if total >= LARGE_REPLICA:
        largest = max(arrays, key=lambda one: one.spec.nbytes)
        warn(
            f"{size(total)} ({total:,} bytes) in {count(len(arrays), 'leaf', 'leaves')}, such as "
            f"{printable(label(largest.path))}, will be replicated across the mesh, for want of a "
            "PartitionSpec that fits it. To shard them, pass a sharding for each as to=."
        )
