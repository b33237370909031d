"""PyTorch's first layout: a tar file with its storages, its tensors and its pickle apart."""

import struct
import tarfile
from typing import IO, Any

from jaxckpt import limits, pickles
from jaxckpt.containers.signatures import kind_of
from jaxckpt.formats.torch.objects import Storage, TorchConverter, storage_dtype
from jaxckpt.pickles import Inert
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.base import FileReader
from jaxckpt.stores.sections import Section
from jaxckpt.text import printable
from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.encoding import MAX_AXES, naturals, require

_MEMBERS = {"sys_info", "pickle", "tensors", "storages"}


def _members(file: FileReader) -> tuple[dict[str, Section], int]:
    """Return the first members if all are PyTorch's, and where they end."""
    members: dict[str, Section] = {}
    file.stream.seek(0)
    with tarfile.open(fileobj=file.stream, mode="r:") as archive:
        for info in archive:
            if info.name not in _MEMBERS or info.name in members:
                break
            members[info.name] = Section(file, info.offset_data, info.offset_data + info.size)
            if len(members) == len(_MEMBERS):
                return members, archive.offset
    return {}, 0


def recognises(file: FileReader) -> bool:
    """Tell whether a file is a tar that begins with PyTorch's four members."""
    with parsing(file):
        return kind_of(file.head) == "tar" and bool(_members(file)[0])


def read(file: FileReader) -> tuple[TorchConverter, Inert, int]:
    """Return a converter that knows the tensors, the pickle's root, and where the archive ends."""
    members, end = _members(file)
    name = printable(file)
    storages, dtypes = _storages(members["storages"], name)
    converter = TorchConverter(storages.__getitem__, False, name)
    stream = members["tensors"].stream
    known = {}
    for _ in range(_count(stream, name)):
        key, storage, _ = pickles.read(stream, name).root
        (axes,) = struct.unpack("<i4x", stream.read(8))
        require(0 <= axes <= MAX_AXES, "a tensor's shape")
        *numbers, offset = struct.unpack(f"<{2 * axes + 1}q", stream.read(16 * axes + 8))
        # There were no scalars yet, so a tensor without axes is an empty one.
        shape = numbers[:axes] or [0]
        strides = numbers[axes:] or [1]
        dtype = dtypes[str(storage)]
        known[str(key)] = converter.view(str(storage), dtype, offset, shape, strides, frozenset())
    for key, data in storages.items():
        length = data.size // dtypes[key].itemsize
        known.setdefault(key, converter.view(key, dtypes[key], 0, [length], [1], frozenset()))
    converter.known = known
    padding = file.read_bytes(end, end + 2 * tarfile.RECORDSIZE)
    end += len(padding) - len(padding.lstrip(b"\0"))
    return converter, pickles.read(members["pickle"].stream, name).root, end


def _count(stream: IO[bytes], name: str) -> int:
    (number,) = naturals([pickles.read(stream, name).root])
    limits.NODES.check(number, name)
    return number


def _storages(member: Section, name: str) -> tuple[dict[str, Storage], dict[str, DType]]:
    stream = member.stream
    storages: dict[str, Storage] = {}
    dtypes: dict[str, Any] = {}
    for _ in range(_count(stream, name)):
        key, _, cls = pickles.read(stream, name).root
        dtype = dtypes[str(key)] = storage_dtype(cls)
        nbytes = int.from_bytes(stream.read(8), "little") * dtype.itemsize
        if stream.tell() + nbytes > member.size:
            raise EOFError
        storages[str(key)] = Storage(member.read, stream.tell(), nbytes)
        stream.seek(nbytes, 1)
    for key, whole, *place in pickles.read(stream, name).root:
        data = storages[str(whole)]
        dtype = dtypes[str(whole)]
        start, size = (number * dtype.itemsize for number in naturals(place))
        require(start + size <= data.size, "a view of a storage")
        storages[str(key)] = Storage(data.fill, data.start + start, size)
        dtypes[str(key)] = dtype
    return storages, dtypes
