"""Several sources as one, such as the items of an Orbax step."""

import dataclasses
import itertools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxckpt.errors import CheckpointError
from jaxckpt.sources.base import Damage, Request, Source
from jaxckpt.tree.outline import Child, Node, Outline, fold, with_children
from jaxckpt.tree.paths import KeyPath, format_path


class JoinedSource(Source):
    """A dict of other sources' trees by name. If there is only one, it may be that tree itself."""

    def __init__(self, format: str, location: object, parts: Mapping[str, Source]) -> None:
        self.format, self.locations, self.metadata = format, [str(location)], {}
        self.set_parts(parts, by_name=len(parts) != 1)

    def set_parts(self, parts: Mapping[str, Source], *, by_name: bool) -> None:
        """Take some sources as the content."""
        self._names, self._parts, self._by_name = list(parts), list(parts.values()), by_name
        outlines = [part.outline for part in self._parts]
        self._starts = [0, *itertools.accumulate(len(one.arrays) for one in outlines)]
        self.has_checksums = all(part.has_checksums for part in self._parts)
        self.keeps_key_types = all(part.keeps_key_types for part in self._parts)
        self.identity = "".join(part.identity for part in self._parts)
        if by_name:
            roots = [self._renumbered(place) for place in range(len(outlines))]
            specs = [spec for outline in outlines for spec in outline.arrays]
            self.outline = Outline(Node("dict", self._names, roots), specs)
        else:
            (self.outline,) = outlines

    def _renumbered(self, place: int) -> Child:
        """Return a part's tree, with numbers for its arrays and objects that no other part has."""

        def on_node(node: Node, children: list[Child]) -> Node:
            if node.identity is None:
                return with_children(node, children)
            identity = node.identity * len(self._parts) + place
            return dataclasses.replace(node, children=children, identity=identity)

        root, start = self._parts[place].outline.root, self._starts[place]
        return fold(root, lambda leaf: leaf + start if type(leaf) is int else leaf, on_node)

    def _find(self, array: int) -> tuple[int, int]:
        """Return which part has an array, and its number there."""
        place = bisect_right(self._starts, array) - 1
        return place, array - self._starts[place]

    def _prefix(self, place: int) -> KeyPath:
        return (self._names[place],) if self._by_name else ()

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        by_part: dict[int, dict[int, Request]] = defaultdict(dict)
        for position, (array, region) in enumerate(requests):
            place, number = self._find(array)
            by_part[place][position] = number, region
        results: list[Any] = [None] * len(requests)
        for place, own in by_part.items():
            try:
                found = self._parts[place].read(list(own.values()))
            except CheckpointError as error:
                prefix = format_path(self._prefix(place))
                error.leaves = tuple("/".join(filter(None, [prefix, one])) for one in error.leaves)
                error._piece = None  # A run would mark the damage in a folder that is not its own.
                raise
            for position, values in zip(own, found, strict=True):
                results[position] = values
        return results

    def check(self) -> list[Damage]:
        return [
            Damage(
                None if path is None else (*self._prefix(place), *path),
                file and f"{self._names[place]}/{file}",
                problem,
            )
            for place, part in enumerate(self._parts)
            for path, file, problem in part.check()
        ]

    def same_values(self, first: int, second: int) -> bool:
        (place, a), (other, b) = self._find(first), self._find(second)
        if place == other:
            return self._parts[place].same_values(a, b)
        return super().same_values(first, second)

    def unreadable(self) -> dict[int, str]:
        return {
            start + number: problem
            for start, part in zip(self._starts, self._parts, strict=False)
            for number, problem in part.unreadable().items()
        }

    def close(self) -> None:
        for part in self._parts:
            part.close()
