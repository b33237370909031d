"""The training examples end where an unbroken run ends, however they are interrupted."""

import functools
import random
import runpy
import signal

import jax
import pytest

import jaxckpt
from tests import processes
from tests.trees import assert_identical, bits

STEPS, EVERY = 60, 10
EXAMPLES = ["train_nnx.py", "train_linen.py", "train_equinox.py"]

# An example prints each step between taking it and saving it. The signal comes at that moment,
# often while the save of an earlier step is under way.
SIGNALLED = """
    import os, runpy, sys

    _, example, folder, steps, at, number = sys.argv

    def print_and_signal(line):
        print(line, flush=True)
        if line.startswith(f"step {at}:"):
            os.kill(os.getpid(), int(number))

    sys.argv = [example, folder, "--steps", steps]
    runpy.run_path(example, {"print": print_and_signal}, "__main__")
"""


@functools.cache
def example(name):
    return runpy.run_path(str(processes.REPOSITORY / "examples" / name))["train"]


def train(name, folder, on_line=lambda line: None):
    lines = []
    example(name).__globals__["print"] = lambda line: (lines.append(line), on_line(line))
    example(name)(folder, STEPS)
    return lines[:-1]


@pytest.fixture(scope="module", params=EXAMPLES)
def unbroken(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    lines = train(request.param, folder)
    assert len({line.split()[-1] for line in lines}) > STEPS / 2
    return request.param, lines, jaxckpt.restore(folder / str(STEPS - 1))


def assert_same_end(folder, expected):
    got = jaxckpt.restore(folder / str(STEPS - 1))
    leaves = jax.tree.leaves(got)
    assert any(jax.dtypes.issubdtype(getattr(x, "dtype", int), jax.dtypes.prng_key) for x in leaves)
    assert_identical(leaves, jax.tree.leaves(expected))
    earlier = jax.tree.leaves(jaxckpt.restore(folder / str(STEPS - EVERY)))
    assert any(bits(a) != bits(b) for a, b in zip(leaves, earlier, strict=True) if hasattr(a, "T"))


def test_a_preempted_example_goes_on_from_the_next_step(unbroken, tmp_path):
    name, lines, end = unbroken
    with pytest.raises(SystemExit, match="143"):
        train(
            name, tmp_path, lambda line: line == lines[23] and signal.raise_signal(signal.SIGTERM)
        )
    assert train(name, tmp_path) == lines[24:]
    assert_same_end(tmp_path, end)


@pytest.mark.system
def test_an_example_killed_at_random_steps_ends_bit_for_bit(unbroken, tmp_path):
    name, lines, end = unbroken
    chance = random.Random(name)
    signals = chance.sample([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM], 3)
    moments = sorted(chance.sample(range(1, STEPS - 1), 3))
    earliest = latest = 0
    for at, number in zip(moments, signals, strict=True):
        path = processes.REPOSITORY / "examples" / name
        result = processes.finish(processes.start(SIGNALLED, path, tmp_path, STEPS, at, +number))
        assert result.returncode == (143 if number == signal.SIGTERM else -9), result.stderr
        printed = result.stdout.splitlines()
        start = at + 1 - len(printed)
        assert earliest <= start <= latest
        assert printed == lines[start : at + 1]
        # SIGTERM loses nothing. SIGKILL loses the steps since the last save, and that save at most.
        latest = at + 1
        earliest = latest if number == signal.SIGTERM else max(start, latest - 2 * EVERY)
    rest = train(name, tmp_path)
    assert earliest <= STEPS - len(rest) <= latest
    assert rest == lines[STEPS - len(rest) :]
    assert_same_end(tmp_path, end)
