"""Chainer 1 to 7: pickled links, and the files of `save_npz` and `save_hdf5`."""

import json
import re
from collections.abc import Iterable

import numpy as np

from jaxckpt import pickles
from jaxckpt.legacy.adapters.history import Curves, from_rows
from jaxckpt.legacy.arrays.inventory import Inventory
from jaxckpt.legacy.arrays.object_paths import Keys, Visit, split
from jaxckpt.legacy.arrays.variables import as_variable, attribute
from jaxckpt.pickles import Instance

_STATISTICS = ("avg_mean", "avg_var", "avg_projection")
_TYPICAL = re.compile(r"/W(/t)?$|\bavg_mean$|^updater/")
_COMMON = re.compile(r"/(b|gamma|w0)$")
"""Names that Haiku, TensorFlow and others give too."""
_OF_A_LINK = re.compile(r"(.*/)?(W|b|gamma|beta|[wb]\d+|avg_\w+|N)")
_IN_SNAPSHOT = re.compile(r"updater/model:([^/]*)/(.*)", re.DOTALL)
_LOG_AXES = {"epoch": "epoch", "iteration": "step", "elapsed_time": "time"}


def library(inventory: Inventory) -> str | None:
    """Recognise Chainer's classes, or the names that its serializers give."""
    if inventory.packages & {"chainer", "chainer_chemistry", "chainercv", "chainerrl"}:
        return "chainer"
    names = inventory.file.root if inventory.file.named else ()
    if any("~" in name.split("/") for name in names):  # This is how Haiku marks a constructor.
        return None
    if any(map(_TYPICAL.search, names)):
        return "chainer"
    return "chainer" if any(map(_COMMON.search, names)) and has_only_its_names(names) else None


def has_only_its_names(names: Iterable[str]) -> bool:
    """Tell whether every array is named as in one of Chainer's own links."""
    return all(map(_OF_A_LINK.fullmatch, names))


def adapt(inventory: Inventory) -> Curves:
    """Name parameters as `namedparams` does, whichever way the model was saved."""
    if inventory.file.named and not inventory.packages & {"chainer"}:
        return _adapt_serialized(inventory)
    links = [(visit, node) for visit, node in inventory.objects() if "_persistent" in node]
    for visit, link in links:
        _claim_link(visit, link, inventory)
    functions = [node for _, node in inventory.objects() if _claim_function(node, inventory)]
    for found in list(inventory.found):
        if found.variable:
            _claim_update_rule(found.visit, inventory)
        if (links or functions) and not found.hidden:
            found.claim("state", "not a parameter of any link")
    inventory.rename(
        lambda visit: visit.parent.keys if visit.parent and visit.key == "_children" else None
    )
    return {}


def _names(link: Instance, registry: str) -> list[str]:
    return sorted(
        name for name in pickles.as_list(link.get(registry)) or () if isinstance(name, str)
    )


def _claim_link(visit: Visit, link: Instance, inventory: Inventory) -> None:
    for name in _names(link, "_params"):
        found = inventory.find(link.get(name))
        if found:
            found.claim("parameter", "a parameter of a link", trainable=_is_updated(link[name]))
    for name in _names(link, "_persistent"):
        value = link.get(name)
        if type(value) is int and abs(value) < 1 << 63:
            _add_count(value, visit, str(name), inventory)
            continue
        found = inventory.find(value)
        if found and name != "N":
            found.name = found.name or str(name)
            found.claim("parameter", "a persistent value of a link", trainable=False)


def _claim_function(function: Instance, inventory: Inventory) -> bool:
    """Claim the weights of a function of Chainer 1.4 or older, where `gW` lies beside `W`."""
    attrs = function.attrs
    names = [name for name in attrs if isinstance(name, str) and f"g{name}" in attrs]
    candidates = [(name, inventory.find(attrs[name])) for name in names]
    weights = [(name, found) for name, found in candidates if found]
    if not weights:
        return False
    for name, found in weights:
        found.name = str(name)
        found.claim("parameter", "a parameter of a function")
        gradient = inventory.find(attrs[f"g{name}"])
        if gradient:
            gradient.claim("left out", "the gradient of a parameter")
    for name in _STATISTICS:
        statistic = inventory.find(attrs.get(name))
        if statistic:
            statistic.claim("parameter", "a running statistic", trainable=False)
    return True


def _update_rule(parameter: pickles.Inert) -> Instance | None:
    arguments = parameter.args if as_variable(parameter) else ()
    return next(
        (argument for argument in arguments if attribute(argument, "hyperparam") is not None), None
    )


def _is_updated(parameter: pickles.Inert) -> bool:
    return attribute(_update_rule(parameter), "enabled") is not False


def _claim_update_rule(visit: Visit, inventory: Inventory) -> None:
    rule = _update_rule(visit.node)
    slots = pickles.as_dict(attribute(rule, "_state")) or {}
    for name, node in slots.items():
        found = inventory.find(node) if isinstance(name, str) else None
        if found and found.hidden:
            found.visit = inventory.extend(visit, str(name), node)
            found.hidden = False
            found.claim("state", "an optimiser's state")
    count = attribute(rule, "t")
    if type(count) is int and 0 < count < 1 << 63:
        _add_count(count, visit, "t", inventory)


def _add_count(count: int, holder: Visit, key: str, inventory: Inventory) -> None:
    array = np.asarray(count, np.int64)
    inventory.add(array, inventory.extend(holder, key, array)).claim("state", "a step count")


def _adapt_serialized(inventory: Inventory) -> Curves:
    names = inventory.file.root
    matches = {name: _IN_SNAPSHOT.fullmatch(name) for name in names}
    in_snapshot = {name: match for name, match in matches.items() if match}
    models = {match[1] for match in in_snapshot.values()}
    is_snapshot = any(name.startswith("updater/") for name in names)
    is_optimizer = "t" in names and "epoch" in names
    for found in inventory.found:
        name = found.name or ""
        if is_optimizer or (is_snapshot and name not in in_snapshot):
            found.claim("state", "the state of the optimiser or the trainer")
        elif found.visit.keys[-1:] == ("N",) and getattr(found.array, "ndim", 0) == 0:
            found.claim("state", "a step count")
        elif found.visit.keys[-1:] and found.visit.keys[-1] in _STATISTICS:
            found.claim("parameter", "a running statistic", trainable=False)
        else:
            found.claim("parameter", "a parameter of a link")

    def path(visit: Visit) -> Keys | None:
        if visit.depth != 1:
            return None
        match = in_snapshot.get(str(visit.key))
        if match:
            return split(match[2] if len(models) == 1 else f"{match[1]}/{match[2]}")
        return visit.keys

    inventory.rename(path)
    return _history(names.get("extensions/LogReport/_log"))


def _history(log: object) -> Curves:
    if not isinstance(log, np.ndarray) or log.shape != () or log.dtype.kind not in "SU":
        return {}
    try:
        rows = json.loads(log.item())
    except (ValueError, RecursionError, SystemError):
        return {}
    rows = rows if isinstance(rows, list) else []
    return from_rows((row for row in rows if isinstance(row, dict)), _LOG_AXES)
