"""What a deferred function gets, how often it runs, and what is made of its result."""

import os
import subprocess
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt import From, MismatchError, defer
from jaxckpt.native import plan
from jaxckpt.sources.expressions import evaluation
from tests.devices.meshes import make_mesh
from tests.trees import assert_identical

W = np.arange(64, dtype="f4").reshape(8, 8)


@pytest.fixture
def lazy(tmp_path_factory):
    def saved_and_opened(tree):
        jaxckpt.save(tree, path := tmp_path_factory.mktemp("saved"))
        return jaxckpt.lazy(path)

    return saved_and_opened


def mean(*leaves, **options):
    return defer(lambda *xs: sum(xs) / len(xs), *leaves, elementwise=True, **options)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, jnp.float8_e4m3fn])
def test_narrow_floats_are_widened_and_rounded_once(lazy, dtype):
    steps = list((np.random.default_rng(0).random((7, 500)) * 400).astype(dtype))
    exact = sum(step.astype("f4") for step in steps) / 7
    assert_identical(np.asarray(mean(*lazy(steps))), exact.astype(dtype))
    assert_identical(np.asarray(mean(*lazy(steps), like=exact)), exact)


def test_the_dtype_is_that_of_the_first_floating_array_unless_the_result_is_no_float(lazy):
    ints, half, single = lazy([W.astype("i4"), W.astype(jnp.bfloat16), W])
    cases = [
        (lambda *xs: sum(xs), [ints, half, single], (3 * W).astype(jnp.bfloat16)),
        (lambda a, x: a * x, [np.float64(0.5), single], W / 2),
        (lambda x: x / 2, [ints], W / 2),
        (lambda x: x > 5, [half], W > 5),
        (lambda x: x.astype("i1"), [half], W.astype("i1")),
        (lambda x: x * 1j, [half], W * 1j),
        (lambda x: x + 2**24 + 1, [ints], W.astype("i4") + 2**24 + 1),
    ]
    for function, arguments, expected in cases:
        assert_identical(np.asarray(defer(function, *arguments, elementwise=True)), expected)


@pytest.mark.parametrize("elementwise", [False, True])
@pytest.mark.parametrize("values", [np.array([1 + 2.0**-40, 2]), np.array([2**53 + 1, 2])], ids=str)
def test_64_bits_are_never_narrowed(lazy, values, elementwise):
    for options in ({}, {"like": values}):
        result = defer(jnp.add, lazy(values), values, elementwise=elementwise, **options)
        assert_identical(np.asarray(result), 2 * values)
    assert float(mean(0.1, 0.1)) == 0.1


@pytest.mark.parametrize(
    "values", [np.int32([10**9]), np.int8([100, -120]), np.uint8([200])], ids=str
)
def test_a_mean_of_integers_does_not_wrap(lazy, values):
    assert_identical(np.asarray(mean(*[lazy(values)] * 3)), values.astype("f4"))


def test_integers_keep_their_width_for_a_function_of_bits(lazy):
    low_halves = defer(lambda x: (x << 4 >> 4) * 0.5, lazy(np.int8([0x1F, 2])), elementwise=True)
    assert np.asarray(low_halves).tolist() == [-0.5, 1]


def test_a_numpy_number_is_only_a_number(lazy):
    def noisy(x, scale):
        return scale * x + jax.random.normal(jax.random.key(0), x.shape)

    assert defer(jnp.multiply, lazy(W.astype(jnp.bfloat16)), np.sqrt(2)).dtype == jnp.bfloat16
    assert_identical(np.asarray(defer(noisy, lazy(W), np.sqrt(4))), np.asarray(noisy(W, 2.0)))


def test_a_donated_argument_names_the_leaf(lazy):
    real = jnp.asarray(W)
    tree = {"sum": defer(jnp.add, lazy(W), real)}
    real.delete()
    with pytest.raises(jaxckpt.UnsupportedError, match="sum is computed from a real array"):
        jaxckpt.to_host(tree)


@pytest.mark.parametrize("index", [3, (slice(None), 3), (3, 3), slice(2, 4)], ids=str)
@pytest.mark.parametrize(
    "function", [lambda x: x - x.mean(0), lambda x: x - x.mean(), lambda x: x / x.max()]
)
def test_what_is_not_elementwise_is_noticed_in_any_region(lazy, function, index):
    with pytest.raises(MismatchError, match="not elementwise"):
        np.asarray(defer(function, lazy(W - 27), elementwise=True)[index])


def test_a_traced_function_means_what_it_does_in_jax(lazy):
    ones = lazy(np.ones(1024, jnp.bfloat16))
    assert float(defer(lambda x: x.at[0].set(1025).mean(), ones)) == 2


def test_it_reads_alike_under_a_mesh_a_guard_and_a_trace(lazy):
    w = lazy(W)
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit, x=2)):
        with jax.transfer_guard("disallow"):
            found = np.asarray(defer(lambda x: x.T + jnp.ones(8), w))
        traced = jax.jit(lambda: jaxckpt.to_device(defer(jnp.transpose, w)) + 1)()
    assert_identical([found, np.asarray(traced)], [W.T + 1, W.T + 1])


def test_a_function_that_adds_noise_is_elementwise(lazy):
    rng = np.random.default_rng(0)
    noisy = defer(lambda x: x + rng.random(x.shape), lazy(W), elementwise=True, like=W)
    assert_identical(np.floor(np.asarray(noisy)), W)


@pytest.mark.parametrize("options", [{"elementwise": True}, {}], ids=str)
def test_a_chain_may_be_longer_than_pythons_stack(lazy, options):
    total = one = lazy(np.ones(3, "f4"))
    for _ in range(1200):
        total = defer(np.add, total, one, like=one, **options)
    assert_identical(np.asarray(total[1:]), np.full(2, 1201, "f4"))


def test_an_input_that_is_used_twice_at_each_level_is_made_once(lazy):
    total = lazy(np.ones(3))
    for level in range(40):
        total = defer(np.add, total, total, like=total, elementwise=level < 20)
    assert_identical(np.asarray(total), np.full(3, 2.0**40))


@pytest.mark.parametrize("use", ["save", "export", "mapping", "shards", "diff", "layers"])
def test_a_whole_function_runs_once_for_each_leaf(lazy, tmp_path, monkeypatch, use):
    monkeypatch.setattr(plan, "PIECE", 1 << 16)
    monkeypatch.setattr(plan, "FILE", 3 << 16)
    values = {name: np.full((8, 1 << 13), ord(name), "f4") for name in "abcd"}
    calls = []

    def negated(x, name):
        calls.append(name)
        return -x

    tree = {name: defer(negated, x, name, like=x) for name, x in lazy(values).items()}
    expected = {name: -x for name, x in values.items()}
    if use == "shards":
        tree = jaxckpt.to_device(tree, NamedSharding(make_mesh(x=8), P("x")))
    elif use != "diff":
        if use == "layers":
            tree, expected = ({k: list(x) for k, x in one.items()} for one in (tree, expected))
        table = {"a": From("t", "c r -> r c")} if use == "mapping" else None
        path = tmp_path / ("out.npz" if use == "export" else "out")
        jaxckpt.save(tree, path, mapping=table)
        tree = jaxckpt.restore(path, mapping=table)
    assert not jaxckpt.diff(tree, expected)
    assert sorted(calls) == list("abcd")


@pytest.mark.parametrize(
    "kind", ["elementwise", "whole", "part of a whole", "stacked parts", "every 50th row"]
)
def test_memory_does_not_grow_with_the_tree(lazy, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(evaluation, "_JOB_BYTES", 1 << 20)
    monkeypatch.setattr(evaluation, "_SMALLEST_SLAB", 1 << 16)
    monkeypatch.setattr(evaluation, "_KEPT_BYTES", 1 << 20)
    monkeypatch.setattr(evaluation, "_WORKERS", 2)
    monkeypatch.setattr(plan, "FILE", 1 << 20)
    leaves = lazy([np.full((1024, 256), leaf, "f4") for leaf in range(96)])
    tree = {
        "elementwise": lambda: mean(*leaves),
        "whole": lambda: [defer(np.negative, x, like=x) for x in leaves],
        "part of a whole": lambda: [defer(np.negative, x, like=x)[0] for x in leaves],
        "stacked parts": lambda: defer(
            np.stack, [defer(np.negative, x, like=x)[0] for x in leaves], like=leaves[0][:96]
        ),
        "every 50th row": lambda: [x[::50] for x in leaves],
    }[kind]()
    tracemalloc.start()
    try:
        jaxckpt.save(tree, tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 48 << 20  # The inputs are twice that.


def fails(x):
    raise ZeroDivisionError


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
@pytest.mark.parametrize(
    ("function", "elementwise", "error"),
    [
        (lambda x: x[:2], False, MismatchError),
        (lambda x: x[0], False, MismatchError),
        (lambda x: None, False, MismatchError),
        (lambda x: x * 1j, False, MismatchError),
        (lambda x: x.astype("f8") * 1e300, False, MismatchError),
        (lambda x: x.sum(), True, MismatchError),
        (lambda x: x - x.mean(), True, MismatchError),
        (lambda x: x.cumsum(0), True, MismatchError),
        (fails, False, ZeroDivisionError),
        (fails, True, ZeroDivisionError),
    ],
)
def test_a_bad_result_names_its_leaf_and_leaves_the_destination(
    lazy, tmp_path, name, function, elementwise, error
):
    jaxckpt.save({"old": W}, tmp_path / name)
    before = sorted(tmp_path.rglob("*"))
    w = lazy({"w": W})["w"]
    tree = {"good": mean(w, w), "new": {"bad": defer(function, w, elementwise=elementwise, like=W)}}
    with pytest.raises(error, match="new/bad"):
        jaxckpt.save(tree, tmp_path / name)
    assert_identical(jaxckpt.restore(tmp_path / name), {"old": W})
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("other", [W[0], W[:, :1], W[0, 0]], ids=np.shape)
def test_elementwise_does_not_broadcast_leaves(lazy, other):
    with pytest.raises(MismatchError, match="one shape") as caught:
        mean(lazy({"w": W})["w"], lazy({"v": other})["v"])
    assert caught.value.leaves == ("w", "v")


@pytest.mark.old_libraries
@pytest.mark.download
def test_a_lora_merge_equals_pefts(tmp_path, repository):
    script = repository / "tests/lazy/write_lora.py"
    subprocess.run([os.environ["JAXCKPT_TORCH_PYTHON"], script, tmp_path], check=True)
    weights, adapter = (jaxckpt.lazy(tmp_path / name) for name in ("base", "adapter"))
    adapted = [name for name in adapter if name.endswith(".lora_A.weight")]
    assert len(adapted) == 18
    for name in adapted:
        target = name.removeprefix("base_model.model.").replace(".lora_A", "")
        a, b = adapter[name], adapter[name.replace("lora_A", "lora_B")]
        weights[target] = defer(lambda w, a, b: w + 12 / 8 * (b @ a).T, weights[target], a, b)
    jaxckpt.save(weights, tmp_path / "ours.safetensors")
    assert len(jaxckpt.diff(tmp_path / "base", tmp_path / "merged", atol=1e-2).changes) == 18
    assert not jaxckpt.diff(tmp_path / "ours.safetensors", tmp_path / "merged", atol=1e-6)
