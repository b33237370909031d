"""`Model.apply`: running the whole model of a file, or saying why that cannot be done."""

from typing import Any

import jax.numpy as jnp

from jaxckpt.errors import CheckpointError, MismatchError, NotFoundError, UnsupportedError, warn
from jaxckpt.legacy.arrays.model_file import ModelFile
from jaxckpt.legacy.arrays.variables import stored_array
from jaxckpt.legacy.forward import cudamat
from jaxckpt.legacy.forward.finding import (
    foreign_models,
    is_ensemble,
    is_video_model,
    models_in,
    parts_among,
    wrapper_of,
)
from jaxckpt.legacy.forward.lasagne import network
from jaxckpt.legacy.forward.locate import listing, members, outermost
from jaxckpt.legacy.forward.outputs import outputs_of
from jaxckpt.legacy.forward.stored import Scope, Stored
from jaxckpt.legacy.forward.theano.function import is_graph
from jaxckpt.legacy.pbtxt.config import find_config
from jaxckpt.text import printable


def forward(scope: Scope, *inputs: Any) -> Any:
    """Run the model that a file stores, in inference mode."""
    model_file = scope.model_file
    root = scope.model_file.root
    if is_video_model(model_file):
        return _videos(model_file, scope.params, inputs)
    paths = models_in(root)
    if not paths:
        raise _no_architecture(model_file)
    if is_ensemble(model_file, paths):
        return jnp.stack([Stored(model, scope)(*inputs) for model in paths])
    is_lasagne = all(map(network.is_layer, paths))
    wrapper = wrapper_of(root, paths)
    if wrapper is not None or (len(paths) > 1 and not is_lasagne):
        parts = listing(list(parts_among(paths).values()))
        around = "" if wrapper is None else f", in {printable(wrapper.full_name)}"
        raise UnsupportedError(
            f"The forward pass of this model was the user's own Python{around}, which the file "
            f"does not hold. Compose it from its parts, {parts}: "
            "model.function(PATH) gives each as a function."
        )
    _warn_of_neighbours(model_file, next(iter(paths.values())))
    if not is_lasagne:
        return Stored(next(iter(paths)), scope)(*inputs)
    outputs = network.network_function(network.output_layers(root, paths))(scope, *inputs)
    return outputs[0] if len(outputs) == 1 else outputs


def _warn_of_neighbours(model_file: ModelFile, path: str) -> None:
    """Warn of arrays that lie beside the model, such as a mean to subtract from its inputs."""
    if not path:
        return
    beside = []
    for key, node in members(model_file.root).items():
        array = stored_array(node)
        if array is not None and array.dtype.kind == "f" and array.size > 1:
            beside.append(key)
    if beside:
        warn(
            f"Beside the model, this file holds arrays at {listing(beside)}, which apply does not "
            "use. If its inputs were normalised with them, do that first. model.function(PATH) "
            "runs the model without this warning."
        )


def _videos(model_file: ModelFile, params: Any, inputs: tuple[Any, ...]) -> Any:
    config = find_config(model_file.path, model_file.config)
    if config is None:
        raise NotFoundError(
            f"There is no .pbtxt of the same name beside {model_file.path}, and the weights alone "
            "do not give the architecture. Name the config: legacy.load(path, config=...)."
        )
    if len(inputs) != 1:
        raise MismatchError("After params, pass one array of shape (batch, frames * features).")
    return cudamat.apply(config, params, *inputs)


def _no_architecture(model_file: ModelFile) -> CheckpointError:
    if model_file.problem is not None:
        return type(model_file.problem)(str(model_file.problem))
    if outermost(model_file.root, is_graph):
        paths = [output.path for output in outputs_of(model_file)]
        return UnsupportedError(
            "This file holds symbolic graphs, and does not say which is the forward pass. Choose "
            f"with model.function(PATH), from {listing(paths)}."
        )
    foreign = foreign_models(model_file.root)
    if foreign:
        name = printable(next(iter(foreign)).full_name)
        return UnsupportedError(
            f"This file stores its architecture as a {name}, which has no JAX version. Write it in "
            "JAX over model.params."
        )
    if model_file.library == "keras":
        return UnsupportedError(
            "This file holds weights but no architecture, and no JSON or YAML of Keras' lies "
            "beside it. Name it: legacy.load(path, config=...)."
        )
    links = ", or compose it from model.function(LINK)" if model_file.library == "chainer" else ""
    return UnsupportedError(
        "This file holds weights but no architecture: the forward pass was the user's own Python. "
        f"Write it in JAX over model.params{links}."
    )
