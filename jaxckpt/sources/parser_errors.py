"""Other people's files may say anything. What is wrong with one comes out as our own error."""

import contextlib
import errno
import lzma
import math
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from jaxckpt import limits
from jaxckpt.errors import CheckpointError, CorruptError
from jaxckpt.stores.base import stream_failures_raised
from jaxckpt.text import printable
from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.encoding import MAX_AXES, naturals, require
from jaxckpt.tree.outline import ArraySpec

_SYMPTOMS = (
    ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, OSError,
    lzma.LZMAError, struct.error, tarfile.TarError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip
"""What parsers raise when they meet bytes that they do not expect."""


@contextlib.contextmanager
def parsing(subject: object) -> Iterator[None]:
    """Turn what a parser raises on bad bytes into a `CorruptError`.

    The message names `subject`. A failure of the disk, the network or a permission is no damage,
    and is raised as it is, even if the parser has caught it and raised something else.
    """
    try:
        with stream_failures_raised():
            yield
    except CheckpointError:
        raise
    except EOFError:
        raise CorruptError(
            f"{printable(subject)} is cut short. Copy or download it again."
        ) from None
    except _SYMPTOMS as error:
        if isinstance(error, ConnectionError | TimeoutError | PermissionError):
            raise
        # An error with a number comes from the system. But EINVAL is damage too: it is what a seek
        # gives for an impossible offset that was read from the file.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise CorruptError(
            f"{printable(subject)} is damaged or cut short ({printable(reason[:160])}). "
            "Copy or download it again."
        ) from None


def declared(shape: Any, dtype: DType, subject: object) -> ArraySpec:
    """Return the spec of an array that a file declares. Call it while `parsing`."""
    shape = naturals(shape)
    require(len(shape) <= MAX_AXES and not dtype.shape, "an array's shape")
    limits.DECLARED_BYTES.check(math.prod(shape) * max(1, dtype.itemsize), printable(subject))
    # An empty array passes that limit, but NumPy still multiplies its other lengths.
    require(math.prod(filter(None, shape)) * max(1, dtype.itemsize) < 2**62, "an array's shape")
    return ArraySpec(shape, dtype)
