"""What a restore is asked for, and what it is to produce."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

import jax
import numpy as np

from jaxckpt.errors import MismatchError
from jaxckpt.text import argument
from jaxckpt.tree.dtypes import DType, is_floating
from jaxckpt.tree.outline import ArraySpec, Child, Outline, Region, Shape, Value, extent
from jaxckpt.tree.paths import KeyPath, Patterns, Rename, Selection, TypedPath
from jaxckpt.tree.quantised import Quantisation

Allowance = Literal["allow_missing", "allow_extra", "allow_resize"]
"""The name of an argument whose patterns let a checkpoint differ from the template."""


@dataclass(frozen=True)
class TreeChanges:
    """The arguments that say which leaves are wanted, under what paths and in what dtype.

    Each is the argument of that name of `restore` or `convert`, as the user has given it. Only
    `unselected` is none: it has the leaves that the `select` of a save has already taken away.
    """

    at: TypedPath | None = None
    rename: Rename | None = None
    select: Patterns | None = None
    dtype: Any = None
    allow_missing: Patterns | None = None
    allow_extra: Patterns | None = None
    mapping: Any = None
    backwards: bool = False
    unselected: Sequence[KeyPath] = ()
    allow_resize: Patterns | None = None
    only_grows: bool = False
    """Whether `allow_resize` may cut nothing off, as in a run. No user passes this."""

    def allowed(self, name: Allowance, separator: str | None = None) -> Container[KeyPath]:
        """Return the paths that one of the `allow_` arguments names."""
        patterns = getattr(self, name)
        if patterns is None:
            return ()
        if not isinstance(patterns, Iterable):
            raise MismatchError(
                f'{name} takes a pattern or a list of them, such as "ema" or "**/lora_*", not '
                f"{patterns!r:.40}."
            )
        return Selection(patterns, separator) if patterns else ()  # type: ignore[arg-type]

    def also_allowing(self, name: Allowance, patterns: Sequence[str]) -> str | list[str] | None:
        """Return one of those with more patterns, unless a `!` in it might overrule them."""
        allowed = self.allowed(name)
        given = allowed.patterns if isinstance(allowed, Selection) else []
        if any(pattern.negated for pattern in given):
            return None
        texts = list(dict.fromkeys([*(pattern.text for pattern in given), *patterns]))
        return texts[0] if len(texts) == 1 else texts

    def selection(self, separator: str | None = None) -> Selection | None:
        """Return the parsed `select`, for a source whose flat names have a `separator`."""
        return None if self.select is None else Selection(self.select, separator)

    def select_without(self, paths: Iterable[str]) -> str | list[str]:
        """Return the value of `select` that also leaves out some paths or patterns."""
        selection = self.selection()
        given = [] if selection is None else selection.patterns
        texts = [*(pattern.text for pattern in given), *(f"!{path}" for path in paths)]
        return texts[0] if len(texts) == 1 else texts

    def floating_dtype(self) -> DType | None:
        """Return the dtype to which floating leaves are cast, if there is one."""
        if self.dtype is None or self.follows_template:
            return None
        if isinstance(self.dtype, Mapping | list | tuple):
            raise MismatchError(
                f"dtype takes one floating type for all leaves, not a {type(self.dtype).__name__}. "
                'To give each its own, restore into a template with dtype="like", or cast the '
                "leaves before you save."
            )
        try:
            dtype = np.dtype(self.dtype)
        except (TypeError, ValueError):
            dtype = np.dtype(object)
        if not is_floating(dtype):
            raise MismatchError(
                f"{argument('dtype', str(self.dtype))} will not do: it takes a floating type, such "
                'as bfloat16, or with a template "like".',
                arguments={"dtype": str(self.dtype)},
            )
        return dtype

    @property
    def follows_template(self) -> bool:
        """Whether leaves are cast to the template's dtypes."""
        return isinstance(self.dtype, str) and self.dtype == "like"


class Fittable(Protocol):
    """What fitting needs to know of a source, which `sources/base.py` explains."""

    @property
    def outline(self) -> Outline: ...

    @property
    def separator(self) -> str | None: ...

    @property
    def keeps_key_types(self) -> bool: ...

    def quantisation(self) -> Quantisation | None: ...

    def stored_arrays(self, array: int) -> list[int]: ...

    def same_values(self, first: int, second: int) -> bool: ...

    def digests(self, arrays: Iterable[int]) -> Iterator[bytes]: ...

    def unreadable(self) -> dict[int, str]: ...

    def is_spare(self, leaf: Value | int) -> bool: ...


class Wanted(NamedTuple):
    """An array to produce."""

    path: KeyPath
    array: int | np.ndarray
    """Its number in the source, or its value when a Python scalar was saved."""
    spec: ArraySpec
    dtype: DType
    template: Any
    """The template's leaf, or None."""
    within: Literal["opaque", "stateful"] | None = None
    """Whether it is inside an `Opaque` or a `Stateful`. Then it comes back as it was saved."""
    resized: Shape | None = None
    """The shape of the result, if `allow_resize` has let it differ from the saved `spec.shape`.

    It has as many axes as that, so for a typed PRNG key it too ends in the axis of the key's data.
    Only `corner` is read. The rest has the template's values, or zeros if that is abstract.
    """
    first_value: Any = None
    """In a run, the array that `init` has made for an abstract leaf that grows."""

    @property
    def filler(self) -> Any:
        """The array whose values a resized leaf has outside its corner. None stands for zeros."""
        if self.first_value is not None:
            return self.first_value
        has_values = not isinstance(self.template, jax.ShapeDtypeStruct | jax.core.Tracer)
        return self.template if has_values else None

    @property
    def is_weak(self) -> bool:
        """Whether the result is weakly typed, unless it is cast. Only a saved JAX array says so."""
        if self.spec.kind == "jax":
            return self.spec.weak
        return getattr(self.template, "weak_type", False)

    @property
    def result_spec(self) -> ArraySpec:
        """The saved array's spec, with the shape of the result."""
        return self.spec if self.resized is None else replace(self.spec, shape=self.resized)

    @property
    def corner(self) -> Region:
        """The region that the saved array and the result have in common."""
        lengths = zip(self.spec.shape, self.result_spec.shape, strict=True)
        return tuple((0, min(saved, wanted)) for saved, wanted in lengths)

    @property
    def saved_bytes(self) -> int:
        """The size of the saved values that the result gets."""
        if self.resized is None:
            return self.spec.nbytes
        return math.prod(extent(self.corner)) * self.spec.dtype.itemsize

    @property
    def grows(self) -> bool:
        """Whether the result has elements that were not saved."""
        if self.resized is None or 0 in self.resized:
            return False
        lengths = zip(self.spec.shape, self.resized, strict=True)
        return any(wanted > saved for saved, wanted in lengths)


@dataclass(frozen=True)
class Fit:
    """What a restore will return, before any array has been read.

    Attributes:
        root: The saved tree, as the changes have left it.
        leaves: The result's leaves in order. Each is a `Wanted`, or is passed to `build` as it is.
        build: Makes the result from `leaves`, with an array in the place of each `Wanted`.
        warnings: What to warn of, if the restore goes ahead.
        template: The template's leaves, by path.
        successors: What comes in the place of each. One that is kept is its own successor.
        missing: The paths of the kept ones that `allow_missing` has let pass.
        extra: The saved leaves that `allow_extra` has let pass.
        resizable: The template's paths that `allow_resize` covers, whether or not they differ.
        states: After `build`, each `Stateful` of the template with its path and its saved state.
        build_in_place: Like `build`, but the template's own NNX objects and `jax.Ref`s take the
            values, and stand in the result. None if it has no such thing.
    """

    root: Child
    leaves: list[Any]
    build: Callable[[Sequence[Any]], Any]
    warnings: Sequence[str] = ()
    template: Mapping[KeyPath, Any] = field(default_factory=dict)
    successors: Sequence[Any] = ()
    missing: Sequence[KeyPath] = ()
    extra: Sequence[KeyPath] = ()
    states: Sequence[tuple[KeyPath, Any, Any]] = ()
    build_in_place: Callable[[Sequence[Any]], Any] | None = None
    resizable: Container[KeyPath] = ()
