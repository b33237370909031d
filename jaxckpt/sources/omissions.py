"""What a checkpoint holds and its tree does not. Readers name these, and reports show them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from xxhash import xxh3_128

from jaxckpt.stores.base import FileReader
from jaxckpt.text import count, printable, size, some, text_table
from jaxckpt.tree.wanted import TreeChanges

_WEIGHT_FILES = (
    ".bin", ".ckpt", ".distcp", ".eqx", ".gguf", ".h5", ".hdf5", ".keras", ".msgpack", ".npy",
    ".npz", ".ocdbt", ".onnx", ".pickle", ".pkl", ".pt", ".pth", ".safetensors", ".zarray",
    "_METADATA", "zarr.json",
)  # fmt: skip
_HASHED_AT_ONCE = 8 << 20


class LeftOut(NamedTuple):
    """Something that a checkpoint holds, and that `restore` does not return."""

    name: str
    reason: str


class Omission(NamedTuple):
    """A `LeftOut`, with what decides who must hear of it.

    Attributes:
        kind: Decides when a restore warns of it. For `weights`, which is anything that could hold
            some, it always does. For `state` it does if the whole tree was asked for, and for an
            `item` of an Orbax step if a run resumes. An `aside` is only listed by reports.
        fingerprint: Returns what tells whether two omissions have the same content.
    """

    name: str
    reason: str
    kind: Literal["weights", "state", "item", "aside"] = "weights"
    fingerprint: Callable[[], object] | None = None


def public(omissions: Iterable[Omission]) -> tuple[LeftOut, ...]:
    """Return omissions as reports give them."""
    return tuple(LeftOut(omission.name, omission.reason) for omission in omissions)


def may_hold_weights(name: str) -> bool:
    """Tell by its name whether a file, or a member of an archive, could hold weights."""
    # macOS keeps the attributes of a file `x` in a file `._x`, which has the same suffix.
    return name.endswith(_WEIGHT_FILES) and not name.rpartition("/")[2].startswith("._")


def of_file(name: str, reason: str) -> Omission:
    """Return the omission for a file or a member, whose name decides who must hear of it."""
    return Omission(name, reason, "weights" if may_hold_weights(name) else "aside")


def stray_bytes(
    file: FileReader, start: int, stop: int, what: str = "follow the end of its content"
) -> list[Omission]:
    """Return the omission for some bytes of a file, if there are any. `what` says what they do."""
    if start >= stop:
        return []
    name = f"bytes {start}-{stop}"
    fingerprint = functools.partial(digest, file, start, stop)
    return [Omission(name, f"{size(stop - start)} that {what}", "weights", fingerprint)]


def digest(file: FileReader, start: int, stop: int) -> bytes:
    """Return a hash of some bytes of a file."""
    hasher = xxh3_128()
    for offset in range(start, stop, _HASHED_AT_ONCE):
        hasher.update(file.read_bytes(offset, min(stop, offset + _HASHED_AT_ONCE)))
    return hasher.digest()


def kinds_to_warn_of(like: object, changes: TreeChanges) -> tuple[str, ...]:
    """Return the omissions that earn a warning. State does only if the whole was asked for."""
    is_whole = like is None and changes.at is None and changes.select is None
    return ("weights", "state") if is_whole else ("weights",)


def warning_of(location: object, omissions: Sequence[Omission]) -> list[str]:
    """Return the one warning that names some omissions, if there are any."""
    if not omissions:
        return []
    by_reason: dict[str, list[str]] = {}
    for omission in omissions:
        by_reason.setdefault(omission.reason, []).append(omission.name)
    groups = some([f"{some(names)} ({reason})" for reason, names in by_reason.items()], 5)
    text = f"{printable(location)} holds more than was restored. Left out: {groups}."
    return [f"{text} jaxckpt.inspect(path).left_out lists it all."]


def listed(left_out: Sequence[LeftOut], title: str = "Left out") -> list[str]:
    """Return the lines of a report that name what is left out."""
    if not left_out:
        return []
    return [f"{title}: {count(len(left_out), 'thing')}", *text_table(left_out, 20).split("\n")]
