"""Put a pytree together again: from saved nodes, or in the shape of a template.

This is the reverse of `describe.py`. `rebuild` serves a restore without a template, and must find
each class by its saved name. Where it cannot, a `Record` stands in. `rebuild_like` serves a restore
with a template, whose own objects supply the classes and their static data.

`update_template` puts the values into the template's own NNX modules, Variables and `jax.Ref`s. One
of those objects may stand at several paths whose saved values differ. It can take the values of
only one path, which is said to "keep" it. The other paths get copies. `path_matching.py` explains
the "variants" into which such an object comes apart.
"""

import contextlib
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax

from jaxckpt.tree import nnx, path_matching
from jaxckpt.tree.child_order import build_in_order
from jaxckpt.tree.classes import field_names, find_class, one_level
from jaxckpt.tree.encoding import (
    AbsentError,
    decode_registered,
    decode_value,
    rebuild_namedtuple,
    unpack,
)
from jaxckpt.tree.outline import Child, Node, fold, leaves
from jaxckpt.tree.path_matching import LeafChoice, Paths
from jaxckpt.tree.paths import KeyPath, ancestors
from jaxckpt.tree.record import Origin, PerProcess, Placeholder, Record, origin_of

# A `defaultdict` calls its factory for a missing key, so a file must not be free to name any class.
_SAFE_FACTORIES = (None, bool, bytes, complex, dict, float, int, list, set, str, tuple, OrderedDict)


# --- Without a template ---


def rebuild(root: Child, values: Sequence[Any]) -> Any:
    """Return a saved tree with its leaves, given in order. An absent class gives a `Record`."""
    remaining = iter(values)
    variables: dict[Hashable, Any] = {}

    def on_node(node: Node, children: list[Any]) -> Any:
        built = _build_saved(node, children)
        if node.identity is None or node.kind != "custom":
            return built
        # An NNX Variable that was saved at several paths becomes one object again. Its leaves are
        # part of the key, since `select` or `rename` may have changed them at only some paths.
        return variables.setdefault((node.identity, repr(leaves(node))), built)

    return fold(root, lambda _: next(remaining), on_node)


def _build_plain(node: Node, children: list[Any]) -> Any:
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
            # It has a child for each process, unless this process's value has been chosen.
            return PerProcess(children[0] if len(children) == 1 else children)
        case "registered":
            return decode_registered(node.name, children[0])
    return NotImplemented


def _build_saved(node: Node, children: list[Any]) -> Any:
    """Build a node from what was saved of it, or a `Record` if that is too little."""
    built = _build_plain(node, children)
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
            if node.kind == "defaultdict" and any(static is known for known in _SAFE_FACTORIES):
                return defaultdict(static, items)
    name = node.name or "collections:defaultdict"
    return Record(Origin(node.kind, name, node.static, node.settings, node.attributes), items)


def _unflatten(node: Node, saved_static: Any, children: list[Any]) -> Any:
    """Build an instance of a class that is registered with JAX, or raise `AbsentError`."""
    cls = find_class(node.name)
    # A file must not hand static data of its own choice to Python's containers, or to ours.
    if cls is None or cls.__module__ in ("builtins", "collections", Record.__module__):
        raise AbsentError(node.name)
    lacks_functions = any(type(child) is Placeholder for child in children)
    if not jax.tree_util.is_tree_node(cls) or lacks_functions:
        raise AbsentError(node.name)
    try:
        static, fields = saved_static
        if fields == field_names(cls) and _same_fields(cls, static, len(children)):
            return build_in_order(cls, node, static, children)
    except Exception as error:
        # The class has changed, refuses these children, or lists them in an unknown order.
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


# --- As a copy of a template ---


def rebuild_like(
    root: Child,
    values: Sequence[Any],
    variants: Mapping[Node, Hashable] | None = None,
    in_place: Mapping[int, Hashable] | None = None,
) -> Any:
    """Return a copy of a template with other leaves.

    Args:
        root: The template, as `describe` gives it.
        values: The new leaves, in order.
        variants: The result of `path_matching.variants_of`. An NNX Variable or module that stands
            at several paths is copied once for each of its variants.
        in_place: By the `id` of a Variable or module, the variant for which the template's own
            object is updated, and not copied.
    """
    remaining = iter(values)
    copier = _TemplateCopier(variants or {}, in_place or {})
    return fold(root, lambda _: next(remaining), copier.build_node)


class _TemplateCopier:
    """Builds the nodes of one call of `rebuild_like`, and keeps shared NNX objects shared."""

    def __init__(self, variants: Mapping[Node, Hashable], in_place: Mapping[int, Hashable]) -> None:
        self._variants = variants
        self._in_place = in_place
        self._variables: dict[Hashable, Any] = {}

    @functools.cached_property
    def _graph_copier(self) -> nnx.Copier:
        return nnx.Copier(self._in_place)

    def build_node(self, node: Node, children: list[Any]) -> Any:
        if not node.name or type(node.live) is Record:
            return _build_like(node, children)
        if node.kind in ("nnx", "dict"):
            # A "dict" with a class is a module or a container inside an NNX module. Those only
            # collect their new state, and the outermost module is then copied as one graph.
            items = zip(node.keys, children, strict=True)
            state = nnx.GraphState(node.live, items, self._variants.get(node))
            return self._graph_copier.copy(node.live, state) if node.kind == "nnx" else state
        if node.identity is not None:
            return self._build_variable(node, children)
        return _build_like(node, children)

    def _build_variable(self, node: Node, children: list[Any]) -> Any:
        variant = self._variants.get(node)
        key = (node.identity, variant)
        if key not in self._variables:
            if self._graph_copier.is_in_place(node.live, variant):
                self._variables[key] = nnx.set_value(node.live, children[0])
            else:
                self._variables[key] = _build_like(node, children)
        return self._variables[key]


def _build_like(node: Node, children: list[Any]) -> Any:
    """Build a copy of the template's object at a node, with other children."""
    built = _build_plain(node, children)
    if built is not NotImplemented:
        return built
    items = zip(node.keys, children, strict=True)
    if type(node.live) is Record:
        return Record(origin_of(node.live), items)
    if node.kind == "defaultdict":
        return defaultdict(node.live.default_factory, items)
    if nnx.is_variable(node.live) and nnx.is_mutable(node.live):
        return nnx.with_value(node.live, children[0])
    _, structure = one_level(node.live)
    return structure.unflatten(children)


# --- In the template's own objects ---


def update_template(
    template: Paths, chosen: Mapping[KeyPath, LeafChoice], values: Sequence[Any]
) -> Any:
    """Give a template's mutable objects their values, and return a tree that holds those objects.

    `values` has what is to stand at each leaf, in order. Other containers are not changed.
    """
    variants = path_matching.variants_of(template, chosen)
    keepers = _Keepers(template, chosen, variants)
    by_path = dict(zip(template.leaves, values, strict=True))
    by_path |= _update_references(template, chosen, by_path, keepers)
    return rebuild_like(template.root, list(by_path.values()), variants, keepers.variants)


class _Keepers:
    """Decides which of its paths keeps each object.

    Attributes:
        variants: By the `id` of each module and Variable, the variant that it becomes itself.
    """

    def __init__(
        self,
        template: Paths,
        chosen: Mapping[KeyPath, LeafChoice],
        variants: Mapping[Node, Hashable],
    ) -> None:
        self._template = template
        self._node_variants = variants
        restored = [path for path, choice in chosen.items() if choice.is_restored]
        self._restored = ancestors(restored).union(restored)
        self.variants: dict[int, Hashable] = {}

        objects = {path: node for path, node in template.nodes.items() if node.identity is not None}
        modules = [path for path, node in objects.items() if nnx.is_graph(node.live)]
        variables = [path for path, node in objects.items() if nnx.is_variable(node.live)]
        # Modules come first, since the rank of a Variable depends on which of them are copied.
        for path in sorted(modules, key=self._module_rank):
            self._keep_if_first(objects[path])
        for path in sorted(variables, key=self.rank):
            self._keep_if_first(objects[path])

    def _keep_if_first(self, node: Node) -> None:
        self.variants.setdefault(id(node.live), self._node_variants.get(node))

    def _module_rank(self, path: KeyPath) -> tuple[bool, int]:
        """Prefer a path with saved values, and then the outermost, which a script would hold."""
        return path not in self._restored, len(self._template.owners(path))

    def rank(self, path: KeyPath) -> tuple[bool, bool, bool]:
        """Return a key that sorts first the path that is to keep a Variable or a `jax.Ref`."""
        owners = self._template.owners(path)
        is_in_copy = any(self._is_copied(node) for _, node in owners)
        is_outside_modules = not any(nnx.is_graph(node.live) for _, node in owners)
        return is_in_copy, is_outside_modules, path not in self._restored

    def _is_copied(self, node: Node) -> bool:
        """Tell whether another path has already been chosen to keep the object at a node."""
        variant = self._node_variants.get(node)
        return self.variants.get(id(node.live), variant) != variant


def _update_references(
    template: Paths,
    chosen: Mapping[KeyPath, LeafChoice],
    values: Mapping[KeyPath, Any],
    keepers: _Keepers,
) -> dict[KeyPath, Any]:
    """Write to the template's `jax.Ref`s, and return what is to stand at each of their paths."""
    paths = [path for path, leaf in template.leaves.items() if isinstance(leaf, jax.Ref)]
    writes: dict[int, tuple[Any, Any]] = {}  # A reference and its new value, by its `id`.
    # Paths that share a reference, and get the same value, share the result too.
    results: dict[Hashable, Any] = {}
    by_path = {}
    for path in sorted(paths, key=keepers.rank):
        ref = template.leaves[path]
        value = values[path]
        key = (id(ref), id(value), chosen[path].variant)
        if key not in results:
            if id(ref) not in writes and _can_hold(ref, value):
                writes[id(ref)] = (ref, value)
                results[key] = ref
            elif value is ref:  # Nothing is restored at this path, and another keeps the reference.
                results[key] = jax.new_ref(ref[...])
            elif isinstance(value, jax.Array):
                results[key] = jax.new_ref(value)
            else:
                results[key] = value
        by_path[path] = results[key]
    # The writes come last, since the loop above may need to copy a reference's old value.
    for ref, value in writes.values():
        if value is not ref:
            ref[...] = value
    return by_path


def _can_hold(ref: Any, value: Any) -> bool:
    """Tell whether a reference can take a value. It cannot if `to` has put that elsewhere."""
    if value is ref:
        return True
    return isinstance(value, jax.Array) and value.sharding.is_equivalent_to(ref.sharding, ref.ndim)
