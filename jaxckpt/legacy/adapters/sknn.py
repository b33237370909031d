"""scikit-neuralnetwork, which pickles a list of arrays for each layer."""

from jaxckpt import pickles
from jaxckpt.legacy.adapters.history import Curves
from jaxckpt.legacy.arrays.inventory import Inventory
from jaxckpt.legacy.arrays.variables import attribute


def library(inventory: Inventory) -> str | None:
    """Recognise any of its objects."""
    return "sknn" if "sknn" in inventory.packages else None


def adapt(inventory: Inventory) -> Curves:
    """Claim the weights, which keep their places, as in `weights/0/1`."""
    for _, model in inventory.objects():
        if not model.module.startswith("sknn."):
            continue
        weights = pickles.as_list(model.get("weights"))
        if weights:
            for layer, arrays in zip(
                pickles.as_list(model.get("layers")) or (), weights, strict=False
            ):
                arrays = pickles.as_list(arrays) or []
                for number, found in enumerate(map(inventory.find, arrays)):
                    is_statistic = len(arrays) == 5 and number in (2, 3)
                    if found:
                        trainable = not (is_statistic or attribute(layer, "frozen"))
                        found.claim("parameter", "a parameter of a layer", trainable=trainable)
                        inventory.closed = True
    return {}
