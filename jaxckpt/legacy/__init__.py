"""Models that Theano, pylearn2, Lasagne, Blocks, Chainer, Keras 0 and cudamat saved."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxckpt.legacy.loading import load, objects
from jaxckpt.legacy.model import Model
from jaxckpt.legacy.rewriting import rewrite

if TYPE_CHECKING:
    from jaxckpt.legacy import cudamat
    from jaxckpt.legacy.forward import register_layer, register_op

__all__ = ["Model", "cudamat", "load", "objects", "register_layer", "register_op", "rewrite"]


def __getattr__(name: str) -> Any:
    # Opening a file needs neither the tables of layers and ops nor protobuf.
    if name == "cudamat":
        return importlib.import_module("jaxckpt.legacy.cudamat")
    if name in ("register_layer", "register_op"):
        return getattr(importlib.import_module("jaxckpt.legacy.forward"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
