"""What the rest of jaxckpt knows of a format: one record, which its module calls `FORMAT`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from jaxckpt.sources.base import Source
from jaxckpt.stores.base import FileReader
from jaxckpt.stores.destination import Destination
from jaxckpt.stores.listing import Folder
from jaxckpt.tree.outline import Outline

if TYPE_CHECKING:
    from jaxckpt.sources.lazy import TreeSource

Author = Literal["jaxckpt", "another"]
"""Who wrote a checkpoint. It is "another" unless the file itself proves that jaxckpt did."""


@dataclass(frozen=True, kw_only=True)
class Format:
    """How one format is recognised, opened and written. Only `name` is required.

    A format of single files gives `recognises` and `open_file`, and a format of folders gives
    `open_folder`. `npy.py` is the smallest example, and `npz.py` one that also writes.

    Attributes:
        name: What the argument `format=` takes.
        recognises: Tells by its content whether a file is in this format.
        is_last_resort: Whether to try this format, without asking `recognises`, on a file that the
            user has named and that no earlier format in the registry recognises.
        open_file: Opens a file that `recognises` has accepted. It need not close the file: the
            caller does that when the source is closed.
        open_folder: Opens a folder, or returns None if the folder is not in this format.
        write: Writes a source to a destination. Process 0 alone calls it, unless `is_folder`.
        check_leaves: Raises what `write` would for a leaf that the format cannot hold. `save_async`
            calls it, so that such an error comes at once, and not from the background.
        is_folder: Whether `write` makes a folder. If so, every process calls it, and it never runs
            in the background.
        author_of: Tells who wrote a file that an export would replace, since by default a save
            replaces only jaxckpt's own files. It returns None if the file is no checkpoint of this
            format. Without this function, every recognised file counts as another program's.
        may_split: Whether a checkpoint may also be stored as several parts and an index, in place
            of the one file. An export then checks who wrote that index too.
        own_metadata: Picks the entries of a source's metadata that tell this format's readers how
            to interpret the arrays, so that a conversion can keep them.
        suffix: The end of a path that chooses this format for writing, such as ".npz".
        hub_file: The name of the weights file in a Hugging Face folder of this format.
    """

    name: str
    recognises: Callable[[FileReader], bool] = lambda _: False
    is_last_resort: bool = False
    open_file: "Callable[[FileReader], TreeSource] | None" = None
    open_folder: Callable[[Folder], Source | None] | None = None
    write: Callable[[Source, Destination], None] | None = None
    check_leaves: Callable[[Outline], object] = lambda _: None
    is_folder: bool = False
    author_of: Callable[[FileReader], Author | None] | None = None
    may_split: bool = False
    own_metadata: Callable[[Any], dict[str, str]] = lambda _: {}
    suffix: str = ""
    hub_file: str = ""
