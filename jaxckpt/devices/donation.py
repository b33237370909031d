"""`donate=True`: delete a template's arrays, so that the state is never on the devices twice."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

import jax
from jax.experimental.layout import Format

from jaxckpt.devices.placement import Target
from jaxckpt.errors import MismatchError
from jaxckpt.tree.paths import KeyPath
from jaxckpt.tree.wanted import Fit, Wanted

TAKEN = "donate=True has already deleted the template's arrays, so build the state anew."


class Donation:
    """One template's arrays, through every attempt to restore into it.

    Attributes:
        has_begun: Whether any has been deleted.
    """

    def __init__(self) -> None:
        self.has_begun = False
        self._formats: dict[int, Format] = {}
        self._postponed: list[jax.Array] = []

    def targets(self, wanted: Sequence[Wanted], found: Sequence[Target]) -> list[Target]:
        """Return the targets in `found`, with the device layouts that earlier attempts saw.

        A deleted array no longer tells its order in memory, so that is remembered here.
        """
        pairs = list(zip(wanted, found, strict=True))
        for array, target in pairs:
            if isinstance(target, Format) and isinstance(array.template, jax.Array):
                self._formats.setdefault(id(array.template), target)
        return [self._formats.get(id(array.template), target) for array, target in pairs]

    def begin(self, fitted: Fit, may_be_missing: Container[KeyPath]) -> None:
        """Delete the template's arrays that a checkpoint is about to replace.

        Args:
            fitted: How the checkpoint fits the template.
            may_be_missing: The paths that a checkpoint may lack. If this one proves damaged, the
                next attempt may need the template's values there, so those stay until `finish`.
                So do those that may be resized, of which this very attempt may need a part.
        """
        pairs = list(zip(fitted.template.items(), fitted.successors, strict=True))
        staying = _arrays(leaf for (_, leaf), successor in pairs if successor is leaf)
        replaced = {path: leaf for (path, leaf), successor in pairs if successor is not leaf}
        if self.has_begun and any(array.is_deleted() for array in staying):
            raise MismatchError("it needs values of the template that an earlier attempt did not.")
        kept = buffers_of(staying)
        may_be_needed = [
            leaf
            for path, leaf in replaced.items()
            if path in may_be_missing or path in fitted.resizable
        ]
        needed = buffers_of(_arrays(may_be_needed))
        self._postponed = []
        unneeded = []
        for array in _arrays(replaced.values()):
            # To look up an array's buffers is slow, and usually both sets are empty.
            if kept and not kept.isdisjoint(buffers_of([array])):
                continue
            if needed and not needed.isdisjoint(buffers_of([array])):
                self._postponed.append(array)
            else:
                unneeded.append(array)
        self._delete(unneeded)

    def finish(self) -> None:
        """Delete the rest, now that the restore has succeeded."""
        self._delete(self._postponed)

    def delete_all_but(self, leaves: Iterable[Any], kept: Iterable[Any]) -> None:
        """Delete the arrays among some leaves, unless they share a buffer with one that is kept."""
        arrays = _arrays(leaves)
        if arrays:
            in_use = buffers_of(_arrays(kept))
            self._delete([array for array in arrays if in_use.isdisjoint(buffers_of([array]))])

    def _delete(self, arrays: Sequence[jax.Array]) -> None:
        for array in arrays:
            if not array.is_deleted():
                self.has_begun = True
                array.delete()


def _arrays(leaves: Iterable[Any]) -> list[jax.Array]:
    """Return the JAX arrays among some leaves, and inside those that are an `Opaque`."""
    arrays = (leaf for leaf in jax.tree.leaves(list(leaves)) if isinstance(leaf, jax.Array))
    return [array for array in arrays if not isinstance(array, jax.core.Tracer)]


def buffers_of(arrays: Iterable[jax.Array]) -> set[tuple[Any, int]]:
    """Return where some arrays lie. Two arrays may share a buffer, and deleting one frees it."""
    return {
        (shard.device, shard.data.unsafe_buffer_pointer())
        for array in arrays
        if not array.is_deleted()
        for shard in array.addressable_shards
    }
