"""Each kind of leaf, and each way between devices, against `save` followed by `restore`."""

import collections
import logging
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt import CheckpointWarning, From, MismatchError, UnsupportedError, transfer
from tests.api.transferring.comparing import (
    any_bits,
    assert_apart,
    assert_as_restored,
    check,
    implicit_guard,
    mesh_of,
    off_the_host,
    on,
    through_a_file,
)
from tests.trees import assert_identical

EXPLICIT = AxisType.Explicit
DTYPES = ["float32", "bfloat16", "float8_e5m2", "float4_e2m1fn", "int4", "bool", "complex64"]
WAYS = {
    "nothing changes": (on(mesh_of(range(4)), "x"), None),
    "the same devices": (on(mesh_of(range(4)), "x"), on(mesh_of(range(4)), None, "x")),
    "disjoint": (on(mesh_of(range(4)), "x"), on(mesh_of(range(4, 8), (2, 2), "ab"), "b", "a")),
    "disjoint, alike": (on(mesh_of(range(4)), "x"), on(mesh_of(range(4, 8)), "x")),
    "another order": (on(mesh_of(range(4)), "x"), on(mesh_of([3, 1, 0, 2]), None, "x")),
    "overlapping": (on(mesh_of(range(4)), "x"), on(mesh_of([0, 1, 6, 7]), "x")),
    "to more": (on(mesh_of(range(2)), "x"), on(mesh_of(range(2, 8)), None, "x")),
    "to fewer": (on(mesh_of(range(6)), None, "x"), on(mesh_of([6, 7]), "x")),
    "three to four": (on(mesh_of(range(3)), None, "x"), on(mesh_of(range(4, 8)), "x")),
    "from one": (jax.devices()[5], on(mesh_of(range(4)), "x")),
    "from none": (None, on(mesh_of(range(4)))),
    "to one": (on(mesh_of(range(4)), "x"), jax.devices()[1]),
    "explicit": (
        on(mesh_of(range(4), (2, 2), "ab", EXPLICIT), "a", "b"),
        on(mesh_of(range(4), kind=EXPLICIT), None, "x"),
    ),
    "explicit to auto": (on(mesh_of(range(4), kind=EXPLICIT), "x"), mesh_of([7, 6])),
    "auto to explicit": (on(mesh_of(range(2)), "x"), mesh_of(range(8), kind=EXPLICIT)),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("way", WAYS)
def test_every_bit_arrives(way):
    source, target = WAYS[way]
    tree = {name: jax.device_put(any_bits((8, 12), name), source) for name in DTYPES}
    tree["copy"] = jax.device_put(any_bits((8, 12), "float32"), source)
    tree["empty"] = jax.device_put(np.zeros((8, 12, 0), "float32"), source)
    tree["tied"] = tree["bfloat16"]
    tree["layers"] = [jax.device_put(any_bits((8, 12), "bfloat16", n), source) for n in range(4)]
    check(tree, to=target, mapping={"stack": From("layers.{l}", "l a b -> (l a) b", flip="b")})


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e5m2"])
def test_a_nan_keeps_its_payload_when_it_is_repeated_or_padded(dtype):
    tree = {name: jnp.asarray(any_bits((64,), dtype)) for name in "ab"}
    like = {"a": jax.ShapeDtypeStruct((3, 64), dtype), "b": jax.ShapeDtypeStruct((67,), dtype)}
    check(tree, like, mapping={"a": From("a", "n -> r n", r=3)}, allow_resize="b")


def state_on(mesh):
    weights = jax.device_put(any_bits((8, 4), "float32"), on(mesh, "x"))
    return {
        "z": weights,
        "tied": weights,
        "weak": jnp.asarray(1.5),
        "weak on mesh": jax.device_put(jnp.asarray(3), on(mesh)),
        "key": jax.random.key(1),
        "keys": jax.device_put(jax.random.split(jax.random.key(2, impl="rbg"), 4), on(mesh, "x")),
        "values": collections.OrderedDict(step=7, rate=-0.0, name="a", none=None, big=1 << 70),
    }


@pytest.mark.parametrize("to", [None, mesh_of([5, 4], kind=EXPLICIT)], ids=["stay", "move"])
def test_types_and_ties_are_those_of_a_restore(to):
    check(state_on(mesh_of(range(4))), to=to)


def test_a_template_gives_places_and_splits_ties():
    state = state_on(mesh_of(range(4)))
    like = state_on(mesh_of([7, 6])) | {"tied": jnp.zeros((8, 4))}
    check(state, like)


def test_under_a_mesh_a_spec_and_an_abstract_template_mean_that_mesh():
    tree = {"w": jax.device_put(any_bits((8, 4), "bfloat16"), on(mesh_of(range(4)), "x"))}
    for numbers in [4, 5], [7, 6]:
        with jax.set_mesh(mesh_of(numbers, kind=EXPLICIT)):
            check(tree, to=PartitionSpec(None, "x"))
            like = jax.eval_shape(lambda: jnp.zeros((8, 4), "bfloat16", out_sharding=jax.P("x")))
            got = check(tree, {"w": like})
        assert [device.id for device in got["w"].sharding.mesh.devices] == numbers


@pytest.mark.parametrize("to", [None, "numpy", mesh_of([2, 3])], ids=["stay", "numpy", "mesh"])
def test_numpy_leaves_go_where_a_restore_puts_them(to):
    tree = {"n": np.arange(4), "s": np.float32(2), "t": np.array(["a"]), "j": jnp.arange(2.0)}
    tree["key"] = jax.random.key(1)
    got = check(tree, to=to, guard=implicit_guard)
    tree["n"][0] = 9
    assert got["n"][0] == 0
    assert transfer(tree, to=to)["n"][0] == 9


def test_python_numbers_and_arrays_become_what_the_template_has():
    for step in 3, 4:
        tree = {"step": step, "count": jnp.int32(step)}
        check(tree, {"step": jnp.int32(0), "count": 0}, guard=implicit_guard)


def test_64_bits_stay_on_the_host_or_are_narrowed_with_a_warning():
    with jax.enable_x64(True):
        tree = {"w": jnp.array([0.1, 1e-40]), "n": jnp.array([1, -2])}
        check(tree, to=mesh_of([2, 3]))
    check(tree, guard=implicit_guard)
    for _ in range(2):
        with pytest.warns(CheckpointWarning, match="x64 is off"), off_the_host():
            got = transfer(tree, to=mesh_of([2, 3]))
    with pytest.warns(CheckpointWarning, match="x64 is off"):
        assert_as_restored(got, through_a_file(tree, to=mesh_of([2, 3])))


def test_one_array_is_made_of_leaves_that_lie_anywhere():
    places = [None, jax.devices()[7], on(mesh_of([2, 3], kind=EXPLICIT), "x"), on(mesh_of([1, 0]))]
    layers = [jax.device_put(any_bits((4, 2), "bfloat16", n), at) for n, at in enumerate(places)]
    options = {"mapping": {"w": "{l}"}, "to": on(mesh_of([4, 5]), None, "x")}
    check(layers, **options)
    check([*layers, any_bits((4, 2), "bfloat16")], **options, guard=implicit_guard)
    mixed = [jnp.ones(2, "bfloat16"), jnp.full(2, 0.1)]
    check(mixed, mapping={"w": "{l}"}, dtype="float16")


def test_orders_and_kinds_of_memory_are_kept_or_changed():
    sharding = on(mesh_of(range(2)), "x")
    by_column = Format(Layout((1, 0)), sharding)
    pinned = sharding.with_memory_kind("pinned_host")
    values = any_bits((4, 6), "float32")
    for place in sharding, by_column, pinned:
        got = check(jax.device_put(values, place), to=by_column)
        assert got.format.layout.major_to_minor == (1, 0)
        check(jax.device_put(values, place), to=on(mesh_of([2, 3]), "x"))
    check(jax.device_put(values, sharding), to=pinned)
    reduced = NamedSharding(mesh_of(range(2), kind=EXPLICIT), PartitionSpec(reduced={"x"}))
    check(check(jax.device_put(values, sharding), to=reduced))


class Tied(nnx.Module):
    def __init__(self, seed):
        self.embed = nnx.Embed(8, 4, rngs=nnx.Rngs(seed))
        self.head = self.embed.embedding
        self.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(seed))


def test_an_nnx_module_and_its_state_arrive_with_their_sharing():
    like = Tied(0)
    before = np.array(like.head[...])
    for seed in 1, 2:
        model = Tied(seed)
        got = check(model, like, to=mesh_of([2, 3]))
        assert got.head is got.embed.embedding
        check(nnx.state(model), to=mesh_of([2, 3]))
    np.testing.assert_array_equal(like.head[...], before)

    model.head = nnx.Param(model.head[...] + 1)
    got = check(model, like)
    assert got.head is not got.embed.embedding


@pytest.mark.slow
def test_equinox_and_optax_states_arrive():
    model = eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0))
    state = (model, optax.adam(0.1).init(eqx.filter(model, eqx.is_array)))
    check(state, state, to=mesh_of([2, 3]))


def test_wrappers_and_references_are_restored_each_time():
    ours = np.random.default_rng(0)
    theirs = np.random.default_rng(1)
    like = [jaxckpt.Stateful(theirs), jaxckpt.Opaque([]), jaxckpt.PerProcess(0)]
    like.append(jax.new_ref(jnp.zeros(2)))
    for step in 1, 2:
        tree = [jaxckpt.Stateful(ours), jaxckpt.Opaque([step, jnp.ones(step)])]
        tree += [jaxckpt.PerProcess(step), jax.new_ref(jnp.full(2, step, "float32"))]
        got = transfer(tree, like)
        assert theirs.random() == ours.random()
        assert_identical(got[1].value, [step, jnp.ones(step)])
        assert got[2].value == step
        assert got[3][...].tolist() == [step, step]


def test_either_side_may_be_donated():
    tree = {"w": jnp.arange(4.0), "frozen": jnp.ones(2)}
    double = jax.jit(lambda tree: jax.tree.map(lambda x: 2 * x, tree), donate_argnums=0)
    got = transfer(tree, tree, select="w")
    assert_apart(got, tree)
    double(got)
    got = transfer(tree, tree, select="w")
    double(tree)
    assert_identical(got, {"w": jnp.arange(4.0), "frozen": jnp.ones(2)})


def test_leaves_are_chosen_as_in_a_restore():
    tree = {"params": {"old": jnp.ones(2), "extra": jnp.ones(1), "b": jnp.ones(3)}, "step": 1}
    like = {"new": jnp.zeros(2), "lacking": jnp.zeros(1), "b": jnp.zeros(3)}
    options = {"rename": {"old": "new"}, "allow_missing": "lacking", "allow_extra": "extra"}
    got = check(tree, like, at="params", select="!b", **options)
    assert got["lacking"] is like["lacking"]


def test_a_vocabulary_grows_into_its_shards_and_is_logged(caplog):
    tree = {"embed": jax.device_put(any_bits((5, 4), "bfloat16"), on(mesh_of([0, 1]), None, "x"))}
    tree["keys"] = jax.random.split(jax.random.key(0), 2)
    like = {"embed": jax.device_put(any_bits((8, 3), "bfloat16", 1), on(mesh_of(range(4, 8)), "x"))}
    like["keys"] = jax.random.split(jax.random.key(1), 3)
    check(tree, like, allow_resize="**")
    with caplog.at_level(logging.INFO, "jaxckpt"):
        transfer(tree, like, allow_resize="**")
    assert "The tree has embed as bfloat16[5,4], resized to bfloat16[8,3]" in caplog.text
    on_host = {"embed": np.asarray(tree["embed"])}
    check(on_host, {"embed": like["embed"]}, allow_resize="embed", guard=implicit_guard)


def test_a_value_that_is_cut_off_or_not_selected_cannot_overflow():
    tree = {"w": jnp.array([1.0, 1e6])}
    check(tree, {"w": jnp.zeros(1, "float16")}, allow_resize="w", dtype="like")
    check(tree, mapping={"{a,b}": From("w", "n -> n", n=(1, 1))}, select="a", dtype="float16")


def deleted():
    array = jnp.ones(2)
    array.delete()
    return array


W = {"w": jnp.array([1.0, 2.0, 3.0, 1e6])}
REPEAT = {"w": From("kv", "h -> (h r)", r=2)}
SLIPS = {
    "shape": (W, {"w": jnp.ones(3)}, {}),
    "rank": (W, {"w": jnp.ones((4, 1))}, {"allow_resize": "w"}),
    "extra": (W | {"step": 3}, W, {}),
    "number": ({"step": 300}, {"step": jnp.int8(0)}, {}),
    "at": (W, None, {"at": "v"}),
    "dtype": (W, None, {"dtype": "int8"}),
    "to": (W, None, {"to": on(mesh_of(range(3)), "x")}),
    "table": (W, None, {"mapping": {"a": "v"}}),
    "object": ({"a": object()}, None, {}),
    "deleted": ({"a": [deleted()]}, None, {}),
    "deleted template": ({"a": jnp.ones(1)}, {"a": deleted()}, {"allow_resize": "a"}),
    "overflow": (W, None, {"dtype": "float16"}),
    "bfloat16": ({"w": jnp.array([3.4e38])}, None, {"dtype": "bfloat16"}),
    "integer": ({"n": jnp.array([-1])}, {"n": jnp.zeros(1, "uint8")}, {"dtype": "like"}),
    "copies": (W, None, {"mapping": REPEAT, "backwards": True}),
    "copies on the host": ({"w": np.arange(4)}, None, {"mapping": REPEAT, "backwards": True}),
    "ties": (W | {"v": jnp.ones(4)}, None, {"mapping": {"v": "t", "w": "t"}, "backwards": True}),
    "via overflows": (W, None, {"mapping": {"w": From("w", via=(abs, abs))}, "dtype": "float16"}),
    "via mixes": ({"w": jnp.ones(4)}, None, {"mapping": {"w": From("w", via=(jnp.cumsum, abs))}}),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_an_error_is_that_of_a_save_or_a_restore(slip):
    tree, like, options = SLIPS[slip]
    with pytest.raises((MismatchError, UnsupportedError)) as expected:
        through_a_file(tree, like, **options)
    for _ in range(2):
        with pytest.raises(type(expected.value)) as got, implicit_guard():
            transfer(tree, like, **options)
        assert re.sub(r"^.*?/ckpt: ", "", str(expected.value)) == str(got.value).removeprefix(
            "transfer takes only what save does, and "
        )
        assert got.value.leaves == expected.value.leaves


def test_values_are_checked_at_each_call():
    mesh = mesh_of(range(4))
    options = {"mapping": REPEAT, "backwards": True, "dtype": "float16", "to": mesh_of([4, 5])}

    def call(*values):
        tree = {"w": jax.device_put(np.array(values, "float32"), on(mesh, "x"))}
        with off_the_host():
            return transfer(tree, **options)

    assert call(1, 1, 2, 2.0001)["kv"].tolist() == [1, 2]
    with pytest.raises(MismatchError, match="the copies along r differ in w"):
        call(1, 1, 2, 3)
    with pytest.raises(MismatchError, match="outside the range of float16"):
        call(1, 1, 1e6, 1e6)
    with pytest.warns(CheckpointWarning, match="kv: most values are too small for float16"):
        call(0, 0, 1e-20, 1e-20)


def test_via_gets_wide_jax_arrays_and_is_rounded_once():
    seen = []

    def shifted(values):
        seen.append((isinstance(values, jax.Array), values.dtype.name))
        return values * 3 + 1 / 512

    tree = {"a": jnp.arange(4, dtype="bfloat16"), "b": np.arange(4, dtype="float32")}
    table = {name: From(name, via=(shifted, abs)) for name in tree}
    with implicit_guard():
        got = transfer(tree, mapping=table, dtype="float32")
    assert set(seen) == {(True, "float32")}
    for name in tree:
        np.testing.assert_array_equal(got[name], np.arange(4) * 3 + 1 / 512)


def test_via_keeps_integers_exact():
    table = {"n": From("n", via=(lambda x: x + 1, lambda x: x - 1))}
    check({"n": jnp.array([2**30 + 1])}, mapping=table)
    with pytest.raises(MismatchError, match="via would round n"):
        transfer(
            {"n": jnp.array([1], "int8")}, mapping={"n": From("n", via=(lambda x: x * 1e8,) * 2)}
        )


def test_a_template_may_be_traced_and_a_tree_may_not():
    grow = jax.jit(lambda like: transfer(W, like, allow_resize="w"))
    assert grow({"w": jnp.full(5, 7.0)})["w"].tolist() == [1, 2, 3, 1e6, 7]
    with pytest.raises(UnsupportedError, match="w cannot be stored: it is being traced"):
        jax.jit(transfer)(W)


def test_the_watch_on_the_host_notices_a_plain_device_put():
    source, target = WAYS["disjoint"]
    array = jax.device_put(np.ones((8, 12), "float32"), source)
    with pytest.raises(AssertionError, match="has gone to the host"), off_the_host():
        jax.device_put(array, target)
