"""Progress bars, on stderr and only on a terminal."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from jaxckpt.text import printable

Advance = Callable[[int], None]


def no_progress(_done: int) -> None:
    """Stand in for a bar that nobody sees."""


@contextmanager
def progress(
    description: str,
    total: int | None,
    unit: Literal["bytes", "items"] = "bytes",
    shown: bool = True,
) -> Iterator[Advance]:
    """Show a bar while the block runs, and yield the thread-safe function that advances it."""
    if not shown or sys.stderr is None or not sys.stderr.isatty():
        yield no_progress
        return
    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn() if unit == "bytes" else bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task(printable(description), total=total)
        counted, lock = 0, threading.Lock()

        def advance(done: int) -> None:
            nonlocal counted
            with lock:
                counted += done
                # A read also counts the padding and the whole blocks around the bytes it wants.
                bar.update(task, completed=counted if total is None else min(counted, total))

        yield advance
