"""HDF5 files, through h5py. Nothing that leads out of the file is followed."""

import contextlib
import functools
import gc
import math
import posixpath
from typing import IO, Any

import h5py
import ml_dtypes
import numpy as np

from jaxckpt import limits
from jaxckpt.sources.lazy import Lazy, new_array, unreadable
from jaxckpt.sources.omissions import Omission, stray_bytes
from jaxckpt.sources.parser_errors import declared
from jaxckpt.stores.base import FileReader
from jaxckpt.text import printable
from jaxckpt.tree.outline import Region, extent, slices, whole

_MOST_SOFT_LINKS = 16
_BUILT_IN = frozenset({1, 2, 3, 4, 5, 6, 32000})
"""The filters that need no plugin."""
_ITEM_BYTES = 128
"""About what Python needs for one item of varying length."""


class _NotPlainError(Exception):
    """Says why a value that h5py has read has no form in plain Python."""


class _WithoutCollection:
    """A stream that keeps the garbage collector off while it reads.

    h5py holds its one lock meanwhile. A thread that the read waits for must not collect one of
    h5py's objects, since that needs the same lock.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.read = stream.read
        self.seek = stream.seek
        self.tell = stream.tell

    def readinto(self, buffer: Any) -> int:
        was_on = gc.isenabled()
        try:
            gc.disable()
            return self._stream.readinto(buffer)
        finally:
            if was_on:
                gc.enable()


class Hdf5File:
    """An open file. Make one while `parsing`.

    Attributes:
        tree: Its groups as nested dicts, in which an array is a `Lazy`.
        attributes: Its attributes, under `object/attribute`.
        links: The paths of the links that were not followed.
        soft_links: The paths of those that were.
        nulls: The paths of the datasets that have no value, and are None.
    """

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self.name = name
        self.stored = stream.seek(0, 2)
        self._stream = stream
        self.attributes: dict[str, Any] = {}
        self.links: set[tuple[str, ...]] = set()
        self.nulls: set[tuple[str, ...]] = set()
        self.soft_links: set[tuple[str, ...]] = set()
        self._asides: list[Omission] = []
        self.done: dict[Any, tuple[Any, int]] = {}
        self.open: set[Any] = set()
        self.loaded = 0
        # Given a Python file, HDF5 takes no lock and has no folder in which to look for others.
        # Every dataset stays open, and would keep a cache of its own.
        with contextlib.ExitStack() as stack:
            self.root = stack.enter_context(
                h5py.File(_WithoutCollection(stream), "r", rdcc_nbytes=0)
            )
            self.tree, _ = self._visit(self.root, ())
            self.close = stack.pop_all().close

    def omissions(self, file: FileReader) -> list[Omission]:
        """Return what the file holds beside its tree and its attributes."""
        omissions = list(self._asides)
        if self.root.userblock_size:
            omissions.append(Omission("its user block", "not part of HDF5's content", "aside"))
        return omissions + stray_bytes(file, self.end(), file.size)

    def end(self) -> int:
        """Return where in its stream the file ends."""
        # The superblock has the address of the end, after two others, at a place that varies.
        start = self._stream.seek(self.root.userblock_size)
        block = self._stream.read(128)
        version = block[8]
        if version > 1:
            width = block[9]
            first = 12
        else:
            width = block[13]
            first = 24 + 4 * version
        base, _, end = (
            int.from_bytes(block[first + number * width :][:width], "little") for number in range(3)
        )
        return end - base + start

    def _visit(self, item: Any, keys: tuple[str, ...]) -> tuple[Any, int]:
        """Return an object's tree, and its number of nodes. A second link to it is a tie."""
        if item.id in self.open:
            reason = "a link back to a group above it, which holds nothing new"
            self._asides.append(Omission("/".join(keys), reason, "aside"))
            return None, 1
        if item.id not in self.done:
            limits.NESTING.check(len(keys), self.name)
            self._note_attributes(item, keys)
            if isinstance(item, h5py.Group):
                self.done[item.id] = self._group(item, keys)
            elif isinstance(item, h5py.Dataset):
                self.done[item.id] = self._dataset(item, keys), 1
            else:
                reason = "a named datatype, which has no values"
                self._asides.append(Omission("/".join(keys), reason, "aside"))
                self.done[item.id] = None, 1
        return self.done[item.id]

    def _group(self, group: Any, keys: tuple[str, ...]) -> tuple[dict[str, Any], int]:
        self.open.add(group.id)
        tree = {}
        total = 1
        for key in group:
            path = (*keys, _text(key))
            followed: list[bytes] = []
            item = self._follow(group, key.encode() if isinstance(key, str) else key, followed)
            if followed:
                self.soft_links.add(path)
            if isinstance(item, str):
                self.links.add(path)
                tree[path[-1]] = unreadable(item)
                nodes = 1
            else:
                tree[path[-1]], nodes = self._visit(item, path)
            total += nodes
            limits.NODES.check(total, self.name)
        self.open.remove(group.id)
        return tree, total

    def _follow(self, group: Any, path: bytes, followed: list[bytes]) -> Any:
        """Return the object at a path, or a text that says why there is none.

        The path is walked key by key, because HDF5 itself would follow links to other files. Each
        soft link on the way is added to `followed`.
        """
        item = self.root if posixpath.isabs(path) else group
        for key in path.split(b"/"):
            if key in (b"", b"."):
                continue
            if isinstance(item, str):
                break
            if not isinstance(item, h5py.Group) or not item.id.links.exists(key):
                return "is a link to nothing"
            kind = item.id.links.get_info(key).type
            if kind == h5py.h5l.TYPE_HARD:
                item = item[key]
            elif kind != h5py.h5l.TYPE_SOFT:
                return "is a link to another file, which is never followed"
            elif len(followed) >= _MOST_SOFT_LINKS:
                return "is a link that goes round in circles"
            else:
                followed.append(key)
                item = self._follow(item, item.id.links.get_val(key), followed)
        return item

    def _dataset(self, dataset: Any, keys: tuple[str, ...]) -> Any:
        name = f"{printable('/'.join(keys))} in {self.name}"
        # Even the shape of a virtual dataset can come from other files, so this goes first.
        settings = dataset.id.get_create_plist()
        if settings.get_layout() == h5py.h5d.VIRTUAL or settings.get_external_count():
            return unreadable("keeps its data in another file, which is never read")
        if _needs_plugin(settings):
            return unreadable("is compressed by a plugin: undo that with h5repack")
        if not _has_dtype(dataset.id):
            return unreadable("is of a type that NumPy does not have")
        if dataset.shape is None:
            self.nulls.add(keys)
            return None
        chunk = math.prod(dataset.chunks or (0,)) * dataset.dtype.itemsize
        # The elements of a dataset may be arrays themselves.
        dtype = _plain(dataset.dtype.base)
        inner = dataset.dtype.shape
        if dtype == "V2" and self.attributes.get("/".join((*keys, "dtype"))) == "bfloat16":
            dtype = np.dtype(ml_dtypes.bfloat16)  # As Keras 3 marks it.
        spec = declared(dataset.shape + inner, dtype, name)
        if dtype.hasobject:
            self._load(max(math.prod(spec.shape), chunk) * _ITEM_BYTES)
            try:
                return self._value(dataset[()])
            except _NotPlainError as problem:
                return unreadable(str(problem))

        stored = self.stored  # With `self` in `read`, a cycle would keep the closed file's stream.

        def read(region: Region | None) -> np.ndarray:
            limits.check_expansion(chunk, stored, name)
            region = whole(spec.shape) if region is None else region
            result = new_array(extent(region), dtype)
            outer = region[: dataset.ndim]
            rest = region[dataset.ndim :]
            if inner:
                result[...] = dataset[slices(outer)][(..., *slices(rest)[:-1])]
            elif result.size:
                dataset.read_direct(result.view(dataset.dtype), slices(region)[:-1] or None)
            return result

        return Lazy(spec, read)

    def _load(self, nbytes: int) -> None:
        self.loaded += nbytes
        limits.check_expansion(self.loaded, self.stored, self.name)

    def _note_attributes(self, item: Any, keys: tuple[str, ...]) -> None:
        for key in item.attrs:
            attribute = item.attrs.get_id(key)
            name = "/".join((*keys, _text(key)))
            if not _has_dtype(attribute):
                reason = "an attribute of a type that NumPy does not have"
                self._asides.append(Omission(name, reason, "aside"))
                continue
            self._load(math.prod(attribute.shape or ()) * attribute.dtype.itemsize)
            try:
                self.attributes[name] = self._value(item.attrs[key])
            except _NotPlainError as problem:
                self._asides.append(Omission(name, f"an attribute that {problem}", "aside"))

    def _value(self, value: Any) -> Any:
        """Return what h5py has read as plain Python."""
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.kind in "mM":  # Python's types cannot hold every unit.
                value = value.astype(str)
            value = value.tolist()
        if isinstance(value, list | tuple):
            return [self._value(item) for item in value]
        if isinstance(value, bytes):
            try:
                return value.decode()
            except UnicodeDecodeError:
                return value
        if isinstance(value, h5py.Reference):
            return self._reference(value)
        if value is None or isinstance(value, h5py.Empty):
            return None
        if not isinstance(value, str | bool | int | float | complex):
            raise _NotPlainError(f"holds a {type(value).__name__}, which Python's types cannot")
        return value

    def _reference(self, reference: Any) -> Any:
        """Return the path of what a reference points at, with the boxes of a region."""
        if not reference:
            return None
        try:
            target = self.root[reference]
            path = self._paths[h5py.h5o.get_info(target.id).addr]
        except (KeyError, ValueError):
            raise _NotPlainError("holds a reference to an object that has been deleted") from None
        if not isinstance(reference, h5py.RegionReference):
            return path
        if target.id.get_create_plist().get_layout() == h5py.h5d.VIRTUAL:
            raise _NotPlainError("points into a dataset that keeps its data in another file")
        return {"path": path, "boxes": self._boxes(h5py.h5r.get_region(reference, self.root.id))}

    def _boxes(self, region: Any) -> list[list[list[int]]]:
        """Return a selection as boxes, each with a start and a stop for every axis."""
        kind = region.get_select_type()
        if kind == h5py.h5s.SEL_NONE:
            return []
        if kind == h5py.h5s.SEL_ALL:
            return [[[0, length] for length in region.shape]]
        box_bytes = len(region.shape) * _ITEM_BYTES
        if kind == h5py.h5s.SEL_POINTS:
            self._load(region.get_select_elem_npoints() * box_bytes)
            corners = [(point, point) for point in region.get_select_elem_pointlist().tolist()]
        else:
            self._load(region.get_select_hyper_nblocks() * box_bytes)
            corners = region.get_select_hyper_blocklist().tolist()
        return [
            [[low, high + 1] for low, high in zip(first, last, strict=True)]
            for first, last in corners
        ]

    @functools.cached_property
    def _paths(self) -> dict[int, str]:
        """Each object's path by its address. HDF5 would search the file for every reference."""
        paths = {h5py.h5o.get_info(self.root["/"].id).addr: "/"}

        def note(name: bytes, info: Any) -> None:
            paths[info.addr] = "/" + "/".join(map(_name, name.split(b"/")))

        h5py.h5o.visit(self.root.id, note, info=True)
        return paths


def _has_dtype(item: Any) -> bool:
    """Tell whether h5py can read a dataset's or an attribute's type into NumPy."""
    try:
        dtype = item.dtype
    except (TypeError, ValueError):  # The second is for floats that are wider than NumPy's.
        return False
    if dtype.kind != "V" or dtype.names or dtype.shape:
        return True
    # HDF5 does not convert opaque bytes that their writer has given a tag.
    return h5py.h5t.find(item.get_type(), h5py.h5t.py_create(dtype)) is not None


def _plain(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return a dtype without the metadata in which h5py notes enums and encodings."""
    return dtype if dtype.names or dtype.metadata is None else np.dtype(dtype.str)


def _text(key: str | bytes) -> str:
    return key.decode("latin-1") if isinstance(key, bytes) else key


def _name(key: bytes) -> str:
    """Return a link's name as it stands in the tree."""
    try:
        return key.decode()
    except UnicodeDecodeError:
        return _text(key)


def _needs_plugin(settings: Any) -> bool:
    """Tell, from a dataset's creation properties, whether it has a filter that is not built in.

    For such a filter, HDF5 would search its plugin folders and load what it finds.
    """
    return any(
        settings.get_filter(index)[0] not in _BUILT_IN for index in range(settings.get_nfilters())
    )
