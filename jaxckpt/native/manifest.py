"""The manifest: all that a checkpoint knows, and the checks that it passes before it is trusted.

Its `Table` holds the arrays and how each is cut into pieces. The `Manifest` adds the tree, and the
place and checksums of every piece. Both keep their numbers by column, in NumPy arrays, since with
thousands of leaves Python's work for each would be the whole cost.
"""

import contextlib
import io
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import msgpack
import numpy as np
from xxhash import xxh3_128_digest

from jaxckpt.errors import CheckpointError, CorruptError, UnsupportedError
from jaxckpt.sources.base import Request
from jaxckpt.stores import Store, names
from jaxckpt.text import printable
from jaxckpt.tree.encoding import (
    EncodedTree,
    check_depth,
    decode_specs,
    decode_tree,
    encode_specs,
    naturals,
    pack,
    require,
    unpack,
)
from jaxckpt.tree.foreign import Foreign, decode_foreign, encode_foreign
from jaxckpt.tree.outline import ArraySpec, Grid, Outline

T = TypeVar("T")

NAME = "manifest.msgpack"
_MAGIC = "jaxckpt"
VERSION = 1

_CURE = "Use another copy, or an earlier checkpoint."
_MALFORMED = (
    ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError,
    msgpack.UnpackException,
)  # fmt: skip

BLOCK = 256 << 10
"""A piece is cut into blocks of this size. Each has a checksum, and is compressed by itself."""
CHECKSUM = 16
"""The bytes of one checksum."""
ALIGNMENT = 64
"""Every piece starts at a multiple of this in its file, which is what the CPU backend adopts."""
SMALL = 64 << 10
"""Pieces up to this size are joined before they are written, and are read many at a time."""


# --- The arrays and their pieces ---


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


# --- The manifest ---


class DataFile(NamedTuple):
    """One file of pieces."""

    name: str
    size: int
    reused: bool = False
    """Whether it comes from a base, and so may hold bytes that no piece refers to."""
    leftovers: bytes | None = None
    """The tags of the leaves that those bytes were values of, if they are known."""


class Stamp(NamedTuple):
    """What a run notes in the manifest of a step. Trimming the step changes neither.

    Attributes:
        time: When it was saved, in seconds since 1970, if that is known.
        first_save: The save to which its scores are tied: this one if empty, else the first of
            those that have stored the same weights under this step.
    """

    time: float | None = None
    first_save: str = ""


class Places(NamedTuple):
    """Where some runs of blocks are stored. Each field has one entry for each run."""

    files: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray


@dataclass(frozen=True, eq=False)
class Manifest:
    """A checkpoint's tree, arrays, and the place and checksums of every piece.

    Those are stored by column. Ask `locate` and the methods after it, and leave the columns alone.
    """

    save: str
    """The name of the save that wrote it, which starts the name of each of its files."""
    tree: EncodedTree
    metadata: Any
    """In the form that `encode_value` gives."""
    table: Table
    files: list[DataFile]
    piece_files: np.ndarray
    piece_offsets: np.ndarray
    checksums: bytes
    block_sizes: np.ndarray
    """The stored size of each block. Empty when nothing is compressed."""
    generation: int = 0
    """How many incremental saves, one on the other, have led to it."""
    stamp: Stamp | None = None
    run_rules: Any = None
    """The rules of the run that saved it, as plain data."""
    is_trimmed: bool = False
    """Whether a run has dropped some of its leaves."""
    foreign: Foreign | None = None
    """How it fits templates, if it was converted from another format."""

    @property
    def first_save(self) -> str:
        """The save to which a run ties the scores of these weights."""
        if self.stamp is not None and self.stamp.first_save:
            return self.stamp.first_save
        return self.save

    @cached_property
    def outline(self) -> Outline:
        """The tree and its arrays."""
        return Outline(decode_tree(self.tree, len(self.table.types)), self.table.array_specs())

    @property
    def is_compressed(self) -> bool:
        """Whether any block may be stored in fewer bytes than it has."""
        return len(self.block_sizes) > 0

    @cached_property
    def _block_starts(self) -> np.ndarray:
        return starts(self.block_sizes)

    def locate(
        self,
        pieces: np.ndarray | None = None,
        first: np.ndarray | int = 0,
        stop: np.ndarray | None = None,
    ) -> Places:
        """Return where a run of blocks lies in each of some pieces.

        Args:
            pieces: Their numbers. Left out, all pieces.
            first: The first block of each run, counted from the start of its piece.
            stop: The block after each run. Left out, the runs go to the ends of their pieces.
        """
        table = self.table
        if pieces is None:
            pieces = np.arange(len(self.piece_files))
        sizes = table.piece_sizes[pieces]
        if stop is None:
            stop = block_count(sizes)
        if self.is_compressed:
            opening = table.first_block[pieces]
            begin = self._block_starts[opening + first] - self._block_starts[opening]
            end = self._block_starts[opening + stop] - self._block_starts[opening]
        else:
            begin = first * BLOCK
            end = np.minimum(sizes, stop * BLOCK)
        return Places(self.piece_files[pieces], self.piece_offsets[pieces] + begin, end - begin)

    def blocks_of(self, pieces: np.ndarray) -> np.ndarray:
        """Return the numbers of all the blocks of some pieces, in order."""
        table = self.table
        return ranges(table.first_block[pieces], block_count(table.piece_sizes[pieces]))

    def checksums_of(self, blocks: np.ndarray | slice) -> bytes:
        """Return the checksums of some blocks, joined."""
        return np.frombuffer(self.checksums, f"V{CHECKSUM}")[blocks].tobytes()

    def stored_sizes_of(self, blocks: np.ndarray | slice) -> np.ndarray:
        """Return the bytes that each of some blocks takes, or nothing if none is compressed."""
        return self.block_sizes[blocks] if self.is_compressed else self.block_sizes

    def checksums_by_piece(self) -> list[bytes]:
        """Return the joined checksums of each piece, which stand for its content."""
        return self._checksums_between(self.table.first_block)

    def checksums_by_array(self) -> list[bytes]:
        """Return the same for each array."""
        return self._checksums_between(self.table.first_block[self.table.first_piece])

    def _checksums_between(self, blocks: np.ndarray) -> list[bytes]:
        edges = (blocks * CHECKSUM).tolist()
        return [self.checksums[start:stop] for start, stop in itertools.pairwise(edges)]

    def encode(self) -> bytes:
        """Return the content of the manifest file."""
        fields = {
            "save": self.save,
            **self.tree.as_fields(),
            "metadata": self.metadata,
            **self.table.encode(),
            "files": [(file.name, file.size, file.reused) for file in self.files],
            "piece_files": self.piece_files.astype("<u4").tobytes(),
            "piece_offsets": self.piece_offsets.astype("<u8").tobytes(),
            "checksums": self.checksums,
            "block_sizes": self.block_sizes.astype("<u4").tobytes(),
            "generation": self.generation,
        }
        # The remaining keys are optional, and a reader that does not know one passes over it.
        if any(file.reused for file in self.files):
            fields["leftovers"] = [file.leftovers for file in self.files]
        if self.stamp is not None:
            fields["stamp"] = self.stamp
        if self.run_rules is not None:
            fields["rules"] = self.run_rules
        if self.is_trimmed:
            fields["trimmed"] = True
        if self.foreign is not None:
            fields["foreign"] = encode_foreign(self.foreign)
        return seal(pack(fields))


# --- Its file ---


def seal(body: bytes, version: int = VERSION) -> bytes:
    """Wrap a manifest's body. The checksum covers the version too, as its seed."""
    checksum = xxh3_128_digest(body, seed=version)
    return pack({"magic": _MAGIC, "version": version, "checksum": checksum, "body": body})


def read(store: Store) -> Manifest:
    """Return a folder's manifest, or raise `FileNotFoundError`."""
    return decode(store.get(NAME), f"{store}/{NAME}")


def read_save(store: Store) -> str:
    """Return which save a folder's manifest belongs to, without decoding the rest of it."""
    body = _unseal(store.get(NAME), f"{store}/{NAME}")
    fields = msgpack.Unpacker(io.BytesIO(body), max_buffer_size=len(body) + 1, raw=True)
    with contextlib.suppress(*_MALFORMED):
        for _ in range(fields.read_map_header()):
            if fields.unpack() == b"save":
                return _save_name(fields.unpack().decode())
            fields.skip()
    raise CorruptError(f"{store}/{NAME} is malformed. {_CURE}")


def current_save(store: Store) -> str | None:
    """Return what `read_save` does, or None if there is no manifest."""
    try:
        return read_save(store)
    except FileNotFoundError:
        return None


def save_in(store: Store) -> str | None:
    """Return the name of the save that a folder holds, unless its manifest is absent or damaged."""
    try:
        return current_save(store)
    except CorruptError:
        return None


def decode(data: bytes, where: str) -> Manifest:
    """Return the manifest in a file's content. Nothing in it points outside the checkpoint."""
    return decode_sealed(data, where, lambda fields: _checked(fields, where))


def decode_sealed(data: bytes, where: str, parse: Callable[[Any], T], newest: int = VERSION) -> T:
    """Return what `parse` makes of the plain data that `seal` has wrapped, up to some version."""
    try:
        return parse(unpack(_unseal(data, where, newest)))
    except CheckpointError:
        raise
    except _MALFORMED as error:
        # A `ValueError` says what is wrong. The text of the others means nothing to a user.
        reason = str(error).rstrip(".") if isinstance(error, ValueError) else ""
        reason = reason or "its parts do not fit together"
        raise CorruptError(f"{where} is malformed: {printable(reason)}. {_CURE}") from error


def _unseal(data: bytes, where: str, newest: int = VERSION) -> bytes:
    try:
        envelope = unpack(data)
        magic, version, body = envelope["magic"], envelope["version"], envelope["body"]
        require(magic == _MAGIC and type(version) is int and 0 < version < 2**32, "the header")
        sound = xxh3_128_digest(body, seed=version) == envelope["checksum"]
    except _MALFORMED:
        state = "damaged or cut short" if data else "empty"
        raise CorruptError(f"{where} is {state}, or is not jaxckpt's. {_CURE}") from None
    if not sound:
        newer = f" It claims format version {version}, which is newer." if version > newest else ""
        raise CorruptError(f"{where} is damaged: its checksum does not match.{newer} {_CURE}")
    if version > newest:
        raise UnsupportedError(
            f"{where} has format version {version}, and this jaxckpt reads up to version "
            f"{newest}. Upgrade jaxckpt."
        )
    return body


# --- The checks of what a file says ---


def _save_name(name: str) -> str:
    """Return the name of a save if it is well formed. It becomes a part of file names."""
    require(names.SAVE.fullmatch(name), "the save's name")
    return name


def _checked(fields: dict[str, Any], where: str) -> Manifest:
    """Return the manifest with these fields. Malformed ones raise a builtin error."""
    piece_files = np.frombuffer(fields["piece_files"], "<u4").astype(np.int64)
    offsets = np.frombuffer(fields["piece_offsets"], "<u8").astype(np.int64)
    block_sizes = np.frombuffer(fields["block_sizes"], "<u4").astype(np.int64)
    table = Table.decode(fields, len(piece_files))
    files = _checked_files(fields)
    require(_save_name(fields["save"]) and type(fields["checksums"]) is bytes, "the header")
    require(table.first_piece[-1] == len(piece_files) == len(offsets), "the number of pieces")
    blocks = int(table.first_block[-1])
    require(len(fields["checksums"]) == blocks * CHECKSUM, "the number of checksums")
    require(len(block_sizes) in (0, blocks), "the number of blocks")
    require(((block_sizes > 0) & (block_sizes <= BLOCK)).all(), "a block's size")
    foreign = None
    if "foreign" in fields:
        foreign = decode_foreign(fields["foreign"], len(table.types), where)
    manifest = Manifest(
        save=fields["save"],
        tree=EncodedTree.among(fields),
        metadata=fields["metadata"],
        table=table,
        files=files,
        piece_files=piece_files,
        piece_offsets=offsets,
        checksums=fields["checksums"],
        block_sizes=block_sizes,
        generation=naturals([fields.get("generation", 0)])[0],
        stamp=_stamp(fields.get("stamp")),
        run_rules=fields.get("rules"),
        is_trimmed=fields.get("trimmed") is True,
        foreign=foreign,
    )
    file_sizes = np.array([file.size for file in files], np.int64)
    last_offsets = file_sizes[piece_files] - manifest.locate().lengths
    is_inside = (offsets >= 0) & (offsets <= last_offsets)
    require((is_inside & (offsets % ALIGNMENT == 0)).all(), "an offset")
    if manifest.is_compressed:
        # No block grows. That was checked above for all but the short one that ends each piece.
        last_blocks = block_sizes[table.first_block[1:] - 1]
        require((last_blocks <= (table.piece_sizes - 1) % BLOCK + 1).all(), "a block's size")
    require(all(map(_holds_whole_keys, table.specs)), "a PRNG key's size")
    require(manifest.outline, "the tree")
    check_depth(manifest.tree, where)
    return manifest


def _checked_files(fields: dict[str, Any]) -> list[DataFile]:
    files = [
        DataFile(name, naturals([size])[0], bool(reused)) for name, size, reused in fields["files"]
    ]
    if "leftovers" in fields:
        leftovers = fields["leftovers"]
        require(
            all(tags is None or type(tags) is bytes for tags in leftovers), "a file's leftovers"
        )
        files = [file._replace(leftovers=tags) for file, tags in zip(files, leftovers, strict=True)]
    require(all(names.save_of(file.name) == fields["save"] for file in files), "a file's name")
    return files


def _stamp(stored: Any) -> Stamp | None:
    if stored is None:
        return None
    time, first_save = stored
    require(time is None or (type(time) is float and 0 <= time < 2**36), "its time")
    return Stamp(time, _save_name(first_save) if first_save else first_save)


def _holds_whole_keys(spec: ArraySpec) -> bool:
    if spec.prng is None:
        return True
    try:
        return spec.abstract().dtype.itemsize == spec.shape[-1] * spec.dtype.itemsize
    except UnsupportedError:  # The other leaves can be restored without this generator.
        return True
