"""A file as a tree of its layers, with enough kept to write it again."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxckpt.pickles import Absent, Pickle


@dataclass(eq=False)
class Pickles:
    """Pickles in a row."""

    pickles: list[Pickle]
    header: bytes = b""
    """The npy header before them, if they are an array of objects."""


@dataclass(eq=False)
class Array:
    """An npy file."""

    value: np.ndarray


@dataclass(eq=False)
class Datasets:
    """An HDF5 file."""

    arrays: dict[str, np.ndarray | Absent]
    attributes: dict[str, Any]


@dataclass(eq=False)
class Other:
    """A member of an archive that is of no known kind."""

    data: bytes


@dataclass(eq=False)
class Compressed:
    """A part inside gzip, bz2, xz or zlib."""

    kind: str
    inner: "Part"


@dataclass(eq=False)
class Archive:
    """A zip or a tar."""

    kind: str
    members: dict[str, "Part"]
    deflated: bool = False


Part = Pickles | Array | Datasets | Other | Compressed | Archive

UNINITIALISED = "a parameter that was never initialised"


def within(part: Part) -> Iterator[Part]:
    """Yield a part and every part inside it."""
    yield part
    if isinstance(part, Compressed):
        yield from within(part.inner)
    elif isinstance(part, Archive):
        for member in part.members.values():
            yield from within(member)


def pickles_within(part: Part) -> list[Pickle]:
    """Return every pickle inside a part."""
    return [
        pickle for inner in within(part) if isinstance(inner, Pickles) for pickle in inner.pickles
    ]
