"""Equinox's `tree_serialise_leaves`: npy records in a row, perhaps after a line of JSON.

The file holds no names. Without a template it is a list, and with one its leaves in JAX's order.
"""

import contextlib
import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxckpt import limits
from jaxckpt.errors import CheckpointError, MismatchError
from jaxckpt.formats.format import Format
from jaxckpt.formats.shared import npy
from jaxckpt.formats.shared.json_files import parse_json
from jaxckpt.formats.shared.signatures import NPY
from jaxckpt.sources.lazy import Lazy, TreeSource
from jaxckpt.sources.omissions import stray_bytes
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.base import FileReader
from jaxckpt.text import count, printable
from jaxckpt.tree.describe import describe
from jaxckpt.tree.dtypes import named_dtype
from jaxckpt.tree.leaf_matching import NUMBERS, TEMPLATES_OWN
from jaxckpt.tree.outline import Child, Node, Outline, Value, fold, leaves, with_children
from jaxckpt.tree.paths import KeyPath
from jaxckpt.tree.wanted import Choices

_LONGEST_LINE = 1 << 20


def _first_record(file: FileReader) -> int | None:
    """Return where the records start, if they follow nothing but JSON."""
    if file.head.startswith(NPY):
        return 0
    if file.head.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] != b"{":
        return None
    start = file.read_bytes(0, _LONGEST_LINE).find(b"\n" + NPY)
    return None if start < 0 else start + 1


def _recognises(file: FileReader) -> bool:
    """One record alone is an npy file, unless its name says otherwise."""
    if (start := _first_record(file)) is None:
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
        source = TreeSource("equinox", file, records, stored=file.size, metadata=metadata)
    source.left_out = stray_bytes(file, offset, file.size, "follow its last array")
    source.retelling = functools.partial(_as_template, source)
    return source


def _with_bfloat16(record: Lazy) -> Lazy:
    """Equinox reads with `jnp.load`, to which two anonymous bytes are a bfloat16."""
    dtype = named_dtype(record.spec.dtype, np.dtype(jnp.bfloat16))
    spec = dataclasses.replace(record.spec, dtype=dtype)
    return Lazy(spec, lambda region: record.read(region).view(dtype))


def _as_template(source: TreeSource, like: Any, choices: Choices) -> bool:
    """Give the records the paths of a template's leaves."""
    if like is None or choices.at is not None or choices.rename is not None:
        return False
    root, total = describe(like, "template").root, len(source.arrays)
    if (paths := paths_of(root, total)) is None:
        stored = _paths(root, NUMBERS)
        raise MismatchError(
            f"it holds {count(total, 'array')} with no names, and the template has {len(stored):,} "
            "arrays and Python numbers. Build the template as the saved model was built, with "
            "what inspect(path).metadata says of it. Without a template, restore gives a list."
        )
    numbers: dict[KeyPath, Child] = {path: number for number, path in enumerate(paths)}
    found = (numbers.get(path, TEMPLATES_OWN) for path, _ in leaves(root))
    filled = fold(root, lambda _: next(found), with_children)
    source.outline = Outline(filled, source.outline.arrays)
    return True


def paths_of(template: Child, total: int) -> list[KeyPath] | None:
    """Return the leaves of a template that so many records fill, if their number fits."""
    # Many filter by `eqx.is_array` before they save, which drops the Python numbers.
    for values in (NUMBERS, ()):
        if len(paths := _paths(template, values)) == total:
            return paths
    return None


def _paths(template: Child, values: tuple[type, ...]) -> list[KeyPath]:
    """Return the paths of the arrays, and of the values of some types, in JAX's order."""
    ordered = leaves(fold(template, lambda leaf: leaf, _in_order_of_jax))
    return [p for p, leaf in ordered if not isinstance(leaf, Value) or type(leaf.data) in values]


def _in_order_of_jax(node: Node, children: list[Child]) -> Node:
    if node.kind not in ("dict", "defaultdict") or node.name:
        return with_children(node, children)
    items: list[Any] = list(zip(node.keys, children, strict=True))
    try:
        items.sort(key=lambda item: item[0])
    except TypeError:
        raise MismatchError("the template has a dict whose keys JAX cannot sort.") from None
    return Node(node.kind, [key for key, _ in items], [child for _, child in items])


FORMAT = Format(name="equinox", recognises=_recognises, open_file=_open)
