"""The meeting of a job's processes, through the key-value store of `jax.distributed`.

Each wait has a time limit, and an error on one process is raised on the others too.

A meeting keeps its keys in a folder of its own, which the last process to leave deletes:

- `<round>/from/<process>` is a message to process 0, and `<round>/verdict` is its answer;
- `<topic>/from/<process>` is a post;
- `failed` is the error of a process, and `left` counts those that have left.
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

_POLL = 1.0
"""The seconds between two signs of life, and between two looks for another's failure."""
_ENDED = "jaxckpt/ended"
"""The folder in which each process notes that its program has ended."""
_ALIVE = "jaxckpt/alive"
"""The key that changes with each sign of life.

The whole job has one, since a process may be late for one meeting by working in another.
"""
_STALLS = 12
"""Work that reports no progress counts as alive for this many time limits."""
_GRACE = 3.0
"""The seconds for which a process whose program has ended may still come, from an exit handler."""
_ALL_CALL = (
    "Every process must make the call. Only jaxckpt.save, save_async and restore can act on one "
    "alone, with collective=False."
)

_TURNS: dict[str, Iterator[int]] = defaultdict(itertools.count)
"""Numbers the meetings of each verb."""
_exiting = threading.Event()
"""Set once this process runs its exit handlers."""


class LeftError(errors.CheckpointError):
    """A process has left a meeting that the others might still have had a use for."""


_SHARED_ERRORS: list[type[Exception]] = [
    errors.CorruptError, errors.NotFoundError, errors.MismatchError, errors.UnsupportedError,
    errors.ExistsError, errors.ReplacedError, LeftError, errors.CheckpointError,
    TimeoutError, ConnectionError,
]  # fmt: skip
"""The errors that keep their class on other processes. An error takes the first that fits it."""


def meet(verb: str, collective: bool = True) -> Meeting:
    """Return the meeting for one call. Give it to a `context.Call`, which leaves it at the end.

    Meetings of one `verb` pair up across processes in the order in which they are made.
    """
    if collective and this_process()[1] > 1:
        return JobMeeting(verb)
    return ALONE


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


class JobMeeting(Meeting):
    """A meeting of all the processes of a job that has several."""

    def __init__(self, verb: str, folder: str | None = None) -> None:
        self.index, self.count = this_process()
        self._verb = verb
        self._board = Board()
        self._folder = folder or f"jaxckpt/{verb}/{next(_TURNS[verb])}"
        self._round = 0
        """How many rounds have begun."""
        self._deciding = contextlib.ExitStack()
        """On process 0, it keeps the others waiting from `gather` until `broadcast`."""
        self._last_pulse = time.monotonic()
        self._pulsing = threading.Lock()
        self._relayed: BaseException | None = None
        """The error of another process, once it has been raised here."""
        _announce_exit(self.index)
        if _exiting.is_set():  # An exit handler makes this call, so the others may count on it.
            self._board.delete(f"{_ENDED}/{self.index}")

    def sequel(self, verb: str) -> Meeting:
        return JobMeeting(verb, f"{self._folder} {verb}")

    def leave(self, error: BaseException | None) -> None:
        self._deciding.close()
        with contextlib.suppress(ConnectionError):
            if error is not None and error is not self._relayed:
                self._announce(error)
            if self._board.increment(f"{self._folder}/left") == self.count:
                self._board.delete(self._folder)

    def gather(self, message: Any) -> list[Any] | None:
        self._deciding.close()  # After an error, the last round may have had no `broadcast`.
        folder = f"{self._folder}/{self._round}"
        self._round += 1
        self._board.put(f"{folder}/from/{self.index}", pack(message))
        if self.index != 0:
            return None
        messages = [
            self._await(f"{folder}/from/{sender}", folder, sender) for sender in range(self.count)
        ]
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
        """Wait for a key that `sender` sets. Any sign of life starts the time limit again."""
        since = time.monotonic()
        last_sign = None
        while (value := self._board.get(key, _POLL)) is None:
            self._raise_any_failure()
            sign = self._board.get(_ALIVE)
            if sign != last_sign:
                since = time.monotonic()
                last_sign = sign
            waited = time.monotonic() - since
            if waited > _GRACE and not _exiting.is_set() and self._has_ended(sender, key):
                raise TimeoutError(
                    f"Process {sender} has ended without coming to this {self._verb}. {_ALL_CALL}"
                )
            if waited > TIMEOUT.value:
                raise self._timeout(folder)
        return unpack(value)

    def _has_ended(self, sender: int, key: str) -> bool:
        """Tell whether a process has ended without setting a key."""
        # The key is looked at last, since the process may have set it, or failed, as it ended.
        if self._board.get(f"{_ENDED}/{sender}") is None:
            return False
        self._raise_any_failure()
        return self._board.get(key) is None

    def _timeout(self, folder: str) -> TimeoutError:
        came = self._board.under(f"{folder}/from")
        absent = [process for process in range(self.count) if str(process) not in came]
        if not absent:  # All have sent their messages, so it is the verdict that is missing.
            absent = [0]
        who = some(absent, 16)
        return TimeoutError(
            f"Process {who} did not come to this {self._verb} within {TIMEOUT.value} s, or "
            f"has died. {_ALL_CALL} To wait longer, set {TIMEOUT.variable}."
        )

    def _announce(self, error: BaseException) -> None:
        """Leave this process's error where `_raise_any_failure` finds it on the others."""
        fitting = (number for number, cls in enumerate(_SHARED_ERRORS) if isinstance(error, cls))
        class_number = next(fitting, None)
        errno = getattr(error, "errno", None)
        # Any other error loses its class on the way, so its text has to name that.
        text = str(error) if class_number is not None or errno else repr(error)
        fields = encode_value(vars(error) if isinstance(error, errors.CheckpointError) else {})
        failure = pack([self.index, class_number, errno, text, fields])
        self._board.put(f"{self._folder}/failed", failure)

    def _raise_any_failure(self) -> None:
        failure = self._board.get(f"{self._folder}/failed")
        if failure is None:
            return
        index, class_number, errno, text, fields = unpack(failure)
        message = f"On process {index}: {text}"
        if class_number is not None:
            self._relayed = _SHARED_ERRORS[class_number](message, **decode_value(fields))
        elif errno:
            self._relayed = OSError(errno, message)
        else:
            self._relayed = errors.CheckpointError(message)
        raise self._relayed


@functools.cache
def _announce_exit(index: int) -> None:
    """Spare the others the whole time limit if this process ends while they count on it."""

    @atexit.register
    def announce() -> None:
        _exiting.set()
        if jax.distributed.is_initialized():
            with contextlib.suppress(ConnectionError):
                Board().put(f"{_ENDED}/{index}", b"ended")
