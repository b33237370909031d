"""Refuse a checkpoint inside a zip, a tar or a compressed stream, and say to unpack it first.

The readers of these checkpoints need a folder, or a file in which they can seek. `legacy` does read
an old library's files in any wrapper, and asks here about each thing that it finds inside one.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import NoReturn

import numpy as np

from jaxckpt.containers import messagepack, npy, zips
from jaxckpt.containers.signatures import kind_of
from jaxckpt.errors import UnsupportedError
from jaxckpt.formats import equinox, npz, refused, safetensors
from jaxckpt.formats.format import Format
from jaxckpt.formats.torch import files as torch
from jaxckpt.native import manifest
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores import names as own_names
from jaxckpt.stores.base import FileReader, Range, Store
from jaxckpt.text import printable

_OWN = "a checkpoint of jaxckpt's"
_BY_NAME = {
    re.compile(re.escape(manifest.NAME)): _OWN,
    re.compile(
        r"_(CHECKPOINT_)?METADATA|manifest\.ocdbt|ocdbt\.process_\d+"
    ): "an Orbax checkpoint",
    re.compile(r"\.zarray|\.zgroup|zarr\.json"): "Zarr arrays, as Orbax and T5X write too",
    re.compile(r".*\.distcp"): "a distributed checkpoint of PyTorch's",
    re.compile(r".*\.weights\.json"): "a split Keras model",
    re.compile(r".*\.eqx"): "an Equinox file",
}
_TORCH = "a PyTorch file"
_TORCH_TAR = {"sys_info", "pickle", "tensors", "storages"}
# One file in a hundred begins as MessagePack may, so the header of an array is looked for too.
_FLAX_ARRAY = re.compile(
    rb"[\x01\x03]\x93[\x90-\x9f].{0,80}?[\xa4-\xb4](bool|b?float|u?int|complex)", re.DOTALL
)
_LOOKED_AT = 1 << 20
_CONTAINERS = {
    "hdf5": "an HDF5 file",
    "zip": "a zip file",
    "tar": "a tar file",
    **dict.fromkeys(("gzip", "bz2", "xz"), "a compressed file"),
}


class BytesFile(FileReader):
    """Bytes in memory as a file without a name. `label` is what messages call it."""

    def __init__(self, folder: Store, label: str, data: bytes | memoryview) -> None:
        super().__init__(folder, "")
        self._label = label
        self._data = np.frombuffer(data, np.uint8)

    def __str__(self) -> str:
        return self._label

    @property
    def size(self) -> int:
        return len(self._data)

    def read(self, ranges: Sequence[Range]) -> None:
        for offset, buffer in ranges:
            if offset + len(buffer) > self.size:
                raise EOFError(self._label)
            buffer[:] = self._data[offset : offset + len(buffer)]


def checkpoint_in(start: FileReader) -> str | None:
    """Say which checkpoint begins with some bytes, if it is one that cannot be read packed."""
    if safetensors.FORMAT.recognises(start):
        return "a safetensors file"
    kind = kind_of(start.head)
    if kind in (None, "pickle") and torch.FORMAT.recognises(start):
        return _TORCH
    if messagepack.begins(start.head) and _FLAX_ARRAY.search(start.read_bytes(0, _LOOKED_AT)):
        return "a Flax file"
    return "an Equinox file" if kind is None and equinox.FORMAT.recognises(start) else None


def unpack_first(subject: str, what: str) -> UnsupportedError:
    """Return the error for a checkpoint that is packed."""
    return UnsupportedError(
        f"{subject} {what}, which cannot be read while it is packed. Unpack it first, as with "
        "`unzip`, `tar -xf` or `gunzip`, and give jaxckpt.restore what comes out."
    )


def refuse_by_name(archive: str, members: Iterable[str]) -> None:
    """Refuse an archive if the name of a member shows that it is part of a checkpoint."""
    for member in members:
        for part in member.split("/"):
            if part.startswith("._"):  # macOS stores the attributes of each file under such a name.
                continue
            kinds = (kind for pattern, kind in _BY_NAME.items() if pattern.fullmatch(part))
            what = next(kinds, None)
            if what or own_names.save_of(part):
                raise unpack_first(archive, f"holds {what or _OWN} ({printable(member)})")


def refuse_torch(archive: str, members: Collection[str]) -> None:
    """Refuse an archive inside another wrapper, if it is one of the layouts of `torch.save`."""
    folders = [name.removesuffix("data.pkl") for name in members if name.endswith("/data.pkl")]
    versions = {folder + name for folder in folders for name in ("version", ".data/version")}
    if _TORCH_TAR.issubset(members) or not versions.isdisjoint(members):
        raise unpack_first(archive, f"is {_TORCH}")


def _hidden_checkpoint(file: FileReader) -> UnsupportedError | None:
    """Return the error for a zip that looks like an npz, which would give a checkpoint as bytes."""
    archive = zips.open_archive(file)
    if archive is None:
        return None
    others = [info for info in archive.infolist() if not info.filename.endswith((".npy", "/"))]
    if not others or not npz.FORMAT.recognises(file):
        return None
    name = printable(file)
    try:
        refuse_by_name(name, (info.filename for info in others))
    except UnsupportedError as error:
        return error
    for info in others:
        label = printable(f"{info.filename} in {file}")
        zips.check_member(info, label)
        with parsing(label), archive.open(info) as member:
            start = BytesFile(file.folder, label, member.read(1 << 16))
        what = checkpoint_in(start) or _CONTAINERS.get(kind_of(start.head) or "")
        if what:
            return unpack_first(label, f"is {what}")
        if _is_row_of_arrays(start, info.file_size):
            return unpack_first(label, "is an Equinox file")
        other = refused.by_content(info.filename, start.head, b"")
        if other is not None and not refused.is_description(info.filename):
            return unpack_first(label, f"is {other.what}")
    return None


def _is_row_of_arrays(start: FileReader, size: int) -> bool:
    if kind_of(start.head) != "npy":
        return False
    with parsing(start):
        start.stream.seek(0)
        header = npy.read_header(start.stream)
    return not header.dtype.hasobject and header.end < size


def _refuse(file: FileReader) -> NoReturn:
    error = _hidden_checkpoint(file)
    assert error is not None
    raise error


FORMAT = Format(
    name="packed", recognises=lambda file: _hidden_checkpoint(file) is not None, open_file=_refuse
)
