"""A checkpoint's leaves as the rows of a listing."""

import math
import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxckpt.sources.base import Source
from jaxckpt.text import count, size
from jaxckpt.tree.encoding import decode_value
from jaxckpt.tree.flat_names import with_either_naming
from jaxckpt.tree.outline import ArraySpec, MeshLayout, Outline, Value, leaves, signature
from jaxckpt.tree.paths import KeyPath, Patterns, Selection, format_path, label
from jaxckpt.tree.rearrange import pruned
from jaxckpt.tree.wanted import TreeChanges


@dataclass(frozen=True, eq=False)
class Leaf:
    """One leaf: an array, which has a `spec` and a number in its outline, or a Python `value`.

    Attributes:
        name: What a legacy library called it.
        tied_to: The earlier path of the same array.
    """

    path: KeyPath
    array: int = -1
    spec: ArraySpec | None = None
    value: Value | None = None
    name: str | None = None
    tied_to: KeyPath | None = None

    @property
    def text(self) -> str:
        """An array's dtype and shape, or a value in short."""
        if self.spec is not None:
            return signature(self.spec.abstract() if self.spec.prng else self.spec)
        return brief(decode_value(self.value.data) if self.value else None)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that a user sees."""
        return () if self.spec is None else self.spec.leaf_shape

    @property
    def sharding(self) -> str:
        """A partition spec such as `P(None,model)`, a device such as `gpu:0`, or nothing."""
        layout = None if self.spec is None else self.spec.layout
        if layout is None:
            return ""
        if layout.mesh is None:
            return f"{layout.platform}:{layout.device}"
        if not any(layout.spec):
            return "replicated"
        axes = [
            f"({','.join(axis)})" if isinstance(axis, tuple) else str(axis) for axis in layout.spec
        ]
        return f"P({','.join(axes)})"

    @property
    def note(self) -> str:
        """Its tie, or else its sharding."""
        return self.sharding if self.tied_to is None else f"tied to {label(self.tied_to)}"


def leaves_of(outline: Outline, metadata: Any = None, *, sort: bool = False) -> list[Leaf]:
    """Return every leaf, in the tree's order. `sort` puts `arr_2` before `arr_10` instead."""
    names = _original_names(metadata)
    children = leaves(outline.root)
    if sort:
        children = sorted(children, key=lambda item: natural_order(item[0]))
    first_paths: dict[int, KeyPath] = {}
    rows = []
    for path, child in children:
        if isinstance(child, Value):
            rows.append(Leaf(path, value=child))
        else:
            name = _name_of(path, names) if names else None
            spec = outline.arrays[child]
            rows.append(Leaf(path, child, spec, name=name, tied_to=first_paths.get(child)))
            first_paths.setdefault(child, path)
    return rows


def natural_order(path: Iterable[object]) -> list[str]:
    """Return what sorts `arr_2` before `arr_10`."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(key)) for key in path]


def selected(source: Source, select: Patterns | None) -> list[Leaf]:
    """Return the leaves that some patterns name, as `restore` reads them, or else all."""
    rows = leaves_of(source.outline, source.facts.metadata, sort=source.facts.is_unordered)
    if select is None:
        return rows

    selection = Selection(select, source.facts.separator)
    root = source.outline.root
    # The result is not needed. This raises what `restore` would for a pattern that names nothing.
    with_either_naming(
        root, source.facts.separator, TreeChanges(), lambda tree, _: pruned(tree, selection)
    )
    return [leaf for leaf in rows if leaf.path in selection]


def with_selected_ties_checked(source: Source, select: Patterns | None) -> Source:
    """Do what `Source.with_ties_checked` does, and read no array that `select` leaves out."""
    if select is None:
        return source.with_ties_checked()
    return source.with_ties_checked(leaf.array for leaf in selected(source, select) if leaf.spec)


def is_legacy(metadata: Any) -> bool:
    """Tell whether metadata is that of a legacy model, or of a checkpoint made from one."""
    return isinstance(metadata, Mapping) and {"library", "names", "history"} <= metadata.keys()


def _original_names(metadata: Any) -> Mapping[Any, Any]:
    names = metadata["names"] if is_legacy(metadata) else None
    return names if isinstance(names, Mapping) else {}


def _name_of(path: KeyPath, names: Mapping[Any, Any]) -> str | None:
    """Return a leaf's legacy name. `keep_state` has put one more key before each path."""
    name = names.get(format_path(path))
    if name is None and path[:1] in (("params",), ("state",)):
        name = names.get(format_path(path[1:]))
    return name if isinstance(name, str) else None


def totals(rows: Iterable[Leaf]) -> tuple[int, int, int]:
    """Return how many arrays, values and bytes some leaves hold. A tied array counts once."""
    specs = {leaf.array: leaf.spec for leaf in rows if leaf.spec}.values()
    values = sum(math.prod(spec.leaf_shape) for spec in specs)
    return len(specs), values, sum(spec.nbytes for spec in specs)


def totals_text(rows: Iterable[Leaf]) -> str:
    """Return the totals, as in `4 arrays, 31 values, 124 B`."""
    arrays, values, nbytes = totals(rows)
    return f"{count(arrays, 'array')}, {count(values, 'value')}, {size(nbytes)}"


def mesh_text(mesh: MeshLayout) -> str:
    """Return a mesh's axes, as in `data=2, model=4`."""
    axes = zip(mesh.names, mesh.shape, strict=False)
    return ", ".join(f"{name}={length}" for name, length in axes)


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to write an int of thousands of digits.
        return f"<{x.bit_length():,}-bit int>" if x.bit_length() > 1000 else super().repr_int(x, 0)

    def repr_instance(self, x: Any, level: int) -> str:
        # The repr of a matrix has several lines, and this is for one line of a table.
        return re.sub(r"\n\s*", " ", super().repr_instance(x, level))


def brief(value: Any) -> str:
    """Return a value's repr, cut short where it is long."""
    short = _Brief()
    short.maxstring = 50
    short.maxother = 50
    short.maxlevel = 3
    return short.repr(value)
