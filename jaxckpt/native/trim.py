"""Rewrite a checkpoint in its own folder with only some of its arrays, in no more room."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxckpt.native import plan
from jaxckpt.native.manifest import Manifest, Stamp
from jaxckpt.native.read import NativeSource
from jaxckpt.native.reuse import in_linked_file
from jaxckpt.native.write import FileNames, PieceLocations, write_pieces
from jaxckpt.sources.views import TransformedSource
from jaxckpt.tree.encoding import encode_tree
from jaxckpt.tree.outline import leaves
from jaxckpt.tree.paths import label


class Trimmed(NamedTuple):
    """A checkpoint that has been written anew, and what its shared files have prevented.

    Attributes:
        manifest: The new manifest.
        remaining: The leaves that were dropped, but whose bytes remain in shared files.
        unconverted: The size of the shared files that are not stored as `compress` has asked.
    """

    manifest: Manifest
    remaining: list[str]
    unconverted: int


def write_trimmed(
    source: NativeSource, kept: TransformedSource, save: str, compress: bool | None
) -> Trimmed:
    """Write a selection of a checkpoint into its own folder. The caller commits it.

    Its arrays are cut into the same pieces. So a file that another checkpoint links can stay as it
    is, where writing its pieces anew would take more room. The rest is compressed if `compress`
    says so, or with None if the checkpoint was.
    """
    store = source.store
    old = source.manifest
    arrays = np.array(kept.source_arrays, np.int64)
    table = old.table.part(arrays)
    old_pieces = old.table.pieces_of(arrays)
    old_files, _, stored_sizes = old.locate()
    file_names = FileNames(save, 0)

    listed = store.list()
    linked: list[PieceLocations] = []
    shared_files = []
    for number, file in enumerate(old.files):
        pieces = np.flatnonzero(old_files[old_pieces] == number)
        if len(pieces) and file.name in listed and listed[file.name].links > 1:
            for group in plan.files(table.piece_sizes[pieces], 1):
                kept.read(table.requests(pieces[group]))  # This raises if they are damaged.
            name = file_names.next()
            if store.link(store, file.name, name):
                linked.append(in_linked_file(old, number, name, pieces, old_pieces[pieces]))
                shared_files.append(number)
    rest = np.flatnonzero(~np.isin(old_files[old_pieces], shared_files))
    compresses = old.is_compressed if compress is None else compress
    written = write_pieces(kept, table, rest, store, file_names, compress=compresses)

    placed = PieceLocations.joined(linked + written, table)
    has_fewer_leaves = len(leaves(kept.outline.root)) < len(leaves(source.outline.root))
    new = dataclasses.replace(
        placed.manifest(save, encode_tree(kept.outline.root), old.metadata, table),
        generation=old.generation,
        run_rules=old.run_rules,
        foreign=kept.foreign(),
        stamp=Stamp(old.stamp.time if old.stamp else None, old.first_save),
        is_trimmed=old.is_trimmed or has_fewer_leaves,
    )
    in_shared_files = old.table.arrays_of(np.flatnonzero(np.isin(old_files, shared_files)))
    remaining = sorted(set(in_shared_files.tolist()) - set(arrays.tolist()))
    paths = source.outline.array_paths()
    unconverted = 0
    if compress is not None:
        compressed_files = set(old_files[stored_sizes < old.table.piece_sizes].tolist())
        for number in shared_files:
            if (number in compressed_files) != compress:
                unconverted += old.files[number].size
    return Trimmed(new, [label(paths[array]) for array in remaining], unconverted)
