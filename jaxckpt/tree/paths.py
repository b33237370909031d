"""Paths to leaves: sequences of keys, the text that people type for them, and patterns."""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxckpt.errors import MismatchError

Path = tuple[Hashable, ...]
PathLike = str | Path

_SPECIAL = re.compile(r"[\\/*]|^!")
_SEGMENT = re.compile(r"((?:\\.|[^\\/])*\\?)(?:/|\Z)", re.DOTALL)
_ESCAPED = re.compile(r"\\(.)", re.DOTALL)
_TOKEN = re.compile(r"\\.|.", re.DOTALL)


def key_text(key: Hashable) -> str:
    """Return a key as a person types it, before escaping."""
    return key if type(key) is str else str(key)


def format_path(path: Iterable[Hashable]) -> str:
    r"""Return a path as text, such as `params/layers/0/w`. A `/` inside a key becomes `\/`."""
    return "/".join(_SPECIAL.sub(r"\\\g<0>", key_text(key)) for key in path)


def label(path: Sequence[Hashable]) -> str:
    """Return a path for use in a message, where an empty one would be invisible."""
    return format_path(path) if path else "(the root)"


def parse_path(path: PathLike) -> Path:
    """Return the keys of a path that is given as text or as keys."""
    if not isinstance(path, str):
        return tuple(path) if isinstance(path, tuple | list) else (path,)
    return tuple(_ESCAPED.sub(r"\1", segment) for segment in _segments(path))


def _segments(text: str) -> list[str]:
    return [segment for segment in _SEGMENT.findall(text) if segment]


def names_key(typed: Hashable, key: Hashable) -> bool:
    """Tell whether a typed key stands for a key. Text cannot show a type, so "0" names 0 too."""
    return typed == key or (isinstance(typed, str) and typed == key_text(key))


def starts_with(path: Path, prefix: Path) -> bool:
    """Tell whether `path` lies at or under the typed `prefix`."""
    return len(path) >= len(prefix) and all(map(names_key, prefix, path))


@dataclass(frozen=True)
class Pattern:
    """A path with wildcards. One that names a subtree matches all of it."""

    text: str
    negated: bool
    parts: tuple[Any, ...]
    """Each is `...` for `**`, a regular expression for a key with `*`, or a key."""

    @classmethod
    def parse(cls, pattern: PathLike) -> "Pattern":
        """Read a pattern from text. A tuple of keys is taken literally."""
        if not isinstance(pattern, str):
            keys = parse_path(pattern)
            return cls(format_path(keys), False, keys)
        negated = pattern.startswith("!")
        return cls(pattern, negated, tuple(map(_compile, _segments(pattern[negated:]))))

    def matches(self, path: Path) -> bool:
        """Tell whether the pattern names `path` or one of its ancestors."""
        depths = [0]
        for part in self.parts:
            if part is ...:
                depths = list(range(depths[0], len(path) + 1))
            else:
                depths = [d + 1 for d in depths if d < len(path) and _accepts(part, path[d])]
            if not depths:
                return False
        return True


def _compile(segment: str) -> Any:
    if segment == "**":
        return ...
    tokens = _TOKEN.findall(segment)
    if "*" not in tokens:
        return "".join(token[-1] for token in tokens)
    return re.compile("".join(".*" if t == "*" else re.escape(t[-1]) for t in tokens), re.DOTALL)


def _accepts(part: Any, key: Hashable) -> bool:
    if isinstance(part, re.Pattern):
        return part.fullmatch(key_text(key)) is not None
    return names_key(part, key)


class Selection:
    """The leaves that a `select` argument names: any plain pattern, and no `!` pattern."""

    def __init__(self, select: PathLike | Sequence[PathLike]) -> None:
        given = [select] if isinstance(select, str | tuple) else list(select)
        self._patterns = [Pattern.parse(pattern) for pattern in given]
        self._taken = [pattern for pattern in self._patterns if not pattern.negated]
        self._dropped = [pattern for pattern in self._patterns if pattern.negated]
        if not given:
            raise MismatchError("select is empty. Give a pattern, or leave it out to take all.")

    def __contains__(self, path: Path) -> bool:
        taken = not self._taken or any(pattern.matches(path) for pattern in self._taken)
        return taken and not any(pattern.matches(path) for pattern in self._dropped)

    def unused(self, paths: Sequence[Path]) -> list[str]:
        """Return the patterns that match none of `paths`."""
        return [p.text for p in self._patterns if not any(map(p.matches, paths))]
