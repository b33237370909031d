"""Nested dicts and lists, from leaves whose paths may collide."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jaxckpt.legacy.arrays.object_paths import Keys


class _Subtree(dict[str, Any]):
    """A subtree under construction. It becomes a list if its keys were the numbers 0 to n - 1."""

    numbered = True

    def is_list(self) -> bool:
        return bool(self) and self.numbered and all(str(i) in self for i in range(len(self)))


class TreeBuilder:
    """Gives each leaf a path of its own: the one it asks for, else that with `_1`, `_2`."""

    def __init__(self, leaves: Iterable[tuple[Keys, Any]]) -> None:
        asked = list(leaves)
        self._root: Any = _Subtree()
        self._suffixes: Counter[tuple[int, str]] = Counter()
        if len(asked) == 1 and not asked[0][0]:
            self._root = asked[0][1]
            return
        for keys, leaf in asked:
            self._insert(keys or ("value",), leaf)

    def _insert(self, keys: Keys, leaf: Any) -> None:
        branch = self._root
        for key in keys[:-1]:
            text = str(key)
            if not isinstance(branch.get(text, branch), _Subtree):
                # A leaf already has this name. It is renamed, so that the subtree stays together.
                branch[self._unused(branch, text)] = branch[text]
                branch[text] = _Subtree()
                branch.numbered = False
            if not isinstance(key, int):
                branch.numbered = False
            branch = branch.setdefault(text, _Subtree())
        if not isinstance(keys[-1], int):
            branch.numbered = False
        branch[self._unused(branch, str(keys[-1]))] = leaf

    def _unused(self, branch: _Subtree, asked: str) -> str:
        text = asked
        while text in branch:
            self._suffixes[id(branch), asked] += 1
            text = f"{asked}_{self._suffixes[id(branch), asked]}"
        return text

    def build(self, convert: Callable[[Any], Any]) -> Any:
        """Return the tree, with each leaf converted."""

        def subtree(node: Any) -> Any:
            if not isinstance(node, _Subtree):
                return convert(node)
            children = {key: subtree(child) for key, child in _children(node)}
            return list(children.values()) if node.is_list() else children

        return subtree(self._root)

    def paths(self) -> Iterator[tuple[Keys, Any]]:
        """Yield each leaf with its path in the tree, in the tree's order."""
        pending: list[tuple[Keys, Any]] = [((), self._root)]
        while pending:
            keys, node = pending.pop()
            if isinstance(node, _Subtree):
                pending += [((*keys, key), child) for key, child in reversed(_children(node))]
            else:
                yield keys, node


def _children(branch: _Subtree) -> list[tuple[Any, Any]]:
    if branch.is_list():
        return [(index, branch[str(index)]) for index in range(len(branch))]
    return list(branch.items())
