"""npy files. NumPy's own reader would unpickle, and would allocate whatever a header declares."""

import io
import tokenize
import warnings
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from jaxckpt import pickles
from jaxckpt.errors import CorruptError
from jaxckpt.legacy.files.parts import Array, Pickles
from jaxckpt.legacy.files.sniff import NPY
from jaxckpt.pickles.arrays import byte_count
from jaxckpt.pickles.atoms import Atoms

_LONGEST_HEADER = 1 << 16


@dataclass(frozen=True)
class Header:
    """What an npy file says of its array."""

    raw: bytes
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]


def read_header(file: IO[bytes], name: object) -> Header:
    """Read the header, and leave the position at the data."""
    start = file.read(len(NPY) + 2)
    first_version = start[len(NPY) :] == b"\x01\x00"
    length = file.read(2 if first_version else 4)
    text = file.read(min(int.from_bytes(length, "little"), _LONGEST_HEADER))
    npy = np.lib.format
    parse = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    try:
        # NumPy warns about each header that Python 2 wrote with long integers.
        with warnings.catch_warnings(action="ignore"):
            return Header(start + length + text, *parse(io.BytesIO(length + text)))
    except (
        ValueError,
        TypeError,
        LookupError,
        SyntaxError,
        OverflowError,
        RecursionError,
        MemoryError,
        tokenize.TokenError,
    ):
        raise CorruptError(f"{name} is cut short, or its npy header is damaged.") from None


def read(file: IO[bytes], name: object) -> Array | Pickles:
    """Read an array, or the pickle that an array of objects is."""
    header = read_header(file, name)
    if header.dtype.hasobject:
        return Pickles([pickles.read(file, name)], header.raw)
    try:
        data = Atoms(file).buffer(byte_count(header.shape, header.dtype))
    except EOFError:
        raise CorruptError(f"{name} is cut short. Copy or download it again.") from None
    try:
        return Array(
            np.ndarray(header.shape, header.dtype, data, order="F" if header.fortran else "C")
        )
    except (TypeError, ValueError):
        raise CorruptError(f"{name} has a damaged npy header.") from None
