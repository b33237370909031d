"""A pickled state of JAX's or NumPy's, as opposed to an old library's model.

The reader of legacy files unpacks every pickle, and finds the parameters in it. They are a state's
usual tree. This module gives all the rest, for a template or a path to ask for.
"""

import dataclasses
import functools
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from jaxckpt import pickles
from jaxckpt.containers.pickled_trees import Converter
from jaxckpt.errors import CheckpointError
from jaxckpt.pickles import Absent, Global, Inert, Instance, Persistent
from jaxckpt.pickles.arrays import to_numpy_scalar
from jaxckpt.sources.lazy import Lazy, SecondReading, TreeSource, held, in_memory, unreadable
from jaxckpt.sources.omissions import Omission
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.tree.describe import describe
from jaxckpt.tree.encoding import encode_value, pack
from jaxckpt.tree.foreign import SecondTree
from jaxckpt.tree.outline import Value, leaves
from jaxckpt.tree.paths import KeyPath, format_path, label
from jaxckpt.tree.record import Origin, Placeholder, Record
from jaxckpt.tree.template_forms import TemplateForms
from jaxckpt.tree.wanted import TreeChanges

_MAPPINGS = {"State": "_mapping", "FrozenDict": "_dict", "FlatMap": "_mapping"}
"""The classes of Flax and Haiku that only wrap a dict, with the attribute that holds it."""
_IN_METADATA = 32_000
"""The bytes of Python values that go into the metadata. Every format has room for so many."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PickledState:
    """A pickle that has been read as an inert graph.

    Attributes:
        path: Its file, for messages.
        root: The graph.
        parameters: The ids of the NumPy arrays in it that count as parameters.
        inner_trees: By the id of a node, the tree that it stands for. Such a node is a masked
            array, or the bytes of a checkpoint in another format.
        nameless: The ids of those trees that are rows of arrays, which a template names.
    """

    path: str
    root: Inert
    parameters: Container[int]
    inner_trees: Mapping[int, Inert]
    nameless: Container[int]


class _StateConverter(Converter):
    """Gives every object as a dict, under the keys that its class has in a template.

    Attributes:
        spare: The arrays met so far that are no parameters, so that a template may lack them.
    """

    def __init__(self, file: PickledState, like: Any) -> None:
        super().__init__(file.path)
        self._file = file
        self._forms = TemplateForms(like)
        self._arrays: dict[int, Lazy] = {}
        self.spare: set[Lazy] = set()

    def convert(self, node: Inert) -> Any:
        tree = self._file.inner_trees.get(id(node))
        if tree is None or self._forms.wants_bytes(self.path, pickles.is_array(node)):
            return super().convert(node)
        if id(tree) in self._file.nameless:
            return self._forms.named(self.path, super().convert(tree))
        return super().convert(tree)

    def atom(self, node: Inert) -> Any:
        if isinstance(node, np.ndarray):
            return self._array(node)
        if isinstance(node, Absent) and node.blocks:
            return self._as_spare(unreadable(node.reason))
        if isinstance(node, Absent):
            return None
        return Placeholder(node.full_name) if type(node) is Global else super().atom(node)

    def _as_spare(self, array: Lazy) -> Lazy:
        self.spare.add(array)
        return array

    def _array(self, node: Inert) -> Lazy:
        stored = pickles.to_array(node)
        if stored is None:  # `parsing` turns this into the error for a damaged file.
            raise ValueError("it refers to an array that it does not hold")
        if id(stored) not in self._arrays:
            is_native = stored.dtype.isnative
            array = held(stored if is_native else stored.astype(stored.dtype.newbyteorder("=")))
            if id(stored) not in self._file.parameters or not stored.ndim:
                self.spare.add(array)
            self._arrays[id(stored)] = array
        return self._arrays[id(stored)]

    def special(self, node: Instance | Persistent) -> Any:
        if pickles.is_array(node) or isinstance(node, Persistent):
            return self._array(node)
        scalar = to_numpy_scalar(node)
        if scalar is not None:
            return self._as_spare(in_memory(scalar, "scalar"))
        items = pickles.object_items(node)
        if items is not None:
            return self.convert(items[0] if len(items) == 1 else items)
        name = node.class_name
        attrs = node.attrs
        if name == "PRNGKeyArray" and pickles.is_array(attrs.get("_base_array")):
            return self._key(node)
        if name in _MAPPINGS and _MAPPINGS[name] in attrs:
            return self.convert(attrs[_MAPPINGS[name]])
        is_call_on_dict = node.how == "reduce" and [type(arg) for arg in node.args] == [dict]
        if is_call_on_dict and not attrs:  # This is how a class that wraps a dict pickles itself.
            return self.convert(node.args[0])
        if node.module.startswith("flax.nnx") or "_var_metadata" in attrs:
            for field in ("_raw_value", "raw_value"):
                if field in attrs:
                    return {"value": self.under("value", attrs[field])}
        if name == "Partial" and type(node.state) is tuple and len(node.state) == 4:
            return self.convert(node.state[1:3])  # Its children are its arguments and keywords.
        return self._as_in_template(node)

    def _as_in_template(self, node: Instance) -> Any:
        """Return an object whose class the template has, or else NotImplemented."""
        items = _items_of(node)
        fields = self._forms.fields(node.module, node.class_name, len(items)) if items else None
        if fields is not None:
            if node.fields is not None and len(node.fields) == len(items):
                fields = node.fields
            return self.items(dict(zip(fields, items, strict=True)))
        if self._forms.has_class(node.class_name):
            content = pickles.as_dict(node) or node.attrs
            if content:
                return self._forms.rearranged(node.class_name, self.items(content))
        return NotImplemented

    def _key(self, node: Instance) -> Lazy:
        """Return a typed PRNG key, or only its data if that is not of a known form."""
        data = self._array(node["_base_array"])
        fields = pickles.as_list(node["_impl"]) or []
        name = next((field for field in fields if isinstance(field, str)), None)
        if name is None or data.spec.dtype != "<u4" or not data.spec.shape:
            return data
        return dataclasses.replace(
            data, spec=dataclasses.replace(data.spec, kind="jax", prng=str(name))
        )


class _ClassKeepingConverter(_StateConverter):
    """Gives every object as a `Record`, for a template that is not known yet."""

    def special(self, node: Instance | Persistent) -> Any:
        converted = super().special(node)
        if converted is not NotImplemented or not isinstance(node, Instance):
            return converted
        items = _items_of(node)
        if items:
            has_fields = node.fields is not None and len(node.fields) == len(items)
            keys: Any = node.fields if has_fields else range(len(items))
            content = dict(zip(keys, items, strict=True))
        else:
            content = pickles.as_dict(node) or node.attrs
        children = self.items(content) if content else None
        if not isinstance(children, dict):
            return NotImplemented
        return Record(Origin("custom", f"{node.module}:{node.class_name}", None), children.items())


def _items_of(node: Instance) -> list[Inert]:
    """Return the items of an object that is like a tuple or a list, and none for any other."""
    # `as_list` cannot know whether a lone tuple is a namedtuple's one field, or all its items.
    if node.how == "new":
        return list(node.args)
    return pickles.as_list(node) or []


def second_reading(file: PickledState) -> SecondReading:
    """Return the reading that gives all that a pickle holds, and not only its parameters."""
    return SecondReading(
        functools.partial(_whole_source, file), functools.partial(_whole_tree, file)
    )


def _whole_tree(file: PickledState, source: TreeSource) -> SecondTree:
    """Return all that a pickle holds, in the form in which a conversion stores it."""
    converter = _ClassKeepingConverter(file, None)
    tree = converter.convert(file.root)
    return source.as_second_tree(tree, {Value, *converter.spare})


def _whole_source(
    file: PickledState, source: TreeSource, like: Any, changes: TreeChanges
) -> TreeSource | None:
    """Return all that a pickle holds. Only its parameters need a place in a template."""
    if like is None and changes.at is None and changes.select is None:
        return None
    converter = _StateConverter(file, like)
    try:
        tree = converter.convert(file.root)
        whole = source.with_tree(tree, spare={Value, *converter.spare})
    except CheckpointError as error:
        if error.limit is None:
            raise
        return None
    left_out = [omission for omission in source.facts.left_out if omission.kind != "state"]
    return whole.with_facts(left_out=left_out)


def python_values(file: PickledState) -> tuple[dict[str, Any], list[Omission]]:
    """Return what a pickle holds beside its arrays: as metadata, and each as an omission."""
    try:
        with parsing(file.path):
            tree = _StateConverter(file, None).convert(file.root)
            _, parts = _without_arrays(tree, ())
            named = [(label(path), value) for path, value in parts]
    except CheckpointError:
        reason = "its Python values are too many, too deep or too odd to be listed"
        return {}, [Omission("(the root)", reason, "state")]
    metadata = {}
    omissions = []
    room = _IN_METADATA
    for name, value in named:
        try:
            data = pack(encode_value(value))
        except CheckpointError:
            data = b""
        # Under those three keys, the metadata describes the file itself.
        if 0 < len(data) <= room and name not in ("library", "names", "history"):
            metadata[name] = value
            room -= len(data)
            where = "in inspect(path).metadata"
        else:
            where = "too large for the metadata"
        reason = f"no array, and {where}; a template or at= reads it"
        omissions.append(Omission(name, reason, "state", data.hex if data else None))
    return metadata, omissions


def fingerprints(state: Any) -> dict[str, Callable[[], object]]:
    """Return, by the text of its path, what tells each array of a model's state from another."""

    def fingerprint(array: np.ndarray) -> object:
        return array.dtype, array.shape, xxh3_128_digest(array.tobytes())

    description = describe(state)
    return {
        format_path(path): functools.partial(fingerprint, description.arrays[leaf])
        for path, leaf in leaves(description.root)
        if isinstance(leaf, int)
    }


def _without_arrays(node: Any, path: KeyPath) -> tuple[bool, list[tuple[KeyPath, Any]]]:
    """Tell whether a tree has arrays, and return its largest parts that have values and none."""
    if isinstance(node, Lazy):
        is_scalar = node.spec.kind == "scalar"
        return True, ([(path, node.read(None)[()])] if is_scalar else [])
    if not isinstance(node, dict | list | tuple):
        is_value = node is not None and type(node) is not Placeholder
        return False, ([(path, node)] if is_value else [])
    items: Iterator[Any] = iter(node.items()) if isinstance(node, dict) else enumerate(node)
    below = [_without_arrays(child, (*path, key)) for key, child in items]
    if any(has_arrays for has_arrays, _ in below):
        return True, [part for _, parts in below for part in parts]
    has_values = any(parts for _, parts in below)
    return False, ([(path, node)] if has_values else [])
