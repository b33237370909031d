"""Theano, Aesara and PyTensor, whose models are the user's own classes around shared variables."""

from jaxckpt.legacy.adapters.history import Curves
from jaxckpt.legacy.arrays.graphs import LIBRARIES
from jaxckpt.legacy.arrays.inventory import Inventory


def library(inventory: Inventory) -> str | None:
    """Recognise any class of these libraries, or the archive of `pkl_utils`."""
    archived = "theano" if inventory.file.members else None
    return next((name for name in LIBRARIES if name in inventory.packages), archived)


def adapt(inventory: Inventory) -> Curves:
    """Keep the arrays of `pkl_utils` under their names. The plain rules decide the roles."""
    for name, array in inventory.file.members.items():
        found = inventory.find(array)
        if found and not found.variable and not name.startswith("array_"):
            found.name = name
    return {}
