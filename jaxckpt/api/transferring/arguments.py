"""The arguments of one `transfer`, taken apart, and the key under which their plan is kept.

Two calls have one key only if all that a plan depends on is equal. The key is made anew at each
call from what the arguments hold then, never from their identity, and it holds none of their
arrays. Two things are left out of it, and a plan checks those itself: the Python numbers in the
trees, and the answers of a function that is given as `rename` or `to`.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format

from jaxckpt.devices.placement import special_format
from jaxckpt.errors import UnsupportedError
from jaxckpt.mapping.table import From
from jaxckpt.tree import functions, nnx, settings
from jaxckpt.tree.attributes import are_positions, attributes_of
from jaxckpt.tree.describe import Described, describe
from jaxckpt.tree.dtypes import DType, is_numeric, native
from jaxckpt.tree.encoding import encode_value, pack
from jaxckpt.tree.outline import Child, Node, Value
from jaxckpt.tree.wanted import TreeChanges

NUMBERS = (int, float)
"""The Python leaves that may change from call to call, as a step count does, under one plan."""
_ATOMS = (type(None), str, bool, int, range, type, np.dtype)
_PLACES = (
    str,
    jax.Device,
    jax.sharding.Mesh,
    jax.sharding.Sharding,
    jax.sharding.PartitionSpec,
    Format,
)


class _NoKeyError(Exception):
    """Some argument is of a kind whose content cannot be told, so its plan must not be kept."""


class Arguments:
    """What one call was given.

    Attributes:
        tree: The tree, described as for a save.
        template: `like`, described as a template, or None.
        values: The Python leaves of the tree, in order.
        template_leaves: All leaves of the template, in order.
        key: What the plan is kept under. None if it cannot be kept.
    """

    def __init__(self, tree: Any, like: Any, changes: TreeChanges, to: Any) -> None:
        self.given = tree
        self.like = like
        self.changes = changes
        self.to = to
        self.tree = describe(tree)
        self.template = None if like is None else describe(like, "template")
        self.values: list[Value] = []
        self.template_leaves: list[Any] = []
        self.key: Hashable = None
        # These two fill the lists above, so they come before anything that may fail.
        tree_form = _tree_form(self.tree.root, self.values)
        template_form = None
        if self.template is not None:
            template_form = _template_form(self.template, self.template_leaves)
        with contextlib.suppress(_NoKeyError):
            self.key = _Key(
                tree_form,
                _array_forms(self.tree),
                template_form,
                None if self.template is None else _array_forms(self.template),
                _changes_form(changes, self._via_dtypes),
                _to_form(to),
                _surroundings(),
            )

    def _via_dtypes(self) -> set[DType]:
        """Return the dtypes in which a `via` may have to work. A constant counts in each."""
        from jaxckpt.mapping.on_devices import widened  # Most programs do without a mapping.

        arrays = [*self.tree.arrays, *(self.template.arrays if self.template else ())]
        dtypes = {array.dtype for array in arrays} | {self.changes.floating_dtype()}
        numeric = [one for one in dtypes if isinstance(one, np.dtype) and is_numeric(one)]
        return {np.dtype(np.float32), *(widened(native(one), native(one)) for one in numeric)}

    def numbers(self) -> bytes:
        """Return the Python numbers in both trees, in a form that tells 0.0 from -0.0."""
        leaves = [*(value.data for value in self.values), *self.template_leaves]
        return pack([encode_value(leaf) for leaf in leaves if type(leaf) in NUMBERS])


class _Key:
    """A tuple that is hashed only once."""

    def __init__(self, *parts: Hashable) -> None:
        self._parts = parts
        try:
            self._hash = hash(parts)
        except TypeError:
            raise _NoKeyError from None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._parts == other._parts


def _surroundings() -> Hashable:
    """Return the settings of JAX that decide dtypes and places."""
    with jax.core.eval_context():
        mesh = jax.sharding.get_mesh()
    config: Any = jax.config
    return mesh, config.jax_enable_x64, config.jax_default_device, config.jax_default_prng_impl


# --- The trees ---


def _tree_form(root: Child, values: list[Value]) -> Hashable:
    """Return all that a save would store of a tree but its arrays and numbers. Fill `values`."""
    form: list[Any] = []
    pending = [root]
    while pending:
        child = pending.pop()
        if type(child) is int:
            form.append(child)
        elif type(child) is Node:
            stored = (child.static, child.identity, child.settings, child.attributes)
            form.append((child.kind, child.name, _keys_form(child), stored))
            pending += reversed(child.children)
        elif type(child) is Value:
            values.append(child)
            form.append(type(child.data) if type(child.data) in NUMBERS else pack(child.data))
    return tuple(form)


def _keys_form(node: Node) -> Hashable:
    # The keys 1, 1.0 and True are equal, and read differently.
    return node.keys, repr(node.keys)


def _template_form(template: Described, leaves: list[Any]) -> Hashable:
    """Return what matching looks at in a template, but for its arrays. Fill `leaves`."""
    form: list[Any] = []
    pending = [template.root]
    while pending:
        child = pending.pop()
        if type(child) is int:
            form.append(child)
            leaves.append(template.arrays[child])
        elif type(child) is Node:
            form.append((child.kind, _keys_form(child), child.identity, _class_form(child)))
            pending += reversed(child.children)
        elif type(child) is Value:
            leaves.append(child.data)
            form.append(_leaf_form(child.data))
    return tuple(form)


def _class_form(node: Node) -> Any:
    live = node.live
    if not node.name or nnx.is_variable(live):
        return type(live)
    has_attributes = are_positions(node.keys) and jax.tree_util.is_tree_node(type(live))
    attributes = attributes_of(live) if has_attributes else None
    return type(live), node.name, settings.note(live, static_is_stored=False), attributes


def _leaf_form(leaf: Any) -> Any:
    if type(leaf) in NUMBERS:
        return type(leaf)
    if callable(leaf):
        return type(leaf), functions.name_of(leaf)
    try:
        return type(leaf), pack(encode_value(leaf))
    except UnsupportedError:  # No tree holds such a value, so the template's is kept or refused.
        return type(leaf)


def _array_forms(described: Described) -> Hashable:
    """Return all that is known of each array but its values."""
    if described.has_stateful_leaves:
        raise _NoKeyError
    forms: list[Any] = []
    for array in described.arrays:
        cls: Any = type(array)
        kind = _kind_of(cls)
        if kind == "numpy":
            forms.append((cls, array.shape, array.dtype))
        elif kind == "abstract":
            place = special_format(array) or array.sharding
            forms.append((array.shape, array.dtype, array.weak_type, place))
        elif kind == "jax":
            weak = getattr(array, "weak_type", False)  # A PRNG key has no such attribute.
            place = special_format(array) or array.sharding
            state = (array.committed, array.is_deleted())
            forms.append((array.shape, array.dtype, weak, place, state))
        else:
            raise _NoKeyError
    return tuple(forms)


@functools.cache
def _kind_of(cls: type) -> str:
    if issubclass(cls, np.ndarray | np.generic):
        return "numpy"
    if issubclass(cls, jax.ShapeDtypeStruct):
        return "abstract"
    has_values = hasattr(cls, "committed") and not issubclass(cls, jax.core.Tracer | jax.Ref)
    return "jax" if has_values else "other"


# --- The other arguments ---


def _changes_form(changes: TreeChanges, via_dtypes: Callable[[], set[DType]]) -> Hashable:
    given = dict(vars(changes))
    if is_function(changes.rename):
        given["rename"] = type
    if isinstance(changes.mapping, Mapping):
        given["mapping"] = None
        return _frozen(given), _table_form(changes.mapping, changes.backwards, via_dtypes)
    return _frozen(given)


def is_function(argument: Any) -> bool:
    """Tell whether `rename` or `to` is one function of the user's."""
    is_other = isinstance(argument, (Mapping, *_PLACES))
    return callable(argument) and not is_other and jax.tree_util.all_leaves([argument])


def _table_form(
    table: Mapping[Any, Any], backwards: bool, via_dtypes: Callable[[], set[DType]]
) -> Hashable:
    vias: dict[int, tuple[Any, Hashable]] = {}
    form: list[Hashable] = []
    for key, entry in table.items():
        if not isinstance(entry, From):
            form.append((_frozen(key), _frozen(entry)))
            continue
        fields = dict(vars(entry))
        pair = fields.pop("via")
        via_form = None
        if pair is not None:
            if type(pair) not in (tuple, list) or len(pair) != 2 or not all(map(callable, pair)):
                raise _NoKeyError
            via = pair[1] if backwards else pair[0]
            if id(via) not in vias:  # The function stays here, so that no other gets its id.
                vias[id(via)] = via, _via_form(via, via_dtypes())
            _, via_form = vias[id(via)]
        form.append((_frozen(key), _frozen(fields), via_form))
    return tuple(form)


def _via_form(via: Any, dtypes: set[DType]) -> Hashable:
    """Return what a function does now. It may be a new lambda, or read a variable that changes."""
    from jaxckpt.mapping.on_devices import trace  # Most programs do without a mapping.

    forms: dict[DType, Hashable] = {}
    for dtype in dtypes:
        # Planning gives the error, if some leaf needs this function in this dtype.
        with contextlib.suppress(Exception), jax.core.eval_context(), jax.set_mesh(None):
            forms[dtype] = trace(via, (2,), dtype).fingerprint
    if not forms:
        raise _NoKeyError
    return frozenset(forms.items())


def _frozen(value: Any) -> Hashable:
    """Return a copy of plain data that can be hashed."""
    if type(value) is str or value is None:
        return value
    if type(value) in (list, tuple):
        return type(value), *map(_frozen, value)
    if isinstance(value, Mapping):
        return dict, *map(_frozen, value), *map(_frozen, value.values())
    if type(value) is range:  # Two ranges that hold the same numbers are equal, and do the same.
        return value
    if isinstance(value, (*_ATOMS, np.integer)):
        return type(value), value
    raise _NoKeyError


def _to_form(to: Any) -> Any:
    if to is None or isinstance(to, _PLACES):
        return type(to), to
    if is_function(to):
        return type
    form: list[Any] = []
    pending = [describe(to, "template", is_array=lambda _: False).root]
    while pending:
        child = pending.pop()
        if type(child) is Node:
            form.append((child.kind, _keys_form(child)))
            pending += child.children
        elif type(child) is Value and isinstance(child.data, _PLACES):
            form.append((type(child.data), child.data))
        else:
            raise _NoKeyError
    return tuple(form)
