"""`diff`: compare two checkpoints or trees.

It first decides which leaf of one tree is which leaf of the other. Then it measures how far apart
the two arrays of each pair are, a chunk at a time.

A comparison is "loose" if either side is in a format that does not keep the types of keys and
leaves. Paths that read the same then count as one, and so do a Python number and a 0-d array.
"""

import functools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from jaxckpt.api.argument_errors import explains_slips
from jaxckpt.api.leaves import Leaf, leaves_of
from jaxckpt.api.opening import reading
from jaxckpt.api.statistics import Chunks, holds_numbers, norm, not_finite, real, values_of, widened
from jaxckpt.api.tolerance import Tolerance, are_integers, integer_gaps, tolerance_of
from jaxckpt.errors import MismatchError, ReplacedError
from jaxckpt.runtime.context import progress
from jaxckpt.sources.base import Source
from jaxckpt.sources.live import LiveSource
from jaxckpt.sources.omissions import LeftOut, Omission, listed, public
from jaxckpt.stores.locations import HasFolder, is_location, to_read
from jaxckpt.text import count, titled_html, titled_text
from jaxckpt.tree.child_order import in_order_of
from jaxckpt.tree.dtypes import native
from jaxckpt.tree.encoding import decode_value, pack
from jaxckpt.tree.functions import may_be_one_partial
from jaxckpt.tree.outline import ArraySpec, Outline
from jaxckpt.tree.path_matching import Paths
from jaxckpt.tree.paths import (
    KeyPath,
    Patterns,
    Selection,
    ancestors,
    format_path,
    key_text,
    parse_path,
    split_names,
)
from jaxckpt.tree.rearrange import NOTHING_LEFT, check_patterns, tips
from jaxckpt.tree.selecting import LivePaths

T = TypeVar("T")
ChangeKind = Literal["added", "removed", "reshaped", "retyped", "changed", "unread"]
_Pair = tuple[Leaf | None, Leaf | None]
"""A leaf of `a` and its partner in `b`. A side that lacks the leaf has None."""


@dataclass(frozen=True)
class Change:
    """How one leaf differs.

    Attributes:
        path: The leaf, as `select` takes it.
        kind: `added` (only in `b`), `removed` (only in `a`), `reshaped`, `retyped` or `changed`.
            `unread` is something that a file holds beside its tree, and that could be weights.
        before: Its dtype and shape in `a`, or a Python value in short. None if it is absent.
        after: The same in `b`.
        count: How many elements differ, beyond any tolerance, where the two can be compared.
        size: How many elements there are, likewise.
        max_abs: The largest difference between two finite numbers, if any of those differ. This
            and `relative` also count the differences that are within a tolerance.
        relative: The norm of those differences over that of `a`'s finite numbers, unless that is 0.
        nans: How many of the elements that differ are NaN on either side.
        infs: How many of the others are infinite on either side.
    """

    path: str
    kind: ChangeKind
    before: str | None
    after: str | None
    count: int | None = None
    size: int | None = None
    max_abs: float | None = None
    relative: float | None = None
    nans: int = 0
    infs: int = 0


@dataclass(frozen=True, repr=False)
class Diff:
    """What `diff` found. It is falsy when the two are equal.

    Attributes:
        changes: Each leaf that differs.
        unchanged: How many are equal, or within the tolerance.
        left_out: What either side holds beside its tree, and was not compared since it is no
            weights, or is not selected.
    """

    changes: tuple[Change, ...]
    unchanged: int
    left_out: tuple[LeftOut, ...] = ()
    _has_tolerance: bool = False

    def __bool__(self) -> bool:
        return bool(self.changes)

    def __repr__(self) -> str:
        rest = listed(self.left_out, "Not compared")
        return "\n".join([titled_text(headline(self), self._rows()), *rest])

    def _repr_html_(self) -> str:
        html = titled_html(headline(self), ("leaf", "change", "how much"), self._rows())
        if self.left_out:
            html += titled_html("Not compared", ("name", "reason"), self.left_out)
        return html

    def _rows(self) -> list[tuple[str, str, str]]:
        return [
            (change.path or "(the root)", what_changed(change), _how_much(change))
            for change in self.changes
        ]


@explains_slips
def diff(
    a: Any,
    b: Any,
    *,
    select: Patterns | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Diff:
    """Compare two checkpoints or trees leaf by leaf, in bounded memory.

    Leaves are equal when their shapes, dtypes and bits are: a NaN equals itself, and 0.0 is not
    -0.0. Shardings, metadata and the containers' classes and static data are not compared. Beside
    a format that is not our own, `{"h": [w]}` is also `{"h.0": w}`, a Python number is also a 0-d
    array, and a PRNG key is also its data. Where a file holds something beside its tree that could
    be weights, the two are equal only if the other holds the same.

    With `rtol` or `atol`, numbers are compared by value, whatever their dtypes, and are equal if
    `abs(a - b) <= atol + rtol * abs(b)`, as for NumPy's `isclose`. A NaN equals a NaN, and an
    infinity only itself. Booleans, PRNG keys and all else must still be the same.

    Args:
        a: A path that `restore` reads, or a pytree.
        b: The same. It is the reference for `rtol`.
        select: Patterns as for `restore`. Only those leaves are read and compared. Each pattern
            must match on at least one side.
        rtol: The relative tolerance. It is 0 if only `atol` is given.
        atol: The absolute tolerance. It is 0 if only `rtol` is given.

    Returns:
        A report that prints well and is falsy when they are equal. `.changes` lists the leaves.

    Examples:
        >>> jaxckpt.save(state, "ckpt")
        >>> bool(jaxckpt.diff("ckpt", state))
        False
        >>> [change.path for change in jaxckpt.diff("ckpt", state | {"step": 8}).changes]
        ['step']
        >>> jaxckpt.save(state, "half", dtype="bfloat16")
        >>> bool(jaxckpt.diff("half", state, select="params", rtol=2**-8))
        False
    """
    tolerance = tolerance_of(rtol, atol)
    return _using(a, functools.partial(_compare_with, b, select, tolerance))


def _compare_with(b: Any, select: Patterns | None, tolerance: Tolerance | None, a: Any) -> Diff:
    """Open `b`, and compare it with `a`, which is open."""

    def compare(opened: Any) -> Diff | ReplacedError:
        # Either side may be the one that was replaced. If this raised, only `b` would be opened
        # again, so the error is carried past `b`'s attempts to those of `a`.
        try:
            return _compare(a, opened, select, tolerance)
        except ReplacedError as error:
            return error

    outcome = _using(b, compare)
    if isinstance(outcome, ReplacedError):
        raise outcome
    return outcome


def _using(side: Any, use: Callable[[Any], T]) -> T:
    """Call `use` with one side of a diff: a source if it is a path, and else the pytree itself."""
    if is_location(side) or isinstance(side, HasFolder):
        return reading(to_read(side), use)
    return use(side)


def _compare(
    a_side: Any, b_side: Any, select: Patterns | None, tolerance: Tolerance | None
) -> Diff:
    """Compare two sides, each of which is a source or a pytree."""
    stored = [side.facts for side in (a_side, b_side) if isinstance(side, Source)]
    loose = not all(facts.keeps_key_types for facts in stored)
    separators = [facts.separator for facts in stored if facts.separator]
    choice = _Choice(select, [a_side, b_side], loose=loose, separators=separators)
    a, b = choice.sources
    b_outline = in_order_of(a.outline, b.outline)
    a_leaves = [leaf for leaf in leaves_of(a.outline) if choice.takes(leaf.path)]
    b_leaves = [leaf for leaf in leaves_of(b_outline) if choice.takes(leaf.path)]
    pairs = _paired(a_leaves, b_leaves, loose=loose, separators=separators)
    pairs = _without_repeats(pairs, a.outline, b_outline)
    comparable = [
        (old.array, new.array)
        for old, new in pairs
        if old and new and _comparable(old.spec, new.spec, loose)
    ]
    # Tied arrays stand at several paths, and are compared once.
    differences = _array_differences(a, b, list(dict.fromkeys(comparable)), tolerance)

    changes: list[Change | None] = []  # None stands for a leaf that is equal.
    for old, new in pairs:
        if old and new and old.spec and new.spec:
            changes.append(_of_arrays(old, new, differences.get((old.array, new.array)), loose))
        elif old and new:
            changes.append(_of_values(old, new, _scalar(a, old), _scalar(b, new), loose, tolerance))
        elif old:
            changes.append(Change(format_path(old.path), "removed", old.text, None))
        elif new:
            changes.append(Change(format_path(new.path), "added", None, new.text))
    outside_trees, left_out = _of_omissions(a.facts.left_out, b.facts.left_out, choice)
    return Diff(
        changes=(*filter(None, changes), *outside_trees),
        unchanged=changes.count(None),
        left_out=public(left_out),
        _has_tolerance=tolerance is not None,
    )


# --- Which leaves are compared, and which is which ---


def _as_written(separators: Sequence[str], path: KeyPath) -> KeyPath:
    """Return the form in which two paths of a loose comparison are equal."""
    return split_names(tuple(map(key_text, path)), separators)


class _Choice:
    """What `select` takes of both sides. A pattern may spell a leaf as either side does.

    Attributes:
        sources: Each side as a source, of which nothing that is left out has been read.
    """

    def __init__(
        self,
        select: Patterns | None,
        sides: Sequence[Any],
        *,
        loose: bool,
        separators: Sequence[str],
    ) -> None:
        self._selection = None if select is None else Selection(select)
        self._name: Callable[[KeyPath], KeyPath] = tuple
        if loose:
            self._name = functools.partial(_as_written, separators)
        self._spellings: dict[KeyPath, list[KeyPath]] = defaultdict(list)
        self.sources: list[Source]
        if self._selection is None:
            self.sources = [
                side.with_ties_checked() if isinstance(side, Source) else LiveSource(side)
                for side in sides
            ]
            return

        looked_at = [side if isinstance(side, Source) else LivePaths(side) for side in sides]
        paths = [path for side in looked_at for path in _ends_of(side)]
        for path in paths:
            self._spellings[self._name(path)].append(path)
        check_patterns(self._selection, [*paths, *self._spellings])
        taken = {self._name(path) for path in paths if self.takes(path)}
        if not taken:
            raise MismatchError(NOTHING_LEFT)
        # A live `Stateful` is one leaf, and a pattern may name something inside the saved one.
        needed = taken | ancestors(taken)
        self.sources = []
        for side, seen in zip(sides, looked_at, strict=True):
            if isinstance(seen, LivePaths):
                part = seen.where(lambda path: self._name(path) in needed)
                self.sources.append(LiveSource(side, part=part))
            else:
                rows = leaves_of(seen.outline)
                arrays = [leaf.array for leaf in rows if leaf.spec and self.takes(leaf.path)]
                self.sources.append(seen.with_ties_checked(arrays))

    def takes(self, path: KeyPath) -> bool:
        """Tell whether a leaf is to be compared."""
        if self._selection is None:
            return True
        name = self._name(path)
        return self._selection.takes([path, name, *self._spellings.get(name, ())])


def _ends_of(side: Source | LivePaths) -> list[KeyPath]:
    """Return the paths of a side's leaves and empty containers, and of what lies beside them."""
    if isinstance(side, LivePaths):
        return side.saved
    beside = [parse_path(omission.name) for omission in side.facts.left_out]
    return [path for path, _ in tips(side.outline.root)] + beside


def _paired(
    a: Sequence[Leaf], b: Sequence[Leaf], *, loose: bool, separators: Sequence[str] = ()
) -> list[_Pair]:
    """Return each leaf of `a` with its partner or None, and then the rest of `b`.

    Args:
        a: One tree's leaves.
        b: The other's.
        loose: Also pair paths that read the same, as is needed for a format with only text keys.
        separators: What separates the levels inside a flat name, on either side.
    """
    as_written = functools.partial(_as_written, separators)
    partners: dict[Leaf, Leaf] = {}
    # Equal paths are paired first, so that the looser rule gets only the leaves that are left.
    rules: list[Callable[[KeyPath], Hashable]] = [tuple, as_written] if loose else [tuple]
    for rule in rules:
        taken = set(partners.values())
        waiting: dict[Hashable, deque[Leaf]] = defaultdict(deque)
        for leaf in b:
            if leaf not in taken:
                waiting[rule(leaf.path)].append(leaf)
        for leaf in a:
            if leaf not in partners:
                candidates = waiting.get(rule(leaf.path))
                if candidates:
                    partners[leaf] = candidates.popleft()
    taken = set(partners.values())
    pairs: list[_Pair] = [(leaf, partners.get(leaf)) for leaf in a]
    return pairs + [(None, leaf) for leaf in b if leaf not in taken]


def _without_repeats(pairs: list[_Pair], a: Outline, b: Outline) -> list[_Pair]:
    """Drop each leaf without a partner that is a further path to an NNX Variable that has one.

    NNX's own state lists a shared Variable once, and a module has it under every path.
    """
    if all(old and new for old, new in pairs):
        return pairs
    trees = Paths(a.root), Paths(b.root)

    def slots(pair: _Pair) -> set[Hashable]:
        """Return the place of each leaf in its Variable or module, with the side it is on."""
        result: set[Hashable] = set()
        for side, leaf in enumerate(pair):
            if leaf is not None and trees[side].graph_of(leaf.path) is not None:
                slot = trees[side].slot(leaf.path)
                if slot is not None:
                    result.add((side, slot))
        return result

    compared = {slot for pair in pairs if all(pair) for slot in slots(pair)}
    return [pair for pair in pairs if all(pair) or compared.isdisjoint(slots(pair))]


# --- How far apart two arrays are ---


class _ArrayDifference(NamedTuple):
    """How far apart two arrays of one shape are. `Change` explains the fields."""

    count: int  # type: ignore[assignment]
    max_abs: float | None
    relative: float | None
    nans: int = 0
    infs: int = 0
    is_by_value: bool = False
    """Whether a tolerance was applied, so that the dtypes need not be the same."""


def _comparable(a: ArraySpec | None, b: ArraySpec | None, loose: bool) -> bool:
    """Tell whether two leaves are arrays that can be compared element by element."""
    if a is None or b is None or a.shape != b.shape:
        return False
    return _same_type(a, b, loose) or (holds_numbers(a) and holds_numbers(b))


def _array_differences(
    a: Source, b: Source, arrays: list[tuple[int, int]], tolerance: Tolerance | None
) -> dict[tuple[int, int], _ArrayDifference]:
    """Read and compare some pairs of arrays, each given by its numbers in `a` and in `b`."""
    a_values = values_of(a, [in_a for in_a, _ in arrays])
    b_values = values_of(b, [in_b for _, in_b in arrays])
    specs = a.outline.arrays
    differences = {}
    with progress("Comparing", sum(specs[in_a].nbytes for in_a, _ in arrays)) as advance:
        for (in_a, in_b), a_chunks, b_chunks in zip(arrays, a_values, b_values, strict=True):
            both = specs[in_a], b.outline.arrays[in_b]
            numeric = all(map(holds_numbers, both))
            allowed = tolerance if all(map(_takes_tolerance, both)) else None
            chunks = _side_by_side(a_chunks, b_chunks)
            differences[in_a, in_b] = _array_difference(chunks, allowed, numeric=numeric)
            advance(specs[in_a].nbytes)
    return differences


def _takes_tolerance(spec: ArraySpec) -> bool:
    return holds_numbers(spec) and spec.dtype.kind != "b"


def _side_by_side(a: Chunks, b: Chunks) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pair the same elements of two arrays of one size, however each was cut."""
    right = np.empty(0)
    for left in a:
        while left.size:
            if not right.size:
                right = next(b, left[:0])
            length = min(left.size, right.size)
            if not length:
                return
            yield left[:length], right[:length]
            left = left[length:]
            right = right[length:]


def _array_difference(
    chunks: Iterable[tuple[np.ndarray, np.ndarray]], tolerance: Tolerance | None, *, numeric: bool
) -> _ArrayDifference:
    """Count the elements that differ, and if they are numbers, measure by how much."""
    differing = 0
    nans = 0
    infs = 0
    has_finite_gaps = False
    largest_gap = 0.0
    norm_of_gaps = 0.0
    norm_of_a = 0.0
    for a, b in chunks:
        unequal = _unequal(a, b)
        differing_here = int(np.count_nonzero(unequal))
        if not numeric:
            differing += differing_here
            continue
        norm_of_a = math.hypot(norm_of_a, _norm_of_finite(real(a)))
        if not differing_here:
            continue
        if differing_here < a.size:
            a = a[unequal]
            b = b[unequal]
        is_apart = np.ones(a.size, bool) if tolerance is None else ~tolerance.close_elements(a, b)
        differing += int(np.count_nonzero(is_apart))
        gaps = _gaps(a, b)
        if not np.isfinite(gaps).all():
            a = widened(a)
            b = widened(b)
            is_nan = np.isnan(a) | np.isnan(b)
            is_finite = np.isfinite(a) & np.isfinite(b)
            nans += int(np.count_nonzero(is_apart & is_nan))
            infs += int(np.count_nonzero(is_apart & ~is_nan & ~is_finite))
            gaps = gaps[is_finite]
        has_finite_gaps = has_finite_gaps or gaps.size > 0
        largest_gap = max(largest_gap, float(gaps.max(initial=0)))
        norm_of_gaps = math.hypot(norm_of_gaps, norm(gaps))
    only_non_finite_differ = differing > 0 and not has_finite_gaps
    is_by_value = tolerance is not None
    if not numeric or only_non_finite_differ:
        return _ArrayDifference(differing, None, None, nans, infs, is_by_value)
    relative = norm_of_gaps / norm_of_a if norm_of_a else None
    return _ArrayDifference(differing, largest_gap, relative, nans, infs, is_by_value)


def _norm_of_finite(values: np.ndarray) -> float:
    # Most arrays are all finite, and are spared the pass that picks the finite values.
    result = norm(values)
    return result if math.isfinite(result) else norm(values[np.isfinite(values)])


def _unequal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compare by bits, or by value where the dtypes differ or have bits that mean nothing."""
    dtype = a.dtype
    if dtype != b.dtype:
        if dtype.kind in "iu" and b.dtype.kind in "iu":
            return a != b
        a = widened(a)
        b = widened(b)
        return (a != b) & ~(np.isnan(a) & np.isnan(b))
    if dtype.names:  # A record may have padding between its fields.
        fields = [_unequal(a[name].reshape(-1), b[name].reshape(-1)) for name in dtype.names]
        return np.any([field.reshape(a.size, -1).any(axis=1) for field in fields], axis=0)
    if dtype.type is np.clongdouble:
        return _unequal(a.real, b.real) | _unequal(a.imag, b.imag)
    if dtype.type is np.longdouble:  # It may fill only 10 of its 16 bytes.
        return ((a != b) & ~(np.isnan(a) & np.isnan(b))) | (np.signbit(a) != np.signbit(b))
    # A boolean, or an integer such as int4, uses only some bits of its byte.
    if dtype.kind == "b" or (dtype.kind == "V" and "int" in dtype.name):
        return a != b
    # The bits are compared as the widest unsigned integers that divide an element.
    width = math.gcd(dtype.itemsize, 8)
    unequal = np.ascontiguousarray(a).view(f"u{width}") != np.ascontiguousarray(b).view(f"u{width}")
    return unequal if width == dtype.itemsize else unequal.reshape(a.size, -1).any(axis=1)


def _gaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the absolute differences of two arrays, as float64."""
    if are_integers(a, b):
        return integer_gaps(a, b)
    with np.errstate(all="ignore"):
        return np.abs(widened(b) - widened(a))


# --- The change at one leaf ---


def _of_arrays(
    old: Leaf, new: Leaf, difference: _ArrayDifference | None, loose: bool
) -> Change | None:
    """Return how an array has changed, if it has. `difference` is None if it is not comparable."""
    path = format_path(old.path)
    if difference is None or old.spec is None:
        return Change(path, "retyped" if old.shape == new.shape else "reshaped", old.text, new.text)
    same_type = _same_type(old.spec, new.spec, loose)
    if (same_type or difference.is_by_value) and not difference.count:
        return None
    return Change(
        path=path,
        kind="changed" if same_type else "retyped",
        before=old.text,
        after=new.text,
        count=difference.count,
        size=math.prod(old.spec.shape),
        max_abs=difference.max_abs,
        relative=difference.relative,
        nans=difference.nans,
        infs=difference.infs,
    )


def _of_values(
    old: Leaf, new: Leaf, before: Any, after: Any, loose: bool, tolerance: Tolerance | None
) -> Change | None:
    """Compare two leaves of which at least one is a Python value. `_scalar` gives their values."""
    are_numbers = _is_number(old, before) and _is_number(new, after)
    if tolerance is not None and are_numbers and tolerance.are_close(before, after):
        return None
    neither_is_array = old.spec is None and new.spec is None
    same_type = type(before) is type(after) and (loose or neither_is_array)
    # Stored bytes and reprs are compared in place of values, so that a NaN equals itself.
    if old.value and new.value:
        same_bytes = pack(old.value.data) == pack(new.value.data)
        equal = same_bytes or may_be_one_partial(old.value, new.value)
    else:
        equal = same_type and repr(before) == repr(after)
    if equal:
        return None
    kind: ChangeKind
    if old.shape != new.shape:
        kind = "reshaped"
    elif same_type:
        kind = "changed"
    else:
        kind = "retyped"
    return Change(format_path(old.path), kind, old.text, new.text)


def _scalar(source: Source, leaf: Leaf) -> Any:
    """Return a Python value, or that of a 0-d array. Any other array gives None."""
    if leaf.value is not None:
        return decode_value(leaf.value.data)
    if leaf.spec is None or leaf.spec.shape:
        return None
    return np.asarray(source.read([(leaf.array, None)])[0]).item()


def _is_number(leaf: Leaf, value: Any) -> bool:
    """Tell whether a tolerance applies to a leaf, given its value from `_scalar`."""
    return type(value) in (int, float, complex) and (not leaf.spec or _takes_tolerance(leaf.spec))


def _same_type(a: ArraySpec | None, b: ArraySpec | None, loose: bool) -> bool:
    if a is None or b is None or native(a.dtype) != native(b.dtype):
        return False
    # A format that is not ours stores a PRNG key as its plain data.
    return a.prng == b.prng or (loose and None in (a.prng, b.prng))


def _of_omissions(
    a: Sequence[Omission], b: Sequence[Omission], choice: _Choice
) -> tuple[list[Change], list[Omission]]:
    """Return how two sides differ outside their trees, and what that leaves uncompared."""
    changes = []
    uncompared = []
    in_a = {omission.name: omission for omission in a}
    in_b = {omission.name: omission for omission in b}
    for name, omission in (in_b | in_a).items():
        old = in_a.get(name)
        new = in_b.get(name)
        before = old.reason if old else None
        after = new.reason if new else None
        if not choice.takes(parse_path(name)):
            uncompared.append(omission)
        elif old and new and old.fingerprint and new.fingerprint:
            if old.fingerprint() != new.fingerprint():
                changes.append(Change(name, "changed", before, after))
        elif any(side and side.kind == "weights" for side in (old, new)):
            changes.append(Change(name, "unread", before, after))
        else:
            uncompared.append(omission)
    return changes, uncompared


# --- A diff in words ---


def headline(report: Diff) -> str:
    """Return a diff in one line."""
    total = count(len(report.changes) + report.unchanged, "leaf", "leaves")
    if not report:
        return (
            f"Equal within the tolerance: {total}" if report._has_tolerance else f"Equal: {total}"
        )
    kinds = Counter(change.kind for change in report.changes)
    return f"Of {total}, " + ", ".join(f"{number:,} {kind}" for kind, number in kinds.items())


def largest_first(changes: Iterable[Change]) -> tuple[Change, ...]:
    """Return changes by their size. Those that rank the same keep their order.

    First come the arrays with NaNs or infinities that differ, and then the changes of structure,
    since no number says how large either is. Those that were measured follow, by `relative` and
    then `max_abs`. Last are the leaves that are only known to differ, such as keys and counters.
    """

    def rank(change: Change) -> tuple[int, float, float]:
        if change.nans or change.infs:
            return 0, -change.nans, -change.infs
        if change.max_abs is not None:
            relative = change.relative
            if relative is None:  # All of `a` is zero, and beside that any change is infinite.
                relative = math.inf if change.max_abs else 0.0
            elif math.isnan(relative):  # Both norms have overflowed.
                relative = math.inf
            return 2, -relative, -change.max_abs
        return (3 if change.kind == "changed" else 1), 0, 0

    return tuple(sorted(changes, key=rank))


def what_changed(change: Change) -> str:
    """Return a change's kind, with what the leaf was and is."""
    if change.before == change.after:
        return change.kind
    return f"{change.kind} {' -> '.join(filter(None, [change.before, change.after]))}"


def _how_much(change: Change) -> str:
    if not change.count:
        return ""
    amounts = {"max": change.max_abs, "relative": change.relative}
    known = [f"{name} {value:.3g}" for name, value in amounts.items() if value is not None]
    others = not_finite(change.nans, change.infs)
    return ", ".join([f"{change.count:,} of {change.size:,}", *known, *others])
