"""`lazy`: a checkpoint as a tree whose arrays have not been read."""

import contextlib
import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh

from jaxckpt.api.argument_errors import explains_slips
from jaxckpt.api.opening import attempts_to_read
from jaxckpt.devices.layouts import layout_of
from jaxckpt.errors import MismatchError, UnsupportedError, warn
from jaxckpt.hosts.meeting import this_process
from jaxckpt.mapping.table import WeightMapping
from jaxckpt.runtime import context
from jaxckpt.sources.base import Source
from jaxckpt.sources.expressions.base import Cast, Expression, Origin, RealArray, Stored
from jaxckpt.sources.expressions.lazy_array import LazyArray
from jaxckpt.sources.live import LiveSource
from jaxckpt.sources.omissions import kinds_to_warn_of, warning_of
from jaxckpt.sources.views import fit_source
from jaxckpt.stores.locations import Readable, to_read
from jaxckpt.text import argument, printable, some, without_secrets
from jaxckpt.tree.outline import ArraySpec, MeshLayout
from jaxckpt.tree.paths import Patterns, Rename, TypedPath, format_path
from jaxckpt.tree.per_process import Reader
from jaxckpt.tree.wanted import Fit, TreeChanges, Wanted


@explains_slips
def lazy(
    path: Readable,
    like: Any = None,
    *,
    at: TypedPath | None = None,
    rename: Rename | None = None,
    mapping: WeightMapping | None = None,
    select: Patterns | None = None,
    dtype: Any = None,
) -> Any:
    """Return the tree that `restore` would, with a `LazyArray` for each array and PRNG key.

    It reads no array, and involves no other host. The arguments are those of `restore`. If the
    checkpoint is later replaced or deleted, a read gives the old values or a `ReplacedError`.

    Examples:
        >>> jaxckpt.save(state, "ckpt")
        >>> tree = jaxckpt.lazy("ckpt", at="params")
        >>> np.asarray(tree["w"][0])  # This reads one row.
        array([1., 1.], dtype=float32)
        >>> jaxckpt.save(jax.tree.map(lambda x: x[:1], tree), "first-rows")
    """
    path = to_read(path)
    location = without_secrets(path)
    changes = TreeChanges(at, rename, select, dtype, mapping=mapping)
    warned_kinds = kinds_to_warn_of(like, changes)
    with context.Call():
        for attempt in attempts_to_read(path):
            with attempt:
                try:
                    source = attempt.open().for_long_use()
                    tree = _lazy_tree(source, location, like, changes, warned_kinds)
                except MismatchError as error:
                    message = f"{printable(location)}: {error}{_without_allowances(error)}"
                    raise MismatchError(message, **vars(error)) from error.__cause__
                attempt.leave_open()
    return tree


def _without_allowances(error: MismatchError) -> str:
    """Return what an error must add if its advice is an argument that only `restore` takes."""
    if not any(name.startswith("allow_") for name in error.arguments):
        return ""
    return "\nThat advice is for restore. With lazy, leave out like, and change the tree yourself."


def _lazy_tree(
    source: Source, location: str, like: Any, changes: TreeChanges, warned_kinds: tuple[str, ...]
) -> Any:
    index, process_count = this_process()
    fitted = fit_source(source, like, changes, Reader(index, process_count, True, lambda: False))
    facts = fitted.source.facts
    if source.facts.step_name:
        location = f"{location.rstrip('/')}/{source.facts.step_name}"
    arrays = _LazyArrays(Origin(fitted.source, location, opened=source))
    values = [arrays.of(leaf) if type(leaf) is Wanted else leaf for leaf in fitted.fit.leaves]
    tree = fitted.fit.build(values)
    _refuse_stateful(fitted.fit, changes)
    left_out = [omission for omission in facts.left_out if omission.kind in warned_kinds]
    warn(*fitted.fit.warnings, *(warning_of(location, left_out) if left_out else ()))
    return tree


def _refuse_stateful(fit: Fit, changes: TreeChanges) -> None:
    if not fit.states:
        return
    names = tuple(format_path(path) for path, _, _ in fit.states)
    select = changes.select_without(names)
    raise UnsupportedError(
        f"The template has a Stateful at {printable(some(names))}, and lazy changes no object. "
        "Leave out like, to get its saved state as data. Or, to pass over that state, use "
        f"{argument('select', select)}.",
        leaves=names,
        arguments={"select": select},
    )


class _LazyArrays:
    """Makes the lazy array for each wanted one. As in `restore`, a saved tie holds if it can."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._made: dict[Any, LazyArray] = {}
        self._meshes: dict[Any, MeshLayout] = {}

    def of(self, leaf: Wanted) -> LazyArray:
        array = leaf.array if type(leaf.array) is int else (id(leaf.array),)
        key = array, leaf.dtype, id(leaf.template)
        if key not in self._made:
            self._made[key] = LazyArray(self._expression(leaf))
        return self._made[key]

    def _expression(self, leaf: Wanted) -> Expression:
        spec = self._like_template(leaf)
        if isinstance(leaf.array, np.ndarray):  # A Python number was saved.
            stored = Stored(RealArray(LiveSource(leaf.array)), 0, spec, leaf.path)
            stored.location = self._origin.location
        else:
            stored = Stored(self._origin, leaf.array, spec, leaf.path)
        return stored if leaf.dtype == spec.dtype else Cast(stored, leaf.dtype)

    def _like_template(self, leaf: Wanted) -> ArraySpec:
        """Return a spec with the type and the layout that a restore would take from a template."""
        spec = leaf.spec
        template = leaf.template
        if isinstance(template, np.ndarray | np.generic):
            kind: Any = "numpy" if isinstance(template, np.ndarray) else "scalar"
            return dataclasses.replace(spec, kind=kind, weak=False, layout=None)
        if not isinstance(template, jax.Array | jax.ShapeDtypeStruct):
            return spec
        layout = spec.layout
        # A tracer has no sharding to ask for.
        with contextlib.suppress(AttributeError):
            sharding = template.sharding
            if isinstance(template, jax.Array) and not template.committed:
                layout = None
            elif sharding and not isinstance(getattr(sharding, "mesh", None), AbstractMesh):
                layout = layout_of(sharding, self._meshes, not sharding.is_fully_addressable)
        return dataclasses.replace(spec, kind="jax", weak=leaf.is_weak, layout=layout)
