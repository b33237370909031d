"""What a conversion carries over beside the arrays, and how its report names that."""

from typing import Any

from jaxckpt.sources.base import Source, SourceView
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
    metadata = source.facts.metadata
    selection = choices.selection()
    if selection is None or choices.at is not None or not isinstance(metadata, dict):
        return metadata
    negations = [pattern.text for pattern in selection.patterns if pattern.negated]
    if not negations:
        return metadata
    remaining = Selection(negations)
    # A pattern may also name something inside such a part. Then all of the part goes.
    first_keys = {parse_path(text.removeprefix("!"))[:1] for text in negations}
    dropped = set()
    for omission in source.facts.left_out:
        if omission.kind in ("state", "item"):
            path = parse_path(omission.name)
            if path not in remaining or path in first_keys:
                dropped.add(omission.name)
    return {key: value for key, value in metadata.items() if key not in dropped}


def keys_of(metadata: Any) -> tuple[str, ...]:
    """Name the metadata that is the user's, and not that which describes a file."""
    if not isinstance(metadata, dict):
        return (f"a {type(metadata).__name__}",)
    return tuple(str(key) for key in metadata if key not in _ABOUT_THE_FILE)


def without_static_text(source: Source) -> tuple[Source, tuple[LeftOut, ...]]:
    """Return a source without the static data of nodes whose settings hold text, and name those."""
    before = source.outline.root
    after = with_digests(before, drop_static=True)
    view = SourceView(source, Outline(after, source.outline.arrays))
    paths = [
        label(path)
        for (path, old), (_, new) in zip(walk(before), walk(after), strict=True)
        if isinstance(old, Node) and isinstance(new, Node) and old.static != new.static
    ]
    if not paths:
        return view, ()
    reason = (
        f"that of {some(paths, 3)} holds text, so it counts as metadata; a template supplies it"
    )
    return view, (LeftOut("static data", reason),)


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
