"""What a restore is asked for, and what it is to produce."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.errors import MismatchError
from jaxckpt.tree import rearrange
from jaxckpt.tree.dtypes import DType, is_floating
from jaxckpt.tree.outline import ArraySpec
from jaxckpt.tree.paths import Path, PathLike, Selection


@dataclass(frozen=True)
class Choices:
    """The arguments that say which leaves are wanted, under what paths and in what dtype."""

    at: PathLike | None = None
    rename: rearrange.Rename | None = None
    select: PathLike | Sequence[PathLike] | None = None
    dtype: Any = None

    @property
    def selection(self) -> Selection | None:
        """The parsed `select`."""
        return None if self.select is None else Selection(self.select)

    def floating_dtype(self) -> DType | None:
        """Return the dtype to which floating leaves are cast, if there is one."""
        if self.dtype is None or self.follows_template:
            return None
        try:
            dtype = np.dtype(self.dtype)
        except TypeError:
            dtype = np.dtype(object)
        if not is_floating(dtype):
            raise MismatchError(f'dtype takes a floating type or "like", not {self.dtype!r}.')
        return dtype

    @property
    def follows_template(self) -> bool:
        """Whether leaves are cast to the template's dtypes."""
        return isinstance(self.dtype, str) and self.dtype == "like"


class Wanted(NamedTuple):
    """An array to produce."""

    path: Path
    array: int | np.ndarray
    """Its number in the source, or its value when a Python scalar was saved."""
    spec: ArraySpec
    dtype: DType
    template: Any
    """The template's leaf, or None."""


@dataclass(frozen=True)
class Fit:
    """The leaves of a result in order, each a `Wanted` or a finished value."""

    leaves: list[Any]
    build: Callable[[Sequence[Any]], Any]


def cast_dtype(spec: ArraySpec, floating: DType | None) -> DType:
    """Return the dtype of an array after a cast of the floating leaves."""
    return floating if floating is not None and is_floating(spec.dtype) else spec.dtype
