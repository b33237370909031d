"""The models of chainer-chemistry. Atoms' features are (batch, atoms, channels)."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt.legacy.forward.chainer.links import batch_norm, linear
from jaxckpt.legacy.forward.primitives import Array
from jaxckpt.legacy.forward.registry import rule
from jaxckpt.legacy.forward.stored import Stored


@rule("chainer_chemistry", "MLP")
def _mlp(model: Stored, x: Array) -> Array:
    for layer in model.layers._children:
        x = model.activation(layer(x))
    return model.l_out(x)


@rule("chainer_chemistry", "GraphConvPredictor")
def _graph_predictor(model: Stored, *inputs: Array) -> Array:
    y = model.graph_conv(*inputs)
    for name in ("mlp", "label_scaler"):
        link = model.get(name)
        if link is not None:
            y = link(y)
    return y


@rule("chainer_chemistry", "StandardScaler")
def _restore_scale(scaler: Stored, y: Array) -> Array:
    """Undo the scaling of the labels, which is all that a predictor uses a scaler for."""
    if scaler.get("indices") is not None:
        raise scaler.unsupported("indices")
    return y * jnp.where(scaler.std == 0, 1, scaler.std) + scaler.mean


@rule("chainer_chemistry", "GraphLinear")
def _graph_linear(link: Stored, x: Array) -> Array:
    return linear(link, x, n_batch_axes=2)


@rule("chainer_chemistry", "GraphBatchNormalization")
def _graph_batch_norm(link: Stored, x: Array) -> Array:
    return batch_norm(link, x.reshape(-1, x.shape[-1])).reshape(x.shape)


def _features(model: Stored, atoms: Array) -> Array:
    return model.embed(atoms) if jnp.issubdtype(atoms.dtype, jnp.integer) else atoms


def _sum_over_atoms(x: Array, is_real: Array | None) -> Array:
    return jnp.sum(x if is_real is None else x * is_real[..., None], axis=1)


@rule("chainer_chemistry", "NFP")
def _fingerprint(model: Stored, atoms: Array, adjacency: Array, is_real: Any = None) -> Any:
    if model.concat_hidden:
        raise model.unsupported("concat_hidden")
    readouts = model.get("read_out_layers") or model.readout_layers
    hidden = _features(model, atoms)
    total = 0
    for update, readout in zip(model.layers._children, readouts._children, strict=True):
        hidden = update(hidden, adjacency)
        total += readout(hidden, is_real)
    return total


@rule("chainer_chemistry", "NFPUpdate")
def _fingerprint_update(link: Stored, hidden: Array, adjacency: Array) -> Array:
    neighbours = adjacency @ hidden
    degrees = jnp.sum(adjacency, axis=1)[..., None]
    by_degree = enumerate(link.graph_linears._children, start=1)
    return jax.nn.sigmoid(sum(fn(jnp.where(degrees == n, neighbours, 0)) for n, fn in by_degree))


@rule("chainer_chemistry", "NFPReadout")
def _fingerprint_readout(link: Stored, hidden: Array, is_real: Array | None = None) -> Array:
    return _sum_over_atoms(jax.nn.softmax(link.output_weight(hidden), axis=2), is_real)


@rule("chainer_chemistry", "GGNN")
def _gated_graph(model: Stored, atoms: Array, adjacency: Array, is_real: Any = None) -> Array:
    first = hidden = _features(model, atoms)
    steps = model.n_layers if "n_layers" in model else model.n_update_layers
    states: dict[int, Array] = {}
    outputs: list[Array] = []
    for step in range(steps):
        message, gru, slot = _update_links(model, 0 if model.weight_tying else step)
        joined = jnp.concatenate([hidden, _messages(message, hidden, adjacency)], axis=2)
        states[slot] = gru(states.get(slot), joined.reshape(-1, joined.shape[2]))
        hidden = states[slot].reshape(*hidden.shape[:2], -1)
        if model.concat_hidden or step == steps - 1:
            outputs.append(_read_out(model, len(outputs), hidden, first, is_real))
    return jnp.concatenate(outputs, axis=1)


def _update_links(model: Stored, index: int) -> tuple[Stored, Stored, int]:
    """Return a step's message link and GRU, and which GRU it is. Up to 0.4 there is only one."""
    if "message_layers" in model:
        return model.message_layers._children[index], model.update_layer, 0
    update = model.update_layers._children[index]
    return update.graph_linear, update.update_layer, index


def _messages(link: Stored, hidden: Array, adjacency: Array) -> Array:
    sent = link(hidden).reshape(*hidden.shape[:2], -1, adjacency.shape[1])
    return jnp.einsum("beij,bjce->bic", adjacency, sent)


def _read_out(model: Stored, index: int, hidden: Array, first: Array, is_real: Any) -> Array:
    if "readout_layers" in model:
        return model.readout_layers._children[index](hidden, first, is_real)
    gate = model.i_layers._children[index](jnp.concatenate([hidden, first], axis=2))
    return _sum_over_atoms(jax.nn.sigmoid(gate) * model.j_layers._children[index](hidden), is_real)


@rule("chainer_chemistry", "GGNNReadout")
def _gated_readout(link: Stored, hidden: Array, first: Any = None, is_real: Any = None) -> Array:
    x = hidden if first is None else jnp.concatenate([hidden, first], axis=2)
    gated = jax.nn.sigmoid(link.i_layer(x)) * link.activation(link.j_layer(x))
    return link.activation_agg(_sum_over_atoms(gated, is_real))
