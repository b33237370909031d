"""Some of a checkpoint's pieces, as one host keeps them, read with all the checks of a whole one.

A `Description` is what a manifest says before anything is written. With the `PieceLocations` of
what one process wrote, it makes a manifest in which the other pieces have no place.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

import numpy as np

from jaxckpt.errors import CorruptError
from jaxckpt.native import read
from jaxckpt.native.manifest import CHECKSUM, Manifest, Table
from jaxckpt.native.plan import SavePlan
from jaxckpt.native.read import Fault, NativeSource
from jaxckpt.native.segments import for_blocks
from jaxckpt.native.write import PieceLocations
from jaxckpt.sources.base import Damage, Request
from jaxckpt.stores import Store
from jaxckpt.text import printable
from jaxckpt.tree.encoding import EncodedTree, decode_tree, pack, require, unpack
from jaxckpt.tree.outline import Child
from jaxckpt.tree.paths import label


@dataclass(frozen=True, eq=False)
class Description:
    """A state without its bytes, as one process sees it.

    Attributes:
        metadata: In the form that `encode_value` gives.
        shared: How many arrays, from the first, stand outside every `PerProcess`.
    """

    tree: EncodedTree
    metadata: object
    table: Table
    shared: int

    @classmethod
    def of(cls, plan: SavePlan) -> "Description":
        """Return that of a save."""
        return cls(plan.tree, plan.metadata, plan.table, plan.shared)

    @cached_property
    def root(self) -> Child:
        """The tree."""
        return decode_tree(self.tree, len(self.table.types))

    def encode(self) -> bytes:
        """Return it as bytes."""
        fields = {"metadata": self.metadata, "shared": self.shared}
        return pack(fields | self.tree.as_fields() | self.table.encode())

    @classmethod
    def decode(cls, data: bytes) -> "Description":
        """Return the description of `encode`. Malformed data raises a builtin error."""
        fields = unpack(data)
        table = Table.decode(fields)
        require(0 <= fields["shared"] <= len(table.types), "the number of arrays")
        return cls(EncodedTree.among(fields), fields["metadata"], table, fields["shared"])


class PartSource(NativeSource):
    """The pieces of a checkpoint that lie in one folder. A request must touch no other piece.

    A piece that cannot be read is a `CorruptError`, whose `_local_pieces` has all that have failed.

    Args:
        placed: Where they lie. Each piece is listed at most once.
    """

    def __init__(self, store: Store, description: Description, placed: PieceLocations) -> None:
        super().__init__(store, _manifest_with_gaps(description, placed))
        self._placed = placed

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        # A whole checkpoint reads all of a small array, and here some of that may be absent.
        try:
            return self._read(requests)
        except OSError as error:
            if not str(error.filename).startswith(self.store.location):  # It is another host's.
                raise
            raise CorruptError(
                f"{self.store} cannot be read: {error}.", _local_pieces=self._placed.pieces.tolist()
            ) from error

    def _check_declared_sizes(self, requests: Sequence[Request]) -> None:
        """Nothing is checked, since only their owner can have written these files."""

    def _raise(self, fault: Fault) -> NoReturn:
        placed = self._placed
        pieces = fault.pieces
        if not pieces or fault.problem == read.MISSING:
            pieces = placed.pieces[placed.piece_files == fault.file].tolist()
        path, file, problem = self._named([Fault(fault.file, pieces[:1], fault.problem)])[0]
        leaf = "a leaf" if path is None else printable(label(path))
        raise CorruptError(
            f"{self.store} is damaged: {file}, where it holds {leaf}, {problem}.",
            _local_pieces=pieces,
        )

    def check(self) -> list[Damage]:
        pieces = self._placed.pieces
        stops = np.diff(self.manifest.table.first_block)[pieces]
        firsts = np.zeros_like(pieces)
        segments = for_blocks(self.manifest, pieces, firsts, stops, self.store.read_size)
        faults: list[Fault] = []
        self._run(segments, faults.append)
        return self._named(faults)


def _manifest_with_gaps(description: Description, placed: PieceLocations) -> Manifest:
    table = description.table
    files = np.zeros(table.first_piece[-1], np.int64)
    offsets = np.zeros_like(files)
    files[placed.pieces] = placed.piece_files
    offsets[placed.pieces] = placed.piece_offsets
    without_checksums = Manifest(
        save="",
        tree=description.tree,
        metadata=description.metadata,
        table=table,
        files=placed.files,
        piece_files=files,
        piece_offsets=offsets,
        checksums=b"",
        block_sizes=np.zeros(0, np.int64),
    )
    checksums = np.zeros(table.first_block[-1], f"V{CHECKSUM}")
    blocks = without_checksums.blocks_of(placed.pieces)
    checksums[blocks] = np.frombuffer(placed.checksums, f"V{CHECKSUM}")
    return dataclasses.replace(without_checksums, checksums=checksums.tobytes())
