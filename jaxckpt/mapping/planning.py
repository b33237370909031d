"""From a table and the shapes of a tree, the tree that results and how each array of it is made."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.mapping import trees
from jaxckpt.mapping.axes import Part, Solved, axes_in, solve
from jaxckpt.mapping.names import NameIndex, NamePattern, Numbers, name_of
from jaxckpt.mapping.numbering import stacks_of, unstacked
from jaxckpt.mapping.problems import EntryError, Problem, refuse
from jaxckpt.mapping.table import TableEntry, Via, parse_table
from jaxckpt.text import some
from jaxckpt.tree.dtypes import DType, is_floating, is_numeric, named_dtype, native
from jaxckpt.tree.outline import ArraySpec, Child, Shape, Value, signature
from jaxckpt.tree.paths import KeyPath, label
from jaxckpt.tree.wanted import TreeChanges

_FLOAT32 = np.dtype(np.float32)
_MOST_HINTS = 100


class Built(NamedTuple):
    """An array that is made from stored ones.

    Its values are as if these steps were taken. A reader of regions never makes the whole array.

    1. Each input is stacked, opened into its axes, and put in its box of the whole array. It is
       broadcast along the axes that it lacks (`Part.repeated`).
    2. The whole array is reversed along the `flipped` axes.
    3. The box of `output` is cut out, and its axes are grouped. Any axis that `output` lacks has
       the length 1 in that box.
    4. That is indexed with `position`, and goes through `via`.

    Attributes:
        arrays: For each input, the stored arrays of its stack, in C order.
        stacked: How many leading dimensions of an input go through that stack.
        position: Where it lies in the leading dimensions of `output`, which are unstacked.
        flipped: The numbers of the axes along which the whole array is reversed.
    """

    spec: ArraySpec
    inputs: tuple[Part, ...]
    arrays: tuple[tuple[int, ...], ...]
    stacked: int
    output: Part
    position: Numbers
    via: Via | None
    flipped: tuple[int, ...] = ()

    @property
    def is_transposed(self) -> bool:
        """Whether the axes of a stored array come out in another order."""
        own = axes_in(self.output.groups)
        stored = (axes_in(part.groups[self.stacked :]) for part in self.inputs)
        return any(
            [axis for axis in own if axis in axes] != [axis for axis in axes if axis in own]
            for axes in stored
        )


class Tie(NamedTuple):
    """A second entry that gives a leaf, on the way back. Its array must equal the first one's."""

    path: KeyPath
    first: int
    second: int
    keys: tuple[str, str]


class Repeat(NamedTuple):
    """An array that an entry repeats, on the way back. The copies must agree in its final dtype.

    Attributes:
        path: The leaf that is written.
        first: Its array, which is built from the first copy.
        every: A built array that is in no leaf. It has all copies along one more, leading axis.
        key: The entry's key.
        axes: The names of the axes along which the copies lie.
        leaves: The paths of the leaves that hold the copies, laid out as `Built.arrays` is.
    """

    path: KeyPath
    first: int
    every: int
    key: str
    axes: tuple[str, ...]
    leaves: tuple[tuple[KeyPath, ...], ...]

    def problem(self, leaves: Sequence[KeyPath] = ()) -> Problem:
        """Return what to report if the copies differ: in some leaves, or else in any of them."""
        paths = leaves or [path for stack in self.leaves for path in stack]
        axes = " ".join(self.axes)
        return self.key, (
            f"the copies along {axes} differ in {some([label(path) for path in paths])}, and "
            f"{label(self.path)} has room for one. Make them equal, such as by their mean, or "
            f"keep them all: put {axes} on both sides of the pattern."
        )


@dataclass(frozen=True)
class MappingPlan:
    """A mapped tree. Its array numbers are those of the stored arrays, and then of `built`."""

    root: Child
    built: list[Built] = field(default_factory=list)
    ties: list[Tie] = field(default_factory=list)
    repeats: list[Repeat] = field(default_factory=list)


class _Result(NamedTuple):
    """One array that an entry gives, for any value of its paired numbers."""

    part: int
    numbers: dict[str, int]
    spec: ArraySpec
    output: Part
    position: Numbers


class _Given(NamedTuple):
    key: str
    path: KeyPath
    leaf: Value | int


def plan_mapping(
    root: Child, specs: Sequence[ArraySpec], changes: TreeChanges, separator: str | None = None
) -> MappingPlan:
    """Plan `changes.mapping` on a tree, or raise a `MismatchError` with every entry that fails."""
    entries, problems = parse_table(changes.mapping, changes.backwards)
    planner = _Planner(root, specs, changes, separator)
    for entry in entries:
        try:
            planner.add(entry)
        except EntryError as problem:
            problems.append((entry.key, str(problem)))
    root = planner.result()
    refuse(problems + planner.problems, len(changes.mapping))
    return MappingPlan(root, planner.built, planner.ties, planner.repeats)


class _Planner:
    """Goes through the entries, and collects what they take and give."""

    def __init__(
        self, root: Child, specs: Sequence[ArraySpec], changes: TreeChanges, separator: str | None
    ) -> None:
        self._root = root
        self._specs = list(specs)
        self._changes = changes
        self._may_be_missing = changes.allowed("allow_missing", separator)
        self._selection = changes.selection(separator)
        self._unselected = NameIndex(_names_of(changes.unselected))
        self._leaves = trees.leaves_by_name(root)
        self._index = NameIndex(self._leaves)
        self._taken: set[KeyPath] = set()
        self._given: dict[str, _Given] = {}
        self._numbers: dict[Hashable, int] = {}
        self._solved: dict[Hashable, Any] = {}
        self._hints = 0
        self.built: list[Built] = []
        self.ties: list[Tie] = []
        self.repeats: list[Repeat] = []
        self.problems: list[Problem] = []

    def add(self, entry: TableEntry) -> None:
        """Plan one entry."""
        order = (*entry.rule.paired, *entry.rule.reads.own)
        found = [self._matches(entry, name, order) for name in entry.reads]
        if not any(found) and all(map(self._is_allowed_to_miss, _paths(entry))):
            return
        if not any(found) and self._is_deselected(entry, order):
            return
        if not all(found):
            lacking = entry.reads[found.index({})]
            if self._unselected.find(lacking, order):
                raise EntryError(
                    f"needs {lacking.text} too, which select leaves out. Select all that the "
                    "entry names, or none of it."
                )
            raise EntryError(f"matches nothing with {self._hint(lacking)}")
        for paired, lengths, names in stacks_of(entry, found):
            numbers = dict(zip(entry.rule.paired, paired, strict=True))
            stacks = [list(map(self._leaf, part)) for part in names]
            if entry.rule.only_moves:
                self._give(entry, entry.writes[0].path(numbers), stacks[0][0][1])
            else:
                self._build(entry, numbers, lengths, stacks)

    def _matches(
        self, entry: TableEntry, name: NamePattern, order: Sequence[str]
    ) -> dict[Numbers, str]:
        found = self._index.find(name, order)
        for position, placeholder in enumerate(order):
            given = entry.rule.ranges.get(placeholder)
            if given is not None:
                found = {
                    numbers: match for numbers, match in found.items() if numbers[position] in given
                }
        self._taken.update(path for match in found.values() for path, _ in self._leaves[match])
        return found

    def _is_allowed_to_miss(self, path: KeyPath) -> bool:
        return path in self._may_be_missing or (*path, "value") in self._may_be_missing

    def _is_deselected(self, entry: TableEntry, order: Sequence[str]) -> bool:
        """Tell whether `select` leaves out all that an entry would read, or all that it would give.

        The table of a whole model then serves to save a part of it, and to restore that part.
        """
        if all(self._unselected.find(name, order) for name in entry.reads):
            return True
        selection = self._selection
        if selection is None:
            return False
        return not any(selection.takes([path, (*path, "value")]) for path in _paths(entry))

    def _hint(self, name: NamePattern) -> str:
        self._hints += 1
        closest = self._index.closest(name) if self._hints <= _MOST_HINTS else []
        if not closest:
            return f"{name.text}."
        return f"{name.text}. Closest: {some(closest)}."

    def _leaf(self, name: str) -> tuple[KeyPath, Value | int]:
        leaves = self._leaves[name]
        if len(leaves) > 1:
            paths = " and ".join(repr(path) for path, _ in leaves)
            raise EntryError(f"{name} may mean {paths}. Move one of them with rename.")
        return leaves[0]

    def _build(
        self,
        entry: TableEntry,
        numbers: dict[str, int],
        lengths: list[Shape],
        stacks: list[list[Any]],
    ) -> None:
        specs = [[self._array(path, leaf) for path, leaf in part] for part in stacks]
        # Most layers have the same shapes, so the axes are solved once for each set of shapes.
        forms = tuple((spec.shape, spec.dtype, spec.kind) for own in specs for spec in own)
        key = (id(entry.rule), *lengths, forms)
        if key not in self._solved:
            self._solved[key] = self._solve(entry, lengths, stacks, specs)
        solved, results = self._solved[key]
        flipped = solved.numbers_of(entry.rule.flipped)
        arrays = tuple(tuple(leaf for _, leaf in part) for part in stacks)
        for part, own_numbers, spec, output, position in results:
            path = entry.writes[part].path(numbers | own_numbers)
            built = Built(
                spec,
                solved.inputs,
                arrays,
                len(lengths[0]),
                output,
                position,
                entry.rule.via,
                flipped,
            )
            # Only on the way back does an output lack the axes of a repeat.
            repeated = output.repeated
            if repeated:
                number = self._number(built._replace(output=output.first_copy()))
                every = self._number(_with_every_copy(built))
                axes = tuple(solved.names[axis] for axis in repeated)
                leaves = tuple(tuple(leaf_path for leaf_path, _ in stack) for stack in stacks)
                self.repeats.append(Repeat(path, number, every, entry.key, axes, leaves))
            else:
                number = self._number(built)
            self._give(entry, path, number)

    def _number(self, built: Built) -> int:
        """Add an array to the plan, and return its number."""
        # Two arrays that are built in the same way share one number. That does not hold with
        # `via`, whose result is rounded to each leaf's own dtype, so there the key is unique.
        same = built[1:] if built.via is None else len(self._specs)
        number = self._numbers.setdefault(same, len(self._specs))
        if number == len(self._specs):
            self._specs.append(built.spec)
            self.built.append(built)
        return number

    def _solve(
        self,
        entry: TableEntry,
        lengths: list[Shape],
        stacks: list[list[Any]],
        specs: list[list[ArraySpec]],
    ) -> tuple[Solved, list[_Result]]:
        for part, own in zip(stacks, specs, strict=True):
            for (path, _), spec in zip(part, own, strict=True):
                if spec.shape != own[0].shape:
                    both = f"{label(part[0][0])}, {own[0].shape}, with {label(path)}"
                    raise EntryError(f"cannot stack {both}, {spec.shape}.")
        dtype = self._dtype(entry, {spec.dtype for own in specs for spec in own})
        kind = "numpy" if specs[0][0].kind == "scalar" else specs[0][0].kind
        shapes = [(*stack, *own[0].shape) for stack, own in zip(lengths, specs, strict=True)]
        reads = entry.rule.reads
        writes = entry.rule.writes
        try:
            solved = solve(reads.groups, writes.groups, shapes, entry.rule.sizes, entry.rule.parted)
        except EntryError as problem:
            message = str(problem)
            if reads.own:
                message += f" That shape starts with the stack, {' '.join(reads.own)}."
            raise EntryError(message) from None
        results = []
        for number, output in enumerate(solved.outputs):
            spec = ArraySpec(output.shape[len(writes.own) :], dtype, kind)
            results += [
                _Result(number, numbers, spec, output, position)
                for position, numbers in unstacked(entry, output.shape)
            ]
        return solved, results

    def _array(self, path: KeyPath, leaf: Value | int) -> ArraySpec:
        if isinstance(leaf, Value) or self._specs[leaf].prng:
            kind = "a Python value" if isinstance(leaf, Value) else "a PRNG key"
            raise EntryError(f"{label(path)} is {kind}, which an entry can only move.")
        return self._specs[leaf]

    def _dtype(self, entry: TableEntry, dtypes: set[DType]) -> DType:
        dtypes = {
            native(named_dtype(dtype, _FLOAT32) if entry.rule.via else dtype) for dtype in dtypes
        }
        names = " and ".join(sorted(map(str, dtypes)))
        if entry.rule.via and not all(map(is_numeric, dtypes)):
            raise EntryError(f"via works on numbers, and not on {names}.")
        if len(dtypes) == 1:
            return dtypes.pop()
        if not all(map(is_floating, dtypes)):
            raise EntryError(f"cannot make one array of {names}.")
        if self._changes.dtype is None:
            raise EntryError(f"would make one array of {names}. Say which it is to be, with dtype.")
        return max(_FLOAT32, *dtypes, key=lambda dtype: dtype.itemsize)

    def _give(self, entry: TableEntry, path: KeyPath, leaf: Value | int) -> None:
        new = _Given(entry.key, path, leaf)
        first = self._given.setdefault(name_of(path), new)
        if first is new:
            return
        if not self._changes.backwards:
            other = "" if first.key == entry.key else f": {first.key} gives it too"
            raise EntryError(f"gives {label(path)} twice{other}.")
        if first.leaf == leaf:
            return
        forms = [
            signature(self._specs[side]) if type(side) is int else side
            for side in (first.leaf, leaf)
        ]
        if isinstance(first.leaf, Value) or isinstance(leaf, Value):
            raise EntryError(f"gives {label(path)} another value than {first.key} does.")
        if self._specs[first.leaf].shape != self._specs[leaf].shape:
            raise EntryError(f"gives {label(path)} as {forms[1]}, and {first.key} as {forms[0]}.")
        self.ties.append(Tie(first.path, first.leaf, leaf, (first.key, entry.key)))

    def result(self) -> Child:
        """Return the new tree, and note the entries whose leaves have no room in it."""
        if self._changes.backwards:
            # One entry is enough to load a Variable that has several paths, so on the way back
            # that entry takes all of them.
            self._taken |= trees.with_shared_paths(self._root, self._taken)
        editor = trees.TreeEditor(self._root, self._taken, unbox=self._changes.backwards)
        for name, (key, path, leaf) in self._given.items():
            kept = [old for old, _ in self._leaves.get(name, ()) if old not in self._taken]
            if kept:
                reason = f"no entry names {label(kept[0])}, which therefore keeps its path"
                self.problems.append((key, f"gives {label(path)} twice: {reason}."))
                continue
            blocked = editor.put(path, leaf)
            if blocked is not None:
                reason = f"{label(blocked)} would be both a leaf and a node"
                self.problems.append((key, f"cannot give {label(path)}: {reason}."))
        return editor.result()


def _with_every_copy(built: Built) -> Built:
    """Return the array that has all copies in the box of `built.output`, along its first axis."""
    output = built.output.every_copy(len(built.position))
    spec = replace(built.spec, shape=output.shape[len(built.position) :])
    return built._replace(spec=spec, output=output)


def _names_of(paths: Sequence[KeyPath]) -> list[str]:
    """Return the names by which an entry may mean some leaves. A Variable's means its array."""
    variables = [path[:-1] for path in paths if path[-1:] == ("value",)]
    return [name_of(path) for path in (*paths, *variables)]


def _paths(entry: TableEntry) -> list[KeyPath]:
    """Return the first path that an entry would give under each of its names."""
    first = {
        name: entry.rule.ranges.get(name, [0])[0]
        for name in (*entry.rule.paired, *entry.rule.writes.own)
    }
    return [name.path(first) for name in entry.writes]
