"""What `ls` prints: a checkpoint's leaves, a run's steps, or several runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxckpt.api.leaves import (
    Leaf,
    brief,
    is_legacy,
    mesh_text,
    selected,
    totals,
    totals_text,
    with_selected_ties_checked,
)
from jaxckpt.api.opening import is_of_local_tier, reading, run_state
from jaxckpt.api.statistics import Statistics, measure_leaves
from jaxckpt.cli import local_steps, rows, runs, steps, sweeps
from jaxckpt.cli.output import as_typed, number, say, say_json
from jaxckpt.cli.tables import Column, fits, table, terminal_width
from jaxckpt.errors import NotFoundError, UnsupportedError
from jaxckpt.legacy.arrays.roles import not_among, other_arrays, parameter_rows, parameter_values
from jaxckpt.legacy.format import as_model, model_of
from jaxckpt.legacy.model import Model
from jaxckpt.runfolder.state import Reach
from jaxckpt.sources.base import Source
from jaxckpt.sources.omissions import LeftOut, listed, public
from jaxckpt.stores import open_store
from jaxckpt.text import count, printable, size, titled_text
from jaxckpt.tree.encoding import decode_value
from jaxckpt.tree.paths import format_path, label
from jaxckpt.tree.quantised import summary

_MOST_LINES = 10
"""Of metadata, and of ties."""


@dataclass(frozen=True)
class _Listing:
    source: Source
    leaves: list[Leaf]
    statistics: dict[int, Statistics] | None
    model: Model | None
    left_out: tuple[LeftOut, ...]


def show(paths: Sequence[str], *, stats: bool, select: Sequence[str] | None, json: bool) -> None:
    """Print what a path holds, or else a row for each of several runs."""
    try:
        if len(paths) == 1:
            return _show_one(paths[0], stats, select, json)
        failure = NotFoundError("None of these paths is a run. List one checkpoint at a time.")
    except NotFoundError as error:
        failure = error
    found = [sweeps.runs_in(path) for path in paths]
    sweep = sweeps.Sweep(
        [r for sweep in found for r in sweep.runs], [o for sweep in found for o in sweep.others]
    )
    if not sweep.runs or (len(paths) == 1 and sweep.runs == list(paths)):
        raise failure
    if stats or select:
        first = as_typed(sweep.runs[0])
        raise UnsupportedError(f"--stats and --select take one run, such as {first}.")
    return runs.show(sweep, json=json)


def _show_one(path: str, stats: bool, select: Sequence[str] | None, json: bool) -> None:
    if not (stats or select):
        if is_of_local_tier(open_store(path)):
            local_steps.show(path, json=json)
            return
        if steps.show(path, json=json):
            return

    def look(source: Source) -> _Listing:
        source = with_selected_ties_checked(source, select) if stats else source
        leaves, statistics = (
            measure_leaves(source, select) if stats else (selected(source, select), None)
        )
        model = model_of(as_model(path, source))
        return _Listing(source, leaves, statistics, model, public(source.omissions()))

    listing = reading(path, look)
    if json:
        say_json(_as_json(listing))
    else:
        body = [_as_table(listing), ""] if listing.leaves else []
        say(*body, *map(printable, _footer(listing)))
        step_name = listing.source.facts.step_name
        if not step_name:
            return
        run = run_state(open_store(path), Reach.ALL)
        if run:
            numbers = {entry.name: entry.number for entry in run.entries() if entry.is_readable}
            step = numbers.get(step_name)
            if step is not None:
                say(f"This is step {step}, the newest of {len(numbers):,} in the folder.")


def _as_table(listing: _Listing) -> str:
    if terminal_width() is None:
        lines = list(rows.whole_paths(listing.leaves))
    else:
        lines = list(rows.indented(listing.leaves, listing.source.facts.separator))
    leaves = [row.leaf for row in lines]
    sums = [totals(row.members) for row in lines]
    paths = Column("leaf", [row.text for row in lines])
    # Nothing stands to the right of a Python value, so a long one may run on.
    widest = max([len("holds"), *(len(leaf.text) for leaf in listing.leaves if leaf.spec)])
    facts = [
        Column("holds", [leaf.text if leaf else "" for leaf in leaves], widest=min(widest, 60)),
        Column("values", [f"{values:,}" if n else "" for n, values, _ in sums], right=True),
        Column("size", [size(nbytes) if n else "" for n, _, nbytes in sums], right=True),
    ]
    notes = [
        Column("sharding", [leaf.sharding if leaf else "" for leaf in leaves]),
        Column("original name", [(leaf and leaf.name) or "" for leaf in leaves]),
    ]
    # The size follows from the dtype and shape, so it is dropped if the table then fits.
    if not fits(paths, *facts, *notes) and fits(paths, *facts[:-1], *notes):
        facts.pop()
    found = [(listing.statistics or {}).get(leaf.array) if leaf else None for leaf in leaves]
    measures = [
        Column(name, [number(getattr(summary, name, None), 3) for summary in found], right=True)
        for name in ("min", "max", "mean", "norm", "nans", "infs")
        if name != "infs" or any(summary and summary.infs for summary in found)
    ]
    return table(paths, facts, notes, measures)


def _footer(listing: _Listing) -> Iterator[str]:
    yield f"{listing.source.facts.format}: {totals_text(listing.leaves)}"
    found = listing.source.quantisation()
    if found is not None:
        yield f"quantised: {summary(found)}"
    layouts = (leaf.spec.layout for leaf in listing.leaves if leaf.spec and leaf.spec.layout)
    for platform, mesh in dict.fromkeys(
        (layout.platform, layout.mesh) for layout in layouts if layout.mesh
    ):
        yield f"mesh: {mesh_text(mesh)} ({platform})"
    ties = [leaf for leaf in listing.leaves if leaf.tied_to is not None]
    yield from _some([f"{label(leaf.path)} is {leaf.note}" for leaf in ties], "ties")
    metadata = listing.source.facts.metadata
    model = listing.model
    if model is not None and model_of(listing.source) is None:
        parameters = count(len(parameter_rows(model.report)), "parameter")
        yield f"as a {model.library} model: {parameters}, {parameter_values(model.report)}"
    if model is not None:
        yield from other_arrays(model.report, "of state, which convert --keep-state keeps")
        for title, _, outputs in model._abilities()[-1:]:
            yield from titled_text(printable(title), outputs).split("\n")
    history = model and model.history
    if is_legacy(metadata):
        if model is None:
            yield f"converted from: {metadata['library']}"
        history = metadata["history"]
        metadata = {k: v for k, v in metadata.items() if k not in ("library", "names", "history")}
    if isinstance(history, Mapping) and history:
        yield f"{count(len(history), 'training curve')}, which the history command prints"
    yield from listed(not_among(listing.left_out, model.report if model else ()), "left out")
    yield from _metadata_lines(metadata)


def _metadata_lines(metadata: Any) -> Iterator[str]:
    if not isinstance(metadata, Mapping):
        yield f"metadata: {brief(metadata)}"
    elif metadata:
        yield "metadata:"
        entries = [f"{key}: {brief(value)}" for key, value in metadata.items()]
        yield from (f"  {line}" for line in _some(entries, "entries"))


def _some(lines: list[str], what: str) -> list[str]:
    if len(lines) <= _MOST_LINES:
        return lines
    return [*lines[:_MOST_LINES], f"and more, {len(lines):,} {what} in all, which --json prints"]


def _as_json(listing: _Listing) -> dict[str, Any]:
    arrays, values, nbytes = totals(listing.leaves)
    found = listing.source.quantisation()
    return {
        "format": listing.source.facts.format,
        "quantised": found.scheme if found else None,
        "arrays": arrays,
        "values": values,
        "nbytes": nbytes,
        "leaves": [_leaf_as_json(leaf, listing.statistics) for leaf in listing.leaves],
        "metadata": listing.source.facts.metadata,
        "findings": listing.model.report if listing.model else [],
        "left_out": listing.left_out,
    }


def _leaf_as_json(leaf: Leaf, statistics: dict[int, Statistics] | None) -> dict[str, Any]:
    spec = leaf.spec
    if spec is None:
        return {
            "path": format_path(leaf.path),
            "value": leaf.value and decode_value(leaf.value.data),
        }
    sharding = None
    layout = spec.layout
    if layout:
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
