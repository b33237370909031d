"""What a legacy file holds, whatever it is wrapped in."""

import functools
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from jaxckpt import pickles
from jaxckpt.containers import signatures
from jaxckpt.errors import CorruptError, NotFoundError, UnsupportedError, warn
from jaxckpt.formats import non_models, refused
from jaxckpt.legacy.files import references
from jaxckpt.legacy.files.parts import (
    UNINITIALISED,
    Archive,
    Array,
    Compressed,
    Datasets,
    Other,
    Part,
    Pickles,
)
from jaxckpt.legacy.files.reading import PartReader
from jaxckpt.legacy.files.streams import Budget
from jaxckpt.pickles import Absent, Inert
from jaxckpt.sources.omissions import Omission, of_file, warning_of
from jaxckpt.stores import Location, Store, open_file, open_store
from jaxckpt.stores.base import FileReader
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable, without_secrets

FilePath = str | os.PathLike[str]


@dataclass(eq=False)
class UnpackedFile:
    """A file's objects, with every array that they refer to in place."""

    path: str
    part: Part
    budget: Budget
    folder: Store
    root: Inert = None
    """The pickled object, a list of several, or a dict of an archive's members."""
    several: bool = False
    """Whether `root` is a list of pickles that stand in a row."""
    named: bool = False
    """Whether `root` is a dict whose keys are the names in an archive or an HDF5 file."""
    attributes: dict[str, Any] = field(default_factory=dict)
    """The attributes of an HDF5 file, under `object/attribute`."""
    members: dict[str, np.ndarray] = field(default_factory=dict)
    """The arrays that pkl_utils or Blocks stored beside a pickle, by name."""
    left_out: list[Omission] = field(default_factory=list)
    """What it holds beside `root`."""
    refusals: list[UnsupportedError] = field(default_factory=list)
    """The error for each member of its archives that is a model which jaxckpt does not read."""
    inner_files: list["UnpackedFile"] = field(default_factory=list)
    """The pickles and archives that it holds as bytes, once those have been opened."""


def read_and_warn(path: Location) -> UnpackedFile:
    """Read a file for a call that has no `left_out`, and warn of what may have been weights."""
    file = read(path)
    warn(
        *warning_of(
            file.path, [omission for omission in file.left_out if omission.kind == "weights"]
        )
    )
    return file


def read(path: Location) -> UnpackedFile:
    """Read a file. Nothing outside its folder is opened."""
    if not isinstance(path, str | os.PathLike | Store):
        raise UnsupportedError(f"Give the path of a model file, not a {type(path).__name__}.")

    @functools.cache
    def side_file(name: str) -> Part:
        with references.open_side_file(file, name) as side:
            return reader.read(side, raw=name.endswith(".z"))

    with _open(path) as file:
        if signatures.kind_of(file.head, file.stream) is None:
            other = refused.of_file(file)
            if other:
                raise other.error(file)
        reader = PartReader(Budget(printable(file)), file.folder)
        file.expect_bulk()
        contents = UnpackedFile(str(file), reader.read(file), reader.budget, file.folder)
        file.check_unchanged()
    return _completed(contents, reader, side_file)


def _open(path: Location) -> FileReader:
    try:
        return open_file(path)
    except NotFoundError:
        # A SavedModel is a folder, and TensorFlow names a checkpoint by a prefix of its files.
        store = open_store(path)
        if store.path is not None and store.kind() is None:
            folder, name = store.split()
            refused.refuse_known(Folder(folder), f"{name}.")
        elif store.path is not None and "saved_model.pb" in store.names():
            refused.refuse_known(Folder(store))
        raise


def read_inside(file: FileReader, outer: UnpackedFile, depth: int) -> UnpackedFile:
    """Read bytes that a pickle holds, at that pickle's expense."""

    def side_file(name: str) -> Part:
        raise references.missing_side_file(name, file)

    reader = PartReader(outer.budget, outer.folder)
    contents = UnpackedFile(outer.path, reader.read_inside(file, depth), outer.budget, outer.folder)
    return _completed(contents, reader, side_file, str(file))


def _completed(
    contents: UnpackedFile,
    reader: PartReader,
    side_file: Callable[[str], Part],
    label: str | None = None,
) -> UnpackedFile:
    """Give a file its root, and name the members of its archives that are not in that."""
    unread = []
    for name, data in _unread_members(contents.part):
        omission = of_file(name, "a member of no known kind")
        other = refused.by_content(name, data[: 4 * signatures.HEAD], data[-8:])
        if other:
            reason = f"{other.what}, which jaxckpt does not read"
            omission = Omission(
                name, reason, "aside" if refused.is_description(name) else "weights"
            )
            contents.refusals.append(other.error(label or contents.budget.name, "holds"))
        if omission.kind == "weights":
            omission = omission._replace(fingerprint=functools.partial(xxh3_128_digest, data))
        unread.append(omission)
    contents.root = _root(contents.part, contents, side_file, {})
    contents.left_out = reader.passed_over + unread
    return contents


def _unread_members(part: Part, prefix: str = "") -> Iterator[tuple[str, bytes]]:
    """Yield the name and bytes of each member of a file's archives that is of no kind we read."""
    if isinstance(part, Compressed):
        yield from _unread_members(part.inner, prefix)
    if not isinstance(part, Archive):
        return
    for name, member in part.members.items():
        inner = member.inner if isinstance(member, Compressed) else member
        if isinstance(inner, Other) and not name.endswith(".z"):
            yield prefix + name, inner.data
        yield from _unread_members(member, f"{prefix}{name}/")


@contextmanager
def naming(path: Location) -> Iterator[None]:
    """Add the file's name to the error of a damaged array, which is decoded far from its file."""
    try:
        yield
    except CorruptError as error:
        if not error._lacks_file_name:
            raise
        raise CorruptError(f"{printable(without_secrets(path))}: {error}") from None


def _root(
    part: Part,
    contents: UnpackedFile,
    side_file: Callable[[str], Part],
    arrays: dict[str, np.ndarray],
) -> Inert:
    """Return the object that a part holds, and note in `contents` what kind of root that is."""
    contents.several = contents.named = False
    if isinstance(part, Compressed):
        return _root(part.inner, contents, side_file, arrays)
    if isinstance(part, Archive):
        return _archive_root(part, contents)
    if isinstance(part, Datasets):
        contents.named = True
        contents.attributes = part.attributes
        return part.arrays
    if not isinstance(part, Pickles):
        return part.value if isinstance(part, Array) else None
    for pickle in part.pickles:
        references.supply_persistents(pickle, arrays, contents.budget.name)
        references.supply_side_files(pickle, side_file, contents.budget.name)
    roots = [pickle.root for pickle in part.pickles]
    if _is_unset(part):
        return Absent(UNINITIALISED)
    contents.several = len(roots) > 1
    return roots if contents.several else roots[0]


def _archive_root(archive: Archive, contents: UnpackedFile) -> Inert:
    members = dict(archive.members)
    arrays = _take_stored_arrays(members)
    contents.members.update(arrays)
    sides: set[str] = set()

    def root_of(key: str) -> Inert:
        def side_file(name: str) -> Part:
            side = posixpath.join(posixpath.dirname(key), name)
            if side not in members:
                raise references.missing_side_file(name, contents.budget.name)
            sides.add(side)
            return members[side]

        return _root(members[key], contents, side_file, arrays)

    roots = {key: root_of(key) for key, part in members.items() if not isinstance(part, Other)}
    roots = {key: root for key, root in roots.items() if key not in sides}
    if not roots and not arrays and not contents.refusals:
        _refuse_stand_ins(members, contents.budget.name)
    if not any(key.endswith(".npy") for key in roots) and len(roots) == 1:
        (key,) = roots
        return root_of(key) if len(members) > 1 and not sides else roots[key]
    named = {key.removesuffix(".npy"): root for key, root in roots.items()}
    named = named if len(named) == len(roots) else roots
    contents.several = False
    contents.named = True
    if not named or not all(re.fullmatch(r"arr_\d{1,9}", key) for key in named):
        return named
    # `np.savez(file, *values)`, or `np.savez(file, values)` when their shapes differ.
    values = [named[key] for key in sorted(named, key=lambda key: int(key[4:]))]
    contents.named = False
    return values[0] if len(values) == 1 and isinstance(values[0], pickles.Instance) else values


def _refuse_stand_ins(members: dict[str, Part], name: object) -> None:
    """Say what an archive holds in place of a model, if that is plain to see."""
    for key, part in members.items():
        if isinstance(part, Other) and (len(members) == 1 or signatures.is_pointer(part.data)):
            head = part.data[: signatures.HEAD]
            label = f"{printable(key)} in {name}"
            raise non_models.no_model(head, label) or non_models.unknown(head, label)


def _take_stored_arrays(members: dict[str, Part]) -> dict[str, np.ndarray]:
    """Remove from an archive's members the arrays that persistent ids name, and return them."""
    parameters = members.get("_parameters")
    if isinstance(parameters, Archive):
        del members["_parameters"]
        stored = parameters.members.items()
        return {k.removesuffix(".npy"): v.value for k, v in stored if isinstance(v, Array)}
    if "pkl" not in members:
        return {}
    arrays = {key: part.value for key, part in members.items() if isinstance(part, Array)}
    for key in arrays:
        del members[key]
    return arrays


def _is_unset(part: Pickles) -> bool:
    """Tell whether a part is `np.asarray(None)`, as Chainer saves an uninitialised parameter."""
    items = pickles.object_items(part.pickles[0].root) if part.header else None
    return items is not None and len(items) == 1 and items[0] is None
