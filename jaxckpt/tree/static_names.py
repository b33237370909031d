"""Static data that says what a node's arrays are: names of children, of leaves and of axes.

If a template differs in those, it would give the saved values another meaning. All here works on
the plain form that `settings.py` makes.
"""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxckpt.tree.attributes import are_positions, attributes_of, has_no_fixed_order
from jaxckpt.tree.classes import keyed_children
from jaxckpt.tree.outline import Node
from jaxckpt.tree.record import Placeholder

TREEDEF = "jaxckpt:PyTreeDef"
"""The only key of the dict that stands for a `PyTreeDef`. Its value has the leaves' paths."""

_PENZAI_ARRAYS = "penzai.core.named_axes:"
_LAYOUTS = {
    "jax.experimental.sparse": ("shape",),
    _PENZAI_ARRAYS: ("data_axis_for_name", "data_axis_for_logical_axis"),
}
"""By the start of a class's name, the numbers that say where its elements lie."""
_SHARDING = re.compile("shard|spec|mesh|partition")
"""A setting of such a name lists the axes of a mesh, and changes with it."""


class Conflict(NamedTuple):
    """What differs, as the start of a sentence, with the saved value and the template's."""

    what: str
    before: Any
    now: Any


def plain_treedef(treedef: Any) -> dict[str, tuple[str, ...]] | None:
    """Return what stands for a `PyTreeDef`, or None if its nodes do not give their keys."""
    try:
        return {TREEDEF: tuple(_leaf_paths(treedef))}
    except Exception:  # One of its classes checks its children.
        return None


def _leaf_paths(treedef: Any) -> list[str]:
    def below(node: Any) -> list[tuple[str, ...]]:
        if not jax.tree_util.is_tree_node(type(node)):
            return [()]
        keys, children, static = keyed_children(node)
        names = _child_names(node, static, len(keys)) if are_positions(keys) else None
        items = zip(names or keys, children, strict=True)
        return [(str(key), *path) for key, child in items for path in below(child)]

    tree = treedef.unflatten([object() for _ in range(treedef.num_leaves)])
    return ["/".join(path) for path in below(tree)]


def _child_names(node: Any, static: Any, count: int) -> Sequence[Any] | None:
    """Return the names that a node without keys has for its children in another way."""
    if isinstance(static, jax.tree_util.PyTreeDef) and static.num_leaves == count:
        return _leaf_paths(static)
    if isinstance(node, Mapping) and _are_names(static) and len(static) == count:
        return static
    if has_no_fixed_order(type(node)) and (found := attributes_of(node)) is not None:
        return found.children
    return None


def conflicts(
    saved: Node, template: Node, before: Any, now: Any, *, by_position: bool
) -> Iterator[Conflict]:
    """Yield each way in which two nodes' settings give the same arrays other meanings.

    `by_position` says that nothing but their order matches the children.
    """
    if template.name.startswith(_PENZAI_ARRAYS) and saved.name.startswith(_PENZAI_ARRAYS):
        classes = [node.name.removeprefix(_PENZAI_ARRAYS) for node in (saved, template)]
        if classes[0] != classes[1]:
            yield Conflict("its axes are laid out as in a", *classes)
    if by_position and len(template.keys) > 1 and is_reordering(before, now):
        yield Conflict("its children are in the order", before, now)
        return
    layouts = [n for start, ns in _LAYOUTS.items() if template.name.startswith(start) for n in ns]
    is_one_array = len(template.children) == 1 and type(template.children[0]) is int
    for name, first, second in _pairs("", before, now):
        if name in layouts and first != second:
            yield Conflict(f"{name} is", first, second)
        elif type(first) is type(second) is dict and TREEDEF in first and TREEDEF in second:
            yield from _other_leaves(first[TREEDEF], second[TREEDEF])
        elif by_position and _are_other_children(first, second, saved, template):
            yield Conflict("its children are", first, second)
        elif is_one_array and _are_other_axes(first, second) and not _SHARDING.search(name):
            yield Conflict(f"{name or 'its static data'} is", tuple(first), tuple(second))


def _pairs(name: str, before: Any, now: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the containers and numbers that stand in the same place in both, parents first."""
    yield name, before, now
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before:
            if key in now and key != TREEDEF:
                yield from _pairs(f"{name}.{key}" if name else str(key), before[key], now[key])
    elif isinstance(before, tuple) and isinstance(now, tuple):
        for first, second in zip(before, now, strict=False):
            yield from _pairs(name, first, second)


def _other_leaves(before: Any, now: Any) -> Iterator[Conflict]:
    """Leaves that only one side has at its end take no other's place, so `allow_` may pass them."""
    if isinstance(before, tuple) and isinstance(now, tuple):
        differing = [pair for pair in zip(before, now, strict=False) if pair[0] != pair[1]]
        if differing:
            yield Conflict("its leaves are named", *zip(*differing, strict=True))


def _are_other_children(before: Any, now: Any, saved: Node, template: Node) -> bool:
    """Tell whether two settings list the children's names, and would mix the children up."""
    if not _are_names(before) or not _are_names(now):
        return False
    if len(now) != len(template.keys) or len(before) < len(saved.keys):
        return False
    if isinstance(template.live, Mapping) and set(now) == set(template.live):
        return any(first != second for first, second in zip(before, now, strict=False))
    return _has_moved(before, now)


def _are_names(value: Any) -> bool:
    is_texts = isinstance(value, tuple) and all(type(item) is str for item in value)
    return is_texts and len(set(value)) == len(value)


def _are_other_axes(before: Any, now: Any) -> bool:
    """Tell whether two settings of one array describe its axes, or its parts, in other orders."""
    if isinstance(now, OrderedDict) and isinstance(before, dict):
        return _has_moved(list(before), list(now))
    if _are_names(before) and _are_names(now):
        return len(before) == len(now) and _has_moved(before, now)
    if not isinstance(before, tuple) or not isinstance(now, tuple):
        return False
    first, second = list(map(repr, before)), list(map(repr, now))
    return all(map(_is_labelled, now)) and first != second and sorted(first) == sorted(second)


def _is_labelled(item: Any) -> bool:
    """Bare numbers, such as strides, are ordinary settings."""
    return isinstance(item, dict) or (isinstance(item, tuple) and str in map(type, item))


def _has_moved(before: Sequence[Any], now: Sequence[Any]) -> bool:
    positions = {name: position for position, name in enumerate(before)}
    return any(positions.get(name, position) != position for position, name in enumerate(now))


def is_reordering(before: Any, now: Any) -> bool:
    """Tell whether two settings hold the same numbers and texts in other orders."""
    first, second = _atoms(before), _atoms(now)
    return first != second and sorted(first) == sorted(second)


def _atoms(value: Any) -> list[str]:
    if isinstance(value, Placeholder) or (isinstance(value, dict) and TREEDEF in value):
        return []
    if isinstance(value, dict | tuple):
        items = value.items() if isinstance(value, dict) else value
        return [atom for item in items for atom in _atoms(item)]
    return [repr(value)]
