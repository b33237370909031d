"""The leaves that another format is to hold: each one's name, decided first, and its bytes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.errors import UnsupportedError
from jaxckpt.limits import NESTING
from jaxckpt.runtime import context
from jaxckpt.sources.base import Source
from jaxckpt.sources.padding import with_zero_padding
from jaxckpt.stores.buffers import as_bytes
from jaxckpt.text import count, text_table
from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.encoding import decode_value
from jaxckpt.tree.outline import ArraySpec, Node, Outline, Value, fold, leaves, walk
from jaxckpt.tree.paths import KeyPath, format_path, key_text, label


class NamedLeaf(NamedTuple):
    """A leaf that the format's own reader will see."""

    path: KeyPath
    name: tuple[str, ...]
    """Its keys in the file. A flat format has one."""
    array: int | None
    """Its number in the outline, or None for a Python value."""
    value: Any = None


class NamingRules(NamedTuple):
    """What a format can hold, and what it calls each leaf."""

    format: str
    """The format's name, for messages."""
    name: Callable[[KeyPath], tuple[str, ...]]
    """Gives the keys in the file for a leaf's path."""
    value_types: tuple[type, ...]
    """The types of Python value that the format can store."""
    objection: Callable[[tuple[str, ...], ArraySpec | None], str | None]
    """Says why a leaf cannot be written, or returns None. The spec of a Python value is None."""


def texts(path: KeyPath) -> tuple[str, ...]:
    """Return the keys of a path as text."""
    return tuple(map(key_text, path))


def name_leaves(outline: Outline, rules: NamingRules) -> list[NamedLeaf]:
    """Return the leaves to write, or refuse the tree and list each leaf that cannot be written.

    A function, or a Python value inside an instance of a class, is a setting and not data. If the
    format cannot store one, it is kept in the embedded outline alone, and is no reason to refuse.
    """
    entries = []
    problems = []
    classes = {
        path for path, node in walk(outline.root) if isinstance(node, Node) and _is_class(node)
    }
    for path, leaf in leaves(outline.root):
        if not isinstance(leaf, Value):
            entries.append(NamedLeaf(path, rules.name(path), leaf))
            continue
        if _is_plain(leaf):
            value = decode_value(leaf.data)
            if type(value) in rules.value_types:
                entries.append(NamedLeaf(path, rules.name(path), None, value))
                continue
        if not leaf.is_function and not any(path[:depth] in classes for depth in range(len(path))):
            problems.append((path, f"is {_described(leaf)}"))
    for entry in entries:
        spec = None if entry.array is None else outline.arrays[entry.array]
        if not all(map(_is_unicode, entry.name)):
            problems.append((entry.path, "has a key that is not valid Unicode"))
            continue
        problem = rules.objection(entry.name, spec)
        if problem:
            problems.append((entry.path, problem))
    refuse(rules.format, problems + clashes([(entry.path, entry.name) for entry in entries]))
    return entries


def nested_leaves(
    outline: Outline,
    entries: Sequence[NamedLeaf],
    format: str,
    container: Callable[[Node, dict[str, Any]], Any],
) -> Any:
    """Return entries in the shape of their tree, for a format that nests under text keys.

    A leaf with no entry is left out. `container` makes what stands for a node, from its children
    by key.
    """
    paths = [path for path, _ in walk(outline.root)]
    problems = clashes([(path, texts(path)) for path in paths])
    problems += [(path, "has a key that is not valid Unicode") for path in paths if _bad_key(path)]
    problems += [(path, "is nested too deeply") for path in paths if len(path) == NESTING.value]
    refuse(format, problems)
    by_path = {entry.path: entry for entry in entries}
    # None is a node of a pytree, so Ellipsis marks a leaf that has no entry.
    in_order = (by_path.get(path, ...) for path, _ in leaves(outline.root))

    def on_node(node: Node, children: list[Any]) -> Any:
        items = zip(texts(tuple(node.keys)), children, strict=True)
        kept = {key: child for key, child in items if child is not ...}
        return None if node.kind == "none" else container(node, kept)

    return fold(outline.root, lambda _: next(in_order), on_node)


def _is_class(node: Node) -> bool:
    return node.kind in ("custom", "nnx")


def _described(leaf: Value) -> str:
    value = decode_value(leaf.data)
    if type(value) is int:
        return "an integer of more than 64 bits"
    return f"a Python value of type {type(value).__name__}"


def _bad_key(path: KeyPath) -> bool:
    return not all(map(_is_unicode, texts(path[-1:])))


def _is_plain(leaf: Value) -> bool:
    """Tell whether a value is None, a number of up to 64 bits, bytes, or valid Unicode text."""
    if type(leaf.data) is list:
        return leaf.data[:1] == ["complex"]
    return type(leaf.data) is not str or _is_unicode(leaf.data)


def _is_unicode(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


def clashes(named: Sequence[tuple[KeyPath, tuple[str, ...]]]) -> list[tuple[KeyPath, str]]:
    """Return a problem for each path whose name an earlier one has."""
    first: dict[tuple[str, ...], KeyPath] = {}
    problems = []
    for path, name in named:
        other = first.setdefault(name, path)
        if other != path:
            both = f"{other!r} and {path!r}" if label(other) == label(path) else label(other)
            problems.append((path, f"would share the name {'/'.join(name)!r} with {both}"))
    return problems


def refuse(format: str, problems: Sequence[tuple[KeyPath, str]]) -> None:
    """Raise the error that lists some leaves and their problems, if there are any."""
    if not problems:
        return
    rows = [(label(path), problem) for path, problem in problems]
    raise UnsupportedError(
        f"The {format} format cannot hold {count(len(problems), 'leaf', 'leaves')}\n"
        f"{text_table(rows, 50)}\n"
        "Nothing was written. Save in jaxckpt's own format, or rename or cast them. To write only "
        "the rest, drop them.",
        leaves=tuple(format_path(path) for path, _ in problems),
    )


def spec_of(source: Source, entry: NamedLeaf) -> ArraySpec:
    """Return the spec of an entry. A Python value is an array with no axes."""
    if entry.array is None:
        return ArraySpec((), np.asarray(entry.value).dtype)
    return source.outline.arrays[entry.array]


def bytes_of(
    source: Source, entries: Sequence[NamedLeaf], order: Callable[[DType], DType]
) -> Iterator[Iterable[memoryview]]:
    """Yield, for each entry, its C-order bytes in parts. `order` chooses the byte order."""

    def encoded(parts: Iterable[np.ndarray], copy: bool | None) -> Iterator[memoryview]:
        for part in parts:
            if part.nbytes:
                ordered = np.array(part, order(part.dtype), order="C", copy=copy)
                yield as_bytes(with_zero_padding(ordered)).data
                context.count_written(part.nbytes)

    arrays = source.stream_each(entry.array for entry in entries if entry.array is not None)
    for entry in entries:
        parts = [np.asarray(entry.value)] if entry.array is None else next(arrays)
        # An array that another thread may change is always copied. None copies only if needed.
        copy = True if entry.array in source.changeable else None
        yield encoded(parts, copy)
