"""Puts the layers of a file together again."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from functools import partial
from typing import IO, Any

import numpy as np

from jaxckpt import pickles
from jaxckpt.errors import UnsupportedError
from jaxckpt.legacy.files.parts import Archive, Array, Compressed, Other, Part, Pickles

_COMPRESSORS: dict[str, Any] = {
    "gzip": lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0),
    "bz2": partial(bz2.open, mode="wb"),
    "xz": partial(lzma.open, mode="wb"),
}


def write_part(part: Part, file: IO[bytes]) -> None:
    """Write a part with the wrappers that it was read from."""
    if isinstance(part, Pickles):
        file.write(part.header)
        for pickle in part.pickles:
            pickles.write(pickle, file)
    elif isinstance(part, Array):
        np.lib.format.write_array(file, part.value, allow_pickle=False)
    elif isinstance(part, Other):
        file.write(part.data)
    elif isinstance(part, Compressed) and part.kind == "zlib":
        file.write(zlib.compress(_in_memory(part.inner).getbuffer()))
    elif isinstance(part, Compressed):
        with _COMPRESSORS[part.kind](file) as compressed:
            compressed.write(_in_memory(part.inner).getbuffer())
    elif isinstance(part, Archive):
        write_archive = _write_zip if part.kind == "zip" else _write_tar
        write_archive(part, file)
    else:
        raise UnsupportedError(
            "An HDF5 file inside an archive cannot be rewritten. Unpack it first."
        )


def _in_memory(part: Part) -> io.BytesIO:
    file = io.BytesIO()
    write_part(part, file)
    file.seek(0)
    return file


def _write_zip(archive: Archive, file: IO[bytes]) -> None:
    method = zipfile.ZIP_DEFLATED if archive.deflated else zipfile.ZIP_STORED
    with zipfile.ZipFile(file, "w") as opened:
        for name, member in archive.members.items():
            opened.writestr(zipfile.ZipInfo(name), _in_memory(member).getbuffer(), method)


def _write_tar(archive: Archive, file: IO[bytes]) -> None:
    with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as opened:
        for name, member in archive.members.items():
            content = _in_memory(member)
            info = tarfile.TarInfo(name)
            info.size = content.getbuffer().nbytes
            opened.addfile(info, content)
