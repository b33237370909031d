"""The template's functions and classes win, and the user hears when they are not the saved ones."""

import functools
from collections import namedtuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxckpt
from jaxckpt import restore, save

ONE, ZERO = jnp.ones(2), jnp.zeros(2)


class AsLeaf(eqx.Module):
    w: jax.Array
    act: object


class AsStatic(eqx.Module):
    w: jax.Array
    act: object = eqx.field(static=True)


class AsAttribute(nnx.Module):
    def __init__(self, w, act, kernel_init=None):
        self.w, self.act, self.kernel_init = nnx.Param(w), act, kernel_init


HOLDERS = [AsLeaf, AsStatic, AsAttribute]


def gelu(x):
    """Has the name of JAX's, in another module."""


@pytest.mark.parametrize("cls", HOLDERS)
@pytest.mark.parametrize(
    ("saved", "own", "names"),
    [
        (jax.nn.gelu, jax.nn.relu, r"\.gelu .*\.relu "),
        (functools.partial(jax.nn.gelu), jnp.tanh, r"\.gelu .*\.tanh "),
        (jax.nn.gelu, functools.partial(jax.nn.gelu, approximate=False), "approximate=False"),
        (nnx.LayerNorm, nnx.RMSNorm, r"\.LayerNorm .*\.RMSNorm "),
    ],
)
def test_another_function_wins_with_both_names(tmp_path, cls, saved, own, names):
    save(cls(ONE, saved), tmp_path)
    with pytest.warns(jaxckpt.CheckpointWarning, match=f"act.*{names}") as caught:
        got = restore(tmp_path, cls(ZERO, own))
    assert len(caught) == 1 and got.act is own and got.w[0] == 1


@pytest.mark.parametrize("name", ["own", "a.safetensors", "a.msgpack"])
def test_names_of_functions_and_classes_outlast_a_conversion(tmp_path, name):
    save([AsAttribute(ONE, jax.nn.gelu), optax.adam(1.0).init(ONE)], tmp_path / "first")
    jaxckpt.convert(tmp_path / "first", tmp_path / name)
    like = [AsAttribute(ZERO, jax.nn.relu), optax.adabelief(1.0).init(ONE)]
    both = r"(?s)gelu .*relu .*1/0 .*ScaleByAdamState .*ScaleByBeliefState"
    with pytest.warns(jaxckpt.CheckpointWarning, match=both):
        assert type(restore(tmp_path / name, like)[1][0]) is optax.ScaleByBeliefState


def test_a_function_that_has_gone_is_named(tmp_path):
    save(AsAttribute(ONE, jax.nn.gelu), tmp_path)
    with pytest.warns(jaxckpt.CheckpointWarning, match="gelu in the checkpoint, and None"):
        restore(tmp_path, AsAttribute(ZERO, None))


@pytest.mark.parametrize("cls", HOLDERS)
@pytest.mark.parametrize(
    ("saved", "own"),
    [
        (jax.nn.gelu, gelu),
        (jax.nn.gelu, jax.jit(jax.nn.gelu)),
        (lambda x: x, lambda x: x),
        (functools.partial(gelu, train=True), functools.partial(gelu, train=False)),
        (jax.nn.initializers.zeros, jax.nn.initializers.ones),
        (jax.nn.initializers.normal(), jnp.zeros),
        (jnp.float32, jnp.bfloat16),
    ],
)
def test_moved_names_initialisers_and_dtypes_stay_quiet(tmp_path, cls, saved, own):
    save(cls(ONE, saved), tmp_path)
    assert restore(tmp_path, cls(ZERO, own)).act is own


def test_a_partial_that_an_earlier_release_stored_without_its_name_fits_any(tmp_path):
    save(AsLeaf(ONE, jaxckpt.Placeholder("functools:partial")), tmp_path)
    state = AsLeaf(ONE, functools.partial(jax.nn.gelu, approximate=False))
    assert restore(tmp_path, state).act is state.act and not jaxckpt.diff(tmp_path, state)


def test_an_initialiser_is_also_known_by_its_attribute(tmp_path):
    save(AsAttribute(ONE, None, jnp.zeros), tmp_path)
    assert restore(tmp_path, AsAttribute(ZERO, None, jnp.ones)).kernel_init is jnp.ones


def test_a_class_that_has_only_moved_stays_quiet(tmp_path):
    save(namedtuple("State", "w", module="old")(ONE), tmp_path)
    assert restore(tmp_path, namedtuple("State", "w", module="new")(ZERO)).w[0] == 1


def test_nothing_is_said_of_what_is_not_restored(tmp_path):
    save({"w": ONE, "net": AsLeaf(ONE, gelu), "opt": optax.adam(1.0).init(ONE)}, tmp_path)
    like = {"w": ZERO, "net": AsLeaf(ZERO, jnp.tanh), "opt": optax.adabelief(1.0).init(ONE)}
    assert restore(tmp_path, like, select="w")["w"][0] == 1


def test_a_train_state_may_do_without_its_model(tmp_path):
    save(TrainState.create(apply_fn=gelu, params=ONE, tx=optax.sgd(1.0)), tmp_path)
    like = TrainState.create(apply_fn=None, params=ZERO, tx=optax.sgd(0.5))
    assert restore(tmp_path, like).params[0] == 1
