"""The key-value store of `jax.distributed`, which JAX keeps private. Only this module uses it.

JAX's public barriers are device collectives with no time limit, which a background thread must
not call.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import jax

_PREEMPTION_KEY = "RECEIVED_PREEMPTION_NOTICE"
"""JAX's preemption service sets this to the time of a SIGTERM, and acts on it on every host."""
_SHORTEST_PAUSE = 0.02
_POLLS_PER_SECOND = 1000
"""How many requests the waiting processes of a job may make of process 0, all together."""
_is_forked = False


def polling_pause(processes: int) -> float:
    """Return the seconds between two looks at a key, so that a whole job cannot swamp process 0."""
    return max(_SHORTEST_PAUSE, processes / _POLLS_PER_SECOND)


class Board:
    """Bytes by key, seen by every process of the job."""

    def __init__(self) -> None:
        from jax._src.distributed import global_state

        self._client: Any = global_state.client
        self._pause = polling_pause(global_state.num_processes)
        self._waited_for: set[str] = set()

    def is_preempted(self) -> bool:
        """Tell whether SIGTERM has come to some process of the job."""
        return self.get(_PREEMPTION_KEY) is not None

    def announce_preemption(self) -> None:
        """Tell JAX's preemption service of a SIGTERM that its own handler did not get."""
        self.put(_PREEMPTION_KEY, datetime.now(UTC).isoformat().encode())

    def put(self, key: str, value: bytes) -> None:
        """Set a key."""
        with _connected():
            self._client.key_value_set_bytes(key, value, allow_overwrite=True)

    def get(self, key: str, wait: float = 0) -> bytes | None:
        """Return a key's value, or None if nobody sets it within `wait` seconds."""
        # The coordinator remembers each blocking wait that has timed out, until its key is set. So
        # only the first wait for a key blocks, and later ones poll.
        if wait and key not in self._waited_for:
            with _connected(), _unless("DEADLINE_EXCEEDED"):
                return self._client.blocking_key_value_get_bytes(key, int(wait * 1000))
            self._waited_for.add(key)
            # The wait may have run out during the transfer of a large value, so look once more.
            wait = 0
        deadline = time.monotonic() + wait
        while True:
            with _connected(), _unless("NOT_FOUND"):
                return self._client.key_value_try_get_bytes(key)
            left = deadline - time.monotonic()
            if left <= 0:
                return None
            time.sleep(min(left, self._pause))

    def under(self, prefix: str) -> dict[str, bytes]:
        """Return the keys in a folder, by their last part."""
        with _connected():
            items = self._client.key_value_dir_get_bytes(prefix)
        return {key.rpartition("/")[2]: value for key, value in items}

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
    """Suppress the coordination service's error of one status, which only its text tells."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not str(error).startswith(status):
            raise


@contextmanager
def _connected() -> Iterator[None]:
    """Turn a failure to reach the coordination service into a `ConnectionError`."""
    if _is_forked:
        raise ConnectionError(
            "A forked child cannot reach the other processes of the job. In it, save and restore "
            "with collective=False, and do not save or resume a run."
        )
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise ConnectionError(f"Process 0 of this job cannot be reached: {reason}") from error


def _note_fork() -> None:
    global _is_forked
    _is_forked = jax.distributed.is_initialized()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
