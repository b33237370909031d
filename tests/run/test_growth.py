"""A save needs no more operations on the store in a long run than in a short one."""

import gc
import shutil
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import jaxckpt
from jaxckpt.runfolder import state as run_state
from jaxckpt.runfolder.steps import Step
from jaxckpt.stores.local import LocalStore
from tests.run.states import damage, fill, state_of

RULES = [
    {},
    {"keep_last": 30},
    {"keep_last": 3, "keep_every": 2, "keep_best": ("loss", "min", 2), "incremental": True},
]


@pytest.fixture
def work(monkeypatch, tmp_path):
    """Counts the files that are read and the names that are listed."""
    counts, get, listing = Counter(), LocalStore.get, LocalStore.list

    def counted_get(store, name):
        counts["files"] += 1
        return get(store, name)

    def counted_list(store):
        entries = listing(store)
        counts["names"] += len(entries)
        return entries

    def counted_names(store):
        counts["reads of the run's names"] += Path(store.location).parent == tmp_path
        return names(store)

    names = LocalStore.names
    monkeypatch.setattr(LocalStore, "get", counted_get)
    monkeypatch.setattr(LocalStore, "list", counted_list)
    monkeypatch.setattr(LocalStore, "names", counted_names)
    return counts


def copies(folder, count):
    fill(folder, [0])
    for step in range(1, count):
        shutil.copytree(folder / "0", folder / str(step))


def cost(work, action):
    work.clear()
    action()
    return Counter(work)


@pytest.mark.parametrize("rules", RULES, ids=str)
@pytest.mark.sampled(1)
def test_a_save_costs_the_same_after_400_steps_as_after_40(tmp_path, work, rules):
    def later_saves(count):
        copies(tmp_path / str(count), count)
        run = fill(tmp_path / str(count), range(count, count + 4), **rules)

        def go_on():
            for step in range(count + 4, count + 10):
                run.save(step, state_of(step), metrics={"loss": step})
            run.wait()

        return cost(work, go_on)

    assert later_saves(400) == (short := later_saves(40))
    assert short["reads of the run's names"] == 6


def test_a_large_folder_is_listed_seldom_and_other_writers_are_still_noticed(
    tmp_path, work, monkeypatch
):
    def go_on(steps):
        for step in steps:
            run.save(step, state_of(step))
            run.wait()

    monkeypatch.setattr(run_state, "NAMES_FOR_EACH_SAVE", 10)
    copies(folder := tmp_path / "run", 40)
    run = fill(folder, [40])
    assert cost(work, lambda: go_on(range(41, 46)))["reads of the run's names"] == 1
    fill(folder, [47])
    with pytest.raises(jaxckpt.MismatchError, match="already has step 47"):
        go_on([46])
    run.resume(state_of(0))
    go_on([48])
    jaxckpt.save(0, folder / "49")
    with pytest.raises(jaxckpt.MismatchError, match="already has step 49"):
        go_on([49])
    go_on([50])
    jaxckpt.save(0, folder / "99")
    with pytest.raises(jaxckpt.MismatchError, match="already has step 99"):
        go_on(range(51, 58))


def test_opening_reads_nothing_and_resuming_lists_the_run_once(tmp_path, work):
    copies(tmp_path, 200)
    assert not cost(work, lambda: jaxckpt.Run(tmp_path, keep_last=3))
    resume = cost(work, lambda: jaxckpt.Run(tmp_path).resume(state_of(0)))
    assert resume["files"] == 3  # The journal, and the manifest to choose and to read.
    assert 200 <= resume["names"] < 220
    for step in range(190, 200):
        damage(tmp_path / str(step), "manifest")
    with pytest.warns(UserWarning, match="is damaged"):
        assert cost(work, lambda: jaxckpt.Run(tmp_path).resume(state_of(0)))["names"] < 300


def test_asking_for_the_steps_again_reads_only_the_new_ones(tmp_path, work, monkeypatch):
    monkeypatch.setattr(run_state, "SETTLED_AFTER", -1.0)
    copies(tmp_path, 50)
    run = jaxckpt.Run(tmp_path)
    assert cost(work, lambda: run.steps)["files"] == 51  # One is the journal.
    fill(tmp_path, [50])
    assert cost(work, lambda: run.steps)["files"] == 2


def test_a_run_keeps_the_memory_of_one_copy_between_saves_and_frees_it_at_its_end(tmp_path):
    def grown(call):
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        call()
        return [round((one - before) / state.nbytes) for one in tracemalloc.get_traced_memory()]

    def save(step, values):
        run.save(step, {"w": values})
        run.wait()

    state, run = np.arange(16 << 20, dtype="u4"), jaxckpt.Run(tmp_path).__enter__()
    other = state[::-1].copy()
    tracemalloc.start()
    try:
        assert grown(lambda: save(0, state)) == [1, 1]
        assert grown(lambda: save(1, other)) == [0, 0]
        assert grown(lambda: save(2, state[:4])) == [-1, 0]
        assert grown(lambda: save(3, state)) == [1, 1]
        assert grown(lambda: run.__exit__(None, None, None)) == [-1, 0]
    finally:
        tracemalloc.stop()
    for step, values in enumerate([state, other, state[:4], state]):
        assert np.array_equal(jaxckpt.restore(run.path(step))["w"], values)


@pytest.mark.system
def test_a_run_does_not_remember_each_step_that_it_has_reported_on(tmp_path):
    def steps_in_memory():
        gc.collect()
        return sum(type(one) is Step for one in gc.get_objects())

    run, counts = jaxckpt.Run(tmp_path, keep_last=2), []
    for steps in (range(5), range(5, 30)):
        for step in steps:
            run.save(step, state_of(step))
            run.report(step, {"score": step})
        counts.append(steps_in_memory())
    assert counts[1] <= counts[0] + 2
