"""A source seen through `at`, `rename`, `mapping`, `select` and `dtype`, with nothing read yet."""

import dataclasses
from bisect import bisect_left
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from jaxckpt.errors import MismatchError
from jaxckpt.sources.base import Facts, Request, Source, SourceView
from jaxckpt.tree import fitting
from jaxckpt.tree.dtypes import native
from jaxckpt.tree.float_casts import counted_cast
from jaxckpt.tree.foreign import Foreign, narrowed
from jaxckpt.tree.outline import Outline, Value, fold, with_children
from jaxckpt.tree.paths import KeyPath
from jaxckpt.tree.per_process import Reader
from jaxckpt.tree.wanted import Fit, TreeChanges, Wanted

if TYPE_CHECKING:
    from jaxckpt.sources.mapped import MappedSource


class FittedSource(NamedTuple):
    """A fit, and the source that its array numbers refer to.

    Attributes:
        fit: What to produce at each leaf.
        reading: The reading of the checkpoint that has fitted: the given source, or one made of it.
        mapped: What the mapping makes of that reading, if there is a mapping.
    """

    fit: Fit
    reading: Source
    mapped: "MappedSource | None" = None

    @property
    def source(self) -> Source:
        """The source from which the wanted arrays are read."""
        return self.mapped or self.reading


def fit_source(
    source: Source, like: Any, changes: TreeChanges, reader: Reader | None
) -> FittedSource:
    """Decide what to read from a source, for a template or None and the changes of a call.

    With no `reader`, every process's value of a `PerProcess` stays, as it must in a conversion.
    """
    if like is None:  # Only a template can lack a leaf.
        changes = dataclasses.replace(changes, allow_extra=None)
    fitted = _fit_either_reading(source, like, changes, reader)

    # These are generators, since most sources claim no ties, and so never look at them.
    wanted = (leaf.array for leaf in fitted.fit.leaves if type(leaf) is Wanted)
    stored = (
        number
        for array in wanted
        if type(array) is int
        for number in fitted.source.stored_arrays(array)
    )
    checked = fitted.reading.with_ties_checked(stored)
    if checked is not fitted.reading:
        fitted = _fit_reading(checked, like, changes, reader)

    if changes.dtype is not None:
        fitting.refuse_casts_of_codes(fitted.fit, fitted.reading.outline, fitted.source)
    fitting.refuse_unreadable_leaves(fitted.fit, fitted.source, changes)
    if fitted.mapped is None:
        return fitted
    mapped, leaves = fitted.mapped.with_final_dtypes(fitted.fit.leaves)
    return FittedSource(dataclasses.replace(fitted.fit, leaves=leaves), fitted.reading, mapped)


def _fit_either_reading(
    source: Source, like: Any, changes: TreeChanges, reader: Reader | None
) -> FittedSource:
    """Fit a source as it is, and its second reading if that fails or leaves something missing."""
    try:
        fitted = _fit_reading(source, like, changes, reader, explain_unreadable=True)
    except MismatchError:
        # Behind a mapping, the template says nothing of the file's own tree.
        second = source.second_reading(like if changes.mapping is None else None, changes)
        if second is None:
            raise
    else:
        if not fitted.fit.missing or changes.mapping is not None:
            return fitted
        # A leaf that may be missing must still get its value, if the second reading has one.
        try:
            second = source.second_reading(like, changes)
        except MismatchError:
            second = None
        if second is None:
            return fitted
    return _fit_reading(second, like, changes, reader)


def _fit_reading(
    source: Source,
    like: Any,
    changes: TreeChanges,
    reader: Reader | None,
    *,
    explain_unreadable: bool = False,
) -> FittedSource:
    """Fit one reading. With `explain_unreadable`, a mismatch says why its leaves cannot be read."""
    if changes.mapping is not None:
        from jaxckpt.sources.mapped import fit_mapped  # Most programs do without it.

        mapped, fit = fit_mapped(
            source, like, changes, reader, explain_unreadable=explain_unreadable
        )
        return FittedSource(fit, source, mapped)
    try:
        return FittedSource(fitting.fit(source, like, changes, reader), source)
    except MismatchError as error:
        if explain_unreadable:
            raise fitting.explained(error, source) from None
        raise


class CastView(SourceView):
    """Some arrays of a source, under new numbers, and each in a dtype of its own.

    Args:
        source: Where the arrays come from.
        wanted: For each array of this view, the leaf that it stands for. One array of the source
            may be wanted several times.
        outline: The view's tree. Its specs have the dtypes to cast to.
        facts: The view's facts, if those differ.
    """

    def __init__(
        self, source: Source, wanted: Sequence[Wanted], outline: Outline, facts: Facts | None = None
    ) -> None:
        super().__init__(source, outline, facts)
        self._wanted = tuple(wanted)
        # A saved Python number is in the outline itself, and so has a value in place of a number.
        self._origins: tuple[Any, ...] = tuple(leaf.array for leaf in wanted)

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        specs = self.outline.arrays
        # Each stored part is let go of as soon as it is cast, so that few are in memory twice.
        stored = self._source.read(self._in_source(requests))[::-1]
        results = []
        for array, _ in requests:
            origin = self._origins[array]
            values = stored.pop() if type(origin) is int else origin
            if values.dtype != specs[array].dtype:
                values = self._cast(values, array)
            results.append(values)
        return results

    def _in_source(self, requests: Sequence[Request]) -> list[Request]:
        """Return what must be read from the source for some requests."""
        origins = self._origins
        return [
            (origins[array], region) for array, region in requests if type(origins[array]) is int
        ]

    def _cast(self, values: np.ndarray, array: int) -> np.ndarray:
        leaf = self._wanted[array]
        dtype = self.outline.arrays[array].dtype
        if native(leaf.dtype) == native(dtype):
            cure = "Give the template a dtype that holds them."
            return counted_cast(values, dtype, leaf.path, cure)
        # The dtype is not the one that was asked for, since a device holds no 64-bit values.
        return counted_cast(values, dtype, leaf.path)

    def unreadable(self) -> dict[int, str]:
        problems = self._source.unreadable()
        return {
            array: problems[origin]
            for array, origin in enumerate(self._origins)
            if type(origin) is int and origin in problems
        }

    def is_spare(self, leaf: Value | int) -> bool:
        return False  # Whatever is in this view has been asked for.

    def part_bytes(self, array: int) -> int:
        if type(self._origins[array]) is not int:
            return self.outline.arrays[array].nbytes
        # A part must be within the limit both before and after the cast.
        itemsize = self.outline.arrays[array].dtype.itemsize
        widest = max(1, itemsize, self._wanted[array].spec.dtype.itemsize)
        return max(1, self._source.part_bytes(self._origins[array]) * itemsize // widest)

    def foreign(self) -> Foreign | None:
        return None  # The source's own would refer to arrays by their old numbers.


class TransformedSource(CastView):
    """What some changes take of a source, as `convert` and `save` write it.

    Its arrays keep their order. So a cast alone changes no array's number.

    Args:
        source: The whole.
        changes: What to take, and in what dtype.
        never_cast: A subtree of the source whose floats are only bits, such as random state.
    """

    def __init__(self, source: Source, changes: TreeChanges, never_cast: KeyPath = ()) -> None:
        fitted = fit_source(source, None, changes, None)
        # A tied array is wanted at several leaves, of which the first counts.
        by_array: dict[Any, Wanted] = {
            leaf.array: leaf for leaf in reversed(fitted.fit.leaves) if type(leaf) is Wanted
        }
        kept = sorted(by_array)
        wanted = [by_array[array] for array in kept]
        new_numbers = {array: number for number, array in enumerate(kept)}

        def renumbered(leaf: Value | int) -> Value | int:
            return new_numbers[leaf] if type(leaf) is int else leaf

        exempt = _exempt_from_casts(fitted.reading, never_cast)
        specs = []
        for leaf in wanted:
            if leaf.dtype == leaf.spec.dtype or leaf.array in exempt:
                specs.append(leaf.spec)
            else:
                specs.append(dataclasses.replace(leaf.spec, dtype=leaf.dtype, weak=False))
        outline = Outline(fold(fitted.fit.root, renumbered, with_children), tuple(specs))
        facts = source.facts.only("format", "locations", "lazily_read", "metadata")
        super().__init__(fitted.source, wanted, outline, facts)
        self._changes = changes
        self._reading = fitted.reading
        self._mapped = fitted.mapped
        shardings = self._source.shardings
        self._shardings = tuple(shardings[array] for array in kept)

    @property
    def source_arrays(self) -> Sequence[int]:
        """The number that each of its arrays has in the source."""
        return self._origins

    def foreign(self) -> Foreign | None:
        whole = self._reading.foreign()
        if whole is None:
            return None
        return narrowed(whole, self._changes, self._origins, len(self._reading.outline.arrays))

    def check_ties(self) -> None:
        """Refuse the entries of a mapping that write one name and disagree. This reads them."""
        if self._mapped is not None:
            self._mapped.check_ties(self._wanted, self._changes)

    def expect(self, requests: Sequence[Request]) -> None:
        self._source.expect(self._in_source(requests))

    def recipe(self, array: int) -> bytes | None:
        return self._source.recipe(self._origins[array])

    @property
    def shardings(self) -> Sequence[Sharding | None]:
        return self._shardings

    @property
    def shared(self) -> int:
        return bisect_left(self._origins, self._source.shared)

    def on_devices(self, array: int) -> jax.Array | None:
        is_cast = self.outline.arrays[array] is not self._wanted[array].spec
        return None if is_cast else self._source.on_devices(self._origins[array])

    def is_global(self, array: int) -> bool:
        return self._source.is_global(self._origins[array])


def _exempt_from_casts(source: Source, never_cast: KeyPath) -> set[int]:
    """Return the arrays that keep their dtype, whatever `dtype` says."""
    exempt = set()
    if never_cast:
        for array, path in source.outline.array_paths().items():
            if path[: len(never_cast)] == never_cast:
                exempt.add(array)
    if source.facts.is_nameless:  # Such a file holds a Python float as a float64 without axes.
        for array, spec in enumerate(source.outline.arrays):
            if not spec.shape and spec.dtype == np.float64:
                exempt.add(array)
    return exempt
