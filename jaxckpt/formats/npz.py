"""NumPy's npz files: zip archives with one npy file for each array.

Nothing is unpickled, and what a header declares is checked before any memory is allocated.
"""

import contextlib
import io
import warnings
import zipfile
from typing import Any

import numpy as np

from jaxckpt.containers import npy
from jaxckpt.containers.json_files import leads_outside
from jaxckpt.containers.signatures import NPY
from jaxckpt.containers.zips import Member, check_member, extent, open_archive, unread
from jaxckpt.errors import CheckpointError, UnsupportedError
from jaxckpt.formats.exports import embedded_outline
from jaxckpt.formats.exports.leaf_names import NamingRules, bytes_of, name_leaves, spec_of, texts
from jaxckpt.formats.format import Author, Format
from jaxckpt.sources import strided
from jaxckpt.sources.base import Source
from jaxckpt.sources.lazy import TreeSource
from jaxckpt.sources.omissions import Omission
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.base import FileReader
from jaxckpt.stores.destination import Destination
from jaxckpt.text import size
from jaxckpt.tree.encoding import require
from jaxckpt.tree.outline import ArraySpec

_SUFFIX = ".npy"
_LONGEST_FIELD = (1 << 16) - 1
"""The most bytes that a zip file allows in a name or a comment."""


def _recognises(file: FileReader) -> bool:
    """Accept a zip of npy files. One with a pickle in it is left to the reader of legacy files."""
    archive = open_archive(file)
    if archive is None:
        return False
    names = archive.namelist()
    has_arrays = not names or any(name.endswith(_SUFFIX) for name in names)
    return has_arrays and not any(_is_pickled(archive, info) for info in archive.infolist())


def _is_pickled(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bool:
    # A damaged member counts as no pickle here. `_open` reports the damage.
    with contextlib.suppress(CheckpointError), parsing(info):
        check_member(info, info.filename)
        with archive.open(info) as stream:
            return npy.holds_pickle(stream)
    return False


def _author_of(file: FileReader) -> Author | None:
    """Tell who wrote an archive, from the zip's directory alone.

    An archive of ours to which another program has added arrays or bytes is no longer ours.
    """
    try:
        archive = open_archive(file)
    except CheckpointError:
        # The directory at the end of the file is lost, but the header at its start still has the
        # name of the first member.
        length = int.from_bytes(file.head[26:28], "little")
        return "another" if file.head[30 : 30 + length].endswith(_SUFFIX.encode()) else None
    if archive is None or not all(name.endswith(_SUFFIX) for name in archive.namelist()):
        return None
    names = [name.removesuffix(_SUFFIX) for name in archive.namelist()]
    fills_the_file = extent(archive, file.stream) == (0, file.size)
    if fills_the_file and embedded_outline.lists(_comments(archive), names):
        return "jaxckpt"
    return "another"


def _comments(archive: zipfile.ZipFile) -> bytes:
    """Return all of an archive's comments joined, which is where `_write` puts our outline."""
    members = (info for info in archive.infolist() if not info.is_dir())
    return archive.comment + b"".join(info.comment for info in members)


def _open(file: FileReader) -> TreeSource:
    """Open an archive as the flat dict that `numpy.load` gives."""
    tree: dict[str, Any] = {}
    left_out = []
    with parsing(file):
        archive = zipfile.ZipFile(file.stream)
        members = [info for info in archive.infolist() if not info.is_dir()]
        for info in members:
            member = Member(archive, file, info)
            name = info.filename.removesuffix(_SUFFIX)
            require(name not in tree, "a name that two members share")
            # No CRC covers the directory, and a wrong length there hides the members that follow.
            require(not _swallows_an_entry(info), "its directory")
            with member.open() as stream:
                if name != info.filename or stream.read(len(NPY)) == NPY:
                    stream.seek(0)
                    array = npy.lazy_array(stream, member.size, member.fill, member.name)
                    tree[name] = array
                    if array is None or array.problem:
                        continue
                    if stream.tell() + array.spec.nbytes < member.size:
                        left_out.append(
                            Omission(f"the end of {name}", "bytes that follow its array")
                        )
                else:  # Like `numpy.load`, give a member that is no npy file as its bytes.
                    data = ArraySpec((member.size,), np.dtype("u1"), "numpy")
                    tree[name] = strided.stored_array(data, member.fill, 0)
        source = TreeSource(
            "npz",
            file,
            tree,
            stored=file.size,
            left_out=left_out + unread(archive, file, archive.namelist()),
            separator="/",
            has_checksums=True,
            is_general_container=True,
            is_unordered=True,
        )
    return embedded_outline.applied(source, _comments(archive))


def _swallows_an_entry(info: zipfile.ZipInfo) -> bool:
    """Tell whether a member's comment or extra field has run over the next directory entry."""
    return b"PK\x01\x02" in info.comment or b"PK\x01\x02" in info.extra[28:]


def _described(spec: ArraySpec) -> Any:
    """Return an array's dtype in the form that an npy header holds."""
    with warnings.catch_warnings(action="ignore"):  # It warns that a dtype's metadata is dropped.
        return np.lib.format.dtype_to_descr(spec.dtype)


def _header(spec: ArraySpec) -> bytes:
    buffer = io.BytesIO()
    fields = {"descr": _described(spec), "fortran_order": False, "shape": spec.shape}
    np.lib.format.write_array_header_1_0(buffer, fields)
    return buffer.getvalue()


def _fits_in_header(spec: ArraySpec) -> bool:
    try:
        _header(spec)
    except ValueError:
        return False
    return True


def _objection(name: tuple[str, ...], spec: ArraySpec | None) -> str | None:
    """Say why a leaf cannot be written. `spec` is None for a Python value."""
    (text,) = name
    if leads_outside(text) or len(text.encode()) + len(_SUFFIX) > _LONGEST_FIELD:
        return "has a name that a zip file must not hold"
    if spec is not None and spec.dtype.names is not None and not _fits_in_header(spec):
        return "has more fields than a header of NumPy's can hold, or names outside Latin-1"
    if spec is None:
        return None
    # NumPy would write bfloat16 and its kin as anonymous bytes.
    with contextlib.suppress(TypeError, ValueError):
        if np.lib.format.descr_to_dtype(_described(spec)) == spec.dtype:
            return None
    return f"is of dtype {spec.dtype}, which numpy.load would not give back"


_RULES = NamingRules(
    format="npz",
    name=lambda path: ("/".join(texts(path)) if path else "arr_0",),
    value_types=(bool, int, float, complex, str, bytes),
    objection=_objection,
)


def _write(source: Source, destination: Destination) -> None:
    """Write an uncompressed archive, with our outline spread over its comments."""
    entries = name_leaves(source.outline, _RULES)
    embedded = embedded_outline.encode(source, entries)
    # Each member has a comment, and so has the archive itself.
    room = _LONGEST_FIELD * (len(entries) + 1)
    if len(embedded) > room:
        raise UnsupportedError(
            f"The metadata and Python values take {size(len(embedded))}, and this npz file has "
            f"room for {size(room)}. Store large ones as arrays, or use jaxckpt's own format."
        )
    comments = (
        embedded[start : start + _LONGEST_FIELD] for start in range(0, room, _LONGEST_FIELD)
    )
    data = bytes_of(source, entries, lambda dtype: dtype)
    with destination.replace() as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = next(comments)
        for entry, parts in zip(entries, data, strict=True):
            info = zipfile.ZipInfo(entry.name[0] + _SUFFIX)
            info.comment = next(comments)
            with archive.open(info, "w", force_zip64=True) as member:
                member.write(_header(spec_of(source, entry)))
                member.writelines(parts)


FORMAT = Format(
    name="npz",
    recognises=_recognises,
    open_file=_open,
    write=_write,
    check_leaves=lambda outline: name_leaves(outline, _RULES),
    author_of=_author_of,
    suffix=".npz",
)
