"""Keras 3: a `.keras` archive, a `.weights.h5`, and weights that are split under a `.weights.json`.

All three give one tree, in which a layer's `vars` are a list.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxckpt.containers import signatures, zips
from jaxckpt.containers.json_files import (
    LISTING_BYTES,
    missing,
    parse_json,
    read_json,
    require_beside,
)
from jaxckpt.errors import CheckpointError
from jaxckpt.formats.conventions import weight_index
from jaxckpt.formats.format import Format
from jaxckpt.sources.lazy import TreeSource
from jaxckpt.sources.omissions import Omission
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.base import FileReader
from jaxckpt.stores.sections import Section
from jaxckpt.text import printable
from jaxckpt.tree.encoding import require
from jaxckpt.tree.nesting import Keys, nest, split_name

INDEX = ".weights.json"
_WEIGHTS = re.compile(r"model(_\d+)?\.weights\.h5")
_VARS = "vars"
_SETTINGS = "config.json", "metadata.json"


def _recognises(file: FileReader) -> bool:
    archive = zips.open_archive(file)
    if archive is None:
        return file.name.lower().endswith(INDEX) or _is_weights(file)
    names = archive.namelist()
    return "config.json" in names and any(map(_WEIGHTS.fullmatch, names))


def _is_weights(file: FileReader) -> bool:
    """Tell whether a file is HDF5 in which each dataset belongs to the `vars` of some object."""
    # The names of the first groups stand near the start, so most other files need no opening.
    may_be = _VARS.encode() in file.head or file.name.lower().endswith(".weights.h5")
    if not may_be or signatures.kind_of(file.head) != "hdf5":
        return False
    from jaxckpt.containers.hdf5 import Hdf5File

    with (
        contextlib.suppress(CheckpointError),  # The reader of HDF5 will say what is wrong.
        parsing(file),
        contextlib.closing(Hdf5File(file.stream, printable(file))) as opened,
    ):
        paths = [names for names, _ in _datasets(opened.tree)]
        has_lists = any(names[-2:] == (_VARS, "0") for names in paths)
        return has_lists and all(_VARS in names[:-1] for names in paths)
    return False


def _open(file: FileReader) -> TreeSource:
    with parsing(file), contextlib.ExitStack() as stack:
        if zips.open_archive(file) is not None:
            return _of_archive(file, stack)
        if signatures.kind_of(file.head) != "hdf5":
            return _of_index(file, stack)
        tree, left_out, attributes = _joined(file, {file: ()}, stack)
        return _source(file, tree, file.size, left_out=left_out, metadata=attributes).owning(stack)


def _source(file: FileReader, tree: Any, stored: int, **more: Any) -> TreeSource:
    return TreeSource("keras", file, tree, stored=stored, is_unordered=True, **more)


def _of_archive(file: FileReader, stack: contextlib.ExitStack) -> TreeSource:
    archive = zips.open_archive(file)
    assert archive is not None
    infos = {info.filename: info for info in archive.infolist()}
    members = {
        name: zips.Member(archive, file, info, checked=name in _SETTINGS)
        for name, info in infos.items()
        if name in _SETTINGS or _WEIGHTS.fullmatch(name)
    }
    weights = [member for name, member in members.items() if name not in _SETTINGS]
    parts = [stack.enter_context(Section(file, 0, one.size, one.fill)) for one in weights]
    tree, left_out, _ = _joined(file, dict.fromkeys(parts, ()), stack)
    metadata = {}
    for name in filter(members.__contains__, _SETTINGS):
        LISTING_BYTES.check(members[name].size, members[name].name)
        metadata[name.removesuffix(".json")] = parse_json(members[name].read(), file)
    source = _source(
        file,
        tree,
        file.size,
        # A member's checksum takes all of it to be read. That is not done just to list the arrays.
        before_reading=[member.check for member in weights],
        metadata=metadata,
        left_out=left_out + zips.unread(archive, file, members),
        has_checksums=True,
    )
    return source.owning(stack)


def _of_index(index: FileReader, stack: contextlib.ExitStack) -> TreeSource:
    listing = index.folder.child(index.name)
    groups: dict[str, list[str]] = {}
    for group, names in read_json(listing)["weight_map"].items():
        listed = [names] if type(names) is str else names
        for name in listed:
            groups.setdefault(name, []).append(group)
    if not groups:
        raise weight_index.lists_nothing(index)
    parts = {}
    for name in groups:
        require_beside(listing, name)
        try:
            part = stack.enter_context(index.folder.open(name))
            _ = part.size  # In a bucket, a missing file is noticed only at its first use.
        except FileNotFoundError:
            raise missing(index, name) from None
        parts[part] = groups[name]
    tree, left_out, _ = _joined(index, parts, stack)
    source = _source(index, tree, sum(part.size for part in parts), left_out=left_out)
    return source.with_facts(locations=[str(index), *map(str, parts)]).owning(stack, parts)


def _joined(
    whole: FileReader, parts: Mapping[FileReader, Sequence[str]], stack: contextlib.ExitStack
) -> tuple[Any, list[Omission], dict[str, Any]]:
    """Return the datasets of some HDF5 files as one tree, what that leaves out, and the attributes.

    Each file must hold the groups that are listed for it. The files stay open, on the stack.
    """
    from jaxckpt.containers.hdf5 import Hdf5File

    values: dict[Keys, Any] = {}
    left_out: list[Omission] = []
    attributes: dict[str, Any] = {}
    for part, groups in parts.items():
        opened = stack.enter_context(contextlib.closing(Hdf5File(part.stream, printable(part))))
        left_out += opened.omissions(part)
        attributes |= opened.attributes
        datasets = dict(_datasets(opened.tree))
        held = {"/".join(names[:depth]) for names in datasets for depth in range(len(names))}
        for group in groups:
            if group.strip("/") not in held:
                raise weight_index.not_in_its_file(whole, group, part.name)
        for names, dataset in datasets.items():
            keys = split_name("/".join(names), "/")
            require(keys not in values, "a weight that two of its files hold")
            values[keys] = dataset
    return nest(values), left_out, attributes


def _datasets(node: Any, names: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if type(node) is not dict:
        yield names, node
        return
    for name, child in node.items():
        yield from _datasets(child, (*names, name))


FORMAT = Format(name="keras", recognises=_recognises, open_file=_open)
