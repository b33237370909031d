"""Paths to leaves: sequences of keys, the text that people type for them, and patterns."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxckpt.errors import MismatchError

KeyPath = tuple[Hashable, ...]
TypedPath = str | KeyPath
Patterns = TypedPath | Sequence[TypedPath]
Rename = Mapping[Any, TypedPath] | Callable[[str], TypedPath]

_SPECIAL = re.compile(r"[\\/*]|^!")
_SEGMENT = re.compile(r"((?:\\.|[^\\/])*\\?)(?:/|\Z)", re.DOTALL)
_CODE = r"\\(?:[tnr]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})"
"""How a character that cannot be printed is shown. What is shown must also work as input."""
_ESCAPED = re.compile(rf"{_CODE}|\\.", re.DOTALL)
_TOKEN = re.compile(rf"{_CODE}|\\.|.", re.DOTALL)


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
    """Tell whether a path lies in one of some nodes."""
    return bool(tops) and any(path[:depth] in tops for depth in range(len(path)))


def parse_path(path: TypedPath) -> KeyPath:
    """Return the keys of a path that is given as text or as keys."""
    if not isinstance(path, str):
        return tuple(path) if isinstance(path, tuple | list) else (path,)
    return tuple(_ESCAPED.sub(lambda one: _meant(one[0]), segment) for segment in _segments(path))


def _meant(token: str) -> str:
    """Return the character that an escape stands for, or a plain character itself."""
    if len(token) > 1 and re.fullmatch(_CODE, token):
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
        return cls(pattern, negated, tuple(map(_compile, _segments(pattern[negated:]))))


def _compile(segment: str) -> Any:
    if segment == "**":
        return ...
    tokens = _TOKEN.findall(segment)
    if "*" not in tokens:
        return "".join(map(_meant, tokens))
    parts = (".*" if token == "*" else re.escape(_meant(token)) for token in tokens)
    return re.compile("".join(parts), re.DOTALL)


def split_names(path: KeyPath, separators: Sequence[str]) -> KeyPath:
    """Return a path with flat names, such as `h.0.weight`, split into their levels."""
    for separator in separators:
        path = tuple(part for key in path for part in key_text(key).split(separator))
    return path


class _Branch:
    """Where some patterns that start alike go on. With these, no path tries every pattern."""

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
                branch.any_depth = branch.any_depth or _Branch(takes_any_keys=True)
                branch = branch.any_depth
            else:
                table: Any = branch.starred if isinstance(part, re.Pattern) else branch.plain
                branch = table.setdefault(part, _Branch())
        branch.ending.append(pattern)

    def matching(self, path: KeyPath) -> list[Pattern]:
        """Return the patterns that name a path or one of its ancestors."""
        branches = set(self._with_skips())
        found = [pattern for branch in branches for pattern in branch.ending]
        for key in path:
            branches = {b for one in branches for to in one._after(key) for b in to._with_skips()}
            found += [pattern for branch in branches for pattern in branch.ending]
        return found

    def _with_skips(self) -> list["_Branch"]:
        return [self] if self.any_depth is None else [self, *self.any_depth._with_skips()]

    def _after(self, key: Hashable) -> list["_Branch"]:
        text = key_text(key)
        found = [self.plain[typed] for typed in (key, text) if typed in self.plain]
        found += [branch for part, branch in self.starred.items() if part.fullmatch(text)]
        return found + [self] * self.takes_any_keys


class Selection:
    """The leaves that a `select` argument names: any plain pattern, and no `!` pattern.

    With a `separator`, a flat name such as `h.0.weight` also matches as `h/0/weight`.
    """

    def __init__(self, select: Patterns, separator: str | None = None) -> None:
        given = [select] if isinstance(select, str | tuple) else list(select)
        if not given:
            raise MismatchError("select is empty. Give a pattern, or leave it out to take all.")
        self.patterns = [Pattern.parse(pattern) for pattern in given]
        self._takes_all = all(pattern.negated for pattern in self.patterns)
        self._separators = [separator] if separator else []
        self._root = _Branch()
        for pattern in self.patterns:
            self._root.add(pattern)

    def __contains__(self, path: Any) -> bool:
        return self.takes([path])

    def takes(self, spellings: Iterable[KeyPath]) -> bool:
        """Tell whether a leaf is selected, given each path by which it is known."""
        paths = {one for path in spellings for one in (path, split_names(path, self._separators))}
        signs = {pattern.negated for path in paths for pattern in self._root.matching(path)}
        return True not in signs and (self._takes_all or False in signs)

    def unused(self, paths: Iterable[KeyPath]) -> list[str]:
        """Return the patterns that match none of `paths`, as they are written."""
        used = {id(pattern) for path in paths for pattern in self._root.matching(path)}
        return [pattern.text for pattern in self.patterns if id(pattern) not in used]
