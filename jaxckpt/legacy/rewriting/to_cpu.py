"""Replaces what needs a GPU by its counterpart on the CPU."""

import re
from collections.abc import Iterator

import numpy as np

from jaxckpt import pickles
from jaxckpt.legacy.arrays.variables import attribute
from jaxckpt.legacy.rewriting.edits import Editor, drop_compiled_graphs, dtype_node, new
from jaxckpt.legacy.rewriting.pooling import replace_pooling
from jaxckpt.pickles import ByteString, Global, Inert, Instance
from jaxckpt.pickles.arrays import damaged

_GPU_NAME = re.compile(
    r"(theano|aesara)\.(sandbox\.)?(cuda|gpuarray)\.|(cupyx?|pycuda|pygpu|cuda_ndarray)\."
    r"|.*\.rng_mrg\.GPU|pylearn2\.(sandbox\.cuda_convnet|linear\.cudnn2d)\."
    r"|lasagne\.layers\.(dnn|corrmm|cuda_convnet)\.|chainer\.(backends\.)?cuda\.(Gpu|_reconstruct)"
)
_THEANO_CLASSES = {
    "SharedVariable": "tensor.sharedvar.TensorSharedVariable",
    "Variable": "tensor.var.TensorVariable",
    "Constant": "tensor.var.TensorConstant",
    "Type": "tensor.type.TensorType",
}
_TRANSFERS = ("HostFromGpu", "GpuFromHost", "GpuContiguous", "GpuToGpu")
_GPU_TYPE_FIELDS = ("context_name", "typecode", "ndim")


def gpu_names(root: Inert) -> Iterator[str]:
    """Yield the name of each class and function under a root that needs a GPU."""
    names = {
        c for node in pickles.walk([root]) for c in pickles.children(node) if type(c) is Global
    }
    return (name.full_name for name in names if _GPU_NAME.match(name.full_name))


def to_cpu(editor: Editor) -> None:
    """Edit a pickle for the CPU. What has no counterpart there is left as it is."""
    for persistent in editor.pickle.persistents:
        editor.retag(persistent, on_gpu=False)
    if any(gpu_names(editor.pickle.root)):
        drop_compiled_graphs(editor)
    nodes = editor.instances()
    # Theano has moved classes between modules, so the file's own spelling of one is the best.
    known = {node.class_name: node.cls for node in nodes if node.module.startswith("theano.tensor")}
    _reshape_random_state(editor, nodes, known)
    if replace_pooling(editor, nodes):
        nodes = editor.instances()
    for node in nodes:
        if node.full_name in pickles.arrays.GPU_WRAPPERS and node.args:
            _unwrap(editor, node)
        elif _GPU_NAME.match(node.full_name):
            _theano(editor, node, known)
            _layer(editor, node)
        _device_fields(editor, node)


def _unwrap(editor: Editor, wrapper: Instance) -> None:
    editor.changes[wrapper.class_name.removesuffix("_unpickler")] += 1
    array = wrapper.args[0]
    if type(array) is Instance:
        wrapper.callable = array.callable
        wrapper.args = array.args
        wrapper.how = array.how
        wrapper.state = array.state
        wrapper.value = array.value
    else:
        editor.call_instead(wrapper, "numpy.asarray", array)


def _theano(editor: Editor, node: Instance, known: dict[str, Global]) -> None:
    package = node.module.partition(".")[0]
    name = node.class_name
    kind = re.sub("^(CudaNdarray|GpuArray)", "", name)
    if kind != name and kind in _THEANO_CLASSES:
        default = f"{package}.{_THEANO_CLASSES[kind]}"
        cls = known.get(default.rpartition(".")[2], default)
        if kind == "Type":
            fields = _type_fields(pickles.as_text(node.get("dtype")) or "float32")
            editor.change(node, cls, _GPU_TYPE_FIELDS, **fields)
        else:
            editor.change(node, cls, ("get_value_return_ndarray",))
    elif name in _TRANSFERS:
        editor.change(node, f"{package}.compile.ops.ViewOp", ("context_name",))
    elif name in ("GPU_mrg_uniform", "GPUA_mrg_uniform"):
        editor.change(node, f"{package}.sandbox.rng_mrg.mrg_uniform")


def _type_fields(dtype: str) -> dict[str, Inert]:
    if not re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)", dtype):
        raise damaged(f"A GPU variable has the unknown dtype {dtype[:40]!r}.")
    numpy_dtype = dtype_node(np.dtype(dtype))
    return {"dtype": ByteString(dtype), "numpy_dtype": numpy_dtype, "sparse_grad": False}


def _reshape_random_state(editor: Editor, nodes: list[Instance], known: dict[str, Global]) -> None:
    """Give random state its true type: a `CudaNdarray` holds its int32 bits as flat float32."""
    draws = [n for n in nodes if getattr(n.get("op"), "class_name", "") == "GPU_mrg_uniform"]
    ends = [pickles.as_list(draw.get(side)) for draw in draws for side in ("inputs", "outputs")]
    states = [end[0] for end in ends if end and type(end[0]) is Instance]
    arrays = {id(array): array for array in map(_stored, states) if array is not None}
    holders = [n for n in nodes if id(_stored(n)) in arrays] if arrays else []
    cls = known.get("TensorType", "theano.tensor.type.TensorType")
    matrix = new(cls, broadcastable=(False, False), name=None, **_type_fields("int32"))
    for node in (*states, *holders):
        node.attrs["type"] = matrix
    for node in arrays.values():
        bits = pickles.to_array(node)
        if bits is None or bits.dtype.itemsize != 4:
            raise damaged("The random state of a GPU is not an array of float32.")
        # A stream has six numbers. A graph that was saved with dummy values may have fewer.
        rows = bits.reshape(-1).view(np.int32).reshape(-1, 1 if bits.size % 6 else 6)
        editor.set_array(node, rows)


def _stored(node: Instance) -> Inert:
    """Return the array node in a shared variable or in its container."""
    storage = attribute(node, "container", "storage") or node.get("storage")
    return pickles.unwrap(storage[0]) if type(storage) is list and storage else None


def _layer(editor: Editor, node: Instance) -> None:
    name = node.class_name
    if name == "Cudnn2D":
        renamed = {key: node.get(f"_{key}") for key in ("input_space", "output_axes")}
        dropped = ("_input_space", "_output_axes", "_conv_op", "_desc")
        editor.change(node, "pylearn2.linear.conv2d.Conv2D", dropped, **renamed)
    elif name == "Conv2DDNNLayer" and "n" in node:  # Lasagne 0.1's CPU layer always flips.
        convolution = Global("theano.tensor.nnet", "conv2d")
        editor.change(node, "lasagne.layers.conv.Conv2DLayer", convolution=convolution)
    elif name in ("Pool2DDNNLayer", "MaxPool2DDNNLayer"):
        mode = ByteString("average_inc_pad") if node.get("mode") == "average" else node.get("mode")
        cls = f"lasagne.layers.pool.{name.replace('DNN', '')}"
        editor.change(node, cls, ignore_border=True, mode=mode)
    elif name == "BatchNormDNNLayer":
        editor.change(node, "lasagne.layers.normalization.BatchNormLayer")
    elif name == "GpuDevice":
        node.state = None
        editor.change(node, "chainer.backends._cpu.CpuDevice")


def _device_fields(editor: Editor, node: Instance) -> None:
    """Change the attributes by which an object of any class remembers its device."""
    if node.class_name == "MRG_RandomStreams" and node.get("use_cuda"):
        editor.change(node, use_cuda=False)
    if "_persistent" not in node:
        return
    if node.get("_cpu") is False:
        editor.change(node, _cpu=True, _device_id=None)
    for field in ("_device", "_dev_id"):  # chainer-chemistry keeps a GPU's number of its own.
        number = node.get(field)
        if type(number) is int and number >= 0:
            editor.change(node, None, (), **{field: -1})
