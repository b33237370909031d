"""`allow_resize`: the common corner is the saved one, and the rest is the template's or zero."""

import logging

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxckpt import From, MismatchError, PerProcess, lazy, restore, save
from jaxckpt.devices import transfers
from jaxckpt.native.read import NativeSource
from jaxckpt.sources import resized
from tests.devices.meshes import assert_shards, make_mesh, put, shardings
from tests.trees import assert_identical

W = np.arange(1, 16, dtype="f4").reshape(5, 3)


def expected(saved, rest):
    """Return a copy of `rest` with the saved values in its corner."""
    result = np.array(rest)
    corner = tuple(slice(min(lengths)) for lengths in zip(saved.shape, rest.shape, strict=True))
    result[corner] = saved[corner]
    return result


def counting(shape, dtype="f4"):
    """Return values that all differ, and none of which is zero."""
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


@pytest.fixture
def path(tmp_path):
    save({"w": W, "b": W[0]}, tmp_path / "ckpt")
    return tmp_path / "ckpt"


@pytest.fixture
def requested(monkeypatch):
    """The shape of each array that is read from a checkpoint, in a list for each read."""
    shapes, read = [], NativeSource.read

    def spy(*arguments):
        found = read(*arguments)
        shapes.append([values.shape for values in found])
        return found

    monkeypatch.setattr(NativeSource, "read", spy)
    return shapes


def write(values, path, format):
    if format == "hdf5":
        with h5py.File(path, "w") as file:
            file["w"] = values
    elif format == "compressed npz":
        with path.open("wb") as file:
            np.savez_compressed(file, w=values)
    elif format == "compressed":
        save({"w": values}, path, compress=True)
    else:
        save({"w": values}, path, format=format)


FORMATS = ["jaxckpt", "compressed", "orbax", "safetensors", "flax", "npz", "compressed npz", "hdf5"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.sampled(3)
@given(data=st.data())
def test_any_resize_agrees_with_numpy(tmp_path_factory, format, data):
    ndim = data.draw(st.integers(1, 3))
    lengths = [9, 3, 8, 1, 16, 21] if format == "orbax" else [9, 3, 8, 1, 16, 21, 0]
    old = data.draw(st.tuples(*[st.sampled_from(lengths)] * ndim))
    new = data.draw(st.tuples(*[st.sampled_from([16, 8, 24, 8, 16, 0])] * ndim))
    saved, rest = counting(old), -counting(new)
    path = tmp_path_factory.mktemp("resize") / "ckpt"
    write(saved, path, format)

    kind = data.draw(st.sampled_from(["sharded", "abstract", "numpy"]))
    sharding = data.draw(shardings(ndim))
    to = data.draw(st.none() | shardings(ndim))
    if kind == "abstract":
        like, rest = jax.ShapeDtypeStruct(new, "f4", sharding=sharding), np.zeros(new, "f4")
    else:
        like = rest.copy() if kind == "numpy" else jax.device_put(rest, sharding)
    with pytest.MonkeyPatch.context() as patch:
        if data.draw(st.booleans(), label="in slabs, as for an accelerator"):
            patch.setattr(transfers, "in_host_memory", lambda _: False)
            patch.setattr(transfers, "HOST_BUDGET", max(64, rest.nbytes))
        got = restore(path, {"w": like}, allow_resize="w", to=to)["w"]
    if kind == "numpy":
        assert_identical((got, like), (expected(saved, rest), rest))
    else:
        assert_shards(got, expected(saved, rest), to or sharding)


def test_each_shard_reads_only_its_part_of_the_corner(path, requested):
    rows = NamedSharding(make_mesh(x=4), P("x"))
    like = {"w": jax.ShapeDtypeStruct((12, 2), "f4", sharding=rows)}
    got = restore(path, like, allow_resize="w", allow_extra="b")
    assert requested == [[(3, 2), (2, 2)]]
    assert_shards(got["w"], expected(W, np.zeros((12, 2), "f4")), rows)


def test_a_large_corner_is_never_on_the_host_beside_its_result(tmp_path, requested, monkeypatch):
    saved = counting((100, 8))
    save(saved, tmp_path)
    monkeypatch.setattr(NativeSource, "part_bytes", lambda *_: 10 * 32)
    monkeypatch.setattr(resized, "_COPIED_BYTES", 20 * 32)
    got = restore(tmp_path, np.ones((101, 9), "f4"), allow_resize="**")
    assert requested == [[(10, 8), (10, 8)]] * 5
    assert_identical(got, expected(saved, np.ones((101, 9), "f4")))


def test_only_the_new_part_of_a_template_leaves_its_accelerator(path, monkeypatch):
    sizes, start = [], transfers.Download.__init__

    def spy(download, shard, dtype):
        sizes.append(shard.shape)
        start(download, shard, dtype)

    monkeypatch.setattr(transfers, "in_host_memory", lambda _: False)
    monkeypatch.setattr(transfers.Download, "__init__", spy)
    rest = -counting((6, 3), jnp.bfloat16)
    like = put(rest, make_mesh(x=2), "x")
    got = restore(path, like, at="w", dtype="like", allow_resize="**")
    assert sizes == [(1, 3)]
    assert_shards(got, expected(W, rest), like.sharding)


def test_leaves_that_no_pattern_names_must_still_fit(path):
    like = {"w": jnp.zeros((6, 3)), "b": jnp.zeros(4)}
    with pytest.raises(MismatchError) as caught:
        restore(path, like, allow_resize=["**", "!b", "unknown"])
    assert caught.value.leaves == ("b",)


@pytest.mark.parametrize("shape", [(), (15,), (5, 3, 1)])
def test_the_number_of_axes_never_changes(path, shape):
    with pytest.raises(MismatchError, match=r"w +saved float32\[5,3\].*never changes the number"):
        restore(path, {"w": jnp.zeros(shape), "b": jnp.zeros(3)}, allow_resize="**")


def test_a_bad_argument_is_refused(path):
    with pytest.raises(MismatchError, match="allow_resize takes a pattern"):
        restore(path, {"w": W, "b": W[0]}, allow_resize=True)


@pytest.mark.parametrize("dtype", ["like", "bfloat16"])
def test_it_is_cast_as_any_leaf_is(path, dtype):
    like = jnp.full((6, 2), 7, jnp.bfloat16)
    with pytest.raises(MismatchError, match=r"saved float32\[5,3\]") as caught:
        restore(path, like, at="w", allow_resize="**")
    assert caught.value.arguments == {"dtype": "like"}
    got = restore(path, like, at="w", allow_resize="**", dtype=dtype)
    assert_identical(got, jnp.asarray(expected(W, like)))


def test_a_value_that_is_cut_off_need_not_fit_the_new_dtype(tmp_path):
    save(np.array([1, 2, 2**40]), tmp_path)
    assert_identical(restore(tmp_path, jnp.zeros(2, "i4"), allow_resize="**"), jnp.array([1, 2]))


@pytest.mark.parametrize(
    ("saved", "like", "wanted"),
    [
        (np.array(["a"]), np.array(["x", "long"]), np.array(["a", "long"])),
        (np.array(["long"]), np.array(["x", "y"]), np.array(["long", "y"])),
        (np.array([b"a", b"b"]), np.array([b"long"]), np.array([b"a"])),
        (np.array([1], ">i4"), np.array([7, 8], "<i4"), np.array([1, 8], "<i4")),
        (np.array([True]), jax.ShapeDtypeStruct((2,), bool), jnp.array([True, False])),
        (jnp.array([1], jnp.int4), jnp.array([3, -2], jnp.int4), jnp.array([1, -2], jnp.int4)),
        (np.ones(1, "i2,f8"), np.zeros(2, "i2,f8"), np.array([(1, 1), (0, 0)], "i2,f8")),
    ],
)
def test_other_dtypes_grow_too(tmp_path, saved, like, wanted):
    save(saved, tmp_path)
    assert_identical(restore(tmp_path, like, allow_resize="**"), wanted)


def test_patterns_name_the_leaves_after_rename_mapping_and_select(path):
    like = {"kernel": -jnp.ones((4, 8)), "b": jnp.ones(9)}
    table = {"kernel": From("old", "a b -> b a", via=(lambda x: 2 * x, lambda x: x / 2))}
    got = restore(
        path,
        like,
        rename={"w": "old"},
        mapping=table,
        select="kernel",
        allow_resize=["kernel", "b"],
    )
    assert_identical(got["kernel"], jnp.asarray(expected(2 * W.T, like["kernel"])))
    assert got["b"] is like["b"]


def test_a_flat_name_is_matched_by_its_levels(tmp_path):
    save({"wte.weight": W}, tmp_path / "a.safetensors")
    rest = np.zeros((6, 3), "f4")
    for like in {"wte.weight": rest}, {"wte": {"weight": rest}}:
        got = restore(tmp_path / "a.safetensors", like, allow_resize="wte")
        assert_identical(jax.tree.leaves(got), [expected(W, rest)])


def test_to_is_asked_about_the_new_shape(path):
    mesh = make_mesh(AxisType.Explicit, x=4)

    def to(_, leaf):
        return NamedSharding(mesh, P("x") if leaf.shape[0] % 4 == 0 else P())

    like = {"w": jax.ShapeDtypeStruct((8, 3), "f4"), "b": jnp.zeros(3)}
    with jax.set_mesh(mesh), jax.transfer_guard("disallow"):
        got = restore(path, like, allow_resize="w", to=to)
    assert_shards(got["w"], np.pad(W, ((0, 3), (0, 0))), NamedSharding(mesh, P("x")))
    assert_identical(restore(path, like, allow_resize="w", to="numpy")["w"], np.asarray(got["w"]))


def test_a_saved_tie_holds_where_the_template_has_one_array(tmp_path):
    save(dict.fromkeys("abcd", W), tmp_path)
    one = jnp.ones((6, 3))
    like = {"a": one, "b": one, "c": -one, "d": jnp.zeros((5, 3))}
    got = restore(tmp_path, like, allow_resize="**")
    assert got["a"] is got["b"]
    assert_identical(got, {name: jnp.asarray(expected(W, like[name])) for name in like})


class Tied(nnx.Module):
    def __init__(self, size, seed=0):
        self.embed = nnx.Embed(size, 3, rngs=nnx.Rngs(seed))
        self.head = self.embed.embedding
        self.size = size


@pytest.mark.parametrize("pattern", ["embed", "head"])
@pytest.mark.filterwarnings("error")
def test_a_shared_variable_grows_by_any_path_and_static_data_may_follow(tmp_path, pattern):
    saved, like = Tied(5), Tied(8, seed=1)
    save(saved, tmp_path)
    got = restore(tmp_path, like, allow_resize=pattern)
    assert got.head is got.embed.embedding and got.embed.num_embeddings == 8
    np.testing.assert_array_equal(got.head[...], expected(saved.head[...], like.head[...]))


def test_static_data_still_warns_where_nothing_is_resized(tmp_path):
    saved, like = Tied(5), Tied(5)
    like.size = 6
    save(saved, tmp_path)
    with pytest.warns(UserWarning, match="size is 5 in the checkpoint"):
        restore(tmp_path, like, allow_resize="**")


@pytest.mark.parametrize("length", [2, 8])
@pytest.mark.parametrize(("is_saved_typed", "is_wanted_typed"), [(1, 1), (1, 0), (0, 1)])
def test_an_array_of_keys_keeps_whole_keys(tmp_path, length, is_saved_typed, is_wanted_typed):
    saved = jax.random.split(jax.random.key(0), 3)
    rest = put(jax.random.split(jax.random.key(1), length), make_mesh(x=2), "x")
    save(saved if is_saved_typed else jax.random.key_data(saved), tmp_path)
    like = rest if is_wanted_typed else jax.random.key_data(rest)
    got = restore(tmp_path, like, allow_resize="**")
    assert (got.dtype, got.sharding) == (like.dtype, like.sharding)
    wanted = expected(jax.random.key_data(saved), jax.random.key_data(rest))
    np.testing.assert_array_equal(jax.random.key_data(got) if is_wanted_typed else got, wanted)


@pytest.mark.parametrize(
    "like", [jax.random.split(jax.random.key(0, impl="rbg"), 4), jnp.zeros((4, 3), "u4")]
)
def test_the_data_of_a_key_is_never_resized(tmp_path, like):
    save(jax.random.split(jax.random.key(0), 3), tmp_path)
    with pytest.raises(MismatchError, match=r"saved key<fry>\[3\]"):
        restore(tmp_path, like, allow_resize="**")


def test_donate_deletes_the_template_only_once_its_values_are_taken(path):
    like = {"w": -jnp.ones((6, 4)), "b": jnp.zeros(3)}
    got = restore(path, like, allow_resize="w", donate=True)
    assert like["w"].is_deleted() and like["b"].is_deleted()
    assert_identical(got["w"], jnp.asarray(expected(W, -np.ones((6, 4), "f4"))))


def test_a_deleted_template_can_be_cut_but_cannot_grow(path):
    smaller, larger, other = jnp.zeros((2, 3)), jnp.zeros((6, 3)), jnp.zeros(3)
    smaller.delete()
    larger.delete()
    assert_identical(restore(path, smaller, at="w", allow_resize="**"), jnp.asarray(W[:2]))
    with pytest.raises(MismatchError, match="needed to grow w, and have been deleted"):
        restore(path, {"w": larger, "b": other}, allow_resize="w", donate=True)
    assert not other.is_deleted()


def test_a_reference_and_a_per_process_value_grow(tmp_path):
    save({"ref": jax.new_ref(jnp.ones(2)), "own": PerProcess(np.ones(2))}, tmp_path)
    like = {"ref": jax.new_ref(jnp.full(3, 7.0)), "own": PerProcess(np.full(3, 8.0))}
    got = restore(tmp_path, like, allow_resize=["ref", "own"])
    assert got["ref"][...].tolist() == [1, 1, 7] and like["ref"][...].tolist() == [7, 7, 7]
    assert got["own"].value.tolist() == [1, 1, 8]


def test_a_template_that_is_traced_keeps_its_values(path):
    grow = jax.jit(lambda like: restore(path, like, at="w", allow_resize="**"))
    rest = -counting((6, 2))
    assert_identical(grow(rest), jnp.asarray(expected(W, rest)))


def test_a_lazy_template_is_abstract(path, tmp_path):
    save(np.ones((6, 3), "f4"), tmp_path / "larger")
    got = restore(path, lazy(tmp_path / "larger"), at="w", allow_resize="**")
    np.testing.assert_array_equal(got, np.pad(W, ((0, 1), (0, 0))))


def test_each_resized_leaf_is_logged(path, caplog):
    like = {"w": jax.ShapeDtypeStruct((8, 3), "f4"), "b": jnp.zeros(2)}
    with caplog.at_level(logging.INFO, "jaxckpt"):
        restore(path, like, allow_resize="**")
    assert "has w as float32[5,3], resized to float32[8,3], and the new part is zero" in caplog.text
    assert "has b as float32[3], resized to float32[2]\n" in caplog.text


def test_a_file_without_names_is_resized_by_position(tmp_path):
    with (tmp_path / "model.eqx").open("wb") as file:
        np.save(file, W[0])
        np.save(file, np.asfortranarray(W))
    like = {"b": np.zeros(3, "f4"), "w": -counting((6, 2))}
    got = restore(tmp_path / "model.eqx", like, allow_resize="w")
    assert_identical(got, {"b": W[0], "w": expected(W, like["w"])})
