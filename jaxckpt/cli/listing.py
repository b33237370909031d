"""What `ls` prints: a checkpoint's leaves, or a run's steps."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxckpt.cli import steps
from jaxckpt.cli.models import as_model
from jaxckpt.cli.output import number, say, say_json
from jaxckpt.cli.tables import Column, table, terminal_width
from jaxckpt.formats.source import Source
from jaxckpt.legacy import Model
from jaxckpt.operations import contents
from jaxckpt.operations.contents import Leaf
from jaxckpt.operations.findings import other_arrays
from jaxckpt.operations.opening import reading
from jaxckpt.operations.statistics import Statistics, measure
from jaxckpt.tree.display import count, printable, size
from jaxckpt.tree.paths import Path, format_path, label
from jaxckpt.tree.progress import progress
from jaxckpt.tree.values import decode_value

_MOST_METADATA = 10


@dataclass(frozen=True)
class _Listing:
    format: str
    metadata: Any
    leaves: list[Leaf]
    statistics: dict[int, Statistics] | None
    model: Model | None


class _Row(NamedTuple):
    """A leaf, or a subtree with all its leaves."""

    text: str
    leaf: Leaf | None
    members: Sequence[Leaf]


def show(path: str, *, stats: bool, select: Sequence[str] | None, json: bool) -> None:
    """Print what a path holds."""
    if not (stats or select) and steps.show(path, json=json):
        return

    def look(source: Source) -> _Listing:
        leaves = contents.selected(source, select)
        statistics = None
        if stats:
            with progress("Reading", contents.totals(leaves)[2]) as advance:
                statistics = measure(source, (leaf.array for leaf in leaves if leaf.spec), advance)
        model = legacy.model if (legacy := as_model(path, source)) else None
        return _Listing(source.format, source.metadata, leaves, statistics, model)

    listing = reading(path, look)
    if json:
        say_json(_as_json(listing))
    else:
        body = [_as_table(listing), ""] if listing.leaves else []
        say(*body, *map(printable, _footer(listing)))


def _rows(leaves: Sequence[Leaf], indented: bool) -> Iterator[_Row]:
    """Yield an indented tree, or else whole paths, which suit grep, under the top subtrees."""
    members: dict[Path, list[Leaf]] = defaultdict(list)
    for leaf in leaves:
        for depth in range(1, len(leaf.path) if indented else min(2, len(leaf.path))):
            members[leaf.path[:depth]].append(leaf)
    shown: set[Path] = set()
    for leaf in leaves:
        prefixes = [p for n in range(len(leaf.path)) if (p := leaf.path[:n]) in members]
        # A subtree with one child shares that child's line.
        sizes = [*(len(members[prefix]) for prefix in prefixes), 1]
        forks = [prefix for n, prefix in enumerate(prefixes) if sizes[n] > sizes[n + 1]]
        start = 0
        for level, prefix in enumerate(forks):
            if prefix not in shown:
                shown.add(prefix)
                yield _Row(f"{'  ' * level}{format_path(prefix[start:])}/", None, members[prefix])
            start = len(prefix)
        text = "  " * len(forks) + label(leaf.path[start:]) if indented else label(leaf.path)
        yield _Row(text, leaf, [leaf])


def _as_table(listing: _Listing) -> str:
    rows = list(_rows(listing.leaves, indented=terminal_width() is not None))
    leaves, totals = [row.leaf for row in rows], [contents.totals(row.members) for row in rows]
    facts = [
        Column("holds", [leaf.text if leaf else "" for leaf in leaves]),
        Column("values", [f"{values:,}" if n else "" for n, values, _ in totals], right=True),
        Column("size", [size(nbytes) if n else "" for n, _, nbytes in totals], right=True),
    ]
    notes = [
        Column("sharding", [leaf.note if leaf else "" for leaf in leaves]),
        Column("original name", [(leaf and leaf.name) or "" for leaf in leaves]),
    ]
    found = [(listing.statistics or {}).get(leaf.array) if leaf else None for leaf in leaves]
    measures = [
        Column(name, [number(getattr(one, name, None), 3) for one in found], right=True)
        for name in ("min", "max", "mean", "norm", "nans", "infs")
        if name != "infs" or any(one and one.infs for one in found)
    ]
    return table(Column("leaf", [row.text for row in rows]), facts, notes, measures)


def _footer(listing: _Listing) -> Iterator[str]:
    yield f"{listing.format}: {contents.totals_text(listing.leaves)}"
    layouts = (leaf.spec.layout for leaf in listing.leaves if leaf.spec and leaf.spec.layout)
    for platform, mesh in dict.fromkeys((one.platform, one.mesh) for one in layouts if one.mesh):
        yield f"mesh: {contents.mesh_text(mesh)} ({platform})"
    metadata, model = listing.metadata, listing.model
    if model is not None and model.library != listing.format:
        shapes = [one.shape for one in model.report if one.role == "parameter"]
        values = count(sum(map(math.prod, shapes)), "value")
        yield f"as a {model.library} model: {count(len(shapes), 'parameter')}, {values}"
    if model is not None:
        yield from other_arrays(model.report, "of state, which convert --keep-state keeps")
    history = model and model.history
    if contents.is_legacy(metadata):
        if model is None:
            yield f"converted from: {metadata['library']}"
        history = metadata["history"]
        metadata = {k: v for k, v in metadata.items() if k not in ("library", "names", "history")}
    if isinstance(history, Mapping) and history:
        yield f"{count(len(history), 'training curve')}, which the history command prints"
    yield from _metadata_lines(metadata)


def _metadata_lines(metadata: Any) -> Iterator[str]:
    if not isinstance(metadata, Mapping):
        yield f"metadata: {contents.brief(metadata)}"
    elif metadata:
        yield "metadata:"
        for key, value in list(metadata.items())[:_MOST_METADATA]:
            yield f"  {key}: {contents.brief(value)}"
        if len(metadata) > _MOST_METADATA:
            yield f"  and {len(metadata) - _MOST_METADATA:,} more, which --json prints"


def _as_json(listing: _Listing) -> dict[str, Any]:
    arrays, values, nbytes = contents.totals(listing.leaves)
    return {
        "format": listing.format,
        "arrays": arrays,
        "values": values,
        "nbytes": nbytes,
        "leaves": [_leaf_as_json(leaf, listing.statistics) for leaf in listing.leaves],
        "metadata": listing.metadata,
        "findings": listing.model.report if listing.model else [],
    }


def _leaf_as_json(leaf: Leaf, statistics: dict[int, Statistics] | None) -> dict[str, Any]:
    if (spec := leaf.spec) is None:
        return {
            "path": format_path(leaf.path),
            "value": leaf.value and decode_value(leaf.value.data),
        }
    sharding = None
    if layout := spec.layout:
        mesh = layout.mesh and dict(zip(layout.mesh.names, layout.mesh.shape, strict=False))
        where = {"mesh": mesh, "spec": layout.spec} if layout.mesh else {"device": layout.device}
        sharding = {"platform": layout.platform, **where}
    return {
        "path": format_path(leaf.path),
        "shape": leaf.shape,
        "dtype": leaf.text.rpartition("[")[0],
        "nbytes": spec.nbytes,
        "sharding": sharding,
        "name": leaf.name,
        "tied_to": None if leaf.tied_to is None else format_path(leaf.tied_to),
        **({} if statistics is None else {"stats": statistics.get(leaf.array)}),
    }
