"""Put a pytree together again: from saved nodes, or in the shape of a template."""

import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax

from jaxckpt.tree import nnx
from jaxckpt.tree.child_order import build_in_order
from jaxckpt.tree.classes import field_names, find_class, one_level
from jaxckpt.tree.outline import Child, Node, fold, leaves
from jaxckpt.tree.record import Origin, PerProcess, Placeholder, Record, origin_of
from jaxckpt.tree.values import (
    AbsentError,
    decode_registered,
    decode_value,
    rebuild_namedtuple,
    unpack,
)

# A file does not get to choose what is called when a key is missing, beyond these.
_FACTORIES = (None, bool, bytes, complex, dict, float, int, list, set, str, tuple, OrderedDict)


def rebuild(root: Child, values: Sequence[Any]) -> Any:
    """Return a saved tree with its leaves, given in order. An absent class gives a `Record`."""
    remaining = iter(values)
    variables: dict[Hashable, Any] = {}

    def on_node(node: Node, children: list[Any]) -> Any:
        built = _saved(node, children)
        if node.identity is None or node.kind != "custom":
            return built
        # Another path of this Variable may have lost leaves to `select`, or got others by `rename`.
        return variables.setdefault((node.identity, repr(leaves(node))), built)

    return fold(root, lambda _: next(remaining), on_node)


def _plain(node: Node, children: list[Any]) -> Any:
    """Build a node that needs no class and no static data. Others give NotImplemented."""
    match node.kind:
        case "dict":
            return dict(zip(node.keys, children, strict=True))
        case "list":
            return children
        case "tuple":
            return tuple(children)
        case "none":
            return None
        case "OrderedDict":
            return OrderedDict(zip(node.keys, children, strict=True))
        case "per_process":
            return PerProcess(children[0] if len(children) == 1 else children)
        case "registered":
            return decode_registered(node.name, children[0])
    return NotImplemented


def _saved(node: Node, children: list[Any]) -> Any:
    built = _plain(node, children)
    if built is not NotImplemented:
        return built
    if node.kind == "namedtuple":
        return rebuild_namedtuple(node.name, tuple(node.keys), children)
    items = zip(node.keys, children, strict=True)
    if node.static is not None:
        with contextlib.suppress(AbsentError):
            static = decode_value(unpack(node.static), exact=True)
            if node.kind == "custom":
                return _unflatten(node, static, children)
            if node.kind == "defaultdict" and any(static is known for known in _FACTORIES):
                return defaultdict(static, items)
    name = node.name or "collections:defaultdict"
    return Record(Origin(node.kind, name, node.static, node.settings, node.attributes), items)


def _unflatten(node: Node, saved: Any, children: list[Any]) -> Any:
    cls = find_class(node.name)
    if cls is None or cls.__module__ in ("builtins", "collections", Record.__module__):
        raise AbsentError(node.name)
    if not jax.tree_util.is_tree_node(cls) or any(type(c) is Placeholder for c in children):
        raise AbsentError(node.name)
    try:
        static, fields = saved
        if fields == field_names(cls) and _same_fields(cls, static, len(children)):
            return build_in_order(cls, node, static, children)
    except Exception as error:  # The class has changed, refuses them, or has no known order.
        raise AbsentError(node.name) from error
    raise AbsentError(node.name)


def _same_fields(cls: type, static: Any, count: int) -> bool:
    """Tell whether a dataclass still has as many data and static fields as were saved.

    jaxlib unflattens a registered dataclass without checking either length.
    """
    try:
        blank: Any = object.__new__(cls)
        for name in field_names(cls):
            object.__setattr__(blank, name, None)
        entries, structure = one_level(blank)
    except Exception:  # It is flattened by its own Python code, which is safe to try.
        return True
    expected = structure.node_data()[1]
    if not field_names(cls) or type(expected) is not tuple:
        return True
    return len(entries) == count and type(static) is tuple and len(static) == len(expected)


def rebuild_like(
    root: Child,
    values: Sequence[Any],
    variants: Mapping[Node, Hashable] | None = None,
    in_place: Mapping[int, Hashable] | None = None,
) -> Any:
    """Return a copy of a described template with other leaves, given in order.

    A Variable or module that stands at several paths is copied once for each of its `variants`.
    For the variant that `in_place` has under its `id`, it is updated instead.
    """
    remaining, copier = iter(values), nnx.Copier(in_place or {})
    variables: dict[Hashable, Any] = {}

    def on_node(node: Node, children: list[Any]) -> Any:
        if not node.name or type(node.live) is Record:
            return _like(node, children)
        variant = variants.get(node) if variants else None
        if node.kind in ("nnx", "dict"):
            part = nnx.GraphState(node.live, zip(node.keys, children, strict=True), variant)
            return copier.copy(node.live, part) if node.kind == "nnx" else part
        if node.identity is None:
            return _like(node, children)
        if (key := (node.identity, variant)) not in variables:
            if copier.is_in_place(node.live, variant):
                variables[key] = nnx.set_value(node.live, children[0])
            else:
                variables[key] = _like(node, children)
        return variables[key]

    return fold(root, lambda _: next(remaining), on_node)


def _like(node: Node, children: list[Any]) -> Any:
    built = _plain(node, children)
    if built is not NotImplemented:
        return built
    items = zip(node.keys, children, strict=True)
    if type(node.live) is Record:
        return Record(origin_of(node.live), items)
    if node.kind == "defaultdict":
        return defaultdict(node.live.default_factory, items)
    if nnx.is_variable(node.live) and nnx.is_mutable(node.live):
        return nnx.with_value(node.live, children[0])
    return one_level(node.live)[1].unflatten(children)
