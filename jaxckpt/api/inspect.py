"""`inspect`: describe what a checkpoint holds, and measure its arrays if asked."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxckpt.api.argument_errors import explains_slips
from jaxckpt.api.leaves import Leaf, leaves_of, selected, totals_text, with_selected_ties_checked
from jaxckpt.api.opening import reading
from jaxckpt.api.statistics import Statistics, in_words, measure_leaves
from jaxckpt.errors import MismatchError, UnsupportedError
from jaxckpt.sources.base import Source
from jaxckpt.sources.omissions import LeftOut, listed, public
from jaxckpt.stores.locations import Readable, to_read
from jaxckpt.text import printable, titled_html, titled_text
from jaxckpt.tree.encoding import decode_value
from jaxckpt.tree.outline import Outline, Value, leaves
from jaxckpt.tree.paths import Patterns, Selection, format_path, label
from jaxckpt.tree.rearrange import NOTHING_LEFT, only, with_items
from jaxckpt.tree.rebuild import rebuild


@dataclass(frozen=True, eq=False, repr=False)
class Inspection:
    """What a checkpoint holds.

    Attributes:
        tree: The saved tree, with a `jax.ShapeDtypeStruct` for each array. With `select`, it has
            only those leaves, and `nbytes` and `stats` count no others.
        metadata: What was saved beside it.
        format: The format's name, or for a legacy file its library.
        nbytes: The size of the arrays, with a tied one counted once.
        left_out: What it holds and `restore` does not return, each as `(name, reason)`.
    """

    tree: Any
    metadata: Any
    format: str
    nbytes: int
    _outline: Outline
    left_out: tuple[LeftOut, ...] = ()
    _is_unordered: bool = False
    _stats: dict[str, Statistics] | None = None
    _scheme: str | None = None

    @property
    def stats(self) -> dict[str, Statistics]:
        """The statistics of each array of numbers, by its path, such as `"params/w"`."""
        if self._stats is None:
            raise UnsupportedError("No array has been read. Call inspect(path, stats=True).")
        return self._stats

    def __repr__(self) -> str:
        title, rows = self._table()
        return "\n".join([titled_text(printable(title), rows), *listed(self.left_out)])

    def _repr_html_(self) -> str:
        title, rows = self._table()
        html = titled_html(title, ("leaf", "holds", "statistics", "sharding", "name"), rows)
        if self.left_out:
            html += titled_html("Left out", ("name", "reason"), self.left_out)
        return html

    def _table(self) -> tuple[str, Sequence[Sequence[str]]]:
        """Return the title, and a row for each leaf."""
        all_leaves = leaves_of(self._outline, self.metadata, sort=self._is_unordered)
        title = f"{self.format} checkpoint: {totals_text(all_leaves)}"
        if self._scheme is not None:
            title += f", quantised ({self._scheme})"
        rows = [
            (label(leaf.path), leaf.text, self._figures(leaf), leaf.note, leaf.name or "")
            for leaf in all_leaves
        ]
        return title, rows

    def _figures(self, leaf: Leaf) -> str:
        statistics = self._stats.get(format_path(leaf.path)) if self._stats else None
        return "" if statistics is None else in_words(statistics)


@explains_slips
def inspect(path: Readable, stats: bool = False, *, select: Patterns | None = None) -> Inspection:
    """Describe a checkpoint of any format. From our own, it reads no array data unless asked.

    Args:
        path: Anything that `restore` reads.
        stats: Read every array, in bounded memory, to fill the result's `stats` and print them.
        select: Patterns as for `restore`. Only those leaves are described, and read for `stats`.
            Flat names such as `h.0.w` stay as they are, also if a pattern has `h/0/w`.

    Examples:
        >>> jaxckpt.save(state, "ckpt")
        >>> jaxckpt.inspect("ckpt").tree["params"]["w"].shape
        (3, 2)
        >>> jaxckpt.inspect("ckpt", stats=True).stats["params/w"].mean
        1.0
        >>> list(jaxckpt.inspect("ckpt", select="params").tree)
        ['params']
    """
    return reading(to_read(path), functools.partial(_inspection, stats=stats, select=select))


def _selected_outline(source: Source, select: Patterns) -> Outline:
    """Return the selected part of a tree, whose arrays keep their numbers."""
    selected(source, select)  # This refuses patterns that match nothing, or leave nothing.
    root = only(source.outline.root, Selection(select, source.facts.separator), with_items)
    if root is None:
        raise MismatchError(NOTHING_LEFT)
    return Outline(root, source.outline.arrays)


def _inspection(source: Source, *, stats: bool, select: Patterns | None) -> Inspection:
    stats_by_path = None
    if stats:
        source = with_selected_ties_checked(source, select)
        all_leaves, stats_by_array = measure_leaves(source, select)
        stats_by_path = {
            format_path(leaf.path): stats_by_array[leaf.array]
            for leaf in all_leaves
            if leaf.array in stats_by_array
        }
    outline = source.outline if select is None else _selected_outline(source, select)
    numbers = outline.array_paths().keys()
    arrays = {number: outline.arrays[number].abstract() for number in numbers}
    values = [
        decode_value(leaf.data) if isinstance(leaf, Value) else arrays[leaf]
        for _, leaf in leaves(outline.root)
    ]
    tree = rebuild(outline.root, values)
    quantised = source.quantisation()
    return Inspection(
        tree=tree,
        metadata=source.facts.metadata,
        format=source.facts.format,
        nbytes=sum(outline.arrays[number].nbytes for number in numbers),
        left_out=public(source.omissions()),
        _outline=outline,
        _is_unordered=source.facts.is_unordered,
        _stats=stats_by_path,
        _scheme=quantised.scheme if quantised else None,
    )
