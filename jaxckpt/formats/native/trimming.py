"""Rewrite a checkpoint in its own folder with only some of its arrays, in no more room."""

import dataclasses
import itertools
import time

import numpy as np

from jaxckpt.formats.native import plan
from jaxckpt.formats.native.commit import Commit
from jaxckpt.formats.native.manifest import Stamp
from jaxckpt.formats.native.piece_locations import PieceLocations
from jaxckpt.formats.native.reader import NativeSource
from jaxckpt.formats.native.reuse import in_linked_file
from jaxckpt.formats.native.table import Table, ranges
from jaxckpt.formats.native.writer import write_pieces
from jaxckpt.log import log_done
from jaxckpt.progress import Advance
from jaxckpt.sources.transformed import TransformedSource
from jaxckpt.stores import names
from jaxckpt.tree.encoding import encode_tree
from jaxckpt.tree.outline import leaves
from jaxckpt.tree.paths import label


def trim(
    source: NativeSource, kept: TransformedSource, commit: Commit, advance: Advance
) -> list[str]:
    """Replace a checkpoint by a selection of itself.

    Its arrays are cut into the same pieces. So a file that another checkpoint links can stay as it
    is, where writing its pieces anew would take more room.

    Returns:
        The leaves that were dropped, and whose bytes remain in such files.
    """
    started, store, old = time.monotonic(), source.store, source.manifest
    arrays = np.array(kept.source_arrays, np.int64)
    used, types = np.unique(old.table.types[arrays], return_inverse=True)
    table = Table([old.table.specs[n] for n in used], [old.table.grids[n] for n in used], types)
    old_pieces = ranges(old.table.first_piece[arrays], np.diff(old.table.first_piece)[arrays])
    counter = itertools.count()

    def new_name() -> str:
        return names.data_file(commit.save, 0, next(counter))

    try:
        commit.begin()
        listed, linked, shared = store.list(), list[PieceLocations](), []
        for number, file in enumerate(old.files):
            pieces = np.flatnonzero(old.piece_files[old_pieces] == number)
            if len(pieces) and file.name in listed and listed[file.name].links > 1:
                for group in plan.files(table.piece_sizes[pieces], 1):  # Damage is raised.
                    kept.read(table.requests(pieces[group]), advance)
                if store.link(store, file.name, name := new_name()):
                    linked.append(in_linked_file(old, number, name, pieces, old_pieces[pieces]))
                    shared.append(number)
        rest = np.flatnonzero(~np.isin(old.piece_files[old_pieces], shared))
        compress = bool(len(old.block_sizes))
        written = write_pieces(kept, table, rest, store, new_name, compress, advance)
        placed = PieceLocations.joined(linked + written, table)
        new = placed.manifest(commit.save, encode_tree(kept.outline.root), old.metadata, table)
        stamp = Stamp(old.stamp.time if old.stamp else None, old.first_save)
        new = dataclasses.replace(new, generation=old.generation, run_rules=old.run_rules)
        new = dataclasses.replace(new, foreign=kept.foreign())
        has_fewer = len(leaves(kept.outline.root)) < len(leaves(source.outline.root))
        commit.publish(
            dataclasses.replace(new, stamp=stamp, is_trimmed=old.is_trimmed or has_fewer)
        )
    except BaseException:
        commit.abort()
        raise
    log_done("Saved", store, int(table.piece_sizes.sum()), started)
    remaining = set(old.table.arrays_of(np.flatnonzero(np.isin(old.piece_files, shared))).tolist())
    paths = source.outline.array_paths()
    return [label(paths[array]) for array in sorted(remaining - set(arrays.tolist()))]
