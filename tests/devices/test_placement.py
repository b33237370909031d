"""Where arrays go, and that they enter the same `jit` again."""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt import restore
from jaxckpt.devices import placement
from tests.devices.meshes import assert_shards, counting_compilations, make_mesh, put, shardings
from tests.processes import run
from tests.trees import assert_identical

VALUES = np.arange(8 * 24, dtype="f4").reshape(8, 24)


@pytest.fixture
def saved(tmp_path):
    state = {"w": put(VALUES, make_mesh(x=2, y=4), "x", "y"), "buffer": VALUES, "n": jnp.int32(3)}
    jaxckpt.save(state, tmp_path)
    return tmp_path


@given(shardings(3), shardings(3), st.sampled_from([(8, 8, 8), (8, 24, 8), (64, 8, 520)]))
def test_any_sharding_restores_as_any_other(before, after, shape):
    values = np.arange(np.prod(shape), dtype="i4").reshape(shape)
    with tempfile.TemporaryDirectory() as folder:
        jaxckpt.save(jax.device_put(values, before), folder)
        assert_shards(restore(folder, to=after), values, after)
        assert_shards(restore(folder), values, before)


def test_saved_layout_and_kinds_return_when_nothing_is_asked(saved):
    restored = restore(saved)
    assert_shards(restored["w"], VALUES, NamedSharding(make_mesh(x=2, y=4), P("x", "y")))
    assert_identical(restored["buffer"], VALUES)
    assert not restored["n"].committed


@pytest.mark.slow
def test_many_devices_open_on_a_laptop_with_or_without_a_template(saved):
    code = """
        import sys, jax, jaxckpt, numpy as np
        abstract = jaxckpt.inspect(sys.argv[1]).tree
        for like in (None, jax.eval_shape(lambda tree: tree, abstract)):
            w = jaxckpt.restore(sys.argv[1], like)["w"]
            assert isinstance(w, jax.Array) and len(jax.devices()) == 1
            np.testing.assert_array_equal(w, np.arange(8 * 24).reshape(8, 24))
    """
    run(code, saved)


def test_state_saved_on_a_gpu_opens_without_one(tmp_path, monkeypatch):
    from jaxckpt.sources import live
    from jaxckpt.tree.outline import Layout, MeshLayout

    mesh = MeshLayout(("data",), (64,), ("Auto",), tuple(range(64)))
    layouts = iter([Layout("gpu", device=3), Layout("gpu", mesh, ("data",), 0, "pinned_host")])
    monkeypatch.setattr(live, "layout_of", lambda *_: next(layouts))
    state = jax.device_put([VALUES, np.arange(64, dtype="f4")], jax.devices()[0])
    jaxckpt.save(state, tmp_path)
    assert_identical(restore(tmp_path), state)
    assert_identical(restore(tmp_path, jax.eval_shape(lambda: state)), state)


@pytest.mark.slow
def test_numpy_starts_no_backend(saved):
    code = """
        import sys, jax, jaxckpt, numpy as np
        tree = jaxckpt.restore(sys.argv[1], to="numpy")
        jaxckpt.save(tree, sys.argv[1])
        assert all(type(leaf) is np.ndarray and leaf.flags.writeable for leaf in tree.values())
        jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
    """
    run(code, saved)


def test_replay_buffer_stays_beside_parameters_on_another_device(tmp_path):
    first, last = jax.devices("cpu")[0], jax.devices("cpu")[-1]
    state = {"params": jax.device_put(VALUES, last), "replay": jax.device_put(VALUES, first)}
    jaxckpt.save(state, tmp_path)
    assert jax.tree.map(lambda x: x.device, restore(tmp_path)) == {"params": last, "replay": first}
    placed = restore(tmp_path, to={"params": "cpu:2", "replay": "numpy"})
    assert placed["params"].device == jax.devices("cpu")[2]
    assert_identical(placed["replay"], VALUES)


def test_device_by_name_moves_every_numeric_array(saved):
    assert {leaf.device for leaf in restore(saved, to="cpu:5").values()} == {jax.devices("cpu")[5]}


def test_template_numpy_leaves_stay_numpy_under_to(saved):
    like = {"w": jnp.zeros((8, 24)), "buffer": np.zeros((8, 24), "f4"), "n": jnp.int32(0)}
    restored = restore(saved, like, to=jax.devices("cpu")[1])
    assert type(restored["buffer"]) is np.ndarray
    assert restored["w"].device == jax.devices("cpu")[1]


@pytest.mark.parametrize("name", ["tpu", "cpu:8", "nonsense!"])
def test_absent_device_lists_those_present(name, saved):
    with pytest.raises(jaxckpt.NotFoundError, match=r"cpu:0.*cpu:7"):
        restore(saved, to=name)


@pytest.mark.parametrize(
    ("axes", "spec"),
    [
        ({"y": 2, "x": 4}, P("x", "y")),
        ({"x": 8}, P("x", None)),
        ({"x": 3, "y": 2}, P(None, "y")),
        ({"data": 4}, P(None, None)),
    ],
)
def test_mesh_takes_the_saved_spec_by_axis_name(axes, spec, saved):
    mesh = make_mesh(**axes)
    restored = restore(saved, to=mesh)
    assert_shards(restored["w"], VALUES, NamedSharding(mesh, spec))
    assert_shards(restored["buffer"], VALUES, NamedSharding(mesh, P()))


def test_mesh_prefers_the_templates_spec(saved):
    like, mesh = put(VALUES, make_mesh(x=2, y=4), None, "x"), make_mesh(x=4)
    assert_shards(restore(saved, like, to=mesh, at="w"), VALUES, NamedSharding(mesh, P(None, "x")))


def test_large_replication_warns_with_the_bytes(saved, monkeypatch):
    monkeypatch.setattr(placement, "LARGE_REPLICA", VALUES.nbytes)
    with pytest.warns(UserWarning, match=f"{VALUES.nbytes} bytes"):
        restore(saved, to=make_mesh(data=4), at="w")


def test_spec_needs_a_mesh_and_must_divide(saved):
    with pytest.raises(jaxckpt.MismatchError, match="set_mesh"):
        restore(saved, to=P("x"), at="w")
    with jax.set_mesh(make_mesh(x=4)):
        assert restore(saved, to=P("x"), at="w").sharding == NamedSharding(make_mesh(x=4), P("x"))
    with jax.set_mesh(make_mesh(x=3)), pytest.raises(jaxckpt.MismatchError, match="buffer"):
        restore(saved, to=P("x"))


def test_function_sees_each_path_and_shape(saved):
    rows, seen = NamedSharding(make_mesh(x=8), P("x")), {}

    def choose(path, leaf):
        seen[path] = leaf.shape
        return rows if leaf.ndim else "numpy"

    restored = restore(saved, to=choose)
    assert seen == {"w": (8, 24), "buffer": (8, 24), "n": ()}
    assert_shards(restored["buffer"], VALUES, rows)
    assert type(restored["n"]) is np.ndarray


def test_memory_kind_returns(tmp_path):
    offloaded = NamedSharding(make_mesh(x=2), P("x"), memory_kind="pinned_host")
    jaxckpt.save(jax.device_put(VALUES, offloaded), tmp_path)
    assert restore(tmp_path).sharding == offloaded


def test_pmap_state_restores_and_enters_pmap(tmp_path):
    double = jax.pmap(lambda x: 2 * x)
    jaxckpt.save(double(VALUES), tmp_path)
    np.testing.assert_array_equal(double(restore(tmp_path)), 4 * VALUES)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("template", ["none", "concrete", "abstract"])
@pytest.mark.sampled(2)
def test_restored_state_enters_the_same_donating_jit(axis_type, steps, template, tmp_path):
    devices = np.array(jax.devices("cpu")[::-1]).reshape(2, 4)
    mesh, optimizer = Mesh(devices, ("x", "y"), axis_types=(axis_type,) * 2), optax.adam(0.1)

    def initial():
        params = {"w": put(VALUES, mesh, "x", "y"), "b": put(VALUES[0], mesh, "y")}
        key = jax.device_put(jax.random.split(jax.random.key(0), 2), NamedSharding(mesh, P("x")))
        return {"params": params, "opt": optimizer.init(params), "key": key, "t": jnp.asarray(0.0)}

    traces = []

    def update(state):
        traces.append(None)
        updates, opt = optimizer.update(state["params"], state["opt"])
        params = optax.apply_updates(state["params"], updates)
        return state | {"params": params, "opt": opt, "t": state["t"] + 1}

    step, state = jax.jit(update, donate_argnums=0), initial()
    for _ in range(steps):
        state = step(state)
    jaxckpt.save(state, tmp_path)
    like = {"none": None, "concrete": state, "abstract": jax.eval_shape(lambda s: s, state)}
    restored = restore(tmp_path, like[template])
    expected = step(state)
    traces.clear()
    with counting_compilations() as compilations:
        got = step(restored)
    assert not compilations and not traces
    assert_identical(got, expected)


def test_abstract_mesh_binds_to_the_argument_else_the_current_mesh_else_the_saved_one(saved):
    def explicit(**axes):
        return make_mesh(AxisType.Explicit, **axes)

    with jax.set_mesh(explicit(x=4, y=2)):
        like = jax.eval_shape(lambda: jnp.zeros((8, 24), out_sharding=P("y", "x")))
        assert restore(saved, like, at="w").sharding.mesh == explicit(x=4, y=2)
        assert restore(saved, like, at="w", to=explicit(x=2)).sharding.mesh == explicit(x=2)
    expected = NamedSharding(make_mesh(x=2, y=4), P("y", "x"))
    assert_shards(restore(saved, like, at="w"), VALUES, expected)


def test_thousands_of_small_leaves_return_uncommitted_under_any_jax_setting(tmp_path):
    bits = np.arange(1200 * 2, dtype="u4").reshape(-1, 2) + 0x7F800000  # Infinity, then NaNs.
    state = jax.device_put([*bits.view("f4"), VALUES])
    jaxckpt.save(state, tmp_path)
    with (
        jax.set_mesh(make_mesh(x=2)),
        jax.disable_jit(),
        jax.debug_nans(),
        jax.debug_infs(),
        jax.transfer_guard("disallow"),
    ):
        restored = restore(tmp_path)
    assert_identical(restored, state)
    assert {(leaf.committed, leaf.device) for leaf in restored} == {(False, jax.devices()[0])}
