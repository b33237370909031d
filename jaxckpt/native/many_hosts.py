"""What a save on many hosts adds: proof that they share the folder, and joining their reports.

A network file system may be slow to show one host what another has written, so the proof waits.

Each process numbers the arrays inside a `PerProcess` after the shared ones, as if it were alone. In
the checkpoint they follow each other, process by process.
"""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxckpt.errors import CheckpointError
from jaxckpt.hosts.meeting import TIMEOUT
from jaxckpt.native.manifest import Table
from jaxckpt.native.write import PieceLocations
from jaxckpt.runtime import context
from jaxckpt.sources.fingerprints import sort_key
from jaxckpt.stores import Store
from jaxckpt.tree.encoding import EncodedTree, decode_tree, encode_tree
from jaxckpt.tree.outline import Child, Node, fold, walk, with_children

_VISIBLE_WITHIN = 75.0
"""By default, NFS remembers for up to 60 seconds that a name was absent."""


def becomes_visible(store: Store, name: str) -> bool:
    """Tell whether a file that process 0 sees shows here in time."""
    deadline = time.monotonic() + min(_VISIBLE_WITHIN, TIMEOUT.value)
    while True:
        with contextlib.suppress(FileNotFoundError):
            store.get(name)
            return True
        if time.monotonic() > deadline:
            return False
        context.pulse()
        time.sleep(0.1)
        store.refresh()


def check_shared_folder(store: Store, marker: str) -> None:
    """Wait until this host sees a file that process 0 has written."""
    meeting = context.meeting()
    if not becomes_visible(store, marker):
        raise CheckpointError(
            f"The hosts do not share {store}: process {meeting.index} cannot see a file that "
            "process 0 wrote there. Save to a shared file system or an object store, with the "
            "same path on every process."
        )


def report(placed: PieceLocations, table: Table, shared: int, root: Child) -> list[Any]:
    """Return what one process tells process 0 once its files are durable.

    That is where its pieces lie, and the arrays and values of its own in each `PerProcess`.
    """
    return [placed.encode(), *own_values(table, shared, root)]


def own_values(table: Table, shared: int, root: Child) -> list[Any]:
    """Return the arrays and values that one process has in each `PerProcess`, as plain data."""
    values = [child for node in _per_process_nodes(root) for child in node.children]
    own_tree = encode_tree(Node("list", range(len(values)), values))
    return [table.part(slice(shared, None)).encode(), own_tree]


def has_own_values(root: Child) -> bool:
    """Tell whether a tree has a `PerProcess`."""
    return bool(_per_process_nodes(root))


def merged(
    reports: Sequence[list[Any]], table: Table, shared: int, root: Child
) -> tuple[PieceLocations, Table, EncodedTree]:
    """Return the pieces, arrays and tree of the whole checkpoint, from every process's report."""
    whole_table, whole_tree, shifts = joined([own for _, *own in reports], table, shared, root)
    shared_pieces = int(table.first_piece[shared])
    placements = []
    for (encoded, *_), shift in zip(reports, shifts, strict=True):
        placed = PieceLocations.decode(encoded)
        pieces = in_whole(placed.pieces, shared_pieces, shift)
        placements.append(dataclasses.replace(placed, pieces=pieces))
    return PieceLocations.joined(placements, whole_table), whole_table, whole_tree


def joined(
    values: Sequence[list[Any]], table: Table, shared: int, root: Child
) -> tuple[Table, EncodedTree, list[int]]:
    """Return the arrays and tree of the whole checkpoint, from every process's `own_values`.

    With them comes, for each process, how far the numbers of its own pieces move up.
    """
    tables = [table.part(slice(shared))]
    values_by_process = []
    shifts = []
    arrays_before = 0
    pieces_before = 0
    for encoded_table, encoded_tree in values:
        own_table = Table.decode(encoded_table)
        own_tree = decode_tree(EncodedTree(*encoded_tree), shared + len(own_table.types))
        tables.append(own_table)
        values_by_process.append(_renumbered(own_tree, shared, arrays_before).children)
        shifts.append(pieces_before)
        arrays_before += len(own_table.types)
        pieces_before += int(own_table.first_piece[-1])
    return Table.joined(tables), encode_tree(_with_all_values(root, values_by_process)), shifts


def in_whole(pieces: np.ndarray, shared_pieces: int, shift: int) -> np.ndarray:
    """Return the numbers that some pieces of one process have in the whole checkpoint."""
    return np.where(pieces < shared_pieces, pieces, pieces + shift)


def _per_process_nodes(root: Child) -> list[Node]:
    """Return the `PerProcess` nodes, in an order that does not depend on that of any dict."""
    nodes = [
        (path, node)
        for path, node in walk(root)
        if isinstance(node, Node) and node.kind == "per_process"
    ]
    return [node for _, node in sorted(nodes, key=lambda item: sort_key(item[0]))]


def _renumbered(tree: Child, shared: int, shift: int) -> Node:
    def on_leaf(leaf: Any) -> Any:
        return leaf + shift if type(leaf) is int and leaf >= shared else leaf

    return fold(tree, on_leaf, with_children)


def _with_all_values(root: Child, values_by_process: list[list[Child]]) -> Child:
    """Return a tree in which each `PerProcess` has one child for each process."""
    values_by_node = zip(*values_by_process, strict=True)
    values_of = dict(zip(_per_process_nodes(root), values_by_node, strict=True))

    def on_node(node: Node, children: list[Child]) -> Node:
        if node not in values_of:
            return with_children(node, children)
        return Node(node.kind, range(len(values_by_process)), list(values_of[node]))

    return fold(root, lambda leaf: leaf, on_node)
