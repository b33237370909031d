"""Names and JSON from the files of a folder. No name may lead out of the folder."""

import json
import re
from pathlib import PureWindowsPath
from typing import Any

from jaxckpt.errors import CorruptError
from jaxckpt.limits import Limit
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores import Location, Store, open_store
from jaxckpt.text import printable

LISTING_BYTES = Limit("JAXCKPT_MAX_LISTING_BYTES", 200_000_000, "bytes in a listing of arrays")
LISTING_ITEMS = Limit("JAXCKPT_MAX_LISTING_ITEMS", 4_000_000, "items of JSON")


def leads_outside(name: str) -> bool:
    """Tell whether a relative name could leave its folder, on any system."""
    return bool(PureWindowsPath(name).anchor) or ".." in re.split(r"[\\/]", name) or "\0" in name


def outside(listing: object, name: str) -> CorruptError:
    """Return the error for a name that leaves its folder."""
    return CorruptError(
        f"{printable(listing)} points outside its folder, to {name!r}, which is never read. "
        "If that file belongs to the checkpoint, copy it into the folder."
    )


def require_beside(listing: Store, name: str) -> None:
    """Refuse a name in a listing of files, unless it stays in that listing's folder."""
    folder, own_name = listing.split()
    if leads_outside(name) or not name.isprintable() or not folder.stays_inside(name, own_name):
        raise outside(listing, name)


def missing(listing: object, name: str) -> CorruptError:
    """Return the error for a file that a listing names, and that is not there."""
    return CorruptError(
        f"{printable(listing)} needs {name!r}, which is missing. Download or copy that file too."
    )


def read_bytes(path: Location) -> bytes:
    """Return the content of a regular file."""
    folder, name = open_store(path).split()
    with folder.open(name) as file:
        LISTING_BYTES.check(file.size, printable(path))
        return file.stream.read()


def read_json(path: Location) -> Any:
    """Return a JSON file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    data = read_bytes(path)
    with parsing(path):
        try:
            return parse_json(data, path)
        except UnicodeDecodeError:
            cause = "is not text in UTF-8, UTF-16 or UTF-32. If it was edited, save it as UTF-8"
        except json.JSONDecodeError as error:
            rest = error.doc[error.pos : error.pos + 12]
            found = repr(rest) if rest else "nothing"
            cause = (
                f"is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}, "
                f"where it has {found}. Correct it, or download it again"
            )
    raise CorruptError(f"{printable(path)} {cause}.")


def parse_json(data: bytes, path: object) -> Any:
    """Parse JSON. A key that is given twice, with two values, is a `ValueError`."""

    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entries = dict(pairs)
        if len(entries) < len(pairs):
            for key, value in pairs:
                if entries[key] != value:
                    raise ValueError(f"it gives {key!r} twice")
        return entries

    # Each item costs Python up to 30 times its bytes.
    LISTING_ITEMS.check(sum(map(data.count, (b",", b"[", b"{"))), printable(path))
    return json.loads(data, object_pairs_hook=unambiguous)
