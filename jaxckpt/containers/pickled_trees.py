"""Turn the inert graph of a pickle into a pytree, within the limits on depth and size."""

from typing import Any

from jaxckpt import limits, pickles
from jaxckpt.pickles import Blob, Global, Inert, Instance, Persistent
from jaxckpt.pickles.arrays import mask_of
from jaxckpt.sources.lazy import in_memory, unreadable
from jaxckpt.tree.encoding import require

_COMPOUND = list, tuple, dict, Instance, Persistent, Blob


class Converter:
    """Converts each node once. A subclass knows one library's objects.

    Attributes:
        path: The keys that lead to the node that is being converted.
        done: By its id, each node that is converted, with its result and how many nodes that has.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.nodes = 0
        self.path: list[Any] = []
        self.done: dict[int, tuple[Inert, Any, int]] = {}
        self._open: set[int] = set()

    def convert(self, node: Inert) -> Any:
        """Return what a node stands for. A reference back to an object above it gives None."""
        self.nodes += 1
        if type(node) not in _COMPOUND:
            return self.atom(node)
        if id(node) in self._open:
            return None
        if id(node) in self.done:
            self.nodes += self.done[id(node)][2]
        else:
            limits.NESTING.check(len(self._open), self.name)
            before = self.nodes
            self._open.add(id(node))
            value = self._compound(node)
            self._open.remove(id(node))
            self.done[id(node)] = node, value, self.nodes - before
        limits.NODES.check(self.nodes, self.name)
        return self.done[id(node)][1]

    def under(self, key: Any, node: Inert) -> Any:
        """Convert a child."""
        self.path.append(key)
        value = self.convert(node)
        self.path.pop()
        return value

    def atom(self, node: Inert) -> Any:
        """Return a node that holds no other. A class or function gives its name."""
        if type(node) is Global:
            return node.full_name
        return pickles.as_text(node) if isinstance(node, str) else node

    def special(self, node: Instance | Persistent) -> Any:
        """Return what one of the library's objects stands for, or else NotImplemented."""
        raise NotImplementedError

    def wrap(self, node: Instance, attributes: dict[Any, Any]) -> Any:
        """Return what stands for any other object."""
        return attributes

    def _compound(self, node: Inert) -> Any:
        if type(node) is Blob:
            return pickles.as_text(node) if node.kind in ("string", "unicode") else bytes(node.data)
        if type(node) in (Instance, Persistent):
            value = self.special(node)
            if value is not NotImplemented:
                mask = mask_of(node)
                return value if mask is None else {"data": value, "mask": in_memory(mask, "numpy")}
            if node.class_name == "complex" and {type(part) for part in node.args} == {float}:
                return complex(*node.args)
            if node.class_name in ("encode", "bytes"):
                data = pickles.as_bytes(node)
                if data is not None:
                    return bytes(data)
        mapping = pickles.as_dict(node)
        if mapping is not None:
            return self.items(mapping)
        items = pickles.as_list(node)
        if items is not None:
            converted = [self.under(index, item) for index, item in enumerate(items)]
            is_tuple = type(node) is tuple or getattr(node, "how", "") == "new"
            return tuple(converted) if is_tuple else converted
        state = list(node.args)
        if node.state is not None:
            state.append(node.state)
        children = self.items(node.attrs or dict(enumerate(state)))
        return self.wrap(node, children) if isinstance(children, dict) else children

    def items(self, mapping: dict[Inert, Inert]) -> Any:
        """Return a mapping as a dict. One whose keys are objects cannot be read."""
        keys = [self.convert(pickles.to_scalar(key)) for key in mapping]
        key_tuples = (key if type(key) is tuple else (key,) for key in keys)
        parts = (part for key in key_tuples for part in key)
        if not all(part is None or isinstance(part, str | bytes | int | float) for part in parts):
            return unreadable("has an object as a key: save a state_dict() in its place")
        pairs = zip(keys, mapping.values(), strict=True)
        converted = {key: self.under(key, item) for key, item in pairs}
        require(len(converted) == len(mapping), "a key that it gives twice")
        return converted
