"""Tables that fit the terminal. In a pipe, each row is one line however long."""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rich.cells import cell_len

from jaxckpt.text import printable

_GAP = "  "


@dataclass(frozen=True)
class Column:
    """A title and its cells. Numbers go to the `right`.

    A cell that is longer than `widest` pushes its own row aside, and does not widen the others.
    """

    title: str
    cells: Sequence[str]
    right: bool = False
    widest: int = 60

    @cached_property
    def lines(self) -> list[str]:
        """The title, a rule and the cells, padded to one width."""
        texts = [printable(text) for text in (self.title, *self.cells)]
        width = min(self.widest, max(map(cell_len, texts)))
        texts.insert(1, "-" * width)
        padded = ((text, " " * (width - cell_len(text))) for text in texts)
        return [pad + text if self.right else text + pad for text, pad in padded]


def terminal_width() -> int | None:
    """Return how many columns the output has, or None if it is no terminal."""
    return shutil.get_terminal_size().columns if sys.stdout and sys.stdout.isatty() else None


def table(first: Column, *groups: Sequence[Column]) -> str:
    """Return a table without its empty columns.

    Columns that do not fit the terminal continue below, after `first` again. A group of them is
    split only if it does not fit on its own.
    """
    panels = [[first]]
    for group in groups:
        used = [column for column in group if any(column.cells)]
        pieces = [used] if fits(first, *used) else [[column] for column in used]
        for together in pieces:
            if together and len(panels[-1]) > 1 and not fits(*panels[-1], *together):
                panels.append([first])
            panels[-1] += together
    return "\n\n".join(map(_render, panels))


def fits(*columns: Column) -> bool:
    """Tell whether columns fit side by side. An empty one takes no room."""
    rules = (column.lines[1] for column in columns if any(column.cells))
    limit = terminal_width()
    return limit is None or len(_GAP.join(rules)) <= limit


def _render(columns: Sequence[Column]) -> str:
    rows = zip(*(column.lines for column in columns), strict=True)
    return "\n".join(_GAP.join(row).rstrip() for row in rows)
