"""Flax, Optax and Equinox states are saved as they are, with no filtering."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxckpt
from tests.trees import assert_identical

X = np.ones((2, 4), "f4")


class Stack(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs) for _ in range(2)])
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(4, 4, rngs=rngs)
        self.head.kernel = self.layers[0].kernel
        self.act = nnx.relu

    def __call__(self, x):
        for layer in self.layers:
            x = self.act(layer(x))
        return self.head(self.drop(self.norm(x)))


def nnx_state(seed):
    model = Stack(seed)
    return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}


@nnx.jit
def nnx_step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda m: (m(X) ** 2).sum())(model))


@pytest.mark.parametrize("abstract", [False, True])
@pytest.mark.sampled(1)
def test_nnx_model_and_optimizer_train_on_as_if_never_saved(abstract, tmp_path):
    state = nnx_state(0)
    nnx_step(**state)
    jaxckpt.save(state, tmp_path)
    like = nnx.eval_shape(lambda: nnx_state(1)) if abstract else nnx_state(1)
    restored = jaxckpt.restore(tmp_path, like)
    assert restored["model"].head.kernel is restored["model"].layers[0].kernel
    nnx_step(**state)
    nnx_step(**restored)
    assert_identical(jax.tree.leaves(nnx.state(restored)), jax.tree.leaves(nnx.state(state)))


def test_restoring_leaves_the_nnx_template_as_it_was(tmp_path):
    jaxckpt.save(Stack(0), tmp_path)
    template = Stack(1)
    jaxckpt.restore(tmp_path, template)
    assert_identical(template.head.kernel[...], Stack(1).head.kernel[...])


def test_variable_shared_between_two_nnx_modules_stays_shared(tmp_path):
    def make(seed):
        first, second = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed + i)) for i in range(2))
        second.kernel = first.kernel
        return [first, second]

    jaxckpt.save(make(0), tmp_path)
    first, second = jaxckpt.restore(tmp_path, make(5))
    assert first.kernel is second.kernel
    assert_identical(first.kernel[...], make(0)[0].kernel[...])


def test_nnx_state_needs_no_template(tmp_path):
    graph, state = nnx.split(Stack(0))
    jaxckpt.save(state, tmp_path)
    restored = jaxckpt.restore(tmp_path)
    assert type(restored) is nnx.State
    assert_identical(nnx.merge(graph, restored)(X), Stack(0)(X))


def test_nnx_module_without_a_template_is_a_record(tmp_path):
    jaxckpt.save(Stack(0), tmp_path)
    restored = jaxckpt.restore(tmp_path)
    assert type(restored) is jaxckpt.Record
    assert_identical(restored.layers[1]["kernel"][...], Stack(0).layers[1].kernel[...])


def linen_state(seed):
    model = nn.Dense(3)
    params = model.init(jax.random.key(seed), X)
    return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.1))


def test_linen_train_state_restores_into_a_fresh_one(tmp_path):
    state = jax.jit(lambda s: s.apply_gradients(grads=s.params))(linen_state(0))
    jaxckpt.save(state, tmp_path)
    restored = jaxckpt.restore(tmp_path, linen_state(1))
    assert restored.step == 1
    assert_identical(jax.tree.leaves(restored)[1:], jax.tree.leaves(state)[1:])
    assert_identical(restored.apply_fn(restored.params, X), state.apply_fn(state.params, X))


def test_linen_train_state_without_a_template_is_a_record(tmp_path):
    state = linen_state(0)
    jaxckpt.save(state, tmp_path)
    restored = jaxckpt.restore(tmp_path)
    assert_identical(restored.params, state.params)
    assert_identical(restored["opt_state"], state.opt_state)
    with pytest.raises(AttributeError, match="like="):
        restored.apply_fn  # noqa: B018


def test_frozen_dict_and_partitioned_boxes_keep_their_classes(tmp_path):
    import flax.core

    tree = flax.core.freeze({"w": nn.Partitioned(jnp.ones(2), ("data",))})
    jaxckpt.save(tree, tmp_path)
    assert_identical(jaxckpt.restore(tmp_path), tree)


def equinox_model(seed):
    return eqx.nn.MLP(4, 2, 8, 2, activation=jax.nn.gelu, key=jax.random.key(seed))


@pytest.mark.parametrize("abstract", [False, True])
@pytest.mark.slow
def test_equinox_module_with_function_leaves_restores(abstract, tmp_path):
    jaxckpt.save(equinox_model(0), tmp_path)
    like = eqx.filter_eval_shape(equinox_model, 1) if abstract else equinox_model(1)
    assert eqx.tree_equal(jaxckpt.restore(tmp_path, like), equinox_model(0))


@pytest.mark.slow
def test_equinox_batch_norm_state_restores(tmp_path):
    def make():
        return eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode="batch")

    def step(model, state):
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")(X, state)[1]

    model, state = make()
    jaxckpt.save((model, step(model, state)), tmp_path)
    got, expected = step(*jaxckpt.restore(tmp_path, make())), step(model, step(model, state))
    assert_identical(jax.tree.leaves(got), jax.tree.leaves(expected))


@pytest.mark.slow
def test_function_without_a_template_is_a_placeholder_that_says_so(tmp_path):
    jaxckpt.save(equinox_model(0), tmp_path)
    restored = jaxckpt.restore(tmp_path)
    assert_identical(restored.layers[0].weight, equinox_model(0).layers[0].weight)
    with pytest.raises(jaxckpt.UnsupportedError, match="like="):
        restored.activation(1.0)


@pytest.mark.parametrize("name", ["own", "weights.safetensors", "weights.msgpack"])
def test_bare_arrays_and_nnx_variables_accept_each_other(name, tmp_path):
    def make(seed):
        return nnx.Sequential(nnx.Linear(4, 2, rngs=nnx.Rngs(seed)))

    def bare(model):
        return nnx.to_pure_dict(nnx.state(model))

    for saved in (make(0), bare(make(0))):
        jaxckpt.save(saved, tmp_path / name)
        assert_identical(jaxckpt.restore(tmp_path / name, make(1))(X), make(0)(X))
        assert_identical(jaxckpt.restore(tmp_path / name, bare(make(1))), bare(make(0)))
