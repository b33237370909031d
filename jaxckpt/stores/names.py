"""File names that say who wrote them, so that debris can be told from a save in progress.

Each save has a name of the form `machine-pid-random`, with which the names of its files begin.
"""

import functools
import os
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from xxhash import xxh3_64_hexdigest

SAVE = re.compile(r"[0-9a-f]{16}-[0-9]{1,9}-[0-9a-f]{12}")
_FILE = re.compile(rf"({SAVE.pattern})-[0-9a-z-]{{1,40}}\.(?:data|tmp)")
LOCAL_RUN = re.compile(r"[0-9a-f]{16}\.local")
"""The folder that a run has inside a local one."""
LOCAL_STEP = re.compile(r"([0-9]{1,19})-([0-9a-f]{16})-([0-9]{1,19})")
"""The folder of a step inside that: the step, its attempt, and its number within the attempt."""
_running: set[str] = set()
_in_doubt: set[str] = set()


@functools.cache
def machine() -> str:
    """Return a hash of the host, its boot and the namespace within which pids mean something."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        # Without /proc nothing proves that two processes share a machine, so each counts as
        # a machine of its own.
        return secrets.token_hex(8)
    return xxh3_64_hexdigest(os.fsencode(f"{socket.gethostname()} {boot} {namespace}"))


def new_name() -> str:
    """Return a name for a save that this process will commit."""
    return f"{machine()}-{os.getpid()}-{secrets.token_hex(6)}"


@contextmanager
def new_save(name: str | None = None) -> Iterator[str]:
    """Let a save count as running until the block ends, and yield its name."""
    save = name or new_name()
    _running.add(save)
    try:
        yield save
    finally:
        _running.discard(save)


def leave_in_doubt(save: str) -> None:
    """Note that a failed save's manifest may still reach the server, so that its files stay."""
    _in_doubt.add(save)


def data_file(save: str, process: int, number: int) -> str:
    """Return the name of one process's n-th data file."""
    return f"{save}-{process}-{number}.data"


def scratch_file(save: str, purpose: str) -> str:
    """Return the name of a file that lives no longer than its save."""
    return f"{save}-{purpose}.tmp"


def is_scratch(name: str) -> bool:
    """Tell whether a file is one of ours that no manifest refers to."""
    return name.endswith(".tmp") and save_of(name) is not None


def lease_file(holder: str) -> str:
    """Return the name of the file with which a follower holds a step."""
    return scratch_file(holder, "lease")


def is_lease(name: str) -> bool:
    """Tell whether a file is a follower's hold on a step."""
    holder = save_of(name)
    return holder is not None and name == lease_file(holder)


def notes_file(writer: str) -> str:
    """Return the name of a file with a run's notes on one of its steps."""
    return f"{writer}.notes"


def is_notes(name: str) -> bool:
    """Tell whether a file holds a run's notes on one of its steps."""
    return name.endswith(".notes") and SAVE.fullmatch(name.removesuffix(".notes")) is not None


def save_of(name: str) -> str | None:
    """Return the save that wrote a file, or None if the file is not ours."""
    match = _FILE.fullmatch(name)
    return match[1] if match else None


def is_of_this_machine(save: str) -> bool:
    """Tell whether a save ran where this process can see whether it still does."""
    return save.split("-")[0] == machine()


def has_ended(save: str) -> bool:
    """Tell whether it is certain that a save will never publish a manifest from now on."""
    if not is_of_this_machine(save):
        return False
    pid = int(save.split("-")[1])
    if pid == os.getpid():
        return save not in _running and save not in _in_doubt
    if os.name != "posix":  # On Windows, os.kill cannot ask about a process without harming it.
        return False
    try:
        os.kill(pid, 0)  # The signal 0 only checks that the process exists.
    except ProcessLookupError:
        return True
    except PermissionError:  # It exists, and is another user's.
        pass
    return False
