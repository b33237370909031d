"""The containers that several formats use, each known by its first bytes."""

import re
from typing import IO

HEAD = 1024
"""How many bytes are looked at."""
NPY = b"\x93NUMPY"
_HDF5 = b"\x89HDF\r\n\x1a\n"
OLD_JOBLIB = re.compile(rb"ZF0x[0-9a-f]+L? *")
_KINDS = {
    "tar": re.compile(rb".{257}ustar(\x0000|  \x00)", re.DOTALL),
    "gzip": re.compile(rb"\x1f\x8b"),
    "bz2": re.compile(rb"BZh[1-9]"),
    "xz": re.compile(rb"\xfd7zXZ\x00|\x5d\x00\x00"),
    "zlib": re.compile(rb"\x78[\x01\x5e\x9c\xda]|" + OLD_JOBLIB.pattern),
    "zip": re.compile(rb"PK(\x03\x04|\x05\x06)"),
    "npy": re.compile(NPY),
    "hdf5": re.compile(rb"(.{512})?" + _HDF5, re.DOTALL),
    # Protocols 0 and 1 have no header, so these are the ways in which an object can begin.
    "pickle": re.compile(
        rb"\x80[\x02-\x09]|(\xef\xbb\xbf)?\s*\(*"
        rb"([ld]p\d+\s|[ic][\w.]+[ \t]*[\r\n]+\w+[ \t]*[\r\n]|[\]}]q[\x00\x01]|S'.*'\s+p\d)"
    ),
}


def kind_of(head: bytes, stream: IO[bytes] | None = None) -> str | None:
    """Return the container that begins with some bytes, if they leave no doubt.

    An HDF5 file may begin with a block of the user's own bytes, whose size is a power of two.
    Finding its signature after a block that is longer than `head` needs the `stream`.
    """
    found = next((kind for kind, start in _KINDS.items() if start.match(head)), None)
    if found is None and stream is not None and stream.seekable():
        position = stream.tell()
        for power in range(10, stream.seek(0, 2).bit_length()):
            stream.seek(1 << power)
            if stream.read(len(_HDF5)) == _HDF5:
                found = "hdf5"
        stream.seek(position)
    return found


def is_pointer(head: bytes) -> bool:
    """Tell whether a file is what Git LFS leaves in place of a large one."""
    return b"git-lfs" in head[:60] and b"version " in head[:12]
