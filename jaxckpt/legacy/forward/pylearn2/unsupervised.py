"""pylearn2's autoencoders and RBMs, alone or as the pretrained layers of an MLP."""

from typing import Any

import jax

from jaxckpt.legacy.forward.primitives import Array
from jaxckpt.legacy.forward.registry import rule
from jaxckpt.legacy.forward.stored import Stored, kind_of

_AUTOENCODERS = """Autoencoder DenoisingAutoencoder ContractiveAutoencoder UntiedAutoencoder
    HigherOrderContractiveAutoencoder DeepComposedAutoencoder StackedDenoisingAutoencoder"""


@rule("pylearn2", _AUTOENCODERS)
def _reconstruct(model: Stored, x: Array, *, encode: bool = False) -> Array:
    stack = _stack(model)
    for level in stack:
        x = _activate(level.act_enc, x @ level.weights + level.hidbias)
    if encode:
        return x
    for level in reversed(stack):
        x = _activate(level.act_dec, x @ level.w_prime + level.visbias)
    return x


def _is_autoencoder(model: Stored) -> bool:
    return kind_of(model).removeprefix("pylearn2.") in _AUTOENCODERS.split()


def _stack(model: Stored) -> list[Stored]:
    if "autoencoders" not in model:
        return [model]
    if not all(map(_is_autoencoder, model.autoencoders)):
        raise model.unsupported("autoencoders")
    return [level for part in model.autoencoders for level in _stack(part)]


def _activate(fn: Stored | None, x: Array) -> Array:
    return x if fn is None else fn(x)


@rule("pylearn2", "RBM")
def _hidden_means(model: Stored, x: Array) -> Array:
    total = model.transformer(x) if "transformer" in model else x @ model.weights
    return jax.nn.sigmoid(total + model.bias_hid)


@rule("pylearn2", "GaussianBinaryRBM")
def _gaussian_hidden_means(model: Stored, x: Array) -> Array:
    return model.energy_function(x)


@rule("pylearn2", "GRBM_Type_1")
def _gaussian_energy(energy: Stored, x: Array) -> Array:
    return jax.nn.sigmoid((energy.transformer(x) + energy.bias_hid) / energy.sigma**2)


def _upward(model: Stored, x: Any) -> Any:
    return model(x, encode=True) if _is_autoencoder(model) else model(x)


@rule("pylearn2", "PretrainedLayer")
def _pretrained(layer: Stored, x: Any) -> Any:
    return _upward(layer.layer_content, x)


@rule("pylearn2", "StackedBlocks")
def _stacked(model: Stored, x: Array) -> list[Array]:
    levels = [x]
    for block in model._layers:
        levels.append(_upward(block, levels[-1]))
    return levels
