"""Running a `Sequential`, a functional `Model` or a `Graph`, with the masks between layers."""

import functools
import inspect
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxckpt import pickles
from jaxckpt.errors import MismatchError, UnsupportedError
from jaxckpt.legacy.forward import dataflow, registry
from jaxckpt.legacy.forward.registry import rule
from jaxckpt.legacy.forward.stored import Scope, Stored, kind_of, node_of, scope_of
from jaxckpt.legacy.keras.layers import inner_layers, is_model, name_of
from jaxckpt.pickles import Global, Instance
from jaxckpt.text import printable


class _Signal(NamedTuple):
    """A batch between two layers, and which of its time steps count."""

    values: Any
    mask: Any = None


class _ReachedError(Exception):
    """Ends a run at the layer whose output is wanted."""


class Entrance(NamedTuple):
    """Where an input enters a model: at a layer, or at a `Graph`'s input of some name."""

    place: Hashable
    name: str
    settings: Mapping[Any, Any]


def entrances(layer: Instance) -> list[Entrance]:
    """Return the inputs of a model, in the order in which Keras takes them."""
    if "node_config" in layer:
        return [
            Entrance((layer, settings["name"]), settings["name"], settings)
            for settings in layer["input_config"]
        ]
    if _is_functional(layer):
        return [Entrance(source, name_of(source), source.attrs) for source in layer["input_layers"]]
    starts = inner_layers(layer)[:1] if is_model(layer) else _branches(layer)
    found = {entrance.place: entrance for start in starts for entrance in entrances(start)}
    return list(found.values()) or [
        Entrance(layer, f"{name_of(layer)}_input".lstrip("_"), layer.attrs)
    ]


def _is_functional(layer: Instance) -> bool:
    """A pickled `Sequential` has these attributes too."""
    return "input_layers" in layer and not registry.key_of(layer.cls).endswith(".Sequential")


def _branches(layer: Instance) -> list[Instance]:
    return inner_layers(layer) if registry.key_of(layer.cls) == "keras.Merge" else []


@rule("keras", "Sequential Model Container Graph")
def _model(model: Stored, *inputs: Any, until: Instance | None = None) -> Any:
    """Run a model, or only as far as the first call of one of its layers."""
    ways_in = entrances(node_of(model))
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        inputs = tuple(
            inputs[0][entrance.name] for entrance in ways_in if entrance.name in inputs[0]
        )
    elif len(inputs) == 1 and isinstance(inputs[0], list | tuple):
        inputs = tuple(inputs[0])
    if len(inputs) != len(ways_in):
        names = printable(", ".join(entrance.name for entrance in ways_in))
        raise MismatchError(f"After params, pass an array for each of {names}.")
    try:
        outputs = _Runner(scope_of(model), until).inside(node_of(model), list(map(_Signal, inputs)))
    except _ReachedError as reached:
        outputs = reached.args[0]
    return outputs[0].values if len(outputs) == 1 else [signal.values for signal in outputs]


@rule("keras", "KerasClassifier KerasRegressor")
def _estimator(wrapper: Stored, *inputs: Any) -> Any:
    return (wrapper.get("compiled_model_") or wrapper.model)(*inputs)


class _Runner:
    def __init__(self, scope: Scope, until: Instance | None) -> None:
        self._scope = scope
        self._until = until

    def call(self, layer: Instance, signals: Sequence[_Signal]) -> list[_Signal]:
        """Run a layer, or a model that serves as one."""
        if registry.find_rule(layer.cls) is _model:
            outputs = self.inside(layer, signals)
        else:
            outputs = _plain_layer(Stored(layer, self._scope), signals)
        if layer is self._until:
            raise _ReachedError(outputs)
        return outputs

    def inside(self, model: Instance, signals: Sequence[_Signal]) -> list[_Signal]:
        given = {entrance.place: x for entrance, x in zip(entrances(model), signals, strict=True)}
        if "node_config" in model:
            return self._graph(model, given)
        if _is_functional(model):
            return self._functional(model, given)
        first, *others = inner_layers(model)
        return functools.reduce(
            lambda x, layer: self.call(layer, x), others, self._start(first, given)
        )

    def _start(self, layer: Instance, given: Mapping[Hashable, _Signal]) -> list[_Signal]:
        """Run the first layer of a `Sequential`, which may merge other models."""
        branches = _branches(layer)
        if branches:
            return self.call(layer, [x for branch in branches for x in self._start(branch, given)])
        if layer.get("previous") is not None and not is_model(layer):
            raise UnsupportedError(
                f"The first layer of this model, {printable(layer.class_name)}, is shared with "
                "another."
            )
        return self.call(layer, [given[entrance.place] for entrance in entrances(layer)])

    def _functional(self, model: Instance, given: Mapping[Hashable, _Signal]) -> list[_Signal]:
        def calls(holder: Instance, layers: str, prefix: str) -> list[tuple[Instance, int]]:
            called = holder[layers]
            numbers = holder[f"{prefix}node_indices"]
            tensors = holder[f"{prefix}tensor_indices"]
            found = []
            for layer, number, tensor in zip(called, numbers, tensors, strict=True):
                node = layer["inbound_nodes"][number]
                owners[node] = layer
                found.append((node, tensor))
            return found

        @functools.cache
        def feeds(node: Instance) -> list[tuple[Instance, int]]:
            return [] if owners[node] in given else calls(node, "inbound_layers", "")

        def compute(node: Instance, values: list[Any]) -> list[_Signal]:
            if not values:
                return [given[owners[node]]]
            pairs = zip(values, feeds(node), strict=True)
            return self.call(owners[node], [outputs[tensor] for outputs, (_, tensor) in pairs])

        owners: dict[Instance, Instance] = {}
        ends = calls(model, "output_layers", "output_layers_")
        nodes = [node for node, _ in ends]
        steps = dataflow.plan(nodes, lambda node: [feed for feed, _ in feeds(node)])
        return [
            outputs[tensor]
            for outputs, (_, tensor) in zip(dataflow.run(steps, nodes, compute), ends, strict=True)
        ]

    def _graph(self, model: Instance, given: Mapping[Any, _Signal]) -> list[_Signal]:
        values = {name: x for (_, name), x in given.items()}
        nodes = pickles.as_dict(model["nodes"]) or {}

        def fed(config: Mapping[str, Any]) -> list[_Signal]:
            if not config.get("inputs"):
                return [values[config["input"]]]
            state = {key: config.get(key, -1) for key in ("concat_axis", "dot_axes")}
            merge = Instance(
                Global("keras.layers", "Merge"), state=state | {"mode": config["merge_mode"]}
            )
            return self.call(merge, [_Signal(values[name].values) for name in config["inputs"]])

        for config in model["node_config"]:
            (values[config["name"]],) = self.call(nodes[config["name"]], fed(config))
        return [signal for config in model["output_config"] for signal in fed(config)]


def _plain_layer(layer: Stored, signals: Sequence[_Signal]) -> list[_Signal]:
    """Run a layer. Its rule gets the mask if it has an argument of that name."""
    inputs, masks = zip(*signals, strict=True)
    fn = registry.find_rule(node_of(layer).cls)
    takes_mask = fn is not None and "mask" in inspect.signature(fn).parameters
    outputs = layer(*inputs, **({"mask": masks[0]} if takes_mask else {}))
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    return [_Signal(y, _mask_after(layer, signals, y)) for y in outputs]


def _mask_after(layer: Stored, signals: Sequence[_Signal], y: Any) -> Any:
    kind = kind_of(layer).removeprefix("keras.")
    x = signals[0].values
    if kind == "Embedding":
        return x != 0 if layer.get("mask_zero") else None
    if kind == "Masking":
        return jnp.any(x != layer.mask_value, axis=-1)
    masks = [signal.mask for signal in signals if signal.mask is not None]
    is_keras_0 = scope_of(layer).model_file.conventions.get("generation") == "0"
    if not masks or (kind == "Merge" and (is_keras_0 or layer.mode in ("dot", "cos"))):
        return None
    if (
        kind == "Merge"
        and layer.mode == "concat"
        and layer.concat_axis % y.ndim == 1
        and y.ndim > 2
    ):
        whole = [jnp.ones(x.shape[:2], bool) if mask is None else mask for x, mask in signals]
        return jnp.concatenate(whole, 1)
    if y.ndim <= masks[0].ndim or y.shape[: masks[0].ndim] != masks[0].shape:
        return None  # The layer has taken the axis of time away.
    return functools.reduce(jnp.logical_and, masks)
