"""Several sources as one, such as the items of an Orbax step."""

import dataclasses
import itertools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxckpt.errors import CheckpointError
from jaxckpt.sources.base import Damage, Facts, Request, Source
from jaxckpt.tree.outline import Child, Node, Outline, Value, fold, with_children
from jaxckpt.tree.paths import KeyPath, format_path


class JoinedSource(Source):
    """A dict of other sources' trees by name. Like a view, it leaves them open when it is closed.

    Args:
        parts: The sources by name. Their arrays are numbered in this order.
        facts: The facts of the whole. Those about checksums, keys and identity come from the parts.
        always_by_name: Whether a lone part stands in a dict too. If not, its tree is the root.
    """

    def __init__(
        self, parts: Mapping[str, Source], facts: Facts, *, always_by_name: bool = False
    ) -> None:
        self._names = tuple(parts)
        self._parts = tuple(parts.values())
        self._by_name = always_by_name or len(parts) != 1
        lengths = [len(part.outline.arrays) for part in self._parts]
        self._first_arrays = (0, *itertools.accumulate(lengths))
        self.facts = dataclasses.replace(
            facts,
            has_checksums=all(part.facts.has_checksums for part in self._parts),
            keeps_key_types=all(part.facts.keeps_key_types for part in self._parts),
            identity="".join(part.facts.identity for part in self._parts) or facts.identity,
        )
        if self._by_name:
            roots = [self._renumbered(index) for index in range(len(parts))]
            specs = tuple(spec for part in self._parts for spec in part.outline.arrays)
            self.outline = Outline(Node("dict", list(parts), roots), specs)
        else:
            self.outline = self._parts[0].outline

    def _renumbered(self, index: int) -> Child:
        """Return a part's tree, with numbers for its arrays and objects that no other part has."""
        first_array = self._first_arrays[index]

        def on_leaf(leaf: Value | int) -> Value | int:
            return first_array + leaf if type(leaf) is int else leaf

        def on_node(node: Node, children: list[Child]) -> Node:
            if node.identity is None:
                return with_children(node, children)
            identity = node.identity * len(self._parts) + index
            return dataclasses.replace(node, children=children, identity=identity)

        return fold(self._parts[index].outline.root, on_leaf, on_node)

    def _locate(self, array: int) -> tuple[int, int]:
        """Return the index of the part that has an array, and the array's number there."""
        index = bisect_right(self._first_arrays, array) - 1
        return index, array - self._first_arrays[index]

    def _prefix(self, index: int) -> KeyPath:
        """Return the path at which a part's tree stands."""
        return (self._names[index],) if self._by_name else ()

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        by_part: dict[int, dict[int, Request]] = defaultdict(dict)
        for position, (array, region) in enumerate(requests):
            index, number = self._locate(array)
            by_part[index][position] = number, region
        results: list[Any] = [None] * len(requests)
        for index, by_position in by_part.items():
            arrays = self._read_part(index, list(by_position.values()))
            for position, values in zip(by_position, arrays, strict=True):
                results[position] = values
        return results

    def _read_part(self, index: int, requests: list[Request]) -> list[np.ndarray]:
        try:
            return self._parts[index].read(requests)
        except CheckpointError as error:
            prefix = format_path(self._prefix(index))
            error.leaves = tuple("/".join(filter(None, [prefix, leaf])) for leaf in error.leaves)
            # A run marks a step whose piece is damaged, and must not write into Orbax's folder.
            error._piece = None
            raise

    def for_long_use(self) -> Source:
        return self._copy_with(_parts=tuple(part.for_long_use() for part in self._parts))

    def check(self) -> list[Damage]:
        damage = []
        for index, part in enumerate(self._parts):
            for path, file, problem in part.check():
                whole_path = None if path is None else (*self._prefix(index), *path)
                whole_file = f"{self._names[index]}/{file}" if file else ""
                damage.append(Damage(whole_path, whole_file, problem))
        return damage

    def same_values(self, first: int, second: int) -> bool:
        first_index, first_number = self._locate(first)
        second_index, second_number = self._locate(second)
        if first_index == second_index:  # That part may know more than the values show.
            return self._parts[first_index].same_values(first_number, second_number)
        return super().same_values(first, second)

    def unreadable(self) -> dict[int, str]:
        return {
            first_array + number: problem
            for first_array, part in zip(self._first_arrays, self._parts, strict=False)
            for number, problem in part.unreadable().items()
        }
