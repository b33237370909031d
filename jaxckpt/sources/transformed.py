"""A source seen through `at`, `rename`, `mapping`, `select` and `dtype`, with nothing read yet."""

import dataclasses
from bisect import bisect_left
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxckpt import context
from jaxckpt.sources.base import Request, Source
from jaxckpt.tree.fitting import fit
from jaxckpt.tree.float_casts import Casts
from jaxckpt.tree.foreign import Foreign, narrowed
from jaxckpt.tree.outline import Outline, fold, with_children
from jaxckpt.tree.paths import KeyPath
from jaxckpt.tree.per_process import Reader
from jaxckpt.tree.wanted import Choices, Fit, Wanted

if TYPE_CHECKING:
    from jaxckpt.sources.mapped import MappedSource


def fit_source(
    source: Source, like: Any, choices: Choices, reader: Reader | None
) -> tuple["MappedSource | None", Fit]:
    """Do what `fit` does. With a mapping, also return the source that is to be read instead."""
    if choices.mapping is None:
        return None, fit(source, like, choices, reader)
    from jaxckpt.sources.mapped import fit_mapped  # Most programs do without it.

    return fit_mapped(source, like, choices, reader)


class TransformedSource(Source):
    """Part of another source. Closing it leaves that one open.

    Its arrays keep their order. So a cast alone changes no array's number.
    """

    def __init__(self, source: Source, choices: Choices, never_cast: KeyPath = ()) -> None:
        """`never_cast` is a subtree of the source whose floats are bits, such as random state."""
        self._mapped, fitted = fit_source(source, None, choices, None)
        first = {one.array: one for one in reversed(fitted.leaves) if type(one) is Wanted}
        self._choices, self._source = choices, self._mapped or source
        self._unmapped = source
        self._numbers: list[Any] = sorted(first)
        self._wanted = [first[array] for array in self._numbers]
        numbers = {array: number for number, array in enumerate(self._numbers)}
        root = fold(fitted.root, lambda n: numbers[n] if type(n) is int else n, with_children)
        paths = source.outline.array_paths() if never_cast else {}
        exempt = {n for n, path in paths.items() if path[: len(never_cast)] == never_cast}
        if source.is_nameless:  # Such a file holds a Python float as a float64 without axes.
            stored = enumerate(source.outline.arrays)
            exempt |= {n for n, spec in stored if not spec.shape and spec.dtype == np.float64}
        specs = [
            spec
            if dtype == spec.dtype or array in exempt
            else dataclasses.replace(spec, dtype=dtype, weak=False)
            for _, array, spec, dtype, *_ in self._wanted
        ]
        self.format, self.metadata = source.format, source.metadata
        self.outline, self.locations = Outline(root, specs), source.locations
        self.shardings = [self._source.shardings[array] for array in self._numbers]
        self.shared = bisect_left(self._numbers, self._source.shared)

    @property
    def source_arrays(self) -> list[int]:
        """The number that each of its arrays has in the source."""
        return self._numbers

    def foreign(self) -> Foreign | None:
        if (whole := self._unmapped.foreign()) is None:
            return None
        return narrowed(whole, self._choices, self._numbers, len(self._unmapped.outline.arrays))

    def check_ties(self) -> None:
        """Refuse the entries of a mapping that write one name and disagree. This reads them."""
        if self._mapped is not None:
            self._mapped.check_ties(self._wanted, self._choices)

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        found = self._source.read(self._translated(requests))
        casts = context.tally(Casts)
        for position, (array, _) in enumerate(requests):
            dtype, path = self.outline.arrays[array].dtype, self._wanted[array].path
            found[position] = casts.cast(found[position], dtype, path)
        return found

    def _translated(self, requests: Sequence[Request]) -> list[Request]:
        return [(self._numbers[array], region) for array, region in requests]

    def part_bytes(self, array: int) -> int:
        own, stored = (
            self.outline.arrays[array].dtype.itemsize,
            self._wanted[array].spec.dtype.itemsize,
        )
        return max(1, self._source.part_bytes(self._numbers[array]) * own // max(1, own, stored))

    def expect(self, requests: Sequence[Request]) -> None:
        self._source.expect(self._translated(requests))

    def on_devices(self, array: int) -> jax.Array | None:
        placed = self._source.on_devices(self._numbers[array])
        return placed if self.outline.arrays[array] is self._wanted[array].spec else None

    def is_global(self, array: int) -> bool:
        return self._source.is_global(self._numbers[array])
