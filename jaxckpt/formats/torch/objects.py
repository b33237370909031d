"""The inert graph of a PyTorch pickle as a pytree, with `Lazy` arrays for its tensors."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxckpt import pickles
from jaxckpt.containers.pickled_trees import Converter
from jaxckpt.errors import UnsupportedError
from jaxckpt.formats.torch import four_bits
from jaxckpt.pickles import Global, Inert, Instance, Persistent
from jaxckpt.pickles.arrays import to_numpy_scalar
from jaxckpt.sources import strided
from jaxckpt.sources.lazy import Lazy, in_memory, unreadable
from jaxckpt.sources.omissions import Omission
from jaxckpt.sources.parser_errors import declared
from jaxckpt.text import printable
from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.encoding import decode_dtype, naturals, require
from jaxckpt.tree.outline import Region
from jaxckpt.tree.paths import label
from jaxckpt.tree.record import Origin, Record

_STORAGES = {
    "Bool": "?", "Byte": "u1", "Char": "i1", "Short": "i2", "Int": "i4", "Long": "i8",
    "Half": "f2", "BFloat16": ml_dtypes.bfloat16, "Float": "f4", "Double": "f8",
    "ComplexFloat": "c8", "ComplexDouble": "c16", "Untyped": "u1",
    "QUInt8": "u1", "QInt8": "i1", "QInt32": "i4", "QUInt4x2": "u1", "QUInt2x4": "u1",
}  # fmt: skip
_TENSORS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_WRAPPERS = (
    "_rebuild_parameter", "_rebuild_parameter_with_state", "Parameter",
    "_rebuild_device_tensor_from_numpy", "_rebuild_device_tensor_from_cpu_tensor",
)  # fmt: skip
_SUBCLASSES = ("_rebuild_from_type", "_rebuild_from_type_v2")
_MODULE_PARTS = "_parameters", "_buffers", "_modules"
_ATTRIBUTE = "an attribute of a tensor"
_NOT_PLAIN = {
    "ShardedTensor": "is a ShardedTensor: save it with torch.distributed.checkpoint",
    "_rebuild_qtensor": "is a quantized tensor: save its .dequantize()",
    "_rebuild_sparse_tensor": "is a sparse tensor: save its .to_dense()",
    "_rebuild_nested_tensor": "is a nested tensor: save its .unbind()",
    "_rebuild_meta_tensor_no_storage": "is a meta tensor, which has no values",
}


class Storage(NamedTuple):
    """Where the data of a storage lies."""

    fill: strided.Fill
    start: int
    size: int


def storage_dtype(cls: Global) -> DType:
    """Return the dtype of a class such as `torch.FloatStorage`."""
    name = cls.name.removesuffix("Storage")
    if name not in _STORAGES and cls.name.endswith("Storage"):
        raise UnsupportedError(
            f"A tensor is kept in a {printable(cls.full_name)}, which jaxckpt does not know. Save "
            "it in one of PyTorch's own dtypes."
        )
    return np.dtype(_STORAGES[name])


def tensor_dtype(name: str) -> DType | None:
    """Return what one stored element of a dtype such as `torch.float32` is, if NumPy has that."""
    if name == four_bits.NAME:
        return np.dtype(np.uint8)
    try:
        return np.dtype(bool) if name == "bool" else decode_dtype(name)
    except UnsupportedError:
        return None


class TorchConverter(Converter):
    """Converts the pickles of one save. Call it while `parsing`.

    A mapping becomes a dict, a module its state dict, a class its name, and any other object a
    `Record` of its attributes.

    Attributes:
        known: The tensor of each persistent id. Only the tar layout, which describes its tensors
            outside the pickle, sets this.
    """

    def __init__(self, stored: Callable[[str], Storage], big_endian: bool, name: str) -> None:
        super().__init__(name)
        self._stored = functools.cache(stored)
        self._big_endian = big_endian
        self._tensors: dict[Any, Lazy] = {}
        self._passed_over: list[tuple[Omission, Inert]] = []
        self._layouts: list[Inert] = []
        self.known: Mapping[str, Lazy] = {}

    def omissions(self, storages: Iterable[str]) -> list[Omission]:
        """Name the attributes that were passed over and hold a tensor of their own.

        Also name those of the file's `storages` for which nothing else accounts.
        """
        seen = set(self.done)
        omissions = []
        for omission, top in self._passed_over:
            pending = [top]
            has_tensor = False
            for node in pending:
                if type(node) in pickles.nodes.COMPOUND and id(node) not in seen:
                    seen.add(id(node))
                    if self._is_tensor(node):
                        has_tensor = True
                    else:
                        pending += pickles.children(node)
            if has_tensor:
                omissions.append(omission)
        unused = set(storages) - {identity[0] for identity in self._tensors}
        named = [
            node for node, value, _ in self.done.values() if type(value) is Lazy and value.problem
        ]
        passed_over = (node for _, node in self._passed_over)
        for node in pickles.walk(*named, *self._layouts, *passed_over):
            if not unused:
                break
            if type(node) is Persistent and self._is_tensor(node):
                unused.discard(node.id[2])
        reason = "data that no tensor of its tree uses"
        return omissions + [Omission(f"storage {key}", reason) for key in sorted(unused)]

    def _is_tensor(self, node: Inert) -> bool:
        if type(node) is Instance and (node.class_name in _TENSORS or pickles.is_array(node)):
            return True
        return type(node) is Persistent and type(node.id) is tuple and node.id[0] == "storage"

    def _pass_over(self, state: Inert, reason: str, kind: Any = "weights") -> None:
        """Note the attributes in a state that the tree will lack, for `omissions` to look into."""
        parts = state if type(state) is tuple else (state,)
        for part in parts:
            for key, node in (pickles.as_dict(part) or {}).items():
                if type(node) in pickles.nodes.COMPOUND and node:
                    self.nodes += 1
                    name = label([*self.path, pickles.as_text(key)])
                    self._passed_over.append((Omission(name, reason, kind), node))

    def wrap(self, node: Instance, attributes: dict[Any, Any]) -> Any:
        origin = Origin("custom", f"{node.module}:{node.class_name}", None)
        return Record(origin, attributes.items())

    def special(self, node: Instance | Persistent) -> Any:
        if isinstance(node, Persistent):
            if self.known:
                is_class = isinstance(node.id, tuple)
                return self.atom(node.id[0]) if is_class else self.known[str(node.id)]
            if node.id[0] == "module":  # The older layouts store the code of each module's class.
                return self.atom(node.id[1])
            return self.convert(
                Instance(Global("torch", _TENSORS[0]), (node, 0, node.id[4:5], (1,)))
            )
        array = to_numpy_scalar(node)
        if array is not None:
            return in_memory(array, "scalar")
        array = pickles.to_array(node)
        if array is not None:
            return in_memory(array, "numpy")
        if "_parameters" in node and "_modules" in node:
            return self._state_dict(node)
        return self._of_torch(node) if node.module.partition(".")[0] == "torch" else NotImplemented

    def _of_torch(self, node: Instance) -> Any:
        maker = node.class_name
        args = node.args
        if maker in _TENSORS:
            return self._tensor(maker, args)
        if maker in _WRAPPERS or maker == "Size":
            self._pass_over(args[3] if len(args) > 3 else None, _ATTRIBUTE)
            if maker == "Parameter" and not args:  # PyTorch 0.1 sets the tensor as its state.
                return self.convert(node.state[0])
            return self.convert(args[0])
        if maker in _SUBCLASSES and getattr(args[0], "name", "") == "_rebuild_wrapper_subclass":
            return self._wrapper_subclass(args[1], args[2], args[3])
        if maker in _SUBCLASSES:
            self._pass_over(args[3], _ATTRIBUTE)
            return self.convert(Instance(args[0], args[2]))
        if maker == "device":
            return ":".join(str(self.atom(part)) for part in args if isinstance(part, str | int))
        if maker in _NOT_PLAIN:
            return unreadable(_NOT_PLAIN[maker])
        if maker.startswith("_rebuild"):
            return unreadable(f"is made by {node.full_name}: save a plain tensor in its place")
        return NotImplemented

    def _wrapper_subclass(self, cls: Global, args: tuple[Inert, ...], state: Inert) -> Any:
        """Return a DTensor's values if this file has all of them. No other wrapper's are known."""
        parts = state if type(state) is tuple else (state,)
        fields = {
            key: value for part in parts for key, value in (pickles.as_dict(part) or {}).items()
        }
        if cls.name in _NOT_PLAIN:
            return unreadable(_NOT_PLAIN[cls.name])
        if cls.name != "DTensor" or "_local_tensor" not in fields:
            return unreadable(f"is a {cls.full_name}, whose own code makes its values")
        local = self.convert(fields["_local_tensor"])
        layout = fields["_spec"]
        self._layouts.append(layout)  # Its mesh has a tensor of ranks.
        placements = pickles.as_list(layout["placements"]) or []
        is_sum = any("Partial" in placement.class_name for placement in placements)
        if isinstance(local, Lazy) and local.problem:
            return local
        shape = naturals(pickles.as_list(args[2]))
        if getattr(args[1], "name", "") == four_bits.NAME:
            shape = four_bits.unpacked_shape(shape)
        if not isinstance(local, Lazy) or is_sum or local.spec.shape != shape:
            return unreadable(
                "is a DTensor, of which this file has one rank's part: save its .full_tensor(), or "
                "use torch.distributed.checkpoint"
            )
        return local

    def _state_dict(self, module: Instance) -> dict[str, Any]:
        transient = set(pickles.as_list(module.get("_non_persistent_buffers_set")) or ())
        self.nodes += len(transient)
        state_dict: dict[str, Any] = {}
        for part in _MODULE_PARTS:
            for key, item in (pickles.as_dict(module.get(part)) or {}).items():
                if key in transient:
                    self._pass_over({key: item}, "a buffer that is not persistent", "aside")
                value = None if key in transient else self.under(key, item)
                if isinstance(value, dict):
                    state_dict |= {f"{key}.{inner}": leaf for inner, leaf in value.items()}
                elif value is not None:
                    state_dict[str(key)] = value
        others = {key: item for key, item in module.attrs.items() if key not in _MODULE_PARTS}
        self._pass_over(others, "a module's attribute that is no parameter or buffer")
        return state_dict

    def _tensor(self, maker: str, args: tuple[Inert, ...]) -> Lazy:
        reference, offset, shape, strides = args[:4]
        _, cls, key, _, _, *view = reference.id
        require(isinstance(key, str), "the name of a storage")
        if maker.endswith("v3"):
            dtype = tensor_dtype(args[6].name)
            rest = args[7:]
            if dtype is None:
                return unreadable(f"is of dtype {args[6].full_name}, which NumPy does not have")
        elif cls.name.removesuffix("Storage") in _STORAGES:
            dtype = storage_dtype(cls)
            rest = args[6:]
        else:
            return unreadable(f"is kept in a {cls.full_name}, which jaxckpt does not know")
        # PyTorch 0.3 and earlier could make a storage of part of another.
        offset = sum(naturals([offset, view[0][1] if view and view[0] else 0]))
        flags = frozenset(flag for flag in ("conj", "neg") if rest and (rest[0] or {}).get(flag))
        if maker.endswith("v3") and args[6].name == four_bits.NAME:
            flags |= {four_bits.NAME}
        return self.view(key, dtype, offset, pickles.as_list(shape), strides, flags)

    def view(
        self, key: str, dtype: DType, offset: int, shape: Any, steps: Any, flags: frozenset[str]
    ) -> Lazy:
        """Return the tensor at some place in a storage."""
        spec = declared(shape, dtype, self.name)
        strides = naturals(steps)
        # A state dict holds a new tensor object for each name of a tied weight.
        identity = key, offset, spec, strides, flags
        if identity not in self._tensors:
            data = self._stored(key)
            last = offset + sum(
                (length - 1) * step for length, step in zip(spec.shape, strides, strict=True)
            )
            fits = offset >= 0 and (last + 1) * dtype.itemsize <= data.size
            require(not spec.nbytes or fits, "a tensor's extent")
            start = data.start + offset * dtype.itemsize
            array = strided.stored_array(spec, data.fill, start, strides)
            if four_bits.NAME in flags:
                self._tensors[identity] = four_bits.unpacked(array)
            else:
                self._tensors[identity] = Lazy(spec, functools.partial(self._read, array, flags))
        return self._tensors[identity]

    def _read(self, array: Lazy, flags: frozenset[str], region: Region | None) -> np.ndarray:
        values = array.read(region)
        if self._big_endian:
            width = values.itemsize // (2 if values.dtype.kind == "c" else 1)
            values.reshape(-1).view(f"u{width}").byteswap(inplace=True)
        # A view can carry a conjugation or a negation that has not been applied yet.
        if "conj" in flags:
            np.conjugate(values, out=values)
        if "neg" in flags:
            np.negative(values, out=values)
        return values
