"""Give the layers of a config the arrays of an HDF5 file, as Keras' `load_weights` would."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxckpt.errors import MismatchError
from jaxckpt.legacy.keras import layers
from jaxckpt.pickles import Instance
from jaxckpt.text import count, printable

Group = dict[str, np.ndarray]
"""The arrays of one layer of the outermost model, by name and in order."""

_POSITIONAL = re.compile(r"(layer_\d{1,9}|graph)/param_(\d{1,9})")


def is_positional(name: str) -> bool:
    """Tell whether a dataset is named as Keras 0 does it."""
    return _POSITIONAL.fullmatch(name) is not None


def groups_of(arrays: Mapping[str, Any], attributes: Mapping[str, Any]) -> dict[str, Group]:
    """Return the group of every layer that Keras 1 has listed, in order."""
    prefix = "model_weights/" if "model_weights/layer_names" in attributes else ""
    groups = {}
    for layer in _texts(attributes.get(f"{prefix}layer_names")):
        names = _texts(attributes.get(f"{prefix}{layer}/weight_names"))
        found = {name: arrays.get(f"{prefix}{layer}/{name}") for name in names}
        groups[layer] = {
            name: array for name, array in found.items() if isinstance(array, np.ndarray)
        }
    return groups


def _texts(value: Any) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def attach(model: Instance, arrays: Mapping[str, Any], attributes: Mapping[str, Any]) -> None:
    """Set the weights of every layer, or raise a `MismatchError` that says what does not fit."""
    groups = groups_of(arrays, attributes)
    if groups:
        _attach_named(model, groups)
        return
    numbered: dict[str, dict[int, Any]] = {}
    for name, array in arrays.items():
        found = _POSITIONAL.fullmatch(name)
        if found and isinstance(array, np.ndarray):
            numbered.setdefault(found[1], {})[int(found[2])] = array
    is_keras_0 = any(
        "custom_name" in layer or "name" not in layer or not layer["name"]
        for layer in layers.inner_layers(model)[:1]
    )
    inner = layers.inner_layers(model) if is_keras_0 else layers.flattened(model)
    owners = (
        {"graph": model}
        if "graph" in numbered
        else {f"layer_{n}": layer for n, layer in enumerate(inner)}
    )
    if attributes.get("nb_layers", len(owners)) != len(owners) or numbered.keys() - owners.keys():
        raise MismatchError(f"it has {count(len(inner), 'layer')}, and the weights are for others")
    for name, owner in owners.items():
        group = {f"param_{n}": array for n, array in sorted(numbered.get(name, {}).items())}
        _attach_in_order(owner, group, by_layer=True)


def _attach_named(model: Instance, groups: dict[str, Group]) -> None:
    """Keras pairs groups and layers by position. Names change with each model in a process."""
    owners = layers.flattened(model)
    if set(map(layers.name_of, owners)) == groups.keys():
        pairs = [(owner, groups[layers.name_of(owner)]) for owner in owners]
    elif len(owners) == len(groups):
        pairs = list(zip(owners, groups.values(), strict=True))
    else:
        owners = [owner for owner in owners if _slots(owner, False)]
        filled = list(filter(None, groups.values()))
        if len(owners) != len(filled):
            raise MismatchError(
                f"{len(owners)} of its layers have weights, and the file has them for {len(filled)}"
            )
        pairs = list(zip(owners, filled, strict=True))
    for owner, group in pairs:
        if not _attach_by_name(owner, group):
            _attach_in_order(owner, group, by_layer=False)


def _attach_by_name(owner: Instance, group: Group) -> bool:
    """Attach a group whose names say where each array belongs, and tell whether they do."""
    inside = [layer for layer, _ in layers.within(owner)]
    by_name = {layers.name_of(layer): layer for layer in inside}
    holders = [layer for layer in inside if layers.weights_of(layer)]
    placed = {}
    for name, array in group.items():
        prefix, attribute = layers.split_name(name) or ("", "")
        layer = by_name.get(prefix, holders[0] if len(holders) == 1 else None)
        if layer is None or not attribute:
            # A layer of the user's own names its weights as it likes.
            prefix = max(
                (layer_name for layer_name in by_name if name.startswith(f"{layer_name}_")),
                key=len,
                default="",
            )
            layer = by_name[prefix] if prefix else owner
            attribute = name.removeprefix(f"{prefix}_").partition(":")[0]
        placed[layer, attribute] = array
    known = {slot for slot in placed if layers.weights_of(slot[0]) or layers.inner_layers(slot[0])}
    if len(placed) < len(group) or known != set(_slots(owner, True)):
        return False
    for (layer, attribute), array in placed.items():
        _set(layer, attribute, array)
    return True


def _slots(owner: Instance, by_layer: bool) -> list[tuple[Instance, str]]:
    """Return the weights inside a layer. Keras 1 lists all that are trained before the others."""
    found = [
        (frozen or name in layers.STATISTICS, layer, name)
        for layer, frozen in layers.within(owner)
        for name in layers.weights_of(layer)
    ]
    if not by_layer:
        found.sort(key=lambda slot: slot[0])
    return [(layer, name) for _, layer, name in found]


def _attach_in_order(owner: Instance, group: Group, by_layer: bool) -> None:
    slots = _slots(owner, by_layer)
    shown = printable(layers.name_of(owner) or owner.class_name)
    if not slots and not layers.inner_layers(owner):
        owner.state |= group
        return
    if len(slots) != len(group):
        raise MismatchError(
            f"{shown} has {count(len(slots), 'weight')}, and the file has {len(group)} for it"
        )
    for (layer, attribute), (name, array) in zip(slots, group.items(), strict=True):
        named = layers.split_name(name)
        if named and named[1] != attribute:
            raise MismatchError(f"{shown} has {attribute} where the file has {printable(name)}")
        _set(layer, attribute, array)


def _set(layer: Instance, attribute: str, array: np.ndarray) -> None:
    width = layer.get("output_dim") or layer.get("nb_filter")
    if (
        attribute in layers.weights_of(layer)
        and type(width) is int
        and not {width, 3 * width, 4 * width} & set(array.shape)
    ):
        shown = printable(layers.name_of(layer) or layer.class_name)
        raise MismatchError(
            f"{shown} has {width} outputs, and its {attribute} has the shape {array.shape}"
        )
    layer.state[attribute] = array
