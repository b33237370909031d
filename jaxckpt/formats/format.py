"""What the rest of jaxckpt knows of a format: one record, which its module calls `FORMAT`."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from jaxckpt.hosts.meeting import Meeting
from jaxckpt.progress import Advance
from jaxckpt.sources.base import Request, Source
from jaxckpt.stores.base import FileReader, Store
from jaxckpt.stores.listing import Folder

if TYPE_CHECKING:
    from jaxckpt.sources.lazy import TreeSource

Author = Literal["jaxckpt", "another"]
"""Who wrote a checkpoint. It is "another" unless the file itself proves that jaxckpt did."""


@dataclass(frozen=True)
class Destination:
    """Where a save goes, with the arguments of `save` that say how, and some that only a run sets.

    Attributes:
        overwrite: True replaces any checkpoint of the format, None only jaxckpt's, and False none.
        beside_others: Whether the folder may hold files of the user's, such as plots.
        base_required: Whether it is an error if there is no checkpoint at `base`.
        before_commit: Raises if the name of an export's file may no longer be taken.
        nbytes: The size of the arrays, from which that of an upload's parts follows.
    """

    store: Store
    overwrite: bool | None = True
    base: Store | None = None
    compress: bool = False
    beside_others: bool = False
    base_required: bool = True
    nbytes: int = 0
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
        author_of: Tells who wrote a file that an export would replace, or gives None if that is no
            checkpoint of this format. Without it, each that it recognises is another's.
        may_split: Whether an index with its parts may stand in for the file.
        own_metadata: Picks what, among a source's metadata, says how to read this format's arrays.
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
    author_of: Callable[[FileReader], Author | None] | None = None
    may_split: bool = False
    own_metadata: Callable[[Any], dict[str, str]] = lambda _: {}
    suffix: str = ""
    hub_file: str = ""
    takes_base_and_compress: bool = False
