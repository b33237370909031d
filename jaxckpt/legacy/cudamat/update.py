"""cudamat's update rule, in the form of an Optax gradient transformation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxckpt.errors import MismatchError
from jaxckpt.legacy.pbtxt.parameters import Params, flatten, nest, parameters_of
from jaxckpt.legacy.pbtxt.schema import Message


# Checkpoints name this class by its module, so it must stay here.
class MomentumState(NamedTuple):
    """Each parameter's last update (`NAME_grad` in a file) and number of updates (`NAME_t`)."""

    momentum: Params
    count: Params  # type: ignore[assignment]


class Transformation(NamedTuple):
    """What Optax expects of a gradient transformation."""

    init: Callable[[Params], MomentumState]
    update: Callable[..., tuple[Params, MomentumState]]


def optimizer(config: Message, *, decay: bool = False) -> Transformation:
    """Return the update rule of a model's config, to be used like any Optax optimiser.

    With each parameter's own settings, its update is
    `h = momentum * h - epsilon * (gradient + l2_decay * w)`, clipped to `±gradient_clip` if that
    is above 0. A parameter that the config does not name stays as it is.

    Args:
        config: A model's config.
        decay: Multiply `epsilon` by `eps_decay_factor` after every `eps_decay_after` updates. The
            original works this rate out and never uses it, so it is off by default.

    Examples:
        >>> from jaxckpt.legacy import cudamat
        >>> config = cudamat.read_model("examples/data/lstm_classifier.pbtxt")
        >>> params, momentum = cudamat.load("examples/data/lstm_classifier.h5")
        >>> grads = jax.tree.map(np.ones_like, params)
        >>> updates, momentum = cudamat.optimizer(config).update(grads, momentum, params)
    """
    settings = {name: parameter.settings for name, parameter in parameters_of(config).items()}

    def update(
        updates: Params, state: MomentumState, params: Params | None = None
    ) -> tuple[Params, MomentumState]:
        if params is None:
            raise MismatchError("This rule decays the weights: call update(grads, state, params).")
        gradients, weights, last, counts = map(flatten, (updates, params, *state))
        steps = {
            name: _step(settings[name], gradient, weights[name], last[name], counts[name], decay)
            if name in settings
            else jnp.zeros_like(gradient)
            for name, gradient in gradients.items()
        }
        counts = {name: count + (1 if name in settings else 0) for name, count in counts.items()}
        return nest(steps), MomentumState(nest(last | steps), nest(counts))

    return Transformation(_at_rest, update)


def _at_rest(params: Params) -> MomentumState:
    return MomentumState(
        jax.tree.map(jnp.zeros_like, params),
        jax.tree.map(lambda _: jnp.zeros((), jnp.int32), params),
    )


def _step(settings: Message, gradient: Any, weight: Any, last: Any, count: Any, decay: bool) -> Any:
    rate = settings.epsilon
    if decay and settings.eps_decay_after > 0:
        rate *= jnp.float32(settings.eps_decay_factor) ** (count // settings.eps_decay_after)
    step = settings.momentum * last - rate * (gradient + settings.l2_decay * weight)
    limit = settings.gradient_clip
    return jnp.clip(step, -limit, limit) if limit > 0 else step
