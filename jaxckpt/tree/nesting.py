"""Build nested dicts and lists from the paths of their leaves."""

import re
from collections.abc import Mapping
from typing import Any

from jaxckpt import limits
from jaxckpt.tree.encoding import require

Keys = tuple[str | int, ...]
"""A path in which a position in a list is an int, and any other key is text."""


class _Level(dict[str | int, Any]):
    """A container in the making, as opposed to an empty dict that was saved."""


def nest(values: Mapping[Keys, Any]) -> Any:
    """Return the tree with some values at their paths. Call it while `parsing`."""
    # The root is itself a child, under the key "", so that a leaf with an empty path can be it.
    top = _Level()
    for keys, value in values.items():
        limits.NESTING.check(len(keys), "A path in the checkpoint")
        path = ("", *keys)
        level = top
        for key in path[:-1]:
            level = level.setdefault(key, _Level())
            require(type(level) is _Level, "a path that passes through a leaf")
        require(path[-1] not in level, "a path that ends at a container")
        level[path[-1]] = value
    return _finished(top.get("", {}))


def _finished(node: Any) -> Any:
    """Turn each level into a list if its keys count up from 0, and otherwise into a dict."""
    if type(node) is not _Level:
        return node
    if node.keys() == set(range(len(node))):
        return [_finished(node[position]) for position in range(len(node))]
    return {key: _finished(child) for key, child in node.items()}


def split_name(name: str, separator: str) -> Keys:
    """Return the keys in a flat name, in which a position in a list stands as its number."""
    keys = name.split(separator) if name else []
    return tuple(int(key) if re.fullmatch("0|[1-9][0-9]{0,8}", key) else key for key in keys)
