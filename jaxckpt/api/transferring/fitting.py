"""Fit and place a live tree as a restore would, in a way that serves later calls too.

A `Fit` holds the template and the Python values of one call. A `Builder` holds neither: it only
knows where in a call's arguments each leaf of the result is found.
"""

import dataclasses
import enum
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.api.transferring.arguments import NUMBERS, Arguments, is_function
from jaxckpt.devices.placement import Target, place
from jaxckpt.errors import MismatchError, UnsupportedError
from jaxckpt.hosts.meeting import this_process
from jaxckpt.sources.base import Facts, Request, Source
from jaxckpt.sources.live import LiveSource
from jaxckpt.sources.views import FittedSource, fit_source
from jaxckpt.tree.describe import Described, describe, is_array
from jaxckpt.tree.outline import Child, Node, Outline, Value, fold, walk, without_objects
from jaxckpt.tree.per_process import Reader
from jaxckpt.tree.rebuild import rebuild_like
from jaxckpt.tree.wanted import Fit, Wanted

_FIRST_MARK = 1 << 40
_UNCHANGEABLE = (bool, int, float, complex, str, bytes, type, np.dtype, enum.Enum)


class HeldSource(Source):
    """A tree as a checkpoint of it would show it, of whose arrays only some can be read.

    Args:
        outline: The tree, without the user's objects.
        arrays: Those that can be read, by their numbers.
        on_read: Is called before each read.
    """

    def __init__(
        self, outline: Outline, arrays: dict[int, Any], on_read: Callable[[], None] = lambda: None
    ) -> None:
        self.outline = outline
        self._on_read = on_read
        self.facts = Facts(keeps_key_types=True, records_ties=True)
        self._live = LiveSource(list(arrays.values()))
        self._numbers = dict(zip(arrays, range(len(arrays)), strict=True))

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        self._on_read()
        parts = self._live.read([(self._numbers[array], region) for array, region in requests])
        # On the CPU, a read-only part is the tree's own buffer, which a PRNG key would adopt.
        return [part if part.flags.writeable else part.copy() for part in parts]


class Answers:
    """What the function given as `rename` or `to` has said, so that another can be compared."""

    def __init__(self) -> None:
        self._said: dict[tuple[Any, ...], Any] = {}

    def recording(self, argument: Any) -> Any:
        """Return the argument, in a form that notes what it says if it is a function."""
        if not is_function(argument):
            return argument

        def record(*question: Any) -> Any:
            self._said[question] = LookupError  # `rename` may raise that, for an empty container.
            self._said[question] = argument(*question)
            return self._said[question]

        return record

    def are_those_of(self, function: Any) -> bool:
        """Tell whether a function now says the same."""
        for question, said in self._said.items():
            try:
                answer = function(*question)
            except LookupError:
                answer = LookupError
            if type(answer) is not type(said) or answer != said:
                return False
            if type(answer) is tuple and repr(answer) != repr(said):
                return False
        return True


class Origin(NamedTuple):
    """Where a leaf of the result comes from. `what` is the leaf itself, or its position there."""

    place: str
    what: Any = None


@dataclasses.dataclass(frozen=True)
class Builder:
    """Puts the result of any call together whose arguments have the key of this one.

    Attributes:
        origins: One for each of `Fit.leaves`. Its place is "made" for an array, "tree" for one of
            `Arguments.values`, "template" for one of `Arguments.template_leaves`, or "fixed".
        build: `Fit.build` if there is no template. That one holds nothing of the user's.
    """

    origins: Sequence[Origin]
    build: Callable[[Sequence[Any]], Any] | None

    def leaves(self, arguments: Arguments, arrays: Sequence[Any]) -> list[Any]:
        """Return what `Fit.build` takes."""
        made = iter(arrays)
        leaves = []
        for where, what in self.origins:
            if where == "made":
                leaves.append(next(made))
            elif where == "tree":
                leaves.append(arguments.values[what].data)
            elif where == "template":
                leaves.append(arguments.template_leaves[what])
            else:
                leaves.append(what)
        return leaves

    def result(self, arguments: Arguments, leaves: Sequence[Any]) -> Any:
        """Do what `Fit.build` does."""
        if arguments.template is not None:
            return rebuild_like(arguments.template.root, leaves)
        assert self.build is not None
        return self.build(leaves)


class Fitted(NamedTuple):
    """The fit of one call.

    Attributes:
        outline: The tree, without the user's objects.
        numbers: `Arguments.numbers`, if the fit holds only for those.
        depends_on_values: Whether the fit has compared arrays, and so holds for this call alone.
    """

    outline: Outline
    source: FittedSource
    wanted: list[Wanted]
    targets: list[Target]
    builder: Builder
    numbers: bytes | None
    renames: Answers
    places: Answers
    depends_on_values: bool


def fit_and_place(arguments: Arguments) -> Fitted:
    """Fit the tree to the template and the changes, and place its arrays."""
    try:
        specs = LiveSource(arguments.tree.arrays).outline.arrays
    except UnsupportedError:
        try:
            LiveSource(arguments.given)  # This raises the same error, with the leaf's path.
        except UnsupportedError as error:
            message = f"transfer takes only what save does, and {error}"
            raise UnsupportedError(message, **vars(error)) from None
        raise
    renames = Answers()
    places = Answers()
    rename = renames.recording(arguments.changes.rename)
    changes = dataclasses.replace(arguments.changes, rename=rename)
    # Each process keeps its own value of a `PerProcess`, as if it had saved alone.
    reader = Reader(*this_process(), alone=True, lacks_coordination=lambda: False)

    has_read = threading.Event()

    def fit_with(values: Sequence[Value]) -> FittedSource:
        remaining = iter(values)
        root = fold(
            arguments.tree.root,
            lambda leaf: next(remaining) if type(leaf) is Value else leaf,
            without_objects,
        )
        # A fit reads only to learn whether two arrays that the template ties are equal.
        source = HeldSource(
            Outline(root, specs), dict(enumerate(arguments.tree.arrays)), has_read.set
        )
        return fit_source(source, arguments.like, changes, reader)

    marks = _marks(arguments)
    fitted = None if marks is None else _fit_by_marks(fit_with, marks)
    numbers = None
    if marks is None or fitted is None:
        marks = []
        fitted = fit_with(arguments.values)
        numbers = arguments.numbers()
    wanted = [leaf for leaf in fitted.fit.leaves if type(leaf) is Wanted]
    targets = place(wanted, places.recording(arguments.to))
    builder = _builder(fitted.fit, arguments, marks)
    return Fitted(
        Outline(0, specs),
        fitted,
        wanted,
        targets,
        builder,
        numbers,
        renames,
        places,
        has_read.is_set(),
    )


# --- Following the Python numbers through a fit ---


def _marks(arguments: Arguments) -> list[Value] | None:
    """Return the tree's values with a mark in the place of each number: one that no other has.

    A fit of those shows where each number goes. That will not do if a number may stand at several
    paths of one object, since there it matters whether two are equal.
    """
    has_numbers = any(type(value.data) in NUMBERS for value in arguments.values)
    if has_numbers and any(map(_shares_values, (arguments.tree, arguments.template))):
        return None
    return [
        Value(type(value.data)(_FIRST_MARK + position)) if type(value.data) in NUMBERS else value
        for position, value in enumerate(arguments.values)
    ]


def _shares_values(described: Described | None) -> bool:
    """Tell whether an NNX object that holds a Python value stands at several paths."""
    seen = set()
    for _, node in walk(described.root) if described else ():
        if type(node) is Node and node.identity is not None:
            if node.identity in seen and any(type(child) is Value for _, child in walk(node)):
                return True
            seen.add(node.identity)
    return False


def _fit_by_marks(
    fit_with: Callable[[Sequence[Value]], FittedSource], marks: Sequence[Value]
) -> FittedSource | None:
    """Return the fit of the marks, unless the numbers themselves might give another."""
    marked = {id(mark.data) for mark in marks if type(mark.data) in NUMBERS}
    try:
        fitted = fit_with(marks)
    except MismatchError:
        if marked:
            return None
        raise
    fit = fitted.fit
    for leaf, successor in zip(fit.template.values(), fit.successors, strict=True):
        # Whether a number can stand in the place of an array depends on its value.
        becomes_array = type(successor) is Wanted and type(successor.array) is not int
        if marked and (becomes_array or (id(successor) in marked and is_array(leaf))):
            return None
    return fitted


def _builder(fit: Fit, arguments: Arguments, marks: Sequence[Value]) -> Builder:
    positions = {
        id(mark.data): position for position, mark in enumerate(marks) if type(mark.data) in NUMBERS
    }
    kept = {}
    if _is_plain(fit, arguments):
        pairs = enumerate(zip(fit.leaves, arguments.template_leaves, strict=True))
        kept = {position: leaf for position, (leaf, own) in pairs if leaf is own}
    origins = []
    for position, leaf in enumerate(fit.leaves):
        identity = id(leaf.data if type(leaf) is Value else leaf)
        if type(leaf) is Wanted:
            origins.append(Origin("made"))
        elif identity in positions:
            origins.append(Origin("tree", positions[identity]))
        elif position in kept:
            origins.append(Origin("template", position))
        else:
            origins.append(Origin("fixed", leaf))
    return Builder(origins, fit.build if arguments.template is None else None)


def _is_plain(fit: Fit, arguments: Arguments) -> bool:
    """Tell whether a fit has a leaf for each of the template's. An `Opaque` may hold any number."""
    if arguments.template is None or arguments.template.has_stateful_leaves:
        return False
    nodes = (child for _, child in walk(arguments.template.root) if type(child) is Node)
    is_whole = any(node.kind == "registered" for node in nodes)
    return not is_whole and len(fit.leaves) == len(arguments.template_leaves)


def can_build_again(fitted: Fitted, arguments: Arguments, result: Any) -> bool:
    """Tell whether the builder gives what the fit has given, and shares nothing between calls."""
    if arguments.template is None:
        return True
    if not _is_plain(fitted.source.fit, arguments):
        return False
    fixed = (what for where, what in fitted.builder.origins if where == "fixed")
    if not all(isinstance(leaf, _UNCHANGEABLE) for leaf in fixed):
        return False
    # An NNX object that the template shares comes apart if its paths get different values.
    identities = _identities(arguments.template.root)
    if len(set(identities)) == len(identities):
        return True
    return _identities(describe(result, "template").root) == identities


def _identities(root: Child) -> list[int]:
    nodes = (child for _, child in walk(root) if type(child) is Node)
    return [node.identity for node in nodes if node.identity is not None]
