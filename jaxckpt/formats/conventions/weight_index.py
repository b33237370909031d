"""A model that is split over several files, with a Hugging Face index of which holds what."""

import contextlib
import posixpath
import re
from collections.abc import Callable
from typing import Any

from jaxckpt.containers.json_files import missing, read_json, require_beside
from jaxckpt.errors import CorruptError, ReplacedError, UnsupportedError
from jaxckpt.formats.exports import embedded_outline
from jaxckpt.formats.exports.leaf_names import texts
from jaxckpt.formats.format import Author
from jaxckpt.sources.lazy import Lazy, SecondReading, TreeSource
from jaxckpt.sources.omissions import Omission
from jaxckpt.stores.base import FileReader, Store
from jaxckpt.text import printable
from jaxckpt.tree.foreign import SecondTree
from jaxckpt.tree.outline import Value, leaves
from jaxckpt.tree.paths import label
from jaxckpt.tree.wanted import TreeChanges

SUFFIX = ".index.json"
EMBEDDED_KEY = "jaxckpt"


def index_of(file: Store) -> Store:
    """Return the index that stands in for a file when that is split."""
    folder, name = file.split()
    return folder.child(name + SUFFIX)


def is_index(file: FileReader) -> bool:
    """Tell whether a file is the index of a split model, in any encoding."""
    by_name = re.search(r"\.index(\.\w+)?\.json\Z", file.name.lower()) is not None
    return by_name or (_begins_as_index(file) and not file.name.lower().endswith(".weights.json"))


def _begins_as_index(file: FileReader) -> bool:
    start = rb'(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*\{\s*"(weight_map"|metadata".*"total_size")'
    return re.match(start, file.head.replace(b"\0", b""), re.DOTALL) is not None


def read_index(index: Store) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the file of each array, and the index's metadata. Every file is inside the folder."""
    content = read_json(index)
    files = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(files, dict) or not all(type(name) is str for name in files.values()):
        raise CorruptError(
            f'{printable(index)} is no index of weights: it needs a "weight_map" from the name of '
            "each array to the name of its file."
        )
    for name in dict.fromkeys(files.values()):
        require_beside(index, name)
    metadata = content.get("metadata")
    return files, metadata if isinstance(metadata, dict) else {}


def listed_by(index: Store) -> set[str]:
    """Return the files that an index lists. One that is absent or damaged lists none."""
    with contextlib.suppress(
        FileNotFoundError, NotADirectoryError, IsADirectoryError, CorruptError
    ):
        return {posixpath.normpath(name) for name in read_index(index)[0].values()}
    return set()


def listed_in(folder: Store) -> set[str]:
    """Return the files that any index in a folder lists, under whatever name it is kept."""
    indexes = (name for name in folder.names() if ".index." in name and ".json" in name)
    return set().union(*(listed_by(folder.child(name)) for name in indexes))


def author_of(index: FileReader) -> Author | None:
    """Tell who wrote a split model, by its index. None means that the file is no index."""
    try:
        files, about = read_index(index.folder.child(index.name))
    except CorruptError:
        if embedded_outline.PREFIX in index.head:
            return "jaxckpt"
        return "another" if _begins_as_index(index) else None
    embedded = str(about.get(EMBEDDED_KEY)).encode("ascii", "replace")
    return "jaxckpt" if embedded_outline.lists(embedded, files) else "another"


def open_index(index: Store, open_part: Callable[[Store], TreeSource]) -> TreeSource:
    """Open the files of an index as one flat dict."""
    files, about = read_index(index)
    with contextlib.ExitStack() as stack:
        parts: dict[str, TreeSource] = {}
        for name in dict.fromkeys(files.values()):
            path = index.split()[0].child(posixpath.normpath(name))
            try:
                stack.push(parts.setdefault(name, open_part(path)))
            except FileNotFoundError:
                raise _missing(index, name, files) from None
        source = _joined(index, files, list(parts.items()))
        embedded = about.get(EMBEDDED_KEY)
        if isinstance(embedded, str):
            source = embedded_outline.applied(source, embedded.encode("ascii", "replace"))
        outputs_first = any(part.facts.outputs_first for part in parts.values())
        left_out = list(source.facts.left_out)
        for name, part in parts.items():
            for omission in part.facts.left_out:
                left_out.append(omission._replace(name=f"{name}, {omission.name}"))
        source = source.with_facts(
            locations=[index.location, *(part.facts.locations[0] for part in parts.values())],
            outputs_first=outputs_first,
            is_unordered=not source.facts.records_ties and not outputs_first,
            left_out=left_out,
        )
        return source.owning(stack, [file for part in parts.values() for file in part.files])


def _missing(index: Store, name: str, files: dict[str, str]) -> Exception:
    with contextlib.suppress(FileNotFoundError):
        if read_index(index)[0] == files:
            return missing(index, name)
    return ReplacedError(f"{printable(index)} changed while it was opened. Try again.")


def lists_nothing(index: object) -> UnsupportedError:
    """Return the error for an empty index."""
    return UnsupportedError(f"{printable(index)} lists no arrays.")


def not_in_its_file(index: object, key: str, name: str) -> CorruptError:
    """Return the error for an entry of an index that its file does not hold."""
    return CorruptError(
        f"{printable(index)} says that {key!r} is in {name!r}, and it is not. "
        "Download the index and its files again, from one version of the model."
    )


def _joined(index: Store, files: dict[str, str], parts: list[tuple[str, TreeSource]]) -> TreeSource:
    if not parts:
        raise lists_nothing(index)
    first = parts[0][1].facts
    separator = first.separator or "/"
    held = {
        (name, separator.join(texts(path))): part.arrays[leaf]
        for name, part in parts
        for path, leaf in leaves(part.outline.root)
        if isinstance(leaf, int)
    }
    for key, name in files.items():
        if (name, key) not in held:
            raise not_in_its_file(index, key, name)
    tree = {key: held[name, key] for key, name in files.items()}
    # Hugging Face's loaders take all that the files hold, listed or not.
    tree |= {key: array for (_, key), array in held.items() if key not in files}
    twice = [f"{name}, {key}" for (name, key), array in held.items() if tree[key] is not array]
    left_out = [Omission(name, "another file has an array of that name") for name in twice]
    left_out += [
        Omission(f"{name}, {label(path)}", "a Python value in one part of a split model", "aside")
        for name, part in parts
        for path, leaf in leaves(part.outline.root)
        if isinstance(leaf, Value)
    ]
    return TreeSource(
        first.format,
        index,
        tree,
        stored=sum(part.stored or 0 for _, part in parts),
        second=ALIASES,
        metadata=first.metadata,
        separator=separator,
        has_checksums=all(part.facts.has_checksums for _, part in parts),
        left_out=left_out,
    )


def _arrays_and_aliases(source: TreeSource) -> tuple[dict[Any, Lazy], dict[str, Lazy]]:
    """Return a flat source's arrays by name, and the further names that its metadata gives some."""
    paths = sorted(source.outline.array_paths().items())
    arrays = {path[0]: source.arrays[number] for number, path in paths}
    metadata = source.facts.metadata
    if not isinstance(metadata, dict):
        return arrays, {}
    aliases = {
        alias: arrays[name]
        for alias, name in metadata.items()
        if type(name) is str and name in arrays and alias not in arrays
    }
    return arrays, aliases


def _with_aliases(source: TreeSource, like: Any, changes: TreeChanges) -> TreeSource | None:
    arrays, aliases = _arrays_and_aliases(source)
    if not aliases:
        return None
    # Each alias is an array of its own, so that a template may lack it and not the original.
    copies = {name: Lazy(array.spec, array.read) for name, array in aliases.items()}
    return source.with_tree(arrays | copies, spare=list(copies.values()))


def _tree_with_aliases(source: TreeSource) -> SecondTree | None:
    arrays, aliases = _arrays_and_aliases(source)
    return source.as_second_tree(arrays | aliases) if aliases else None


ALIASES = SecondReading(_with_aliases, _tree_with_aliases)
"""Lets a template ask for a tied weight by a name that `safetensors.torch.save_model` dropped.

That function stores a tied weight once, and maps each other name to the kept one in the metadata.
"""
