"""Kill a trainer that has a local tier, and check what the next job resumes from.

    python -m benchmarks.local_faults [--trials 30] [--json]

A host is a local folder. Each job is a fork, as in `faults.py`, and gets SIGKILL at a random
moment. Its saves have weights that no other save has, so a resume shows whose step it has got.
"""

import argparse
import contextlib
import itertools
import json
import random
import tempfile
import time
import warnings
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jaxckpt
import jaxckpt.run.tiered_saver  # Or else every fork would import it.
from benchmarks.faults import ERROR, State, answer, empty, forked, in_fork

RIGHT = "right"
WRONG = "wrong step"
EVERY = 4
_LEAVES = 4
_LEAF_SIZE = 1 << 17
_STEPS_OF_A_JOB = 1000


class Save(NamedTuple):
    """A step, and the number of the job that has saved it."""

    step: int
    job: int


def state_of(save: Save) -> State:
    weights = save.job * _STEPS_OF_A_JOB + save.step
    return {f"w{leaf}": np.full(_LEAF_SIZE, weights, np.int64) for leaf in range(_LEAVES)}


def save_in(state: State) -> Save:
    """Return which save a state is. A mix of several is an error."""
    (weights,) = np.unique(np.concatenate(list(state.values()))).tolist()
    job, step = divmod(weights, _STEPS_OF_A_JOB)
    return Save(step, job)


class Cluster:
    """One run, whose jobs come one after another. Every step is local, and every fourth durable."""

    def __init__(self, folder: Path, chance: random.Random) -> None:
        self.folder = folder
        self.chance = chance
        self.counts: Counter[str] = Counter()
        """How many kills there have been, and how many of them have cut something short."""
        self._jobs = itertools.count(1)

    def open(self, host: str) -> jaxckpt.Run:
        return jaxckpt.Run(
            self.folder / "run", every=EVERY, local=self.folder / host, local_every=1
        )

    def train_and_kill(self, host: str, fewest: int) -> Save:
        """Kill a job that has made some saves, and return the last whose call it had begun.

        The moment is chosen evenly over the time of one durable step and the local ones after it.
        """
        job = next(self._jobs)

        def train(pipe: Connection) -> None:
            run = self.open(host)
            _, start = run.resume(state_of(Save(0, 0)))
            for step in range(start, _STEPS_OF_A_JOB):
                state = state_of(Save(step, job))
                pipe.send(step)
                run.save(step, state)
                if step == 0:  # A trial may count on one durable step.
                    run.wait()

        with forked(train) as pipe:
            last = answer(pipe)
            started = time.perf_counter()
            for _ in range(fewest):
                last = answer(pipe)
            time.sleep(self.chance.uniform(0, (time.perf_counter() - started) / fewest * EVERY))
        with contextlib.suppress(EOFError):
            while True:
                last = pipe.recv()
        self._count_kill(host)
        return Save(last, job)

    def _count_kill(self, host: str) -> None:
        folders = list((self.folder / host).glob("*/*"))
        whole = [int(one.name.split("-")[0]) for one in folders if any(one.glob("*.part"))]
        due = [self.folder / "run" / str(step) for step in whole if step % EVERY == 0]
        self.counts["kills"] += 1
        if len(whole) < len(folders):
            self.counts["cut local saves"] += 1
        if not all((step / "manifest.msgpack").exists() for step in due):
            self.counts["cut uploads"] += 1

    def resume(self, host: str) -> Save:
        def job() -> Save | Exception:
            try:
                state, start = self.open(host).resume(state_of(Save(0, 0)))
                save = save_in(state)
            except Exception as error:
                return error
            return save if start == save.step + 1 else ValueError(f"{save} is step {start - 1}.")

        found: Save | Exception = in_fork(job)
        if isinstance(found, Exception):
            raise found
        return found

    def durable(self) -> list[Save]:
        """Return what each durable step restores to, oldest first."""

        def job() -> list[Save]:
            run = jaxckpt.Run(self.folder / "run")
            return [save_in(jaxckpt.restore(run.path(step))) for step in run.steps]

        saves: list[Save] = in_fork(job)
        return saves


def is_recent(found: Save, last: Save) -> bool:
    """A call of `save` returns only once the local save before it has ended."""
    return found.job == last.job and last.step - 2 <= found.step <= last.step


def same_host(cluster: Cluster) -> bool:
    """Resume where the job was killed, twice."""
    for _ in range(2):
        last = cluster.train_and_kill("a", fewest=6)
        if not is_recent(cluster.resume("a"), last):
            return False
    return True


def cut_upload(cluster: Cluster) -> bool:
    """Let the next job save one step and end. No step that was due may lack then."""
    last = cluster.train_and_kill("a", fewest=6)

    def finish() -> int:
        with cluster.open("a") as run:
            _, start = run.resume(state_of(Save(0, 0)))
            run.save(start, state_of(Save(start, 0)))
        return start

    start = in_fork(finish)
    due = [Save(step, last.job) for step in range(0, start, EVERY)]
    is_clean = not any((cluster.folder / "a").iterdir())
    return is_clean and cluster.durable() == [*due, Save(start, 0)]


def host_was_away(cluster: Cluster) -> bool:
    """Go on from the durable step on another host, and then come back to the first."""
    cluster.train_and_kill("a", fewest=6)
    last = cluster.train_and_kill("b", fewest=2)
    return cluster.resume("a") == cluster.durable()[-1] and is_recent(cluster.resume("b"), last)


def rewind(cluster: Cluster) -> bool:
    """Rewind while the host is away, and let it come back."""
    cluster.train_and_kill("a", fewest=10)
    target = cluster.chance.choice(cluster.durable())
    in_fork(lambda: cluster.open("b").rewind(target.step))
    if cluster.resume("a") != target:
        return False
    last = cluster.train_and_kill("a", fewest=2)
    return is_recent(cluster.resume("a"), last)


def flipped_bit(cluster: Cluster) -> bool:
    """Flip one bit of the newest whole local step. The step before it, or a durable one, is due."""
    last = cluster.train_and_kill("a", fewest=6)
    newest = cluster.resume("a")
    (folder,) = (cluster.folder / "a").glob(f"*/{newest.step}-*")
    files = sorted([*folder.glob("*.data"), *folder.glob("*.part")])
    (file,) = cluster.chance.choices(files, [path.stat().st_size for path in files])
    data = bytearray(file.read_bytes())
    data[cluster.chance.randrange(len(data))] ^= 1 << cluster.chance.randrange(8)
    file.write_bytes(data)
    found = cluster.resume("a")
    durable = cluster.durable()[-1]
    if durable == newest:
        return found == newest
    return found.job == last.job and durable.step <= found.step < newest.step


TRIALS = {
    "The job comes back on its host": same_host,
    "The next job saves one step, and ends": cut_upload,
    "A job on another host goes on, and the first host comes back": host_was_away,
    "The run is rewound while the host is away": rewind,
    "One bit of the newest local step is flipped": flipped_bit,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    parser.add_argument("--json", action="store_true", help="print each outcome's count")
    options = parser.parse_args()
    warnings.simplefilter("ignore", jaxckpt.CheckpointWarning)
    if not options.json:
        print("| After the kill | Went wrong | Kills that cut a local save | That cut an upload |")
        print("|---" * 4 + "|")
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        for title, trial in TRIALS.items():
            counts: Counter[str] = Counter()
            for seed in range(options.trials):
                cluster = Cluster(empty(Path(scratch)), random.Random(seed))
                try:
                    counts[RIGHT if trial(cluster) else WRONG] += 1
                except (jaxckpt.CheckpointError, ValueError, EOFError):
                    counts[ERROR] += 1
                counts += cluster.counts
            row = (
                f"| {title} | {options.trials - counts[RIGHT]} of {options.trials} "
                f"| {counts['cut local saves']} of {counts['kills']} "
                f"| {counts['cut uploads']} of {counts['kills']} |"
            )
            print(json.dumps({trial.__name__: counts}) if options.json else row, flush=True)


if __name__ == "__main__":
    main()
