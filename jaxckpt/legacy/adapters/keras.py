"""Keras: HDF5 files with the config that belongs to them, and pickled models."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jaxckpt import pickles
from jaxckpt.errors import CheckpointError, MismatchError, UnsupportedError
from jaxckpt.legacy.adapters.history import Curves
from jaxckpt.legacy.arrays import conventions
from jaxckpt.legacy.arrays.inventory import Found, Inventory
from jaxckpt.legacy.arrays.object_paths import Keys, Visit, clean
from jaxckpt.legacy.arrays.variables import as_variable
from jaxckpt.legacy.keras import config_files, layers, weights
from jaxckpt.legacy.keras.configs import Builder
from jaxckpt.pickles import Instance
from jaxckpt.stores import Store
from jaxckpt.text import printable, some

_OPTIMIZER = "optimizer_weights/"
_LISTS = (
    "_trainable_weights",
    "trainable_weights",
    "params",
    "_non_trainable_weights",
    "non_trainable_weights",
)


def library(inventory: Inventory) -> str | None:
    """Recognise Keras' objects, `layer_N/param_M`, or the groups of its later files."""
    names = inventory.file.root if inventory.file.named else ()
    typical = any(
        weights.is_positional(name) or name.startswith("model_weights/") for name in names
    )
    is_pickled = "keras" in inventory.packages or inventory.inner.keras_models
    return "keras" if typical or is_pickled or "layer_names" in inventory.file.attributes else None


def adapt(inventory: Inventory) -> Curves:
    """Name weights by their layer, as in `dense_1/W`. Keras 0's HDF5 has a list for each layer."""
    config = inventory.config
    is_options = isinstance(config, Mapping) and not config_files.is_architecture(config)
    if is_options:
        inventory.conventions |= conventions.chosen(config, "keras", ("architecture",))
    if inventory.inner.keras_models:
        _adapt_later_pickle(inventory)
    elif "keras" in inventory.packages:
        _adapt_pickle(inventory)
    else:
        _adapt_hdf5(inventory, config.get("architecture") if is_options else config)  # type: ignore[attr-defined]
    return {}


def _adapt_later_pickle(inventory: Inventory) -> None:
    """Keras 2 and 3 pickle the file that they would save, and its paths stay."""
    models = inventory.inner.keras_models

    def is_of_training(visit: Visit) -> bool:
        in_model = visit.parent is not None and id(visit.parent.node) in models
        return in_model and visit.key in ("optimizer", "optimizer_weights", "metrics")

    for found, _ in inventory.under(is_of_training):
        found.claim("state", "the state of the optimiser or of a metric")
    for found, _ in inventory.under(lambda visit: id(visit.node) in models):
        _claim_weight(found, str(found.visit.key), frozen="moving_" in str(found.visit.key))
    inventory.architecture = UnsupportedError(
        "This is a pickle of Keras 2 or 3, and only the models of Keras 0.3 to 1.2 are run. Write "
        "it in JAX over model.params, or unpickle it with the Keras that saved it."
    )


def _adapt_pickle(inventory: Inventory) -> None:
    models = [(visit, node) for visit, node in inventory.objects() if layers.is_model(node)]
    paths: dict[int, Keys] = {}
    outermost: list[Visit] = []
    seen: set[Instance] = set()
    for visit, model in models:
        for outer in layers.flattened(model):
            for layer, frozen in layers.within(outer, not model.get("trainable", True)):
                if layer in seen:
                    continue
                seen.add(layer)
                names = dict.fromkeys(clean(layers.name_of(part)) for part in (outer, layer))
                claimed = _claim(layer, frozen, inventory)
                if claimed and visit not in outermost:
                    outermost.append(visit)
                # Only the layers of Keras 1, which have `inbound_nodes`, have names of their own.
                # Those of Keras 0 keep the paths at which they were found.
                if "inbound_nodes" in layer:
                    for found, key in claimed:
                        paths.setdefault(id(found), (*visit.keys, *names, key))
    if len(outermost) == 1:
        paths = {found: keys[len(outermost[0].keys) :] for found, keys in paths.items()}
    inventory.closed = bool(outermost)
    inventory.rename(lambda visit: paths.get(id(visit)))
    rank = {key: index for index, key in enumerate(paths)}
    inventory.found.sort(key=lambda found: rank.get(id(found.visit), len(rank)))
    inventory.conventions.setdefault("backend", "theano")
    _note_generation(
        seen, all("inbound_nodes" not in layer for layer in seen), inventory.conventions
    )


def _note_generation(found: Iterable[Instance], is_keras_0: bool, known: dict[str, str]) -> None:
    if is_keras_0:
        known["generation"] = "0"
        known.setdefault("running_std", "deviation")
    # Keras 0.3.3 is the first whose layers have names.
    if not is_keras_0 or any("custom_name" in layer or "_name" in layer for layer in found):
        known.setdefault("masks", "0.3.2")


def _claim(layer: Instance, frozen: bool, inventory: Inventory) -> list[tuple[Visit, str]]:
    """Claim a pickled layer's own weights, and return the attribute of each."""
    listed = [weight for name in _LISTS for weight in pickles.as_list(layer.get(name)) or ()]
    own = {
        id(node): key
        for key, node in layer.attrs.items()
        if as_variable(node) and isinstance(key, str)
    }
    claimed = []
    for node in [*(layer.get(name) for name in layers.weights_of(layer)), *listed]:
        found = inventory.find(node) if id(node) in own else None
        if found:
            key = own.pop(id(node))
            _claim_weight(found, key, frozen)
            claimed.append((found.visit, clean(key)))
    return claimed


def _claim_weight(found: Found, name: str, frozen: bool) -> None:
    trainable = not frozen and name not in layers.STATISTICS
    found.claim("parameter", "a weight of a layer", trainable=trainable)


def _adapt_hdf5(inventory: Inventory, given: Any) -> None:
    file = inventory.file
    version = str(file.attributes.get("keras_version", ""))
    groups = {} if _is_later(version) else weights.groups_of(file.root, file.attributes)
    paths: dict[int, Keys] = {}
    for group, arrays in groups.items():
        for name, array in arrays.items():
            owner, key = layers.split_name(name) or (group, name.removeprefix(f"{group}_"))
            paths.setdefault(id(array), (*dict.fromkeys(map(clean, (group, owner))), clean(key)))
            if name.endswith(":0"):  # Only TensorFlow gives variables this suffix.
                inventory.conventions.setdefault("backend", "tensorflow")

    def path(visit: Visit) -> Keys | None:
        if visit.depth == 1 and weights.is_positional(str(visit.key)):
            layer, _, index = str(visit.key).partition("/param_")
            return layer, int(index)
        return paths.get(id(visit.node), visit.keys) if visit.depth == 1 else None

    inventory.rename(path)
    rank = {key: index for index, key in enumerate(paths)}
    inventory.found.sort(key=lambda found: rank.get(id(found.visit.node), len(rank)))
    try:
        inventory.architecture = model = _architecture(inventory, given, version)
    except CheckpointError as error:
        if given is not None:
            raise
        inventory.architecture = error  # The parameters load all the same.
    else:
        if model:
            for layer, frozen in layers.within(model):
                for name in layers.weights_of(layer):
                    found = inventory.find(layer.get(name))
                    if found:
                        _claim_weight(found, name, frozen)
    for found in inventory.found:
        if (found.name or "").startswith(_OPTIMIZER):
            found.claim("state", "an optimiser's state")


def _is_later(version: str) -> bool:
    return re.match(r"[01]\.|$", version) is None


def _architecture(inventory: Inventory, given: Any, version: str) -> Instance | None:
    """Return the model of the given config, else of the file's own, else of one beside it."""
    file = inventory.file
    if _is_later(version):
        raise UnsupportedError(
            f"This is a file of Keras {printable(version)}, and only the models of Keras 0.3 to "
            "1.2 are run. Today's Keras opens it, and has a JAX backend."
        )
    if isinstance(given, str) and (given.lstrip()[:1] in "{[" or "\n" in given):
        configs = {"config": config_files.parse(given, "config")}
    elif isinstance(given, str | os.PathLike | Store):
        configs = {str(given): config_files.read(given)}
    elif given is not None:
        configs = {"config": given}
    elif isinstance(file.attributes.get("model_config"), str):
        stored = file.attributes["model_config"]
        configs = {"its config": config_files.parse(stored, "The config in this file")}
    else:
        configs = config_files.beside(file.path)
    fitting = {}
    problems = []
    for name, config in configs.items():
        try:
            fitting[name] = _model(config, inventory, name)
        except CheckpointError as error:
            problems.append(error)
    if len(fitting) > 1 and not _are_alike([configs[name] for name in fitting]):
        raise MismatchError(
            f"Several configs beside these weights fit them: {some(list(fitting))}. Name one: "
            "legacy.load(path, config=...)."
        )
    for name, model in fitting.items():
        _note_conventions(model, configs[name], version, inventory.conventions)
        return model
    if problems:
        raise problems[0]
    return None


def _are_alike(configs: list[Any]) -> bool:
    """Tell whether configs are one, as the JSON and the YAML of a model are."""
    return all(config == configs[0] for config in configs)


def _model(config: Any, inventory: Inventory, name: str) -> Instance:
    shown = printable(name)
    cure = "Name the config that was saved with them: legacy.load(path, config=...)."
    if not config_files.is_architecture(config):
        raise MismatchError(f"{shown} is not what Keras' to_json or to_yaml writes.")
    if isinstance(config, dict):
        version = str(config.get("keras_version", ""))
        if _is_later(version):
            raise UnsupportedError(
                f"{shown} is of Keras {printable(version)}, and only 0.3 to 1.2 are run."
            )
    try:
        model = Builder().model(config)
        weights.attach(model, inventory.file.root, inventory.file.attributes)
    except MismatchError as error:
        raise MismatchError(f"{shown} does not fit these weights: {error}. {cure}") from None
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        reason = printable(repr(error)[:200])
        raise UnsupportedError(f"{shown} is no config of Keras 0.3 to 1.2: {reason}") from None
    return model


def _note_conventions(model: Instance, config: Any, version: str, found: dict[str, str]) -> None:
    """Add what the config shows to the conventions that the user has chosen."""
    is_keras_0 = isinstance(config, dict) and not {"class_name", "input_layers"} & config.keys()
    version = version or str(config.get("keras_version", "") if isinstance(config, dict) else "")
    numbers = tuple(int(n) for n in re.findall(r"\d{1,4}", version)[:3])
    if numbers:
        later = "variance_1.0.7" if numbers == (1, 0, 7) else "variance"
        found.setdefault("running_std", "deviation" if numbers < (1, 0, 7) else later)
    inside = [layer for layer, _ in layers.within(model)]
    _note_generation(inside, is_keras_0, found)
    orderings = [layer.get("dim_ordering") for layer in inside]
    orders = {order for order in orderings if isinstance(order, str)}
    if len(orders) == 1:
        found.setdefault("dim_ordering", orders.pop())
