"""Several writers and readers on one folder at once."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxckpt
from jaxckpt.stores.local import LocalStore
from tests import processes
from tests.faults.failing import FailingStore
from tests.faults.scenarios import debris_in, state, version_in
from tests.stores.kinds import in_memory
from tests.trees import assert_identical


class Meanwhile:
    """Lets something else run to its end just before the operation with a given number."""

    def __init__(self, number, other):
        self.left, self.other, self.struck = number, other, False

    def run(self, name, operation, half=None):
        self.left -= 1
        if self.left == -1:
            self.struck = True
            with ThreadPoolExecutor(1) as pool:
                pool.submit(self.other).result()
        return operation()


def at_each_moment(other):
    """Yield a store that holds version 0, and a view of it in which `other(store)` cuts in."""
    for number in itertools.count():
        jaxckpt.save(state(0), store := in_memory())
        moment = Meanwhile(number, lambda store=store: other(store))
        yield store, FailingStore(store, moment)
        if not moment.struck:
            return


@pytest.mark.usefixtures("small_files")
@pytest.mark.parametrize("incremental", [False, True])
def test_a_save_may_cut_into_another_at_any_moment(record_property, incremental):
    winners = []
    for store, view in at_each_moment(lambda store: jaxckpt.save(state(2), store)):
        jaxckpt.save(state(1), view, base=view if incremental else None)
        winners.append(version_in(store))
        jaxckpt.save(state(3), store)
        assert not debris_in(store)
    assert set(winners) == {1, 2}
    record_property("trials", len(winners))


@pytest.mark.usefixtures("small_files")
def test_a_save_may_cut_into_a_read_at_any_moment(record_property):
    seen = []
    for _, view in at_each_moment(lambda store: jaxckpt.save(state(1), store)):
        seen.append(version_in(view))
    assert set(seen) == {0, 1}
    record_property("trials", len(seen))


def test_threads_write_and_read_one_folder(tmp_path):
    store = LocalStore(tmp_path)
    jaxckpt.save(state(0), store)
    with ThreadPoolExecutor(4) as writers, ThreadPoolExecutor(2) as readers:
        saves = [writers.submit(jaxckpt.save, state(n), tmp_path) for n in range(1, 41)]
        reads = [readers.submit(version_in, store) for _ in range(40)]
    assert [save.result() for save in saves] == [None] * 40
    assert {read.result() for read in reads} <= set(range(41))
    jaxckpt.save(state(0), store)
    assert not debris_in(store)


def test_of_threads_that_create_one_folder_exactly_one_wins(tmp_path):
    def create(folder, version):
        try:
            jaxckpt.save(state(version), folder, overwrite=False)
        except FileExistsError:
            return False
        return True

    for folder in (tmp_path / str(n) / "new" for n in range(10)):
        with ThreadPoolExecutor(4) as pool:
            won = list(pool.map(create, [folder] * 4, range(4)))
        assert sum(won) == 1
        assert_identical(jaxckpt.restore(folder), state(won.index(True)))
        assert not debris_in(LocalStore(folder))


@pytest.mark.system
def test_processes_write_and_read_one_folder(tmp_path, record_property):
    code = """
        import os, sys, time, jaxckpt
        from jaxckpt.stores.local import LocalStore
        from tests.faults.scenarios import state, version_in
        root, rank = sys.argv[1], int(sys.argv[2])
        jaxckpt.save(0, f"{root}/ready/{rank}")
        while len(os.listdir(f"{root}/ready")) < 5:
            time.sleep(0.01)
        for _ in range(200):
            if rank < 3:
                jaxckpt.save(state(rank), f"{root}/shared")
            else:
                print(version_in(LocalStore(f"{root}/shared")))
    """
    jaxckpt.save(state(0), store := LocalStore(tmp_path / "shared"))
    jobs = [processes.start(code, tmp_path, rank) for rank in range(5)]
    results = [processes.finish(job) for job in jobs]
    assert [result.returncode for result in results] == [0] * 5, results
    assert {word for result in results for word in result.stdout.split()} == {"0", "1", "2"}
    jaxckpt.save(state(0), store)
    assert not debris_in(store)
    record_property("trials", 5 * 200)
