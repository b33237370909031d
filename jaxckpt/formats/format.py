"""What the rest of jaxckpt knows of a format: one record, which its module calls `FORMAT`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, NamedTuple, Protocol

from jaxckpt.hosts.meeting import Meeting
from jaxckpt.progress import Advance
from jaxckpt.sources.base import Request, Source
from jaxckpt.stores.base import FileReader, Store
from jaxckpt.stores.listing import Folder

if TYPE_CHECKING:
    from jaxckpt.sources.lazy import TreeSource


@dataclass(frozen=True)
class Destination:
    """Where a save goes, with the arguments of `save` that say how, and some that only a run sets.

    Attributes:
        beside_others: Whether the folder may hold files of the user's, such as plots.
        base_required: Whether it is an error if there is no checkpoint at `base`.
    """

    store: Store
    overwrite: bool = True
    base: Store | None = None
    compress: bool = False
    beside_others: bool = False
    base_required: bool = True

    def replace(self) -> AbstractContextManager[IO[bytes]]:
        """Yield the stream that becomes the file at this destination. See `Store.replace`."""
        folder, name = self.store.split()
        return folder.replace(name, overwrite=self.overwrite)


class Written(NamedTuple):
    """A save that is durable: its name, its arrays' size, and what this process has to warn of."""

    save: str
    nbytes: int
    warnings: list[str]


class PlannedSave(Protocol):
    """A save of which this process knows its own part, before any I/O."""

    @property
    def requests(self) -> list[Request]:
        """What this process will read, and so all that a background save must copy."""

    def run(self, source: Source, advance: Advance) -> Written:
        """Write and commit. Every process calls this."""


@dataclass(frozen=True, kw_only=True)
class Format:
    """One format. It has at most one of the three ways to write.

    Attributes:
        name: What `format=` takes.
        recognises: Tells by its content whether a file is in this format.
        is_last_resort: Whether it gets every file that a user names, and no format before it knows.
        open_file: Opens a file that it has recognised. The caller closes that with the source.
        open_folder: Opens a folder, or returns None if that is not in this format.
        write_file: Writes one file. Process 0 does so, and the others send it their shards.
        write_folder: Writes a folder. Every process does so, and never in the background.
        plan_save: Plans a folder that every process writes, in the background if need be.
        check_destination: Refuses a destination before `convert` reads its source.
        may_replace: Tells whether a file without the suffix may be replaced, if not every one
            that it recognises may.
        suffix: The end of a path that chooses this format for writing.
        hub_file: What a Hugging Face folder calls its weights in this format.
        takes_base_and_compress: Whether it follows those two fields of a `Destination`.
    """

    name: str
    recognises: Callable[[FileReader], bool] = lambda _: False
    is_last_resort: bool = False
    open_file: "Callable[[FileReader], TreeSource] | None" = None
    open_folder: Callable[[Folder], Source | None] | None = None
    write_file: Callable[[Source, Destination, Advance], None] | None = None
    write_folder: Callable[[Source, Destination, Meeting, Advance], None] | None = None
    plan_save: Callable[[Source, Destination, Meeting], PlannedSave] | None = None
    check_destination: Callable[[Destination], object] = lambda _: None
    may_replace: Callable[[FileReader], bool] | None = None
    suffix: str = ""
    hub_file: str = ""
    takes_base_and_compress: bool = False
