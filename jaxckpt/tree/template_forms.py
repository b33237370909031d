"""Where the objects of a template keep their children, so that pickled ones can be read alike.

A pickle has an object's attributes, and a template the keys that its class gives to JAX. Only the
template's own classes are asked how the two correspond.
"""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt.tree.attributes import has_no_fixed_order
from jaxckpt.tree.by_position import paths_of
from jaxckpt.tree.classes import keyed_children, one_level
from jaxckpt.tree.describe import describe
from jaxckpt.tree.outline import Node, Value, walk
from jaxckpt.tree.paths import KeyPath

Routes = dict[Hashable, KeyPath]
"""For the key of each child of a node, the attributes and items that lead to it."""

_LONGEST_ROUTE = 4
_ABSENT = object()


class TemplateForms:
    """What a template says of the classes in a pickle, which are known by name."""

    def __init__(self, like: Any) -> None:
        self._fields: dict[tuple[str, int], dict[str, set[tuple[Hashable, ...]]]] = {}
        self._routes: dict[str, list[Routes]] = {}
        self._bytes: set[KeyPath] = set()
        self._byte_arrays: set[KeyPath] = set()
        described = describe(like, "template")
        self._nodes: dict[KeyPath, Node] = {}
        for path, node in walk(described.root):
            if isinstance(node, Node):
                self._nodes[path] = node
                self._note_class(node)
            elif isinstance(node, Value):
                if isinstance(node.data, bytes | bytearray):
                    self._bytes.add(path)
            elif described.arrays[node].dtype == np.uint8:
                self._byte_arrays.add(path)

    def _note_class(self, node: Node) -> None:
        name = type(node.live).__name__
        if node.kind == "namedtuple":
            by_module = self._fields.setdefault((name, len(node.keys)), {})
            by_module.setdefault(type(node.live).__module__, set()).add(tuple(node.keys))
        elif has_no_fixed_order(type(node.live)):
            return  # Matching refuses numbers for such a class, and takes its attributes' names.
        elif node.kind == "custom" and node.identity is None and (routes := _routes(node.live)):
            known = self._routes.setdefault(name, [])
            if routes not in known:
                known.append(routes)

    def fields(self, module: str, name: str, count: int) -> tuple[Hashable, ...] | None:
        """Return the fields of a namedtuple that has so many. Its class may have moved since."""
        by_module = self._fields.get((name, count), {})
        found = by_module.get(module) or set().union(*by_module.values())
        return next(iter(found)) if len(found) == 1 else None

    def has_class(self, name: str) -> bool:
        """Tell whether `rearranged` knows a class."""
        return name in self._routes

    def wants_bytes(self, path: Sequence[Hashable], as_array: bool) -> bool:
        """Tell whether the template has bytes at a path. Its root may stand anywhere on that."""
        paths = self._byte_arrays if as_array else self._bytes
        return any(tuple(path[start:]) in paths for start in range(len(path) + 1))

    def named(self, path: Sequence[Hashable], records: list[Any]) -> Any:
        """Give the arrays of an Equinox file the paths of the template's leaves at some path."""
        for start in range(len(path) + 1):
            node = self._nodes.get(tuple(path[start:]))
            if node is not None and node.children and (paths := paths_of(node, len(records))):
                tree: dict[Hashable, Any] = {}
                for keys, record in zip(paths, records, strict=True):
                    level = tree
                    for key in keys[:-1]:
                        level = level.setdefault(key, {})
                    level[keys[-1]] = record
                return tree
        return records

    def rearranged(self, name: str, content: Any) -> Any:
        """Return what an object holds with its children under their keys, and the rest as it is."""
        scores = [(_score(routes, content), routes) for routes in self._routes.get(name, ())]
        best = max((score for score, _ in scores), default=(0, 0))
        fitting = [routes for score, routes in scores if score == best]
        # Where two ways fit equally well, nothing tells which child is which.
        if len(fitting) != 1 or not best[0]:
            return content
        routes = fitting[0]
        children = {key: _follow(content, route) for key, route in routes.items()}
        found = {key: child for key, child in children.items() if child is not _ABSENT}
        for key, child in _without(content, list(routes.values())).items():
            found[f"{key} (an attribute)" if key in routes else key] = child
        return found


def _routes(node: Any) -> Routes | None:
    """Return where a node holds each child, if that can be told for all of them."""
    keys, children, _ = keyed_children(node)
    # A template may hold one object twice, so a copy is built with a marker for each child. Its
    # class is the user's, and may refuse those in any way.
    markers = [object() for _ in children]
    with contextlib.suppress(Exception):
        marked = jax.tree.unflatten(one_level(node)[1], markers)
        by_key = keyed_children(marked)[1]
        keeps_markers = set(map(id, by_key)) == set(map(id, markers))
        if keeps_markers and (routes := _search(marked, keys, by_key)):
            return routes
    return _search(node, keys, children)


def _search(node: Any, keys: Sequence[Hashable], children: list[Any]) -> Routes | None:
    places: dict[int, list[KeyPath]] = {id(child): [] for child in children}
    pending: list[tuple[KeyPath, Any]] = [((), node)]
    for route, holder in pending:
        for key, item in _items(holder).items():
            if id(item) in places:
                places[id(item)].append((*route, key))
            elif len(route) + 1 < _LONGEST_ROUTE and isinstance(item, dict | list | tuple):
                pending.append(((*route, key), item))
    if len(places) < len(children) or not all(places.values()):
        return None
    return {key: places[id(child)][0] for key, child in zip(keys, children, strict=True)}


def _items(holder: Any) -> dict[Any, Any]:
    """Return the items of a container, or else the attributes of an object."""
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    state = object.__getstate__(holder)
    parts = state if isinstance(state, tuple) else (state,)  # The second part holds the slots.
    return {key: item for part in parts if isinstance(part, dict) for key, item in part.items()}


def _follow(content: Any, route: KeyPath) -> Any:
    for key in route:
        if not isinstance(content, dict | list | tuple):
            return _ABSENT
        holder = content if isinstance(content, dict) else dict(enumerate(content))
        content = holder.get(key, _ABSENT)
    return content


def _score(routes: Routes, content: Any) -> tuple[int, int]:
    """Rank a way of reading an object by the children that it finds, and then by those it lacks."""
    found = sum(_follow(content, route) is not _ABSENT for route in routes.values())
    return found, found - len(routes)


def _without(content: Any, routes: list[KeyPath]) -> dict[Any, Any]:
    below: dict[Any, list[KeyPath]] = {}
    for route in routes:
        below.setdefault(route[0], []).append(route[1:])
    rest = {}
    for key, child in _items(content).items():
        if () in below.get(key, ()):
            continue
        is_entered = key in below and isinstance(child, dict | list | tuple)
        rest[key] = _without(child, below[key]) if is_entered else child
    return rest
