"""The advice for an optimiser that has been rearranged keeps its state."""

import jax.numpy as jnp
import optax
import pytest

import jaxckpt

PARAMS = {"w": jnp.ones(3)}
ADAM = optax.adamw(1e-3)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (optax.chain(optax.clip(1.0), ADAM), ADAM),
        (ADAM, optax.MultiSteps(ADAM, 2)),
        (ADAM, optax.apply_if_finite(ADAM, 3)),
        (ADAM, optax.chain(optax.clip(1.0), optax.adamw(optax.linear_schedule(1, 0, 9)))),
    ],
)
def test_following_the_advice_keeps_adams_moments(tmp_path, old, new):
    jaxckpt.save({"p": PARAMS, "opt": old.update(PARAMS, old.init(PARAMS), PARAMS)[1]}, tmp_path)
    like = {"p": PARAMS, "opt": new.init(PARAMS)}
    with pytest.raises(jaxckpt.MismatchError, match="only moved") as caught:
        jaxckpt.restore(tmp_path, like)
    got = jaxckpt.restore(tmp_path, like, **caught.value.arguments)
    assert optax.tree_utils.tree_get(got["opt"], "mu")["w"].tolist() == pytest.approx([0.1] * 3)
