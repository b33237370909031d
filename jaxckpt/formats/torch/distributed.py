"""The folders of `torch.distributed.checkpoint`.

`.metadata` is a pickle that says, for each shard of each tensor, where in a `.distcp` file it lies.
There it is a whole `torch.save` of its own.
"""

import contextlib
import itertools
import math
import threading
from typing import Any

import numpy as np

from jaxckpt import pickles
from jaxckpt.errors import CorruptError, UnsupportedError
from jaxckpt.formats.format import Format
from jaxckpt.formats.shared.folders import unread_entries
from jaxckpt.formats.shared.json_files import LISTING_BYTES, leads_outside, missing, outside
from jaxckpt.formats.shared.nesting import Keys, nest
from jaxckpt.formats.shared.signatures import kind_of
from jaxckpt.formats.torch.files import read_zip
from jaxckpt.pickles import Inert, Instance
from jaxckpt.sources.lazy import Lazy, TreeSource, new_array, unreadable
from jaxckpt.sources.omissions import Omission, stray_bytes
from jaxckpt.sources.parser_errors import declared, parsing
from jaxckpt.stores.base import FileReader
from jaxckpt.stores.listing import Folder
from jaxckpt.stores.sections import Section
from jaxckpt.text import printable
from jaxckpt.tree.dtypes import decode_dtype
from jaxckpt.tree.encoding import naturals, require
from jaxckpt.tree.outline import ArraySpec
from jaxckpt.tree.regions import Region, extent, overlap, relative, slices, whole

_METADATA = ".metadata"
_TRANSFORMED = "was written through an extension, such as compression: save it without"


def _open_folder(folder: Folder) -> TreeSource | None:
    if not any(name.endswith(".distcp") for name in folder.entries):
        return None
    if not folder.has_file(_METADATA):
        raise CorruptError(
            f"{printable(folder)} is a torch.distributed.checkpoint without its hidden file "
            f"{_METADATA}, so its save or its copy did not finish. Copy that file too."
        )
    with parsing(folder), contextlib.ExitStack() as stack:
        with folder.store.open(_METADATA) as file:
            LISTING_BYTES.check(file.size, printable(file))
            metadata = pickles.read(file.stream, printable(file)).root
        reader = _Reader(folder, metadata, stack)
        paths = pickles.as_dict(metadata.get("planner_data")) or {}
        values: dict[Keys, Any] = {}
        for name, entry in metadata["state_dict_metadata"].items():
            keys = tuple(pickles.as_list(paths.get(name)) or [name])
            require(all(isinstance(key, str | int) for key in keys), "a path")
            require(keys not in values, "a path that two of its leaves share")
            values[keys] = reader.leaf(name, entry)
        stored = sum(file.size for file in reader.files.values())
        source = TreeSource("torch", folder, nest(values), stored=stored, separator=".")
        source.left_out = reader.omissions() + unread_entries(folder, reader.files)
        source.has_checksums = source.outputs_first = True
        source.files += reader.files.values()
        source.resources.enter_context(stack.pop_all())
        return source


def _numbers(size: Inert) -> tuple[int, ...]:
    """Return a `torch.Size`, or a plain tuple or list, as a tuple."""
    is_size = type(size) is Instance and size.class_name == "Size"
    return naturals(pickles.as_list(size.args[0] if is_size else size))


class _Reader:
    def __init__(self, folder: Folder, metadata: Instance, stack: contextlib.ExitStack) -> None:
        self._folder, self._stack = folder, stack
        self.files: dict[str, FileReader] = {}
        self._spans: dict[str, list[tuple[int, int]]] = {}
        self._left_out: list[Omission] = []
        self._places = {
            (index["fqn"], None if (at := index.get("offset")) is None else _numbers(at)): place
            for index, place in metadata["storage_data"].items()
        }

    def leaf(self, name: str, entry: Instance) -> Any:
        """Return a tensor, or the value that was pickled as bytes."""
        if "chunks" not in entry:
            if (section := self._section(self._places[name, None])) is None:
                return unreadable(_TRANSFORMED)
            saved = read_zip(section)
            self._left_out += [one._replace(name=f"{name}/{one.name}") for one in saved.left_out]
            return saved.tree
        properties = entry["properties"]
        kind = properties["dtype"] if properties.attrs else properties.state[0]
        try:
            dtype = np.dtype(bool) if kind.name == "bool" else decode_dtype(kind.name)
        except UnsupportedError:
            return unreadable(f"is of dtype {kind.full_name}")
        spec, shards = declared(_numbers(entry["size"]), dtype, self._folder), {}
        for chunk in entry["chunks"]:
            corner, shape = _numbers(chunk["offsets"]), _numbers(chunk["sizes"])
            region = tuple((a, a + n) for a, n in zip(corner, shape, strict=True))
            if (name, corner) in self._places and (all(shape) or not spec.nbytes):
                shards[region] = self._section(self._places[name, corner])
        if None in shards.values():
            return unreadable(_TRANSFORMED, spec)
        if spec.nbytes and not _tile(list(shards), spec):
            return unreadable("lacks some of its shards, or has them twice", spec)
        return _joined(spec, shards)

    def _section(self, place: Instance) -> Section | None:
        name, (start, length) = place["relative_path"], naturals([place["offset"], place["length"]])
        if name not in self.files:
            if leads_outside(name) or not self._folder.store.stays_inside(name):
                raise outside(self._folder.store.child(_METADATA), name)
            if self._folder.store.child(name).kind() != "file":
                raise missing(self._folder, name)
            self.files[name] = self._stack.enter_context(self._folder.store.open(name))
        if start + length > self.files[name].size:
            raise EOFError
        self._spans.setdefault(name, []).append((start, start + length))
        is_plain = not place.get("transform_descriptors")
        return Section(self.files[name], start, start + length) if is_plain else None

    def omissions(self) -> list[Omission]:
        """Return the bytes of its files that no shard takes."""
        for place in self._places.values():
            self._section(place)
        found = self._left_out
        for name, spans in self._spans.items():
            file, end = self.files[name], 0
            for start, stop in [*sorted(spans), (file.size, file.size)]:
                gap = stray_bytes(file, end, start, "belong to no tensor")
                found += [one._replace(name=f"{name}, {one.name}") for one in gap]
                end = max(end, stop)
        return found


def _tile(regions: list[Region], spec: ArraySpec) -> bool:
    """Tell whether shards cover an array once. Then each corner but its own is met evenly often."""
    box, odd = whole(spec.shape), set[tuple[int, ...]]()
    if any(overlap(region, box) != region for region in regions):
        return False
    axes = [n for n, span in enumerate(box) if any(region[n] != span for region in regions)]
    require(len(axes) <= 8, "the number of axes along which a tensor is cut")
    for region in [*regions, box]:
        odd ^= set(itertools.product(*(region[axis] for axis in axes)))
    return not odd and sum(math.prod(extent(one)) for one in regions) == math.prod(spec.shape)


def _joined(spec: ArraySpec, shards: dict[Region, Any]) -> Lazy:
    opened: dict[Region, Lazy] = {}
    lock = threading.Lock()

    def shard(region: Region) -> Lazy:
        with lock:
            if region not in opened:
                section = shards[region]
                require(kind_of(section.read_bytes(0, 4)) == "zip", "a shard")
                found = read_zip(section).tree
                is_right = isinstance(found, Lazy) and found.spec.shape == extent(region)
                require(is_right and found.spec.dtype == spec.dtype, "a shard's shape or dtype")
                opened[region] = found
            return opened[region]

    def read(region: Region | None) -> np.ndarray:
        wanted = whole(spec.shape) if region is None else region
        parts = {one: part for one in shards if (part := overlap(one, wanted)) is not None}
        if len(parts) == 1:
            (only,) = parts
            return shard(only).read(relative(wanted, only))
        result = new_array(extent(wanted), spec.dtype)
        for one, part in parts.items():
            result[slices(part, wanted)] = shard(one).read(relative(part, one))
        return result

    return Lazy(spec, read)


FORMAT = Format(name="torch.distributed", open_folder=_open_folder)
