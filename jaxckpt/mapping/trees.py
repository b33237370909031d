"""The leaves of a tree by name, and a tree from which some leaves go and to which others come."""

from collections.abc import Container, Hashable, Set

from jaxckpt.mapping.names import name_of
from jaxckpt.tree.outline import Child, Node, Value, fold, leaves, walk
from jaxckpt.tree.path_matching import is_variable
from jaxckpt.tree.paths import KeyPath, key_text
from jaxckpt.tree.rearrange import with_items

_CONTAINERS = ("dict", "OrderedDict", "defaultdict", "list", "tuple")


def leaves_by_name(root: Child) -> dict[str, list[tuple[KeyPath, Value | int]]]:
    """Return the leaves that each name may mean. An NNX Variable's name means its array."""
    found: dict[str, list[tuple[KeyPath, Value | int]]] = {}
    boxed = []
    for path, child in walk(root):
        if not isinstance(child, Node):
            found.setdefault(name_of(path), []).append((path, child))
        # Other libraries store a Variable as a plain dict.
        elif tuple(child.keys[:2]) == ("value",) and not isinstance(child.children[0], Node):
            boxed.append((name_of(path), ((*path, "value"), child.children[0])))
    for name, leaf in boxed:
        found.setdefault(name, []).append(leaf)
    return found


def with_shared_paths(root: Child, taken: Set[KeyPath]) -> Set[KeyPath]:
    """Return some leaves, and the other paths of each that is a shared NNX Variable's array."""
    identities = {
        (*path, node.keys[0]): node.identity
        for path, node in walk(root)
        if isinstance(node, Node) and node.identity is not None and is_variable(node)
    }
    named = {identities[path] for path in taken if path in identities}
    return taken | {path for path, identity in identities.items() if identity in named}


class _Changed:
    """A node that has lost or gained something. It no longer is an instance of its class."""

    def __init__(self, old: Node | None, items: dict[Hashable, "Child | _Changed"]) -> None:
        self.old = old if old and old.kind in _CONTAINERS else None
        self.items = items

    def own_key(self, key: Hashable) -> Hashable:
        """Return the key that is here already and reads the same, if there is one."""
        text = key_text(key)
        spellings = key, text, int(text) if text.isdecimal() and len(text) < 19 else key
        return next(
            (
                spelling
                for spelling in spellings
                if spelling in self.items and key_text(spelling) == text
            ),
            key,
        )

    def as_node(self) -> Node:
        items = {
            key: child.as_node() if isinstance(child, _Changed) else child
            for key, child in self.items.items()
        }
        # JAX sorts the keys of a dict, and cannot compare a number with a text.
        if len(set(map(type, items))) > 1 and len(set(map(key_text, items))) == len(items):
            items = {
                key_text(key) if type(key) is int else key: child for key, child in items.items()
            }
        return with_items(self.old, items)


class TreeEditor:
    """A tree without its `taken` leaves. With `unbox`, each Variable gives way to its array."""

    def __init__(self, root: Child, taken: Container[KeyPath], unbox: bool) -> None:
        stays = (path not in taken for path, _ in leaves(root))

        def on_node(node: Node, children: list[Child | _Changed | None]) -> Child | _Changed | None:
            if unbox and is_variable(node):
                return children[0]
            if all(new is old for new, old in zip(children, node.children, strict=True)):
                return node
            items = {
                key: child
                for key, child in zip(node.keys, children, strict=True)
                if child is not None
            }
            return _Changed(node, items) if items else None

        rest = fold(root, lambda leaf: leaf if next(stays) else None, on_node)
        self._top = _Changed(None, {} if rest is None else {"": rest})

    def put(self, path: KeyPath, leaf: Value | int) -> KeyPath | None:
        """Add a leaf, or return the path that is in its way."""
        parent = self._top
        keys = ("", *path)
        for depth, key in enumerate(keys[:-1]):
            if key not in parent.items:
                key = parent.own_key(key)
            child = parent.items.get(key)
            if child is None:
                child = _Changed(None, {})
            elif isinstance(child, Node):
                child = _Changed(child, dict(zip(child.keys, child.children, strict=True)))
            elif not isinstance(child, _Changed):
                return path[:depth]
            parent.items[key] = child
            parent = child
        if parent.own_key(keys[-1]) in parent.items:
            return path
        parent.items[keys[-1]] = leaf
        return None

    def result(self) -> Child:
        """Return the tree."""
        top = self._top.as_node()
        return top.children[0] if top.children else top
