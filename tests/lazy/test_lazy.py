"""What `lazy` gives, what it reads, and where its arrays can go."""

import copy
import dataclasses
import gc
import itertools
import operator
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from benchmarks.distant_server import DistantServer, Link, settings
from jaxckpt import From, LazyArray, MismatchError, ReplacedError, UnsupportedError
from jaxckpt.native.manifest import BLOCK
from jaxckpt.sources.lazy import TreeSource
from tests.devices.meshes import assert_shards, make_mesh, put
from tests.processes import run_hosts
from tests.stores.kinds import use_variables
from tests.trees import assert_identical

W = np.arange(64, dtype="f4").reshape(8, 8)


@pytest.fixture
def path(tmp_path):
    jaxckpt.save({"params": {"w": jnp.asarray(W)}, "key": jax.random.key(1)}, tmp_path / "ckpt")
    return tmp_path / "ckpt"


@pytest.fixture
def w(path):
    return jaxckpt.lazy(path)["params"]["w"]


def mean(*leaves):
    return jaxckpt.defer(lambda *xs: sum(xs) / len(xs), *leaves, elementwise=True)


def varied_state():
    tied = jnp.arange(4.0)
    return {
        "opt": optax.adam(1e-3).init({"w": tied}),
        "mlp": eqx.nn.Linear(2, 3, key=jax.random.key(0)),
        "nnx": nnx.state(nnx.Dropout(0.1, rngs=nnx.Rngs(5))),
        "tied": [tied, tied],
        "keys": jax.random.split(jax.random.key(1, impl="rbg"), 3),
        "weak": jnp.asarray(1.5),
        "host": [np.arange(3), np.float64(0.1), np.array(["a", "bc"]), np.ones(2, ">f4")],
        "opaque": jaxckpt.Opaque({"seen": np.arange(2)}),
        "plain": [7, "text", None],
    }


@pytest.mark.parametrize("with_template", [False, True])
def test_a_lazy_tree_is_saved_as_the_restored_one_is(tmp_path, reads, with_template):
    state = varied_state()
    jaxckpt.save(state, tmp_path / "a")
    reads.clear()
    tree = jaxckpt.lazy(tmp_path / "a", state if with_template else None)
    for leaf in jax.tree.leaves(tree):
        assert not isinstance(leaf, jax.Array | np.ndarray | np.generic)
        repr(leaf), str(leaf), getattr(leaf, "_repr_html_", str)()
    assert not reads
    assert tree["tied"][0] is tree["tied"][1]
    assert not jaxckpt.diff(tree, state) and not jaxckpt.diff(tmp_path / "a", tree)
    jaxckpt.save(tree, tmp_path / "b")
    back = jaxckpt.restore(tmp_path / "b", state)
    assert_identical(back.pop("opaque").value, state.pop("opaque").value)
    assert_identical(back, state)
    assert back["tied"][0] is back["tied"][1]


@pytest.mark.filterwarnings("ignore:x64 is off")
@pytest.mark.parametrize("move", [jaxckpt.to_device, jaxckpt.to_host])
def test_a_lazy_tree_moves_as_the_restored_one_does(tmp_path, move):
    state = varied_state()
    del state["opaque"]
    jaxckpt.save(state, tmp_path)
    moved = move({"lazy": jaxckpt.lazy(tmp_path, state), "real": W})
    assert_identical(moved, move({"lazy": state, "real": W}))
    assert moved["lazy"]["tied"][0] is moved["lazy"]["tied"][1]


@pytest.mark.parametrize("pytree", [True, False])
def test_a_module_holds_lazy_arrays_until_it_goes_to_a_device(tmp_path, pytree):
    class Model(nnx.Module, pytree=pytree):
        def __init__(self, seed):
            self.dense = nnx.Linear(2, 3, rngs=nnx.Rngs(seed))
            self.bare = jnp.full(2, seed)

    jaxckpt.save(Model(1), tmp_path)
    lazy = jaxckpt.lazy(tmp_path, Model(0))
    assert isinstance(lazy.bare, LazyArray)
    model = jaxckpt.to_device(lazy)
    assert_identical(
        [model.dense(jnp.ones(2)), model.bare], [Model(1).dense(jnp.ones(2)), Model(1).bare]
    )


def test_a_template_ties_again_what_tree_map_has_untied(tmp_path):
    class Tied(nnx.Module):
        def __init__(self):
            self.embed = self.head = nnx.Param(jnp.asarray(W))

    jaxckpt.save(Tied(), tmp_path / "a")
    tree = jaxckpt.lazy(tmp_path / "a")
    for change in (mean, lambda x: x[::-1], lambda x: x.astype("f2").astype("f4")):
        jaxckpt.save(jax.tree.map(change, tree), tmp_path / "b")
        model = jaxckpt.restore(tmp_path / "b", Tied())
        assert model.embed is model.head
    signs = iter([1, -1])
    jaxckpt.save(jax.tree.map(lambda x: x[:: next(signs)], tree), tmp_path / "b")
    model = jaxckpt.restore(tmp_path / "b", Tied())
    assert (model.embed[0, 0], model.head[0, 0]) == (0, 56)


def test_it_takes_the_arguments_of_restore(tmp_path):
    jaxckpt.save({"m": {"a.0": W, "a.1": W + 1, "old": W[0], "n": np.arange(2)}}, tmp_path)
    arguments = {
        "at": "m",
        "rename": {"old": "b"},
        "mapping": {"a": From("a.{i}", "i r c -> i c r")},
        "select": "!n",
        "dtype": "bfloat16",
    }
    tree = jaxckpt.lazy(tmp_path, **arguments)
    assert_identical(jaxckpt.to_host(tree), jaxckpt.restore(tmp_path, to="numpy", **arguments))
    assert_identical(np.asarray(tree["a"][1, 2]), (W + 1)[:, 2].astype(jnp.bfloat16))


def test_a_lazy_tree_is_a_template(path, tmp_path):
    tree = jaxckpt.lazy(path)
    assert_identical(jaxckpt.restore(path, tree), jaxckpt.restore(path))
    jaxckpt.save({"params": {"w": -W}}, tmp_path / "other")
    both = jaxckpt.lazy(tmp_path / "other", tree, select="params")
    expected = {"params": {"w": jnp.asarray(-W)}, "key": jax.random.key(1)}
    assert_identical(jaxckpt.to_device(both), expected)


def test_a_saved_number_fills_an_array_of_the_template(tmp_path):
    jaxckpt.save({"step": 7}, tmp_path)
    step = jaxckpt.lazy(tmp_path, {"step": jnp.int32(0)})["step"]
    assert (step.dtype, int(step), float(step), bool(step)) == (np.int32, 7, 7.0, True)


def test_a_registered_type_holds_lazy_arrays(tmp_path):
    @dataclasses.dataclass
    class Box:
        content: object

    jaxckpt.register(Box, encode=lambda box: box.content, decode=Box, name="tests.lazy.Box")
    jaxckpt.save([Box(jnp.asarray(W))], tmp_path / "a")
    jaxckpt.save(jaxckpt.lazy(tmp_path / "a"), tmp_path / "b")
    assert_identical(jaxckpt.to_device(jaxckpt.lazy(tmp_path / "b"))[0].content, jnp.asarray(W))


def test_the_axes_that_remain_keep_their_places_on_the_mesh(tmp_path):
    mesh, values = make_mesh(x=2, y=4), np.arange(2 * 8 * 8, dtype="f4").reshape(2, 8, 8)
    keys = jax.random.split(jax.random.key(0), (2, 4))
    jaxckpt.save({"w": put(values, mesh, "x", None, "y"), "k": put(keys, mesh, "x", "y")}, tmp_path)
    tree = jaxckpt.lazy(tmp_path)
    for to in (None, mesh):
        one = jaxckpt.to_device(jax.tree.map(lambda x: x[1], tree), to)
        assert_shards(one["w"], values[1], NamedSharding(mesh, P(None, "y")))
        assert one["k"].sharding.spec == P("y")
        assert_identical(one["k"], keys[1])
    averaged = jaxckpt.to_device(mean(tree["w"], tree["w"]))
    assert_shards(averaged, values, NamedSharding(mesh, P("x", None, "y")))
    odd = jaxckpt.to_device(tree["w"][..., :3])
    assert_shards(odd, values[..., :3], NamedSharding(mesh, P("x")))


def test_a_template_gives_its_sharding(path):
    sharding = NamedSharding(make_mesh(x=4), P(None, "x"))
    like = {"w": jax.ShapeDtypeStruct(W.shape, W.dtype, sharding=sharding)}
    assert_shards(jaxckpt.to_device(jaxckpt.lazy(path, like, at="params"))["w"], W, sharding)


@pytest.mark.parametrize("name", ["ckpt", "ckpt.safetensors"])
@pytest.mark.parametrize("rows", [slice(5, 8), [3, 2000, 4000], slice(None, None, 1500)], ids=str)
def test_a_few_rows_read_little(tmp_path, reads, name, rows):
    values = np.random.default_rng(0).random((4096, 1024), "f4")
    jaxckpt.save({"w": values}, tmp_path / name)
    lazy = jaxckpt.lazy(tmp_path / name)["w"]
    for array in (lazy, mean(lazy, lazy)):
        reads.clear()
        assert_identical(np.asarray(array[rows]), values[rows])
        assert 0 < sum(reads) <= 3 << 18


@pytest.mark.parametrize("compress", [False, True])
def test_a_run_of_bytes_is_right_and_checked_wherever_it_meets_the_blocks(tmp_path, compress):
    values = np.random.default_rng(0).integers(0, 4, 4 * BLOCK + 100, "u1")
    jaxckpt.save(values, tmp_path, compress=compress)
    lazy = jaxckpt.lazy(tmp_path)
    edges = [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK, 4 * BLOCK, 4 * BLOCK + 1, len(values)]
    runs = [slice(start, stop) for start, stop in itertools.combinations(edges, 2)]
    for run in runs:
        assert_identical(np.asarray(lazy[run]), values[run])
    (file,) = tmp_path.glob("*.data")
    data = bytearray(file.read_bytes())
    data[len(data) * 3 // 8] ^= 1  # This lies in the second block.
    file.write_bytes(data)
    for run in runs:
        if run.start < 2 * BLOCK and run.stop > BLOCK:
            with pytest.raises(jaxckpt.CorruptError):
                np.asarray(lazy[run])
        else:
            assert_identical(np.asarray(lazy[run]), values[run])


def test_shuffled_rows_are_read_once(tmp_path, reads):
    rng = np.random.default_rng(0)
    values, order = rng.random((20_000, 512), "f4"), rng.permutation(20_000)
    jaxckpt.save({"w": values}, tmp_path)
    assert_identical(np.asarray(jaxckpt.lazy(tmp_path)["w"][order]), values[order])
    assert sum(reads) < 1.2 * values.nbytes


def test_what_is_read_is_the_callers_own(tmp_path):
    (tmp_path / "old.pkl").write_bytes(pickle.dumps({"w": W}))
    held = W.copy()
    for lazy in (jaxckpt.lazy(tmp_path / "old.pkl")["w"], jaxckpt.defer(lambda: held, like=W)):
        for array in (lazy, lazy[:4], lazy[:, ::2]):
            np.asarray(array)[...] = -1
            jaxckpt.to_host([array])[0][...] = -1
            np.array(array, "f8")[...] = -1
        assert_identical(np.asarray(lazy), W)
    on_device = jaxckpt.to_device(lazy)
    held += 1
    assert_identical(on_device, jnp.asarray(W))


def test_files_are_closed_with_the_last_array(tmp_path, monkeypatch):
    jaxckpt.save({"a": W, "b": W + 1}, tmp_path / "m.safetensors")
    closed, close = [], TreeSource.close
    monkeypatch.setattr(TreeSource, "close", lambda self: (closed.append(self), close(self)))
    row = jaxckpt.lazy(tmp_path / "m.safetensors")["a"][1]
    gc.collect()
    assert not closed
    assert_identical(np.asarray(row), W[1])
    del row
    assert closed


@pytest.mark.parametrize("name", ["ckpt", "ckpt.safetensors", "ckpt.npz"])
def test_a_tree_is_saved_over_its_own_source(tmp_path, name):
    jaxckpt.save({"a": W, "b": W + 1}, tmp_path / name)
    tree = jaxckpt.lazy(tmp_path / name)
    jaxckpt.save({"a": tree["b"][::-1], "b": mean(tree["a"], tree["b"])}, tmp_path / name)
    assert_identical(jaxckpt.restore(tmp_path / name), {"a": (W + 1)[::-1], "b": W + 0.5})


def test_a_replaced_checkpoint_ends_a_diff_at_once(path, w, tmp_path, reads):
    jaxckpt.save(W, tmp_path / "other")
    jaxckpt.save({"params": {"w": -W}}, path)
    for sides in ((w, tmp_path / "other"), (tmp_path / "other", w)):
        with pytest.raises(ReplacedError, match=r"ckpt has been replaced or deleted"):
            jaxckpt.diff(*sides)
    assert len(reads) < 10


def test_a_runs_folder_is_named_with_its_step(tmp_path):
    with jaxckpt.Run(tmp_path) as run:
        run.save(5, {"w": W})
    assert repr(jaxckpt.lazy(run)["w"]) == f"LazyArray(float32[8,8], 256 B, w in {tmp_path}/5)"


def test_every_save_in_the_background_refuses_lazy_leaves(w, tmp_path):
    state = {"real": W, "deep": {"w": w}}
    saves = [
        lambda: jaxckpt.save_async(state, tmp_path / "new"),
        lambda: jaxckpt.save_async(state, tmp_path / "new", format="orbax"),
        lambda: jaxckpt.Run(tmp_path / "run").save(1, state),
        lambda: jaxckpt.Run(tmp_path / "two", local=tmp_path / "local").save(1, state),
    ]
    for save in saves:
        with pytest.raises(UnsupportedError, match="lazy leaves") as caught:
            save()
        assert caught.value.leaves == ("deep/w",)
    assert not (tmp_path / "new").exists() and not jaxckpt.Run(tmp_path / "run").steps
    jaxckpt.save_async(state, tmp_path / "new", select="real").result()
    assert_identical(jaxckpt.restore(tmp_path / "new"), {"real": W})
    jaxckpt.save(state, tmp_path / "new", select="deep")
    assert_identical(jaxckpt.restore(tmp_path / "new"), {"deep": {"w": jnp.asarray(W)}})


@pytest.mark.parametrize("index", [8, -9, (0, 8), [1, 8], (0, 0, 0), (..., ...), [True]], ids=str)
def test_an_index_out_of_range_names_the_leaf(w, index):
    with pytest.raises(IndexError, match=r"params/w is float32\[8,8\]") as caught:
        w[index]
    assert isinstance(caught.value, MismatchError) and caught.value.leaves == ("params/w",)


@pytest.mark.parametrize(
    "index", [1.0, True, "a", [[0]], [0.5], [[0], [0, 1]], ([0], [1]), slice(0, 2, 0)], ids=str
)
def test_other_indexes_are_refused(w, index):
    with pytest.raises(UnsupportedError, match="params/w cannot be indexed"):
        w[index]


@pytest.mark.parametrize(
    "operation", [operator.add, operator.matmul, operator.pow, operator.lt, operator.eq, np.add]
)
@pytest.mark.parametrize("other", [2, W, "jax", "lazy"], ids=["number", "numpy", "jax", "lazy"])
def test_arithmetic_names_defer_on_either_side(w, operation, other):
    if isinstance(other, str):
        other = {"jax": jnp.asarray(W), "lazy": w[:]}[other]
    for pair in ((w, other), (other, w)):
        with pytest.raises(TypeError, match=r"jaxckpt\.defer"):
            operation(*pair)


def test_it_behaves_as_a_python_object(w):
    assert (w.shape, w.ndim, w.size, w.nbytes, len(w)) == ((8, 8), 2, 64, 256, 8)
    assert copy.deepcopy({"w": w})["w"] is w and w in {w} and w != "w"
    assert_identical([np.asarray(row) for row in w], list(W))
    with pytest.raises(UnsupportedError, match="cannot be pickled"):
        pickle.dumps(w)
    with pytest.raises(UnsupportedError, match="not one number"):
        bool(w)
    assert jax.eval_shape(lambda x: x.T[0], w).shape == (8,)


def test_astype_truncates_as_numpy_does(tmp_path):
    values = np.array([-1.75, 0.0, 0.5, 126.9], jnp.bfloat16)
    jaxckpt.save(values, tmp_path)
    for dtype in ("i1", bool, "c8", "f2", jnp.float8_e4m3fn):
        assert_identical(np.asarray(jaxckpt.lazy(tmp_path).astype(dtype)), values.astype(dtype))


@pytest.mark.parametrize("value", [-np.inf, np.inf, np.nan])
def test_astype_makes_no_integer_of_what_is_no_number(tmp_path, value):
    jaxckpt.save(np.array([value], "f2"), tmp_path)
    with pytest.raises(MismatchError, match="do not fit int32"):
        np.asarray(jaxckpt.lazy(tmp_path).astype("i4"))


def test_transfer_reads_lazy_leaves_on_either_side(path, w):
    assert_identical(jaxckpt.transfer(jaxckpt.lazy(path)), jaxckpt.restore(path))
    padded = jaxckpt.transfer([w[:2]], [jnp.asarray(-W)], allow_resize="**")
    assert_identical(padded, [jnp.concatenate([W[:2], -W[2:]])])
    filled = jaxckpt.transfer([jnp.asarray(-W[:2])], [w], allow_resize="**")
    assert_identical(filled, [jnp.concatenate([-W[:2], W[2:]])])
    table = {"both": From("{i}", "i r c -> i c r")}
    mixed = jaxckpt.transfer([w, jnp.asarray(-W)], mapping=table)
    assert_identical(mixed, {"both": jnp.stack([W.T, -W.T])})


def test_many_leaves_in_a_bucket_are_read_together(monkeypatch):
    with DistantServer(Link(0, 1e12, 1e12)) as server:
        use_variables(monkeypatch, settings(server.server_port))
        for step in range(3):
            jaxckpt.save([W + step + leaf for leaf in range(100)], f"s3://bucket/{step}")
        steps = [jaxckpt.lazy(f"s3://bucket/{step}") for step in range(3)]
        for combine in (mean, lambda *xs: jaxckpt.defer(lambda _, b, __: b, *xs, like=W)):
            server.log.clear()
            found = jaxckpt.to_host(jax.tree.map(combine, *steps))
            assert_identical(found, [W + 1 + leaf for leaf in range(100)])
            assert len(server.log) == 3


@pytest.mark.slow
def test_two_hosts_share_the_work_and_refuse_different_leaves(tmp_path):
    run_hosts(
        2,
        "import sys, tests.hosts.lazy_trees as job; job.main(RANK, sys.argv[1])",
        tmp_path,
        devices=2,
    )
