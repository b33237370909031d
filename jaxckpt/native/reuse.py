"""Incremental saves: find pieces that a base already holds, and link the files that hold them.

A piece of the base that has the same bytes as a new piece is called its twin.

A linked file also brings along bytes that are no longer needed, which are its "leftovers". They may
be earlier values of the new checkpoint's own leaves, and never those of a leaf that it lacks. Each
linked file records whose they are, so that the next save in a chain knows too. It names each leaf
by a "tag", which is a hash of its path and shape.
"""

from collections import defaultdict
from functools import cached_property

import numpy as np
from xxhash import xxh3_64_digest, xxh3_128_digest

from jaxckpt.errors import CorruptError, NotFoundError
from jaxckpt.native import manifest, plan
from jaxckpt.native.manifest import ALIGNMENT, CHECKSUM, DataFile, Manifest, Table, block_count
from jaxckpt.native.read import SUSPECTS, NativeSource, suspect
from jaxckpt.native.segments import for_blocks
from jaxckpt.native.write import MOST_WORKERS, FileNames, PieceLocations, blocks_of
from jaxckpt.runtime import context
from jaxckpt.runtime.threads import cores, run_all
from jaxckpt.sources.base import Source
from jaxckpt.stores import Store
from jaxckpt.stores.buffers import padded
from jaxckpt.text import some
from jaxckpt.tree.encoding import encode_value, pack
from jaxckpt.tree.outline import Node, Outline, walk
from jaxckpt.tree.paths import KeyPath

_IN_USE = 0.5
"""A file is linked if this much of it is still needed. Otherwise its pieces are written anew."""
_TURNS = 16
"""Each save reads back one of this many shares of what it links, and the next save the next."""
_TAG = 8
"""The bytes of one tag."""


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
    places = old.locate()
    twins_by_file: dict[int, dict[int, int]] = defaultdict(dict)
    for piece, twin in _twins(source, table, pieces, old):
        twins_by_file[int(places.files[twin])][piece] = twin

    leftovers = _Leftovers(old, source.outline, context.meeting().count)
    needed: dict[int, np.ndarray] = {}
    tags: dict[int, bytes] = {}
    for number, twin_of in twins_by_file.items():
        twins = np.array(list(twin_of.values()))
        _, one_at_each_place = np.unique(places.offsets[twins], return_index=True)
        twins = twins[one_at_each_place]
        if padded(places.lengths[twins], ALIGNMENT).sum() < _IN_USE * old.files[number].size:
            continue
        file_tags = leftovers.of_file(number, twins)
        if file_tags is not None:
            needed[number] = twins
            tags[number] = file_tags
    damaged = _damaged_files(base, needed)

    def link(job: tuple[int, str]) -> PieceLocations | None:
        number, name = job
        if not store.link(base.store, old.files[number].name, name):
            return None
        new_pieces = np.array(list(twins_by_file[number]))
        twins = np.array(list(twins_by_file[number].values()))
        context.count_written(int(old.table.piece_sizes[twins].sum()))
        return in_linked_file(old, number, name, new_pieces, twins, tags[number])

    jobs = [(number, file_names.next()) for number in needed if number not in damaged]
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
    blocks = old.blocks_of(twins)
    return PieceLocations(
        files=[DataFile(name, old.files[number].size, reused=True, leftovers=leftovers)],
        pieces=pieces,
        piece_files=np.zeros(len(twins), np.int64),
        piece_offsets=old.locate(twins).offsets,
        checksums=old.checksums_of(blocks),
        block_sizes=old.stored_sizes_of(blocks),
    )


def _twins(
    source: Source, table: Table, pieces: np.ndarray, old: Manifest
) -> list[tuple[int, int]]:
    """Return each piece whose bytes the base holds, with the base's piece."""
    old_checksums = old.checksums_by_piece()
    first_checksums = {checksums[:CHECKSUM] for checksums in old_checksums}
    by_checksums = {checksums: piece for piece, checksums in enumerate(old_checksums)}
    old_itemsizes = old.table.itemsizes_of(np.arange(len(old_checksums))).tolist()

    def compare(group: slice) -> list[tuple[int, int]]:
        pairs = []
        arrays = source.borrow(table.requests(pieces[group]))
        for piece, values in zip(pieces[group].tolist(), arrays, strict=True):
            digests = (xxh3_128_digest(block.data) for block in blocks_of(values))
            # A piece that has changed has most likely changed from its first block on.
            first = next(digests)
            if first not in first_checksums:
                continue
            checksums = first + b"".join(digests)
            # Among equal pieces, such as zeros, the one in the same place keeps its file in use.
            is_unchanged = piece < len(old_checksums) and old_checksums[piece] == checksums
            twin = piece if is_unchanged else by_checksums.get(checksums)
            # A compressed block can be read only with the size of element that it was split by.
            if twin is not None and old_itemsizes[twin] == values.itemsize:
                pairs.append((piece, twin))
        context.pulse()
        return pairs

    source.expect(table.requests(pieces))
    workers = min(MOST_WORKERS, cores())
    groups = plan.files(table.sizes_of(pieces), workers)
    return [pair for pairs in run_all(compare, groups, workers) for pair in pairs]


def _damaged_files(base: NativeSource, needed: dict[int, np.ndarray]) -> set[int]:
    """Check this save's share of the needed pieces in each file, and return the files that fail.

    To read back all that is linked would cost as much as a full save. So each save of a chain reads
    another share of it, and the whole of each piece that has failed in this process before.
    """
    old = base.manifest
    sizes = {name: entry.size for name, entry in base.store.list().items()}
    cut = {file for file in needed if sizes.get(old.files[file].name) != old.files[file].size}
    pieces = np.concatenate(
        [np.zeros(0, int), *(needed[file] for file in needed if file not in cut)]
    )
    files, offsets, _ = old.locate(pieces)
    # A piece of few blocks has some in only a few turns. Its place in its file, which stays the
    # same from save to save, spreads those turns over the chain.
    file_sizes = np.array([file.size for file in old.files], np.int64)[files]
    turns = (old.generation % _TURNS + offsets * _TURNS // file_sizes) % _TURNS
    counts = block_count(old.table.piece_sizes[pieces])
    firsts = counts * turns // _TURNS
    stops = counts * (turns + 1) // _TURNS

    names = [suspect(base.store, old, piece) for piece in pieces] if SUSPECTS else []
    failed_before = [position for position, name in enumerate(names) if name in SUSPECTS]
    firsts[failed_before] = 0
    stops[failed_before] = counts[failed_before]
    segments = for_blocks(old, pieces, firsts, stops, base.store.read_size)
    failing = base.failing_files(segments)
    SUSPECTS.difference_update(
        names[position] for position in failed_before if files[position] not in failing
    )
    return cut | failing


# --- Leftovers ---


class _Leftovers:
    """Finds whose leftovers each file of a base holds, and so whether a new tree may link it.

    Args:
        base: The manifest of the base.
        new: The tree that is being saved.
        processes: How many processes save it.
    """

    def __init__(self, base: Manifest, new: Outline, processes: int) -> None:
        self._base = base
        self._places = base.locate()
        self._new = new
        self._processes = processes

    def of_file(self, number: int, needed: np.ndarray) -> bytes | None:
        """Return the tags of a file's leftovers, joined, if only some of its pieces are `needed`.

        None means that the file must not be linked: the new tree lacks one of those leaves, or the
        base does not record whose leftovers it took over.
        """
        base = self._base
        file = base.files[number]
        earlier = file.leftovers if file.reused else b""
        if earlier is None:
            return None
        tags = {earlier[start : start + _TAG] for start in range(0, len(earlier), _TAG)}
        files, offsets, _ = self._places
        pieces = np.flatnonzero(files == number)
        # Equal pieces may be stored once, so it is the place that tells whether bytes are needed.
        unneeded = pieces[~np.isin(offsets[pieces], offsets[needed])]
        for array in set(base.table.arrays_of(unneeded).tolist()):
            tags |= self._base_tags[array]
        # Most files have no leftovers, and then the new tree's tags are never computed.
        if tags and not tags <= self._new_tags:
            return None
        return b"".join(sorted(tags))

    @cached_property
    def _base_tags(self) -> dict[int, set[bytes]]:
        return _tags(self._base.outline, self._processes)

    @cached_property
    def _new_tags(self) -> set[bytes]:
        return set().union(*_tags(self._new, self._processes).values())


def _tags(outline: Outline, processes: int) -> dict[int, set[bytes]]:
    """Return the tags of each array: one for each of its paths.

    The shape is part of a tag, so that the rows which were cut off an array count as dropped.

    A process sees only its own value of a `PerProcess`, under the key 0. So that key stands for
    every process that is still in the job.
    """
    tags = defaultdict(set)
    per_process: KeyPath | None = None  # The path of the `PerProcess` that the walk is inside.
    for path, child in walk(outline.root):
        if per_process is not None and path[: len(per_process)] != per_process:
            per_process = None
        if isinstance(child, Node) and child.kind == "per_process":
            per_process = path
        elif isinstance(child, int):
            keys = list(path)
            if per_process is not None and keys[len(per_process)] in range(processes):
                keys[len(per_process)] = 0
            described = [encode_value(keys), outline.arrays[child].shape]
            tags[child].add(xxh3_64_digest(pack(described)))
    return tags
