"""Equinox's `tree_serialise_leaves`: npy records in a row, perhaps after a line of JSON.

The file holds no names. Without a template it is restored as a list. With one, its records become
the template's leaves, in the order in which JAX flattens them.
"""

import contextlib
import dataclasses
from typing import Any

import ml_dtypes
import numpy as np

from jaxckpt import limits
from jaxckpt.containers import npy
from jaxckpt.containers.json_files import parse_json
from jaxckpt.containers.signatures import NPY
from jaxckpt.errors import CheckpointError
from jaxckpt.formats.format import Format
from jaxckpt.sources.lazy import Lazy, SecondReading, TreeSource
from jaxckpt.sources.omissions import stray_bytes
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.base import FileReader
from jaxckpt.text import printable
from jaxckpt.tree import by_position
from jaxckpt.tree.dtypes import named_dtype
from jaxckpt.tree.wanted import TreeChanges

_LONGEST_LINE = 1 << 20


def _first_record(file: FileReader) -> int | None:
    """Return the offset of the first npy record, or None if anything but JSON precedes it."""
    if file.head.startswith(NPY):
        return 0
    if file.head.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] != b"{":
        return None
    start = file.read_bytes(0, _LONGEST_LINE).find(b"\n" + NPY)
    return None if start < 0 else start + 1


def _recognises(file: FileReader) -> bool:
    """Accept a row of records. A lone one counts as an npy file, unless its name ends in .eqx."""
    start = _first_record(file)
    if start is None:
        return False
    if start or file.name.lower().endswith(".eqx"):
        return True
    with contextlib.suppress(CheckpointError), parsing(file):
        file.stream.seek(0)
        header = npy.read_header(file.stream)
        return not header.dtype.hasobject and file.read_bytes(header.end, header.end + 6) == NPY
    return False


def _open(file: FileReader) -> TreeSource:
    with parsing(file):
        offset = _first_record(file) or 0
        metadata = parse_json(file.read_bytes(0, offset), file) if offset else None
        records: list[Lazy] = []
        file.stream.seek(offset)
        # A file that is cut inside the signature enters the loop too, and is reported as damaged.
        while (start := file.stream.read(len(NPY))) and NPY.startswith(start):
            file.stream.seek(offset)
            if npy.read_header(file.stream).dtype.hasobject:
                break  # Only reading a pickle shows where it ends.
            file.stream.seek(offset)
            record = npy.lazy_array(file.stream, file.size, file.read, file)
            assert record is not None
            records.append(_with_bfloat16(record))
            limits.NODES.check(len(records), printable(file))
            offset = file.stream.seek(record.spec.nbytes, 1)
    return TreeSource(
        "equinox",
        file,
        records,
        stored=file.size,
        second=SecondReading(_as_template),
        metadata=metadata,
        left_out=stray_bytes(file, offset, file.size, "follow its last array"),
        is_nameless=True,
    )


def _with_bfloat16(record: Lazy) -> Lazy:
    """Read a dtype of two anonymous bytes as bfloat16, as Equinox does through `jnp.load`."""
    dtype = named_dtype(record.spec.dtype, np.dtype(ml_dtypes.bfloat16))
    spec = dataclasses.replace(record.spec, dtype=dtype)
    return Lazy(spec, lambda region: record.read(region).view(dtype))


def _as_template(source: TreeSource, like: Any, changes: TreeChanges) -> TreeSource | None:
    """Give the records the paths of a template's leaves."""
    root = by_position.as_template(range(len(source.arrays)), like, changes)
    return None if root is None else source.with_root(root)


FORMAT = Format(name="equinox", recognises=_recognises, open_file=_open)
