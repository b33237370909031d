"""`Model.outputs`: what a file lets one run, with the likeliest prediction first."""

import functools
import re
from collections.abc import Callable

import numpy as np

from jaxckpt import pickles
from jaxckpt.legacy.arrays.model_file import ModelFile
from jaxckpt.legacy.forward import finding, inputs, layer_lists
from jaxckpt.legacy.forward.lasagne import network
from jaxckpt.legacy.forward.locate import outermost
from jaxckpt.legacy.forward.theano import function as graphs
from jaxckpt.legacy.forward.theano.graph import Graph, declared_type
from jaxckpt.legacy.keras import layers as keras
from jaxckpt.legacy.signatures import Input, Output, reading_structure
from jaxckpt.pickles import Instance

_FOR_TRAINING = re.compile(
    r"cost|loss|err|grad|train|nll|penalt|regul|accur|valid|\bl[12]|update", re.I
)
_PREDICTS = re.compile(r"pred|out|prob|p_y|softmax|forward|fprop|classif|y_hat", re.I)
_MOST_COMPARED = 30
"""To compare two graphs, both must be walked. Others are ordered by their names alone."""


def outputs_of(model_file: ModelFile) -> tuple[Output, ...]:
    """Return all that a file lets one run."""
    with reading_structure():
        if finding.is_video_model(model_file):
            frames = Input("frames", np.dtype(np.float32), (None, None))
            return (Output("", "LSTM", lambda: (frames,), tuple),)
        paths = finding.models_in(model_file.root)
        wrapper = finding.wrapper_of(model_file.root, paths)
        whole, parts = _of_models(finding.parts_among(paths), wrapper)
        found = _of_graphs(model_file)
        if not (whole or parts or found):
            found = [
                _unknown(inner_model)
                for inner_model in list(finding.foreign_models(model_file.root))[:1]
            ]
        runs_whole = whole and wrapper is None
        return (*whole, *found, *parts) if runs_whole else (*found, *whole, *parts)


def _unknown(model: Instance, given: Callable[[], tuple[Input, ...]] = tuple) -> Output:
    return Output("", model.class_name, given, lambda: (model.class_name,))


def _of_model(path: str, model: Instance) -> Output:
    name = pickles.as_text(model.get("name") or model.get("layer_name")) or model.class_name
    described = (
        functools.partial(inputs.of_lasagne, [model])
        if network.is_layer(model)
        else functools.partial(inputs.of_model, model)
    )
    return Output(path, name, described, functools.partial(layer_lists.missing, [model]))


def _of_models(
    paths: dict[Instance, str], wrapper: Instance | None
) -> tuple[list[Output], list[Output]]:
    """Return what `apply` runs or would have to, and then each part that is a function too."""
    found = [_of_model(path, model) for model, path in paths.items()]
    if wrapper is not None:
        return [_unknown(wrapper, found[0]._inputs)], found
    if len(found) != 1:
        return [], found
    ((model, path),) = paths.items()
    if network.is_layer(model) or keras.is_model(model) or not layer_lists.missing([model]):
        return found, []
    called = layer_lists.called_by(model)
    inner = outermost(model, lambda node: node in called and not layer_lists.missing([node]))
    return found, [
        _of_model(f"{path}/{below}".lstrip("/"), inner_model)
        for inner_model, below in inner.items()
    ]


def _of_graphs(model_file: ModelFile) -> list[Output]:
    def is_wanted(node: Instance) -> bool:
        return graphs.is_graph(node) or (finding.is_model(node) and not network.is_layer(node))

    ranked = []
    for node, path in outermost(model_file.root, is_wanted).items():
        ends, given = graphs.ends_of(node) if graphs.is_graph(node) else ([], None)
        if ends and "updates" not in path.lower() and "_params" not in path:
            name = pickles.as_text(ends[0].get("name")) or path.rpartition("/")[2] or "function"
            output = Output(
                path,
                name,
                functools.partial(inputs.of_graph, ends, given),
                functools.partial(graphs.missing, ends, given),
            )
            words = f"{path} {name}"
            dtype, ndim = declared_type(ends[0])
            by_name = not ndim, bool(_FOR_TRAINING.search(words)), not _PREDICTS.search(words)
            is_float = dtype is not None and dtype.kind == "f"
            ranked.append((by_name, is_float, output, ends, given))
    ranked.sort(key=lambda entry: entry[0])

    def rank(entry: tuple) -> tuple:  # type: ignore[type-arg]
        (is_scalar, is_for_training, is_unnamed), is_float, output, ends, given = entry
        weights = sum(
            model_file.locate(variable) is not None for variable in Graph(ends, ()).variables
        )
        takes = len(graphs.inputs_of(ends, given))
        return (
            not takes,
            is_for_training,
            is_scalar,
            -weights,
            is_unnamed,
            not is_float,
            takes,
            output.path.count("/"),
        )

    return [
        entry[2] for entry in (*sorted(ranked[:_MOST_COMPARED], key=rank), *ranked[_MOST_COMPARED:])
    ]


def layers_of(model_file: ModelFile) -> list[layer_lists.LayerRow]:
    """Return the layers of a file's architecture. Of cross-validation, those of the first model."""
    with reading_structure():
        paths = finding.models_in(model_file.root)
        tops = list(finding.parts_among(paths))
        tops = tops[:1] if finding.is_ensemble(model_file, paths) else tops
        groups = (
            [top for top in tops if network.is_layer(top)],
            *([top] for top in tops if not network.is_layer(top)),
        )
        return [row for group in groups for row in layer_lists.rows(group)]
