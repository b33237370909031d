"""Flax's MessagePack files, as `flax.serialization` writes and reads them."""

import functools
import math
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgpack

from jaxckpt.containers import messagepack
from jaxckpt.containers.messagepack import ARRAY, CHUNKED, COMPLEX, SCALAR
from jaxckpt.formats import t5x
from jaxckpt.formats.exports import embedded_outline
from jaxckpt.formats.exports.leaf_names import (
    NamedLeaf,
    NamingRules,
    bytes_of,
    name_leaves,
    nested_leaves,
    refuse,
    texts,
)
from jaxckpt.formats.format import Author, Format
from jaxckpt.sources.base import Source
from jaxckpt.sources.lazy import SecondReading, TreeSource, unreadable
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.base import FileReader
from jaxckpt.stores.destination import Destination
from jaxckpt.tree.dtypes import DType, is_numeric, little_endian
from jaxckpt.tree.foreign import SecondTree
from jaxckpt.tree.outline import ArraySpec, Node, Outline, leaves, walk
from jaxckpt.tree.paths import KeyPath
from jaxckpt.tree.wanted import TreeChanges

CHUNK_BYTES = 1 << 30
"""Flax cuts a larger array into flat chunks."""

_PARTIAL = "args", "keywords"
"""What Flax calls the two children of a `jax.tree_util.Partial`."""
_LONG_TEXT = b"\xd9"
"""Starts a text whose length follows in a byte. msgpack uses it only from 32 characters up."""
_LONE_ARRAY = re.compile(
    rb"(\x83%b\xc3\xa5shape.*?\xa6chunks.{1,3}\xa10)?" % re.escape(msgpack.packb(CHUNKED))
    + rb"\xc9(?P<length>.{4})[\x01\x03]\x93"
    + rb"([\x90-\x9f]|\xdc..)([\x00-\x7f]|\xcc.|\xcd..|\xce.{4}|\xcf.{8})*"
    + rb"(?P<name>[\xa0-\xbf\xd9])",
    re.DOTALL,
)
"""The start of a file that is one array, whole or in chunks, up to the name of its dtype."""


def _open(file: FileReader) -> TreeSource:
    """Open a file, reading all but the data of its arrays."""
    with parsing(file):
        tree, embedded = messagepack.read_tree(file)
        if not embedded:
            references = t5x.references_in(tree)
            if references:
                return t5x.with_arrays(file, tree, references)
        plain = tree if embedded else messagepack.mapped(tree, _without_placeholder)
        second = SecondReading(
            functools.partial(_second_reading, plain), functools.partial(_second_tree, plain)
        )
        source = TreeSource("flax", file, plain, stored=file.size, second=second)
    return embedded_outline.applied(source, embedded)


def _second_reading(tree: Any, source: TreeSource, like: Any, _: TreeChanges) -> TreeSource | None:
    """Let a template find its nodes as JAX has them, where Flax has stored them otherwise."""
    return None if like is None else source.with_tree(messagepack.mapped(tree, _as_in_jax))


def _second_tree(tree: Any, source: TreeSource) -> SecondTree | None:
    second = source.as_second_tree(messagepack.mapped(tree, _as_in_jax))
    second_paths = [path for path, _ in leaves(second.root)]
    usual_paths = [path for path, _ in leaves(source.outline.root)]
    return None if second_paths == usual_paths else second


def _author_of(file: FileReader) -> Author | None:
    """Tell who wrote a file. Only its start is read, so this works on one that is cut short."""
    if not messagepack.begins(file.head):
        return None
    if file.head == msgpack.packb({}) or _has_our_lone_array(file.head):
        return "jaxckpt"
    if messagepack.first_bytes(file).startswith(embedded_outline.PREFIX):
        return "jaxckpt"
    return "another"


def _has_our_lone_array(head: bytes) -> bool:
    """Tell whether a file is a single array that jaxckpt wrote.

    Such a file has no room for an outline. So `_Writer` marks it by writing a length in more bytes
    than it needs, which Flax never does.
    """
    match = _LONE_ARRAY.match(head)
    if match is None:
        return False
    return int.from_bytes(match["length"], "big") < 1 << 16 or match["name"] == _LONG_TEXT


def _without_placeholder(node: Any) -> Any:
    if type(node) is str and node.startswith(messagepack.IN_ORBAX_FOLDER):
        return unreadable("is stored apart, as Orbax does: give the folder that holds this file")
    return node


def _as_in_jax(node: Any) -> Any:
    """Undo the forms that Flax gives a `Partial`, and until 2022 gave a namedtuple."""
    if type(node) is dict and node.keys() == set(_PARTIAL):
        return [node[key] for key in _PARTIAL]
    if type(node) is dict and node.keys() == {"name", "fields", "values"}:
        fields = node["fields"]
        values = node["values"]
        if type(fields) is type(values) is dict and fields.keys() == values.keys():
            return {fields[key]: values[key] for key in fields}
    return node


def _objection(name: tuple[str, ...], spec: ArraySpec | None) -> str | None:
    if CHUNKED in name:
        return "has a key that Flax reserves"
    if spec is None or is_numeric(spec.dtype) or spec.dtype.kind in "mM":
        return None
    return f"is of dtype {spec.dtype}"


_RULES = NamingRules(
    format="flax",
    name=texts,
    value_types=(bool, int, float, complex, str, bytes),
    objection=_objection,
)


def _is_partial(node: object) -> bool:
    if not isinstance(node, Node):
        return False
    return node.name.endswith("tree_util:Partial") and tuple(node.keys) == (0, 1)


def _state_dict(outline: Outline) -> tuple[list[NamedLeaf], Any]:
    """Return a tree's leaves, and those in the form that `flax.serialization.from_bytes` takes."""
    partials = {path for path, node in walk(outline.root) if _is_partial(node)}

    def name(path: KeyPath) -> tuple[str, ...]:
        keys: Any = enumerate(path)
        return texts(
            tuple(_PARTIAL[key] if path[:depth] in partials else key for depth, key in keys)
        )

    def container(node: Node, items: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(_PARTIAL, items.values(), strict=True)) if _is_partial(node) else items

    entries = name_leaves(outline, _RULES._replace(name=name) if partials else _RULES)
    return entries, nested_leaves(outline, entries, "flax", container)


def _write(source: Source, destination: Destination) -> None:
    entries, tree = _state_dict(source.outline)
    embedded = embedded_outline.encode(source, entries)
    if not (isinstance(tree, dict) and tree):
        # The outline hides under the first key of a dict, and this tree has no such key.
        spec = next(iter(source.outline.arrays), None)
        is_plain_array = spec is not None and not spec.prng
        is_empty = spec is None and tree == {}
        if source.facts.metadata != {} or not (is_plain_array or is_empty):
            refuse("flax", [((), "leaves no room for its type or metadata. Put it in a dict")])
    arrays = [entry for entry in entries if entry.array is not None]
    is_lone = isinstance(tree, NamedLeaf)
    writer = _Writer(source, bytes_of(source, arrays, little_endian), is_lone)
    with destination.replace() as file:
        file.writelines(writer.encode(tree, embedded))


class _Writer:
    """Encodes a tree as MessagePack, in parts, so that no more than a part is in memory.

    Args:
        data: The bytes of each array, in the order of the tree.
        is_lone: Whether the whole tree is one array.
    """

    def __init__(self, source: Source, data: Iterator[Iterable[memoryview]], is_lone: bool) -> None:
        self.is_lone = is_lone
        self.specs = source.outline.arrays
        self.data = data
        self.packer = msgpack.Packer()

    def encode(self, node: Any, embedded: bytes = b"") -> Iterator[bytes | memoryview]:
        pack = self.packer.pack
        if isinstance(node, dict):
            if node and embedded:
                # The first key is written twice, first with our outline. A reader keeps only the
                # second value of a key, so Flax never sees the outline.
                yield self.packer.pack_map_header(len(node) + 1)
                yield pack(next(iter(node))) + pack(embedded)
            else:
                yield self.packer.pack_map_header(len(node))
            for key, child in node.items():
                yield pack(key)
                yield from self.encode(child)
        elif isinstance(node, NamedLeaf) and node.array is not None:
            yield from self._array(self.specs[node.array], next(self.data))
        elif node is not None and type(node.value) is complex:
            yield pack(msgpack.ExtType(COMPLEX, pack([node.value.real, node.value.imag])))
        else:
            yield pack(None if node is None else node.value)

    def _array(self, spec: ArraySpec, parts: Iterable[memoryview]) -> Iterator[bytes | memoryview]:
        pack = self.packer.pack
        itemsize = spec.dtype.itemsize
        if spec.nbytes <= CHUNK_BYTES:
            yield self._header(SCALAR if spec.kind == "scalar" else ARRAY, spec.shape, spec.dtype)
            yield from parts
            return
        step = CHUNK_BYTES // itemsize * itemsize
        shape = {str(axis): length for axis, length in enumerate(spec.shape)}
        # 0x83 starts a map of three entries. The value of the last, "chunks", follows in parts.
        yield b"\x83" + b"".join(map(pack, [CHUNKED, True, "shape", shape, "chunks"]))
        yield self.packer.pack_map_header(-(-spec.nbytes // step))
        done = 0
        for part in parts:
            while part:
                if done % step == 0:
                    length = min(step, spec.nbytes - done) // itemsize
                    yield pack(str(done // step)) + self._header(ARRAY, [length], spec.dtype)
                chunk = part[: step - done % step]
                part = part[step - done % step :]
                done += len(chunk)
                yield chunk

    def _header(self, code: int, shape: Sequence[int], dtype: DType) -> bytes:
        nbytes = math.prod(shape) * dtype.itemsize
        pack = self.packer.pack
        name = pack(dtype.name)
        if self.is_lone:  # Every reader takes this spelling, and it shows who wrote the file.
            name = _LONG_TEXT + bytes([len(dtype.name)]) + dtype.name.encode()
        # 0x93 starts a list of three, 0xC6 is bytes and 0xC9 an extension, with 32-bit lengths.
        fields = b"\x93" + pack(shape) + name + struct.pack(">BI", 0xC6, nbytes)
        return struct.pack(">BIB", 0xC9, len(fields) + nbytes, code) + fields


FORMAT = Format(
    name="flax",
    recognises=lambda file: messagepack.begins(file.head),
    open_file=_open,
    write=_write,
    check_leaves=_state_dict,
    author_of=_author_of,
    suffix=".msgpack",
    hub_file="flax_model.msgpack",
)
