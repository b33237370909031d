"""The folders of `torch.distributed.checkpoint`.

`.metadata` is a pickle that says, for each shard of each tensor, where in a `.distcp` file it lies.
There it is a whole `torch.save` of its own, which may be compressed, or a tensor of a safetensors
file. With `use_collectives=False`, each rank writes such a pickle for its own shards.
"""

import contextlib
import functools
import re
import threading
import zipfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt import limits, pickles
from jaxckpt.containers.folders import unread_entries
from jaxckpt.containers.json_files import LISTING_BYTES, leads_outside, missing, outside
from jaxckpt.containers.signatures import kind_of
from jaxckpt.errors import CorruptError
from jaxckpt.formats import safetensors
from jaxckpt.formats.format import Format
from jaxckpt.formats.torch import four_bits, hub_shards, shards
from jaxckpt.formats.torch.files import read_zip
from jaxckpt.formats.torch.objects import tensor_dtype
from jaxckpt.pickles import Inert, Instance
from jaxckpt.sources import decoded
from jaxckpt.sources.lazy import Lazy, TreeSource, unreadable
from jaxckpt.sources.omissions import Omission, digest, stray_bytes
from jaxckpt.sources.parser_errors import declared, parsing
from jaxckpt.stores.base import FileReader, Range
from jaxckpt.stores.listing import Folder
from jaxckpt.stores.sections import Section
from jaxckpt.text import printable
from jaxckpt.tree.encoding import naturals, require
from jaxckpt.tree.nesting import Keys, nest
from jaxckpt.tree.outline import ArraySpec, Region, extent

_METADATA = ".metadata"
_FILE_OF_A_RANK = re.compile(r"__(\d{1,9})(\.metadata|_\d+\.distcp)")
_ZSTANDARD = ("stream.zstd/1",)
# Zstandard shrinks a tensor of zeros, such as a new optimiser's, some 32,000 times.
_COMPRESSION_CREDIT = 400
_STEP = 4 << 20


class _Place(NamedTuple):
    """The bytes of one shard or value, and the extensions through which they were written."""

    file: str
    start: int
    stop: int
    extensions: tuple[str, ...]


def _open_folder(folder: Folder) -> TreeSource | None:
    if not any(name.endswith(".distcp") for name in folder.entries):
        return hub_shards.open_folder(folder)
    listings = _listings(folder)
    with parsing(folder), contextlib.ExitStack() as stack:
        reader = _Reader(folder, stack)
        for name in listings:
            with folder.store.open(name) as file:
                LISTING_BYTES.check(file.size, printable(file))
                reader.add(pickles.read(file.stream, printable(file)).root, name)
        source = TreeSource("torch", folder, reader.tree(), stored=reader.stored, separator=".")
        source = source.with_facts(
            left_out=reader.omissions() + unread_entries(folder, [*reader.files, *listings]),
            has_checksums=reader.has_checksums,
            outputs_first=True,
        )
        return source.owning(stack, reader.files.values())


def _listings(folder: Folder) -> list[str]:
    """Return the one file that lists all shards, as PyTorch prefers it, or else each rank's."""
    if folder.has_file(_METADATA):
        return [_METADATA]
    matches = [match for match in map(_FILE_OF_A_RANK.fullmatch, folder.entries) if match]
    if not any(match[2] == _METADATA for match in matches):
        raise CorruptError(
            f"{printable(folder)} is a torch.distributed.checkpoint without its hidden file "
            f"{_METADATA}, so its save or its copy did not finish. Copy that file too."
        )
    listings = []
    for rank in range(max(int(match[1]) for match in matches) + 1):
        listings.append(f"__{rank}{_METADATA}")
        if not folder.has_file(listings[-1]):
            raise CorruptError(
                f"{printable(folder)} is a torch.distributed.checkpoint without {listings[-1]}, so "
                f"the save of rank {rank}, or the copy, did not finish. Copy that file too."
            )
    return listings


def _numbers(size: Inert) -> tuple[int, ...]:
    """Return a `torch.Size`, or a plain tuple or list, as a tuple."""
    is_size = type(size) is Instance and size.class_name == "Size"
    return naturals(pickles.as_list(size.args[0] if is_size else size))


class _Entry(NamedTuple):
    """What one listing says of a leaf, with the place of each shard by its corner."""

    name: str
    description: Instance
    places: dict[tuple[int, ...] | None, _Place]


class _Reader:
    """Gathers the listings of a folder, and makes its tree. Use it while `parsing`."""

    def __init__(self, folder: Folder, stack: contextlib.ExitStack) -> None:
        self._folder = folder
        self._stack = stack
        self.files: dict[str, FileReader] = {}
        self._entries: dict[Keys, list[_Entry]] = {}
        self._spans: dict[str, list[tuple[int, int]]] = {}
        self._left_out: list[Omission] = []
        self._is_compressed = False
        self._safetensors: dict[tuple[str, int], dict[str, tuple[Region, Lazy]]] = {}

    @property
    def stored(self) -> int:
        """The size to which the limit on expansion is applied."""
        total = sum(file.size for file in self.files.values())
        return total * _COMPRESSION_CREDIT if self._is_compressed else total

    @property
    def has_checksums(self) -> bool:
        """Whether every shard is a zip file."""
        return not self._safetensors

    def add(self, metadata: Instance, listing: str) -> None:
        """Take note of the leaves in one listing."""
        places: dict[str, dict[tuple[int, ...] | None, _Place]] = {}
        for index, place in metadata["storage_data"].items():
            corner = None if index.get("offset") is None else _numbers(index["offset"])
            places.setdefault(index["fqn"], {})[corner] = self._place(place, listing)
        paths = pickles.as_dict(metadata.get("planner_data")) or {}
        seen: set[Keys] = set()
        for name, description in metadata["state_dict_metadata"].items():
            keys = tuple(pickles.as_list(paths.get(name)) or [name])
            require(all(isinstance(key, str | int) for key in keys), "a path")
            require(keys not in seen, "a path that two of its leaves share")
            seen.add(keys)
            entry = _Entry(name, description, places.get(name, {}))
            self._entries.setdefault(keys, []).append(entry)
        self._find_safetensors(metadata, places)

    def _place(self, place: Instance, listing: str) -> _Place:
        name = place["relative_path"]
        start, length = naturals([place["offset"], place["length"]])
        if name not in self.files:
            if leads_outside(name) or not self._folder.store.stays_inside(name):
                raise outside(self._folder.store.child(listing), name)
            if self._folder.store.child(name).kind() != "file":
                raise missing(self._folder, name)
            self.files[name] = self._stack.enter_context(self._folder.store.open(name))
        if start + length > self.files[name].size:
            raise EOFError
        self._spans.setdefault(name, []).append((start, start + length))
        extensions = tuple(map(str, pickles.as_list(place.get("transform_descriptors")) or ()))
        self._is_compressed = self._is_compressed or extensions == _ZSTANDARD
        return _Place(name, start, start + length, extensions)

    def _find_safetensors(
        self, metadata: Instance, places: dict[str, dict[tuple[int, ...] | None, _Place]]
    ) -> None:
        """Open the tensors that are stored in the safetensors form, if this save uses it.

        In that form a `.distcp` file ends in one safetensors file, and the listing gives its start
        as the offset of every tensor in it. The listing does not say which form is used. A save
        has only one, so the search ends at the first tensor that is in the other.
        """
        entries = metadata["state_dict_metadata"]
        names = (name for name in entries if "chunks" in entries[name])
        for name in names:
            for place in places.get(name, {}).values():
                if (place.file, place.start) in self._safetensors:
                    continue
                file = self.files[place.file]
                rest = Section(file, place.start, file.size)
                if place.extensions or not safetensors.FORMAT.recognises(rest):
                    return
                found = hub_shards.shards_in(hub_shards.open_file(rest))
                self._safetensors[place.file, place.start] = found
                self._spans[place.file].append((place.start, file.size))

    def tree(self) -> Any:
        """Return the state dict."""
        return nest({keys: self._leaf(entries) for keys, entries in self._entries.items()})

    def _leaf(self, entries: list[_Entry]) -> Any:
        """Return a leaf from what each rank says of it. Ranks that disagree give a list."""
        for entry in entries:
            for place in entry.places.values():
                if place.extensions not in ((), _ZSTANDARD):
                    names = " and ".join(place.extensions)
                    return unreadable(f"was written through {names}, which jaxckpt cannot undo")
        if len(entries) > 1 and not self._agree(entries):
            return [self._leaf([entry]) for entry in entries]
        if "chunks" in entries[0].description:
            return self._tensor(entries)
        saved = read_zip(self._content(entries[0].places[None]))
        name = entries[0].name
        self._left_out += [
            omission._replace(name=f"{name}/{omission.name}") for omission in saved.left_out
        ]
        return saved.tree

    def _agree(self, entries: list[_Entry]) -> bool:
        """Tell whether the ranks describe one leaf, and have the same wherever they overlap."""
        if len({_form(entry.description) for entry in entries}) > 1:
            return False
        copies: dict[object, list[_Place]] = {}
        for entry in entries:
            is_tensor = "chunks" in entry.description
            stored = _shards_of(entry) if is_tensor else entry.places
            for where, place in stored.items():
                copies.setdefault(where, []).append(place)
        return all(
            len(places) == 1
            or len({self._fingerprint(entries[0].name, place) for place in places}) == 1
            for places in copies.values()
        )

    def _fingerprint(self, name: str, place: _Place) -> object:
        """Return a value that is equal for equal copies. A zip file's checksums save reading it."""
        tensors = self._safetensors.get((place.file, place.start))
        if tensors is not None:
            return next(TreeSource("", place.file, tensors[name][1], stored=None).digests([0]))
        if not place.extensions:
            infos = zipfile.ZipFile(self._content(place).stream).infolist()
            # With `set_crc32_options(False)`, PyTorch gives every member the same stand-in.
            if len({info.CRC for info in infos if info.file_size}) > 1:
                return tuple((info.filename, info.CRC, info.file_size) for info in infos)
        return digest(self.files[place.file], place.start, place.stop)

    def _tensor(self, entries: list[_Entry]) -> Lazy:
        name = entries[0].name
        description = entries[0].description
        kind = _dtype_name(description)
        shape = _numbers(description["size"])
        dtype = tensor_dtype(kind)
        if dtype is None:
            return unreadable(f"is of dtype torch.{kind}, which NumPy does not have")
        places = {region: place for entry in entries for region, place in _shards_of(entry).items()}
        if kind == four_bits.NAME:
            shape = four_bits.unpacked_shape(shape)
            dtype = four_bits.DTYPE
            places = {four_bits.unpacked_region(region): places[region] for region in places}
        spec = declared(shape, dtype, self._folder)
        lock = threading.Lock()
        opened: dict[Region, Lazy] = {}

        def open_shard(region: Region) -> Lazy:
            return self._shard(name, places[region], ArraySpec(extent(region), spec.dtype))

        def open_plain(regions: list[Region]) -> list[Lazy]:
            with lock:
                for region in regions:
                    if region not in opened:
                        opened[region] = open_shard(region)
                return [opened[region] for region in regions]

        def open_compressed(regions: list[Region]) -> list[Lazy]:
            # A decompressed shard lies in memory, so it is not kept for the source's whole life.
            openers = {(places[one], one): functools.partial(open_shard, one) for one in regions}
            return decoded.keep(self, openers)

        is_compressed = any(place.extensions for place in places.values())
        return shards.joined(spec, list(places), open_compressed if is_compressed else open_plain)

    def _shard(self, name: str, place: _Place, spec: ArraySpec) -> Lazy:
        tensors = self._safetensors.get((place.file, place.start))
        if tensors is not None:
            shard = tensors[name][1]
        else:
            content = self._content(place)
            require(kind_of(content.read_bytes(0, 4)) == "zip", "a shard")
            shard = read_zip(content).tree
        is_right = isinstance(shard, Lazy) and shard.spec.shape == spec.shape
        require(is_right and shard.spec.dtype == spec.dtype, "a shard's shape or dtype")
        return shard

    def _content(self, place: _Place) -> Section:
        """Return the `torch.save` at a place as a file."""
        section = Section(self.files[place.file], place.start, place.stop)
        if not place.extensions:
            return section
        data = _decompressed(section, self.stored)
        return Section(section, 0, len(data), functools.partial(_copy_from, data))

    def omissions(self) -> list[Omission]:
        """Return what its values hold beside their trees, and the bytes that no shard takes."""
        omissions = list(self._left_out)
        for name, spans in self._spans.items():
            file = self.files[name]
            end = 0
            for start, stop in [*sorted(spans), (file.size, file.size)]:
                gap = stray_bytes(file, end, start, "belong to no tensor")
                omissions += [
                    omission._replace(name=f"{name}, {omission.name}") for omission in gap
                ]
                end = max(end, stop)
        return omissions


def _dtype_name(tensor: Instance) -> str:
    properties = tensor["properties"]
    return (properties["dtype"] if properties.attrs else properties.state[0]).name


def _form(description: Instance) -> object:
    """Return a tensor's dtype and shape, or None for any other value."""
    is_tensor = "chunks" in description
    return (_dtype_name(description), _numbers(description["size"])) if is_tensor else None


def _shards_of(entry: _Entry) -> dict[Region, _Place]:
    """Return the place of each shard of a tensor that is stored and has elements."""
    places = {}
    for chunk in entry.description["chunks"]:
        corner = _numbers(chunk["offsets"])
        shape = _numbers(chunk["sizes"])
        if corner in entry.places and all(shape):
            places[shards.region_at(corner, shape)] = entry.places[corner]
    return places


def _decompressed(section: Section, stored: int) -> np.ndarray:
    import zstandard

    data = bytearray()
    reader = zstandard.ZstdDecompressor().stream_reader(section.stream, read_across_frames=True)
    try:
        while part := reader.read(_STEP):
            data += part
            limits.check_expansion(len(data), stored, printable(section))
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    return np.frombuffer(data, np.uint8)


def _copy_from(data: np.ndarray, ranges: Sequence[Range]) -> None:
    for offset, buffer in ranges:
        buffer[:] = data[offset : offset + len(buffer)]


FORMAT = Format(name="torch.distributed", open_folder=_open_folder)
