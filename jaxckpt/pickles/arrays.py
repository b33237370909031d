"""NumPy arrays, dtypes and scalars, decoded from the nodes that spell them."""

import math
import re
from typing import Any

import ml_dtypes
import numpy as np

from jaxckpt import limits
from jaxckpt.errors import CheckpointError, CorruptError, UnsupportedError
from jaxckpt.pickles.nodes import ByteString, Global, Inert, Instance, Persistent, as_bytes, as_text
from jaxckpt.text import printable

GPU_WRAPPERS = frozenset(
    {
        "theano.sandbox.cuda.type.CudaNdarray_unpickler",
        "theano.sandbox.gpuarray.type.GpuArray_unpickler",
        "theano.gpuarray.type.GpuArray_unpickler",
        "aesara.gpuarray.type.GpuArray_unpickler",
        "cupy.array",
        "cupy.creation.from_data.array",
        "cupy._creation.from_data.array",
        "cupy.core.core.array",
        "cupy._core.core.array",
        "chainer.cuda._reconstruct",
    }
)
"""Calls that move their first argument, an ordinary array, to a GPU."""

# JAX and dill pickle an array as a call of one of these on NumPy's (function, arguments, state).
_FORWARDERS = frozenset({"_reconstruct_array", "reconstruct_device_array", "_create_array"})
_TYPE_CODE = re.compile(r"[biufcSUVOMm]\d{1,9}")
_SMALL_TYPE = re.compile(r"bfloat16|float[468]_e\w+|u?int[24]")


def unwrap(node: Inert) -> Inert:
    """Return the array inside a GPU library's wrapper. Any other node is returned as it is."""
    is_call = type(node) is Instance and node.args and type(node.callable) is Global
    if is_call:
        name = node.callable.full_name
        if name in GPU_WRAPPERS or name == "numpy.asarray":
            return node.args[0]
    return node


def is_array(node: Inert) -> bool:
    """Tell whether `to_array` would give an array. An array of objects is not one."""
    node = unwrap(node)
    if type(node) is Persistent:
        return node.value is not None
    if type(node) is not Instance:
        return isinstance(node, np.ndarray)
    if node.value is not None:
        return True
    parts = _parts(node)
    return parts is not None and type(parts[3]) is not list


def to_array(node: Inert) -> np.ndarray | None:
    """Return the array that a node stands for, from a CPU or a GPU, or None for another node.

    One node always gives the same array, with the byte and memory order of the file.
    """
    if not is_array(node):
        return None
    node = unwrap(node)
    if isinstance(node, np.ndarray):
        return node
    if node.value is None:
        node.value = _decode(*_parts(node))  # type: ignore[misc]
    return node.value


def mask_of(node: Inert) -> np.ndarray | None:
    """Return the mask of a masked array that hides some values, or None for another node."""
    if type(node) is not Instance:
        return None
    if _is_numpy(node, "_mareconstruct"):
        state = node.state
    elif node.class_name in _FORWARDERS and len(node.args) >= 3:
        state = node.args[2]
    else:
        return None
    if type(state) is not tuple or len(state) != 7:
        return None
    array = to_array(node)
    if array is None:
        return None
    dtype = np.ma.make_mask_descr(array.dtype)
    data = as_bytes(state[5])
    if data is None or len(data) != array.size * dtype.itemsize:
        raise damaged("A pickled masked array has a damaged mask.")
    if not np.frombuffer(data, np.uint8).any():
        return None
    return np.ndarray(array.shape, dtype, bytearray(data), order="F" if state[3] else "C")


def object_items(node: Inert) -> list[Inert] | None:
    """Return the items of an array of objects in C order, or None for another node."""
    parts = _parts(node) if type(node) is Instance else None
    return parts[3] if parts is not None and type(parts[3]) is list else None


def to_scalar(node: Inert) -> Inert:
    """Return a NumPy scalar or 0-d array as a Python value, and any other node as it is."""
    if type(node) is not Instance and type(node) is not Persistent:
        return node
    array = to_numpy_scalar(node)
    if array is None:
        array = to_array(node)
    if array is None or array.ndim:
        return node
    try:
        return array.item()
    except (ValueError, SystemError):  # NumPy raises SystemError for an invalid code point.
        raise damaged("A pickled NumPy string is damaged.") from None


def to_numpy_scalar(node: Inert) -> np.ndarray | None:
    """Return a NumPy scalar as a 0-d array of its dtype, or None for another node."""
    if type(node) is not Instance or len(node.args) != 2 or not _is_numpy(node, "scalar"):
        return None
    return (
        None if to_dtype(node.args[0]).hasobject else _decode((), node.args[0], False, node.args[1])
    )


def to_dtype(node: Inert) -> np.dtype[Any]:
    """Return the dtype that a `numpy.dtype` node spells."""
    try:
        return _dtype(node, [limits.NESTING.value * 10], 0)
    except CheckpointError:
        raise
    except (TypeError, ValueError, LookupError, OverflowError, AttributeError, Warning):
        raise damaged("A pickled array has a damaged dtype.") from None


def byte_count(shape: Inert, dtype: np.dtype[Any]) -> int:
    """Return the size of an array whose shape comes from a file."""
    sound = type(shape) is tuple and len(shape) <= 64
    if not sound or not all(type(n) is int and 0 <= n < 1 << 63 for n in shape):
        raise damaged("A pickled array has a damaged shape.")
    # An item of size 0 counts as one byte, since copying or printing it still takes time.
    limits.DECLARED_BYTES.check(math.prod(shape) * max(dtype.itemsize, 1), "A pickled array")
    return math.prod(shape) * dtype.itemsize


def become_array(node: Instance, state: Inert) -> None:
    """Turn a node, in place, into the call with which every version of NumPy rebuilds an array."""
    node.callable = Global("numpy.core.multiarray", "_reconstruct")
    node.args = (Global("numpy", "ndarray"), (0,), ByteString("b"))
    node.how = "reduce"
    node.state = state


def _is_numpy(node: Instance, *names: str) -> bool:
    maker = node.callable
    return type(maker) is Global and maker.name in names and maker.module.startswith("numpy")


def _parts(node: Instance) -> tuple[Inert, Inert, bool, Inert] | None:
    """Return the shape, dtype, whether it is in Fortran order, and data of an array node."""
    if _is_numpy(node, "_frombuffer") and len(node.args) >= 4:
        data, dtype, shape, order = node.args[:4]
        if len(node.args) > 4 and order == "K":
            return (shape, node.args[4]), dtype, False, data
        return shape, dtype, order == "F", data
    if _is_numpy(node, "_reconstruct"):
        state = node.state
    elif _is_numpy(node, "_mareconstruct") and type(node.state) is tuple:
        state = node.state[:5]
    elif len(node.args) >= 3 and node.class_name in _FORWARDERS:
        state = node.args[2]
    else:
        return None
    if type(state) is not tuple or len(state) < 4:
        return None
    shape, dtype, fortran, data = state[1:5] if type(state[0]) is int and state[4:] else state[:4]
    return shape, dtype, fortran is True or (type(fortran) is int and fortran == 1), data


def _decode(shape: Inert, dtype_node: Inert, fortran: bool, data_node: Inert) -> np.ndarray:
    axes = None
    if type(shape) is tuple and len(shape) == 2 and type(shape[0]) is tuple:
        shape, axes = shape
    dtype = to_dtype(dtype_node)
    data = as_bytes(data_node)
    wanted = byte_count(shape, dtype)
    if data is None or dtype.hasobject or (len(data) != wanted and dtype.itemsize):
        raise damaged(
            f"A pickled array of {dtype.name}{list(shape)} does not hold its {wanted:,} bytes. "
            "The file is damaged, or an editor saved it in another encoding."
        )
    buffer = bytearray(data) if isinstance(data, bytes) else data
    try:
        array = np.ndarray(shape, dtype, buffer, order="F" if fortran else "C")
        return array if axes is None else array.transpose(axes)
    except (TypeError, ValueError, OverflowError):
        raise damaged("A pickled array has a damaged shape.") from None


def _dtype(node: Inert, budget: list[int], depth: int) -> np.dtype[Any]:
    budget[0] -= 1
    limits.NESTING.check(depth * 4 if budget[0] > 0 else limits.NESTING.value + 1, "A dtype")
    if not _is_numpy(node, "dtype"):
        raise UnsupportedError(f"Arrays of dtype {printable(node.full_name)} cannot be read.")
    code = node.args[0]
    state = node.state
    if type(code) is Global and _SMALL_TYPE.fullmatch(code.name):
        return np.dtype(getattr(ml_dtypes, code.name))
    if type(code) is Global and code.name == "record":
        code = "V0"
    code = as_text(code) or ""
    if not _TYPE_CODE.fullmatch(code):
        raise ValueError(code)
    if code[0] == "O":
        return np.dtype(object)
    order = as_text(state[1])
    subarray = state[2]
    names = state[3]
    fields = state[4]
    if order not in ("<", ">", "|", "="):
        raise ValueError(order)
    if subarray is not None:
        base = _dtype(subarray[0], budget, depth + 1)
        byte_count(subarray[1], base)
        return np.dtype((base, subarray[1]))
    if names is not None:
        layout = {
            "names": [as_text(name) for name in names],
            "formats": [_dtype(fields[name][0], budget, depth + 1) for name in names],
            "offsets": [int(fields[name][1]) for name in names],
            "titles": [as_text((*fields[name], None)[2]) for name in names],
            "itemsize": int(state[5]),
        }
        return np.dtype(layout)  # type: ignore[call-overload]
    if code[0] in "Mm":
        unit, step = state[8][1][:2]
        unit = str(as_bytes(unit) or b"", "ascii")
        code += "" if unit == "generic" else f"[{int(step)}{unit}]"
    elif code[0] == "U":  # The count in the code is in characters or bytes, by version.
        code = f"U{state[5] // 4}"
    return np.dtype(order + code)


def damaged(message: str) -> CorruptError:
    """Return the error for a damaged array. Whoever has opened its file adds that file's name."""
    return CorruptError(message, _lacks_file_name=True)
