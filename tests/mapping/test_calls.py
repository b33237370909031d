"""`mapping` beside the other arguments of `restore`, `save`, `save_async` and `convert`."""

import threading
import types
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxckpt
from jaxckpt import From
from jaxckpt.devices import transfers
from jaxckpt.runtime import context
from jaxckpt.runtime.save_queue import QUEUE
from tests.devices.meshes import make_mesh, put
from tests.mapping.tables import LLAMA, assert_same, flat, llama, nested, numbered, random

FORMATS = {"own": None, "a.safetensors": None, "a.msgpack": None, "a.npz": None, "o": "orbax"}


@pytest.fixture
def stored(tmp_path):
    theirs, ours = llama()
    save_file(theirs, tmp_path / "in.safetensors")
    return tmp_path / "in.safetensors", theirs, ours


def saved_async(*arguments, **options):
    jaxckpt.save_async(*arguments, **options).result()


@pytest.mark.parametrize("save", [jaxckpt.save, saved_async])
@pytest.mark.parametrize(("name", "format"), FORMATS.items())
def test_every_format_is_written_and_read_through_a_table(tmp_path, name, format, save):
    theirs, ours = llama()
    mesh = make_mesh(x=2, y=4)
    state = jax.tree.map(lambda a: put(a, mesh, *[None, "x"][: a.ndim - 1], "y"), ours)
    save(state, tmp_path / name, format=format, mapping=LLAMA, dtype="float16")
    halves = {key: values.astype(np.float16) for key, values in theirs.items()}
    assert_same(jaxckpt.restore(tmp_path / name, to="numpy"), halves)
    restored = jaxckpt.restore(tmp_path / name, state, mapping=LLAMA, dtype="like")
    assert_same(flat(restored), {k: v.astype("f2").astype("f4") for k, v in flat(ours).items()})
    assert restored["blocks"]["up"].sharding == state["blocks"]["up"].sharding


@pytest.mark.parametrize("save", [jaxckpt.save, saved_async])
@pytest.mark.parametrize(("name", "format"), FORMATS.items())
def test_dtype_alone_casts_the_floating_leaves_of_a_save(tmp_path, name, format, save):
    state = {
        "w": put(random(8, 4), make_mesh(x=4), "x"),
        "n": jnp.arange(3),
        "big": np.float32([1e4]),
    }
    save(state, tmp_path / name, format=format, dtype=jnp.float16)
    restored = jaxckpt.restore(tmp_path / name)
    expected = {"w": np.float16(state["w"]), "n": np.int32([0, 1, 2]), "big": np.float16([1e4])}
    assert_same(restored, expected)
    assert restored["w"].sharding == state["w"].sharding


def test_a_background_save_keeps_the_state_and_the_table_as_they_were(tmp_path):
    (theirs, ours), table, go = llama(), dict(LLAMA), threading.Event()
    state = jax.tree.map(np.copy, ours)
    with context.Call() as call, QUEUE.reserve(str(tmp_path / "first"), 0) as first:
        first.fill(types.SimpleNamespace(finish=go.wait), call.hand_over())
    try:
        future = jaxckpt.save_async(state, tmp_path / "out", mapping=table)
        state["blocks"]["up"][:] = 0
        table.clear()
    finally:
        go.set()
    future.result()
    assert_same(jaxckpt.restore(tmp_path / "out"), theirs)


@pytest.mark.parametrize("name", ["own", "flat.safetensors", "flat.npz"])
def test_convert_runs_a_table_forwards_and_backwards(stored, tmp_path, name):
    path, theirs, ours = stored
    assert jaxckpt.convert(path, tmp_path / name, mapping=LLAMA).arrays == 3
    assert_same(flat(jaxckpt.restore(tmp_path / name)), flat(ours))
    jaxckpt.convert(tmp_path / name, tmp_path / "back.safetensors", mapping=LLAMA, backwards=True)
    assert_same(load_file(tmp_path / "back.safetensors"), theirs)


@pytest.mark.parametrize("form", ["flat", "nested"])
def test_the_order_is_at_rename_mapping_select_dtype(tmp_path, form):
    theirs, ours = llama()
    names = {f"ema.{key.replace('model', 'net')}": values for key, values in theirs.items()}
    names |= {"ema.net.layers.0.mask": random(2), "raw.w": random(2)}
    if form == "flat":
        save_file(names, path := tmp_path / "in.safetensors")
    else:
        jaxckpt.save(nested({k.replace(".", "/"): v for k, v in names.items()}), path := tmp_path)
    options = {"at": "ema", "rename": {"net": "model"}, "mapping": LLAMA, "dtype": "float16"}
    got = jaxckpt.restore(path, select=["!blocks/norm", "!model/layers/*/mask"], **options)
    assert_same(flat(got), {k: flat(ours)[k].astype("f2") for k in ("embed", "blocks/up")})


def test_dots_and_slashes_match_each_other_and_slashes_nest_on_the_way_back(tmp_path):
    weights = random(2, 3)
    jaxckpt.save({"mlp/~/linear_0": {"w": weights}, "a": {"b.c": weights}}, tmp_path / "in")
    table = {"w": r"mlp\/~\/linear_0/w", "v": "a.b/c"}
    jaxckpt.save(jaxckpt.restore(tmp_path / "in", mapping=table), tmp_path / "out", mapping=table)
    assert jax.tree.map(np.shape, jaxckpt.restore(tmp_path / "out")) == {
        "mlp/~/linear_0": {"w": (2, 3)},
        "a.b": {"c": (2, 3)},
    }


class Moments(NamedTuple):
    count: int
    mean: np.ndarray


def test_what_the_table_leaves_alone_keeps_its_containers_and_values(tmp_path):
    state = {"w": [random(2), random(2)], "opt": (Moments(3, random(2)), None), "step": 4}
    state |= {"key": jax.random.key(1), "same": state["opt"][0].mean}
    jaxckpt.save(state, tmp_path)
    got = jaxckpt.restore(tmp_path, mapping={"p/w": "w.{l}", "p/at": "step", "p/rng": "key"})
    assert got["opt"][0]._fields == Moments._fields and got["opt"][1] is None
    assert got["same"] is got["opt"][0].mean
    assert (got["p"]["at"], got["p"]["rng"]) == (4, state["key"])
    assert sorted(got) == ["opt", "p", "same"]


def test_numbers_beside_names_stay_a_tree_that_jax_takes(tmp_path):
    jaxckpt.save(numbered("x{}", range(2), 2) | {"y": random(2), "z": random(2)}, tmp_path)
    got = jaxckpt.restore(tmp_path, mapping={"a/{i}": "x{i}", "a/last": "y", "a/1x/w": "z"})
    assert sorted(flat(got)) == ["a/0", "a/1", "a/1x/w", "a/last"]


def test_allow_missing_covers_an_entry_and_allow_extra_a_leaf(stored):
    path, _, ours = stored
    table = LLAMA | {"blocks/{a,b}": From("model.layers.{l}.lora", "l r -> l r", r=(1, 1))}
    like = {"blocks": ours["blocks"] | {"a": np.ones(2), "b": np.ones(2)}}
    got = jaxckpt.restore(path, like, mapping=table, allow_missing="blocks", allow_extra="embed")
    assert_same(flat(got), flat(like))
    with pytest.raises(jaxckpt.MismatchError, match="matches nothing"):
        jaxckpt.restore(path, like, mapping=table, allow_missing="blocks/a", allow_extra="embed")


def test_a_template_is_donated_only_once_the_table_fits(stored):
    path, _, ours = stored
    like = jax.tree.map(jnp.zeros_like, ours)
    with pytest.raises(jaxckpt.MismatchError):
        jaxckpt.restore(path, like, mapping=LLAMA | {"embed": "nowhere"}, donate=True)
    assert_same(flat(jaxckpt.restore(path, like, mapping=LLAMA, donate=True)), flat(ours))
    assert like["blocks"]["up"].is_deleted()


def test_a_name_that_safetensors_has_dropped_as_a_tie_can_be_mapped(tmp_path):
    save_file({"wte": (weights := random(3, 2))}, path := tmp_path / "a", metadata={"head": "wte"})
    got = jaxckpt.restore(path, mapping={"e": "wte", "h": From("head", "v d -> d v")})
    assert_same(got, {"e": weights, "h": weights.T})


def test_mixed_floats_are_stacked_once_a_dtype_is_named(tmp_path):
    jaxckpt.save(parts := [random(3, dtype=jnp.bfloat16), random(3, dtype="f2")], tmp_path)
    with pytest.raises(jaxckpt.MismatchError, match=r"bfloat16 and float16\. Say which"):
        jaxckpt.restore(tmp_path, mapping={"w": "{l}"})
    got = jaxckpt.restore(tmp_path, mapping={"w": "{l}"}, dtype="float32")
    assert_same(got, {"w": np.stack([part.astype("f4") for part in parts])})


def add_one(values):
    assert values.dtype == np.float32
    values += 1
    return values


PLUS_ONE = {"scale": From("norm.{l}", via=(add_one, lambda x: x - 1))}


@pytest.mark.parametrize("dtype", [None, "float32", "like"])
def test_via_is_rounded_once_to_the_final_dtype(tmp_path, dtype):
    theirs = {
        name: w / 99 for name, w in numbered("norm.{}", range(2), 50, dtype=jnp.bfloat16).items()
    }
    jaxckpt.save(theirs, tmp_path / "in")
    exact = np.stack([*theirs.values()]).astype("f4") + 1
    final = jnp.bfloat16 if dtype is None else np.float32
    like = {"scale": np.zeros((2, 50), final)}
    got = jaxckpt.restore(tmp_path / "in", like, mapping=PLUS_ONE, dtype=dtype)
    assert_same(got, {"scale": exact.astype(final)})
    assert not np.array_equal(exact, exact.astype(jnp.bfloat16))


def test_via_runs_back_before_the_cast_and_changes_no_leaf(tmp_path):
    state = {"scale": 1 + random(2, 50) / 99}
    before = state["scale"].copy()
    table = {"scale": From("norm.{l}", via=(abs, add_one))}
    jaxckpt.save(state, tmp_path, mapping=table, dtype=jnp.bfloat16)
    assert_same(
        jaxckpt.restore(tmp_path),
        {f"norm.{n}": (before[n] + 1).astype(jnp.bfloat16) for n in (0, 1)},
    )
    np.testing.assert_array_equal(state["scale"], before)


def test_what_via_gives_must_fit_the_dtype(tmp_path):
    jaxckpt.save({"half": np.float16([6e4]), "count": np.int8([3])}, tmp_path)
    with pytest.raises(jaxckpt.MismatchError, match="h has values outside"):
        jaxckpt.restore(tmp_path, mapping={"h": From("half", via=(lambda x: x * 2, abs))})
    with pytest.raises(
        jaxckpt.MismatchError, match=r"c holds float32 values that do not .* from via"
    ):
        jaxckpt.restore(tmp_path, mapping={"c": From("count", via=(lambda x: x / 2, abs))})
    with pytest.raises(jaxckpt.MismatchError, match="make it elementwise"):
        jaxckpt.restore(tmp_path, mapping={"h": From("half", via=(np.sum, abs))})


def test_each_stored_byte_is_read_once_for_all_parts_and_shards(tmp_path, reads):
    save_file(theirs := numbered("{}.qkv", range(2), 8 * 3 * 16, 512), path := tmp_path / "a")
    table = {"{q,k,v}": From("{l}.qkv", "l (h t k) d -> l d h k", h=8, t=(1, 1, 1))}
    jaxckpt.restore(
        path, mapping=table, to=put(random(2, 2, 4), make_mesh(x=2, y=4), None, "x", "y").sharding
    )
    assert sum(reads) == pytest.approx(sum(w.nbytes for w in theirs.values()), rel=0.05)


def test_rows_that_no_wanted_leaf_needs_are_not_read(tmp_path, reads):
    save_file({"qkv": (fused := random(2 * 3 * 64, 1024))}, path := tmp_path / "a")
    table = {"{q,k,v}": From("qkv", "(h t k) d -> d h k", h=2, t=(1, 1, 1))}
    got = jaxckpt.restore(path, mapping=table, select="k")
    assert_same(got, {"k": fused.reshape(2, 3, 64, 1024)[:, 1].transpose(2, 0, 1)})
    assert sum(reads) == pytest.approx(fused.nbytes / 3, rel=0.15)


def test_a_part_of_a_flipped_and_repeated_array_reads_only_its_own_rows(tmp_path, reads):
    save_file({"w": (heads := random(4 * 64, 1024))}, path := tmp_path / "a")
    table = {"heads/{h}": From("w", "(kv d) e -> (kv g) e d", d=64, g=2, flip="kv d")}
    got = jaxckpt.restore(path, mapping=table, select=["heads/0", "heads/1"])
    assert_same(flat(got), {f"heads/{h}": heads[:-65:-1].T for h in (0, 1)})
    assert sum(reads) == pytest.approx(heads.nbytes / 4, rel=0.15)


def test_on_an_accelerator_a_stack_larger_than_the_budget_goes_in_slabs(
    stored, monkeypatch, tmp_path
):
    path, theirs, ours = stored
    monkeypatch.setattr(transfers, "in_host_memory", lambda _: False)
    monkeypatch.setattr(transfers, "HOST_BUDGET", 400)
    mesh = make_mesh(x=2)
    like = jax.tree.map(lambda a: put(a * 0, mesh, None, "x"), ours)
    state = jaxckpt.restore(path, like, mapping=LLAMA)
    assert_same(flat(state), flat(ours))
    jaxckpt.save(state, tmp_path / "out.safetensors", mapping=LLAMA)
    assert_same(load_file(tmp_path / "out.safetensors"), theirs)
