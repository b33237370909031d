"""A weight mapping in a TOML file. The file is data, and no code in it runs."""

import re
import tomllib
from collections.abc import Iterator
from typing import Any

from jaxckpt.containers.json_files import read_bytes
from jaxckpt.errors import NotFoundError, UnsupportedError
from jaxckpt.mapping.table import From
from jaxckpt.text import printable, typed_lines, without_secrets

_FORM = 'An entry is "our/path" = "their.name", or = { names = "their.name", axes = "a b -> b a" }.'
_SIGNS_OF_AN_ENTRY = {"names", "axes", "via", "name", "from"}


def read_mapping(path: str) -> dict[str, Any]:
    """Return the table that a file holds."""
    shown = printable(without_secrets(path))
    try:
        lines = typed_lines(read_bytes(path))
    except FileNotFoundError:
        raise NotFoundError(f"There is no mapping file at {shown}.") from None
    if lines is None:
        raise UnsupportedError(f"{shown} is not text. A mapping is a TOML file.")
    try:
        entries = list(_entries(tomllib.loads("\n".join(lines)), ""))
    except RecursionError:
        raise UnsupportedError(f"{shown} is nested too deeply to be a mapping. {_FORM}") from None
    except tomllib.TOMLDecodeError as error:
        # Before Python 3.14, only the text of this error has its line.
        numbers = re.findall(r"at line (\d+),", str(error))
        line = "".join(f"\n  {printable(lines[int(n) - 1][:200])}" for n in numbers[-1:])
        raise UnsupportedError(f"{shown} is not valid TOML: {error}{line}\n{_FORM}") from None
    table: dict[str, Any] = {}
    for key, value in entries:
        if key in table:
            raise UnsupportedError(f"{shown} has two entries for {printable(key)}. Keep one.")
        table[key] = _as_from(value, f"{shown}, {printable(key)}")
    if not table:
        raise UnsupportedError(f"{shown} has no entries. {_FORM}")
    return table


def _entries(section: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield each entry. The name of a section, and a dotted key, are levels of our path."""
    for key, value in section.items():
        if isinstance(value, dict) and _SIGNS_OF_AN_ENTRY.isdisjoint(value):
            yield from _entries(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def _as_from(value: Any, where: str) -> Any:
    if not isinstance(value, dict):
        return value
    if "via" in value:
        raise UnsupportedError(f"{where}: via takes functions, so it works in Python only.")
    if "names" not in value:
        raise UnsupportedError(f"{where} has no names. {_FORM}")
    sizes = {
        name: _as_size(size, f"{where}, {name}")
        for name, size in value.items()
        if name not in ("names", "axes", "flip")
    }
    return From(value["names"], value.get("axes"), flip=value.get("flip"), **sizes)


def _as_size(value: Any, where: str) -> Any:
    if not isinstance(value, dict):
        return value
    bounds: dict[str, Any] = {"start": 0, "stop": None, "step": 1} | value
    if len(bounds) > 3 or set(map(type, bounds.values())) != {int} or not bounds["step"]:
        raise UnsupportedError(
            f"{where} will not do. Write a size as h = 9, parts as h = [9, 3, 3], and the numbers "
            "of a placeholder as l = { start = 3, stop = 61 }."
        )
    return range(*bounds.values())
