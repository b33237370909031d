"""The most natural route from a file's root to each object in it."""

import heapq
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from jaxckpt import pickles
from jaxckpt.legacy.arrays.graphs import is_symbolic, is_update
from jaxckpt.legacy.arrays.variables import as_variable
from jaxckpt.pickles import Absent, Blob, ByteString, Inert, Instance, Persistent

Key = str | int
Keys = tuple[Key, ...]
Edge = tuple[Key | None, Inert, float, Inert]
"""A child's key (None adds nothing to its path), the child, the cost, and `Visit.keyed_by`."""

PARAMETER_LISTS = ("params", "_params", "parameters", "_parameters")

_LONGEST_PATH = 32

# What each kind of step adds to the cost of a route. An object is named by its cheapest route.
_ATTRIBUTE = 1.0
_ITEM = 1.1
_ARGUMENT = 4.0
_ALIAS = 20.0
_DICT_KEY = 50.0

# These attributes list objects that usually have a better name elsewhere in the file.
_ALIASES = frozenset({*PARAMETER_LISTS, "_layers", "freeze_set", "updates", "state_updates"})
_HOLDERS = frozenset({list, tuple, dict, Instance, Persistent, np.ndarray, Absent, Blob})
_MAY_HOLD = _HOLDERS | {bytes, ByteString}


@dataclass(eq=False, slots=True)
class Visit:
    """A node, and the route by which it was reached."""

    node: Inert
    parent: "Visit | None" = None
    key: Key | None = None
    keyed_by: Inert = None
    """The variable that is the node's key in a dict, as for an optimiser's slots."""
    depth: int = 0
    keys: Keys = ()
    """The node's path."""

    def child(self, key: Key | None, node: Inert, keyed_by: Inert = None) -> "Visit":
        """Return the visit to a node under this one."""
        visit = Visit(node, self, key, keyed_by, self.depth + 1)
        visit.keys = visit.default_keys()
        return visit

    def default_keys(self) -> Keys:
        """Return the parent's path with this key. The middle of a very long path is left out."""
        keys = self.parent.keys if self.parent else ()
        if self.key is None:
            return keys
        if len(keys) >= _LONGEST_PATH:
            keys = (*keys[:4], f"depth_{self.depth}")
        return (*keys, self.key)


def explore(root: Inert, trees: Mapping[int, Inert]) -> Iterator[Visit]:
    """Yield a visit for each object, cheapest route first. No symbolic graph is entered.

    `trees` has, by its id, what to visit in place of a node.
    """
    root = trees.get(id(root), root)
    order = itertools.count()
    queue = [(0.0, next(order), Visit(root))]
    best: dict[int, float] = {}
    while queue:
        cost, _, visit = heapq.heappop(queue)
        if best.get(id(visit.node), cost) < cost:
            continue
        yield visit
        for key, node, price, keyed_by in _edges(visit.node):
            child = trees.get(id(node), node)
            if type(child) in _HOLDERS and cost + price < best.get(id(child), np.inf):
                best[id(child)] = cost + price
                if child is not root:
                    entry = (cost + price, next(order), visit.child(key, child, keyed_by))
                    heapq.heappush(queue, entry)


def is_in_update(visit: Visit) -> bool:
    """Tell whether a visit is either side of an update, in a dict or in a list of pairs."""
    if visit.parent is None:
        return False
    holder = visit.parent.node
    if visit.keyed_by is not None:
        return is_update(visit.keyed_by, visit.node)
    mapping = pickles.as_dict(holder)
    if mapping is not None:
        return is_update(visit.node, mapping.get(visit.node))
    in_list = visit.parent.parent is not None and type(visit.parent.parent.node) is list
    return in_list and type(holder) in (list, tuple) and len(holder) == 2 and is_update(*holder)


def _edges(node: Inert) -> Iterator[Edge]:
    if type(node) is dict:
        yield from _entries(node, _ITEM)
    elif type(node) in (list, tuple):
        yield from ((index, item, _ITEM, None) for index, item in enumerate(node))
    elif type(node) is Instance and not pickles.is_array(node):
        variable = as_variable(node)
        if variable:
            if not pickles.is_array(variable.data):
                yield None, variable.data, _ITEM, None
        elif not is_symbolic(node):
            yield from _inside(node)


def _inside(node: Instance) -> Iterator[Edge]:
    objects = pickles.object_items(node)
    if objects is not None:
        alone = len(objects) == 1 and type(objects[0]) in (dict, Instance)
        alone = alone and not pickles.is_array(objects[0])
        yield None, objects[0] if alone else objects, 0.0, None
        return
    attrs = node.attrs
    mapping = pickles.as_dict(node)
    items = None if mapping is not None else pickles.as_list(node)
    # Python 2 wrote attributes in the order of their hashes, which must not decide between routes.
    yield from sorted(_entries(attrs, _ATTRIBUTE), key=lambda edge: str(edge[0]))
    if mapping is not None:
        yield from _entries(mapping, _ITEM)
    elif items is not None and node.class_name in ("set", "frozenset"):
        named = [(_name(item) or index, item, _ITEM, None) for index, item in enumerate(items)]
        yield from sorted(named, key=lambda edge: str(edge[0]))
    elif items is not None:
        yield from ((index, item, _ITEM, None) for index, item in enumerate(items))
    elif node.class_name not in ("scalar", "dtype"):
        for index, argument in enumerate(node.args):
            yield (index if len(node.args) > 1 else None), argument, _ARGUMENT, None
    yield None, node.kwargs, _ARGUMENT, None
    if not attrs and node.class_name != "dtype":
        yield None, node.state, _ATTRIBUTE, None


def _entries(mapping: dict[Inert, Inert], cost: float) -> Iterator[Edge]:
    for index, (key, value) in enumerate(mapping.items()):
        if type(key) in (Instance, tuple):
            yield _name(key) or f"key_{index}", key, _DICT_KEY, None
        if type(value) not in _MAY_HOLD:
            continue
        if as_variable(key):
            yield _name(key) or index, value, _ALIAS, key
            continue
        named = _by_name(value) if key in PARAMETER_LISTS else None
        if named:
            yield from ((name, item, _ALIAS, None) for name, item in named.items())
        else:
            yield _key(key, index), value, _ALIAS if key in _ALIASES else cost, None


def _by_name(node: Inert) -> dict[str, Inert] | None:
    """Return a list of variables as a dict, if each has a name of its own."""
    items = node if type(node) in (list, tuple) else []
    named = {}
    for item in items:
        name = _name(item)
        if name:
            named[name] = item
    return named if len(named) == len(items) else None


def _name(node: Inert) -> str | None:
    variable = as_variable(node)
    return clean(variable.name) if variable and variable.name else None


def _key(key: Inert, index: int) -> Key:
    """Return a dict's key as text or a number. Its position stands in for an object."""
    texts = []
    for part in map(pickles.to_scalar, key if type(key) is tuple else (key,)):
        if type(part) is int and abs(part) < 1 << 64 and type(key) is not tuple:
            return part
        simple = part is None or (isinstance(part, int | float) and abs(part) < 1 << 64)
        text = str(part) if simple else pickles.as_text(part)
        if text is None:
            return index
        texts.append(clean(text))
    return ",".join(texts)


def clean(text: str) -> str:
    """Return text that can be stored as UTF-8, and that is not absurdly long for a key."""
    return text[:1000].encode("utf-8", "backslashreplace").decode()


def split(name: str, separators: str = "/") -> Keys:
    """Return the keys in the name of an archive's member. Numbers become positions."""
    parts = [part for part in re.split(f"[{separators}]", name, maxsplit=_LONGEST_PATH) if part]
    return tuple(int(part) if re.fullmatch("0|[1-9][0-9]{0,8}", part) else part for part in parts)
