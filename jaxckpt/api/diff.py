"""`diff`."""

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
from jaxckpt.errors import ReplacedError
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
from jaxckpt.tree.paths import KeyPath, format_path, key_text, split_names


class ArrayDifference(NamedTuple):
    """See `Change`."""

    count: int  # type: ignore[assignment]
    max_abs: float | None
    relative: float | None
    nans: int = 0
    infs: int = 0


def array_difference(
    pairs: Iterable[tuple[np.ndarray, np.ndarray]], *, numeric: bool
) -> ArrayDifference:
    """Count the elements that differ, and if they are numbers, measure by how much."""
    count, nans, infs, largest, moved, length = 0, 0, 0, 0.0, 0.0, 0.0
    for a, b in pairs:
        unequal = _unequal(a, b)
        count += (found := int(np.count_nonzero(unequal)))
        if not numeric:
            continue
        values = real(a)
        if not math.isfinite(part := norm(values)):
            part = norm(values[np.isfinite(values)])
        length = math.hypot(length, part)
        if not found:
            continue
        if found < a.size:
            a, b = a[unequal], b[unequal]
        gaps = _gaps(a, b)
        if not np.isfinite(gaps).all():
            a, b = widened(a), widened(b)
            is_nan, is_finite = np.isnan(a) | np.isnan(b), np.isfinite(a) & np.isfinite(b)
            nans += int(np.count_nonzero(is_nan))
            infs += int(np.count_nonzero(~is_nan & ~is_finite))
            gaps = gaps[is_finite]
        largest = max(largest, float(gaps.max(initial=0)))
        moved = math.hypot(moved, norm(gaps))
    if not numeric or 0 < count == nans + infs:
        return ArrayDifference(count, None, None, nans, infs)
    return ArrayDifference(count, largest, moved / length if length else None, nans, infs)


def _unequal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compare by bits, or by value where the dtypes differ or have bits that mean nothing."""
    dtype = a.dtype
    if dtype != b.dtype:
        if dtype.kind in "iu" and b.dtype.kind in "iu":
            return a != b
        a, b = widened(a), widened(b)
        return (a != b) & ~(np.isnan(a) & np.isnan(b))
    if dtype.names:
        fields = [_unequal(a[name].reshape(-1), b[name].reshape(-1)) for name in dtype.names]
        return np.any([field.reshape(a.size, -1).any(axis=1) for field in fields], axis=0)
    if dtype.type is np.clongdouble:
        return _unequal(a.real, b.real) | _unequal(a.imag, b.imag)
    if dtype.type is np.longdouble:
        return ((a != b) & ~(np.isnan(a) & np.isnan(b))) | (np.signbit(a) != np.signbit(b))
    if dtype.kind == "b" or (dtype.kind == "V" and "int" in dtype.name):
        return a != b
    width = math.gcd(dtype.itemsize, 8)
    unequal = np.ascontiguousarray(a).view(f"u{width}") != np.ascontiguousarray(b).view(f"u{width}")
    return unequal if width == dtype.itemsize else unequal.reshape(a.size, -1).any(axis=1)


def _gaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype == b.dtype and a.dtype.kind in "iu":
        # Large integers that are close are one and the same float64.
        return real(np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64))
    with np.errstate(all="ignore"):
        return np.abs(widened(b) - widened(a))


def side_by_side(a: Chunks, b: Chunks) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pair the same elements of two arrays of one size, however each was cut."""
    right = np.empty(0)
    for left in a:
        while left.size:
            if not right.size:
                right = next(b, left[:0])
            if not (length := min(left.size, right.size)):
                return
            yield left[:length], right[:length]
            left, right = left[length:], right[length:]


Pair = tuple[Leaf | None, Leaf | None]


def paired(
    a: Sequence[Leaf], b: Sequence[Leaf], *, loose: bool, separators: Sequence[str] = ()
) -> list[Pair]:
    """Return each leaf of `a` with its partner or None, and then the rest of `b`.

    Args:
        a: One tree's leaves.
        b: The other's.
        loose: Also pair paths that read the same, as is needed for a format with only text keys.
        separators: What separates the levels inside a flat name, on either side.
    """

    def as_written(path: KeyPath) -> KeyPath:
        return split_names(tuple(map(key_text, path)), separators)

    partners: dict[Leaf, Leaf] = {}
    rules: list[Callable[[KeyPath], Hashable]] = [tuple, as_written] if loose else [tuple]
    for rule in rules:
        taken = set(partners.values())
        waiting: dict[Hashable, deque[Leaf]] = defaultdict(deque)
        for leaf in b:
            if leaf not in taken:
                waiting[rule(leaf.path)].append(leaf)
        for leaf in a:
            if leaf not in partners and (candidates := waiting.get(rule(leaf.path))):
                partners[leaf] = candidates.popleft()
    taken = set(partners.values())
    pairs: list[Pair] = [(leaf, partners.get(leaf)) for leaf in a]
    return pairs + [(None, leaf) for leaf in b if leaf not in taken]


def without_repeats(pairs: list[Pair], a: Outline, b: Outline) -> list[Pair]:
    """Drop each leaf without a partner that is a further path to an NNX Variable that has one.

    NNX's own state lists a shared Variable once, and a module has it under every path.
    """
    if all(x and y for x, y in pairs):
        return pairs
    trees = Paths(a.root), Paths(b.root)

    def slots(pair: Pair) -> set[Hashable]:
        sides = ((n, leaf.path) for n, leaf in enumerate(pair) if leaf is not None)
        found = (
            (n, trees[n].slot(path)) for n, path in sides if trees[n].graph_of(path) is not None
        )
        return {(n, slot) for n, slot in found if slot is not None}

    compared = {slot for pair in pairs if all(pair) for slot in slots(pair)}
    return [pair for pair in pairs if all(pair) or compared.isdisjoint(slots(pair))]


T = TypeVar("T")

ChangeKind = Literal["added", "removed", "reshaped", "retyped", "changed", "unread"]


@dataclass(frozen=True)
class Change:
    """How one leaf differs.

    Attributes:
        path: The leaf, as `select` takes it.
        kind: `added` (only in `b`), `removed` (only in `a`), `reshaped`, `retyped` or `changed`.
            `unread` is something that a file holds beside its tree, and that could be weights.
        before: Its dtype and shape in `a`, or a Python value in short. None if it is absent.
        after: The same in `b`.
        count: How many elements differ, where the two can be compared.
        size: How many elements there are, likewise.
        max_abs: The largest difference between two finite numbers, if any of those differ.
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
        unchanged: How many are equal.
        left_out: What either side holds beside its tree, that is no weights and was not compared.
    """

    changes: tuple[Change, ...]
    unchanged: int
    left_out: tuple[LeftOut, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.changes)

    def __repr__(self) -> str:
        rest = listed(self.left_out, "Not compared")
        return "\n".join([titled_text(headline(self), self._rows()), *rest])

    def _repr_html_(self) -> str:
        rest = titled_html("Not compared", ("name", "reason"), self.left_out) * bool(self.left_out)
        return titled_html(headline(self), ("leaf", "change", "how much"), self._rows()) + rest

    def _rows(self) -> list[tuple[str, str, str]]:
        return [(c.path or "(the root)", what_changed(c), _how_much(c)) for c in self.changes]


def headline(found: Diff) -> str:
    """Return a diff in one line."""
    total = count(len(found.changes) + found.unchanged, "leaf", "leaves")
    if not found:
        return f"Equal: {total}"
    kinds = Counter(change.kind for change in found.changes)
    return f"Of {total}, " + ", ".join(f"{n:,} {kind}" for kind, n in kinds.items())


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


@explains_slips
def diff(a: Any, b: Any) -> Diff:
    """Compare two checkpoints or trees leaf by leaf, in bounded memory.

    Leaves are equal when their shapes, dtypes and bits are: a NaN equals itself, and 0.0 is not
    -0.0. Shardings, metadata and the containers' classes and static data are not compared. Beside
    a format that is not our own, `{"h": [w]}` is also `{"h.0": w}`, a Python number is also a 0-d
    array, and a PRNG key is also its data. Where a file holds something beside its tree that could
    be weights, the two are equal only if the other holds the same.

    Args:
        a: A path that `restore` reads, or a pytree.
        b: The same.

    Returns:
        A report that prints well and is falsy when they are equal. `.changes` lists the leaves.

    Examples:
        >>> jaxckpt.save(state, "ckpt")
        >>> bool(jaxckpt.diff("ckpt", state))
        False
        >>> [change.path for change in jaxckpt.diff("ckpt", state | {"step": 8}).changes]
        ['step']
    """

    def against_b(first: Source) -> Diff:
        def compare(second: Source) -> Diff | ReplacedError:
            # Either side may be the one that was replaced, so both are opened again.
            try:
                return _compare(first, second)
            except ReplacedError as error:
                return error

        if isinstance(found := _using(b, compare), ReplacedError):
            raise found
        return found

    return _using(a, against_b)


def _using(side: Any, use: Callable[[Source], T]) -> T:
    if is_location(side) or isinstance(side, HasFolder):
        return reading(to_read(side), use)
    return use(LiveSource(side))


def _compare(a: Source, b: Source) -> Diff:
    a = a.with_ties_checked()
    b = b.with_ties_checked()
    loose = not (a.facts.keeps_key_types and b.facts.keeps_key_types)
    separators = [side.facts.separator for side in (a, b) if side.facts.separator]
    other = in_order_of(a.outline, b.outline)
    pairs = paired(leaves_of(a.outline), leaves_of(other), loose=loose, separators=separators)
    pairs = without_repeats(pairs, a.outline, other)
    alike = [(x, y) for x, y in pairs if x and y and _comparable(x.spec, y.spec, loose)]
    differences = _array_differences(
        a, b, list(dict.fromkeys((x.array, y.array) for x, y in alike))
    )
    changes = []
    for x, y in pairs:
        if x and y and x.spec and y.spec:
            changes.append(_of_arrays(x, y, differences.get((x.array, y.array)), loose))
        elif x and y:
            changes.append(_of_values(x, y, _scalar(a, x), _scalar(b, y), loose))
        elif x:
            changes.append(Change(format_path(x.path), "removed", x.text, None))
        elif y:
            changes.append(Change(format_path(y.path), "added", None, y.text))
    others, left_out = _of_omissions(a.facts.left_out, b.facts.left_out)
    return Diff((*filter(None, changes), *others), changes.count(None), public(left_out))


def _of_omissions(
    a: Sequence[Omission], b: Sequence[Omission]
) -> tuple[list[Change], list[Omission]]:
    """Return how two sides differ outside their trees, and what that leaves uncompared."""
    changes, rest = [], []
    first, second = ({one.name: one for one in side} for side in (a, b))
    for name, one in (second | first).items():
        x, y = first.get(name), second.get(name)
        reasons = x and x.reason, y and y.reason
        if x and y and x.fingerprint and y.fingerprint:
            if x.fingerprint() != y.fingerprint():
                changes.append(Change(name, "changed", *reasons))
        elif any(side and side.kind == "weights" for side in (x, y)):
            changes.append(Change(name, "unread", *reasons))
        else:
            rest.append(one)
    return changes, rest


def _same_type(a: ArraySpec | None, b: ArraySpec | None, loose: bool) -> bool:
    if a is None or b is None or native(a.dtype) != native(b.dtype):
        return False
    return a.prng == b.prng or (loose and None in (a.prng, b.prng))


def _comparable(a: ArraySpec | None, b: ArraySpec | None, loose: bool) -> bool:
    if a is None or b is None or a.shape != b.shape:
        return False
    return _same_type(a, b, loose) or (holds_numbers(a) and holds_numbers(b))


def _array_differences(
    a: Source, b: Source, arrays: list[tuple[int, int]]
) -> dict[tuple[int, int], ArrayDifference]:
    lefts, rights = values_of(a, [x for x, _ in arrays]), values_of(b, [y for _, y in arrays])
    specs, found = a.outline.arrays, {}
    with progress("Comparing", sum(specs[x].nbytes for x, _ in arrays)) as advance:
        for (x, y), left, right in zip(arrays, lefts, rights, strict=True):
            numeric = holds_numbers(specs[x]) and holds_numbers(b.outline.arrays[y])
            found[x, y] = array_difference(side_by_side(left, right), numeric=numeric)
            advance(specs[x].nbytes)
    return found


def _of_arrays(x: Leaf, y: Leaf, found: ArrayDifference | None, loose: bool) -> Change | None:
    path, same_type = format_path(x.path), _same_type(x.spec, y.spec, loose)
    if found is None or x.spec is None:
        return Change(path, "retyped" if x.shape == y.shape else "reshaped", x.text, y.text)
    if same_type and not found.count:
        return None
    kind: ChangeKind = "changed" if same_type else "retyped"
    return Change(path, kind, x.text, y.text, found.count, math.prod(x.spec.shape), *found[1:])


def _scalar(source: Source, leaf: Leaf) -> Any:
    """Return a Python value, or that of a 0-d array. Any other array gives None."""
    if leaf.value is not None:
        return decode_value(leaf.value.data)
    return None if leaf.spec is None or leaf.spec.shape else _item(source, leaf.array)


def _item(source: Source, array: int) -> Any:
    return np.asarray(source.read([(array, None)])[0]).item()


def _of_values(x: Leaf, y: Leaf, before: Any, after: Any, loose: bool) -> Change | None:
    """Compare two leaves of which at least one is a Python value."""
    same_type = type(before) is type(after) and (loose or x.spec is y.spec)
    if x.value and y.value:
        equal = pack(x.value.data) == pack(y.value.data) or may_be_one_partial(x.value, y.value)
    else:
        equal = same_type and repr(before) == repr(after)
    if equal:
        return None
    kind: ChangeKind = "reshaped" if x.shape != y.shape else "changed" if same_type else "retyped"
    return Change(format_path(x.path), kind, x.text, y.text)
