"""The values that a run's `init` has made for the leaves of an abstract template.

Only a fit shows which are needed: those of the leaves that a step lacks, and of those that grow. So
a resume begins with none. If the step needs some, its restore stops before it has read an array,
with an error that names them. The run then calls `init`, and tries again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from jaxckpt.errors import MismatchError
from jaxckpt.runtime import context
from jaxckpt.sources.base import AllStartAgainError, Source, gather_if_same
from jaxckpt.tree.opaque import Opaque
from jaxckpt.tree.paths import KeyPath, format_path
from jaxckpt.tree.wanted import Fit, Wanted


class Needs(NamedTuple):
    """The paths, as text, of the abstract leaves that have no first value yet and need one."""

    missing: Sequence[str]
    growing: Sequence[str]


def needs_of(error: MismatchError) -> Needs | None:
    """Return what a restore has stopped for, or None if the step really does not fit."""
    needs = getattr(error, "_needs", None)
    return None if needs is None else Needs(*needs)


def is_abstract(leaf: Any) -> bool:
    """Tell whether a leaf has a shape and no value, or is an `Opaque` that holds such a leaf."""
    if type(leaf) is Opaque:
        return any(map(is_abstract, jax.tree.leaves(leaf)))
    return isinstance(leaf, jax.ShapeDtypeStruct)


@dataclass(frozen=True)
class FirstValues:
    """What has been kept of the first state, by path.

    Attributes:
        missing: The values for leaves that a step lacks, each in its final place.
        growing: The arrays that give resized leaves their new parts.
    """

    missing: Mapping[KeyPath, Any] = field(default_factory=dict)
    growing: Mapping[KeyPath, Any] = field(default_factory=dict)

    def supply(self, fit: Fit, wanted: Sequence[Wanted], source: Source) -> list[Wanted]:
        """Return a fit's arrays with their first values. If one host lacks any, all raise."""
        missing = [path for path in fit.missing if is_abstract(fit.template[path])]
        growing = [leaf.path for leaf in wanted if leaf.grows and leaf.filler is None]
        own = Needs(
            missing=[format_path(path) for path in missing if path not in self.missing],
            growing=[format_path(path) for path in growing if path not in self.growing],
        )
        needs = _of_all_hosts(own, source)
        if needs.missing or needs.growing:
            # Only plain data travels with an error to another host.
            raise MismatchError("it needs values that init has yet to make.", _needs=list(needs))
        return [
            leaf._replace(first_value=self.growing.get(leaf.path)) if leaf.grows else leaf
            for leaf in wanted
        ]


def _of_all_hosts(own: Needs, source: Source) -> Needs:
    """Return what any host needs. With a `PerProcess` that differs, yet all must call `init`."""
    source.end_reads()  # Fitting may have read, and a round of another kind follows.
    messages = gather_if_same(source.facts.identity, list(own))
    joined = None
    if messages is not None:
        missing = {path for paths, _ in messages for path in paths}
        growing = {path for _, paths in messages for path in paths}
        joined = [sorted(missing), sorted(growing)]
    verdict = context.meeting().broadcast(joined)
    if verdict is None:
        raise AllStartAgainError("The checkpoint was replaced while it was opened.")
    return Needs(*verdict)


def for_placing(leaf: Wanted) -> Wanted:
    """Return a leaf whose template says where it goes. If `init` has chosen a place, that holds."""
    if isinstance(leaf.first_value, jax.Array) and leaf.first_value.committed:
        return leaf._replace(template=leaf.first_value)
    return leaf
