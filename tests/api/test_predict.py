import functools
from typing import NamedTuple

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

from jaxckpt.api.predict import predict
from jaxckpt.errors import MismatchError, NotFoundError, UnsupportedError

X = np.arange(33, dtype=np.float32).reshape(11, 3)
Y = np.arange(11, dtype=np.int32)


class Pair(NamedTuple):
    total: np.ndarray
    rest: dict


class Dataset:
    """Like many datasets, it never raises IndexError."""

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index % len(X)], int(Y[index % len(X)])


@pytest.mark.parametrize(
    ("batch_size", "sizes"), [(1, [1]), (4, [4, 3]), (11, [11]), (10**9, [11])]
)
def test_it_compiles_once_for_each_size_and_returns_every_row(batch_size, sizes):
    traced = []

    def double(x):
        traced.append(x.shape)
        return 2 * x

    result = predict(double, X, batch_size=batch_size)
    assert type(result) is np.ndarray
    assert_array_equal(result, 2 * X, strict=True)
    assert traced == [(size, 3) for size in sizes]


def test_the_output_keeps_its_structure():
    result = predict(
        lambda batch: Pair(batch["x"].sum(1), {"y": [batch["y"]], "none": None}),
        {"x": X, "y": jnp.asarray(Y)},
        batch_size=4,
    )
    assert isinstance(result, Pair)
    assert_array_equal(result.total, X.sum(1))
    assert_array_equal(result.rest["y"][0], Y)
    assert result.rest["none"] is None


@pytest.mark.parametrize(
    "data",
    [
        lambda: (X, Y),
        lambda: (X.tolist(), Y.tolist()),
        lambda: list(zip(X, Y, strict=True)),
        lambda: zip(X.tolist(), Y.tolist(), strict=True),
        Dataset,
    ],
    ids=["arrays", "lists", "examples", "iterator", "dataset"],
)
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: x[:, 0] + y,
        lambda pair, unused=None: pair[0][:, 0] + pair[1],
        functools.partial(lambda scale, *pair: scale * pair[0][:, 0] + pair[1], 1),
    ],
    ids=["two arguments", "one argument", "any number"],
)
@pytest.mark.sampled(6)
def test_every_kind_of_data_gives_the_same(data, fn):
    assert_array_equal(predict(fn, data(), batch_size=4), X[:, 0] + Y)


def test_arrays_on_disk_are_read_batch_by_batch(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"] = X
        assert_array_equal(predict(lambda batch: -batch["x"], file, batch_size=4), -X)


def test_a_generator_may_reuse_its_buffer():
    def examples():
        buffer = np.empty(3, np.float32)
        for row in X:
            buffer[:] = row
            yield buffer

    assert_array_equal(predict(jnp.negative, examples(), batch_size=4), -X)


def test_preprocess_and_postprocess_are_plain_python():
    seen = []

    def name(values):
        seen.append(len(values))
        return [f"#{value}" for value in values]

    outputs, inputs = predict(
        lambda x: x + 1,
        ["a", "bb", "ccc"],
        batch_size=2,
        preprocess=lambda words: [len(word) for word in words],
        postprocess=name,
        keep_inputs=True,
    )
    assert outputs.tolist() == ["#2", "#3", "#4"]
    assert inputs.tolist() == [1, 2, 3]
    assert seen == [2, 1]


def centred(x):
    return x - x.mean(0) + len(x)


def plain_loop(fn, data, size):
    return np.concatenate([fn(data[start : start + size]) for start in range(0, len(data), size)])


@pytest.mark.parametrize("kind", [None, AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("size", [6, 8])
@pytest.mark.sampled(2)
def test_batch_statistics_are_those_of_the_plain_loop(kind, size):
    mesh = kind and jax.make_mesh((2, 4), ("a", "b"), axis_types=(kind, kind))
    result = predict(centred, X**2, batch_size=size, to=mesh)
    np.testing.assert_allclose(result, plain_loop(centred, X**2, size), atol=1e-3)


def test_a_batch_after_a_larger_one_keeps_its_own_size():
    def without_first_rows(x):
        return x[x[:, 0] != 12]

    result = predict(centred, X[:8], batch_size=4, preprocess=without_first_rows)
    assert_array_equal(result, np.concatenate([centred(X[:4]), centred(X[5:8])]))


@pytest.mark.parametrize("form", [np.asarray, np.float64, jnp.asarray])
def test_the_last_batch_makes_no_second_copy_of_the_weights(monkeypatch, form):
    first, second = form(np.eye(3, dtype="f4")), form(np.full((3, 3), 2, "f4"))
    shapes, device_put = [], jax.device_put

    def recording(value, *where):
        shapes.append(value.shape)
        return device_put(value, *where)

    monkeypatch.setattr(jax, "device_put", recording)
    result = predict(lambda x: x @ first @ second, X, batch_size=6, to="cpu:1")
    assert_array_equal(result, X @ np.full((3, 3), 2))
    assert shapes.count((3, 3)) == 2


def test_new_weights_are_used_by_the_next_call():
    def scale(x):
        return weight * x

    for weight in (2, 3):
        assert_array_equal(predict(scale, X), weight * X)


def test_weights_are_not_compiled_into_the_program(monkeypatch):
    weights, programs, jit = np.full((3, 3), 0.125, np.float32), [], jax.jit

    def recording_jit(fn):
        def call(*arguments):
            programs.append(jit(fn).lower(*arguments).as_text())
            return jit(fn)(*arguments)

        return call

    monkeypatch.setattr(jax, "jit", recording_jit)
    assert_array_equal(predict(lambda x: x @ weights, X), X @ weights)
    assert "dot_general" in programs[0]
    assert "constant" not in programs[0]


@pytest.mark.parametrize("target", [None, "cpu:2", "mesh"])
@pytest.mark.parametrize("home", ["host", "cpu:1", "mesh"])
@pytest.mark.sampled(3)
def test_weights_follow_the_batches(home, target):
    mesh = jax.make_mesh((2,), ("a",), axis_types=(AxisType.Auto,))
    places = {"cpu:1": jax.devices("cpu")[1], "mesh": NamedSharding(mesh, P(None, "a"))}
    matrix = np.arange(6, dtype=np.float32).reshape(3, 2)
    weights = matrix if home == "host" else jax.device_put(matrix, places[home])
    to = mesh if target == "mesh" else target
    assert_array_equal(predict(lambda x: x @ weights, X, batch_size=4, to=to), X @ matrix)


def test_a_function_may_close_over_random_keys_and_be_compiled_already():
    keys = jax.random.split(jax.random.key(0))
    noise = jax.random.normal(keys[1], (3,))
    add = jax.jit(lambda x, keys: x + jax.random.normal(keys[1], (3,)))
    np.testing.assert_allclose(predict(lambda x: add(x, keys), X), X + noise, atol=1e-5)


def test_batches_may_be_padded_to_different_widths():
    def trim(x):
        return x[:, : 1 + int(x[0, 0]) % 2]

    result = predict(lambda x: x.sum(1), X[:2], batch_size=1, preprocess=trim)
    assert result.tolist() == [0, 3 + 4]


def test_later_batches_start_before_the_first_is_fetched():
    events = []

    def note(event, batch):
        events.append(event)
        return batch

    predict(
        jnp.negative,
        X,
        batch_size=2,
        preprocess=lambda batch: note("in", batch),
        postprocess=lambda batch: note("out", batch),
    )
    assert events[:5] == ["in", "in", "in", "out", "in"]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("spec", "rows"), [(None, 1), (P("a"), 4), (P(), 8)])
@pytest.mark.sampled(2)
def test_batches_are_split_over_a_mesh(kind, spec, rows):
    mesh = jax.make_mesh((2, 4), ("a", "b"), axis_types=(kind, kind))
    weights = jax.device_put(np.eye(3, dtype=np.float32), NamedSharding(mesh, P()))
    placed = []

    def fn(x):
        jax.debug.inspect_array_sharding(x, callback=lambda s: placed.append((s, x.shape)))
        return x @ weights

    to = mesh if spec is None else NamedSharding(mesh, spec)
    assert_array_equal(predict(fn, X, batch_size=8, to=to), X)
    sharding, shape = placed[0]
    assert (len(sharding.device_set), sharding.shard_shape(shape)) == (8, (rows, 3))


@pytest.mark.parametrize(("kind", "parts"), [(AxisType.Auto, 8), (AxisType.Explicit, 4)])
def test_a_batch_that_does_not_divide_is_still_shared_out(kind, parts):
    mesh, placed = jax.make_mesh((2, 4), ("a", "b"), axis_types=(kind, kind)), []

    def fn(x):
        jax.debug.inspect_array_sharding(x, callback=placed.append)
        return -x

    assert_array_equal(predict(fn, np.arange(12), to=mesh), -np.arange(12))
    assert placed[0].shard_shape((8,)) == (8 // parts,)


def test_it_runs_on_the_device_that_is_named():
    placed = []

    def fn(x):
        jax.debug.inspect_array_sharding(x, callback=placed.append)
        return -x

    predict(fn, X, to="cpu:3")
    assert placed[0].device_set == {jax.devices("cpu")[3]}


def test_an_empty_array_gives_an_empty_output():
    assert predict(lambda x: x.reshape(len(x), -1)[:, :2], X[:0]).shape == (0, 2)


@pytest.mark.parametrize(
    ("fn", "data", "options", "error", "message"),
    [
        (jnp.negative, X, {"batch_size": 0}, MismatchError, "positive integer"),
        (jnp.negative, X, {"to": "tpu:7"}, NotFoundError, "cpu:0"),
        (jnp.negative, X, {"to": 0}, UnsupportedError, "a Mesh"),
        (jnp.negative, X, {"postprocess": np.sum}, MismatchError, "result of postprocess"),
        (jnp.negative, "data.npy", {}, UnsupportedError, "from a str"),
        (jnp.negative, [], {}, MismatchError, "no examples"),
        (jnp.negative, [X, Y], {}, MismatchError, "use a tuple"),
        (jnp.negative, {"x": X, "y": Y[:5]}, {}, MismatchError, r"y has shape \(5,\)"),
        (lambda x: {"loss": x.sum()}, X, {}, MismatchError, r"loss has shape \(\)"),
        (jnp.transpose, X, {}, MismatchError, "3 rows for a batch of 11"),
    ],
)
def test_bad_input_is_named(fn, data, options, error, message):
    with pytest.raises(error, match=message):
        predict(fn, data, **options)


def padded(examples):
    width = max(map(len, examples))
    return np.array([np.pad(example, (0, width - len(example))) for example in examples])


@pytest.mark.parametrize("form", [list, iter])
def test_collate_makes_batches_of_examples_of_any_length(form):
    examples = [list(range(length)) for length in (3, 1, 5, 2, 4)]
    totals = predict(lambda rows: rows.sum(1), form(examples), batch_size=2, collate=padded)
    assert totals.tolist() == [3, 0, 10, 1, 6]


def test_collate_gets_the_rows_of_arrays_and_examples_of_any_type():
    data = {"a": np.arange(5), "b": np.ones(5, int)}
    joined = predict(abs, data, batch_size=2, collate=lambda rows: [r["a"] + r["b"] for r in rows])
    assert joined.tolist() == [1, 2, 3, 4, 5]
    lengths = predict(abs, ["a", "bcd"], collate=lambda texts: np.array(list(map(len, texts))))
    assert lengths.tolist() == [1, 3]


def test_a_collate_that_loses_rows_or_gives_results_of_two_shapes_is_explained():
    examples = [[1], [2, 3], [4, 5, 6]]
    with pytest.raises(MismatchError, match="collate made 1 rows of 2 examples"):
        predict(abs, examples, batch_size=2, collate=lambda rows: padded(rows)[:1])
    with pytest.raises(MismatchError, match=r"shape \(2,\), and those of another \(3,\)"):
        predict(abs, examples, batch_size=2, collate=padded)
