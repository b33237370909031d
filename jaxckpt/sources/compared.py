"""A mapped source for `transfer`, whose devices compare what must agree on the way back."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from typing_extensions import override

from jaxckpt.mapping.planning import MappingPlan
from jaxckpt.mapping.table import Via
from jaxckpt.sources.base import Source
from jaxckpt.sources.mapped import MappedSource
from jaxckpt.tree.dtypes import DType


class Comparison(NamedTuple):
    """Two arrays that must be equal in a dtype, or one array whose rows must be."""

    arrays: tuple[int, ...]
    dtype: DType


class ComparedSource(MappedSource):
    """Its `check_ties` raises what a save would, but takes the outcomes from `outcome_of`.

    Args:
        outcome_of: Returns None if the arrays must be read and compared here. Otherwise it
            returns an empty list if they agree, or else the index of a value that does not.
    """

    def __init__(
        self,
        source: Source,
        plan: MappingPlan,
        outcome_of: Callable[[Comparison], list[int] | None],
    ) -> None:
        super().__init__(source, plan)
        self._outcome_of = outcome_of

    @staticmethod
    def plan_of(mapped: MappedSource) -> MappingPlan:
        """Return the plan that a mapped source follows."""
        return mapped._plan

    @override
    def _are_equal(self, first: int, second: int, dtype: DType) -> bool:
        index = self._outcome_of(Comparison((first, second), dtype))
        return super()._are_equal(first, second, dtype) if index is None else not index

    @override
    def _first_unequal_copy(self, array: int, dtype: DType) -> tuple[int, ...] | None:
        index = self._outcome_of(Comparison((array,), dtype))
        if index is None:
            return super()._first_unequal_copy(array, dtype)
        return tuple(index) or None


def with_vias(plan: MappingPlan, wrap: Callable[[Via], Via | None]) -> MappingPlan:
    """Return a plan with another function, or none, in the place of each `via`."""
    built = [one._replace(via=wrap(one.via)) if one.via else one for one in plan.built]
    return dataclasses.replace(plan, built=built)
