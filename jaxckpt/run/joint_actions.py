"""Many hosts: agree on the call of `Run.save` at which to act on what only one host knows.

Hosts may be steps apart, and one that waits for another can block a device collective that the
other is in. So a thread on each host answers for it: it holds back further calls, and reports how
many were made. The first call that no host has made yet is the agreed one. While nobody asks for an
action, a call only counts itself.
"""

import functools
import operator
import threading

from jaxckpt.hosts.coordination import polling_pause
from jaxckpt.hosts.meeting import JobMeeting, LeftError
from jaxckpt.run.schedule import Action
from jaxckpt.runtime import threads


class JointActions:
    """One run's standing agreement. Every host makes one at the same call."""

    def __init__(self) -> None:
        self._meeting = JobMeeting("run")
        self._lock = threading.RLock()  # A signal handler may call the run again.
        self._calls = 0
        self._agreed: dict[int, Action] = {}
        """The actions that all hosts will take, by the number of the call."""
        self._error: Exception | None = None
        self._ended = threading.Event()
        self._reason: BaseException | None = None
        self._caller = threading.current_thread()
        self._listener = threading.Thread(
            target=self._listen, name="jaxckpt-joint-actions", daemon=False
        )
        self._listener.start()

    @property
    def promised(self) -> Action:
        """The actions whose call is still to come."""
        return functools.reduce(operator.or_, list(self._agreed.values()), Action.NONE)

    def call(self, actions: Action) -> Action:
        """Count one call, ask the others for some actions, and return those now due on all."""
        self._caller = threading.current_thread()
        with self._lock:
            if self._ended.is_set():
                if self._error is not None:
                    raise self._error
                return Action.NONE
            if actions and actions not in self.promised:
                with threads.postponed():
                    self._meeting.summon()
                    self._agree(actions)
            self._calls += 1
            return self._agreed.pop(self._calls, Action.NONE)

    def _agree(self, actions: Action) -> None:
        """Hold one round with the other hosts. The lock keeps this one from making calls."""
        try:
            call, bits = self._meeting.decide([self._calls, actions.value], _first_free_call)
        except LeftError:  # That host has made its last call, so there is none left to agree on.
            self._ended.set()
        except Exception as error:
            self._fail(error)
            raise
        else:
            self._agreed[call] = self._agreed.get(call, Action.NONE) | Action(bits)

    def _fail(self, error: Exception) -> None:
        self._error = error
        self._ended.set()

    def _listen(self) -> None:
        """Answer the other hosts while this one is between calls."""
        # The thread is no daemon, so that it is over before JAX disconnects at exit.
        pause = polling_pause(self._meeting.count)
        try:
            while not self._ended.wait(pause) and self._may_call_again():
                if self._meeting.is_summoned():
                    with self._lock:
                        if not self._ended.is_set() and self._meeting.is_summoned():
                            self._agree(Action.NONE)
        except Exception as error:
            self._fail(error)
        finally:
            with self._lock:
                self._ended.set()
                self._meeting.leave(self._error or self._reason or LeftError("It left the run."))

    def _may_call_again(self) -> bool:
        return self._caller.is_alive() or threading.main_thread().is_alive()

    def abandon(self) -> None:
        """Let the thread end, without waiting for it."""
        self._ended.set()

    def leave(self, error: BaseException | None) -> None:
        """Stop answering, and tell any host that asks from now on why."""
        self._reason = error
        self._ended.set()
        self._listener.join()


def _first_free_call(reports: list[list[int]]) -> list[int]:
    """Return the first call that no host has made, and the bits of all that any has asked for."""
    calls, actions = zip(*reports, strict=True)
    return [max(calls) + 1, functools.reduce(operator.or_, actions)]
