"""The forward passes of unsupervised-videos. Inside, a sequence is (frames, batch, features)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.errors import CorruptError, MismatchError
from jaxckpt.legacy.pbtxt.parameters import Params, check_shapes, flatten, stacks
from jaxckpt.legacy.pbtxt.schema import Message

Array = jax.Array
# The hidden state and the cell of each layer.
States = list[tuple[Array, Array]]


class _Stack(NamedTuple):
    layers: list[Message]
    params: Params

    def step(self, states: States, frame: Array | None) -> States:
        """Advance every layer by one frame. A decoder may get none."""
        advanced = []
        for layer, state in zip(self.layers, states, strict=True):
            advanced.append(_cell(layer, self.params[layer.name], state, frame))
            frame = advanced[-1][0]
        return advanced

    def output(self, states: States) -> Array:
        top = self.layers[-1]
        if not top.has_output:
            raise CorruptError(f"Layer {top.name} is the last of its stack: it needs has_output.")
        weights = self.params[top.name]
        return states[-1][0] @ weights["w_output"].T + weights["b_output"]


def apply(config: Message, params: Params, x: Any) -> Array | tuple[Array, Array]:
    """Run the model that a config describes, in inference mode.

    Args:
        config: A model's config.
        params: Its parameters.
        x: A batch of videos, as (batch, frames * features). For a model that predicts the future
            it may end with the future's frames, as in training. Those are never looked at.

    Returns:
        From a classifier, the class probabilities at each frame, as (batch, frames * classes).
        Otherwise the pair of the reconstruction, last frame first, and the predicted future, each
        as (batch, frames * features).

    Examples:
        >>> from jaxckpt.legacy import cudamat
        >>> config = cudamat.read_model("examples/data/lstm_classifier.pbtxt")
        >>> params, momentum = cudamat.load("examples/data/lstm_classifier.h5")
        >>> len(cudamat.apply(config, params, np.ones((6, 4 * 5), "float32")))
        6
    """
    check_shapes(config, {name: np.shape(w) for name, w in flatten(params).items()}, "the params")
    encoder, decoder, predictor = (_Stack(layers, params) for layers in stacks(config))
    frames = _frames(config, jnp.asarray(x))
    if config.dec_seq_length <= 0 and config.future_seq_length <= 0:
        return _side_by_side(jax.nn.softmax(encoder.output(_encode(encoder, frames)[1])))
    seen = frames[: _encoder_length(config, len(frames))]
    code = _encode(encoder, seen)[0]
    activation = _activation(config)
    reconstruction = future = frames[:0]
    if config.dec_seq_length > 0:
        first = _start(decoder, code, config.decoder_copy_init_state)
        # A conditional decoder is shown the true frame that it has just tried to reconstruct.
        shown = seen[:0:-1]
        reconstruction = _unroll(
            decoder,
            first,
            config.dec_seq_length,
            activation,
            lambda index, _: shown[index] if config.dec_conditional else None,
        )
    if config.future_seq_length > 0:
        future = _unroll(
            predictor,
            _start(predictor, code, config.future_copy_init_state),
            config.future_seq_length,
            activation,
            lambda _, previous: previous if config.future_conditional else None,
        )
    return _side_by_side(reconstruction), _side_by_side(future)


def _cell(
    layer: Message, weights: dict[str, Array], state: tuple[Array, Array], frame: Array | None
) -> tuple[Array, Array]:
    hidden, cell = state
    gates = hidden @ weights["w_dense"].T + weights["b"]
    if layer.has_input and frame is not None:
        gates += frame @ weights["w_input"].T
    admit, forget, candidate, emit = jnp.split(gates, 4, axis=-1)
    peep_admit, peep_forget, peep_emit = jnp.split(weights["w_diag"], 3, axis=-1)
    candidate = jax.nn.relu(candidate) if layer.use_relu else jnp.tanh(candidate)
    kept = cell * jax.nn.sigmoid(forget + cell * peep_forget)
    cell = kept + candidate * jax.nn.sigmoid(admit + cell * peep_admit)
    squashed = cell if layer.use_relu else jnp.tanh(cell)
    return jax.nn.sigmoid(emit + cell * peep_emit) * squashed, cell


def _encode(stack: _Stack, frames: Array) -> tuple[States, States]:
    """Return the states after the last frame, and after each one."""

    def step(states: States, frame: Array) -> tuple[States, States]:
        states = stack.step(states, frame)
        return states, states

    dtype = jnp.result_type(frames, *jax.tree.leaves(stack.params))
    zeros = [
        jnp.broadcast_to(jnp.zeros_like(frames[0, :, :1], dtype), (frames.shape[1], layer.num_hid))
        for layer in stack.layers
    ]
    return jax.lax.scan(step, [(zero, zero) for zero in zeros], frames)


def _start(stack: _Stack, code: States, copy: bool) -> States:
    sizes = [hidden.shape[-1] for hidden, _ in code]
    if [layer.num_hid for layer in stack.layers] != sizes:
        raise CorruptError(f"lstm_dec and lstm_future need layers of the encoder's sizes, {sizes}.")
    return code if copy else stack.step(code, None)


def _unroll(
    stack: _Stack,
    states: States,
    length: int,
    activation: Callable[[Array], Array],
    next_input: Callable[[Array, Array], Array | None],
) -> Array:
    def step(carry: tuple[States, Array], index: Array) -> tuple[tuple[States, Array], Array]:
        states = stack.step(carry[0], next_input(index, carry[1]))
        frame = activation(stack.output(states))
        return (states, frame), frame

    first = activation(stack.output(states))
    if length == 1:
        return first[None]
    rest = jax.lax.scan(step, (states, first), jnp.arange(length - 1))[1]
    return jnp.concatenate([first[None], rest])


def _frames(config: Message, x: Array) -> Array:
    features = config.lstm[0].input_dims
    if features < 1 or x.ndim != 2 or x.shape[1] == 0 or x.shape[1] % features:
        raise MismatchError(f"x must be (batch, frames * {features}), but its shape is {x.shape}.")
    if config.squash_relu:
        x = 2 * jax.nn.sigmoid(config.squash_relu_lambda * x) - 1
    return x.reshape(x.shape[0], x.shape[1] // features, features).swapaxes(0, 1)


def _encoder_length(config: Message, frames: int) -> int:
    past = config.dec_seq_length
    future = config.future_seq_length
    if past > 0 and frames in (past, past + future):
        return past
    if past <= 0 and frames > future:
        return frames - future
    wanted = f"{past + future}, or only the first {past}" if past > 0 else f"more than {future}"
    raise MismatchError(f"x has {frames} frames, but this model takes {wanted}.")


def _activation(config: Message) -> Callable[[Array], Array]:
    if config.binary_data or config.squash_relu:
        return jax.nn.sigmoid
    return jax.nn.relu if config.relu_data else jnp.asarray


def _side_by_side(frames: Array) -> Array:
    count, batch, features = frames.shape
    return frames.swapaxes(0, 1).reshape(batch, count * features)
