"""safetensors files: the length of a JSON header in 8 bytes, that header, and the arrays' bytes.

They are read and written without the safetensors library, because that maps whole files into
memory, cannot give 8-bit floats to NumPy, and writes only arrays that are all in memory at once.
"""

import contextlib
import dataclasses
import functools
import json
import os
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import IO, Any

import ml_dtypes
import numpy as np

from jaxckpt.containers.json_files import parse_json
from jaxckpt.errors import CheckpointError, CorruptError, ReplacedError, UnsupportedError
from jaxckpt.formats.conventions import weight_index
from jaxckpt.formats.exports import embedded_outline
from jaxckpt.formats.exports.leaf_names import (
    NamedLeaf,
    NamingRules,
    bytes_of,
    name_leaves,
    spec_of,
    texts,
)
from jaxckpt.formats.format import Author, Format
from jaxckpt.limits import Limit
from jaxckpt.sources import strided
from jaxckpt.sources.base import Source, batches
from jaxckpt.sources.lazy import Lazy, TreeSource, unreadable
from jaxckpt.sources.parser_errors import declared, parsing
from jaxckpt.stores.base import FileReader, Range, Store
from jaxckpt.stores.destination import Destination
from jaxckpt.text import printable, size
from jaxckpt.tree.dtypes import little_endian
from jaxckpt.tree.encoding import naturals, require
from jaxckpt.tree.outline import ArraySpec

FILE_BYTES = Limit("JAXCKPT_SAFETENSORS_FILE_BYTES", 5_000_000_000, "bytes in one file")
"""A tree that is larger than this is written as several files and an index."""

RANK_OFFSETS = "DCP_SHARDING_INFO"
"""The key in the metadata of a file that a rank of `torch.distributed.checkpoint` has written."""

_METADATA = "__metadata__"
_LONGEST_HEADER = 100_000_000
_OUTLINE_ENTRY = b'"%b":"%b' % (weight_index.EMBEDDED_KEY.encode(), embedded_outline.PREFIX)
_PART_OF = "a part of "
"""This and the whole model's file name mark one part of a split model, whose index has the outline.

The mark stands in the part's metadata, where a single file has its outline.
"""
_FRAMEWORKS = ("pt", "tf", "flax", "np", "mlx")
_DTYPES = {
    code: little_endian(np.dtype(dtype))
    for code, dtype in {
        "BOOL": "?", "U8": "u1", "U16": "u2", "U32": "u4", "U64": "u8",
        "I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8",
        "F16": "f2", "BF16": ml_dtypes.bfloat16, "F32": "f4", "F64": "f8", "C64": "c8",
        "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
        "F8_E5M2": ml_dtypes.float8_e5m2, "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
        "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    }.items()
}  # fmt: skip
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def _recognises(file: FileReader) -> bool:
    # The header is shorter than 4 GiB, so the high half of its length is zero. JSON follows.
    return file.head[4:9] == b"\0\0\0\0{"


def _read_header(file: FileReader) -> tuple[Any, int]:
    """Return a file's header, and where its arrays start. Call it while `parsing`."""
    start = 8 + int.from_bytes(file.head[:8], "little")
    require(start - 8 <= _LONGEST_HEADER, "the length of its header")
    if start > file.size:
        raise EOFError
    return parse_json(file.read_bytes(8, start), file), start


def _open(file: FileReader) -> TreeSource:
    """Open one file as a flat dict, or as the tree that we saved in it."""
    with parsing(file):
        header, start = _read_header(file)
        path = str(file)
        metadata = dict(header.pop(_METADATA, None) or {})
        embedded = metadata.pop(weight_index.EMBEDDED_KEY, "").encode()
        stray = file.size - start - _end_of_arrays(header)
        if stray < 0:
            raise EOFError
        if stray and RANK_OFFSETS in metadata:  # One rank has written over a longer file.
            raise CorruptError(
                f"{printable(file)} has bytes after its last array, as when several ranks write "
                "one file at once. Let each write its own, with save_distributed=True."
            )
        require(not stray, "what follows its last array")
        tree = {
            name: _array(f"{name} in {path}", header[name], file.read, start) for name in header
        }
        source = TreeSource(
            "safetensors",
            path,
            tree,
            stored=file.size,
            second=weight_index.ALIASES,
            metadata=metadata,
            separator=".",
            is_unordered=True,
        )
    return embedded_outline.applied(source, embedded)


def _end_of_arrays(header: dict[str, Any]) -> int:
    """Return how many bytes the arrays take. They must leave no gap, and must not overlap."""
    end = 0
    for first, last in sorted(naturals(entry["data_offsets"]) for entry in header.values()):
        require(first == end <= last, "an array's offset")
        end = last
    return end


def _array(name: str, entry: dict[str, Any], fill: strided.Fill, start: int) -> Lazy:
    first, last = entry["data_offsets"]
    if entry["dtype"] == "F4":
        spec = declared(entry["shape"], np.dtype(ml_dtypes.float4_e2m1fn), name)
        require(spec.nbytes == 2 * (last - first), "an array's length")
        return strided.stored_array(spec, functools.partial(_unpacking, fill, start + first), 0)
    if entry["dtype"] not in _DTYPES:
        spec = declared(entry["shape"], np.dtype("V1"), name)
        return unreadable(f"is of dtype {entry['dtype']}, which jaxckpt cannot read", spec)
    spec = declared(entry["shape"], _DTYPES[entry["dtype"]], name)
    require(spec.nbytes == last - first, "an array's length")
    return strided.stored_array(spec, fill, start + first)


def _unpacking(fill: strided.Fill, start: int, ranges: Sequence[Range]) -> None:
    """Read 4-bit floats, which are stored two to a byte with the low half first.

    The offsets in `ranges` count elements from `start`, and each buffer gets a byte per element.
    """
    packed = [np.empty((at + len(out) + 1) // 2 - at // 2, np.uint8) for at, out in ranges]
    fill([(start + at // 2, data) for (at, _), data in zip(ranges, packed, strict=True)])
    for (at, out), data in zip(ranges, packed, strict=True):
        out[:] = np.stack([data & 15, data >> 4], 1).reshape(-1)[at % 2 :][: len(out)]


def _objection(name: tuple[str, ...], spec: ArraySpec | None) -> str | None:
    """Say why a leaf cannot be written. `spec` is None for a Python value."""
    if name == (_METADATA,):
        return "has the name that safetensors reserves"
    if spec is not None and little_endian(spec.dtype) not in _CODES:
        return f"is of dtype {spec.dtype}"
    return None


_RULES = NamingRules(
    format="safetensors",
    name=lambda path: (".".join(texts(path)) if path else "array",),
    value_types=(bool, int, float),
    objection=_objection,
)


def _write(source: Source, destination: Destination) -> None:
    """Write one file, or several and an index, and remove an earlier export of either form."""
    entries = name_leaves(source.outline, _RULES)
    embedded = embedded_outline.encode(source, entries).decode()
    groups = list(
        batches(entries, lambda entry: spec_of(source, entry).nbytes, FILE_BYTES.value)
    ) or [[]]
    # With wider elements first, every array is aligned for the readers that map the file.
    groups = [
        sorted(group, key=lambda entry: -spec_of(source, entry).dtype.itemsize) for group in groups
    ]
    folder, name = destination.store.split()
    mark = embedded if len(groups) == 1 else _PART_OF + name
    metadata = _visible(source.facts.metadata) | {weight_index.EMBEDDED_KEY: mark}
    headers = [_header(source, group, metadata) for group in groups]

    def fill(file: IO[bytes], number: int) -> None:
        file.write(headers[number])
        for parts in bytes_of(source, groups[number], little_endian):
            file.writelines(parts)

    # The old parts are listed before anything is written, so that the parts of an export that
    # runs at the same time as this one are not taken for old.
    old_parts = _old_parts(destination.store, source.facts.locations)
    if len(groups) == 1:
        with destination.replace() as file:
            fill(file, 0)
    else:
        total = sum(spec_of(source, entry).nbytes for entry in entries)
        about = {"total_size": total, weight_index.EMBEDDED_KEY: embedded}
        largest = max(sum(spec_of(source, entry).nbytes for entry in group) for group in groups)
        _write_parts(destination, groups, about, fill, largest)
    if destination.may_replace:
        # A reader prefers the single file, so removing the other form never shows a mixture.
        folder.delete([name + weight_index.SUFFIX if len(groups) == 1 else name])
    if old_parts:
        with contextlib.suppress(OSError, CheckpointError):  # The next export tries again.
            folder.delete(old_parts - weight_index.listed_in(folder))
    folder.sync()


def _own_metadata(metadata: Any) -> dict[str, str]:
    """Keep the entry "format", by which transformers decides whether to transpose the matrices."""
    framework = metadata.get("format") if isinstance(metadata, dict) else None
    return {"format": framework} if type(framework) is str and framework in _FRAMEWORKS else {}


def _visible(metadata: Any) -> dict[str, str]:
    """Return the metadata that other readers can see. The format allows only strings in it."""
    items = metadata.items() if isinstance(metadata, dict) else ()
    shown = {
        key: value
        for key, value in items
        if type(key) is str and type(value) is str and (key + value).isprintable()
    }
    shown.pop(weight_index.EMBEDDED_KEY, None)
    # transformers refuses metadata without a format. Under "pt" it takes the arrays as they are.
    return {"format": "pt", **shown}


def _header(source: Source, entries: Sequence[NamedLeaf], metadata: dict[str, str]) -> bytes:
    """Return all that precedes the arrays in a file, padded so that they start aligned."""
    header: dict[str, Any] = {_METADATA: metadata}
    offset = 0
    for entry in entries:
        spec = spec_of(source, entry)
        header[entry.name[0]] = {
            "dtype": _CODES[little_endian(spec.dtype)],
            "shape": spec.shape,
            "data_offsets": [offset, offset + spec.nbytes],
        }
        offset += spec.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LONGEST_HEADER:
        raise UnsupportedError(
            f"The names, Python values and metadata take {size(len(text))}, and safetensors allows "
            f"{size(_LONGEST_HEADER)}. Store the large ones as arrays, or use jaxckpt's own format."
        )
    return len(text).to_bytes(8, "little") + text


def _write_parts(
    destination: Destination,
    groups: list[list[NamedLeaf]],
    about: dict[str, Any],
    fill: Callable[[IO[bytes], int], None],
    largest: int,
) -> None:
    """Write a split model. The parts get their names once all are written, and the index last.

    Args:
        groups: The leaves of each part.
        about: The metadata of the index.
        fill: Writes the part with a given number to a stream.
        largest: The bytes of the arrays in the largest part.
    """
    folder, name = destination.store.split()
    total = len(groups)
    stem = PurePath(name).stem
    published: set[str] = set()

    def names(tag: str) -> list[str]:
        return [
            f"{stem}{tag}-{number:05}-of-{total:05}.safetensors" for number in range(1, total + 1)
        ]

    @contextlib.contextmanager
    def part(name: str) -> Iterator[IO[bytes]]:
        with folder.replace(name, overwrite=False, size=largest) as file:
            yield file
        published.add(name)

    # The old index must stay true until the new one replaces it, so no name is used twice.
    tag = "" if folder.names().isdisjoint(names("")) else f"-{secrets.token_hex(4)}"
    chosen = names(tag)
    files = {
        entry.name[0]: part_name
        for part_name, group in zip(chosen, groups, strict=True)
        for entry in group
    }
    index = dataclasses.replace(destination, store=weight_index.index_of(destination.store))
    try:
        with index.replace() as listing:
            listing.write(json.dumps({"metadata": about, "weight_map": files}, indent=2).encode())
            with contextlib.ExitStack() as unnamed:
                for number, part_name in enumerate(chosen):
                    # The inner `with` closes only the stream. The stack gives the part its name.
                    with unnamed.enter_context(part(part_name)) as file:
                        fill(file, number)
            if not folder.names() >= published:
                raise ReplacedError(
                    f"Another export to {destination.store} has removed the parts of this one, so "
                    "nothing was committed. Let one export at a time write there."
                )
    except BaseException:
        if published:
            folder.delete(published - weight_index.listed_by(index.store))
        raise


def _old_parts(file: Store, sources: Sequence[str]) -> set[str]:
    """Return the parts of earlier exports to a file, except those that this export reads from.

    Such a part is named after the file. Either the file's index lists it, or its own header says
    that it was written for that file, by an export that was killed before it wrote an index.
    """
    folder, name = file.split()
    named = re.compile(re.escape(PurePath(name).stem) + r"(-[0-9a-f]{8})?-\d+-of-\d+\.safetensors")
    listed = weight_index.listed_by(weight_index.index_of(file))
    read = {os.path.realpath(location) for location in sources}

    def is_old(part: str) -> bool:
        with contextlib.suppress(OSError, CheckpointError), folder.open(part) as opened:
            if not _recognises(opened):
                return part in listed and not opened.size
            if part in listed:
                return True
            with parsing(opened):
                metadata = _read_header(opened)[0][_METADATA]
                return bool(metadata[weight_index.EMBEDDED_KEY] == _PART_OF + name)
        return False

    parts = listed
    with contextlib.suppress(OSError):  # The right to write a file gives none to list its folder.
        parts = listed | folder.names()
    unread = (part for part in parts if named.fullmatch(part))
    unread = (part for part in unread if os.path.realpath(folder.child(part).location) not in read)
    return set(filter(is_old, unread))


def _author_of(file: FileReader) -> Author | None:
    if not _recognises(file):
        return weight_index.author_of(file) if file.name.endswith(weight_index.SUFFIX) else None
    length = min(int.from_bytes(file.head[:8], "little"), _LONGEST_HEADER)
    if _OUTLINE_ENTRY not in file.read_bytes(8, 8 + length):
        return "another"
    try:
        # Another tool may have carried our outline over into a file with other arrays.
        return "jaxckpt" if _open(file).facts.records_ties else "another"
    except CheckpointError:
        return "jaxckpt"


FORMAT = Format(
    name="safetensors",
    recognises=_recognises,
    open_file=_open,
    write=_write,
    check_leaves=lambda outline: name_leaves(outline, _RULES),
    author_of=_author_of,
    may_split=True,
    own_metadata=_own_metadata,
    suffix=".safetensors",
    hub_file="model.safetensors",
)
