"""Incremental saves: find pieces that a base already holds, and link the files that hold them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from xxhash import xxh3_128_digest

from jaxckpt import context
from jaxckpt.errors import CorruptError, NotFoundError
from jaxckpt.formats.native import blocks, manifest, plan, segments
from jaxckpt.formats.native.leftovers import Leftovers
from jaxckpt.formats.native.manifest import DataFile, Manifest
from jaxckpt.formats.native.piece_locations import PieceLocations
from jaxckpt.formats.native.reader import SUSPECTS, NativeSource, suspect
from jaxckpt.formats.native.table import Table, ranges
from jaxckpt.formats.native.writer import MOST_WORKERS, FileNames, blocks_of
from jaxckpt.sources.base import Source
from jaxckpt.stores import Store
from jaxckpt.stores.buffers import padded
from jaxckpt.text import some
from jaxckpt.threads import cores, run_all

_IN_USE = 0.5
"""A file is linked if this much of it is still needed. Otherwise its pieces are written anew."""
_TURNS = 16
"""Each save reads back one of this many shares of what it links, and the next save the next."""


def open_base(store: Store, *, required: bool) -> NativeSource | None:
    """Return the checkpoint to build on, or None if the save must be a full one."""
    try:
        return NativeSource(store)
    except FileNotFoundError:
        if not required:
            return None
        raise NotFoundError(
            f"The base {store} is not a checkpoint in jaxckpt's own format. Leave base out to "
            "save in full."
        ) from None
    except CorruptError:
        context.warn_at_end(f"The base {store} is damaged, so this save is a full one.")
        return None


def link_unchanged(
    source: Source,
    table: Table,
    pieces: np.ndarray,
    base: NativeSource,
    store: Store,
    file_names: FileNames,
) -> list[PieceLocations]:
    """Link the base's files that are sound, still mostly in use, and hold no dropped leaf.

    Returns:
        What those files hold.
    """
    old = base.manifest
    by_file: dict[int, dict[int, int]] = defaultdict(dict)
    for piece, twin in _twins(source, table, pieces, old):
        by_file[int(old.piece_files[twin])][piece] = twin
    needed = {number: _distinct(old, pairs.values()) for number, pairs in by_file.items()}
    leftovers = Leftovers(old, source.outline, context.meeting().count)
    tags = {
        number: leftovers.of_file(number, twins)
        for number, twins in needed.items()
        if padded(old.stored_sizes[twins], blocks.ALIGNMENT).sum()
        >= _IN_USE * old.files[number].size
    }
    worthwhile = {number: needed[number] for number in tags if tags[number] is not None}
    damaged = _damaged_files(base, worthwhile)

    def link(job: tuple[int, str]) -> PieceLocations | None:
        number, name = job
        file, pairs = old.files[number], by_file[number]
        twins = np.array(list(pairs.values()))
        if not store.link(base.store, file.name, name):
            return None
        context.count_written(int(old.table.piece_sizes[twins].sum()))
        return in_linked_file(old, number, name, np.array(list(pairs)), twins, tags[number])

    jobs = [(number, file_names.next()) for number in worthwhile if number not in damaged]
    placements = [placed for placed in run_all(link, jobs, store.writers) if placed is not None]
    # A base's files also go missing when another save replaces it, and that is no damage.
    if damaged and manifest.save_in(base.store) == old.save:
        context.warn_at_end(
            f"The base {base.store} is damaged, and so is every checkpoint that shares "
            f"{some([old.files[number].name for number in sorted(damaged)])} with it. This save "
            "has written those bytes anew."
        )
    return placements


def in_linked_file(
    old: Manifest,
    number: int,
    name: str,
    pieces: np.ndarray,
    twins: np.ndarray,
    leftovers: bytes | None = None,
) -> PieceLocations:
    """Return where some pieces lie, whose `twins` are in a file of `old` that has a new name."""
    by_block = ranges(old.table.first_block[twins], blocks.count(old.table.piece_sizes[twins]))
    return PieceLocations(
        [DataFile(name, old.files[number].size, reused=True, leftovers=leftovers)],
        pieces,
        np.zeros(len(twins), np.int64),
        old.piece_offsets[twins],
        np.frombuffer(old.checksums, f"V{blocks.CHECKSUM}")[by_block].tobytes(),
        old.block_sizes[by_block] if len(old.block_sizes) else old.block_sizes,
    )


def _distinct(old: Manifest, pieces: Iterable[int]) -> np.ndarray:
    """Return one of the pieces at each place in a file."""
    found = np.array(list(pieces))
    return found[np.unique(old.piece_offsets[found], return_index=True)[1]]


def _damaged_files(base: NativeSource, needed: dict[int, np.ndarray]) -> set[int]:
    """Check this save's share of some pieces in each file, and all of any that failed before."""
    old, present = base.manifest, base.store.list()
    sizes = {name: entry.size for name, entry in present.items()}
    cut = {n for n in needed if sizes.get(old.files[n].name) != old.files[n].size}
    pieces = np.concatenate([np.zeros(0, int), *(needed[n] for n in needed if n not in cut)])
    # A piece keeps its place from save to save, and so its turn.
    file_sizes = np.array([file.size for file in old.files], np.int64)[old.piece_files[pieces]]
    turns = (old.generation % _TURNS + old.piece_offsets[pieces] * _TURNS // file_sizes) % _TURNS
    counts = blocks.count(old.table.piece_sizes[pieces])
    firsts, stops = counts * turns // _TURNS, counts * (turns + 1) // _TURNS
    names = [suspect(base.store, old, piece) for piece in pieces] if SUSPECTS else []
    again = [n for n, name in enumerate(names) if name in SUSPECTS]
    firsts[again], stops[again] = 0, counts[again]
    parts = segments.for_blocks(old, pieces, firsts, stops, base.store.read_size)
    failing = base.failing_files(parts)
    SUSPECTS.difference_update(names[n] for n in again if old.piece_files[pieces[n]] not in failing)
    return cut | failing


def _twins(
    source: Source, table: Table, pieces: np.ndarray, old: Manifest
) -> list[tuple[int, int]]:
    """Return each piece whose bytes the base holds, with the base's piece."""
    firsts = old.table.first_block.tolist()
    sums = [old.sums(first, stop) for first, stop in itertools.pairwise(firsts)]
    openings = {piece[: blocks.CHECKSUM] for piece in sums}
    by_sums = {piece: number for number, piece in enumerate(sums)}
    old_types = old.table.types[old.table.arrays_of(np.arange(len(sums)))].tolist()

    def compare(group: slice) -> list[tuple[int, int]]:
        found = []
        arrays = source.borrow(table.requests(pieces[group]))
        for piece, values in zip(pieces[group].tolist(), arrays, strict=True):
            digests = (xxh3_128_digest(block.data) for block in blocks_of(values))
            # A piece that has changed has most likely changed from its first block on.
            if (opening := next(digests)) not in openings:
                continue
            own = opening + b"".join(digests)
            # Among equal pieces, such as zeros, the one in the same place keeps its file in use.
            twin = piece if sums[piece : piece + 1] == [own] else by_sums.get(own)
            if (
                twin is not None
                and old.table.specs[old_types[twin]].dtype.itemsize == values.itemsize
            ):
                found.append((piece, twin))
        context.pulse()
        return found

    source.expect(table.requests(pieces))
    workers = min(MOST_WORKERS, cores())
    groups = plan.files(table.sizes_of(pieces), workers)
    return [pair for found in run_all(compare, groups, workers) for pair in found]
