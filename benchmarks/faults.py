"""The same faults for jaxckpt and its peers: flipped bits, kills, failed writes, two writers.

    python -m benchmarks.faults [--trials 30] [--peers ours orbax ...] [--json]

This process imports the libraries but never starts JAX's backend, so each trial can be a fork.
"""

import argparse
import contextlib
import json
import logging
import multiprocessing
import os
import random
import resource
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

State = dict[str, Any]
FORK = multiprocessing.get_context("fork")
RETRY_SECONDS = 120
WHOLE, ERROR, WRONG = "whole", "error", "wrong numbers"

_RANDOM = np.random.default_rng(0)
STATES = [
    {f"w{leaf}": _RANDOM.standard_normal(1 << 19, np.float32) for leaf in range(16)}
    for _ in range(3)
]


class Peer(NamedTuple):
    """A library's own way to replace what a folder holds, and to read it back."""

    name: str
    save: Callable[[State, Path], Any]
    restore: Callable[[Path], State]


def ours() -> Peer:
    from jaxckpt import restore, save

    return Peer("jaxckpt", lambda s, at: save(s, at / "c"), lambda at: restore(at / "c"))


def orbax() -> Peer:
    import orbax.checkpoint as ocp

    def save(state: State, at: Path) -> None:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(at / "c", state, force=True)

    return Peer("Orbax", save, lambda at: ocp.StandardCheckpointer().restore(at / "c"))


def orbax_manager() -> Peer:
    import orbax.checkpoint as ocp

    def save(state: State, at: Path) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=1)
        with ocp.CheckpointManager(at, options=options) as manager:
            manager.save((manager.latest_step() or 0) + 1, args=ocp.args.StandardSave(state))

    def restore(at: Path) -> State:
        with ocp.CheckpointManager(at) as manager:
            return manager.restore(manager.latest_step(), args=ocp.args.StandardRestore())

    return Peer("Orbax's manager", save, restore)


def flax() -> Peer:
    from flax.serialization import msgpack_restore, to_bytes

    def save(state: State, at: Path) -> None:
        with open(at / "c", "wb") as file:
            file.write(to_bytes(state))

    return Peer("Flax msgpack", save, lambda at: msgpack_restore((at / "c").read_bytes()))


def safetensors() -> Peer:
    from safetensors.flax import load_file, save_file

    return Peer("safetensors", lambda s, at: save_file(s, at / "c"), lambda at: load_file(at / "c"))


PEERS = {make.__name__: make for make in (ours, orbax, orbax_manager, flax, safetensors)}


@contextlib.contextmanager
def forked(job: Callable[[Connection], Any]) -> Iterator[Connection]:
    """Run a job in a new process, which gets SIGKILL when the block ends."""
    near, far = FORK.Pipe()
    process = FORK.Process(target=lambda: far.send(job(far)))
    process.start()
    far.close()
    try:
        yield near
    finally:
        process.kill()
        process.join()


def answer(pipe: Connection) -> Any:
    if not pipe.poll(RETRY_SECONDS):
        raise TimeoutError("A trial hangs")
    return pipe.recv()


def in_fork(job: Callable[[], Any]) -> Any:
    with forked(lambda _: job()) as pipe:
        return answer(pipe)


def on_device(version: int) -> State:
    return jax.block_until_ready(jax.device_put(STATES[version]))


def tries_to_save(peer: Peer, state: State, folder: Path) -> bool:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # A save that fails may print from its threads.
    try:
        peer.save(state, folder)
    except Exception:
        return False
    return True


def outcome(peer: Peer, folder: Path, versions: list[int]) -> str:
    """Restore, and compare the bytes with those of the states that may be there."""

    def bits(state: State) -> dict[str, bytes]:
        return {name: np.asarray(array).tobytes() for name, array in state.items()}

    try:
        found = bits(peer.restore(folder))
    except Exception:
        return ERROR
    return WHOLE if any(found == bits(STATES[version]) for version in versions) else WRONG


def check_without_a_fault(peer: Peer, folder: Path) -> None:
    for version in range(2):
        in_fork(lambda: peer.save(on_device(version), folder))  # noqa: B023
    if in_fork(lambda: outcome(peer, folder, [1])) != WHOLE:
        raise SystemExit(f"{peer.name} does not restore what it saved, even without a fault.")


def flip(peer: Peer, folder: Path, chance: random.Random) -> str:
    """Flip one bit, chosen evenly among all that were written."""
    in_fork(lambda: peer.save(on_device(0), folder))
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    (file,) = chance.choices(files, [path.stat().st_size for path in files])
    data = bytearray(file.read_bytes())
    data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
    file.write_bytes(data)
    return in_fork(lambda: outcome(peer, folder, [0]))


def kill(peer: Peer, folder: Path, chance: random.Random) -> str:
    """Send SIGKILL at a moment chosen evenly over the length of an overwrite."""

    def job(pipe: Connection) -> None:
        peer.save(on_device(0), folder)
        old, new = on_device(1), on_device(2)
        started = time.perf_counter()
        peer.save(old, folder)
        pipe.send(time.perf_counter() - started)
        peer.save(new, folder)

    while True:
        with forked(job) as pipe:
            time.sleep(chance.uniform(0, answer(pipe)))
        try:
            pipe.recv()
        except EOFError:
            return in_fork(lambda: outcome(peer, folder, [1, 2]))
        empty(folder)  # The save had returned, so this trial shows nothing.


def fail(peer: Peer, folder: Path, chance: random.Random) -> str:
    """Let the kernel refuse a file's bytes beyond some size, as a full disk does."""
    most = chance.randrange(4096, 1 << 20)

    def job() -> bool:
        peer.save(on_device(0), folder)
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        return tries_to_save(peer, on_device(1), folder)

    saved = in_fork(job)
    return in_fork(lambda: outcome(peer, folder, [1 if saved else 0]))


def race(peer: Peer, folder: Path, chance: random.Random) -> str:
    """Let two processes overwrite one checkpoint at the same time."""
    in_fork(lambda: peer.save(on_device(0), folder))
    both_ready = FORK.Barrier(2)

    def writer(version: int) -> Callable[[Connection], bool]:
        def job(_: Connection) -> bool:
            state = on_device(version)
            both_ready.wait(RETRY_SECONDS)
            return tries_to_save(peer, state, folder)

        return job

    with forked(writer(1)) as first, forked(writer(2)) as second:
        saved = [version for version, pipe in [(1, first), (2, second)] if answer(pipe)]
    return in_fork(lambda: outcome(peer, folder, [1, 2] if saved else [0, 1, 2]))


TRIALS = {
    "One bit flipped: wrong numbers, and no error": (flip, [WRONG]),
    "Killed during an overwrite: neither state loads": (kill, [ERROR, WRONG]),
    "A write fails during an overwrite: the old state is lost": (fail, [ERROR, WRONG]),
    "Two writers at once: no state loads whole": (race, [ERROR, WRONG]),
}


def empty(folder: Path) -> Path:
    shutil.rmtree(folder)
    folder.mkdir()
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    parser.add_argument("--json", action="store_true", help="print each outcome's count")
    options = parser.parse_args()
    logging.disable()
    peers = [PEERS[name]() for name in options.peers]
    if not options.json:
        print("| Trial |", " | ".join(peer.name for peer in peers), "|")
        print("|---" * (1 + len(peers)) + "|")
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        folder = Path(os.path.abspath(scratch))
        for peer in peers:
            check_without_a_fault(peer, empty(folder))
        for title, (trial, bad) in TRIALS.items():
            counts = {
                peer.name: Counter(
                    trial(peer, empty(folder), random.Random(seed))
                    for seed in range(options.trials)
                )
                for peer in peers
            }
            cells = [f"{sum(c[kind] for kind in bad)} of {c.total()}" for c in counts.values()]
            row = f"| {title} | {' | '.join(cells)} |"
            print(json.dumps({trial.__name__: counts}) if options.json else row, flush=True)


if __name__ == "__main__":
    main()
