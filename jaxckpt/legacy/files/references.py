"""Arrays that a pickle only refers to: members of its archive, and joblib's side files."""

import posixpath
import re
from collections.abc import Callable

import numpy as np

from jaxckpt import pickles
from jaxckpt.errors import CorruptError, NotFoundError, UnsupportedError
from jaxckpt.legacy.files.parts import Array, Compressed, Other, Part, Pickles
from jaxckpt.pickles import Blob, Instance, Pickle
from jaxckpt.pickles.arrays import become_array
from jaxckpt.stores.base import FileReader
from jaxckpt.text import printable

# pkl_utils writes TYPE.NAME. Blocks writes #TYPE.KEY, and later #1TYPE.CONTEXT.KEY.
PERSISTENT_ID = re.compile(
    r"(?P<mark>#1|#|)(?P<type>numpy_ndarray|cuda_ndarray|ndarray|gpuarray)\.(?P<rest>.*)", re.DOTALL
)


def member_of(persistent_id: object) -> str | None:
    """Return the name of the array that a persistent id stands for."""
    match = PERSISTENT_ID.fullmatch(pickles.as_text(persistent_id) or "")
    if match is None:
        return None
    return match["rest"].partition(".")[2] if match["mark"] == "#1" else match["rest"]


def supply_persistents(pickle: Pickle, arrays: dict[str, np.ndarray], name: object) -> None:
    """Give each persistent id its array."""
    for node in pickle.persistents:
        member = member_of(node.id)
        if member is None:
            raise UnsupportedError(
                f"{name} refers to data outside the pickle, in a way that only the program that "
                "wrote it knows. If it is a PyTorch file, read it with jaxckpt.restore."
            )
        if member not in arrays:
            raise CorruptError(
                f"{name} lacks the array {printable(member)}, which its pickle refers to. "
                "Give the whole archive, as Theano or Blocks wrote it."
            )
        node.value = arrays[member]


def side_file_wrappers(pickle: Pickle) -> list[Instance]:
    """Return old joblib's stand-ins for arrays that lie in files of their own."""
    nodes = {id(node): node for node in pickle.events if type(node) is Instance}
    return [node for node in nodes.values() if node.class_name.endswith("NDArrayWrapper")]


def supply_side_files(pickle: Pickle, read: Callable[[str], Part], name: object) -> None:
    """Turn each of old joblib's stand-ins into the array that `read` finds under its file name."""
    for node in side_file_wrappers(pickle):
        file_name = posixpath.basename(
            (pickles.as_text(node.get("filename")) or "").replace("\\", "/")
        )
        if file_name in ("", ".", "..") or "\0" in file_name or ":" in file_name:
            raise CorruptError(f"{name} names a side file that cannot exist in its folder.")
        part = read(file_name)
        if isinstance(part, Compressed):
            part = part.inner
        if isinstance(part, Other) and type(node.get("state")) is tuple:
            become_array(node, (*node["state"], Blob("string", memoryview(bytearray(part.data)))))
        elif isinstance(part, Pickles) and type(part.pickles[0].root) is Instance:
            pickle.events[:0] = part.pickles[0].events
            become_array(node, part.pickles[0].root.state)
        elif isinstance(part, Array):
            become_array(node, None)
            node.value = part.value
        else:
            raise CorruptError(f"{printable(file_name)}, a side file of {name}, holds no array.")


def open_side_file(file: FileReader, name: str) -> FileReader:
    """Open a side file, which must be a plain file in the pickle's own folder."""
    try:
        side = file.folder.child(name)
        if side.kind() != "file":
            raise missing_side_file(name, file)
    except UnicodeError:
        raise missing_side_file(name, file) from None
    if not file.folder.stays_inside(name, file.name):
        raise UnsupportedError(
            f"{printable(side)} is a link out of the model's folder, and is not followed. "
            "Copy the file itself there."
        )
    return file.folder.open(name)


def missing_side_file(file_name: str, name: object) -> NotFoundError:
    """Return the error for a side file that is not there."""
    return NotFoundError(
        f"{name} needs its side file {printable(file_name)}, which is missing. joblib wrote each "
        "array to a file of its own: put them all in the pickle's folder."
    )
