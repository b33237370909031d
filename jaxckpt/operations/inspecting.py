"""`inspect` and `verify`."""

from dataclasses import dataclass, field
from typing import Any

from jaxckpt.errors import CorruptError
from jaxckpt.formats.source import Damage, Source
from jaxckpt.operations.opening import reading
from jaxckpt.stores import Location
from jaxckpt.tree.display import count, printable, size, text_table
from jaxckpt.tree.outline import Outline, Value, leaves
from jaxckpt.tree.paths import label
from jaxckpt.tree.progress import progress
from jaxckpt.tree.rebuild import rebuild
from jaxckpt.tree.values import decode_value


@dataclass(frozen=True, eq=False)
class Inspection:
    """What a checkpoint holds.

    Attributes:
        tree: The saved tree, with a `jax.ShapeDtypeStruct` for each array.
        metadata: What was saved beside it.
        format: The format's name, or for a legacy file its library.
        nbytes: The size of the arrays, with a tied one counted once.
    """

    tree: Any
    metadata: Any
    format: str
    nbytes: int
    _outline: Outline = field(repr=False)


def inspect(path: Location) -> Inspection:
    """Describe a checkpoint of any format. From our own, it reads no array data."""

    def describe(source: Source) -> Inspection:
        outline = source.outline
        arrays = [spec.abstract() for spec in outline.arrays]
        found = [
            decode_value(leaf.data) if isinstance(leaf, Value) else arrays[leaf]
            for _, leaf in leaves(outline.root)
        ]
        tree = rebuild(outline.root, found)
        return Inspection(tree, source.metadata, source.format, outline.nbytes, outline)

    return reading(path, describe)


@dataclass(frozen=True, repr=False)
class Verification:
    """The outcome of a `verify` that found no damage.

    Attributes:
        format: The format's name.
        nbytes: The size of the arrays that were read.
        has_checksums: False if the format has none, so that wrong numbers would go unnoticed.
    """

    format: str
    nbytes: int
    has_checksums: bool

    def __repr__(self) -> str:
        if self.has_checksums:
            return f"Sound: all {size(self.nbytes)} match their checksums."
        return (
            f"Readable, but not verified: the {printable(self.format)} format has no checksums, "
            "so changed numbers would go unnoticed."
        )


def verify(path: Location) -> Verification:
    """Read and check every byte of a checkpoint, in bounded memory.

    Raises:
        CorruptError: It names each damaged leaf and file.
    """

    def check(source: Source) -> Verification:
        with progress("Verifying", source.outline.nbytes) as advance:
            damage = source.check(advance)
        if damage:
            raise CorruptError(explain_damage(path, damage))
        return Verification(source.format, source.outline.nbytes, source.has_checksums)

    return reading(path, check)


def explain_damage(path: Location, damage: list[Damage]) -> str:
    """Return the message that lists some damage."""
    rows = [("" if d.path is None else label(d.path), d.file, d.problem) for d in damage]
    hurt = len({d.path for d in damage if d.path is not None})
    return (
        f"{path} is damaged ({count(hurt, 'leaf', 'leaves')})\n{text_table(rows)}\n"
        'The other leaves can still be restored: leave these out with select="!path".'
    )
