"""Take a live pytree apart into a tree of nodes and a list of its arrays.

A "live" tree is one of real Python objects: the state that is being saved, or the template of a
restore. The result is in the form that `outline.py` defines, where an array is only its position in
the list. `jax.tree.flatten` would not do, since it sorts the keys of dicts, does not show which
leaves are one object, and gives a structure that cannot be stored.

The metadata of a checkpoint is live too. `as_metadata` turns the configs in it into dicts that can
be stored, and `differing_keys` compares two. A "config" is an object that holds a program's
options: a dataclass, an attrs class, a namespace of argparse, a `ConfigDict`, or an object of
OmegaConf or pydantic. Those libraries are looked up in `sys.modules` and never imported, since
whoever has one of their objects has imported them already.
"""

import argparse
import contextlib
import dataclasses
import inspect
import os
import sys
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import numpy as np

from jaxckpt.errors import UnsupportedError
from jaxckpt.text import printable
from jaxckpt.tree import nnx, opaque, rearrange, settings
from jaxckpt.tree.attributes import attributes_of, find_attributes
from jaxckpt.tree.classes import CODEC_BY_TYPE, field_names, find, keyed_children, qualified_name
from jaxckpt.tree.encoding import MAX_DEPTH, PATH_TYPES, encode_value, pack
from jaxckpt.tree.functions import is_function, name_of
from jaxckpt.tree.opaque import Opaque, Stateful
from jaxckpt.tree.outline import Child, Node, NodeKind, Value, fold, walk, with_children
from jaxckpt.tree.paths import KeyPath, format_path, label
from jaxckpt.tree.record import PerProcess, Placeholder, Record, Unread, origin_of

Purpose = Literal["save", "template"]
"""A tree to save must be storable. In a template any leaf will do, and is kept as it is."""
_SCALARS = frozenset({bool, int, float, complex, str, bytes, bytearray})
_CURE = "Convert it, leave it out, or teach jaxckpt its type with jaxckpt.register."
_STATEFUL_CURE = "To store the object's state, wrap it in jaxckpt.Stateful."


# --- A pytree ---


@dataclass
class Described:
    """A live tree, taken apart.

    Attributes:
        root: The tree. In a template, each `Value` holds the leaf itself, not its encoded form.
        arrays: The arrays to which the tree refers by number.
        shared: How many arrays, from the start of the list, stand outside every `PerProcess`.
        has_per_process: Whether the tree holds a `PerProcess`.
        has_stateful_leaves: Whether it is a template that holds a `Stateful`.
    """

    root: Child
    arrays: list[Any] = field(default_factory=list)
    shared: int = 0
    has_per_process: bool = False
    has_stateful_leaves: bool = False


def is_array(leaf: Any) -> bool:
    """Tell whether a leaf is an array, a reference to one, or the abstract or lazy form of one."""
    if isinstance(leaf, np.ndarray):
        # The strings of a `StringDType` array lie outside its buffer, so it is stored as a value.
        return leaf.dtype.kind != "T"
    return isinstance(leaf, jax.Array | np.generic | jax.ShapeDtypeStruct | jax.Ref | Unread)


def describe(
    tree: Any,
    purpose: Purpose = "save",
    *,
    part: Container[KeyPath] | None = None,
    sort_keys: bool = False,
    is_array: Callable[[Any], bool] = is_array,
) -> Described:
    """Describe a tree of any depth. An array that stands at several paths is listed once.

    Args:
        tree: Any pytree.
        purpose: What the tree is for.
        part: The paths to describe, with all that lead to them. Nothing else is looked at.
        sort_keys: Number the arrays as if plain dicts were sorted, so that hosts agree on the
            numbers whatever their order of insertion.
        is_array: Which leaves to list as arrays.
    """
    walker = _Walker(saving=purpose == "save", sort_keys=sort_keys, is_array=is_array)
    walker.part = part
    # The tree may be a single leaf, so it is described as the only child of a tuple.
    holder = Node("tuple", (0,), [])
    walker.fill(holder, [tree if part is None or () in part else None], prefix=None, in_class=False)
    root = holder.children[0]

    # The content of a `PerProcess` may differ from host to host. It is described last, so that all
    # the other arrays have the same numbers on every host.
    shared = len(walker.arrays)
    walker.inside_per_process = True
    for node, value, path, in_class in walker.postponed:
        walker.fill(node, [value], prefix=path, in_class=in_class)

    if walker.has_opaque and walker.saving:
        _refuse_code_in_opaque(root)
    if sort_keys:
        root = fold(root, lambda leaf: leaf, _in_insertion_order)
    if part is not None:
        kept = rearrange.only(root, part, _with_kept_items)
        root = Node("dict", (), []) if kept is None else kept
    return Described(
        root,
        walker.arrays,
        shared,
        has_per_process=bool(walker.postponed),
        has_stateful_leaves=walker.has_stateful_leaves,
    )


def _with_kept_items(node: Node, items: dict[Hashable, Child]) -> Node:
    """Return a node with some of its children. An NNX module stays one, and so keeps its ties."""
    if node.kind == "nnx" or node.identity is not None:
        return dataclasses.replace(node, keys=tuple(items), children=[*items.values()], live=None)
    return rearrange.with_items(node, items)


def is_opaque(child: Child) -> bool:
    """Tell whether a node stands for an `Opaque`, or for the state of a `Stateful`."""
    return type(child) is Node and child.name == opaque.OPAQUE and child.kind == "registered"


def _refuse_code_in_opaque(root: Child) -> None:
    """Refuse code inside an `Opaque`, whose content is restored with no template to supply it."""
    for opaque_path, node in walk(root):
        if not is_opaque(node):
            continue
        for inner_path, child in walk(node):
            if _needs_template(child):
                path = (*opaque_path, *inner_path)
                raise UnsupportedError(
                    f"{label(path)} cannot be stored: an Opaque or a Stateful holds only "
                    "plain data and arrays, and this is or holds code. Move it out of there.",
                    leaves=(format_path(path),),
                )


def _needs_template(child: Child) -> bool:
    """Tell whether what is stored of a node or leaf is too little to build it again."""
    if isinstance(child, Node):
        lacks_static = child.kind in ("custom", "defaultdict") and child.static is None
        return child.kind == "nnx" or lacks_static
    return isinstance(child, Value) and child.is_function


def _in_insertion_order(node: Node, children: list[Child]) -> Node:
    """Give a dict whose keys were sorted to number its arrays the order that the user's has."""
    if type(node.live) not in (dict, defaultdict) or node.name:
        return with_children(node, children)
    by_key = dict(zip(node.keys, children, strict=True))
    keys = tuple(node.live)
    return dataclasses.replace(node, keys=keys, children=[by_key[key] for key in keys])


_Opened = tuple[Node, Iterable[Any]]
"""The node for a container, still without children, and the live objects that will become those."""


class _Walker:
    """The state of one call of `describe`.

    `in_class` says throughout that an item lies somewhere inside an instance of a class, such as an
    Equinox module. More types of leaf are accepted there, since the class, and not the user, has
    chosen them.

    Attributes:
        arrays: The arrays met so far.
        part: The paths to describe, if not all. Any other child is taken to be None.
        postponed: Each `PerProcess` met so far, as its empty node, value, path and `in_class`.
    """

    def __init__(self, saving: bool, sort_keys: bool, is_array: Callable[[Any], bool]) -> None:
        self.saving = saving
        self.sort_keys = sort_keys
        self.is_array = is_array
        self.arrays: list[Any] = []
        self.part: Container[KeyPath] | None = None
        self.postponed: list[tuple[Node, Any, KeyPath, bool]] = []
        self.inside_per_process = False
        self.has_opaque = False
        self.has_stateful_leaves = False
        # The types that are known to be arrays, which spares most leaves the full check.
        self._array_types: set[type] = set()
        # These three are keyed by the `id` of a live object.
        self._array_numbers: dict[int, int] = {}
        self._variables: dict[int, _Opened] = {}
        self._identities: dict[int, int] = {}
        # The nodes being filled, outermost first, each with its remaining items and `in_class`.
        self._stack: list[tuple[Node, Iterator[Any], bool]] = []

    def fill(self, top: Node, items: Iterable[Any], prefix: KeyPath | None, in_class: bool) -> None:
        """Add `items`, and all that they hold, to the node `top`.

        `prefix` is the path of `top`, or None if `top` is only a holder for the root.
        """
        # The inner loop runs for every leaf, and local names are faster than attributes.
        arrays = self.arrays
        array_numbers = self._array_numbers
        array_types = self._array_types
        stack = self._stack

        stack.append((top, iter(items), in_class))
        ancestor_ids: set[int] = set()
        while stack:
            parent, remaining, in_class = stack[-1]
            add_child = parent.children.append
            for item in remaining:
                if type(item) in array_types or self._is_array(item):
                    number = array_numbers.setdefault(id(item), len(arrays))
                    if number == len(arrays):
                        arrays.append(item)
                    add_child(number)
                    continue
                try:
                    if id(item) in ancestor_ids:
                        raise UnsupportedError("it contains itself")
                    opened = self._open(item)
                    if opened is None:
                        add_child(self._value(item, in_class))
                        continue
                except UnsupportedError as error:
                    raise _cannot_store(item, self._current_path(prefix), error) from None
                node, children = opened
                if node.kind == "per_process":
                    self.postponed.append((node, item.value, self._current_path(prefix), in_class))
                    add_child(node)
                    continue
                if self.part is not None:
                    children = _within(self.part, self._current_path(prefix), node, children)
                add_child(node)
                # Go down into the container. `remaining` is an iterator, so this loop later resumes
                # where it was.
                ancestor_ids.add(id(node.live))
                stack.append((node, iter(children), in_class or bool(node.name)))
                break
            else:
                stack.pop()
                ancestor_ids.discard(id(parent.live))

    def _current_path(self, prefix: KeyPath | None) -> KeyPath:
        """Return the path of the item that `fill` is about to add."""
        *outer_nodes, parent = [node for node, _, _ in self._stack]
        # An outer node already has the child that is being filled. The parent still lacks the item.
        keys = [node.keys[len(node.children) - 1] for node in outer_nodes]
        keys.append(parent.keys[len(parent.children)])
        if prefix is None:
            return tuple(keys[1:])
        return (*prefix, *keys)

    def _is_inside_opaque(self) -> bool:
        return any(is_opaque(node) for node, _, _ in self._stack)

    def _is_array(self, item: Any) -> bool:
        if type(item) in CODEC_BY_TYPE or not self.is_array(item):
            return False
        # Whether a NumPy array counts depends on its dtype, so its type alone cannot be remembered.
        if not isinstance(item, np.ndarray):
            self._array_types.add(type(item))
        return True

    def _value(self, leaf: Any, in_class: bool) -> Value:
        """Describe a leaf that is no array, or raise if it is to be saved and cannot be."""
        if not self.saving:
            return Value(leaf)
        cls = type(leaf)
        if cls in _SCALARS or cls in CODEC_BY_TYPE or cls in (Placeholder, Record, np.ndarray):
            return Value(encode_value(leaf))
        if is_function(leaf):
            if in_class or _can_be_found_by_name(leaf):
                return Value(["function", name_of(leaf)])
            raise UnsupportedError("it is a function outside any module or class")
        if in_class:
            return Value(encode_value(leaf))
        raise UnsupportedError(f"it is of type {qualified_name(cls).replace(':', '.')}")

    def _open(self, item: Any) -> _Opened | None:
        """Return an empty node for a container, with its children. A leaf gives None."""
        cls = type(item)
        if cls in _SCALARS or cls is Placeholder:
            return None
        if item is None:
            return Node("none", (), []), ()
        if cls is list or cls is tuple:
            items = tuple(item)  # Another thread may be appending to it.
            return Node("list" if cls is list else "tuple", range(len(items)), [], live=item), items
        if cls in (dict, OrderedDict, defaultdict):
            return self._open_dict(item)
        if cls is PerProcess:
            if self.inside_per_process:
                raise UnsupportedError("it is a PerProcess inside another")
            # A saved one has a numbered child for each process, and a template's has only `value`.
            key = 0 if self.saving else "value"
            return Node("per_process", (key,), [], live=item), ()
        if cls is Opaque or (cls is Stateful and self.saving):
            self.has_opaque = True
            value = item.value if cls is Opaque else opaque.get_state(item)
            return _open_wrapper(opaque.OPAQUE, item, value)
        if cls is Stateful:  # In a template it is a leaf, and is not asked for its state.
            self.has_stateful_leaves = True
            return None
        if cls is Record:
            return _open_record(item)
        if cls in CODEC_BY_TYPE:
            codec = CODEC_BY_TYPE[cls]
            encoded = codec.encode(item)
            # Without JAX arrays it is a single value, which is stored in the tree itself.
            if not _holds_jax_arrays(encoded):
                return None
            return _open_wrapper(codec.name, item, encoded)
        if self.saving and self.has_opaque and opaque.is_tensor(item) and self._is_inside_opaque():
            return _open_wrapper(opaque.TENSOR, item, opaque.tensor_values(item))
        if cls is nnx.GraphState:  # A module or a container inside an NNX module.
            return self._open_graph_state(item, "dict")
        if nnx.is_graph(item):
            return self._open_graph_state(nnx.state_of(item), "nnx")
        if nnx.is_variable(item):
            return self._open_variable(item)
        if jax.tree_util.is_tree_node(cls):
            return self._open_custom(item)
        return None

    def _open_dict(self, item: dict[Any, Any]) -> _Opened:
        items = item.copy()  # Another thread may be adding to it.
        keys = tuple(items)
        self._check_keys(keys)
        values: Iterable[Any] = items.values()
        if self.sort_keys and type(item) is not OrderedDict:
            # Keys of different types cannot be compared, but their encoded forms can.
            keys = tuple(sorted(keys, key=lambda key: pack(encode_value(key))))
            values = [items[key] for key in keys]
        if type(item) is defaultdict:
            factory = self._pack_static(item.default_factory)
            return Node("defaultdict", keys, [], static=factory, live=item), values
        kind: NodeKind = "dict" if type(item) is dict else "OrderedDict"
        return Node(kind, keys, [], live=item), values

    def _open_graph_state(self, state: nnx.GraphState, kind: NodeKind) -> _Opened:
        """Open an NNX module, or a container inside one."""
        live = state.live
        packed_settings = settings.note(live, static_is_stored=False) if self.saving else None
        identity = self._identity(live) if nnx.is_graph(live) else None
        keys = tuple(state)
        self._check_keys(keys)
        attributes = None
        if self.saving and identity is None and type(live) not in (dict, list, tuple):
            attributes = attributes_of(live)
        node = Node(
            kind,
            keys,
            [],
            name=qualified_name(type(live)),
            live=live,
            identity=identity,
            settings=packed_settings,
            attributes=attributes,
        )
        return node, state.values()

    def _open_variable(self, variable: Any) -> _Opened:
        # A mutable Variable may give a new array each time that it is asked. It is flattened only
        # once, so that all of its paths lead to the same array.
        if id(variable) not in self._variables:
            ordinary = nnx.as_ordinary(variable) if nnx.is_mutable(variable) else variable
            self._variables[id(variable)] = self._open_custom(ordinary)
        flattened, children = self._variables[id(variable)]
        node = Node(
            flattened.kind,
            flattened.keys,
            [],
            name=flattened.name,
            static=flattened.static,
            live=variable,
            identity=self._identity(variable),
        )
        return node, children

    def _open_custom(self, item: Any) -> _Opened:
        """Open a namedtuple, or an instance of a class that is registered with JAX."""
        name = qualified_name(type(item))
        keys, children, static = keyed_children(item)
        if isinstance(item, tuple) and hasattr(item, "_fields") and static is None:
            return Node("namedtuple", item._fields, [], name=name, live=item), children
        if not self.saving:
            return Node("custom", tuple(keys), [], name=name, live=item), children
        packed_static = self._pack_static((static, field_names(type(item))))
        node = Node(
            "custom",
            tuple(keys),
            [],
            name=name,
            static=packed_static,
            live=item,
            settings=settings.note(item, static_is_stored=packed_static is not None),
            attributes=find_attributes(item, keys, children, static),
        )
        self._check_keys(node.keys)
        return node, children

    def _identity(self, live: Any) -> int:
        """Return the number of an NNX module or Variable, which is the same at all of its paths."""
        return self._identities.setdefault(id(live), len(self._identities))

    def _check_keys(self, keys: Sequence[Hashable]) -> None:
        """In a tree to save, refuse a key that cannot be stored."""
        if not self.saving or {str, int}.issuperset(map(type, keys)):
            return
        for key in keys:
            try:
                encode_value(key)
            except UnsupportedError as error:
                raise UnsupportedError(f"for its key {key!r}, {error}") from None

    def _pack_static(self, static: Any) -> bytes | None:
        """Return static data as it is stored. None leaves it to a template to supply it."""
        if not self.saving:
            return None
        try:
            return pack(encode_value(static))
        except UnsupportedError:
            return None


def _within(
    part: Container[KeyPath], path: KeyPath, node: Node, children: Iterable[Any]
) -> list[Any]:
    """Return the live children of the node at a path, with None for each that is not in `part`."""
    items = zip(node.keys, children, strict=True)
    return [child if (*path, key) in part else None for key, child in items]


def _open_wrapper(name: str, item: Any, value: Any) -> _Opened:
    """Open an object that is stored as one value, under the name of its type."""
    return Node("registered", ("value",), [], name=name, live=item), [value]


def _open_record(record: Record) -> _Opened | None:
    """Open a `Record` as the node that it stands in for, so that it is saved as that was."""
    origin = origin_of(record)
    is_registered_type = origin.kind == "registered" and origin.name != opaque.TENSOR
    if is_registered_type and not _holds_jax_arrays(record["value"]):
        return None
    kind: Any = origin.kind
    node = Node(
        kind,
        tuple(record),
        [],
        name=origin.name,
        static=origin.static,
        live=record,
        settings=origin.settings,
        attributes=origin.attributes,
    )
    return node, record.values()


def _cannot_store(item: Any, path: KeyPath, reason: UnsupportedError) -> UnsupportedError:
    cure = _STATEFUL_CURE if opaque.has_state(item) else _CURE
    message = f"{label(path)} cannot be stored: {reason}. {cure}"
    return UnsupportedError(message, leaves=(format_path(path),))


def _can_be_found_by_name(function: Any) -> bool:
    """Tell whether a function's name leads back to it. That of a lambda or a closure does not."""
    if isinstance(function, np.ufunc | jax.numpy.ufunc):
        return True
    return find(qualified_name(function)) is function


def _holds_jax_arrays(tree: Any) -> bool:
    arrays = describe(tree, "template").arrays
    return any(isinstance(array, jax.Array | jax.ShapeDtypeStruct | Unread) for array in arrays)


# --- Metadata, and the configs in it ---


def as_metadata(value: Any) -> Any:
    """Return metadata with a dict in place of each config. An error names the key at fault."""
    return _as_storable(value, (), in_pydantic=False)


def _as_storable(value: Any, path: KeyPath, in_pydantic: bool) -> Any:
    """Convert the part of the metadata at `path`. `in_pydantic` says that a model is above it."""
    if len(path) > MAX_DEPTH:
        raise _metadata_refusal(path[:3], f"it contains itself, or is over {MAX_DEPTH} levels deep")
    if type(value) in CODEC_BY_TYPE or type(value) in (Placeholder, Record):
        return _checked_storable(value, path)
    in_pydantic = in_pydantic or _is_from_pydantic(value)
    value = _config_content(value, path)
    cls = type(value)
    if isinstance(value, Mapping):
        _checked_storable(list(value), path)
        items = [
            (key, _as_storable(item, (*path, key), in_pydantic)) for key, item in value.items()
        ]
        return OrderedDict(items) if cls is OrderedDict else dict(items)
    if isinstance(value, list | tuple):
        parts = [
            _as_storable(item, (*path, index), in_pydantic) for index, item in enumerate(value)
        ]
        if isinstance(value, list):
            return parts
        if hasattr(cls, "_fields"):  # A namedtuple keeps its class, whose constructor is not run.
            return tuple.__new__(cls, parts)
        return tuple(parts)
    if isinstance(value, os.PathLike) and cls not in PATH_TYPES:
        return os.fspath(value)  # It may be a URL, which a Path would change.
    if in_pydantic:
        value = _pydantic_json_form(value)
    return _checked_storable(value, path)


def _checked_storable(value: Any, path: KeyPath) -> Any:
    """Return a value as it is, or raise if it cannot be stored."""
    try:
        encode_value(value)
    except UnsupportedError as error:
        raise _metadata_refusal(path, error) from None
    return value


def _config_content(value: Any, path: KeyPath) -> Any:
    """Return the dict or list of what a config holds. Any other value is returned as it is."""
    cls = type(value)
    if _is_instance(value, "omegaconf", "Container"):
        return _omegaconf_content(value)
    if _is_instance(value, "pydantic.main", "BaseModel"):
        return _pydantic_content(value, path)
    if _is_instance(value, "pydantic.v1.main", "BaseModel"):
        return _pydantic_content(value, path)
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(cls):
        return _existing_attributes(value, field_names(cls))
    if hasattr(cls, "__attrs_attrs__"):
        return _existing_attributes(value, [field.name for field in cls.__attrs_attrs__])
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if any(base.__name__ == "ConfigDict" for base in cls.__mro__):
        return dict(value.items())
    return value


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Like `isinstance`, for a class given by name. It is False if the module is not imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _existing_attributes(value: Any, names: Iterable[str]) -> dict[str, Any]:
    """Return attributes by name. A field with `init=False` may not be set yet, and is left out."""
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _omegaconf_content(config: Any) -> Any:
    """Return one level of a config, with each interpolation resolved if it can be."""
    omegaconf = sys.modules["omegaconf"]
    written = omegaconf.OmegaConf.to_container(config, resolve=False)

    def read(key: Any) -> Any:
        try:
            return config[key]
        except omegaconf.errors.OmegaConfBaseException:
            return written[key]

    if isinstance(written, dict):
        return {key: read(key) for key in written}
    if isinstance(written, list | tuple):
        return type(written)(read(index) for index in range(len(written)))
    return written


def _is_from_pydantic(value: Any) -> bool:
    is_old_model = _is_instance(value, "pydantic.v1.main", "BaseModel")
    return is_old_model or hasattr(type(value), "__pydantic_serializer__")


def _pydantic_content(model: Any, path: KeyPath) -> Any:
    """Return a model's own dump, so that what it excludes or masks is not stored."""
    try:
        if not hasattr(model, "model_dump"):
            return model.dict()
        # By default, a field that holds a subclass of its annotation loses the subclass's fields.
        if "polymorphic_serialization" in inspect.signature(model.model_dump).parameters:
            return model.model_dump(polymorphic_serialization=True, warnings=False)
        return model.model_dump(serialize_as_any=True, warnings=False)
    except ValueError as error:
        raise _metadata_refusal(path, printable(error)) from None


def _pydantic_json_form(value: Any) -> Any:
    """Return pydantic's JSON form of a value that we cannot store, such as a URL or a UUID."""
    with contextlib.suppress(UnsupportedError):
        encode_value(value)
        return value
    core = sys.modules.get("pydantic_core")
    try:
        return value if core is None else core.to_jsonable_python(value)
    except (ValueError, RuntimeError):
        return value


def _metadata_refusal(path: KeyPath, reason: object) -> UnsupportedError:
    where = f", at {printable(format_path(path))}," if path else ""
    return UnsupportedError(
        f"Something in metadata{where} cannot be stored: {reason}. Use numbers, strings, bytes, "
        "lists and dicts, or teach jaxckpt its type with jaxckpt.register."
    )


def differing_keys(old: Any, new: Any, path: KeyPath = ()) -> list[KeyPath]:
    """Return where two configs differ. The order of their keys does not count."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if pack(encode_value(old)) == pack(encode_value(new)) else [path]
    paths: list[KeyPath] = []
    for key in old | new:
        if key in old and key in new:
            paths += differing_keys(old[key], new[key], (*path, key))
        else:
            paths.append((*path, key))
    return paths
