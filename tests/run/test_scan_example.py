"""The example of 16 seeds ends where one bare `lax.scan` ends, however it is interrupted."""

import runpy
import signal

import jax
import jax.numpy as jnp
import pytest

import jaxckpt
from tests import processes
from tests.run.test_examples import SIGNALLED
from tests.trees import assert_identical

EXAMPLE = processes.REPOSITORY / "examples" / "train_seeds_with_scan.py"
STEPS, EVERY = 600, 50


@pytest.mark.system
def test_it_survives_sigkill_and_sigterm_bit_for_bit(tmp_path):
    run = jaxckpt.Run(tmp_path)
    for at, number, status in ((100, signal.SIGKILL, -9), (300, signal.SIGTERM, 143)):
        arguments = EXAMPLE, tmp_path, STEPS, at, +number, "--every", EVERY
        result = processes.finish(processes.start(SIGNALLED, *arguments))
        assert result.returncode == status, result.stderr
        assert at <= run.latest < STEPS - 1

    example = runpy.run_path(str(EXAMPLE))
    start = run.latest + 1
    state, metrics = example["train"](tmp_path, STEPS, EVERY)
    expected, stacked = jax.lax.scan(example["step_fn"], example["new_state"](), jnp.arange(STEPS))
    assert_identical(state, expected)
    assert_identical(jnp.asarray(metrics["by_seed"]), stacked["by_seed"][start:])
    losses = run.history["loss"]
    assert losses["value"].tolist() == stacked["loss"][losses["step"]].tolist()
    assert losses["value"][-1] < losses["value"][0] / 3
    assert len(set(metrics["by_seed"][-1])) == 16
