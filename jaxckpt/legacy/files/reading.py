"""Takes a file apart into its layers, each recognised by content."""

import codecs
import contextlib
import functools
import io
import re
import tarfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from jaxckpt import limits, pickles
from jaxckpt.containers import signatures, zips
from jaxckpt.containers.npy import read_header
from jaxckpt.errors import CheckpointError, CorruptError, UnsupportedError
from jaxckpt.formats import non_models, packed, refused
from jaxckpt.legacy.files import compression
from jaxckpt.legacy.files.parts import (
    UNINITIALISED,
    Archive,
    Array,
    Compressed,
    Datasets,
    Other,
    Part,
    Pickles,
)
from jaxckpt.legacy.files.streams import Budget, Stream, counted
from jaxckpt.pickles import Absent
from jaxckpt.pickles.arrays import byte_count
from jaxckpt.pickles.atoms import Atoms
from jaxckpt.sources.lazy import Lazy
from jaxckpt.sources.omissions import Omission, of_file
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.base import FileReader, Store
from jaxckpt.text import printable, size

# In a pkl_utils zip, a pygpu array's npy follows the pickled name of its context.
_CONTEXT_NAME = re.compile(rb"\x80\x02.{1,200}?\.(?=" + signatures.NPY + b")", re.DOTALL)
_PICKLE_MEMBERS = ("pkl", "_pkl")
_OPCODES_PER_MEMBER = 200


class PartReader:
    """Reads a file and its side files, and charges the budget for what they expand to.

    Attributes:
        passed_over: What they hold that is in none of the parts: stray bytes, and a tar's links.
    """

    def __init__(self, budget: Budget, folder: Store) -> None:
        self.budget = budget
        self._folder = folder
        self.passed_over: list[Omission] = []

    def read(self, file: FileReader, *, raw: bool = False) -> Part:
        """Read one file. With `raw`, what lies inside its compression is kept as bytes."""
        name = printable(file)
        stream = counted(file, self.budget)
        if raw:
            return Other(self._decompressed("zlib", stream, name).whole().getvalue())
        return self._part(stream, name, depth=0, required=True)

    def read_inside(self, file: FileReader, depth: int) -> Part:
        """Read bytes that came out of the file, and so are no part of what it has on disk."""
        file.stream.seek(0)
        return self._part(Stream(file.stream, file, self.budget), str(file), depth, required=True)

    def _refuse_checkpoint(self, data: bytes, name: str, depth: int) -> None:
        """Refuse what begins as a checkpoint does that has a reader of its own."""
        what = packed.checkpoint_in(packed.BytesFile(self._folder, name, data))
        if what is None:
            return
        if depth:
            raise packed.unpack_first(name, f"is {what}")
        raise UnsupportedError(f"{name} is {what}, and no old model. Use jaxckpt.restore.")

    def _note_stray(self, name: str, side: str, nbytes: int) -> None:
        if nbytes > 0:
            reason = f"{size(nbytes)} that are no part of its content"
            self.passed_over.append(Omission(f"the {side} of {name}", reason))

    def _decompressed(self, kind: str, file: Any, name: str) -> Stream:
        on_rest = functools.partial(self._note_stray, name, "end")
        return Stream(compression.decompressed(kind, file, self.budget, on_rest), name, self.budget)

    def _part(self, file: Any, name: str, depth: int, required: bool) -> Part:
        """Read one layer. Unless it is `required`, one of no known kind is kept as bytes."""
        limits.WRAPPERS.check(depth, name)
        head = file.peek(signatures.HEAD)[: signatures.HEAD]
        context = _CONTEXT_NAME.match(head) if depth else None
        if context:
            head = head[len(file.read(context.end())) :]
        self._refuse_checkpoint(head, name, depth)
        kind = signatures.kind_of(head, file)
        if kind in compression.KINDS:
            inner = self._decompressed(kind, file, name)
            part: Part = Compressed(kind, self._part(inner, name, depth + 1, required))
            return _after_checksum(part, inner)
        if kind in ("zip", "tar"):
            return self._archive(kind, file, name, depth)
        if kind == "npy":
            return _read_npy(file, name)
        if kind == "hdf5":
            datasets, following = _read_hdf5(_seekable(file), name, self.budget)
            self._note_stray(name, "end", following)
            return datasets
        if kind is None and not required:
            whole = file.whole()
            self._refuse_checkpoint(whole.getvalue(), name, depth)
            return self._unmarked(whole, head, name)
        if kind is None:
            other = refused.by_start(head)
            if other:
                raise other.error(name)
        return _pickles(file, head, name, certain=kind == "pickle")

    def _unmarked(self, file: io.BytesIO, head: bytes, name: str) -> Part:
        """Read a member with no mark: a pickle of protocol 0 or 1 may begin in many ways."""
        try:
            part = _pickles(Stream(file, name, self.budget), head, name, certain=False)
        except (CorruptError, UnsupportedError) as error:
            if error.limit:
                raise
            return Other(file.getvalue())
        return part if any(pickle.events for pickle in part.pickles) else Other(file.getvalue())

    def _archive(self, kind: str, file: Any, name: str, depth: int) -> Archive:
        archive = Archive(kind, {})
        members = (
            self._zip_members(_seekable(file), name, archive)
            if kind == "zip"
            else self._tar_members(file)
        )
        with parsing(name):
            for key, member in members:
                self.budget.count_opcodes(_OPCODES_PER_MEMBER)
                packed.refuse_by_name(name, [key])
                if key in archive.members:
                    raise UnsupportedError(f"{name} has two members named {printable(key)}.")
                label = f"{printable(key)} in {name}"
                stream = Stream(member, label, self.budget)
                try:
                    part = self._part(stream, label, depth + 1, key in _PICKLE_MEMBERS)
                    archive.members[key] = _after_checksum(part, stream)
                except CheckpointError:
                    # A member of raw numbers can look like the start of any format. The names of
                    # all members may show whose archive this is, which makes a better error.
                    names = [*archive.members, key, *self._remaining_names(members, name)]
                    _refuse_by_names(name, names, depth)
                    raise
        _refuse_by_names(name, list(archive.members), depth)
        return archive

    def _remaining_names(self, members: Iterator[tuple[str, Any]], name: str) -> list[str]:
        names = []
        with contextlib.suppress(CheckpointError), parsing(name):
            for key, _ in members:
                self.budget.count_opcodes(_OPCODES_PER_MEMBER)
                names.append(key)
        return names

    def _zip_members(self, file: Any, name: str, archive: Archive) -> Iterator[tuple[str, Any]]:
        with zipfile.ZipFile(file) as opened:
            packed.refuse_by_name(name, opened.namelist())
            for info in opened.infolist():
                if info.compress_type != zipfile.ZIP_STORED:
                    archive.deflated = True
                zips.check_member(info, f"{printable(info.filename)} in {name}")
                if not info.filename.endswith("/"):
                    with opened.open(info) as member:
                        yield info.filename, member
            start, end = zips.extent(opened, file)
        self._note_stray(name, "start", start)
        self._note_stray(name, "end", file.seek(0, io.SEEK_END) - end)

    def _tar_members(self, file: io.BufferedReader) -> Iterator[tuple[str, Any]]:
        with tarfile.open(fileobj=file, mode="r|") as opened:
            for info in opened:
                key = info.name.removeprefix("./")
                if info.isfile():
                    yield key, opened.extractfile(info)
                elif not info.isdir():
                    self.passed_over.append(of_file(key, "a link or a device, which is not read"))
            # tarfile takes a missing header for the end of the archive.
            if opened.fileobj.tell() < opened.offset + tarfile.BLOCKSIZE:
                raise EOFError
            while rest := opened.fileobj.read(tarfile.RECORDSIZE):
                if rest.strip(b"\0"):
                    raise ValueError("a member's header is unreadable")


def _refuse_by_names(archive: str, members: list[str], depth: int) -> None:
    packed.refuse_by_name(archive, members)
    if depth:
        packed.refuse_torch(archive, members)


def _after_checksum(part: Part, stream: Stream) -> Part:
    """Return a part once its stream has been read to the end, where its checksum is checked."""
    while stream.read(1 << 20):
        pass
    return part


def _pickles(file: Any, head: bytes, name: str, certain: bool) -> Pickles:
    if not certain:
        refusal = non_models.no_model(head, name)
        if refusal:
            raise refusal
    if head.startswith(codecs.BOM_UTF8):
        file.read(len(codecs.BOM_UTF8))
    found: list[pickles.Pickle] = []
    try:
        for pickle in pickles.read_all(file, name):
            found.append(pickle)
    except (CorruptError, UnsupportedError) as error:
        if certain or found or error.limit:
            raise
    if not found:
        raise non_models.unknown(head, name)
    return Pickles(found)


def _seekable(file: Any) -> Any:
    return file.whole() if isinstance(file, Stream) else file


def _read_npy(file: IO[bytes], name: str) -> Array | Pickles:
    """Read an array, or the pickle that an array of objects is."""
    with parsing(name):
        shape, fortran, dtype, header = read_header(file)
        if dtype.hasobject:
            part: Array | Pickles = Pickles([pickles.read(file, name)], header)
        else:
            data = Atoms(file).buffer(byte_count(shape, dtype))
            part = Array(np.ndarray(shape, dtype, data, order="F" if fortran else "C"))
    if file.read(1):
        raise UnsupportedError(
            f"{name} holds more after its first array. jaxckpt.restore reads plain arrays in a "
            "row, as Equinox writes them. If the file is packed or compressed, unpack it first."
        )
    return part


def _read_hdf5(file: IO[bytes], name: str, budget: Budget) -> tuple[Datasets, int]:
    """Return every dataset under its whole name, and the number of bytes that follow the file."""
    from jaxckpt.containers.hdf5 import Hdf5File

    datasets: dict[str, Any] = {}

    def add(keys: tuple[str, ...], item: Any, seen: dict[int, Any]) -> None:
        key = "/".join(keys)
        if keys in opened.soft_links:
            seen = {}  # A soft link's target is listed again, under the name of the link.
        if keys in opened.links:
            datasets[key] = Absent("a link to another file or to nothing, which is not followed")
        elif keys in opened.nulls:
            datasets[key] = Absent(UNINITIALISED)
        elif type(item) is dict and id(item) not in seen:
            seen[id(item)] = item
            for child in sorted(item):
                add((*keys, child), item[child], seen)
        elif type(item) is not dict and item is not None:
            if id(item) not in seen:
                seen[id(item)] = _dataset(item, f"{printable(key)} in {name}", budget)
            datasets[key] = seen[id(item)]

    with parsing(name), contextlib.closing(Hdf5File(file, name)) as opened:
        # The budget allows output in proportion to the bytes consumed. A dataset is charged before
        # it is read, so the whole file must count as consumed from the start.
        budget.consumed += opened.stored
        add((), opened.tree, {})
        return Datasets(datasets, opened.attributes), opened.stored - opened.end()


def _dataset(item: Any, name: str, budget: Budget) -> np.ndarray | Absent:
    if isinstance(item, str | bytes):
        return np.asarray(item.encode() if isinstance(item, str) else item)
    if not isinstance(item, Lazy):
        return Absent("items of varying length, such as text")
    if item.problem:
        raise UnsupportedError(f"{name} {item.problem}.")
    budget.count_bytes(item.spec.nbytes)
    return item.read(None)
