"""The key-value store of `jax.distributed`. This module holds our one use of a private JAX API.

JAX's public barriers are device collectives with no time limit, which a background thread must
not call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax


class Board:
    """Bytes by key, seen by every process of the job."""

    def __init__(self) -> None:
        from jax._src.distributed import global_state

        self._client: Any = global_state.client

    def put(self, key: str, value: bytes) -> None:
        """Set a key."""
        with _connected():
            self._client.key_value_set_bytes(key, value, allow_overwrite=True)

    def get(self, key: str, wait: float = 0) -> bytes | None:
        """Return a key's value, or None if nobody sets it within `wait` seconds."""
        if wait:
            with _connected(), _unless("DEADLINE_EXCEEDED"):
                return self._client.blocking_key_value_get_bytes(key, int(wait * 1000))
        # The deadline above covers the transfer too, which for a large value may never fit in it.
        with _connected(), _unless("NOT_FOUND"):
            return self._client.key_value_try_get_bytes(key)
        return None

    def under(self, prefix: str) -> dict[str, bytes]:
        """Return the keys in a folder, by their last part."""
        with _connected():
            found = self._client.key_value_dir_get_bytes(prefix)
        return {key.rpartition("/")[2]: value for key, value in found}

    def increment(self, key: str) -> int:
        """Add one to a counter, and return it."""
        with _connected():
            return self._client.key_value_increment(key, 1)

    def delete(self, prefix: str) -> None:
        """Remove a key and all below it."""
        with _connected():
            self._client.key_value_delete(prefix)


@contextmanager
def _unless(status: str) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not str(error).startswith(status):
            raise


@contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise ConnectionError(f"Process 0 of this job cannot be reached: {reason}") from error
