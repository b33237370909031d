"""A pickled state of JAX's or NumPy's, as opposed to an old library's model.

`legacy.load` finds its parameters. This finds all the rest, for a template or a path to ask for.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from jaxckpt import pickles
from jaxckpt.errors import CheckpointError
from jaxckpt.formats.shared.inert_trees import Converter
from jaxckpt.legacy.arrays.model_file import ModelFile
from jaxckpt.legacy.arrays.variables import stored_array, value_of
from jaxckpt.legacy.files.parts import Absent
from jaxckpt.pickles import Global, Inert, Instance, Persistent
from jaxckpt.pickles.arrays import to_numpy_scalar
from jaxckpt.sources.lazy import Lazy, SecondReading, TreeSource, held, in_memory, unreadable
from jaxckpt.sources.omissions import Omission
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.tree.describe import describe
from jaxckpt.tree.foreign import SecondTree
from jaxckpt.tree.outline import Value, leaves
from jaxckpt.tree.paths import KeyPath, format_path, label
from jaxckpt.tree.record import Origin, Placeholder, Record
from jaxckpt.tree.template_forms import TemplateForms
from jaxckpt.tree.values import encode_value, pack
from jaxckpt.tree.wanted import Choices

_MAPPINGS = {"State": "_mapping", "FrozenDict": "_dict", "FlatMap": "_mapping"}
"""The classes of Flax and Haiku that only wrap a dict, with the attribute that holds it."""
_IN_METADATA = 32_000
"""The bytes of Python values that go into the metadata. Every format has room for so many."""


class _StateConverter(Converter):
    """Gives every object as a dict, under the keys that its class has in a template."""

    def __init__(self, file: ModelFile, like: Any) -> None:
        super().__init__(file.path)
        self._file, self._forms = file, TemplateForms(like)
        self._arrays: dict[int, Lazy] = {}
        self.spare: set[Lazy] = set()

    def convert(self, node: Inert) -> Any:
        tree = self._file.inner.trees.get(id(node))
        if tree is None or self._forms.wants_bytes(self.path, pickles.is_array(node)):
            return super().convert(node)
        if id(tree) in self._file.inner.nameless:
            return self._forms.named(self.path, super().convert(tree))
        return super().convert(tree)

    def atom(self, node: Inert) -> Any:
        if isinstance(node, np.ndarray):
            return self._array(node)
        if isinstance(node, Absent) and node.blocks:
            self.spare.add(found := unreadable(node.reason))
            return found
        if isinstance(node, Absent):
            return None
        return Placeholder(node.full_name) if type(node) is Global else super().atom(node)

    def _array(self, node: Inert) -> Lazy:
        if (key := id(stored_array(node))) not in self._arrays:
            values: Any = value_of(node)
            self._arrays[key] = held(values)
            if key not in self._file.paths or not values.ndim:
                self.spare.add(self._arrays[key])
        return self._arrays[key]

    def special(self, node: Instance | Persistent) -> Any:
        if pickles.is_array(node) or isinstance(node, Persistent):
            return self._array(node)
        if (scalar := to_numpy_scalar(node)) is not None:
            self.spare.add(found := in_memory(scalar, "scalar"))
            return found
        if (items := pickles.object_items(node)) is not None:
            return self.convert(items[0] if len(items) == 1 else items)
        name, attrs = node.class_name, node.attrs
        if name == "PRNGKeyArray" and pickles.is_array(attrs.get("_base_array")):
            return self._key(node)
        if name in _MAPPINGS and _MAPPINGS[name] in attrs:
            return self.convert(attrs[_MAPPINGS[name]])
        if (
            len(node.args) == 1
            and type(node.args[0]) is dict
            and not attrs
            and node.how == "reduce"
        ):
            return self.convert(node.args[0])
        if node.module.startswith("flax.nnx") or "_var_metadata" in attrs:
            for field in filter(attrs.__contains__, ("_raw_value", "raw_value")):
                return {"value": self.under("value", attrs[field])}
        if name == "Partial" and type(node.state) is tuple and len(node.state) == 4:
            return self.convert(node.state[1:3])  # Its children are its arguments and keywords.
        # `as_list` cannot know whether a lone tuple is a namedtuple's one field, or all its items.
        items = list(node.args) if node.how == "new" else pickles.as_list(node)
        if items and (fields := self._forms.fields(node.module, name, len(items))) is not None:
            if node.fields is not None and len(node.fields) == len(items):
                fields = node.fields
            return self.items(dict(zip(fields, items, strict=True)))
        if self._forms.has_class(name) and (content := pickles.as_dict(node) or attrs):
            converted = self.items(content)
            return self._forms.rearranged(name, converted)
        return NotImplemented

    def _key(self, node: Instance) -> Lazy:
        data, fields = self._array(node["_base_array"]), pickles.as_list(node["_impl"]) or []
        name = next((field for field in fields if isinstance(field, str)), None)
        if name is None or data.spec.dtype != "<u4" or not data.spec.shape:
            return data
        return dataclasses.replace(
            data, spec=dataclasses.replace(data.spec, kind="jax", prng=str(name))
        )


class _ClassKeepingConverter(_StateConverter):
    """Gives every object as a `Record`, for a template that is not known yet."""

    def special(self, node: Instance | Persistent) -> Any:
        found = super().special(node)
        if found is not NotImplemented or not isinstance(node, Instance):
            return found
        items = list(node.args) if node.how == "new" else pickles.as_list(node)
        if items:
            has_fields = node.fields is not None and len(node.fields) == len(items)
            keys: Any = node.fields if has_fields else range(len(items))
            content = dict(zip(keys, items, strict=True))
        else:
            content = pickles.as_dict(node) or node.attrs
        if not content or not isinstance(children := self.items(content), dict):
            return NotImplemented
        return Record(Origin("custom", f"{node.module}:{node.class_name}", None), children.items())


def second_reading(file: ModelFile) -> SecondReading:
    """Return the reading that gives all that a pickle holds, and not only its parameters."""
    return SecondReading(
        functools.partial(_whole_source, file), functools.partial(_whole_tree, file)
    )


def _whole_tree(file: ModelFile, source: TreeSource) -> SecondTree:
    """Return all that a pickle holds, in the form in which a conversion stores it."""
    converter = _ClassKeepingConverter(file, None)
    tree = converter.convert(file.root)
    return source.as_second_tree(tree, {Value, *converter.spare})


def _whole_source(
    file: ModelFile, source: TreeSource, like: Any, choices: Choices
) -> TreeSource | None:
    """Return all that a pickle holds. Only its parameters need a place in a template."""
    if like is None and choices.at is None and choices.select is None:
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


def python_values(file: ModelFile) -> tuple[dict[str, Any], list[Omission]]:
    """Return what a pickle holds beside its arrays: as metadata, and each as an omission."""
    metadata, omissions, room = {}, [], _IN_METADATA
    try:
        with parsing(file.path):
            tree = _StateConverter(file, None).convert(file.root)
            found = [(label(path), value) for path, value in _without_arrays(tree, ())[1]]
    except CheckpointError:
        reason = "its Python values are too many, too deep or too odd to be listed"
        return {}, [Omission("(the root)", reason, "state")]
    for name, value in found:
        try:
            data = pack(encode_value(value))
        except CheckpointError:
            data = b""
        if fits := 0 < len(data) <= room and name not in ("library", "names", "history"):
            metadata[name], room = value, room - len(data)
        where = "in inspect(path).metadata" if fits else "too large for the metadata"
        reason = f"no array, and {where}; a template or at= reads it"
        omissions.append(Omission(name, reason, "state", data.hex if data else None))
    return metadata, omissions


def fingerprints(state: Any) -> dict[str, Callable[[], object]]:
    """Return, by the text of its path, what tells each array of a model's state from another."""

    def fingerprint(array: np.ndarray) -> object:
        return array.dtype, array.shape, xxh3_128_digest(array.tobytes())

    found = describe(state)
    return {
        format_path(path): functools.partial(fingerprint, found.arrays[leaf])
        for path, leaf in leaves(found.root)
        if isinstance(leaf, int)
    }


def _without_arrays(node: Any, path: KeyPath) -> tuple[bool, list[tuple[KeyPath, Any]]]:
    """Tell whether a tree has arrays, and return its largest parts that have values and none."""
    if isinstance(node, Lazy):
        return True, [(path, node.read(None)[()])] if node.spec.kind == "scalar" else []
    if not isinstance(node, dict | list | tuple):
        return False, [(path, node)] * (node is not None and type(node) is not Placeholder)
    items: Iterator[Any] = iter(node.items()) if isinstance(node, dict) else enumerate(node)
    below = [_without_arrays(child, (*path, key)) for key, child in items]
    if any(has_arrays for has_arrays, _ in below):
        return True, [part for _, parts in below for part in parts]
    return False, [(path, node)] * any(parts for _, parts in below)
