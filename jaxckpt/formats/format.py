"""What the rest of jaxckpt knows of a format: one record, which its module calls `FORMAT`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from jaxckpt.sources.base import Source
from jaxckpt.stores.base import FileReader
from jaxckpt.stores.destination import Destination
from jaxckpt.stores.listing import Folder

if TYPE_CHECKING:
    from jaxckpt.sources.lazy import TreeSource

Author = Literal["jaxckpt", "another"]
"""Who wrote a checkpoint. It is "another" unless the file itself proves that jaxckpt did."""


@dataclass(frozen=True, kw_only=True)
class Format:
    """One format.

    Attributes:
        name: What `format=` takes.
        recognises: Tells by its content whether a file is in this format.
        is_last_resort: Whether it gets every file that a user names, and no format before it knows.
        open_file: Opens a file that it has recognised. The caller closes that with the source.
        open_folder: Opens a folder, or returns None if that is not in this format.
        write: Writes a source to a destination. Process 0 alone calls it, unless `is_folder`.
        is_folder: Whether it writes a folder. Every process takes part, never in the background.
        author_of: Tells who wrote a file that an export would replace, or gives None if that is no
            checkpoint of this format. Without it, each that it recognises is another's.
        may_split: Whether an index with its parts may stand in for the file.
        own_metadata: Picks what, among a source's metadata, says how to read this format's arrays.
        suffix: The end of a path that chooses this format for writing.
        hub_file: What a Hugging Face folder calls its weights in this format.
    """

    name: str
    recognises: Callable[[FileReader], bool] = lambda _: False
    is_last_resort: bool = False
    open_file: "Callable[[FileReader], TreeSource] | None" = None
    open_folder: Callable[[Folder], Source | None] | None = None
    write: Callable[[Source, Destination], None] | None = None
    is_folder: bool = False
    author_of: Callable[[FileReader], Author | None] | None = None
    may_split: bool = False
    own_metadata: Callable[[Any], dict[str, str]] = lambda _: {}
    suffix: str = ""
    hub_file: str = ""
