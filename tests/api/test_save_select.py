"""`save(select=)`: what is stored, what is never touched, and how it comes back."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx
from flax.training.train_state import TrainState

import jaxckpt
from jaxckpt import From
from tests import processes
from tests.run.states import Counter
from tests.trees import assert_identical

SECRET = np.frombuffer(b"a secret of 32 bytes, no fewer!!" * 40, np.uint8)
TARGETS = [("ckpt", None), ("o", "orbax"), ("a.safetensors", None), ("a.npz", None)]
TARGETS += [("a.msgpack", None)]


def save_in_background(*arguments, **options):
    jaxckpt.save_async(*arguments, **options).result()


either_save = pytest.mark.parametrize("save", [jaxckpt.save, save_in_background])


def all_bytes(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


def numbered(offset):
    layers = [jnp.full(3, offset + index, jnp.float32) for index in range(3)]
    return {"first": SECRET + np.uint8(offset), "layers": layers, "step": offset}


@either_save
@pytest.mark.parametrize(("name", "format"), TARGETS)
def test_a_part_is_stored_alone_and_restores_into_the_whole(tmp_path, save, name, format):
    select = ["layers", "step", "!layers/1"]
    save(numbered(0), tmp_path / name, format=format, select=select, dtype="float16")
    assert SECRET[:32].tobytes() not in all_bytes(tmp_path)
    assert jaxckpt.inspect(tmp_path / name).nbytes == 2 * 3 * 2
    expected = numbered(10)
    expected["layers"][0::2] = numbered(0)["layers"][0::2]
    expected["step"] = 0
    restored = jaxckpt.restore(tmp_path / name, numbered(10), select=select, dtype="like")
    assert_identical(restored, expected)


@either_save
def test_what_is_left_out_need_not_be_storable(tmp_path, save):
    class Untouchable(Counter):
        def get_state(self):
            raise AssertionError("It was asked for its state.")

    donated = jnp.ones(2)
    donated.delete()
    rest = [object(), lambda: 0, donated, jax.ShapeDtypeStruct((2,), "f4"), {object(): 1}]
    rest += [np.array([None]), jaxckpt.Stateful(Untouchable()), jaxckpt.PerProcess(object())]
    state = {"rest": rest, "w": np.ones(2)}
    save(state, tmp_path / "ckpt", select="w")
    assert_identical(jaxckpt.restore(tmp_path / "ckpt"), {"w": np.ones(2)})
    assert not jaxckpt.diff(state, tmp_path / "ckpt", select="!rest")
    with pytest.raises(jaxckpt.UnsupportedError, match="rest/2 cannot be stored"):
        save(state, tmp_path / "other", select="rest/2")


@pytest.mark.parametrize("name", ["ckpt", "a.npz"])
@pytest.mark.parametrize("mapping", [None, {"w": "weight"}])
def test_the_snapshot_copies_only_what_is_selected(tmp_path, name, mapping):
    state = {"large": np.ones(32 << 20, np.uint8), "w": np.arange(3.0)}
    save_in_background(state, tmp_path / name, select="w", mapping=mapping)  # This imports.
    tracemalloc.start()
    try:
        future = jaxckpt.save_async(state, tmp_path / name, select="w", mapping=mapping)
        state["w"][:] = -1
        future.result()
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert_identical(jaxckpt.restore(tmp_path / name, mapping=mapping), {"w": np.arange(3.0)})


def test_a_base_brings_along_no_byte_that_is_left_out(tmp_path):
    state = {"secret": SECRET, "w": np.arange(20_000.0)}
    jaxckpt.save(state, tmp_path / "base")
    assert SECRET.tobytes() in all_bytes(tmp_path / "base")
    jaxckpt.save(state, tmp_path / "part", select="w", base=tmp_path / "base")
    assert SECRET[:32].tobytes() not in all_bytes(tmp_path / "part")
    jaxckpt.save(state, tmp_path / "next", select="w", base=tmp_path / "part")
    assert all(file.stat().st_nlink == 2 for file in (tmp_path / "next").glob("*.data"))
    assert_identical(jaxckpt.restore(tmp_path / "next"), {"w": state["w"]})


@pytest.mark.parametrize(
    ("select", "text"),
    [("layer", "matches nothing with 'layer'"), ("!*", "leaves nothing"), ([], "is empty")],
)
@either_save
def test_a_bad_pattern_leaves_the_old_checkpoint(tmp_path, save, select, text):
    jaxckpt.save(numbered(0), tmp_path)
    with pytest.raises(jaxckpt.MismatchError, match=text):
        save(numbered(1), tmp_path, select=select)
    assert_identical(jaxckpt.restore(tmp_path), numbered(0))


def test_wrapped_values_are_selected_as_a_restore_selects_them(tmp_path):
    def state(number):
        own = jaxckpt.PerProcess({"a": number, "b": number})
        return {"own": own, "loader": jaxckpt.Stateful(Counter(number)), "step": number}

    select = ["own/value/a", "loader"]
    jaxckpt.save(state(1), tmp_path, select=select)
    restored = jaxckpt.restore(tmp_path, template := state(2), select=select)
    assert (restored["own"].value, restored["step"]) == ({"a": 1, "b": 2}, 2)
    assert not jaxckpt.diff(template["loader"], state(1)["loader"])
    with pytest.raises(jaxckpt.MismatchError, match="matches nothing"):
        jaxckpt.save({"x": jaxckpt.Opaque({"a": 1, "b": 2})}, tmp_path, select="x/value/a")


@pytest.mark.parametrize("name", ["ckpt", "a.safetensors"])
@pytest.mark.parametrize("select", ["params", "!opt_state", ["**/mu", "step"], "!**/b"])
def test_part_of_an_optax_state_restores_into_the_whole(tmp_path, name, select):
    optimiser = optax.chain(optax.clip(1.0), optax.adamw(optax.linear_schedule(1.0, 0.0, 9)))
    params = {"w": jnp.zeros(3), "b": jnp.zeros(2)}
    fresh = TrainState.create(apply_fn=jnp.dot, params=params, tx=optimiser)
    trained = jax.tree.map(lambda leaf: leaf + 1, fresh)
    jaxckpt.save(trained, tmp_path / "whole")
    jaxckpt.save(trained, tmp_path / name, select=select)
    expected = jaxckpt.restore(tmp_path / "whole", fresh, select=select)
    assert jaxckpt.diff(expected, fresh) and jaxckpt.diff(expected, trained)
    assert not jaxckpt.diff(jaxckpt.restore(tmp_path / name, fresh, select=select), expected)


class Model(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Linear(2, 2, rngs=rngs)
        self.body = nnx.Linear(2, 2, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = self.embed


@pytest.mark.parametrize("name", ["ckpt", "a.safetensors"])
@pytest.mark.parametrize("form", [lambda model: model, nnx.state], ids=["module", "state"])
@pytest.mark.parametrize("select", ["!body", ["embed/kernel", "dropout"]])
def test_part_of_an_nnx_model_restores_into_the_whole(tmp_path, name, form, select):
    jaxckpt.save(form(Model(0)), tmp_path / name, select=select)
    restored = jaxckpt.restore(tmp_path / name, form(Model(1)), select=select)
    assert_identical(restored.embed.kernel[...], Model(0).embed.kernel[...])
    assert_identical(restored.body.kernel[...], Model(1).body.kernel[...])
    assert not jaxckpt.diff(restored, form(Model(0)), select="dropout")
    assert not isinstance(restored, Model) or restored.head is restored.embed


def test_part_of_a_module_keeps_its_ties_for_a_state_as_the_template(tmp_path):
    jaxckpt.save(Model(0), tmp_path, select="!body")
    restored = jaxckpt.restore(tmp_path, nnx.state(Model(1)), select="!body")
    assert_identical(restored.embed.kernel[...], Model(0).embed.kernel[...])
    assert not jaxckpt.diff(tmp_path, nnx.state(Model(0)), select="!body")


@either_save
def test_the_table_of_the_whole_model_serves_for_a_part(tmp_path, save):
    table = {"embed/kernel": From("wte.weight", "o i -> i o"), "body/kernel": "h.weight"}
    path = tmp_path / "a.safetensors"
    save(Model(0), path, mapping=table, select="embed/kernel")
    kernel = np.asarray(Model(0).embed.kernel[...])
    assert_identical(safetensors.numpy.load_file(path), {"wte.weight": kernel.T})
    restored = jaxckpt.restore(path, Model(1), mapping=table, select="embed/kernel")
    assert_identical(np.asarray(restored.embed.kernel[...]), kernel)
    assert_identical(restored.body.kernel[...], Model(1).body.kernel[...])
    with pytest.raises(jaxckpt.MismatchError, match="matches nothing with embd"):
        save(Model(0), path, mapping={"embd/kernel": "wte.weight"}, select="embed/kernel")


def test_an_entry_that_fuses_leaves_needs_all_of_them(tmp_path):
    state = {"q": np.zeros(2), "k": np.ones(2), "other": np.ones(1)}
    table = {"{q,k}": From("qk", "d -> d", d=(2, 2))}
    with pytest.raises(jaxckpt.MismatchError, match="needs k too, which select leaves out"):
        jaxckpt.save(state, tmp_path, mapping=table, select="q")
    jaxckpt.save(state, tmp_path, mapping=table, select=["q", "k"])
    assert_identical(jaxckpt.restore(tmp_path), {"qk": np.array([0.0, 0, 1, 1])})


ON_TWO_HOSTS = """
    import os, sys
    import numpy as np, pytest, jaxckpt
    from jax.sharding import NamedSharding, PartitionSpec

    os.chdir(sys.argv[1])
    rows = NamedSharding(jax.make_mesh((2,), ("x",)), PartitionSpec("x"))

    def state(offset):
        values = np.arange(4, dtype="f4") + offset
        def spread(array):
            return jax.make_array_from_callback((4,), rows, array.__getitem__)
        items = {"moment": spread(-values), "w": spread(values), "rank": [RANK] * (1 + RANK)}
        items |= {"own": jaxckpt.PerProcess(np.full(2, RANK + offset)), "file": sys.stdout}
        return dict(reversed(items.items())) if RANK else items

    for name, select, options in [
        ("own", ["w", "own"], {}),
        ("cast", ["w", "own"], {"dtype": "float16", "base": "own"}),
        ("a.safetensors", "w", {}),
        ("orbax", "w", {"format": "orbax"}),
        ("mapped", "w", {"mapping": {"w": "weight", "moment": "m"}}),
    ]:
        jaxckpt.save_async(state(0), name, select=select, **options).result()
        assert len(jaxckpt.inspect(name).tree) == len(select)
        mapping = options.get("mapping")
        got = jaxckpt.restore(name, state(10), select=select, dtype="like", mapping=mapping)
        assert got["w"].addressable_data(0).tolist() == [2 * RANK, 2 * RANK + 1]
        assert got["moment"].addressable_data(0)[0] == -10 - 2 * RANK
        assert got["own"].value[0] == (RANK if "own" in select else RANK + 10)
    with pytest.raises(jaxckpt.CheckpointError):
        jaxckpt.save(state(0), "refused", select="moment" if RANK else "w")
"""


@pytest.mark.system
def test_two_processes_save_a_part(tmp_path):
    processes.run_hosts(2, ON_TWO_HOSTS, tmp_path)
