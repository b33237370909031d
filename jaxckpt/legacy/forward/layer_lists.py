"""The layers of a stored architecture, found without running it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxckpt import pickles
from jaxckpt.legacy.forward import estimators, registry
from jaxckpt.legacy.forward.lasagne import network
from jaxckpt.legacy.keras import layers as keras
from jaxckpt.pickles import Global, Inert, Instance

_PARTS = """graph_conv mlp predictor label_scaler layers _layers autoencoders layer_content
    raw_layer best_estimator_ compiled_model_""".split()  # noqa: SIM905
_ACTIVATIONS = ("nonlinearity", "activation", "nonlin", "act_enc")
_FUNCTIONS = re.compile(
    r"nonlinearity(_\w+)?|(inner_)?activation|nonlin|act_(enc|dec)|(merge_|pool_|energy_)?function"
    r"|transformer|\w+_normalization|mode"
)


class LayerRow(NamedTuple):
    """One layer, for a listing."""

    name: str
    kind: str
    activation: str


def inner_layers(model: Instance) -> list[Instance | Global]:
    """Return the layers that a model or a wrapper calls, in order as far as that is known."""
    if network.is_layer(model):
        ends = [end for end in (model.get("input_to_hidden"), model.get("hidden_to_hidden")) if end]
        return [layer for layer in network.layers_of(ends) if "input_var" not in layer]
    if model.module.startswith("keras.") or keras.is_model(model):
        # Keras' wrappers for scikit-learn have a `build_fn`, and hold the model that it built.
        wrapped = [model.get("model")] if "build_fn" in model else []
        return [*keras.inner_layers(model), *_objects(wrapped)]
    if "batch_iterator_test" in model:
        return [
            *filter(None, [estimators.own_iterator(model)]),
            *network.layers_of(estimators.ends_of(model)),
        ]
    if "steps" in model and "_persistent" not in model:
        return _objects([step[1] for step in pickles.as_list(model["steps"]) or ()])
    # In pylearn2, a layer's `mlp` is the model around it. Only in Chainer is it a sublayer.
    parts = [name for name in _PARTS if name != "mlp" or "_persistent" in model]
    found = [part for name in parts if name in model for part in _listed(model[name])]
    children = pickles.as_list(model.get("_children")) or ()
    names = sorted(child for child in children if isinstance(child, str))
    return _objects(
        [*found, *(child for child in children if type(child) is Instance), *map(model.get, names)]
    )


def _listed(node: Inert) -> list[Inert]:
    items = pickles.as_list(node)
    return [node] if items is None else items


def _objects(nodes: list[Inert]) -> list[Instance | Global]:
    return list(dict.fromkeys(node for node in nodes if type(node) in (Instance, Global)))


def _walk(tops: list[Instance]) -> Iterator[tuple[Instance | Global, bool]]:
    """Yield each layer once, a model before its own, and whether it holds others."""
    are_lasagne = all(map(network.is_layer, tops))
    pending: list[Instance | Global] = [*reversed(network.layers_of(tops) if are_lasagne else tops)]
    seen = set()
    while pending:
        layer = pending.pop()
        if layer not in seen:
            seen.add(layer)
            inner = inner_layers(layer) if type(layer) is Instance else []
            yield layer, bool(inner) and not network.is_layer(layer)
            pending += reversed(inner)


def called_by(model: Instance) -> set[Instance | Global]:
    """Return the layers inside a model, at any depth, that are functions by themselves."""
    return {layer for layer, _ in _walk([model]) if not network.is_layer(layer)} - {model}


def _class_of(node: Instance | Global) -> Global:
    if type(node) is not Instance:
        return node  # type: ignore[return-value]
    # These only hold the function that does the work.
    if node.class_name == "partial" and type(node.state) is tuple:
        return _class_of(node.state[0])
    return _class_of(node["scalar_op"]) if "scalar_op" in node else node.cls


def missing(tops: list[Instance]) -> tuple[str, ...]:
    """Return the names of the layers and functions in some models that have no rule."""
    found = []
    for layer, _ in _walk(tops):
        if type(layer) is Instance and layer.module.startswith("sknn.") and "layers" not in layer:
            found.append(estimators.unknown_in_sknn(layer))
            continue
        attributes = layer.attrs if type(layer) is Instance else {}
        layer_class = _class_of(layer)
        # A rule of the user's need not call the functions that its layer holds.
        has_our_rule = registry.find_rule(layer_class) and not registry.is_added(layer_class)
        used = [v for k, v in attributes.items() if has_our_rule and _FUNCTIONS.fullmatch(str(k))]
        # Chainer's bare containers compute nothing. The link that holds one calls its parts.
        is_holder = layer_class.name in ("ChainList", "Chain") and layer not in tops
        if "input_var" not in attributes and not is_holder:
            used.insert(0, layer)
        classes = map(_class_of, _objects(used))
        found += [cls.name for cls in classes if registry.find_rule(cls) is None]
    return tuple(dict.fromkeys(filter(None, found)))


def rows(tops: list[Instance]) -> list[LayerRow]:
    """Return the layers of some models that hold no others."""
    found = []
    for layer, holds_others in _walk(tops):
        if not holds_others:
            settings = layer.attrs if type(layer) is Instance else {}
            name = settings.get("layer_name") or settings.get("name")
            functions = _objects([settings.get(key) for key in _ACTIVATIONS])
            activation = (
                _class_of(functions[0]).name if functions else pickles.as_text(settings.get("type"))
            )
            found.append(
                LayerRow(pickles.as_text(name) or "", _class_of(layer).name, activation or "")
            )
    return found
