"""What a restore does for its resized leaves before and after `assemble` has built them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.layout import Format
from jax.sharding import Sharding

from jaxckpt.devices import transfers
from jaxckpt.devices.placement import Target
from jaxckpt.errors import MismatchError
from jaxckpt.runtime.context import LOGGER
from jaxckpt.sources.resized import outside_corner
from jaxckpt.text import printable, some
from jaxckpt.tree.outline import Region, extent, overlap, signature, slices, whole
from jaxckpt.tree.paths import format_path, label
from jaxckpt.tree.wanted import Wanted


def refuse_values_out_of_reach(wanted: Sequence[Wanted], targets: Sequence[Target]) -> None:
    """Refuse a leaf that grows, if this process cannot read the values for its new part."""
    deleted = []
    elsewhere = []
    for leaf, target in zip(wanted, targets, strict=True):
        if not leaf.grows or not isinstance(leaf.filler, jax.Array | jax.Ref):
            continue
        if isinstance(leaf.filler, jax.Array) and leaf.filler.is_deleted():
            deleted.append(leaf.path)
        elif not _holds_the_rest(leaf, target):
            elsewhere.append(leaf.path)
    if deleted:
        raise MismatchError(
            f"the template's values are needed to grow {printable(some(list(map(label, deleted))))}"
            ", and have been deleted or donated. Build the template anew.",
            leaves=tuple(map(format_path, deleted)),
        )
    if elsewhere:
        # To fetch them would take a collective, which a restore never runs unless it is asked to.
        names = printable(some(list(map(label, elsewhere))))
        raise MismatchError(
            f"the template's values are needed to grow {names}, and some that this process needs "
            "lie on other processes. Shard the template as the result is to be, with "
            "jax.device_put.",
            leaves=tuple(map(format_path, elsewhere)),
        )


def _holds_the_rest(leaf: Wanted, target: Target) -> bool:
    """Tell whether this process's shards of the filler have all that its new shards need."""
    if transfers.is_whole_here(leaf.filler.sharding):
        return True
    held = _local_regions(leaf, leaf.filler.sharding)
    for shard in _local_regions(leaf, target):
        for box in outside_corner(shard, leaf.corner):
            parts = [overlap(box, region) for region in held]
            covered = sum(math.prod(extent(part)) for part in parts if part is not None)
            if covered < math.prod(extent(box)):
                return False
    return True


def _local_regions(leaf: Wanted, target: Target) -> list[Region]:
    spec = leaf.result_spec
    sharding = target.sharding if isinstance(target, Format) else target
    if not isinstance(sharding, Sharding):
        return [whole(spec.shape)]
    return list(transfers.local_shards(sharding, spec.leaf_shape, spec.shape))


def with_traced_values(leaf: Wanted, array: Any) -> Any:
    """Give a grown array the values of a template that is being traced.

    A tracer has none to read, so `assemble` has left zeros, and the trace must put them together.
    """
    if not leaf.grows or not isinstance(leaf.template, jax.core.Tracer):
        return array
    template: Any = leaf.template
    corner = slices(leaf.corner[: template.ndim])
    return template.at[corner].set(array[corner])


def log_resizes(location: str, resized: Sequence[Wanted]) -> None:
    """Log each resized leaf, with both of its shapes."""
    for leaf in resized:
        if not leaf.grows:
            rest = ""
        elif leaf.first_value is not None:
            rest = ", and the new part has the values of init"
        elif leaf.filler is None and not isinstance(leaf.template, jax.core.Tracer):
            rest = ", and the new part is zero"
        else:
            rest = ", and the new part keeps the template's values"
        LOGGER.info(
            "%s has %s as %s, resized to %s%s",
            printable(location),
            printable(label(leaf.path)),
            signature(leaf.spec.abstract()),
            signature(leaf.template),
            rest,
        )
