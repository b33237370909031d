"""What a conversion carries over beside the arrays, and how its report names that."""

from typing import Any

from jaxckpt.sources.base import Source
from jaxckpt.sources.omissions import LeftOut
from jaxckpt.text import printable, some
from jaxckpt.tree.outline import Node, Outline, walk
from jaxckpt.tree.paths import Selection, label, parse_path
from jaxckpt.tree.private_text import with_digests
from jaxckpt.tree.wanted import Choices

_ABOUT_THE_FILE = "format", "library", "names", "history"


def without_deselected(source: Source, choices: Choices) -> Any:
    """Return the metadata without the parts of the file that a `!` pattern leaves out.

    A pickle's Python values and the JSON items of an Orbax step are in their metadata too.
    """
    selection = choices.selection()
    unwanted = [one.text for one in selection.patterns if one.negated] if selection else []
    if not unwanted or choices.at is not None or not isinstance(source.metadata, dict):
        return source.metadata
    rest = Selection(unwanted)
    parts = [one.name for one in source.left_out if one.kind in ("state", "item")]
    # A pattern may also name something inside such a part.
    inside = {parse_path(text[1:])[:1] for text in unwanted}
    dropped = {n for n in parts if parse_path(n) not in rest or parse_path(n) in inside}
    return {key: value for key, value in source.metadata.items() if key not in dropped}


def keys_of(metadata: Any) -> tuple[str, ...]:
    """Name the metadata that is the user's, and not that which describes a file."""
    if not isinstance(metadata, dict):
        return (f"a {type(metadata).__name__}",)
    return tuple(str(key) for key in metadata if key not in _ABOUT_THE_FILE)


def drop_static_text(source: Source) -> tuple[LeftOut, ...]:
    """Take the static data off the nodes whose settings hold free text, and name those."""
    before, specs = source.outline.root, source.outline.arrays
    source.outline = Outline(with_digests(before, drop_static=True), specs)
    paths = [
        label(path)
        for (path, old), (_, new) in zip(walk(before), walk(source.outline.root), strict=True)
        if isinstance(old, Node) and isinstance(new, Node) and old.static != new.static
    ]
    reason = (
        f"that of {some(paths, 3)} holds text, so it counts as metadata; a template supplies it"
    )
    return (LeftOut("static data", reason),) if paths else ()


def left_out_of_export(metadata: Any, kept: dict[str, str]) -> tuple[LeftOut, ...]:
    """Name the metadata that an export lacks, by its keys and never by its values."""
    if isinstance(metadata, dict):
        keys = [printable(key) for key in metadata if key not in kept]
        if not keys:
            return ()
        what = f"has {some(keys, 5)}"
    else:
        what = f"is a {type(metadata).__name__}"
    cure = "pass keep_metadata=True, or --keep-metadata"
    return (LeftOut("metadata", f"it {what}; to put that into the export, {cure}"),)


def arrays_beside_tree(source: Source) -> int:
    """Count the arrays that our own format keeps for templates, outside the tree that it lists."""
    foreign = source.foreign()
    small = foreign.second.small_arrays if foreign and foreign.second else ()
    return sum(array is not None for array in small)
