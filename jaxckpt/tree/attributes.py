"""Which attribute holds each child of a node without keys, and each item of its static data.

A class may be registered with JAX without keys, so that its children are known only by position.
Such a class may list them in another order in another process, as when it takes their names from a
set. Their positions then mean nothing, and only the attributes tell which is which.

The children and the items of the static data are together called "parts". A part's attribute is
found by identity: it is the one that holds the very object which flattening gave.
"""

import contextlib
import functools
import types
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from jaxckpt.tree.classes import keyed_children
from jaxckpt.tree.outline import Attributes, Names

_LEAF = jax.tree.structure(0)


def has_no_fixed_order(cls: type) -> bool:
    """Tell whether a class's order is known to follow the hash seed, as numpyro's does."""
    return hasattr(cls, "gather_pytree_data_fields")


def are_positions(keys: Sequence[Hashable]) -> bool:
    """Tell whether a node's keys only number its children."""
    return all(type(key) is int and key == position for position, key in enumerate(keys))


def static_items(static: Any) -> Sequence[Any]:
    """Return the items of static data that is a plain sequence. Other data has none."""
    return static if type(static) in (tuple, list) else ()


def attributes_of(node: Any) -> Attributes | None:
    """Return the attributes of a registered node. None means that they would tell nothing."""
    return find_attributes(node, *keyed_children(node))


def find_attributes(
    node: Any, keys: Sequence[Hashable], children: Sequence[Any], static: Any
) -> Attributes | None:
    """Do what `attributes_of` does, for a node that is already flattened."""
    items = static_items(static)
    if not are_positions(keys) or max(len(children), len(items)) < 2:
        return None
    values = _attribute_values(node)
    parts = [*children, *items]
    names = _holder_names(values, parts)

    # Identity says nothing where one object stands in several places, as in `Normal(zeros, zeros)`.
    # For those, a second instance is built from parts that are all distinct.
    value_ids = set(map(id, values.values()))
    ambiguous = [
        position
        for position, part in enumerate(parts)
        if names[position] is None and id(part) in value_ids
    ]
    if ambiguous:
        probed = probe(type(node), static, len(children), for_children=ambiguous[0] < len(children))
        candidates = (*probed.children, *probed.static)
        for position in ambiguous:
            name = candidates[position]
            if name in values and values[name] is parts[position]:
                names[position] = name
    if not any(names):
        return None
    return Attributes(tuple(names[: len(children)]), tuple(names[len(children) :]))


def probe(cls: type, static: Any, count: int, *, for_children: bool = True) -> Attributes:
    """Build an instance from markers, and return the attributes in which they end up.

    Args:
        cls: A class that is registered with JAX.
        static: The real static data of an instance.
        count: The number of its children.
        for_children: Many classes refuse markers as static data. This says whether to try again
            then with the real static data, to learn at least where the children go.
    """
    child_markers = [object() for _ in range(count)]
    static_markers = [object() for _ in static_items(static)]
    markers = [*child_markers, *static_markers]
    names: Names = (None,) * len(markers)
    if static_markers:
        names = _where_they_go(cls, type(static)(static_markers), child_markers, markers)
    child_names = names[:count]
    if for_children and not any(child_names):
        child_names = _where_they_go(cls, static, child_markers, child_markers)
    return Attributes(child_names, names[count:])


def _where_they_go(cls: type, static: Any, children: list[Any], markers: list[Any]) -> Names:
    """Build an instance, and return the attribute that holds each marker."""
    try:
        values = _attribute_values(unflatten(cls, static, children))
    except Exception:  # The class checks what it is given, and may raise anything.
        values = {}
    return tuple(_holder_names(values, markers))


def unflatten(cls: type, static: Any, children: Sequence[Any]) -> Any:
    """Return a registered node, as its class builds one from static data and children."""
    structure = jax.tree_util.PyTreeDef.from_node_data_and_children(
        jax.tree_util.default_registry, (cls, static), [_LEAF] * len(children)
    )
    return structure.unflatten(children)


def places(saved: Names, current: Names) -> list[int]:
    """Return, for each name in `current`, its position in `saved`, which is as long.

    Names that only one side has, and those that are unknown, keep their order.
    """
    positions = {name: position for position, name in enumerate(saved) if name is not None}
    matched = [None if name is None else positions.pop(name, None) for name in current]
    unmatched = iter(sorted(set(range(len(saved))).difference(matched)))
    return [next(unmatched) if position is None else position for position in matched]


def _holder_names(values: dict[str, Any], parts: Sequence[Any]) -> list[str | None]:
    """Return the attribute that holds each part. An object that is several parts gives None."""
    names_by_id = defaultdict(list)
    for name, value in values.items():
        names_by_id[id(value)].append(name)
    counts = Counter(map(id, parts))
    # Of several attributes that hold one part, `min` picks the same in every process.
    return [
        min(names_by_id[id(part)], default=None) if counts[id(part)] == 1 else None
        for part in parts
    ]


def _attribute_values(node: Any) -> dict[str, Any]:
    """Return an object's attributes by name, without running its properties."""
    in_dict = getattr(node, "__dict__", {})
    values = {name: value for name, value in in_dict.items() if type(name) is str}
    for slot in _slots(node.__class__):
        with contextlib.suppress(AttributeError):  # The slot is not set.
            values[slot.__name__] = slot.__get__(node)
    return values


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> list[types.MemberDescriptorType]:
    members = (member for base in cls.__mro__ for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]
