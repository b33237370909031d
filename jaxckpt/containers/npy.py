"""npy files. NumPy's own reader would unpickle, and would allocate whatever a header declares."""

import ast
import contextlib
import io
import math
import re
import tokenize
import warnings
from typing import IO, NamedTuple

import ml_dtypes
import numpy as np

from jaxckpt.containers.signatures import HEAD, NPY, kind_of
from jaxckpt.errors import CheckpointError
from jaxckpt.sources import strided
from jaxckpt.sources.lazy import Lazy, unreadable
from jaxckpt.sources.parser_errors import declared, parsing
from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.encoding import require

_LONGEST_HEADER = 1 << 16
_NONE = rb"\](q.|\x94)?Nat.{0,2}b\.\Z"
"""Matches the end of NumPy's pickle of an object array whose only element is None."""


class Header(NamedTuple):
    """What an npy file says of its array. `data` is the header's own bytes."""

    shape: tuple[int, ...]
    fortran: bool
    dtype: DType
    data: bytes

    @property
    def end(self) -> int:
        """The length of the header and the array together."""
        return len(self.data) + math.prod(self.shape) * self.dtype.itemsize


def read_header(stream: IO[bytes]) -> Header:
    """Read a header, and leave the position after it. Call it while `parsing`."""
    start = stream.read(len(NPY) + 2)
    require(start[:-2] == NPY and start[-2] in (1, 2, 3), "its npy version")
    field = stream.read(2 if start[-2] == 1 else 4)
    require(int.from_bytes(field, "little") <= _LONGEST_HEADER, "the length of its npy header")
    text = stream.read(int.from_bytes(field, "little"))
    data = start + field + text
    try:
        # NumPy warns of every header that Python 2 wrote, and Python of odd escapes in one.
        with warnings.catch_warnings(action="ignore"):
            if start[-2] == 3:  # This is version 2 in UTF-8, for which NumPy has no public reader.
                text = ascii(ast.literal_eval(text.decode())).encode()
                field = len(text).to_bytes(4, "little")
            # NumPy writes float8_e5m2 as a float of one byte, and cannot read that back.
            readable = text.replace(b"'descr': '<f1'", b"'descr': '|V1'")
            is_float8 = readable != text
            if len(field) == 2:
                parse = np.lib.format.read_array_header_1_0
            else:
                parse = np.lib.format.read_array_header_2_0
            shape, fortran, dtype = parse(
                io.BytesIO(field + readable), max_header_size=_LONGEST_HEADER
            )
            if is_float8:
                dtype = np.dtype(ml_dtypes.float8_e5m2)
            return Header(shape, fortran, dtype, data)
    except (SyntaxError, MemoryError, tokenize.TokenError):
        raise ValueError("its npy header is not valid") from None


def holds_pickle(stream: IO[bytes]) -> bool:
    """Tell whether a stream is a pickle, or an npy file that hides one. Damage gives False."""
    with contextlib.suppress(CheckpointError), parsing("It"):
        kind = kind_of(stream.read(HEAD))
        stream.seek(0)
        if kind != "npy":
            return kind == "pickle"
        header = read_header(stream)
        if header.dtype.hasobject:
            # Chainer saves an uninitialised parameter as a pickled None. That one does not count.
            return header.shape != () or not re.search(_NONE, stream.read(512), re.DOTALL)
    return False


def lazy_array(stream: IO[bytes], length: int, fill: strided.Fill, name: object) -> Lazy | None:
    """Return the array whose header is at a stream's position. Call it while `parsing`.

    None stands for a pickled None. Otherwise the stream is left at the start of the array's data.

    Args:
        length: The size of the whole stream, in which the array must fit.
        fill: Reads ranges of the same bytes as the stream has. It is called later, for the data.
        name: What messages call the file.
    """
    shape, fortran, dtype, _ = read_header(stream)
    offset = stream.tell()
    if dtype.hasobject:
        # Any other pickle makes the whole file a legacy one. This is an unset Chainer parameter.
        return None if shape == () else unreadable("holds pickled Python objects")
    spec = declared(shape, dtype, name)
    if offset + spec.nbytes > length:
        raise EOFError
    strides = strided.c_strides(spec.shape[::-1])[::-1] if fortran else None
    return strided.stored_array(spec, fill, offset, strides)
