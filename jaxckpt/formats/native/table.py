"""The arrays of a checkpoint and how each is cut into pieces, by column."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxckpt.sources.base import Request
from jaxckpt.tree.encoding import decode_specs, encode_specs, naturals, require
from jaxckpt.tree.outline import ArraySpec
from jaxckpt.tree.regions import Grid

BLOCK = 256 << 10
"""A piece is cut into blocks of this size. Each has a checksum, and is compressed by itself."""
CHECKSUM = 16
"""The bytes of one checksum."""
ALIGNMENT = 64
"""Every piece starts at a multiple of this in its file, which is what the CPU backend adopts."""
SMALL = 64 << 10
"""Pieces up to this size are joined before they are written, and are read many at a time."""


def block_count(nbytes: Any) -> Any:
    """Return how many blocks hold a size, or each of an array of sizes."""
    return -(-nbytes // BLOCK)


def starts(counts: np.ndarray) -> np.ndarray:
    """Return where each of some runs starts, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return several ranges of integers, joined: firsts 3 and 9, counts 2 and 1 give 3, 4, 9."""
    edges = starts(counts)
    return np.repeat(firsts - edges[:-1], counts) + np.arange(edges[-1])


@dataclass(frozen=True, eq=False)
class Table:
    """The arrays of a checkpoint, and how each is cut into pieces.

    Arrays that are alike share a type, which is a spec and a grid. The cells of the grid are the
    pieces. A model has thousands of arrays but few types, so all else can be worked out by NumPy.

    Pieces are numbered through all arrays in order, and blocks through all pieces. An array of no
    bytes has no pieces.
    """

    specs: list[ArraySpec]
    grids: list[Grid]
    types: np.ndarray
    """The type of each array."""

    @cached_property
    def pieces_of_type(self) -> np.ndarray:
        """How many pieces an array of each type has."""
        pairs = zip(self.specs, self.grids, strict=True)
        counts = [len(grid) if spec.nbytes else 0 for spec, grid in pairs]
        return np.array(counts, np.int64)

    @cached_property
    def first_piece(self) -> np.ndarray:
        """The first piece of each array, and then the number of pieces."""
        return starts(self.pieces_of_type[self.types])

    @cached_property
    def _cell_sizes(self) -> np.ndarray:
        """The bytes of each cell of each type's grid, joined."""
        pairs = zip(self.specs, self.grids, strict=True)
        sizes = [grid.volumes() * spec.dtype.itemsize for spec, grid in pairs if spec.nbytes]
        return np.concatenate([np.zeros(0, np.int64), *sizes])

    @cached_property
    def piece_sizes(self) -> np.ndarray:
        """The bytes of each piece, before any compression."""
        firsts = starts(self.pieces_of_type)[self.types]
        return self._cell_sizes[ranges(firsts, self.pieces_of_type[self.types])]

    @cached_property
    def first_block(self) -> np.ndarray:
        """The first block of each piece, and then the number of blocks."""
        return starts(block_count(self.piece_sizes))

    def arrays_of(self, pieces: Any) -> Any:
        """Return the array to which each piece belongs."""
        return np.searchsorted(self.first_piece, pieces, side="right") - 1

    def sizes_of(self, pieces: np.ndarray) -> np.ndarray:
        """Return the bytes of some pieces, without working out those of all."""
        arrays = self.arrays_of(pieces)
        firsts = starts(self.pieces_of_type)[self.types[arrays]]
        return self._cell_sizes[firsts + pieces - self.first_piece[arrays]]

    def requests(self, pieces: np.ndarray) -> list[Request]:
        """Return what to ask of a source for some pieces."""
        arrays = self.arrays_of(pieces)
        requests: list[Request] = list(zip(arrays.tolist(), itertools.repeat(None)))
        is_part_of_array = self.pieces_of_type[self.types[arrays]] > 1
        for position in np.flatnonzero(is_part_of_array).tolist():
            array = requests[position][0]
            cell = int(pieces[position] - self.first_piece[array])
            requests[position] = array, self.grids[self.types[array]].region(cell)
        return requests

    def pieces_of(self, arrays: np.ndarray) -> np.ndarray:
        """Return all the pieces of some arrays, in order."""
        return ranges(self.first_piece[arrays], self.pieces_of_type[self.types[arrays]])

    def itemsizes_of(self, pieces: np.ndarray) -> np.ndarray:
        """Return the size of an element in each of some pieces."""
        by_type = np.array([spec.dtype.itemsize for spec in self.specs], np.int64)
        return by_type[self.types[self.arrays_of(pieces)]]

    def array_specs(self) -> list[ArraySpec]:
        """Return the spec of each array."""
        return [self.specs[number] for number in self.types.tolist()]

    def part(self, arrays: slice | np.ndarray) -> "Table":
        """Return the table of some of the arrays."""
        used, types = np.unique(self.types[arrays], return_inverse=True)
        return Table([self.specs[i] for i in used], [self.grids[i] for i in used], types)

    @classmethod
    def joined(cls, tables: Sequence["Table"]) -> "Table":
        """Return the table of all the arrays of several, in order."""
        numbers: dict[tuple[ArraySpec, Grid], int] = {}
        types = []
        for table in tables:
            pairs = zip(table.specs, table.grids, strict=True)
            new = [numbers.setdefault(pair, len(numbers)) for pair in pairs]
            types.append(np.array(new, np.int64)[table.types])
        specs = [spec for spec, _ in numbers]
        grids = [grid for _, grid in numbers]
        return cls(specs, grids, np.concatenate(types))

    def encode(self) -> dict[str, Any]:
        """Return the manifest's fields `types`, `meshes` and `arrays`."""
        data = encode_specs(self.specs)
        for entry, grid in zip(data["types"], self.grids, strict=True):
            entry["cuts"] = grid.cuts
        return data | {"arrays": self.types.astype("<u4").tobytes()}

    @classmethod
    def decode(cls, data: dict[str, Any], most_pieces: int = 2**40) -> "Table":
        """Return the table of `encode`. Malformed data raises a builtin error."""
        specs = decode_specs(data)
        grids = [Grid(tuple(map(naturals, entry["cuts"]))) for entry in data["types"]]
        for spec, grid in zip(specs, grids, strict=True):
            for cuts, length in zip(grid.cuts, spec.shape, strict=True):
                rising = not spec.nbytes or all(a < b for a, b in itertools.pairwise(cuts))
                require(len(cuts) > 1 and cuts[0] == 0 and cuts[-1] == length and rising, "a cut")
        types = np.frombuffer(data["arrays"], "<u4").astype(np.int64)
        require(not len(types) or types.max() < len(specs), "an array's type")
        pieces = 0
        nbytes = 0
        uses = np.bincount(types, minlength=len(specs)).tolist()
        for spec, grid, used in zip(specs, grids, uses, strict=True):
            if spec.nbytes:
                # The sizes of a type's cells are worked out even if no array has that type.
                pieces += math.prod(grid.counts) * max(1, used)
                nbytes += spec.nbytes * used
        require(pieces <= most_pieces, "the number of pieces")
        require(nbytes < 2**62, "a size")
        return cls(specs, grids, types)
