"""What becomes of a `PerProcess` when another number of processes restores it."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxckpt
from jaxckpt import CheckpointWarning, MismatchError, Opaque, PerProcess, Run, Stateful, restore
from tests import processes
from tests.run.states import Counter
from tests.trees import assert_identical

pytestmark = pytest.mark.slow  # They read what a job of two processes has saved.


class Reading(nnx.Module):
    def __init__(self, position):
        self.w, self.data = nnx.Param(jnp.ones(2)), nnx.data(PerProcess(position))


def equal(rank):
    """Values that two processes hold apart, and in dicts of different order."""
    values = {
        "offset": 7,
        "nan": float("nan"),
        "seen": np.array([1.5, np.nan]),
        "none": np.zeros(0),
        "counts": jnp.arange(3),
        "key": jax.random.key(7),
    }
    return dict(reversed(values.items())) if rank else values


def differing(rank):
    return {
        "number": rank,
        "type": [1, True][rank],
        "last element": [np.ones(3), np.append(np.zeros(99), rank)],
        "dtype": np.zeros(2, ["i4", "f4"][rank]),
        "shape": np.zeros([(2, 3), (3, 2)][rank]),
        "length": [0] * (1 + rank),
        "key": jax.random.key(rank),
    }


def states(rank):
    return {
        "equal": {"data": PerProcess(equal(rank)), "loader": PerProcess(Stateful(Counter(5)))},
        "differing": {name: PerProcess(one) for name, one in differing(rank).items()},
        "loader": {"w": 1.0, "data": PerProcess(Stateful(Counter(1000 + rank)))},
        "several": {"w": 1.0, "a": PerProcess(rank), "b": PerProcess(rank), "c": PerProcess(5)},
        "opaque": {"w": 1.0, "data": Opaque({"at": PerProcess(rank)})},
        "module": Reading(10 + rank),
        "array": {"w": 1.0, "data": PerProcess(jnp.full(2, rank))},
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A folder with a run of two processes for each of `states`."""
    folder = tmp_path_factory.mktemp("two")
    code = """
        import sys, jaxckpt
        from tests.hosts.test_other_counts import states

        for name, state in states(RANK).items():
            with jaxckpt.Run(f"{sys.argv[1]}/{name}") as run:
                run.save(80, state)
    """
    processes.run_hosts(2, code, folder)
    return folder


@pytest.fixture(params=["resume", "restore"])
def load(request):
    if request.param == "restore":
        return restore
    return lambda path, like, **options: Run(path).resume(like, **options)[0]


def refusal(call, *arguments, **options):
    with pytest.raises(MismatchError, match="2 processes saved with different values") as caught:
        call(*arguments, **options)
    return caught.value


@pytest.mark.parametrize("options", [{}, {"allow_missing": "**", "allow_extra": "**"}])
def test_equal_values_carry_over_in_silence(runs, load, options):
    blank = equal(0) | {"offset": 0, "seen": np.zeros(2), "key": jax.random.key(0)}
    like = {"data": PerProcess(blank), "loader": PerProcess(Stateful(loader := Counter()))}
    assert_identical(load(runs / "equal", like, **options)["data"].value, equal(0))
    assert loader.state["log"] == [5]


def test_without_a_template_only_values_that_differ_are_a_list(runs):
    assert restore(runs / "several") == {"w": 1.0, "a": [0, 1], "b": [0, 1], "c": PerProcess(5)}
    assert restore(runs / "several", select="a") == {"a": [0, 1]}
    assert restore(runs / "several", at="c/1") == 5
    assert restore(runs / "opaque")["data"] == Opaque({"at": [0, 1]})


@pytest.mark.parametrize("name", differing(0))
def test_any_difference_counts(runs, name):
    assert_identical(restore(runs / "differing")[name], [differing(0)[name], differing(1)[name]])
    refusal(restore, runs / "differing", PerProcess(differing(0)[name]), at=name)


def test_each_piece_of_advice_works(runs, load):
    like = {"w": 0.0, "data": PerProcess(Stateful(loader := Counter(3)))}
    error = refusal(load, runs / "loader", like)
    assert error.leaves == ("data",) and "select" not in str(error)
    assert 'restore(path, at="data")' in str(error)
    assert [one.value["log"] for one in restore(runs / "loader", at="data")] == [[1000], [1001]]
    assert str(error).endswith('pass allow_missing="data", allow_extra="data".')
    with pytest.warns(CheckpointWarning, match="data is a PerProcess.*not restored"):
        assert load(runs / "loader", like, **error.arguments)["w"] == 1
    assert loader.state["log"] == [3]


@pytest.mark.parametrize(
    "given", [{}, {"allow_missing": "*"}, {"allow_extra": "a"}, {"allow_missing": "ema"}]
)
def test_the_advice_covers_all_values_and_keeps_the_patterns_that_were_given(runs, load, given):
    like = {"w": 0.0, "a": PerProcess(8), "b": PerProcess(9), "c": PerProcess(0)}
    new = {"ema": 2.0} if "allow_missing" in given else {}
    error = refusal(load, runs / "several", like | new, **given)
    with pytest.warns(CheckpointWarning, match="a is a PerProcess.* goes for b"):
        got = load(runs / "several", like | new, **given | error.arguments)
    assert got == like | new | {"w": 1.0, "c": PerProcess(5)}


def test_a_negated_pattern_is_left_to_the_user(runs):
    like = {"w": 0.0, "data": PerProcess(jnp.full(2, 9))}
    error = refusal(restore, runs / "array", like, allow_missing="!data", allow_extra="data")
    assert "let allow_missing take in data" in str(error) and not error.arguments


def test_an_abstract_value_needs_an_array_to_go_on_with(runs, load):
    like = {"w": 0.0, "data": PerProcess(jax.ShapeDtypeStruct((2,), jnp.int32))}
    error = refusal(load, runs / "array", like)
    assert "give the template arrays" in str(error)
    with pytest.warns(CheckpointWarning):
        got = load(runs / "array", like | {"data": PerProcess(jnp.full(2, 9))}, **error.arguments)
    assert got["data"].value.tolist() == [9, 9]


def test_a_template_of_nothing_else_is_only_told_of_the_list(runs):
    error = refusal(restore, runs / "several", PerProcess(0), at="a")
    assert 'at="a"' in str(error) and "allow_" not in str(error)


def test_an_opaque_around_such_values_is_kept_whole(runs, load):
    like = {"w": 0.0, "data": Opaque({"at": PerProcess(9)})}
    error = refusal(load, runs / "opaque", like)
    with pytest.warns(CheckpointWarning, match="data/value/at is a PerProcess"):
        assert load(runs / "opaque", like, **error.arguments) == like | {"w": 1.0}


def test_a_number_in_a_module_is_not_lost_unasked(runs, load):
    error = refusal(load, runs / "module", Reading(9))
    with pytest.warns(CheckpointWarning, match="data is a PerProcess"):
        assert load(runs / "module", Reading(9), **error.arguments).data == PerProcess(9)


def test_renamed_values_are_refused_under_their_new_path(runs):
    like = {"v": 0.0, "position": PerProcess(jnp.full(2, 9))}
    rename = {"data": "position", "w": "v"}
    error = refusal(restore, runs / "array", like, rename=rename)
    with pytest.warns(CheckpointWarning, match="position is a PerProcess"):
        got = restore(runs / "array", like, rename=rename, **error.arguments)
    assert (got["v"], got["position"].value.tolist()) == (1, [9, 9])


def test_values_that_the_template_does_not_ask_for_earn_no_warning(runs, load):
    with pytest.raises(MismatchError, match="not in the template") as caught:
        load(runs / "loader", {"w": 0.0})
    assert load(runs / "loader", {"w": 0.0}, **caught.value.arguments) == {"w": 1.0}


def test_a_list_in_the_template_takes_all_values(runs, load):
    got = load(runs / "array", {"w": 0.0, "data": [jnp.full(2, 9)] * 2})
    assert [one.tolist() for one in got["data"]] == [[0, 0], [1, 1]]


def test_values_that_select_leaves_out_are_not_read(runs, tmp_path):
    for file in shutil.copytree(runs / "array", tmp_path / "run").glob("80/*.data"):
        file.write_bytes(bytes(file.stat().st_size))
    like = {"w": 0.0, "data": PerProcess(9)}
    assert restore(tmp_path / "run", like, select="!data") == like | {"w": 1.0}
    with pytest.raises(jaxckpt.CorruptError):
        restore(tmp_path / "run")


@pytest.mark.system
def test_three_processes_go_on_from_two_and_from_one(runs, tmp_path):
    jaxckpt.save({"data": PerProcess(jnp.arange(3))}, tmp_path)
    code = """
        import sys, warnings, jax.numpy as jnp, pytest
        from jaxckpt import *
        from tests.hosts.test_other_counts import equal, refusal
        from tests.trees import assert_identical

        warnings.simplefilter("error", CheckpointWarning)
        runs, of_one = sys.argv[1:]
        for once in (False, True):
            assert_identical(restore(f"{runs}/equal", read_once=once)["data"].value, equal(0))
        assert restore(of_one, {"data": PerProcess(jnp.zeros(3, int))})["data"].value[2] == 2
        assert restore(f"{runs}/several")["a"] == [0, 1]
        like = {"w": 0.0, "a": PerProcess(RANK), "b": PerProcess(9), "c": PerProcess(0)}
        error = refusal(Run(f"{runs}/several").resume, like)
        with pytest.warns(CheckpointWarning, match="this job has 3"):
            got = Run(f"{runs}/several").resume(like, **error.arguments)
        assert got == (like | {"w": 1.0, "c": PerProcess(5)}, 81)
    """
    processes.run_hosts(3, code, runs, tmp_path)


@pytest.mark.old_libraries
def test_grains_elastic_iterator_goes_on_where_two_hosts_were(tmp_path):
    code = """
        import sys, grain, jax, jaxckpt

        shard = grain.sharding.ShardOptions(jax.process_index(), jax.process_count())
        dataset = grain.MapDataset.range(100)
        batches = grain.experimental.ElasticIterator(dataset, 4, shard)
        with jaxckpt.Run(sys.argv[1]) as run:
            state, start = run.resume({"data": jaxckpt.PerProcess(jaxckpt.Stateful(batches))})
            for step in range(start, start + 2):
                print(*next(batches))
                run.save(step, state)
    """
    first, second = processes.run_hosts(2, code, tmp_path)
    assert first.endswith("0 2\n4 6\n") and second.endswith("1 3\n5 7\n")
    assert processes.run(code, tmp_path).split() == list(map(str, range(8, 16)))
