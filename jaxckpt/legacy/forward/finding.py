"""Which objects of a file are models, and what lies around them."""

from jaxckpt import pickles
from jaxckpt.legacy.arrays.model_file import ModelFile
from jaxckpt.legacy.forward import registry
from jaxckpt.legacy.forward.lasagne import network
from jaxckpt.legacy.forward.locate import members, outermost
from jaxckpt.legacy.forward.stored import as_container
from jaxckpt.legacy.keras import layers as keras
from jaxckpt.pickles import Inert, Instance
from jaxckpt.tree.paths import parse_path

_LIBRARIES = (
    "sklearn",
    "nolearn",
    "sknn",
    "blocks",
    "keras",
    "dbn",
    "gdbn",
    "deepnet",
    "neon",
    "theanets",
)


def is_model(node: Instance) -> bool:
    """Tell whether an object is a link, a model of pylearn2 or Keras, or of a class with a rule."""
    if "_is_group" in node:  # Keras 2 pickles its file in place of its layers.
        return False
    if registry.find_rule(node.cls) is not None:
        return not registry.key_of(node.cls).startswith(("theano.", "functools.", "lasagne."))
    is_link = "_persistent" in node or keras.is_model(node)
    return is_link or "names_to_del" in node or ("input_space" in node and "layers" in node)


def models_in(root: Inert) -> dict[Instance, str]:
    """Return the outermost models, and the layers of Lasagne outside them, with their paths."""
    return outermost(root, lambda node: is_model(node) or network.is_layer(node))


def _wrapper_around(root: Inert, path: str) -> Instance | None:
    """Return the first object on the way to a model whose own code may have done more."""
    node = root
    for key in parse_path(path):
        is_known = type(node) is not Instance or node.full_name == "pylearn2.train.Train"
        if not is_known and as_container(node) is None:
            return node
        node = members(node)[str(key)]
    return None


def wrapper_of(root: Inert, paths: dict[Instance, str]) -> Instance | None:
    """Return an object of an unknown class that holds what `models_in` found, if there is one."""
    return next(filter(None, (_wrapper_around(root, path) for path in paths.values())), None)


def is_video_model(model_file: ModelFile) -> bool:
    """Tell whether a file holds the weights of unsupervised-videos."""
    return model_file.library == "cudamat" and isinstance(model_file.root, dict)


def is_ensemble(model_file: ModelFile, paths: dict[Instance, str]) -> bool:
    """Tell whether a file is a list of pylearn2's models, as cross-validation saves it."""
    return model_file.library == "pylearn2" and pickles.as_list(model_file.root) == list(paths)


def parts_among(paths: dict[Instance, str]) -> dict[Instance, str]:
    """Return some models, without the layers of Lasagne that others of them read."""
    ends = network.ends_among(list(filter(network.is_layer, paths)))
    return {
        node: path for node, path in paths.items() if node in ends or not network.is_layer(node)
    }


def foreign_models(root: Inert) -> dict[Instance, str]:
    """Return the outermost objects of libraries that have architectures, with their paths."""
    return outermost(root, lambda node: node.module.partition(".")[0] in _LIBRARIES)
