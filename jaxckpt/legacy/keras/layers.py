"""The layers inside a Keras model, and the weights that each has, in the order of its file."""

import re
from collections.abc import Iterator

from jaxckpt import pickles
from jaxckpt.pickles import Inert, Instance

STATISTICS = ("running_mean", "running_std")

_DENSE = """Dense TimeDistributedDense MaxoutDense Convolution1D Convolution2D Convolution3D
    AtrousConvolution1D AtrousConvolution2D Deconvolution2D LocallyConnected1D LocallyConnected2D"""
_WEIGHTS = dict.fromkeys(_DENSE.split(), "W b") | {
    "Highway": "W b W_carry b_carry",
    "Embedding": "W",
    "BatchNormalization": "gamma beta running_mean running_std",
    "PReLU": "alphas",
    "ParametricSoftplus": "alphas betas",
    "SReLU": "t_left a_left t_right a_right",
    "SimpleRNN": "W U b",
    "GRU": "W_z U_z b_z W_r U_r b_r W_h U_h b_h",
    "LSTM": "W_i U_i b_i W_c U_c b_c W_f U_f b_f W_o U_o b_o",
}
_ENDING = re.compile(
    "(.+?)_({})(?:_\\d+)?(?::\\d+)?".format(
        "|".join(sorted({*" ".join(_WEIGHTS.values()).split()}))
    )
)


def split_name(weight: str) -> tuple[str, str] | None:
    """Return the layer and the attribute in a weight's name, such as `lstm_1_W_i:0`."""
    found = _ENDING.fullmatch(weight)
    return None if found is None else (found[1], found[2])


def weights_of(layer: Instance) -> list[str]:
    """Return the attributes that hold a layer's own weights."""
    is_fused = layer.class_name in ("GRU", "LSTM") and layer.get("consume_less") == "gpu"
    names = _WEIGHTS.get("SimpleRNN" if is_fused else layer.class_name, "").split()
    return [name for name in names if layer.get("bias", True) or name not in ("b", "b_carry")]


def name_of(layer: Instance) -> str:
    """Return a layer's name, or nothing."""
    return pickles.as_text(layer.get("name") or layer.get("_name")) or ""


def is_model(node: Inert) -> bool:
    """Tell whether a node is a `Sequential`, a `Model` or a `Graph`, of any class."""
    if type(node) is not Instance:
        return False
    is_sequential = node.module.startswith("keras.") and node.class_name == "Sequential"
    return is_sequential or "node_config" in node or "output_layers_node_indices" in node


def inner_layers(layer: Instance) -> list[Instance]:
    """Return the layers that a model, a wrapper, or the `Merge` at a model's start holds."""
    if "forward_layer" in layer:
        found = [layer["forward_layer"], layer.get("backward_layer")]
    elif "node_config" in layer:
        found = list((pickles.as_dict(layer.get("nodes")) or {}).values())
    else:
        found = pickles.as_list(layer.get("layers")) or [layer.get("layer")]
    return [node for node in found if type(node) is Instance]


def flattened(model: Instance) -> list[Instance]:
    """Return the layers with a group in Keras 1's HDF5. A first `Merge` gives way to its own."""
    layers = inner_layers(model)
    if layers and "input_layers" not in model and "mode" in layers[0] and "layers" in layers[0]:
        branches = (
            flattened(inner) if is_model(inner) else [inner] for inner in inner_layers(layers[0])
        )
        layers = [*(layer for branch in branches for layer in branch), *layers[1:]]
    return list(dict.fromkeys(layers))


def within(layer: Instance, frozen: bool = False) -> Iterator[tuple[Instance, bool]]:
    """Yield a layer and all that lie in it, each once, and whether it is left out of training."""
    seen = set()
    pending = [(layer, frozen)]
    while pending:
        layer, frozen = pending.pop()
        if layer not in seen:
            seen.add(layer)
            frozen = frozen or not layer.get("trainable", layer.get("_trainable", True))
            yield layer, frozen
            pending += [(inner, frozen) for inner in reversed(inner_layers(layer))]
