"""Static data that says what a node's arrays are: names of children, of leaves and of axes.

If a template differs in those, the saved values would fit it and yet get another meaning, as when
an array with the axes `("batch", "time")` is restored as `("time", "batch")`. Such a difference is
a "conflict", and an error. All here works on the settings that `settings.py` makes of static data:
`before` is the saved ones, and `now` is the template's.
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
"""The settings that say where an array's elements lie, by the start of its class's name."""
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
    """Return the path of each leaf of a `PyTreeDef`, as text."""
    tree = treedef.unflatten([object() for _ in range(treedef.num_leaves)])
    return ["/".join(path) for path in _paths_below(tree)]


def _paths_below(node: Any) -> list[tuple[str, ...]]:
    if not jax.tree_util.is_tree_node(type(node)):
        return [()]
    keys, children, static = keyed_children(node)
    if are_positions(keys):
        keys = _child_names(node, static, len(keys)) or keys
    return [
        (str(key), *path)
        for key, child in zip(keys, children, strict=True)
        for path in _paths_below(child)
    ]


def _child_names(node: Any, static: Any, count: int) -> Sequence[Any] | None:
    """Return the names that a node without keys has for its children in another way."""
    if isinstance(static, jax.tree_util.PyTreeDef) and static.num_leaves == count:
        return _leaf_paths(static)
    if isinstance(node, Mapping) and _are_names(static) and len(static) == count:
        return static
    if has_no_fixed_order(type(node)):
        attributes = attributes_of(node)
        if attributes is not None:
            return attributes.children
    return None


def conflicts(
    saved: Node, template: Node, before: Any, now: Any, *, by_position: bool
) -> Iterator[Conflict]:
    """Yield each way in which two nodes' settings give the same arrays other meanings.

    `by_position` says that the children have no names, and are matched only by their order.
    """
    if template.name.startswith(_PENZAI_ARRAYS) and saved.name.startswith(_PENZAI_ARRAYS):
        saved_class = saved.name.removeprefix(_PENZAI_ARRAYS)
        template_class = template.name.removeprefix(_PENZAI_ARRAYS)
        if saved_class != template_class:
            yield Conflict("its axes are laid out as in a", saved_class, template_class)
    if by_position and len(template.keys) > 1 and is_reordering(before, now):
        yield Conflict("its children are in the order", before, now)
        return
    layout_settings = _layout_settings(template.name)
    is_one_array = len(template.children) == 1 and type(template.children[0]) is int
    for name, old, new in _corresponding_settings("", before, now):
        if name in layout_settings and old != new:
            yield Conflict(f"{name} is", old, new)
        elif type(old) is dict and type(new) is dict and TREEDEF in old and TREEDEF in new:
            yield from _other_leaves(old[TREEDEF], new[TREEDEF])
        elif by_position and _are_other_children(old, new, saved, template):
            yield Conflict("its children are", old, new)
        elif is_one_array and _are_other_axes(old, new) and not _SHARDING.search(name):
            yield Conflict(f"{name or 'its static data'} is", tuple(old), tuple(new))


def _layout_settings(class_name: str) -> tuple[str, ...]:
    for prefix, names in _LAYOUTS.items():
        if class_name.startswith(prefix):
            return names
    return ()


def _corresponding_settings(name: str, before: Any, now: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the containers and numbers that stand in the same place in both, parents first."""
    yield name, before, now
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before:
            if key in now and key != TREEDEF:
                yield from _corresponding_settings(
                    f"{name}.{key}" if name else str(key), before[key], now[key]
                )
    elif isinstance(before, tuple) and isinstance(now, tuple):
        for first, second in zip(before, now, strict=False):
            yield from _corresponding_settings(name, first, second)


def _other_leaves(before: Any, now: Any) -> Iterator[Conflict]:
    """Yield a conflict if two `PyTreeDef`s have leaves of other paths at the same positions.

    One may have more leaves at its end. Those displace no others, so an `allow_` argument may let
    them pass.
    """
    if not isinstance(before, tuple) or not isinstance(now, tuple):
        return
    differing = [(old, new) for old, new in zip(before, now, strict=False) if old != new]
    if differing:
        old_paths, new_paths = zip(*differing, strict=True)
        yield Conflict("its leaves are named", old_paths, new_paths)


def _are_other_children(before: Any, now: Any, saved: Node, template: Node) -> bool:
    """Tell whether two settings list the children's names, and would mix the children up."""
    if not _are_names(before) or not _are_names(now):
        return False
    if len(now) != len(template.keys) or len(before) < len(saved.keys):
        return False
    if isinstance(template.live, Mapping) and set(now) == set(template.live):
        # These are surely the keys. Elsewhere they are only likely to be names, so a new one is let
        # pass, and only one that has moved counts.
        return any(old != new for old, new in zip(before, now, strict=False))
    return _has_moved(before, now)


def _are_names(value: Any) -> bool:
    """Tell whether a setting is a tuple of distinct strings."""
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
    if not all(map(_is_labelled, now)):
        return False
    return _is_other_order(list(map(repr, before)), list(map(repr, now)))


def _is_labelled(item: Any) -> bool:
    """Tell whether an item has a name in it, as an axis does and a bare stride does not."""
    return isinstance(item, dict) or (isinstance(item, tuple) and str in map(type, item))


def _has_moved(before: Sequence[Any], now: Sequence[Any]) -> bool:
    """Tell whether a name that both sides have is now at another position."""
    positions = {name: position for position, name in enumerate(before)}
    return any(positions.get(name, position) != position for position, name in enumerate(now))


def is_reordering(before: Any, now: Any) -> bool:
    """Tell whether two settings hold the same numbers and texts in other orders."""
    return _is_other_order(_numbers_and_texts(before), _numbers_and_texts(now))


def _is_other_order(before: list[str], now: list[str]) -> bool:
    return before != now and sorted(before) == sorted(now)


def _numbers_and_texts(value: Any) -> list[str]:
    """Return the `repr` of each key, number and text in some settings, in order."""
    if isinstance(value, Placeholder) or (isinstance(value, dict) and TREEDEF in value):
        return []
    if isinstance(value, dict | tuple):
        items = value.items() if isinstance(value, dict) else value
        return [atom for item in items for atom in _numbers_and_texts(item)]
    return [repr(value)]
