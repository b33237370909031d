"""A trainer, a slow evaluator and a reader share a run, and are killed and restarted at random.

Half of the trainers have a local tier, and so upload their steps. Each gets an empty local folder,
or that of a host which was away while another job saved. So it must resume from a durable step.

The seed fixes the options, the victims and the pauses, but not how the processes interleave. Set
JAXCKPT_KILLS_SEED for another one. A breach names lines of the log, which stays in `tmp_path`.
"""

import itertools
import multiprocessing
import os
import random
import re
import time
from collections import Counter

import pytest

from jaxckpt.stores import open_store
from tests.faults.scenarios import MANIFEST, debris_in
from tests.processes import REPOSITORY
from tests.run import kill_programs
from tests.run.kill_log import Log, read_log
from tests.run.kill_promises import PROMISES
from tests.run.kill_story import Story
from tests.stores.conftest import served

SEED = os.environ.get("JAXCKPT_KILLS_SEED", "0")
KILLS_IN_A_RUN = 20
RECORD = re.compile(r"\.(history-|report-|settings$|attempts$)")
PROGRAMS = {
    "trainer": kill_programs.train,
    "evaluator": kill_programs.evaluate,
    "reader": kill_programs.poll,
}
OPTIONS = {
    "every": [1, 1, 3],
    "keep_last": [None, 1, 1, 2, 4],
    "keep_every": [None, None, None, 25, 40],
    "keep_best": [None, None, ("score", "max", 1), ("score", "max", 1), ("score", "max", 2)],
    "incremental": [False, True],
    "compress": [False, True],
}


@pytest.fixture
def forks(monkeypatch):
    """Starts processes in milliseconds, from one that has imported all and has used nothing."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    context = multiprocessing.get_context("forkserver")
    imported_late = ["pytest", "obstore", "jaxckpt.stores.remote"]
    context.set_forkserver_preload([kill_programs.__name__, *imported_late])
    return context


class Job:
    """The three processes of one run."""

    def __init__(self, forks, folder, log, rng, machines):
        self._forks, self._folder, self._log, self._rng = forks, folder, log, rng
        self._machines, self._lives, self._running = machines, itertools.count(1), {}
        self._local_folders = {}
        """For each, how many steps had been announced when its last trainer died."""
        self._local = None

    def suffer(self, kills, pause):
        """Kill and restart the processes at random, and at last kill all three."""
        try:
            for role, program in PROGRAMS.items():
                self._start(role, program)
            for role in self._rng.choices(list(PROGRAMS), weights=[3, 2, 1], k=kills):
                time.sleep(self._rng.uniform(0, pause))
                self._kill(role)
                self._start(role, PROGRAMS[role])
        finally:
            for role in list(self._running):
                self._kill(role)

    def finish(self):
        is_on_one_machine = len(self._machines) == 1
        program = kill_programs.finish if is_on_one_machine else kill_programs.finish_days_later
        process = self._start("trainer", program)
        process.join(120)
        process.kill()
        assert process.exitcode == 0

    def _start(self, role, program):
        life, seed, machine = (
            next(self._lives),
            self._rng.random(),
            self._rng.choice(self._machines),
        )
        options = self._options() if role == "trainer" else {}
        log = Log(self._log, role, life)
        has_started, ready = self._forks.Pipe(duplex=False)
        arguments = program, self._folder, log, life, seed, options, machine, ready
        process = self._forks.Process(target=kill_programs.main, args=arguments)
        with has_started, ready:
            process.start()
            self._running[role] = process, log
            ready.close()
            assert has_started.poll(120)
        return process

    def _options(self):
        options = {name: self._rng.choice(values) for name, values in OPTIONS.items()}
        if not self._announced():
            options["keep_best"] = ("score", "max", 1)  # It is left out only once it is stored.
        self._local = self._choose_local() if self._rng.random() < 0.5 else None
        options["local"] = self._local
        return {name: value for name, value in options.items() if value is not None}

    def _choose_local(self):
        announced = self._announced()
        passed_over = (folder for folder, then in self._local_folders.items() if then < announced)
        return next(passed_over, f"{self._log}-local-{len(self._local_folders)}")

    def _announced(self):
        return self._log.read_text().count('"announced"') if self._log.exists() else 0

    def _kill(self, role):
        process, log = self._running.pop(role)
        process.kill()
        process.join()
        log.note("killed")
        if role == "trainer" and self._local is not None:
            self._local_folders[self._local] = self._announced()


def debris(folder):
    """Yield all in a run but its whole steps, the notes on each, and its own records."""
    run = open_store(folder)
    for name in run.list():
        child = run.child(name)
        files = child.list()
        if name == ".history":
            left = [one for one in files if not RECORD.match(one)]
        elif MANIFEST in files:
            left = debris_in(child)
        else:  # Some servers go on listing a folder that has become empty.
            left = list(files) or ([""] if run.path else [])
        yield from (f"{name}/{one}" for one in left)


def counts(story):
    found = Counter(entry.name for entry in story.answers("report", "trim", "rewind"))
    found["save"] = len(story.named("announced"))
    found["read"] = sum(entry.role == "reader" and entry.has_returned for entry in story.entries)
    return found


def kill_at_random(forks, root, logs, kills, pause):
    """Spread some kills over several runs, check each, and return what was done in between."""
    breaches, done = [], Counter()
    for number, so_far in enumerate(range(0, kills, KILLS_IN_A_RUN)):
        folder, log = f"{root}/run-{number}", logs / f"log-{number}"
        machines = [None, "0" * 16] if number % 3 == 2 else [None]
        job = Job(forks, folder, log, random.Random(f"{SEED} {number}"), machines)
        job.suffer(min(KILLS_IN_A_RUN, kills - so_far), pause)
        job.finish()
        story = Story(read_log(log))
        for promise in PROMISES:
            first = itertools.islice(promise(story), 3)
            breaches += [f"{log}: {promise.__name__}: {breach}" for breach in first]
        breaches += [f"{log}: debris: {name}" for name in debris(folder)]
        done += counts(story)
    print(f"{kills} kills, and {dict(done)}")
    assert not breaches, "\n".join(breaches)
    return done


def assert_real_work(done):
    assert all(done[name] for name in ("save", "report", "trim", "read")), done


def test_a_run_survives_a_few_kills(forks, tmp_path):
    kill_at_random(forks, tmp_path, tmp_path, kills=8, pause=0.6)


@pytest.mark.system
def test_a_run_on_a_disk_survives_200_kills(forks, tmp_path, record_property):
    assert_real_work(kill_at_random(forks, tmp_path, tmp_path, kills=200, pause=0.7))
    record_property("trials", 200)


@pytest.mark.server
def test_a_run_in_a_bucket_survives_200_kills(forks, tmp_path, record_property):
    assert_real_work(kill_at_random(forks, served("s3"), tmp_path, kills=200, pause=0.9))
    record_property("trials", 200)
