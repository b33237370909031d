"""A forward pass is an ordinary JAX function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from tests.legacy.forward.comparing import assert_close, forward

MODELS = [
    ("pylearn2-conv-cudnn", "model.pkl"),
    ("lasagne-bn-gpu", "model.pkl"),
    ("chainer-sequential-cupy", "model.pkl"),
    ("theano-tutorial-gpu", "model.pkl"),
    ("cudamat-lstm", "lstm_classifier_20150101000000.h5"),
]


@pytest.fixture(params=MODELS, ids=lambda names: names[0])
def saved(request, case):
    model, expected = case(*request.param)
    return forward(model), model.params, expected["x"][:4], expected["y"][:4]


@pytest.mark.system
def test_gradient_agrees_with_a_finite_difference(saved):
    fn, params, x, _ = saved
    random = np.random.default_rng(0)
    with jax.enable_x64(True):
        params = jax.tree.map(np.float64, params)
        direction = jax.tree.map(lambda leaf: random.normal(size=leaf.shape), params)
        loss = jax.jit(jax.value_and_grad(lambda params: jnp.sum(fn(params, x) ** 2)))
        # A Theano graph computes in the float32 that it declares, and has no kinks here.
        step = 1e-6 if loss(params)[0].dtype == np.float64 else 1e-2
        up, down = (
            loss(jax.tree.map(lambda p, d, size=size: p + size * d, params, direction))[0]
            for size in (step, -step)
        )
        slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, loss(params)[1], direction)))
        assert abs(slope) > 1e-3
        assert slope == pytest.approx(float(up - down) / (2 * step), rel=1e-2)


@pytest.mark.sampled(1)
def test_it_maps_over_batches_and_over_parameters(saved):
    fn, params, x, y = saved
    twice = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), params)
    assert_close(jax.jit(jax.vmap(fn))(twice, np.stack([x[:2], x[2:]])), np.stack([y[:2], y[2:]]))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.sampled(1)
def test_it_runs_on_a_mesh_and_keeps_the_batch_split(saved, kind):
    fn, params, x, y = saved
    mesh = jax.make_mesh((4, 2), ("data", "model"), axis_types=(kind, kind))
    x = jax.device_put(x, NamedSharding(mesh, P("data")))
    result = jax.jit(fn)(jaxckpt.to_device(params, mesh), x)
    assert_close(result, y)
    assert len(result.addressable_shards[0].data) == 1


@pytest.mark.slow
def test_predict_runs_it_over_a_mesh(case):
    model, expected = case("pylearn2-conv-cudnn")
    mesh = jax.make_mesh((2,), ("data",))
    y = jaxckpt.predict(
        lambda x: model.apply(model.params, x), expected["x"], batch_size=3, to=mesh
    )
    assert_close(y, expected["y"])
