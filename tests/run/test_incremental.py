import shutil

import numpy as np
import pytest

import jaxckpt
from jaxckpt.stores.local import LocalReader
from tests.run.states import damage
from tests.trees import assert_identical

FROZEN = np.random.default_rng(0).normal(size=(4, 50_000)).astype(np.float32)


def state_of(step):
    return {"frozen": list(FROZEN), "head": np.full(1000, step, np.float32)}


def bytes_on_disk(folder):
    return sum({f.stat().st_ino: f.stat().st_size for f in folder.glob("*/*.data")}.values())


def train(folder, steps, **options):
    with jaxckpt.Run(folder, **options) as run:
        _, start = run.resume(state_of(0))
        for step in range(start, steps):
            run.save(step, state_of(step))
    return run


@pytest.mark.parametrize("compress", [False, True])
def test_unchanged_bytes_are_stored_once_across_restarts_and_deletions(tmp_path, compress):
    for steps in (2, 6):
        run = train(tmp_path, steps, keep_last=3, incremental=True, compress=compress)
    assert run.steps == [3, 4, 5]
    assert bytes_on_disk(tmp_path) < (0.9 if compress else 1.05) * FROZEN.nbytes
    shutil.rmtree(run.path(3))
    shutil.rmtree(run.path(5))
    assert_identical(jaxckpt.restore(run.path(4)), state_of(4))


def test_steps_share_nothing_unless_asked_to(tmp_path):
    train(tmp_path, 3)
    assert bytes_on_disk(tmp_path) > 3 * FROZEN.nbytes


def test_a_run_never_builds_on_a_step_that_it_found_damaged(tmp_path):
    train(tmp_path, 1)
    train(tmp_path, 2)
    damage(tmp_path / "1")
    with pytest.warns(UserWarning, match="Step 1 is damaged"):
        train(tmp_path, 3, incremental=True)
    assert jaxckpt.verify(tmp_path).steps == (0, 1, 2)


def test_a_base_that_the_user_deleted_costs_only_a_full_save(tmp_path):
    run = train(tmp_path, 1, incremental=True)
    shutil.rmtree(run.path(0))
    run.save(1, state_of(1))
    assert_identical(jaxckpt.restore(run.path(1)), state_of(1))


def flip(folder, position):
    """Change one bit of the largest file of a step, in place, and so in all that link to it."""
    largest = max(folder.glob("*.data"), key=lambda file: file.stat().st_size)
    with largest.open("r+b") as file:
        file.seek(int(position * largest.stat().st_size))
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))


def test_damage_that_verify_found_in_any_step_is_not_linked_again(tmp_path):
    run = train(tmp_path, 3, incremental=True)
    flip(tmp_path / "0", 0.5)
    with pytest.raises(jaxckpt.CorruptError):
        jaxckpt.verify(run.path(0))
    with pytest.warns(UserWarning, match="is damaged, and so is every checkpoint that shares"):
        run.save(3, state_of(3))
        run.wait()
    assert_identical(jaxckpt.restore(run.path(3)), state_of(3))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("position", [0.01, 0.4, 0.7, 0.97])
@pytest.mark.sampled(2)
def test_damage_that_nobody_looked_for_is_gone_within_16_saves(tmp_path, position, compress):
    state = {"large": np.resize(FROZEN, 800_000), "small": list(FROZEN.reshape(200, -1))}

    def save(step):  # A new run each time, since the turns must outlive a restart.
        with jaxckpt.Run(tmp_path, incremental=True, keep_last=1, compress=compress) as run:
            run.save(step, state)

    save(0)
    flip(tmp_path / "0", position)
    with pytest.warns(UserWarning, match="written those bytes anew") as caught:
        for step in range(1, 17):
            save(step)
    assert len(caught) == 1
    assert_identical(jaxckpt.restore(tmp_path), state)


def test_each_save_reads_back_a_sixteenth_of_what_it_links(tmp_path, monkeypatch):
    state = {"large": np.arange(2.0**20), "small": list(np.arange(2.0**16).reshape(256, -1))}
    read, counts = LocalReader.read, []

    def counted(file, ranges):
        counts[-1] += sum(buffer.nbytes for _, buffer in ranges)
        read(file, ranges)

    monkeypatch.setattr(LocalReader, "read", counted)
    with jaxckpt.Run(tmp_path, incremental=True, keep_last=1) as run:
        for step in range(17):
            counts.append(0)
            run.save(step, state)
            run.wait()
    total = 8 * (2**20 + 2**16)
    assert sum(counts) == total and max(counts) < total / 8
