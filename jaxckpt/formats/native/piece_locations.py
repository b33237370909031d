"""What one process wrote, and how process 0 makes one manifest of everyone's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxckpt.formats.native.manifest import DataFile, Manifest
from jaxckpt.formats.native.table import (
    BLOCK,
    CHECKSUM,
    Table,
    block_count,
    ranges,
    starts,
)
from jaxckpt.tree.encoding import EncodedTree


@dataclass(frozen=True, eq=False)
class PieceLocations:
    """Some pieces and where they lie: the part of a manifest that one process has written.

    Attributes:
        files: The files that hold them.
        pieces: The number of each.
        piece_files: For each, the position of its file in `files`.
        piece_offsets: Where each starts in that file.
        checksums: Those of their blocks, joined.
        block_sizes: The stored size of each block. Empty when none is compressed.
    """

    files: list[DataFile]
    pieces: np.ndarray
    piece_files: np.ndarray
    piece_offsets: np.ndarray
    checksums: bytes
    block_sizes: np.ndarray

    def encode(self) -> list[Any]:
        """Return these as plain data, for the way to process 0."""
        return [
            self.files,
            self.checksums,
            self.pieces.astype("<u8").tobytes(),
            self.piece_files.astype("<u4").tobytes(),
            self.piece_offsets.astype("<u8").tobytes(),
            self.block_sizes.astype("<u4").tobytes(),
        ]

    @classmethod
    def decode(cls, data: list[Any]) -> "PieceLocations":
        """Return the locations of `encode`."""
        files, checksums, pieces, piece_files, piece_offsets, block_sizes = data
        return cls(
            files=[DataFile(*file) for file in files],
            pieces=np.frombuffer(pieces, "<u8").astype(np.int64),
            piece_files=np.frombuffer(piece_files, "<u4").astype(np.int64),
            piece_offsets=np.frombuffer(piece_offsets, "<u8").astype(np.int64),
            checksums=checksums,
            block_sizes=np.frombuffer(block_sizes, "<u4").astype(np.int64),
        )

    @classmethod
    def joined(cls, groups: Sequence["PieceLocations"], table: Table) -> "PieceLocations":
        """Return the locations of several groups of pieces as one."""
        files: list[DataFile] = []
        numbers = []
        for placed in groups:
            numbers.append(placed.piece_files + len(files))
            files += placed.files
        sizes = []
        if any(len(placed.block_sizes) for placed in groups):
            sizes = [
                placed.block_sizes if len(placed.block_sizes) else _raw_sizes(table, placed.pieces)
                for placed in groups
            ]
        return cls(
            files,
            _column([placed.pieces for placed in groups]),
            _column(numbers),
            _column([placed.piece_offsets for placed in groups]),
            b"".join(placed.checksums for placed in groups),
            _column(sizes),
        )

    def manifest(self, save: str, tree: EncodedTree, metadata: Any, table: Table) -> Manifest:
        """Return the manifest, given that these are all the pieces of a table."""
        order = np.argsort(self.pieces, kind="stable")
        if not np.array_equal(self.pieces[order], np.arange(table.first_piece[-1])):
            raise AssertionError("the processes did not write each piece exactly once")
        # The blocks are listed in the order in which they were written, and must be put in that
        # of the pieces.
        counts = block_count(table.piece_sizes)
        first_blocks = starts(counts[self.pieces])[:-1]
        blocks = ranges(first_blocks[order], counts)
        return Manifest(
            save=save,
            tree=tree,
            metadata=metadata,
            table=table,
            files=self.files,
            piece_files=self.piece_files[order],
            piece_offsets=self.piece_offsets[order],
            checksums=np.frombuffer(self.checksums, f"V{CHECKSUM}")[blocks].tobytes(),
            block_sizes=self.block_sizes[blocks] if len(self.block_sizes) else self.block_sizes,
        )


def _column(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int64), *parts])


def _raw_sizes(table: Table, pieces: np.ndarray) -> np.ndarray:
    """Return the size of each block of some pieces that are not compressed."""
    nbytes = table.sizes_of(pieces)
    counts = block_count(nbytes)
    sizes = np.full(counts.sum(), BLOCK)
    sizes[np.cumsum(counts) - 1] = (nbytes - 1) % BLOCK + 1
    return sizes
