"""theanets: a pickled network, or before 0.6 a dict of its class, its arguments and its values."""

from jaxckpt.errors import UnsupportedError
from jaxckpt.legacy.adapters import theano
from jaxckpt.legacy.adapters.history import Curves
from jaxckpt.legacy.arrays.inventory import Inventory
from jaxckpt.pickles import Global


def library(inventory: Inventory) -> str | None:
    """Recognise its objects, or its class in a dict."""
    return "theanets" if "theanets" in inventory.packages or _class_in_dict(inventory) else None


def adapt(inventory: Inventory) -> Curves:
    """The plain rules find its parameters, since each layer lists them."""
    if _class_in_dict(inventory):
        inventory.architecture = UnsupportedError(
            "This file stores its architecture as the arguments of a theanets network, which has "
            "no JAX version. Write it in JAX over model.params."
        )
    return theano.adapt(inventory)


def _class_in_dict(inventory: Inventory) -> bool:
    root = inventory.file.root
    cls = root.get("klass") if type(root) is dict else None
    return type(cls) is Global and cls.module.partition(".")[0] == "theanets"
