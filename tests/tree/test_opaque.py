"""`Opaque` and `Stateful`."""

import os
import random
import subprocess
import sysconfig

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt import Opaque, PerProcess, Stateful, restore
from tests.processes import REPOSITORY
from tests.run.states import Counter, damage
from tests.trees import assert_identical

DATA = {"seen": [1, 2.5, "x", np.arange(3.0), (None, {4})], 7: 2**80, "on": jnp.ones(3)}


@pytest.mark.parametrize("name", ["own", "a.safetensors", "a.npz", "a.msgpack"])
@pytest.mark.parametrize("own", [None, [], {"seen": np.ones(9)}, jnp.ones(2)])
def test_an_opaque_comes_back_as_it_was_saved(tmp_path, name, own):
    data = DATA if name == "own" else {"seen": [1, 2.5, np.arange(3.0), None], 7: jnp.ones(3)}
    jaxckpt.save({"w": np.ones(2), "o": Opaque(data)}, path := tmp_path / name)
    for like in None, {"w": np.zeros(2), "o": Opaque(own)}:
        got = restore(path, like)["o"]
        assert type(got) is Opaque
        assert_identical(got.value, data)


@pytest.mark.parametrize("value", [None, [], 3, np.ones(2), Opaque([Opaque(1)])])
def test_it_may_be_the_root_and_hold_anything_plain(tmp_path, value):
    jaxckpt.save(Opaque(value), tmp_path)
    assert not jaxckpt.diff(got := restore(tmp_path, Opaque(0)), Opaque(value))
    assert type(got.value) is type(value)


def test_neither_a_dtype_nor_a_sharding_changes_it(tmp_path):
    jaxckpt.save({"w": jnp.ones(8), "o": Opaque(DATA), "z": jnp.ones(8)}, tmp_path / "a")
    rows = NamedSharding(jax.make_mesh((8,), ("x",)), P("x"))
    half = jnp.zeros(8, "bfloat16")
    for like in None, {"w": half, "o": Opaque(0), "z": half}:
        got = restore(tmp_path / "a", like, dtype="bfloat16", to={"w": rows, "z": rows})
        assert (got["z"].dtype, got["z"].sharding) == ("bfloat16", rows)
        assert_identical(got["o"].value, DATA)
    assert type(restore(tmp_path / "a", to="numpy")["o"].value["on"]) is np.ndarray
    jaxckpt.convert(tmp_path / "a", tmp_path / "b", dtype="bfloat16")
    assert_identical(restore(tmp_path / "b")["o"].value, DATA)


def test_it_is_matched_as_one_leaf(tmp_path):
    jaxckpt.save({"w": 1, "o": Opaque([1, 2]), "bare": {"n": [3]}}, tmp_path)
    like = {"w": 0, "new": Opaque([]), "bare": Opaque(None)}
    got = restore(tmp_path, like, allow_missing="new", allow_extra="o")
    assert got == {"w": 1, "new": Opaque([]), "bare": Opaque({"n": [3]})}
    with pytest.raises(jaxckpt.MismatchError, match="saved Opaque") as caught:
        restore(tmp_path, like | {"o": 0})
    assert caught.value.leaves == ("new", "o")


@pytest.mark.parametrize("code", [len, nnx.Linear(1, 1, rngs=nnx.Rngs(0))])
def test_what_only_a_template_could_supply_is_refused(tmp_path, code):
    with pytest.raises(jaxckpt.UnsupportedError, match="o/value/0 cannot be stored"):
        jaxckpt.save({"o": Opaque([code])}, tmp_path / "a")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, lambda rng: rng.random()),
        (lambda seed: np.random.Generator(np.random.MT19937(seed)), lambda rng: rng.random()),
        (np.random.Philox, lambda rng: rng.random_raw()),
        (np.random.RandomState, lambda rng: rng.normal()),
        (random.Random, lambda rng: rng.gauss()),
    ],
)
def test_a_generator_goes_on_where_it_was(tmp_path, make, draw):
    draw(first := make(0))
    jaxckpt.save({"rng": PerProcess(Stateful(first))}, tmp_path)
    like = {"rng": PerProcess(Stateful(second := make(1)))}
    assert restore(tmp_path, like, to="cpu", dtype="bfloat16")["rng"].value.obj is second
    assert [draw(second) for _ in range(3)] == [draw(first) for _ in range(3)]


def spawned(source):
    return [np.random.default_rng(child).random() for child in source.spawn(2)]


@pytest.mark.parametrize(
    "seed", [0, None, [3, 2**70], np.arange(3), np.int8(4), range(2)], ids=repr
)
@pytest.mark.parametrize(
    "make",
    [
        np.random.default_rng,
        lambda seed: np.random.default_rng(seed).spawn(3)[2],
        np.random.MT19937,
        lambda seed: np.random.SeedSequence(seed, pool_size=8),
    ],
    ids=["generator", "child", "bits", "sequence"],
)
def test_spawned_streams_go_on_where_they_were(tmp_path, make, seed):
    spawned(first := make(seed))
    jaxckpt.save(Stateful(first), tmp_path)
    restore(tmp_path, Stateful(second := make(1)))
    assert spawned(second) == spawned(first)


def test_a_generator_made_from_a_key_spawns_as_the_saved_one(tmp_path):
    jaxckpt.save(Stateful(first := np.random.Philox(5)), tmp_path)
    restore(tmp_path, Stateful(second := np.random.Philox(key=1)))
    assert spawned(second) == spawned(first)


def test_a_generator_still_shares_its_seed_sequence(tmp_path):
    def make():
        seeds = np.random.SeedSequence()
        return seeds, np.random.default_rng(seeds)

    seeds, rng = make()
    spawned(seeds)
    jaxckpt.save(Stateful(rng), tmp_path)
    new_seeds, new_rng = make()
    restore(tmp_path, Stateful(new_rng))
    assert spawned(new_rng) + spawned(new_seeds) == spawned(rng) + spawned(seeds)


def test_a_state_without_a_seed_sequence_still_sets_the_generator(tmp_path):
    first, second = np.random.default_rng(0), np.random.default_rng(1)
    jaxckpt.save(Opaque(first.bit_generator.state), tmp_path)
    restore(tmp_path, Stateful(second))
    assert second.random() == first.random()


def test_it_has_no_leaves_and_passes_through_jax(tmp_path):
    state = {"w": jnp.ones(2), "data": Stateful(counter := Counter(3))}
    assert len(jax.tree.leaves(state)) == 1
    assert jax.jit(lambda s: s)(state)["data"].obj is jaxckpt.to_host(state)["data"].obj is counter
    future = jaxckpt.save_async(state, tmp_path)
    counter.state["count"] += 1
    counter.state["log"].append(4)
    future.result()
    assert_identical(restore(tmp_path)["data"].value, Counter(3).state)
    restore(tmp_path, jax.eval_shape(lambda: state))
    assert_identical(counter.state, Counter(3).state)


@pytest.mark.parametrize("mark", [nnx.data, lambda one: one], ids=["data", "unmarked"])
def test_both_may_lie_in_a_module(tmp_path, mark):
    class Holder(nnx.Module):
        def __init__(self, n):
            self.data, self.seen = mark(Stateful(Counter(n))), mark(Opaque([n] * n))

    jaxckpt.save(Holder(2), tmp_path)
    got = restore(tmp_path, Holder(0))
    assert (got.data.obj.state["log"], got.seen.value) == ([2], [2, 2])


def test_the_object_is_untouched_until_all_has_been_read(tmp_path):
    for step in (1, 2):
        jaxckpt.save({"w": np.ones(999), "data": Stateful(Counter(step))}, tmp_path / str(step))
    damage(tmp_path / "2")
    like = {"w": np.zeros(999), "data": Stateful(counter := Counter())}
    with pytest.raises(jaxckpt.CorruptError):
        restore(tmp_path / "2", like)
    restore(tmp_path / "1", like, select="w")
    assert counter.state["log"] == [0]
    with pytest.warns(UserWarning, match="Step 2 is damaged"):
        jaxckpt.Run(tmp_path).resume(like)
    assert counter.state["log"] == [1]


@pytest.mark.parametrize(("donate", "says"), [(False, "are intact"), (True, "already deleted")])
def test_a_refusal_says_what_has_become_of_the_template(tmp_path, donate, says):
    def make(a, b):
        return {"w": jnp.ones(2), "a": Stateful(Counter(a)), "b": Stateful(Counter(b))}

    jaxckpt.save(make(1, -1), tmp_path / "0")
    with pytest.raises(jaxckpt.MismatchError, match=f"b refuses.*negative.*set at a.*{says}"):
        jaxckpt.Run(tmp_path).resume(like := make(0, 0), donate=donate)
    assert like["w"].is_deleted() == donate


def test_errors_lead_to_stateful_and_away_from_it(tmp_path):
    for bare in (np.random.default_rng(), np.random.SeedSequence()):
        with pytest.raises(jaxckpt.UnsupportedError, match=r"wrap it in jaxckpt\.Stateful"):
            jaxckpt.save({"rng": bare}, tmp_path)
    with pytest.raises(jaxckpt.UnsupportedError, match="list cannot be Stateful"):
        Stateful([])


@pytest.mark.old_libraries
@pytest.mark.parametrize("kind", ["dataset", "loader"])
def test_grain_goes_on_with_the_next_batch(tmp_path, kind):
    import grain

    def make():
        if kind == "dataset":
            return iter(grain.MapDataset.range(50).shuffle(3).repeat().batch(4).to_iter_dataset())
        sampler = grain.samplers.IndexSampler(50, shuffle=True, seed=3)
        source, batch = grain.sources.RangeDataSource(0, 50, 1), grain.transforms.Batch(4)
        return iter(grain.DataLoader(data_source=source, sampler=sampler, operations=[batch]))

    first = make()
    with jaxckpt.Run(tmp_path, every=15) as run:
        batches = [(next(first), run.save(n, {"data": Stateful(first)}))[0] for n in range(20)]
    second = make()
    assert run.resume({"data": Stateful(second)})[1] == 16
    np.testing.assert_array_equal([next(second) for _ in range(4)], batches[16:])


WITH_PYTORCH = """
import sys
sys.path += sys.argv[2:]
import datasets, torch
from torchdata.stateful_dataloader import StatefulDataLoader
import jaxckpt

def shuffled(workers):
    generator = torch.Generator().manual_seed(1)
    return StatefulDataLoader(range(80), 4, True, num_workers=workers, generator=generator)

def streamed():
    rows = datasets.Dataset.from_dict({"x": range(80)})
    return rows.to_iterable_dataset(num_shards=4).map(lambda row: {"x": 2 * row["x"]})

makers = [lambda: shuffled(0), lambda: shuffled(2), streamed]
for number, make in enumerate([*makers, lambda: StatefulDataLoader(streamed(), 4)]):
    run, batches = jaxckpt.Run(f"{sys.argv[1]}/{number}"), iter(first := make())
    for _ in range(7):
        next(batches)
    run.save(6, {"data": jaxckpt.Stateful(first)})
    rest = list(map(str, batches))
    run.resume({"data": jaxckpt.Stateful(second := make())}, to="cpu")
    assert list(map(str, second)) == rest and len(rest) in (13, 73), number

tensors = [torch.arange(3), torch.ones(2, 2, dtype=torch.bfloat16).T, torch.tensor(True)]
jaxckpt.save(jaxckpt.Opaque(tensors), sys.argv[1] + "/tensors")
for got, saved in zip(jaxckpt.restore(sys.argv[1] + "/tensors").value, tensors):
    assert type(got) is torch.Tensor and got.dtype == saved.dtype and got.equal(saved)
"""


@pytest.mark.old_libraries
def test_torchdata_and_hugging_face_datasets_go_on_with_the_next_batch(tmp_path):
    python, packages = os.environ["JAXCKPT_TORCH_PYTHON"], sysconfig.get_path("purelib")
    result = subprocess.run(
        [python, "-c", WITH_PYTORCH, tmp_path, REPOSITORY, packages],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    # Where PyTorch is not imported, a tensor stays one through a restore and a save.
    jaxckpt.save(got := restore(tmp_path / "tensors"), tmp_path / "again")
    assert got.value[0].value.tolist() == [0, 1, 2] and "torch.Tensor" in repr(got)
    assert not jaxckpt.diff(tmp_path / "again", tmp_path / "tensors")
