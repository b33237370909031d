"""Paths to leaves: sequences of keys, the text that people type for them, and patterns.

A path is a tuple of keys from the root, such as `("params", "layers", 0, "w")`. People type it as
`params/layers/0/w`, with a backslash before any character that would have a special meaning.

A pattern is such a text with wildcards: `*` matches any part of one key, and `**` any number of
keys. A leading `!` excludes what the pattern matches. `select`, `allow_missing` and `allow_extra`
take patterns.

Some formats have no tree, but "flat names" such as `h.0.weight`. Their "separator", here the dot,
is what joins the levels.
"""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxckpt.errors import MismatchError

KeyPath = tuple[Hashable, ...]
TypedPath = str | KeyPath
"""A path as a user gives it: as text, or as a tuple of keys."""
Patterns = TypedPath | Sequence[TypedPath]
Rename = Mapping[Any, TypedPath] | Callable[[str], TypedPath]

_SPECIAL = re.compile(r"[\\/*]|^!")
"""The characters of a key that must be escaped."""
_SEGMENT = re.compile(r"((?:\\.|[^\\/])*\\?)(?:/|\Z)", re.DOTALL)
"""The text of one key, up to the next slash that is not escaped."""
_CHARACTER_CODE = r"\\(?:[tnr]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})"
"""How messages show a character that cannot be printed. A path copied from one must work."""
_ESCAPED = re.compile(rf"{_CHARACTER_CODE}|\\.", re.DOTALL)
_TOKEN = re.compile(rf"{_CHARACTER_CODE}|\\.|.", re.DOTALL)
"""One character of a key, escaped or not."""


def key_text(key: Hashable) -> str:
    """Return a key as a person types it, before escaping."""
    return key if type(key) is str else str(key)


def format_path(path: Iterable[Hashable]) -> str:
    r"""Return a path as text, such as `params/layers/0/w`. A `/` inside a key becomes `\/`."""
    return "/".join(_SPECIAL.sub(r"\\\g<0>", key_text(key)) for key in path)


def label(path: Sequence[Hashable]) -> str:
    """Return a path for use in a message, where an empty one would be invisible."""
    return format_path(path) if path else "(the root)"


def ancestors(paths: Iterable[KeyPath]) -> set[KeyPath]:
    """Return the paths of the nodes above some leaves."""
    return {path[:depth] for path in paths for depth in range(len(path))}


def is_below(path: KeyPath, tops: Collection[KeyPath]) -> bool:
    """Tell whether one of the paths in `tops` is an ancestor of `path`."""
    if not tops:
        return False
    return any(path[:depth] in tops for depth in range(len(path)))


def parse_path(path: TypedPath) -> KeyPath:
    """Return the keys of a path that is given as text, as keys, or as a single key."""
    if isinstance(path, str):
        return tuple(
            _ESCAPED.sub(lambda escape: _unescape(escape[0]), segment)
            for segment in _segments(path)
        )
    if isinstance(path, tuple | list):
        return tuple(path)
    return (path,)


def _unescape(token: str) -> str:
    """Return the character that an escape stands for, or a plain character itself."""
    if len(token) > 1 and re.fullmatch(_CHARACTER_CODE, token):
        return token.encode().decode("unicode_escape")
    return token[-1]


def _segments(text: str) -> list[str]:
    return [segment for segment in _SEGMENT.findall(text) if segment]


@dataclass(frozen=True)
class Pattern:
    """A path with wildcards. One that names a subtree matches all of it."""

    text: str
    negated: bool
    parts: tuple[Any, ...]
    """Each is `...` for `**`, a regular expression for a key with `*`, or a key."""

    @classmethod
    def parse(cls, pattern: TypedPath) -> "Pattern":
        """Read a pattern from text. A tuple of keys is taken literally."""
        if not isinstance(pattern, str):
            keys = parse_path(pattern)
            return cls(format_path(keys), False, keys)
        negated = pattern.startswith("!")
        segments = _segments(pattern.removeprefix("!"))
        return cls(pattern, negated, tuple(map(_parse_segment, segments)))


def _parse_segment(segment: str) -> Any:
    """Return the item of `Pattern.parts` for the text between two slashes."""
    if segment == "**":
        return ...
    tokens = _TOKEN.findall(segment)
    if "*" not in tokens:
        return "".join(map(_unescape, tokens))
    parts = (".*" if token == "*" else re.escape(_unescape(token)) for token in tokens)
    return re.compile("".join(parts), re.DOTALL)


def split_names(path: KeyPath, separators: Sequence[str]) -> KeyPath:
    """Return a path with flat names, such as `h.0.weight`, split into their levels."""
    for separator in separators:
        path = tuple(part for key in path for part in key_text(key).split(separator))
    return path


class _Branch:
    """A node in a trie of patterns, through which a path is matched with all of them at once.

    Patterns that start with the same parts share their first branches. Trying each pattern in turn
    would be too slow for a `select` that lists thousands of leaves.

    Attributes:
        takes_any_keys: Whether a `**` leads here, so that any further key may stay here too.
        ending: The patterns that have no more parts.
        plain: The next branch for each literal key.
        starred: The next branch for each part with a `*`.
        any_depth: The next branch for `**`.
    """

    def __init__(self, takes_any_keys: bool = False) -> None:
        self.takes_any_keys = takes_any_keys
        self.ending: list[Pattern] = []
        self.plain: dict[Hashable, _Branch] = {}
        self.starred: dict[re.Pattern[str], _Branch] = {}
        self.any_depth: _Branch | None = None

    def add(self, pattern: Pattern) -> None:
        branch = self
        for part in pattern.parts:
            if part is ...:
                if branch.any_depth is None:
                    branch.any_depth = _Branch(takes_any_keys=True)
                branch = branch.any_depth
            elif isinstance(part, re.Pattern):
                branch = branch.starred.setdefault(part, _Branch())
            else:
                branch = branch.plain.setdefault(part, _Branch())
        branch.ending.append(pattern)

    def matching(self, path: KeyPath) -> list[Pattern]:
        """Return the patterns that name a path or one of its ancestors."""
        branches = set(self._without_a_key())
        patterns = [pattern for branch in branches for pattern in branch.ending]
        for key in path:
            branches = {
                reached
                for branch in branches
                for following in branch._after(key)
                for reached in following._without_a_key()
            }
            patterns += [pattern for branch in branches for pattern in branch.ending]
        return patterns

    def _without_a_key(self) -> list["_Branch"]:
        """Return this branch and those behind a `**`, which may match no key at all."""
        if self.any_depth is None:
            return [self]
        return [self, *self.any_depth._without_a_key()]

    def _after(self, key: Hashable) -> list["_Branch"]:
        """Return the branches to which one key leads from here."""
        text = key_text(key)
        # A pattern that was given as text has "0" where the tree has the key 0.
        branches = [self.plain[spelling] for spelling in (key, text) if spelling in self.plain]
        branches += [branch for part, branch in self.starred.items() if part.fullmatch(text)]
        if self.takes_any_keys:
            branches.append(self)
        return branches


class Selection:
    """The leaves that a `select` argument names. Ask with `path in selection`.

    A leaf is selected if some pattern without `!` matches it, and no pattern with `!` does. If all
    the patterns have a `!`, every other leaf is selected. With a `separator`, a flat name such as
    `h.0.weight` also matches as `h/0/weight`.
    """

    def __init__(self, select: Patterns, separator: str | None = None) -> None:
        given = [select] if isinstance(select, str | tuple) else list(select)
        if not given:
            raise MismatchError("select is empty. Give a pattern, or leave it out to take all.")
        self.patterns = [Pattern.parse(pattern) for pattern in given]
        self._only_excludes = all(pattern.negated for pattern in self.patterns)
        self._separators = [separator] if separator else []
        self._root = _Branch()
        for pattern in self.patterns:
            self._root.add(pattern)

    def __contains__(self, path: Any) -> bool:
        return self.takes([path])

    def takes(self, spellings: Iterable[KeyPath]) -> bool:
        """Tell whether a leaf is selected, given each path by which it is known."""
        paths = set()
        for path in spellings:
            paths.add(path)
            paths.add(split_names(path, self._separators))
        is_included = self._only_excludes
        for path in paths:
            for pattern in self._root.matching(path):
                if pattern.negated:
                    return False
                is_included = True
        return is_included

    def unused(self, paths: Iterable[KeyPath]) -> list[str]:
        """Return the patterns that match none of `paths`, as they are written."""
        used = {id(pattern) for path in paths for pattern in self._root.matching(path)}
        return [pattern.text for pattern in self.patterns if id(pattern) not in used]
