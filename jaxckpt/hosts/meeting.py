"""The meeting of a job's processes, through the key-value store of `jax.distributed`.

Each wait has a time limit, and an error on one process is raised on the others too.
"""

import atexit
import contextlib
import functools
import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jax

from jaxckpt import errors
from jaxckpt.hosts.coordination import Board
from jaxckpt.limits import Limit
from jaxckpt.runtime import threads
from jaxckpt.runtime.context import ALONE, Meeting
from jaxckpt.text import some
from jaxckpt.tree.encoding import decode_value, encode_value, pack, unpack

TIMEOUT = Limit("JAXCKPT_HOST_TIMEOUT", 300, "seconds")
"""How long the others wait while no process shows a sign of life."""


class LeftError(errors.CheckpointError):
    """A process has left a meeting that the others might still have had a use for."""


_POLL = 1.0
_ENDED = "jaxckpt/ended"
_ALIVE = "jaxckpt/alive"
"""One key for the whole job, since a process may be late for one meeting by working in another."""
_STALLS = 12
"""Work that reports no progress counts as alive for this many time limits."""
_GRACE = 3.0
"""The seconds for which a process whose program has ended may still come, from an exit handler."""
_exiting = threading.Event()
_ALL_CALL = (
    "Every process must make the call. Only jaxckpt.save, save_async and restore can act on one "
    "alone, with collective=False."
)
_TURNS: dict[str, Iterator[int]] = defaultdict(itertools.count)
_SHARED_ERRORS: list[type[Exception]] = [
    errors.CorruptError, errors.NotFoundError, errors.MismatchError, errors.UnsupportedError,
    errors.ExistsError, errors.ReplacedError, LeftError, errors.CheckpointError,
    TimeoutError, ConnectionError,
]  # fmt: skip


def this_process() -> tuple[int, int]:
    """Return this process's index and the number of processes. A lone one starts no backend."""
    if not jax.distributed.is_initialized():
        return 0, 1
    return jax.process_index(), jax.process_count()


def lacks_coordination() -> bool:
    """Tell whether the job has several processes, but no means for them to meet.

    A TPU pod can run so. Asking starts a backend.
    """
    return not jax.distributed.is_initialized() and jax.process_count() > 1


@functools.cache
def _announce_exit(index: int) -> None:
    """Spare the others the whole time limit if this process ends while they count on it."""

    @atexit.register
    def announce() -> None:
        _exiting.set()
        if jax.distributed.is_initialized():
            with contextlib.suppress(ConnectionError):
                Board().put(f"{_ENDED}/{index}", b"ended")


def meet(verb: str, collective: bool = True) -> Meeting:
    """Return the meeting for one call. Give it to a `context.Call`, which leaves it at the end.

    Meetings of one `verb` pair up across processes in the order in which they are made.
    """
    if collective and this_process()[1] > 1:
        return JobMeeting(verb)
    return ALONE


class JobMeeting(Meeting):
    """A meeting of all the processes of a job that has several."""

    def __init__(self, verb: str) -> None:
        self.index, self.count = this_process()
        self._verb = verb
        self._board = Board()
        self._folder = f"jaxckpt/{verb}/{next(_TURNS[verb])}"
        self._round = 0
        """How many rounds have begun."""
        self._deciding = contextlib.ExitStack()
        """On process 0, it keeps the others waiting from `gather` until `broadcast`."""
        self._last_pulse = time.monotonic()
        self._pulsing = threading.Lock()
        self._relayed: BaseException | None = None
        """The error of another process, once it has been raised here."""
        _announce_exit(self.index)
        if _exiting.is_set():
            self._board.delete(f"{_ENDED}/{self.index}")

    def leave(self, error: BaseException | None) -> None:
        self._deciding.close()
        with contextlib.suppress(ConnectionError):
            if error is not None and error is not self._relayed:
                self._announce(error)
            if self._board.increment(f"{self._folder}/left") == self.count:
                self._board.delete(self._folder)

    def gather(self, message: Any) -> list[Any] | None:
        self._deciding.close()  # An error may have cut the round before short.
        folder = f"{self._folder}/{self._round}"
        self._round += 1
        self._board.put(f"{folder}/from/{self.index}", pack(message))
        if self.index != 0:
            return None
        messages = [self._await(f"{folder}/from/{i}", folder, i) for i in range(self.count)]
        self._deciding.enter_context(self.keeping_alive())
        return messages

    def broadcast(self, verdict: Any) -> Any:
        folder = f"{self._folder}/{self._round - 1}"
        if self.index != 0:
            return self._await(f"{folder}/verdict", folder, 0)
        with self._deciding:
            packed = pack(verdict)
        self._board.put(f"{folder}/verdict", packed)
        self._board.delete(f"{folder}/from")
        return unpack(packed)  # Tuples become lists here, as they do on the other processes.

    def post(self, topic: str, message: Any) -> None:
        self._board.put(f"{self._folder}/{topic}/from/{self.index}", pack(message))

    def read_post(self, topic: str, sender: int) -> Any:
        return self._await(
            f"{self._folder}/{topic}/from/{sender}", f"{self._folder}/{topic}", sender
        )

    def summon(self) -> None:
        """Ask the others to come to the next round."""
        self._board.put(f"{self._folder}/{self._round}/summons", b"come")

    def is_summoned(self) -> bool:
        """Tell whether some process has asked for the next round."""
        return self._board.get(f"{self._folder}/{self._round}/summons") is not None

    def pulse(self) -> None:
        if time.monotonic() - self._last_pulse < _POLL:
            return
        if not self._pulsing.acquire(blocking=False):  # Another thread is just doing it.
            return
        try:
            self._last_pulse = time.monotonic()
            self._raise_any_failure()
            self._show_life()
        finally:
            self._pulsing.release()

    def _show_life(self) -> None:
        self._board.put(_ALIVE, pack([self.index, time.monotonic()]))

    @contextlib.contextmanager
    def keeping_alive(self, *, for_ever: bool = False) -> Iterator[None]:
        stalls = math.inf if for_ever else _STALLS
        done = threading.Event()
        started = time.monotonic()

        def beat() -> None:
            with contextlib.suppress(ConnectionError):  # The next wait raises it again.
                while not done.wait(_POLL / 2):
                    if time.monotonic() - max(started, self._last_pulse) < stalls * TIMEOUT.value:
                        self._show_life()

        thread = threading.Thread(target=beat, name="jaxckpt-pulse", daemon=True)
        try:
            with threads.postponed(interrupts=True):
                threads.start(thread)
            yield
        finally:
            done.set()
            if thread.is_alive():
                thread.join()

    def _await(self, key: str, folder: str, sender: int) -> Any:
        since, alive = time.monotonic(), None
        while (value := self._board.get(key, _POLL)) is None:
            self._raise_any_failure()
            if (sign := self._board.get(_ALIVE)) != alive:
                since, alive = time.monotonic(), sign
            waited = time.monotonic() - since
            if waited > _GRACE and not _exiting.is_set() and self._has_ended(sender, key):
                raise TimeoutError(
                    f"Process {sender} has ended without coming to this {self._verb}. {_ALL_CALL}"
                )
            if waited > TIMEOUT.value:
                raise self._timeout(folder)
        return unpack(value)

    def _has_ended(self, sender: int, key: str) -> bool:
        # In this order, since it may have answered or failed just before it ended.
        if self._board.get(f"{_ENDED}/{sender}") is None:
            return False
        self._raise_any_failure()
        return self._board.get(key) is None

    def _timeout(self, folder: str) -> TimeoutError:
        came = self._board.under(f"{folder}/from")
        absent = [i for i in range(self.count) if str(i) not in came] or [0]
        who = some(absent, 16)
        return TimeoutError(
            f"Process {who} did not come to this {self._verb} within {TIMEOUT.value} s, or "
            f"has died. {_ALL_CALL} To wait longer, set {TIMEOUT.variable}."
        )

    def _announce(self, error: BaseException) -> None:
        known = next((i for i, cls in enumerate(_SHARED_ERRORS) if isinstance(error, cls)), None)
        number = getattr(error, "errno", None)
        text = str(error) if known is not None or number else repr(error)
        fields = encode_value(vars(error) if isinstance(error, errors.CheckpointError) else {})
        self._board.put(f"{self._folder}/failed", pack([self.index, known, number, text, fields]))

    def _raise_any_failure(self) -> None:
        if (failure := self._board.get(f"{self._folder}/failed")) is None:
            return
        index, known, number, text, fields = unpack(failure)
        message = f"On process {index}: {text}"
        if known is not None:
            self._relayed = _SHARED_ERRORS[known](message, **decode_value(fields))
        else:
            self._relayed = OSError(number, message) if number else errors.CheckpointError(message)
        raise self._relayed
