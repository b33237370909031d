"""What a save on many hosts adds: checks that they agree, and the joining of their reports."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

from xxhash import xxh3_128, xxh3_128_digest

from jaxckpt import context
from jaxckpt.errors import CheckpointError, MismatchError
from jaxckpt.formats.native.piece_locations import PieceLocations
from jaxckpt.formats.native.table import Table
from jaxckpt.formats.native.visibility import becomes_visible
from jaxckpt.formats.native.writer import blocks_of
from jaxckpt.sources.base import Source
from jaxckpt.stores import Store
from jaxckpt.text import printable, some
from jaxckpt.tree.encoding import EncodedTree, decode_tree, encode_tree
from jaxckpt.tree.outline import Child, Node, Value, fold, walk, with_children
from jaxckpt.tree.paths import label
from jaxckpt.tree.values import encode_value, pack


def _common(root: Child) -> Child:
    """Return what must be the same on all: the tree with dicts sorted and `PerProcess` emptied."""

    def on_node(node: Node, children: list[Child]) -> Node:
        if node.kind == "per_process":
            return Node(node.kind, (), [])
        if node.kind not in ("dict", "defaultdict"):
            return with_children(node, children)
        items = sorted(zip(node.keys, children, strict=True), key=lambda item: _rank(item[0]))
        return dataclasses.replace(node, keys=[k for k, _ in items], children=[c for _, c in items])

    return fold(root, lambda leaf: leaf, on_node)


def _per_process(root: Child) -> list[Node]:
    """Return the `PerProcess` nodes, in an order that does not depend on that of any dict."""
    nodes = [(p, n) for p, n in walk(root) if isinstance(n, Node) and n.kind == "per_process"]
    return [node for _, node in sorted(nodes, key=lambda item: _rank(item[0]))]


def _rank(key: Any) -> bytes:
    return pack(encode_value(key))


def fingerprints(source: Source) -> dict[str, bytes]:
    """Return a hash of each node and leaf that must be the same on every process."""
    arrays = [_array_fingerprint(source, number) for number in range(source.shared)]
    found = {}
    for position, (path, child) in enumerate(walk(_common(source.outline.root))):
        if isinstance(child, Node):
            keys = encode_value(list(child.keys))
            data = pack([child.kind, child.name, child.static, keys, child.attributes])
        else:
            data = pack(child.data) if isinstance(child, Value) else pack([child, arrays[child]])
        name = printable(label(path))
        found[name if name not in found else f"{name} ({position})"] = xxh3_128_digest(data)
    return found


def _array_fingerprint(source: Source, number: int) -> bytes:
    spec = source.outline.arrays[number]
    layout = spec.layout
    digest = xxh3_128(repr(dataclasses.replace(spec, layout=None)).encode())
    if layout is not None:
        digest.update(
            pack([layout.spec, layout.mesh and hash(layout.mesh.shape + layout.mesh.devices)])
        )
    if not source.is_global(number):
        for part in source.stream(number) if spec.nbytes else ():
            for block in blocks_of(part):
                digest.update(block.data)
    return digest.digest()


def find_odd_process(own: dict[str, bytes]) -> int | None:
    """Begin a round. On process 0, return the first process with other `fingerprints`, if any."""
    digests = context.meeting().gather(xxh3_128_digest(pack(own)))
    if digests is None:
        return None
    return next((process for process, digest in enumerate(digests) if digest != digests[0]), None)


def refuse_differences(
    own: dict[str, bytes],
    odd: int,
    cure: str = "Wrap what is meant to differ in jaxckpt.PerProcess.",
) -> NoReturn:
    """Raise, on every process, the error that names where one's state differs from process 0's."""
    meeting = context.meeting()
    received = meeting.gather(own if meeting.index in (0, odd) else None)
    if received is None:
        meeting.broadcast(None)  # No verdict comes. This wait ends with the error of process 0.
        raise AssertionError("process 0 has found no difference")
    first, other = received[0], received[odd]
    differing = [name for name in first | other if first.get(name) != other.get(name)]
    raise MismatchError(
        f"Process {odd} and process 0 hold different values at {some(differing)}. {cure}"
    )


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
    """Return what one process tells process 0 once its files are durable."""
    own = [child for node in _per_process(root) for child in node.children]
    tree = encode_tree(Node("list", range(len(own)), own))
    return [placed.encode(), table.part(shared).encode(), tree]


def merged(
    reports: Sequence[list[Any]], table: Table, shared: int, root: Child
) -> tuple[PieceLocations, Table, EncodedTree]:
    """Return the pieces, arrays and tree of the whole checkpoint, from every process's report."""
    tables, placements, values = [table.part(0, shared)], [], []
    shared_pieces = int(table.first_piece[shared])
    more_arrays = more_pieces = 0
    for encoded_placed, encoded_table, encoded_tree in reports:
        placed, own = PieceLocations.decode(encoded_placed), Table.decode(encoded_table)
        pieces = placed.pieces + (placed.pieces >= shared_pieces) * more_pieces
        placements.append(dataclasses.replace(placed, pieces=pieces))
        tree = decode_tree(EncodedTree(*encoded_tree), shared + len(own.types))
        values.append(_renumbered(tree, shared, more_arrays).children)
        tables.append(own)
        more_arrays += len(own.types)
        more_pieces += int(own.first_piece[-1])
    whole = Table.joined(tables)
    return PieceLocations.joined(placements, whole), whole, encode_tree(_filled(root, values))


def _renumbered(tree: Child, start: int, shift: int) -> Node:
    return fold(tree, lambda n: n + shift if type(n) is int and n >= start else n, with_children)


def _filled(root: Child, values: list[list[Child]]) -> Child:
    by_node = dict(zip(_per_process(root), zip(*values, strict=True), strict=True))

    def on_node(node: Node, children: list[Child]) -> Node:
        if node not in by_node:
            return with_children(node, children)
        return Node(node.kind, range(len(values)), list(by_node[node]))

    return fold(root, lambda leaf: leaf, on_node)
