"""Turns cuDNN's pooling, and its gradient, into the CPU's ops."""

from jaxckpt import pickles
from jaxckpt.legacy.arrays.variables import attribute
from jaxckpt.legacy.rewriting.edits import Editor, new
from jaxckpt.pickles import ByteString, Inert, Instance

_TENSORS = {"GpuDnnPool": 1, "GpuDnnPoolGrad": 3}
"""How many of an op's inputs come before those that describe its window."""


def replace_pooling(editor: Editor, nodes: list[Instance]) -> bool:
    """Replace each that has a constant 2-D window, and return whether there are any.

    The new ops hold their windows themselves, as up to Theano 0.8. Later releases upgrade those.
    """
    found = [n for n in nodes if getattr(n.get("op"), "class_name", "") in _TENSORS]
    for node in found:
        name = node["op"].class_name
        inputs = list(pickles.as_list(node.get("inputs")) or ())
        tensors = inputs[: _TENSORS[name]]
        window = inputs[_TENSORS[name] :]
        # Up to Theano 0.7 a descriptor holds the window, and then it comes as three inputs.
        descriptor = attribute(window[0], "owner", "op") if len(window) == 1 else None
        if descriptor is not None:
            settings = [
                descriptor.get("ws"),
                descriptor.get("stride"),
                descriptor.get("pad", (0, 0)),
            ]
        else:
            settings = list(map(_constant_vector, window))
        if len(settings) != 3 or any(
            type(setting) is not tuple or len(setting) != 2 for setting in settings
        ):
            continue
        mode = (descriptor or node["op"]).get("mode")
        mode = {"average": "average_inc_pad", "max_deterministic": "max"}.get(mode, mode)
        if name == "GpuDnnPool":
            cls = "downsample.DownsampleFactorMax" if descriptor else "pool.Pool"
        elif mode == "max":
            cls = "pool.MaxPoolGrad"
        else:
            cls = "pool.AveragePoolGrad"
            tensors = tensors[::2]
        op = new(
            f"theano.tensor.signal.{cls}",
            **dict(zip(("ds", "st", "padding"), settings, strict=True)),
            ignore_border=True,
            mode=ByteString(mode),
            ndim=2,
            openmp=False,
            _op_use_c_code=node["op"].get("_op_use_c_code", False),
        )
        node.attrs.update(op=op, inputs=tensors)
        editor.changes[name] += 1
    return bool(found)


def _constant_vector(variable: Inert) -> tuple[int, ...] | None:
    maker = attribute(variable, "owner")
    is_made = getattr(attribute(maker, "op"), "class_name", "") == "MakeVector"
    elements = maker["inputs"] if is_made else [variable]
    arrays = [pickles.to_array(attribute(element, "data")) for element in elements]
    integers = [array for array in arrays if array is not None and array.dtype.kind in "iu"]
    if len(integers) != len(arrays):
        return None
    return tuple(int(value) for array in integers for value in array.flat)
