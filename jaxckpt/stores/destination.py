"""Where a save goes, and what it may replace there."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

from jaxckpt.stores.base import Store


@dataclass(frozen=True)
class Destination:
    """Where a save goes, with the arguments of `save` that say how, and some that only a run sets.

    Attributes:
        overwrite: True replaces any checkpoint of the format, None only jaxckpt's, and False none.
        beside_others: Whether the folder may hold files of the user's, such as plots.
        base_required: Whether it is an error if there is no checkpoint at `base`.
        before_commit: Raises if an export's file, now written, is not to take its name after all.
        nbytes: The size of the arrays, from which that of an upload's parts follows.
        file_bytes: The most bytes in a data file of our own format, if fewer than usual. A few
            files are in memory at a time.
    """

    store: Store
    overwrite: bool | None = True
    base: Store | None = None
    compress: bool = False
    beside_others: bool = False
    base_required: bool = True
    nbytes: int = 0
    file_bytes: int | None = None
    before_commit: Callable[[], None] = lambda: None

    @property
    def may_replace(self) -> bool:
        """Whether anything may be replaced. What is there has been judged by then."""
        return self.overwrite is not False

    @contextlib.contextmanager
    def replace(self) -> Iterator[IO[bytes]]:
        """Yield the stream that becomes the file at this destination. See `Store.replace`."""
        folder, name = self.store.split()
        with folder.replace(name, overwrite=self.may_replace, size=self.nbytes) as stream:
            yield stream
            self.before_commit()
