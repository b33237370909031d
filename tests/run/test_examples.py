"""The training examples end where an unbroken run ends, however they are interrupted."""

import functools
import random
import runpy
import signal
import time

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

    _, example, folder, steps, at, number, *flags = sys.argv

    def print_and_signal(line):
        print(line, flush=True)
        if line.startswith(f"step {at}:"):
            os.kill(os.getpid(), int(number))

    sys.argv = [example, folder, "--steps", steps, *flags]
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


@pytest.mark.system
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


@pytest.mark.system
def test_the_transformer_survives_kills_beside_its_evaluator_and_goes_on_with_lora(tmp_path):
    def start(folder, steps, *flags, at=-1, number=0):
        arguments = path, folder, steps, at, +number, *flags
        return processes.start(SIGNALLED, *arguments, devices=4)

    def steps_taken(*arguments, status=0, **options):
        result = processes.finish(start(*arguments, **options))
        assert result.returncode == status, result.stderr
        return [line for line in result.stdout.splitlines() if line.startswith("step ")]

    path = processes.REPOSITORY / "examples" / "train_transformer.py"
    whole, folder, chance = tmp_path / "whole", tmp_path / "killed", random.Random(0)
    lines, run = steps_taken(whole, STEPS), jaxckpt.Run(folder)
    assert len({line.split()[-1] for line in lines}) == STEPS  # That word stands for the batch.
    evaluator, seen = start(folder, 0, "--evaluate", "--patience", 600), set()
    try:
        signals = chance.sample([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM], 3)
        for at, number in zip(sorted(chance.sample(range(1, STEPS - 1), 3)), signals, strict=True):
            status = 143 if number == signal.SIGTERM else -9
            seen.update(steps_taken(folder, STEPS, at=at, number=number, status=status))
        assert seen.union(steps_taken(folder, STEPS)) == set(lines)
        assert not jaxckpt.diff(folder, whole)
        pretrained = jaxckpt.restore(whole, at="model/blocks/0")
        tuned = steps_taken(folder, STEPS + 20, "--lora", at=STEPS + 5, number=15, status=143)
        tuned += steps_taken(folder, STEPS + 20, "--lora")
        assert tuned == steps_taken(whole, STEPS + 20, "--lora") and len(tuned) == 20
        assert not jaxckpt.diff(folder, whole)
        deadline = time.monotonic() + 60
        while STEPS + 19 not in run.history.get("held_out", {"step": ()})["step"]:
            assert time.monotonic() < deadline and evaluator.poll() is None
            time.sleep(0.1)
    finally:
        evaluator.terminate()
        result = processes.finish(evaluator)
    assert result.returncode == 143, result.stderr
    held_out = run.history["held_out"]
    assert run.best == held_out["step"][held_out["value"].argmin()] and run.best in run.steps
    assert held_out["value"][-1] < held_out["value"][0]
    after = jaxckpt.restore(whole, at="model/blocks/0")
    assert not jaxckpt.diff(after["up"], pretrained["up"])
    assert jax.tree.leaves(after["lora"]["lora_b"])[0].any()
