"""Keras' recurrent layers and wrappers. Sequences are (batch, time, features)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt.legacy.arrays.conventions import known_or_assumed
from jaxckpt.legacy.forward.keras.layers import combine
from jaxckpt.legacy.forward.primitives import Array
from jaxckpt.legacy.forward.registry import rule
from jaxckpt.legacy.forward.stored import Stored, scope_of

State = tuple[Array, ...]


def _gates(layer: Stored, gates: str) -> list[Array]:
    """Return W, U and b with the gates side by side, as `consume_less="gpu"` stores them."""
    if f"W_{gates[0]}" not in layer:
        return [layer.W, layer.U, layer.b]
    return [
        jnp.concatenate([getattr(layer, f"{kind}_{gate}") for gate in gates], -1) for kind in "WUb"
    ]


@rule("keras", "SimpleRNN")
def _simple(layer: Stored, x: Array, mask: Any = None) -> Array:
    recurrent = layer.U
    activation = layer.activation
    return _scan(
        layer, x @ layer.W + layer.b, mask, lambda row, h: (activation(row + h @ recurrent),), 1
    )


@rule("keras", "GRU")
def _gru(layer: Stored, x: Array, mask: Any = None) -> Array:
    forward, recurrent, bias = _gates(layer, "zrh")
    split = 2 * layer.output_dim

    def step(row: Array, h: Array) -> State:
        keep, reset = jnp.split(
            layer.inner_activation(row[:, :split] + h @ recurrent[:, :split]), 2, 1
        )
        new = layer.activation(row[:, split:] + (reset * h) @ recurrent[:, split:])
        return (keep * h + (1 - keep) * new,)

    return _scan(layer, x @ forward + bias, mask, step, 1)


@rule("keras", "LSTM")
def _lstm(layer: Stored, x: Array, mask: Any = None) -> Array:
    forward, recurrent, bias = _gates(layer, "ifco")
    gate = layer.inner_activation
    squash = layer.activation

    def step(row: Array, h: Array, cell: Array) -> State:
        admit, forget, new, emit = jnp.split(row + h @ recurrent, 4, axis=1)
        cell = gate(forget) * cell + gate(admit) * squash(new)
        return gate(emit) * squash(cell), cell

    return _scan(layer, x @ forward + bias, mask, step, 2)


def _repeats_masked_steps(layer: Stored) -> bool:
    """Keras 0.3.1 gave zeros for a masked step, and masked only layers that return sequences."""
    doubt = "Keras changed its masks in 0.3.2, and this file does not show whether it is older."
    known = scope_of(layer).model_file.conventions
    return known_or_assumed(known, "keras", "masks", "0.3.2", doubt) == "0.3.2"


def _scan(layer: Stored, rows: Array, mask: Any, step: Callable[..., State], states: int) -> Array:
    """Run over time from a state of zeros. A masked step repeats the output before it."""
    if rows.ndim != 3:
        raise ValueError("it takes (batch, time, features)")

    repeats = mask is None or _repeats_masked_steps(layer)
    mask = mask if repeats or layer.return_sequences else None

    def masked(state: State, given: tuple[Array, Any]) -> tuple[State, Array]:
        new = step(given[0], *state)
        if mask is not None:
            new = tuple(jnp.where(given[1][:, None], a, b) for a, b in zip(new, state, strict=True))
        return new, new[0] if repeats or mask is None else new[0] * given[1][:, None]

    zeros = jnp.zeros((rows.shape[0], layer.output_dim), rows.dtype)
    order = -1 if layer.get("go_backwards") else 1
    given = jax.tree.map(lambda array: jnp.swapaxes(array, 0, 1)[::order], (rows, mask))
    last, outputs = jax.lax.scan(masked, (zeros,) * states, given)
    return jnp.swapaxes(outputs, 0, 1) if layer.return_sequences else last[0]


@rule("keras", "Bidirectional")
def _both_ways(layer: Stored, x: Array, mask: Any = None) -> Any:
    options = {} if mask is None else {"mask": mask}
    forward = layer.forward_layer(x, **options)
    backward = layer.backward_layer(x, **options)
    both = [forward, backward[:, ::-1] if layer.forward_layer.return_sequences else backward]
    return both if layer.merge_mode is None else combine(layer.merge_mode, both)


@rule("keras", "TimeDistributed")
def _at_each_step(layer: Stored, x: Array) -> Array:
    y = layer.layer(jnp.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])))
    return jnp.reshape(y, (*x.shape[:2], *y.shape[1:]))
