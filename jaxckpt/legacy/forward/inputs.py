"""What each kind of model says of its inputs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxckpt import pickles
from jaxckpt.legacy.arrays.variables import attribute, value_of
from jaxckpt.legacy.forward import estimators, layer_lists, registry
from jaxckpt.legacy.forward.keras.models import entrances
from jaxckpt.legacy.forward.lasagne import network
from jaxckpt.legacy.forward.theano import function as graphs
from jaxckpt.legacy.forward.theano.graph import declared_type
from jaxckpt.legacy.forward.theano.input_shapes import input_shapes
from jaxckpt.legacy.keras import layers as keras
from jaxckpt.legacy.signatures import Input
from jaxckpt.pickles import Inert, Instance

_FLOAT = np.dtype(np.float32)
_INTEGER = np.dtype(np.int32)


def _input(name: Any, dtype: Any, lengths: Any, number: int = 0) -> Input:
    shape = tuple(n if type(n) is int else None for n in map(pickles.to_scalar, lengths))
    return Input(pickles.as_text(name) or f"input_{number}", np.dtype(dtype), shape)


def of_graph(outputs: Sequence[Instance], given: Sequence[Instance] | None) -> tuple[Input, ...]:
    """Return the inputs of a Theano graph: the given variables, or its free ones."""
    variables = graphs.inputs_of(outputs, given)
    return tuple(
        _input(variable.get("name"), declared_type(variable)[0] or object, shape, number)
        for number, (variable, shape) in enumerate(
            zip(variables, input_shapes(outputs, variables), strict=True)
        )
    )


def of_lasagne(
    ends: Sequence[Instance], given: Sequence[Instance] | None = None
) -> tuple[Input, ...]:
    """Return the inputs of a Lasagne network. The file has no shape for an inner layer."""
    return tuple(
        _input(
            layer.get("name"),
            declared_type(layer["input_var"])[0] or _FLOAT,
            layer["shape"],
            number,
        )
        for number, layer in enumerate(network.open_ends(ends) if given is None else ())
        if "input_var" in layer
    )


def of_model(model: Instance) -> tuple[Input, ...]:
    """Return the inputs of any other model, as far as it or its first layer tells."""
    kind = registry.key_of(model.cls)
    if keras.is_model(model):
        return _of_keras(model)
    if kind == "nolearn.NeuralNet" or "batch_iterator_test" in model:
        return of_lasagne(estimators.ends_of(model))
    if kind.startswith("sknn."):
        return _of_sknn(model)
    space = model.get("input_space") or model.get("vis_space")
    if type(space) is Instance:
        return tuple(
            _input(None, dtype, lengths, number)
            for number, (dtype, lengths) in enumerate(_of_space(space))
        )
    width = pickles.to_scalar(model.get("nvis"))
    if type(width) is int:
        return (_input(None, _FLOAT, (None, width)),)
    if model.class_name in ("NFP", "GGNN"):
        # A GGNN takes one adjacency matrix for each of the four types of bond.
        shape = (None, 4, None, None) if model.class_name == "GGNN" else (None, None, None)
        adjacency = _input("adjacency", _FLOAT, shape)
        return _input("atoms", _INTEGER, (None, None)), adjacency
    own = _of_weights(model)
    if own is not None:
        return (_input(None, *own),)
    found = (of_model(part) for part in layer_lists.inner_layers(model) if type(part) is Instance)
    return next(filter(None, found), ())


def _of_space(space: Instance) -> list[tuple[Any, Sequence[Inert]]]:
    if "components" in space:
        return [described for part in space["components"] for described in _of_space(part)]
    if "axes" in space:
        sizes = {"b": None, "c": space["num_channels"], 0: space["shape"][0], 1: space["shape"][1]}
        return [(_FLOAT, [sizes[axis] for axis in space["axes"]])]
    return [(_INTEGER if "max_labels" in space else _FLOAT, (None, space.get("dim")))]


def _of_weights(model: Instance) -> tuple[Any, Sequence[Inert]] | None:
    """Return what a link of Chainer's or a scaler of sklearn's takes."""
    if model.module.startswith("sklearn."):
        scale = value_of(model.get("scale_"))
        if scale is not None:
            return _FLOAT, (None, *scale.shape)
    if "_persistent" not in model:
        return None
    weights = value_of(model.get("W"))
    if weights is None:
        return None
    if "Embed" in model.class_name:
        return _INTEGER, (None,)
    if "onvolution" not in model.class_name:
        return (weights.dtype, (None, weights.shape[-1])) if weights.ndim > 1 else None
    channels = (
        weights.shape[0]
        if "Deconv" in model.class_name
        else weights.shape[1] * model.get("groups", 1)
    )
    return weights.dtype, (None, channels, *[None] * (weights.ndim - 2))


def _of_sknn(model: Instance) -> tuple[Input, ...]:
    weights = model["weights"][0]
    total = model["unit_counts"][0]
    first = value_of(weights[-1 if len(weights) > 2 else 0])
    if first is None or first.ndim != 4:
        return (_input(None, _FLOAT, (None, total)),)
    pixels = int(pickles.to_scalar(total)) // first.shape[1]
    side = math.isqrt(pixels) if math.isqrt(pixels) ** 2 == pixels else None
    return (_input(None, _FLOAT, (None, side, side, first.shape[1])),)


def _of_keras(model: Instance) -> tuple[Input, ...]:
    found = []
    for number, (place, name, settings) in enumerate(entrances(model)):
        shape = settings.get("batch_input_shape") or settings.get("_input_shape")
        example_shape = settings.get("input_shape")
        if shape is None and example_shape is not None:
            shape = (None, *example_shape)
        dtype = pickles.as_text(settings.get("input_dtype") or settings.get("dtype")) or ""
        is_embedding = attribute(place, "mask_zero") is not None
        is_integer = is_embedding or dtype.startswith(("int", "uint"))
        if is_embedding:  # Keras 0 stores the size of the vocabulary as its shape.
            shape = None, settings.get("input_length") or (shape[1] if shape and dtype else None)
        shape = shape or (None, settings.get("input_dim"))
        found.append(
            _input(
                name if name != "input" else None, _INTEGER if is_integer else _FLOAT, shape, number
            )
        )
    return tuple(found)
