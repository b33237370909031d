"""The numbers of an entry: which names stand in each stack, and which come out of one."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from jaxckpt.mapping.axes import axes_in
from jaxckpt.mapping.names import NamePattern, Numbers
from jaxckpt.mapping.problems import EntryError
from jaxckpt.mapping.table import TableEntry
from jaxckpt.text import some
from jaxckpt.tree.outline import Shape
from jaxckpt.tree.paths import label

_MOST_UNSTACKED = 1_000_000
"""An array with no elements may claim any length."""


def stacks_of(
    entry: TableEntry, found: Sequence[Mapping[Numbers, str]]
) -> Iterator[tuple[Numbers, list[Shape], list[list[str]]]]:
    """Yield each value of the paired numbers, with every part's stack: its shape, and its names.

    `found` has the names that each part matches, by their paired and then their stacked numbers.
    """
    split = len(entry.rule.paired)
    # A range may be huge, since a number in a name can be of any size. One that is longer than the
    # list of names shows enough gaps for the message within this many numbers, so it is cut there.
    most = max(map(len, found)) + 4
    for position, name in enumerate(entry.rule.paired):
        seen = {numbers[position] for names in found for numbers in names}
        gaps = [number for number in entry.rule.ranges.get(name, ())[:most] if number not in seen]
        if gaps:
            raise EntryError(f"has a gap: nothing matches for {name} = {some(gaps, 3)}.")
    if len(found) == 1 and not entry.rule.reads.own:
        for paired, name in sorted(found[0].items()):
            yield paired, [()], [[name]]
        return
    members: dict[Numbers, list[list[Numbers]]] = defaultdict(lambda: [[] for _ in found])
    for part, names in enumerate(found):
        for numbers in names:
            members[numbers[:split]][part].append(numbers[split:])
    for paired in sorted(members):
        shapes = []
        stacks = []
        for part, (pattern, names) in enumerate(zip(entry.reads, found, strict=True)):
            ranges = _ranges(entry, part, members[paired])
            stack: list[str] = []
            stacks.append(stack)
            for member in itertools.product(*(span[:most] for span in ranges)):
                numbers = (*paired, *member)
                if numbers not in names:
                    raise _gap(entry, pattern, numbers)
                stack.append(names[numbers])
            shapes.append(tuple(map(len, ranges)))
        yield paired, shapes, stacks


def _ranges(entry: TableEntry, part: int, members: Sequence[Sequence[Numbers]]) -> list[range]:
    """Return the numbers of a part's stack. Parts share them on each axis that they share."""
    ranges = []
    for position, name in enumerate(entry.rule.reads.own):
        axes = {
            tuple(axes_in(groups[position : position + 1])) for groups in entry.rule.reads.groups
        }
        differs = len(axes) > 1 or (entry.rule.parted and entry.rule.parted.axis in axes.pop())
        alike = [members[part]] if differs else members
        last = max((numbers[position] for stack in alike for numbers in stack), default=0)
        ranges.append(entry.rule.ranges.get(name) or range(last + 1))
    return ranges


def _gap(entry: TableEntry, pattern: NamePattern, numbers: Numbers) -> EntryError:
    lacking = pattern.path(
        dict(zip((*entry.rule.paired, *entry.rule.reads.own), numbers, strict=True))
    )
    free = [name for name in entry.rule.reads.own if name not in entry.rule.ranges]
    cure = f" Numbers start at 0, unless given, as in {free[0]}=range(1, 4)." if free else ""
    return EntryError(f"has a gap in its numbers: there is no {label(lacking)}.{cure}")


def unstacked(entry: TableEntry, shape: Shape) -> Iterator[tuple[Numbers, dict[str, int]]]:
    """Yield each index in the leading dimensions of a result, with the numbers that name it."""
    own = entry.rule.writes.own
    if len(shape) < len(own) or not 0 < math.prod(shape[: len(own)]) <= _MOST_UNSTACKED:
        raise EntryError(f"cannot unstack {' '.join(own)} from the shape {shape}.")
    ranges = [
        entry.rule.ranges.get(name) or range(length)
        for name, length in zip(own, shape, strict=False)
    ]
    for name, given, length in zip(own, ranges, shape, strict=False):
        if len(given) != length:
            raise EntryError(f"has {name}={given}, for an axis of {length} in the shape {shape}.")
    for index in itertools.product(*map(range, shape[: len(own)])):
        yield (
            index,
            {
                name: given[position]
                for name, given, position in zip(own, ranges, index, strict=True)
            },
        )
