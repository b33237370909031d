"""cudamat's HDF5 files and `util.save`, and gnumpy's arrays in nolearn's deep belief nets."""

import numpy as np

from jaxckpt import pickles
from jaxckpt.legacy.adapters.history import Curves, curve_name, numbers
from jaxckpt.legacy.arrays.inventory import Inventory
from jaxckpt.legacy.arrays.object_paths import Keys, clean

_DBN_WEIGHTS = ("weights", "biases", "genBiases")


def library(inventory: Inventory) -> str | None:
    """Recognise gnumpy's arrays, a list of names before as many pickles, or `NAME_grad`."""
    if "gnumpy" in inventory.packages:
        return "gnumpy"
    names = inventory.file.root if inventory.file.named else {}
    paired = any(":" in name and f"{name}_grad" in names for name in names)
    configured = bool(names) and inventory.config is not None
    return "cudamat" if paired or configured or _saved_names(inventory) else None


def adapt(inventory: Inventory) -> Curves:
    """Name a dataset `lstm_1:b` as `lstm_1/b`, and a pickle by its entry in the list of names."""
    if inventory.file.named:
        _adapt_datasets(inventory)
        return _adapt_belief_nets(inventory)
    names = _saved_names(inventory)
    if names:
        inventory.rename(
            lambda visit: (names[visit.key],) if visit.depth == 1 and visit.key in names else None
        )
        for found in inventory.found:
            found.name = names.get(found.visit.key) if found.visit.depth == 1 else found.name
    return _adapt_belief_nets(inventory)


def _saved_names(inventory: Inventory) -> dict[object, str]:
    """Return the name of each pickle of a `util.save` file, by its position."""
    roots = inventory.file.root if inventory.file.several else [None]
    names = roots[0] if type(roots[0]) is list and len(roots[0]) == len(roots) - 1 else []
    if not all(isinstance(name, str) for name in names):
        return {}
    return {index: clean(name) for index, name in enumerate(names, start=1)}


def _adapt_datasets(inventory: Inventory) -> None:
    from jaxckpt.legacy.pbtxt.config import check_file

    file = inventory.file
    arrays = {name: array for name, array in file.root.items() if isinstance(array, np.ndarray)}
    shapes = {name: array.shape for name, array in arrays.items()}
    inventory.config = check_file(file.path, inventory.config, shapes)
    for name, array in arrays.items():
        found = inventory.add(array, inventory.visits[0])
        weight = name.removesuffix("_grad")
        if weight != name and weight in arrays:
            found.visit.keys = ("momentum", *_keys(weight))
            found.claim("state", "the momentum of a parameter")
            continue
        found.visit.keys = _keys(name)
        found.claim("parameter", "a parameter of a layer")
        stored = file.attributes.get(f"{name}_t")
        count = np.asarray(stored if type(stored) in (int, float) else 0)
        visit = inventory.extend(inventory.visits[0], None, count)
        visit.keys = ("count", *_keys(name))
        inventory.add(count, visit, f"{name}_t").claim("state", "a step count")


def _keys(name: str) -> Keys:
    return tuple(clean(part) for part in name.rsplit(":", 1))


def _adapt_belief_nets(inventory: Inventory) -> Curves:
    for found, visit in inventory.under(lambda visit: _is_net(visit.parent and visit.parent.node)):
        if visit.key in _DBN_WEIGHTS:
            found.claim("parameter", "a parameter of the net")
        else:
            found.claim("state", "a gradient or an activation, kept from training")
    history: Curves = {}
    for visit, node in inventory.objects():
        for key in ("losses_fine_tune_", "errors_fine_tune_"):
            values = numbers(node.get(key))
            if values:
                epochs: list[float] = list(range(1, len(values) + 1))
                history[curve_name(visit.keys, key.rstrip("_"))] = {
                    "value": values,
                    "epoch": epochs,
                }
    return history


def _is_net(node: pickles.Inert) -> bool:
    return type(node) is pickles.Instance and all(key in node for key in _DBN_WEIGHTS)
