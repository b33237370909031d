"""einops' notation for a rearrangement, and the size of each axis that it names.

Only this module uses einops' parser, which that package does not list among its public names.
"""

import functools
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxckpt.mapping.problems import EntryError
from jaxckpt.tree.outline import Region, Shape, extent

Axis = TypeVar("Axis", str, int)
"""An axis by its name in a pattern, or by its number in a `Part`."""

Groups = tuple[tuple[str, ...], ...]
"""One side of a pattern: for each dimension of an array, the axes that it is made of."""

ANY = ("…",)
"""Stands among groups for `...`."""


class Parted(NamedTuple):
    """The axis on which arrays are joined or split, and its size in each part."""

    axis: str
    sizes: tuple[int, ...]


class Part(NamedTuple):
    """One array that an entry reads or writes, as a box inside the entry's whole array.

    The whole array has all parts joined, and one dimension for each axis of the pattern, as if no
    axes were grouped in parentheses.

    Attributes:
        groups: For each dimension of this array, the numbers of the axes that it is made of.
        box: Where it lies in the whole array. It has a span for every axis, also for one that
            `groups` leaves out. Along such an axis, the box holds copies of this array.
    """

    groups: tuple[tuple[int, ...], ...]
    box: Region

    @property
    def factors(self) -> tuple[Shape, ...]:
        """For each dimension, the sizes of its axes."""
        sizes = extent(self.box)
        return tuple(tuple(sizes[axis] for axis in group) for group in self.groups)

    @property
    def shape(self) -> Shape:
        """The array's shape."""
        return tuple(map(math.prod, self.factors))

    @property
    def repeated(self) -> tuple[int, ...]:
        """The axes that this array lacks, and along which its box holds more than one copy."""
        own = axes_in(self.groups)
        sizes = extent(self.box)
        return tuple(axis for axis, size in enumerate(sizes) if size > 1 and axis not in own)

    def first_copy(self) -> "Part":
        """Return the same array, in a box that holds it only once."""
        box = list(self.box)
        for axis in self.repeated:
            start, _ = box[axis]
            box[axis] = (start, start + 1)
        return Part(self.groups, tuple(box))

    def every_copy(self, dimension: int) -> "Part":
        """Return the array of all copies in the box. They lie along a new `dimension`."""
        groups = (*self.groups[:dimension], self.repeated, *self.groups[dimension:])
        return Part(groups, self.box)


class Solved(NamedTuple):
    """A pattern with its axes numbered, and their sizes worked out.

    Attributes:
        names: The name of each axis. Those that `...` stands for are `...0`, `...1` and so on.
    """

    inputs: tuple[Part, ...]
    outputs: tuple[Part, ...]
    names: tuple[str, ...]

    def numbers_of(self, axes: Collection[str]) -> tuple[int, ...]:
        """Return the numbers of some axes, among which `...` may be."""
        return tuple(
            number
            for number, name in enumerate(self.names)
            if name in axes or (name.startswith("...") and ANY[0] in axes)
        )


@functools.lru_cache(maxsize=1024)
def parse_axes(text: str) -> tuple[Groups, Groups]:
    """Return both sides of a pattern such as `l (h k) d -> l d h k`."""
    from einops import EinopsError
    from einops.parsing import ParsedExpression

    if text.count("->") != 1:
        raise EntryError(f'the axes {text!r} need one "->", as in "out in -> in out".')
    try:
        with warnings.catch_warnings(action="ignore"):  # It frowns on an axis that is called "in".
            sides: list[Any] = [
                ParsedExpression(" ".join(side.split())) for side in text.split("->")
            ]
    except EinopsError as error:
        raise EntryError(
            f"the axes {text!r} cannot be read: {' '.join(str(error).split())}"
        ) from None
    if any(side.has_non_unitary_anonymous_axes for side in sides):
        raise EntryError(f"the axes {text!r} hold a number. Name that axis, and give its size.")
    if any(side.has_ellipsis_parenthesized for side in sides):
        raise EntryError(f"the axes {text!r} cannot run backwards: name those in (...).")
    left, right = (tuple(map(tuple, side.composition)) for side in sides)
    return left, right


def axes_in(groups: Sequence[Sequence[Axis]]) -> list[Axis]:
    """Return the axes of one side or one part, in order."""
    return [axis for group in groups for axis in group]


def spelled(groups: Groups) -> str:
    """Return one side as it is typed."""
    texts = (group[0] if len(group) == 1 else f"({' '.join(group)})" for group in groups)
    return " ".join(texts).replace(ANY[0], "...")


def solve(
    reads: Sequence[Groups],
    writes: Sequence[Groups],
    shapes: Sequence[Shape],
    given: Mapping[str, int],
    parted: Parted | None,
) -> Solved:
    """Work out the size of every axis, and return the parts that are read and that are written.

    Args:
        reads: The axes of each array that is read.
        writes: The axes of each array that is written.
        shapes: The shape of each array that is read.
        given: The sizes that the user has stated.
        parted: The axis on which arrays are joined or split, if there is one.
    """
    for groups, shape in zip(reads, shapes, strict=True):
        named = _count_named(groups)
        if len(shape) < named or (len(shape) > named and ANY not in groups):
            raise EntryError(f'"{spelled(groups)}" does not have the axes of the shape {shape}.')
    unnamed = [(f"...{number}",) for number in range(len(shapes[0]) - _count_named(reads[0]))]
    reads = [_written_out(groups, unnamed) for groups in reads]
    if any(len(groups) != len(shape) for groups, shape in zip(reads, shapes, strict=True)):
        raise EntryError(f'"..." stands for different axes in {" and ".join(map(str, shapes))}.')
    writes = [_written_out(groups, unnamed) for groups in writes]
    sizes = _sizes(reads, shapes, given, parted)
    order = list(dict.fromkeys(axis for groups in (*reads, *writes) for axis in axes_in(groups)))

    def parts(side: Sequence[Groups]) -> tuple[Part, ...]:
        return tuple(
            Part(
                tuple(tuple(map(order.index, group)) for group in groups),
                tuple(spans.get(axis) or (0, sizes[axis]) for axis in order),
            )
            for groups, spans in zip(side, _spans(parted, len(side)), strict=True)
        )

    return Solved(parts(reads), parts(writes), tuple(order))


def _count_named(groups: Groups) -> int:
    """Return how many dimensions one side has apart from `...`."""
    return len(groups) - 1 if ANY in groups else len(groups)


def _written_out(groups: Groups, unnamed: Sequence[tuple[str, ...]]) -> Groups:
    """Return one side with the `unnamed` dimensions in place of `...`."""
    written: list[tuple[str, ...]] = []
    for group in groups:
        if group == ANY:
            written.extend(unnamed)
        else:
            written.append(group)
    return tuple(written)


def _spans(parted: Parted | None, count: int) -> list[dict[str, tuple[int, int]]]:
    """Return where each array of one side lies on the parted axis. A single one covers it."""
    if parted is None:
        return [{}]
    sizes = parted.sizes if count > 1 else (sum(parted.sizes),)
    return [{parted.axis: (sum(sizes[:part]), sum(sizes[: part + 1]))} for part in range(count)]


def _sizes(
    reads: Sequence[Groups],
    shapes: Sequence[Shape],
    given: Mapping[str, int],
    parted: Parted | None,
) -> dict[str, int]:
    """Infer the size of each axis from the shapes.

    A dimension with one unknown axis gives that axis's size. One with more waits for the next
    round, in which other dimensions may have given the sizes that it lacks.
    """
    sizes = dict(given)
    waiting = [
        (group, length, shape, {axis: stop - start for axis, (start, stop) in spans.items()})
        for groups, shape, spans in zip(reads, shapes, _spans(parted, len(reads)), strict=True)
        for group, length in zip(groups, shape, strict=True)
    ]
    while waiting:
        stuck = []
        needs = []
        for group, length, shape, own in waiting:
            so_far = sizes | own
            known = {axis: so_far[axis] for axis in group if axis in so_far}
            unknown = [axis for axis in group if axis not in known]
            product = math.prod(known.values())
            where = f"{spelled((group,))} is {length} in the shape {shape}"
            if len(unknown) > 1 or (unknown and not product and not length):
                stuck.append((group, length, shape, own))
                names = [f"{axis}=" for axis in unknown]
                which = (
                    " or ".join(names) if len(names) < 3 else f"all but one of {' '.join(names)}"
                )
                needs.append(f"{where}, so add {which}")
            elif unknown and product and length % product == 0:
                sizes[unknown[0]] = length // product
            elif unknown or product != length:
                stated = " and ".join(f"{axis}={size}" for axis, size in known.items())
                raise EntryError(f"{where}, which does not fit {stated or 'an axis of 1'}.")
        if len(stuck) == len(waiting):
            raise EntryError(f"needs a size: {'; '.join(needs)}.")
        waiting = stuck
    return sizes
