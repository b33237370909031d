"""The nodes of a pickle that stand for a tree: a model that it holds as bytes, or a masked array.

The graph stays as the file has it, for `objects` and `rewrite`. Whoever looks for arrays asks here
what a node stands for.
"""

import contextlib
import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxckpt import limits, pickles
from jaxckpt.containers import signatures
from jaxckpt.errors import CheckpointError, CorruptError
from jaxckpt.formats import equinox, flax, hdf5, keras, npy, npz, packed, refused, safetensors
from jaxckpt.formats.torch import files as torch
from jaxckpt.legacy.files import compression, unpacking
from jaxckpt.legacy.files.streams import Stream
from jaxckpt.legacy.files.unpacking import UnpackedFile
from jaxckpt.pickles import Absent, Blob, ByteString, Inert, Instance
from jaxckpt.pickles.arrays import mask_of, to_numpy_scalar
from jaxckpt.pickles.nodes import COMPOUND
from jaxckpt.sources.base import Source
from jaxckpt.sources.lazy import TreeSource
from jaxckpt.sources.omissions import Omission
from jaxckpt.sources.parser_errors import declared, parsing
from jaxckpt.tree.encoding import decode_value, naturals
from jaxckpt.tree.nesting import Keys, nest, split_name
from jaxckpt.tree.outline import Node, Value, fold

_FORMATS = [module.FORMAT for module in (safetensors, torch, flax, keras, npz, equinox, npy, hdf5)]
_CANDIDATES = COMPOUND | {bytes, ByteString, Blob}
_SHORTEST = 16
_SHORTEST_REFUSED = 128
"""The signatures of protocol buffers are weak, and a short message is more likely a setting."""
_OPCODES_PER_MODEL = 200
_NAME = "the inner file"
_ODD_TENSOR = "is a PyTorch tensor whose values only PyTorch can work out. Save it as a dense one"
_SETTINGS = Omission(
    "its metadata", "the settings that are stored with the model, such as its config", "aside"
)


@dataclass(eq=False)
class InnerTrees:
    """What some nodes of one file stand for.

    Attributes:
        trees: By the id of a node, its inert tree. One that cannot be read is an `Absent`.
        left_out: By the id of such a tree, what its bytes hold beside it.
        keras_models: The ids of the trees that are the weights of a pickled Keras model.
        nameless: The ids of those that are Equinox's rows of arrays, which a template names.
    """

    trees: dict[int, Inert] = field(default_factory=dict)
    left_out: dict[int, list[Omission]] = field(default_factory=dict)
    keras_models: set[int] = field(default_factory=set)
    nameless: set[int] = field(default_factory=set)


def find(file: UnpackedFile) -> InnerTrees:
    """Open all that a file's pickles hold as bytes. None of it is run, as none of the file is."""
    finder = _Finder(file)
    finder.search(file.root, depth=0)
    return finder.found


class _Finder:
    def __init__(self, file: UnpackedFile) -> None:
        self._file = file
        self._budget = file.budget
        self.found = InnerTrees()
        self._noted = {keras.FORMAT: self.found.keras_models, equinox.FORMAT: self.found.nameless}

    def search(self, root: Inert, depth: int) -> bool:
        """Note the trees under a root, and tell whether it has any arrays."""
        has_arrays = False
        seen = {id(root)}
        pending = [root]
        for node in pending:
            if id(node) not in self.found.trees:
                tree = self._tree(node, depth)
                if tree is not None:
                    self.found.trees[id(node)] = tree
            if id(node) in self.found.trees or pickles.is_array(node):
                has_arrays = True
            elif not _spells_bytes(node):
                for child in pickles.children(node):
                    if type(child) is np.ndarray:
                        has_arrays = True
                    if type(child) in _CANDIDATES and id(child) not in seen:
                        seen.add(id(child))
                        pending.append(child)
        return has_arrays

    def _tree(self, node: Inert, depth: int) -> Inert:
        """Return the tree that a node stands for, or None if it is only itself."""
        if type(node) is not Instance:
            return self._of_bytes(node, depth)
        mask = mask_of(node)
        if mask is not None:
            return {"data": pickles.to_array(node), "mask": mask}
        if type(node.state) is dict and "_is_group" in node and "model_weights" in node:
            return self._of_keras_groups(node.attrs, depth)
        if node.module.startswith("torch") and node.class_name.startswith("_rebuild") and node.args:
            return self._of_tensor(node, depth)
        tree = self._of_bytes(node, depth)
        if tree is not None:
            return tree
        # Some libraries pickle a model as a call of their loader on its bytes. Such a call, with
        # no other argument and no state, stands for the tree that the bytes hold.
        is_filled_later = node.state is not None or node.elements or node.entries
        if node.how == "reduce" and len(node.args) == 1 and not is_filled_later:
            return None if _spells_bytes(node) else self._of_argument(node.args[0], depth)
        return None

    def _of_argument(self, node: Inert, depth: int) -> Inert:
        if id(node) not in self.found.trees:
            tree = self._of_bytes(node, depth)
            if tree is not None:
                self.found.trees[id(node)] = tree
        return self.found.trees.get(id(node))

    def _of_tensor(self, node: Instance, depth: int) -> Inert:
        """Under a plain `pickle.dump`, a tensor is a view of its storage's `torch.save`."""
        inner = node.args[0]
        if node.class_name.startswith("_rebuild_parameter") and type(inner) is Instance:
            node = inner
            inner = next(iter(inner.args), None)
        is_plain = node.class_name in ("_rebuild_tensor", "_rebuild_tensor_v2")
        has_storage = type(inner) is Instance and len(inner.args) == 1
        # A seventh argument says that the values are to be negated or conjugated.
        if not (is_plain and has_storage) or any(node.args[6:]):
            return Absent(_ODD_TENSOR, blocks=True)
        storage = self._of_argument(inner.args[0], depth)
        if type(storage) is not np.ndarray or storage.ndim != 1:
            return storage if type(storage) is Absent else Absent(_ODD_TENSOR, blocks=True)
        with parsing(self._budget.name):
            offset, shape, strides = node.args[1:4]
            self._budget.count_bytes(declared(shape, storage.dtype, self._budget.name).nbytes)
            start, *steps = (n * storage.itemsize for n in naturals([offset, *strides]))
            # NumPy refuses a view that reaches outside its buffer.
            data = storage.view(np.uint8) if 0 not in shape else None
            return np.array(np.ndarray(shape, storage.dtype, data, start, steps), order="C")

    def _of_keras_groups(self, root: dict[Inert, Inert], depth: int) -> Inert:
        """Keras 2.2 and 2.3 pickle dicts that mirror their HDF5 file, and each array once more."""
        arrays: dict[Keys, Inert] = {}
        seen = set()
        pending = [("", root)]
        for prefix, group in pending:
            for name, item in group.items():
                if type(item) is dict and id(item) not in seen and isinstance(name, str):
                    seen.add(id(item))
                    limits.NESTING.check(prefix.count("/"), self._budget.name)
                    pending.append((f"{prefix}{name[:1000]}/", item))
                elif isinstance(name, str) and group.get(f"_{name}_pickled"):
                    array = self._of_bytes(item, depth)
                    arrays[tuple(f"{prefix}{name}".split("/"))] = item if array is None else array
        with parsing(self._budget.name):
            tree = nest(arrays)
        self.found.left_out[id(tree)] = [_SETTINGS]
        self.found.keras_models.add(id(tree))
        return tree

    def _of_bytes(self, node: Inert, depth: int) -> Inert:
        data = _bytes_in(node)
        if data is None or len(data) < _SHORTEST:
            return None
        # An array of bytes may be ordinary data, so it is replaced only if it opens as a model.
        is_array = pickles.is_array(node)
        try:
            tree, left_out = self._open(data, depth + 1, is_array)
        except CheckpointError as error:
            if error.limit:
                raise
            if is_array and isinstance(error, CorruptError):
                return None
            tree = _unreadable(error)
            left_out = []
        if tree is not None and left_out:
            self.found.left_out[id(tree)] = left_out
        return tree

    def _open(
        self, data: bytes | memoryview, depth: int, is_array: bool
    ) -> tuple[Inert, list[Omission]]:
        head = bytes(data[: signatures.HEAD])
        kind = signatures.kind_of(head)
        if kind in compression.KINDS:
            assert kind is not None
            return self._open_compressed(kind, data, depth, is_array)
        file = packed.BytesFile(self._file.folder, _NAME, data)
        if kind is None and packed.checkpoint_in(file) is None:
            if not is_array and len(data) >= _SHORTEST_REFUSED:
                other = refused.of_file(file)
                if other:
                    raise other.error(_NAME)
            return None, []
        limits.WRAPPERS.check(depth, self._budget.name)
        self._budget.count_opcodes(_OPCODES_PER_MODEL)
        self._budget.count_bytes(len(data))
        for format in _FORMATS:
            if format.open_file is not None and format.recognises(file):
                with TreeSource.holding(file, format.open_file) as source:
                    tree, left_out = self._whole(source)
                if tree is not None and format in self._noted:
                    self._noted[format].add(id(tree))
                return tree, left_out
        try:
            return self._open_legacy(file, depth)
        except CheckpointError as error:
            # Text may begin as a pickle does, and a pickle without NumPy's name has no arrays.
            if kind == "pickle" and not error.limit and b"numpy" not in bytes(data):
                return None, []
            raise

    def _open_compressed(
        self, kind: str, data: bytes | memoryview, depth: int, is_array: bool
    ) -> tuple[Inert, list[Omission]]:
        """Decompress all of some bytes only if their start shows that they may be a model."""
        limits.WRAPPERS.check(depth, self._budget.name)
        following: list[int] = []

        def decompressed() -> Any:
            return compression.decompressed(kind, io.BytesIO(data), self._budget, following.append)

        head = b""
        with contextlib.suppress(CorruptError, MemoryError), parsing(_NAME):
            head = decompressed().read(4 * signatures.HEAD)
        start = packed.BytesFile(self._file.folder, _NAME, head)
        if not (signatures.kind_of(head) or packed.checkpoint_in(start)):
            return None, []
        inner = Stream(decompressed(), _NAME, self._budget).whole().getbuffer()
        tree, left_out = self._open(inner, depth + 1, is_array)
        if any(following):
            left_out = [*left_out, Omission("its end", "bytes that follow the compressed model")]
        return tree, left_out

    def _whole(self, source: Source) -> tuple[Inert, list[Omission]]:
        """Read all of a checkpoint into plain containers. Its source is not to be read again."""
        if not source.outline.arrays:
            return None, []
        self._budget.count_bytes(source.outline.nbytes)
        source = source.with_ties_checked().for_last_use()
        problems = source.unreadable()
        numbers = [n for n in range(len(source.outline.arrays)) if n not in problems]
        arrays: dict[int, Any] = {n: Absent(why, blocks=True) for n, why in problems.items()}
        for number, array in zip(numbers, source.read([(n, None) for n in numbers]), strict=True):
            arrays[number] = np.asarray(array)

        def leaf(child: Any) -> Inert:
            return decode_value(child.data) if isinstance(child, Value) else arrays[child]

        left_out = list(source.facts.left_out)
        if source.facts.metadata:
            left_out.append(_SETTINGS)
        return fold(source.outline.root, leaf, _container), left_out

    def _open_legacy(self, file: packed.BytesFile, depth: int) -> tuple[Inert, list[Omission]]:
        inner = unpacking.read_inside(file, self._file, depth)
        scalar = to_numpy_scalar(inner.root)
        if scalar is not None:
            return scalar, inner.left_out
        if not self.search(inner.root, depth):
            if inner.refusals:
                raise inner.refusals[0]
            return None, []
        self._file.inner_files.append(inner)
        tree = self.found.trees.get(id(inner.root), inner.root)
        if inner.named:
            with parsing(_NAME):
                tree = nest({split_name(name, "/"): array for name, array in inner.root.items()})
        return tree, self.found.left_out.get(id(tree), []) + inner.left_out


def _unreadable(error: CheckpointError) -> Absent:
    reason = f"holds a model as bytes, and {error} jaxckpt.legacy.objects gives those bytes"
    return Absent(reason, blocks=True)


def _container(node: Node, children: list[Inert]) -> Inert:
    if node.kind == "none":
        return None
    if node.kind in ("list", "tuple"):
        return children if node.kind == "list" else tuple(children)
    return dict(zip(node.keys, children, strict=True))


def _spells_bytes(node: Inert) -> bool:
    """Tell whether a node is a call whose arguments are only a way to write its bytes."""
    return type(node) is Instance and node.class_name in ("encode", "bytes", "bytearray", "scalar")


def _bytes_in(node: Inert) -> bytes | memoryview | None:
    """Return what a string of bytes, a `BytesIO` or a flat array of bytes holds."""
    if type(node) is Instance:
        array = pickles.to_array(node)
        if array is not None:
            is_bytes = array.dtype.kind in "uSV" and array.dtype.names is None and array.nbytes > 0
            is_flat = array.size == 1 if array.itemsize > 1 else array.ndim == 1
            return array.reshape(-1).view(np.uint8).data if is_bytes and is_flat else None
        if node.class_name == "BytesIO" and type(node.state) is tuple and node.state:
            node = node.state[0]
        elif node.class_name == "_create_stringi" and node.args:  # This is dill's BytesIO.
            node = node.args[0]
        elif node.class_name == "scalar" and len(node.args) == 2:
            node = node.args[1]
    is_text = type(node) is str or (type(node) is Blob and node.kind == "unicode")
    return None if is_text else pickles.as_bytes(node)
