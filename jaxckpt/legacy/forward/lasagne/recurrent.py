"""Lasagne's recurrent layers. Sequences are (batch, time, features)."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxckpt.legacy.forward.lasagne.network import network_function
from jaxckpt.legacy.forward.primitives import Array, flatten
from jaxckpt.legacy.forward.registry import rule
from jaxckpt.legacy.forward.stored import Stored, node_of, scope_of

State = tuple[Array, ...]


@rule("lasagne", "RecurrentLayer CustomRecurrentLayer")
def _recurrent(layer: Stored, *inputs: Array) -> Array:
    def through(end: Stored, x: Array) -> Array:
        return network_function([node_of(end)])(scope_of(end), x)[0]

    def step(x: Array, hidden: Array) -> State:
        total = through(layer.input_to_hidden, x) + through(layer.hidden_to_hidden, hidden)
        return (layer.nonlinearity(total),)

    return _scan(layer, inputs, step, ["hid_init"])


@rule("lasagne", "LSTMLayer")
def _lstm(layer: Stored, *inputs: Array) -> Array:
    def step(x: Array, hidden: Array, cell: Array) -> State:
        def gate(name: str, peephole: Array | None) -> Array:
            total = _from_input(layer, name, x) + _from_hidden(layer, name, hidden)
            if peephole is not None and layer.peepholes:
                total += peephole * getattr(layer, f"W_cell_to_{name}")
            return getattr(layer, f"nonlinearity_{name}")(total)

        cell = gate("forgetgate", cell) * cell + gate("ingate", cell) * gate("cell", None)
        if layer.peepholes and _has_late_peephole(layer):
            emit = gate("outgate", None) + cell * layer.W_cell_to_outgate
        else:
            emit = gate("outgate", cell)
        return emit * layer.nonlinearity(cell), cell

    return _scan(layer, inputs, step, ["hid_init", "cell_init"])


def _has_late_peephole(layer: Stored) -> bool:
    """Whether this is release 0.1, which adds the output's peephole after the nonlinearity."""
    # A file records no version. But the default of `grad_clipping` went from False to 0 within
    # days of when Lasagne corrected the peephole.
    return "only_return_final" not in layer and repr(layer.grad_clipping) != "0"


@rule("lasagne", "GRULayer")
def _gru(layer: Stored, *inputs: Array) -> Array:
    def step(x: Array, hidden: Array) -> State:
        def gate(name: str) -> Array:
            total = _from_input(layer, name, x) + _from_hidden(layer, name, hidden)
            return getattr(layer, f"nonlinearity_{name}")(total)

        recalled = gate("resetgate") * _from_hidden(layer, "hidden_update", hidden)
        candidate = layer.nonlinearity_hid(_from_input(layer, "hidden_update", x) + recalled)
        update = gate("updategate")
        return ((1 - update) * hidden + update * candidate,)

    return _scan(layer, inputs, step, ["hid_init"])


def _from_input(layer: Stored, gate: str, x: Array) -> Array:
    return flatten(x) @ getattr(layer, f"W_in_to_{gate}") + getattr(layer, f"b_{gate}")


def _from_hidden(layer: Stored, gate: str, hidden: Array) -> Array:
    return hidden @ getattr(layer, f"W_hid_to_{gate}")


def _scan(
    layer: Stored, inputs: Sequence[Array], step: Callable[..., State], parts: list[str]
) -> Array:
    """Run `step` over time from the initial state, whose first part is the output."""
    x = jnp.asarray(inputs[0])
    # In version 0.1, a second input can only be the mask.
    position = layer.get("mask_incoming_index", len(inputs) - 1)
    mask = jnp.swapaxes(inputs[position], 0, 1) if position > 0 else None

    def initial(name: str) -> Array:
        value = getattr(layer, name)
        if isinstance(value, Stored):
            value = inputs[getattr(layer, f"{name}_incoming_index")]
        return jnp.broadcast_to(value, (x.shape[0], *value.shape[1:])).astype(
            jnp.result_type(x, value)
        )

    def advance(old: State, now: tuple[Array, Array | None]) -> tuple[State, Array]:
        frame, valid = now
        new = jax.tree.map(lambda a, b: a.astype(b.dtype), step(frame, *old), old)
        if valid is not None:
            new = tuple(_masked(layer, valid, *pair) for pair in zip(new, old, strict=True))
        return new, new[0]

    state = tuple(map(initial, parts))
    steps = (x.swapaxes(0, 1), mask)
    state, outputs = jax.lax.scan(advance, state, steps, reverse=bool(layer.backwards))
    return state[0] if layer.get("only_return_final") else outputs.swapaxes(0, 1)


def _masked(layer: Stored, valid: Array, new: Array, old: Array) -> Array:
    weight = jnp.expand_dims(valid, range(1, new.ndim)).astype(new.dtype)
    if "mask_incoming_index" in layer:
        return jnp.where(weight != 0, new, old)
    return weight * new + (1 - weight) * old
