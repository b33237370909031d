"""Estimators in the manner of scikit-learn: its pipelines and scalers, nolearn, and sknn."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt import pickles
from jaxckpt.legacy.forward import registry
from jaxckpt.legacy.forward.convolution import Convolution
from jaxckpt.legacy.forward.lasagne import network
from jaxckpt.legacy.forward.locate import outermost
from jaxckpt.legacy.forward.pooling import Pooling
from jaxckpt.legacy.forward.primitives import Array, add_bias, along, flatten, per_axis
from jaxckpt.legacy.forward.registry import rule
from jaxckpt.legacy.forward.stored import Stored, class_of, node_of, scope_of
from jaxckpt.pickles import Instance


@rule("sklearn", "Pipeline")
def _pipeline(pipeline: Stored, x: Any) -> Any:
    for _, step in pipeline.steps:
        x = x if step is None or isinstance(step, str) else step(x)
    return x


@rule("sklearn", "GridSearchCV RandomizedSearchCV")
def _best(search: Stored, x: Any) -> Any:
    return search.best_estimator_(x)


@rule("sklearn", "StandardScaler Scaler")
def _standardize(scaler: Stored, x: Array) -> Array:
    x = x - scaler.mean_ if scaler.get("with_mean", True) else x
    return x / (scaler.scale_ if "scale_" in scaler else scaler.std_) if scaler.with_std else x


@rule("sklearn", "RobustScaler")
def _standardize_robustly(scaler: Stored, x: Array) -> Array:
    x = x - scaler.center_ if scaler.with_centering else x
    return x / scaler.scale_ if scaler.with_scaling else x


@rule("sklearn", "MinMaxScaler")
def _to_range(scaler: Stored, x: Array) -> Array:
    y = x * scaler.scale_ + scaler.min_
    return jnp.clip(y, *scaler.feature_range) if scaler.get("clip") else y


@rule("sklearn", "MaxAbsScaler")
def _to_unit_range(scaler: Stored, x: Array) -> Array:
    y = x / scaler.scale_
    return jnp.clip(y, -1, 1) if scaler.get("clip") else y


@rule("sklearn", "Normalizer")
def _to_unit_rows(normalizer: Stored, x: Array) -> Array:
    if normalizer.norm not in ("l1", "l2"):  # Whether "max" takes signs depends on the version.
        raise normalizer.unsupported("norm")
    norms = jnp.linalg.norm(jnp.asarray(x, float), int(normalizer.norm[1]), axis=1, keepdims=True)
    return x / jnp.where(norms == 0, 1, norms)


def own_iterator(net: Instance) -> Instance | None:
    """Return the batch iterator through which nolearn predicts, if it is of the user's class."""
    iterator = net.get("batch_iterator_test")
    return (
        iterator
        if type(iterator) is Instance and not iterator.module.startswith("nolearn.")
        else None
    )


def ends_of(net: Instance) -> list[Instance]:
    """Return the output layers of a nolearn network."""
    return network.output_layers(net, outermost(net, network.is_layer))


@rule("nolearn", "NeuralNet")
def _nolearn(net: Stored, *inputs: Any) -> Any:
    iterator = own_iterator(node_of(net))
    if iterator is not None:  # Its `transform` sees every batch.
        inputs = tuple(Stored(iterator, scope_of(net))(x) for x in inputs)
    outputs = network.network_function(ends_of(node_of(net)))(scope_of(net), *inputs)
    return outputs[0] if len(outputs) == 1 else outputs


_ACTIVATIONS: dict[str, Any] = {
    "Rectifier": jax.nn.relu,
    "Sigmoid": jax.nn.sigmoid,
    "Tanh": jnp.tanh,
    "Softmax": jax.nn.softmax,
    "Linear": lambda x: x,
    "ExpLin": jax.nn.elu,
}


def unknown_in_sknn(layer: Instance) -> str | None:
    """Return the name of a layer of sknn's that cannot be run, or None."""
    if registry.key_of(layer.cls) not in ("sknn.Layer", "sknn.Convolution"):
        return layer.class_name
    # A layer without `scale_factor` is from when sknn ran on pylearn2, with another image layout.
    if layer.class_name == "Convolution" and "scale_factor" not in layer:
        return "Convolution"
    kind = pickles.as_text(layer.get("type"))
    return None if kind in _ACTIVATIONS else str(kind)


@rule("sknn", "Regressor")
def _sknn(model: Stored, x: Array) -> Array:
    if class_of(model.layers[0]).name == "Convolution":
        side = round(x.shape[1] ** 0.5)
        x = jnp.reshape(x, (x.shape[0], side, side)) if x.ndim == 2 else x
        x = x[:, None] if x.ndim == 3 else jnp.moveaxis(x, -1, 1)
    for layer, weights in zip(model.layers, model.weights, strict=True):
        name = unknown_in_sknn(node_of(layer))
        if name is not None:
            raise model.unsupported("layer", name)
        x = _sknn_layer(layer, weights, x)
    return x


def _sknn_layer(layer: Stored, weights: list[Any], x: Array) -> Array:
    # With batch norm, its four arrays come before the matrix, and there is no bias.
    norm, kernel = (weights[:4], weights[4]) if len(weights) == 5 else ([], weights[0])
    is_convolution = class_of(layer).name == "Convolution"
    if is_convolution:
        for axis, times in enumerate(per_axis(layer.scale_factor, 2)):
            x = jnp.repeat(x, times, axis + 2)
        y = Convolution(layer.kernel_stride, layer.border_mode, flip=True)(x, kernel)
    else:
        y = flatten(x) @ kernel
    if norm:
        shift, scale, mean, inverse = (along(array, y) for array in norm)
        y = (y - mean) * scale * inverse + shift
    y = _ACTIVATIONS[layer.type](y if norm else add_bias(y, weights[1]))
    # sknn takes the maximum, whatever `pool_type` says.
    return Pooling(per_axis(layer.pool_shape, 2), layer.pool_shape)(y) if is_convolution else y


@rule("sknn", "Classifier")
def _sknn_classifier(model: Stored, x: Array) -> Any:
    scores = _sknn(model, x)
    start = 0
    found = []
    for labels in model.label_binarizers:
        end = start + len(labels.classes_)
        part = scores[:, start:end]
        start = end
        found.append(part / part.sum(1, keepdims=True))
    return found[0] if len(found) == 1 else found
