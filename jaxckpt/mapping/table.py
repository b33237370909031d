"""`From`, and the entries of a table, checked as far as that needs no checkpoint."""

import numbers
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt.mapping.axes import ANY, Groups, Parted, axes_in, parse_axes, spelled
from jaxckpt.mapping.names import NamePattern
from jaxckpt.mapping.problems import EntryError, Problem
from jaxckpt.tree.paths import format_path

Via = Callable[[Any], Any]
Names = tuple[NamePattern, ...]

_ALTERNATIVES = re.compile(r"(?<!\{)\{([^{}]*,[^{}]*)\}")


class From:
    """How another library's arrays make one of ours. It is a value in the table of `mapping=`.

    Args:
        names: Their name, or a list of names to join. `{l}` matches a whole number. If the key has
            it too, it pairs leaves, and otherwise the arrays are stacked on a new leading axis.
        axes: A pattern of einops' `rearrange`, applied after stacking, or one for each part.
            An axis that is only on the right repeats the array, and needs its size. On the way
            back, those copies must agree in every bit.
        flip: The axes to reverse, such as `"h w"`, by their names in the pattern.
        via: Two elementwise functions, for the way in and the way out. They get NumPy arrays of
            at least float32, and their result is rounded once, to the final dtype.
        **sizes: For an axis its size, or a tuple with its size in each part that is joined or
            split. For a placeholder, the `range` of its numbers.

    Examples:
        >>> jaxckpt.save({"fc.weight": np.ones((2, 3), "float32")}, "theirs.safetensors")
        >>> table = {"kernel": jaxckpt.From("fc.weight", "out in -> in out")}
        >>> jaxckpt.restore("theirs.safetensors", mapping=table)["kernel"].shape
        (3, 2)

        One entry may also stack layers, join arrays, or change their values:

        >>> stacked = jaxckpt.From("layers.{l}.up.weight", "l f d -> l d f")
        >>> joined = jaxckpt.From(["q.weight", "k.weight"], "(h k) d -> d h k", h=(9, 3))
        >>> scale = jaxckpt.From("norm.weight", via=(lambda x: x + 1, lambda x: x - 1))

        It may reverse axes, as for Theano's filters, or repeat along a new one, as for KV heads:

        >>> filters = jaxckpt.From("conv.W", "out in h w -> h w in out", flip="h w")
        >>> heads = jaxckpt.From("k.weight", "(kv d) e -> e (kv g) d", d=64, g=4)
    """

    def __init__(
        self,
        names: str | Sequence[str],
        axes: str | Sequence[str] | None = None,
        /,
        *,
        flip: str | None = None,
        via: tuple[Via, Via] | None = None,
        **sizes: int | Sequence[int],
    ) -> None:
        self.names = names
        self.axes = axes
        self.flip = flip
        self.via = via
        self.sizes = sizes

    def __repr__(self) -> str:
        arguments = [repr(value) for value in (self.names, self.axes) if value is not None]
        arguments += [f"{name}={size!r}" for name, size in self.sizes.items()]
        if self.flip is not None:
            arguments.append(f"flip={self.flip!r}")
        if self.via is not None:
            arguments.append(f"via={self.via!r}")
        return f"From({', '.join(arguments)})"


WeightMapping = Mapping[Any, str | Sequence[str] | From]


class Side(NamedTuple):
    """The arrays that an entry reads, or those that it writes.

    Attributes:
        groups: The axes of the one array, or of each part.
        own: The placeholders that the other side lacks. They are the leading axes.
    """

    groups: tuple[Groups, ...]
    own: tuple[str, ...]


class Rule(NamedTuple):
    """What an entry does, apart from its names.

    Attributes:
        paired: The placeholders that both sides have.
        ranges: The numbers that the user has given for some placeholders.
        sizes: The sizes that are known for some axes.
        parted: The axis on which arrays are joined or split, if there is one.
        flipped: The axes that are reversed.
    """

    reads: Side
    writes: Side
    paired: tuple[str, ...]
    ranges: Mapping[str, range]
    sizes: Mapping[str, int]
    parted: Parted | None
    flipped: frozenset[str]
    via: Via | None

    @property
    def only_moves(self) -> bool:
        """Whether it gives its leaves another path, and does nothing else to them."""
        is_single = not (self.reads.own or self.writes.own or self.parted)
        keeps_values = not (self.flipped or self.via)
        return is_single and keeps_values and self.reads.groups == self.writes.groups == ((ANY,),)


class TableEntry(NamedTuple):
    """One row of a table, in the direction in which it is to run."""

    key: str
    reads: Names
    writes: Names
    rule: Rule


def parse_table(table: WeightMapping, backwards: bool) -> tuple[list[TableEntry], list[Problem]]:
    """Return the sound entries of a table, and what is wrong with the others."""
    if not isinstance(table, Mapping):
        raise TypeError(f"mapping takes a dict of {{our_path: their_name}}, not {table!r:.60}.")
    entries = []
    problems = []
    known: dict[Hashable, Rule] = {}
    # A Mapping may make its values on demand. `_entry` caches rules by `id`, so the list keeps
    # every value alive, and no id is used twice.
    items = list(table.items())
    for key, value in items:
        path = key if type(key) is tuple else [key]
        text = key if isinstance(key, str) else format_path(path)
        try:
            given = value if isinstance(value, From) else From(value)
            entries.append(_entry(text, given, backwards, known))
        except EntryError as problem:
            problems.append((text, str(problem)))
    return entries, problems


def _entry(key: str, value: From, backwards: bool, known: dict[Hashable, Rule]) -> TableEntry:
    theirs = tuple(map(NamePattern, _texts(value.names, "takes a name, a list of names or a From")))
    ours = tuple(map(NamePattern, _alternatives(key)))
    placeholders = tuple(tuple(name.placeholders for name in names) for names in (theirs, ours))
    # A table that a program has made may have an entry for each tensor, and few kinds of them.
    kind = placeholders, repr(value.axes), repr(value.sizes), repr(value.flip), id(value.via)
    if kind not in known:
        known[kind] = _rule(theirs, ours, value, backwards)
    if backwards:
        return TableEntry(key, reads=ours, writes=theirs, rule=known[kind])
    return TableEntry(key, reads=theirs, writes=ours, rule=known[kind])


def _rule(theirs: Names, ours: Names, value: From, backwards: bool) -> Rule:
    for names in (theirs, ours):
        if len({frozenset(name.placeholders) for name in names}) > 1:
            raise EntryError(
                f"{' and '.join(name.text for name in names)} need the same placeholders."
            )
    paired = tuple(name for name in theirs[0].placeholders if name in ours[0].placeholders)
    stacked = tuple(name for name in theirs[0].placeholders if name not in paired)
    unstacked = tuple(name for name in ours[0].placeholders if name not in paired)
    ranges, sizes, parted = _sizes(value.sizes, max(len(theirs), len(ours)))
    # Without a pattern, the stack's placeholders name the leading axes, if one side alone has any.
    leading = () if stacked and unstacked else stacked + unstacked
    patterns = _patterns(value.axes, leading)
    sides = [
        _side(theirs, [left for left, _ in patterns], stacked, parted),
        _side(ours, [right for _, right in patterns], unstacked, parted),
    ]
    _require_parts(sides, parted)
    axes = {axis for side in sides for groups in side.groups for axis in axes_in(groups)}
    sized = list(sizes)
    if parted:
        sized.append(parted.axis)
    for name in sized:
        if name not in axes:
            raise EntryError(f"has a size for {name}, which its axes do not name.")
    for name, given in ranges.items():
        if name not in (*paired, *stacked, *unstacked):
            raise EntryError(f"has {name}={given}, and no placeholder {{{name}}}.")
        if any(name in side.own and (name,) in side.groups[0] for side in sides):
            sizes[name] = len(given)
    _refuse_dropped_axes(sides[1], axes, parted)
    _require_sizes_of_new_axes(sides[0], axes, sizes, parted)
    flipped = _flipped(value.flip, axes)
    via = _via(value.via, backwards)
    if backwards:
        sides.reverse()
    return Rule(sides[0], sides[1], paired, ranges, sizes, parted, flipped, via)


def _texts(given: Any, complaint: str) -> Sequence[str]:
    texts = [given] if isinstance(given, str) else given
    if not (
        isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts)
    ):
        raise EntryError(f"{complaint}, not {given!r:.60}.")
    return texts


def _alternatives(key: str) -> list[str]:
    """Return the paths that a key with `{q,k,v}` stands for."""
    match = _ALTERNATIVES.search(key)
    if match is None:
        return [key]
    return [
        key[: match.start()] + word.strip() + key[match.end() :] for word in match[1].split(",")
    ]


def _sizes(
    given: Mapping[str, Any], parts: int
) -> tuple[dict[str, range], dict[str, int], Parted | None]:
    def is_size(value: Any) -> bool:
        return (
            isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0
        )

    ranges = {}
    sizes = {}
    parted = []
    for name, value in given.items():
        if isinstance(value, range) and value and min(value[0], value[-1]) >= 0:
            ranges[name] = value
        elif is_size(value):
            sizes[name] = int(value)
        elif isinstance(value, tuple | list) and all(map(is_size, value)):
            parted.append(Parted(name, tuple(map(int, value))))
        else:
            raise EntryError(
                f"{name}={value!r:.60} will not do. Give a size, a tuple with a size for each "
                "part, or a range with some numbers from 0 up."
            )
    if len(parted) > 1:
        raise EntryError(f"{parted[0].axis} and {parted[1].axis} are tuples. Only one may be.")
    if parts > 1 and not parted:
        raise EntryError(
            f"needs a size: give the axis on which its {parts} parts meet a tuple of {parts} "
            'sizes, as in "(h k) d -> d h k" with h=(9, 3, 3).'
        )
    return ranges, sizes, parted[0] if parted else None


def _patterns(axes: Any, leading: Sequence[str]) -> list[tuple[Groups, Groups]]:
    if axes is None:
        same = (*((name,) for name in leading), ANY)
        return [(same, same)]
    return list(map(parse_axes, _texts(axes, "axes takes a pattern, or a list of them")))


def _side(
    names: Names,
    groups: list[Groups],
    own: tuple[str, ...],
    parted: Parted | None,
) -> Side:
    parts = 1 if parted is None else len(parted.sizes)
    if parted is not None and (not parts or len(names) not in (1, parts)):
        raise EntryError(f"has {len(names)} parts, and {parted.axis}={parted.sizes} has {parts}.")
    if len(groups) not in (1, parts):
        raise EntryError(f"has {len(groups)} patterns of axes. Give one, or one for each part.")
    if len(names) == 1 and len(set(groups)) > 1:
        spellings = " and ".join(f'"{spelled(pattern)}"' for pattern in dict.fromkeys(groups))
        raise EntryError(f"{names[0].text} is one array, whose axes are given as {spellings}.")
    for pattern in groups:
        for position, name in enumerate(own):
            if name in axes_in(pattern) and name not in axes_in(pattern[position : position + 1]):
                raise EntryError(
                    f'"{spelled(pattern)}" must start with "{" ".join(own)}", as the numbers '
                    "stand in "
                    f"{names[0].text}."
                )
    return Side(tuple(groups[part % len(groups)] for part in range(len(names))), own)


def _require_parts(sides: Sequence[Side], parted: Parted | None) -> None:
    if parted and len(parted.sizes) > 1 and all(len(side.groups) == 1 for side in sides):
        raise EntryError(
            f"{parted.axis}={parted.sizes} is a tuple, and nothing is joined or split. Give a list "
            "of names, or {q,k,v} in the key."
        )


def _listed(axes: Iterable[str]) -> str:
    return spelled(tuple((axis,) for axis in sorted(axes)))


def _refuse_dropped_axes(ours: Side, axes: set[str], parted: Parted | None) -> None:
    """Require every axis in each of our arrays. Only a part of size 1 may lack the parted one."""
    for number, groups in enumerate(ours.groups):
        lacking = axes.difference(axes_in(groups))
        if parted and len(ours.groups) > 1 and parted.sizes[number] == 1:
            lacking.discard(parted.axis)
        if lacking:
            raise EntryError(
                f'its axes cannot run backwards: "{spelled(groups)}" lacks {_listed(lacking)}. '
                "An axis cannot be dropped."
            )


def _require_sizes_of_new_axes(
    theirs: Side, axes: set[str], sizes: Mapping[str, int], parted: Parted | None
) -> None:
    """Require a number of copies for each axis that one of their arrays lacks."""
    for number, groups in enumerate(theirs.groups):
        copies = dict(sizes)
        if parted:
            is_joined = len(theirs.groups) > 1
            copies[parted.axis] = parted.sizes[number] if is_joined else sum(parted.sizes)
        for axis in sorted(axes.difference(axes_in(groups))):
            if axis in ANY:
                raise EntryError(f'"{spelled(groups)}" lacks ..., which must be on both sides.')
            if not copies.get(axis):
                raise EntryError(
                    f'"{spelled(groups)}" lacks {axis}, so the array is repeated along it. Give '
                    f"the number of copies, from 1 up, as in {axis}=4."
                )


def _flipped(flip: Any, axes: set[str]) -> frozenset[str]:
    if flip is None:
        return frozenset()
    if not isinstance(flip, str):
        raise EntryError(f'flip takes names of axes, as in flip="h w", not {flip!r:.60}.')
    names = [ANY[0] if name == "..." else name for name in flip.split()]
    unknown = set(names) - axes
    if unknown:
        raise EntryError(
            f"flips {_listed(unknown)}, which its axes do not name. Flip axes of its pattern, as "
            'in "out in h w -> h w in out" with flip="h w".'
        )
    if len(set(names)) < len(names):
        raise EntryError(f"its flip, {flip!r}, has an axis twice. Name each once.")
    return frozenset(names)


def _via(via: Any, backwards: bool) -> Via | None:
    if via is None:
        return None
    if not (isinstance(via, tuple | list) and len(via) == 2 and all(map(callable, via))):
        raise EntryError(f"via takes two functions, there and back, not {via!r:.60}.")
    return via[1] if backwards else via[0]
