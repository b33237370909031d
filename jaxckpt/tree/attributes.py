"""Which attribute holds each child of a node without keys, and each item of its static data.

Such a class may list them in another order in another process, as when it takes their names from a
set. Their positions then mean nothing, and the attributes tell which is which.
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
    held, parts = _held(node), [*children, *items]
    names = _holders(held, parts)
    # One object may stand in several places, as in `Normal(zeros, zeros)`.
    held_ids = set(map(id, held.values()))
    unclear = [n for n, part in enumerate(parts) if names[n] is None and id(part) in held_ids]
    if unclear:
        probed = probe(type(node), static, len(children), for_children=unclear[0] < len(children))
        candidates = (*probed.children, *probed.static)
        for position in unclear:
            name = candidates[position]
            if name in held and held[name] is parts[position]:
                names[position] = name
    if not any(names):
        return None
    return Attributes(tuple(names[: len(children)]), tuple(names[len(children) :]))


def probe(cls: type, static: Any, count: int, *, for_children: bool = True) -> Attributes:
    """Build a node from markers, and return the attributes in which they end up.

    Many classes refuse markers for static data. `for_children` then tries again with the real.
    """
    children = [object() for _ in range(count)]
    items = [object() for _ in static_items(static)]
    names: Names = (None,) * (count + len(items))
    if items:
        names = _where_they_go(cls, type(static)(items), children, [*children, *items])
    if for_children and not any(names[:count]):
        return Attributes(_where_they_go(cls, static, children, children), names[count:])
    return Attributes(names[:count], names[count:])


def _where_they_go(cls: type, static: Any, children: list[Any], markers: list[Any]) -> Names:
    try:
        held = _held(unflatten(cls, static, children))
    except Exception:  # The class checks what it is given.
        held = {}
    return tuple(_holders(held, markers))


def unflatten(cls: type, static: Any, children: Sequence[Any]) -> Any:
    """Return a registered node, as its class builds one from static data and children."""
    structure = jax.tree_util.PyTreeDef.from_node_data_and_children(
        jax.tree_util.default_registry, (cls, static), [_LEAF] * len(children)
    )
    return structure.unflatten(children)


def places(saved: Names, own: Names) -> list[int]:
    """Return, for each of `own`, its position in `saved`, which is as long.

    Names that only one side has, and those that are unknown, keep their order.
    """
    positions = {name: position for position, name in enumerate(saved) if name is not None}
    found = [None if name is None else positions.pop(name, None) for name in own]
    rest = iter(sorted(set(range(len(saved))).difference(found)))
    return [next(rest) if position is None else position for position in found]


def _holders(held: dict[str, Any], parts: Sequence[Any]) -> list[str | None]:
    """Return the attribute that holds each part, if the part stands in one place only."""
    by_identity = defaultdict(list)
    for name, value in held.items():
        by_identity[id(value)].append(name)
    counts = Counter(map(id, parts))
    return [
        min(by_identity[id(part)], default=None) if counts[id(part)] == 1 else None
        for part in parts
    ]


def _held(node: Any) -> dict[str, Any]:
    """Return an object's attributes, without running its properties."""
    found = {name: one for name, one in getattr(node, "__dict__", {}).items() if type(name) is str}
    for slot in _slots(node.__class__):
        with contextlib.suppress(AttributeError):
            found[slot.__name__] = slot.__get__(node)
    return found


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> list[types.MemberDescriptorType]:
    members = (member for base in cls.__mro__ for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]
