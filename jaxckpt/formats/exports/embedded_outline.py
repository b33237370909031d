"""The outline that keeps a pytree's classes, keys, values and metadata inside another format.

A writer stores it where that format's own reader does not look, such as in a zip file's comments,
so other programs read the file as usual. `encode` makes it, and `applied` uses it on opening.
"""

import base64
import contextlib
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxckpt.errors import CheckpointError
from jaxckpt.formats.exports.leaf_names import NamedLeaf
from jaxckpt.sources.base import Source
from jaxckpt.sources.lazy import Lazy, TreeSource
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.tree import encoding
from jaxckpt.tree.dtypes import native
from jaxckpt.tree.encoding import decode_value, encode_value, pack, unpack
from jaxckpt.tree.foreign import decode_foreign, encode_foreign, without_content
from jaxckpt.tree.outline import ArraySpec, Value, leaves
from jaxckpt.tree.paths import KeyPath, key_text
from jaxckpt.tree.private_text import with_digests

PREFIX = b"jaxckpt/1:"


def encode(source: Source, entries: Sequence[NamedLeaf]) -> bytes:
    """Return the outline, in ASCII, of a source whose leaves are written as `entries`."""
    names = {entry.path: entry.name for entry in entries}
    tree = encoding.encode_tree(with_digests(source.outline.root))
    encoding.check_depth(tree, "The state")
    foreign = source.foreign()
    if foreign is not None:
        foreign = without_content(foreign, len(source.outline.arrays))
    optional = {} if foreign is None else {"foreign": encode_foreign(foreign)}
    body = pack(
        {
            **optional,
            **tree.as_fields(),
            "names": [names.get(path) for path, _ in leaves(source.outline.root)],
            "metadata": encode_value(source.facts.metadata),
            **encoding.encode_specs(source.outline.arrays),
        }
    )
    return PREFIX + base64.b64encode(_checksum(body) + body)


def applied(source: TreeSource, embedded: bytes) -> TreeSource:
    """Return a source with the tree that its embedded outline describes.

    The source is returned as it is if there is no outline, if that is of a later version, or if
    another tool has carried it over into a file with other contents.
    """
    if not embedded.startswith(PREFIX):
        return source
    location = source.facts.locations[0]
    with parsing(location):
        body = _decoded(embedded)
        specs = encoding.decode_specs(body)
        tree = encoding.EncodedTree.among(body)
        root = encoding.decode_tree(tree, len(specs))
        encoding.check_depth(tree, location)
        named = [
            (tuple(name), leaf)
            for name, (_, leaf) in zip(body["names"], leaves(root), strict=True)
            if name is not None
        ]
        in_file = {tuple(map(key_text, path)): leaf for path, leaf in leaves(source.outline.root)}
        if in_file.keys() != dict(named).keys():
            return source
        if not all(_agrees(source, in_file[name], leaf, specs) for name, leaf in named):
            return source
        arrays: dict[int, Lazy] = {}
        claimed_ties: dict[int, dict[KeyPath, Lazy]] = {}
        for name, (path, leaf) in zip(body["names"], leaves(root), strict=True):
            if type(leaf) is int:
                stored: Any = in_file[tuple(name)]
                array = _as(specs[leaf], source.arrays[stored])
                # Another tool may since have changed one of two tied arrays, and kept this outline.
                if arrays.setdefault(leaf, array) is not array:
                    claimed_ties.setdefault(leaf, {})[path] = array
        in_order = [arrays[number] for number in range(len(specs))]
        metadata = decode_value(body["metadata"])
        foreign = None
        if "foreign" in body:
            foreign = decode_foreign(body["foreign"], len(specs), location)
            encoding.require(not (foreign.second and foreign.second.small_arrays), "its tree")
    return source.as_exported(root, in_order, claimed_ties, foreign).with_facts(
        metadata=metadata,
        records_ties=True,
        is_unordered=False,
        is_nameless=foreign is not None and foreign.is_nameless,
    )


def lists(embedded: bytes, names: Iterable[str]) -> bool:
    """Tell whether an embedded outline is sound, and names exactly these leaves of a flat file."""
    if embedded.startswith(PREFIX):
        with contextlib.suppress(CheckpointError), parsing("It"):
            return {name[0] for name in _decoded(embedded)["names"] if name} == set(names)
    return False


def _decoded(embedded: bytes) -> Any:
    data = base64.b64decode(embedded.removeprefix(PREFIX), validate=True)
    encoding.require(data[:4] == _checksum(data[4:]), "the description of its tree")
    return unpack(data[4:])


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")


def _agrees(
    source: TreeSource, stored: Value | int, noted: Value | int, specs: Sequence[ArraySpec]
) -> bool:
    """Tell whether a leaf in the file (`stored`) fits what the outline says of it (`noted`)."""
    if isinstance(stored, Value):
        return isinstance(noted, Value)
    spec = source.outline.arrays[stored]
    if isinstance(noted, int):
        return (spec.shape, native(spec.dtype)) == (specs[noted].shape, native(specs[noted].dtype))
    value = np.asarray(decode_value(noted.data))
    if (spec.shape, spec.dtype) != (value.shape, value.dtype):
        return False
    return source.arrays[stored].read(None).tobytes() == value.tobytes()


def _as(spec: ArraySpec, array: Lazy) -> Lazy:
    """Return an array under its saved spec, whose byte order the format may not have."""
    return Lazy(spec, lambda region: array.read(region).astype(spec.dtype, copy=False))
