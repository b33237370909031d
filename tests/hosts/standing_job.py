"""A job of real processes that stays up, so that many tests share the cost of starting it."""

import os
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing import connection
from pathlib import Path

from tests import processes

_SERVE = """
    import sys
    from tests.hosts.standing_job import serve

    serve(sys.argv[1], RANK)
"""
_PATIENCE = 180
"""The seconds after which a call counts as hung."""


class StandingJob:
    """Calls a function on every process. After a failure, the next call starts new processes.

    Args:
        options: Those of `processes.start`.
    """

    def __init__(self, count, **options):
        self.count = count
        self._options = options
        self._processes = []
        self._pipes = []
        self._folder = tempfile.TemporaryDirectory()  # A socket's path must be short.

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    def call(self, function, *arguments, **options):
        """Return what each process returns. A `CheckpointWarning` that escapes is a failure."""
        self.send(function, *arguments, **options)
        try:
            return self._answers()
        except BaseException:
            self.kill()
            raise

    def send(self, function, *arguments, **options):
        """Start a call, and do not wait for it."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, arguments, options))

    def exit_status(self, rank):
        """Wait for a process to end."""
        return self._processes[rank].wait(_PATIENCE)

    def kill(self):
        """Send SIGKILL to all."""
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.communicate()
        for pipe in self._pipes:
            pipe.close()
        self._processes = []
        self._pipes = []

    def logs(self):
        """Return the end of what each process has printed."""
        files = sorted(Path(self._folder.name).glob("*.log"))
        return "\n".join(f"--- {file.name}\n{file.read_text()[-3000:]}" for file in files)

    def _start(self):
        folder = self._folder.name
        self._processes = processes.start_hosts(self.count, _SERVE, folder, **self._options)
        deadline = time.monotonic() + _PATIENCE
        for rank, process in enumerate(self._processes):
            while len(self._pipes) == rank:
                assert process.poll() is None, process.stderr.read() + self.logs()
                assert time.monotonic() < deadline, f"Process {rank} has not started."
                try:
                    self._pipes.append(connection.Client(f"{folder}/{rank}", "AF_UNIX"))
                except (FileNotFoundError, ConnectionRefusedError):
                    time.sleep(0.05)

    def _answers(self):
        answers = {}
        while len(answers) < self.count:
            waiting = [pipe for rank, pipe in enumerate(self._pipes) if rank not in answers]
            ready = connection.wait(waiting, _PATIENCE)
            assert ready, f"Only the processes {sorted(answers)} have answered.\n{self.logs()}"
            for pipe in ready:
                rank = self._pipes.index(pipe)
                try:
                    failure, answers[rank] = pipe.recv()
                except EOFError:
                    failure = f"It has died.\n{self.logs()}"
                assert failure is None, f"On process {rank}: {failure}"
        return [answers[rank] for rank in range(self.count)]


def wait_until(is_so):
    deadline = time.monotonic() + _PATIENCE
    while not is_so():
        assert time.monotonic() < deadline, "It has not come about."
        time.sleep(0.02)


def serve(folder, rank):
    """Be one process of a `StandingJob`."""
    import jax

    from jaxckpt import CheckpointWarning

    # Nobody reads the standard streams, and a full pipe would block the process.
    with open(f"{folder}/{rank}.log", "w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    jax.devices()
    warnings.simplefilter("error", CheckpointWarning)
    with connection.Listener(f"{folder}/{rank}", "AF_UNIX") as listener:
        pipe = listener.accept()
    while True:
        try:
            function, arguments, options = pipe.recv()
        except EOFError:  # The tests have died, and this process must not outlive them.
            os._exit(1)
        try:
            pipe.send((None, function(*arguments, **options)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
