"""Upload one object to a bucket."""

import contextlib
import errno
import io
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxckpt.stores.base import Bytes, FileWriter
from jaxckpt.stores.buckets import RETRY_SECONDS, Bucket
from jaxckpt.stores.failures import may_pass

PART = 5 << 20
"""The smallest part of an upload that S3 takes."""
_STREAM_PART = 8 << 20
_PLANNED_PARTS = 9000
"""An object may have 10,000 parts, and its size is only an estimate."""
_STREAM_BYTES = 256 << 20
_KEPT_OF_STREAM = 64 << 20


class Upload(FileWriter):
    """One request for a small file. A larger one goes in parts.

    obstore repeats a part only after some failures and with its first signature, and it cannot go
    on with an upload that has failed. So the bytes are kept, and then the upload starts again. A
    long stream cannot be kept, and raises `ConnectionAbortedError` for its writer to do that.

    Args:
        size: An estimate of the file's length. For a stream it may be 0.
        is_stream: If not, all parts go at once, and the caller holds room for them.
        replaces: The ETag of the object that has the key so far.
    """

    def __init__(
        self,
        bucket: Bucket,
        key: str,
        size: int,
        *,
        is_stream: bool = False,
        replaces: str | None = None,
    ) -> None:
        self._bucket = bucket
        self._key = key
        self._size = 0
        self._replaces = replaces
        self._ended = False
        self._part = max(_STREAM_PART if is_stream else PART, math.ceil(size / _PLANNED_PARTS))
        in_flight = min(bucket.uploads.size, _STREAM_BYTES) if is_stream else size
        self._at_once = max(2, 1 + in_flight // self._part)
        self._most_kept = _KEPT_OF_STREAM if is_stream else math.inf
        self._kept: list[np.ndarray] | None = [] if size <= self._most_kept else None
        self._is_surely_kept = not is_stream or 0 < size <= _KEPT_OF_STREAM // 2
        self._writer: Any = None
        self._failure: OSError | None = None

    def write(self, data: Bytes) -> None:
        view = np.frombuffer(data, np.uint8)
        # obstore keeps the buffer that it is given, and waits for room only between calls.
        step = min(PART, self._part)
        for start in range(0, len(view), step):
            self.lend(view[start : start + step].copy())

    def lend(self, data: np.ndarray) -> None:
        self._send(lambda: self._writer.write(data.data))
        self._size += len(data)
        if self._size > self._most_kept:
            self._kept = None
        if self._kept is not None:
            self._kept.append(data)

    def end(self) -> None:
        if not self._ended:
            self._send(self._join)
        self._ended = True
        self._kept = None

    def _join(self) -> None:
        """Have the server join the parts into the object."""
        bucket = self._bucket
        key = self._key
        found = None
        try:
            bucket.once(key, self._writer.close)
        except FileNotFoundError:
            # A request to join the parts, repeated after its answer was lost, finds none.
            with contextlib.suppress(FileNotFoundError):
                found = bucket.call(key, lambda: bucket.client.head(key))
            if not found or found["size"] != self._size or found["e_tag"] == self._replaces:
                raise

    def _send(self, operation: Callable[[], object]) -> None:
        """Do something with obstore's writer, and after a failure that may pass, with a new one."""
        if self._failure is not None:  # Bytes are missing, so nothing more may be added or joined.
            raise self._failure
        started = time.monotonic()
        try:
            if self._kept is None:
                self._attempt(operation)
            else:
                self._bucket.repeat(lambda: self._attempt(operation))
        except OSError as error:
            self._failure = error
            has_time_left = time.monotonic() - started < RETRY_SECONDS.value
            if self._kept is None and may_pass(error) and has_time_left:
                self._failure = _lost(error.strerror, error.filename)
            raise self._failure from None

    def _attempt(self, operation: Callable[[], object]) -> None:
        def with_writer() -> None:
            try:
                if self._writer is None:
                    self._start()
                operation()
            except Exception:
                self._abort()
                raise

        try:
            self._bucket.once(self._key, with_writer)
        except FileNotFoundError as error:
            raise _lost("The server has lost the upload", error.filename) from None

    def _start(self) -> None:
        import obstore

        if self._size and self._kept is None:
            raise _lost("The upload has broken off", f"{self._bucket.url}/{self._key}")
        client = self._bucket.brief_uploader if self._is_surely_kept else self._bucket.uploader
        self._writer = obstore.open_writer(
            client, self._key, buffer_size=self._part, max_concurrency=self._at_once
        )
        for data in self._kept or ():
            self._writer.write(data.data)

    def close(self) -> None:
        self._kept = None
        self._abort()

    def _abort(self) -> None:
        writer = self._writer
        self._writer = None
        # Leaving as if by an exception is obstore's only way to abort, which frees the parts.
        if writer is not None:
            with contextlib.suppress(Exception):
                writer.__exit__(OSError, None, None)


def _lost(reason: str | None, url: str) -> OSError:
    return ConnectionAbortedError(errno.ECONNABORTED, reason, url)


class UploadStream(io.RawIOBase):
    """An upload as Python's own file. Closing it does not end the upload."""

    def __init__(self, upload: Upload) -> None:
        self._upload = upload

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._upload.write(data)
        return len(data)
