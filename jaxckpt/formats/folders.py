"""Names and JSON from the files of a folder. No name may lead out of the folder."""

import json
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from jaxckpt.errors import CorruptError
from jaxckpt.formats.damage import parsing
from jaxckpt.stores.files import open_regular
from jaxckpt.tree.display import printable


def leads_outside(name: str) -> bool:
    """Tell whether a relative name could leave its folder, on any system."""
    return bool(PureWindowsPath(name).anchor) or ".." in re.split(r"[\\/]", name) or "\0" in name


def reach_of(listing: Path) -> Path:
    """Return the folder within which the links beside a listing of files may point.

    That is its own folder, unless the listing is a link itself. Then it is part of a cache such as
    Hugging Face's, where every file is a link into a common store.
    """
    return Path(os.path.commonpath([listing.parent.resolve(), listing.resolve().parent]))


def is_within(path: Path, reach: Path) -> bool:
    """Tell whether a path lies in a folder once every link is followed."""
    return Path(os.path.realpath(path)).is_relative_to(reach)


def outside(listing: Path, name: str) -> CorruptError:
    """Return the error for a name that leaves its folder."""
    return CorruptError(
        f"{printable(listing)} points outside its folder, to {name!r}, which is never read. "
        "If that file belongs to the checkpoint, copy it into the folder."
    )


def read_bytes(path: Path) -> bytes:
    """Return the content of a regular file."""
    with open(open_regular(str(path))[0], "rb") as file:
        return file.read()


def read_json(path: Path) -> Any:
    """Return a JSON file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    data = read_bytes(path)
    with parsing(path):
        try:
            return parse_json(data)
        except UnicodeDecodeError:
            cause = "is not text in UTF-8, UTF-16 or UTF-32. If it was edited, save it as UTF-8"
        except json.JSONDecodeError as error:
            cause = (
                f"is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}. "
                "Correct it, or download it again"
            )
    raise CorruptError(f"{printable(path)} {cause}.")


def parse_json(data: bytes) -> Any:
    """Parse JSON. A key that is given twice, with two values, is a `ValueError`."""

    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        for key, value in pairs if len(found) < len(pairs) else ():
            if found[key] != value:
                raise ValueError(f"it gives {key!r} twice")
        return found

    return json.loads(data, object_pairs_hook=unambiguous)
