"""Where the objects of a template keep their children, so that pickled ones can be read alike.

A pickle holds an object's attributes, but a template's paths have the keys that its class gives to
JAX, and the two may differ. The classes in a pickle are never run, so only the template's own
instances can show how the two correspond. A "route" is the way from such an object to one of its
children, through attributes and items: `("_data", "w")` for `obj._data["w"]`.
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
        # The fields of namedtuples, by the class's name and their number, and then by its module.
        self._fields: dict[tuple[str, int], dict[str, set[tuple[Hashable, ...]]]] = {}
        # By the name of a class, each way in which one of its instances holds its children.
        self._routes: dict[str, list[Routes]] = {}
        self._bytes: set[KeyPath] = set()
        self._byte_arrays: set[KeyPath] = set()
        self._nodes: dict[KeyPath, Node] = {}
        described = describe(like, "template")
        for path, child in walk(described.root):
            if isinstance(child, Node):
                self._nodes[path] = child
                self._note_class(child)
            elif isinstance(child, Value):
                if isinstance(child.data, bytes | bytearray):
                    self._bytes.add(path)
            elif described.arrays[child].dtype == np.uint8:
                self._byte_arrays.add(path)

    def _note_class(self, node: Node) -> None:
        name = type(node.live).__name__
        if node.kind == "namedtuple":
            by_module = self._fields.setdefault((name, len(node.keys)), {})
            by_module.setdefault(type(node.live).__module__, set()).add(tuple(node.keys))
        elif has_no_fixed_order(type(node.live)):
            # Matching finds this class's children by their attributes, which the pickle has.
            return
        elif node.kind == "custom" and node.identity is None:
            routes = _find_routes(node.live)
            if routes and routes not in self._routes.get(name, []):
                self._routes.setdefault(name, []).append(routes)

    def fields(self, module: str, name: str, count: int) -> tuple[Hashable, ...] | None:
        """Return the names of a pickled namedtuple's `count` fields, if the template shows them."""
        by_module = self._fields.get((name, count), {})
        # The class may have moved to another module since it was pickled.
        candidates = by_module.get(module) or set().union(*by_module.values())
        return next(iter(candidates)) if len(candidates) == 1 else None

    def has_class(self, name: str) -> bool:
        """Tell whether `rearranged` knows a class."""
        return name in self._routes

    def wants_bytes(self, path: Sequence[Hashable], as_array: bool) -> bool:
        """Tell whether the template has bytes, or with `as_array` a uint8 array, at a path.

        The template may be for only a subtree of the pickle, so any tail of the path counts.
        """
        paths = self._byte_arrays if as_array else self._bytes
        return any(tuple(path[start:]) in paths for start in range(len(path) + 1))

    def named(self, path: Sequence[Hashable], records: list[Any]) -> Any:
        """Give the arrays of an Equinox file the paths of the template's leaves at some path.

        The result is nested dicts, or `records` as they are if the template has no place for them.
        """
        for start in range(len(path) + 1):
            node = self._nodes.get(tuple(path[start:]))
            if node is None or not node.children:
                continue
            paths = paths_of(node, len(records))
            if paths:
                return _nested_dicts(paths, records)
        return records

    def rearranged(self, name: str, content: Any) -> Any:
        """Return the `content` of a pickled object with its children under the template's keys.

        `name` is that of its class. What is no child stays under its own key.
        """
        scores = [(_score(routes, content), routes) for routes in self._routes.get(name, ())]
        best_score = max((score for score, _ in scores), default=(0, 0))
        best = [routes for score, routes in scores if score == best_score]
        children_found, _ = best_score
        # Where two ways fit equally well, nothing tells which child is which.
        if len(best) != 1 or not children_found:
            return content
        routes = best[0]
        children = {key: _follow(content, route) for key, route in routes.items()}
        result = {key: child for key, child in children.items() if child is not _ABSENT}
        for key, other in _without(content, list(routes.values())).items():
            result[f"{key} (an attribute)" if key in routes else key] = other
        return result


def _nested_dicts(paths: Sequence[KeyPath], values: Sequence[Any]) -> dict[Hashable, Any]:
    tree: dict[Hashable, Any] = {}
    for path, value in zip(paths, values, strict=True):
        level = tree
        for key in path[:-1]:
            level = level.setdefault(key, {})
        level[path[-1]] = value
    return tree


def _find_routes(node: Any) -> Routes | None:
    """Return where a node holds each child, if that can be told for all of them."""
    keys, children, _ = keyed_children(node)
    # A template may hold one object twice, so a copy is built with a marker for each child. Its
    # class is the user's, and may refuse those in any way.
    markers = [object() for _ in children]
    with contextlib.suppress(Exception):
        _, structure = one_level(node)
        marked = jax.tree.unflatten(structure, markers)
        _, marked_children, _ = keyed_children(marked)
        if set(map(id, marked_children)) == set(map(id, markers)):
            routes = _search(marked, keys, marked_children)
            if routes:
                return routes
    return _search(node, keys, children)


def _search(node: Any, keys: Sequence[Hashable], children: list[Any]) -> Routes | None:
    """Find the shortest route to each child by its identity. None if one has none, or repeats."""
    routes_by_id: dict[int, list[KeyPath]] = {id(child): [] for child in children}
    pending: list[tuple[KeyPath, Any]] = [((), node)]
    for route, holder in pending:  # The list grows meanwhile, so the search is breadth first.
        for key, item in _items(holder).items():
            if id(item) in routes_by_id:
                routes_by_id[id(item)].append((*route, key))
            elif len(route) + 1 < _LONGEST_ROUTE and isinstance(item, dict | list | tuple):
                pending.append(((*route, key), item))
    if len(routes_by_id) < len(children) or not all(routes_by_id.values()):
        return None
    return {key: routes_by_id[id(child)][0] for key, child in zip(keys, children, strict=True)}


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
    """Return what lies at the end of a route, or `_ABSENT`."""
    for key in route:
        if not isinstance(content, dict | list | tuple):
            return _ABSENT
        holder = content if isinstance(content, dict) else dict(enumerate(content))
        content = holder.get(key, _ABSENT)
    return content


def _score(routes: Routes, content: Any) -> tuple[int, int]:
    """Rank a way of reading an object by the children that it finds, and then by those it lacks."""
    lacking = [route for route in routes.values() if _follow(content, route) is _ABSENT]
    return len(routes) - len(lacking), -len(lacking)


def _without(content: Any, routes: list[KeyPath]) -> dict[Any, Any]:
    """Return what an object holds, apart from what lies at the ends of some routes."""
    tails_by_key: dict[Any, list[KeyPath]] = {}
    for route in routes:
        tails_by_key.setdefault(route[0], []).append(route[1:])
    rest = {}
    for key, child in _items(content).items():
        tails = tails_by_key.get(key, [])
        if () in tails:  # A route ends here.
            continue
        if tails and isinstance(child, dict | list | tuple):
            rest[key] = _without(child, tails)
        else:
            rest[key] = child
    return rest
