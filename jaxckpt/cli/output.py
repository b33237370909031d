"""What the commands print: lines of text, numbers for people, and strict JSON."""

import dataclasses
import json
import math
import os
import shlex
from collections.abc import Mapping
from typing import Any

from jaxckpt.text import printable, without_secrets


def say(*texts: object) -> None:
    """Print each text. No control character gets through but the line ends."""
    lines = (line for text in texts for line in str(text).split("\n"))
    print("\n".join(map(printable, lines)), flush=True)


def say_json(data: Any) -> None:
    """Print data as ASCII JSON that any parser takes."""
    print(json.dumps(plain(data), indent=2, allow_nan=False), flush=True)


def plain(data: Any) -> Any:
    """Return data in JSON's types. What JSON lacks becomes text, such as `"nan"` and `"-inf"`."""
    if data is None or isinstance(data, str):
        return data
    if isinstance(data, int):
        return data if data.bit_length() < 1024 else hex(data)
    if isinstance(data, float):
        return data if math.isfinite(data) else str(data)
    if isinstance(data, Mapping):
        return {str(key): plain(value) for key, value in data.items()}
    if isinstance(data, list | tuple | set | frozenset):
        return [plain(item) for item in data]
    if isinstance(data, type):
        return repr(data)
    if dataclasses.is_dataclass(data):
        names = (field.name for field in dataclasses.fields(data))
        return {name: plain(getattr(data, name)) for name in names if not name.startswith("_")}
    if hasattr(data, "tolist"):
        values = data.tolist()
        # A `longdouble` gives itself back, and would be converted without end.
        if type(values) is not type(data):
            return plain(values)
    return str(data)


def as_typed(path: str) -> str:
    """Return a path as one word for a shell, since people paste the commands that we print."""
    path = without_secrets(path)
    if path.startswith("-"):
        path = f"./{path}"
    if path.isprintable():
        return shlex.quote(path)
    escaped = (
        character
        if character.isprintable() and character not in "\\'"
        else "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
        for character in path
    )
    return f"$'{''.join(escaped)}'"


def number(value: float | None, digits: int = 4) -> str:
    """Return a number in few characters. An integer keeps all its digits."""
    if value is None:
        return ""
    return f"{value:,}" if isinstance(value, int) else f"{value:.{digits}g}"


def duration(seconds: float) -> str:
    """Return a time span, such as `340 ms`, `12.5 s`, `3 min 20 s` or `2 d 5 h`."""
    if not math.isfinite(seconds) or seconds < 0:
        return f"{seconds:.3g} s"
    if seconds < 59.95:
        return f"{seconds * 1000:.0f} ms" if 0 < seconds < 0.9995 else f"{seconds:.3g} s"
    if round(seconds) < 3600:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    if round(seconds / 60) < 24 * 60:
        return "{} h {} min".format(*divmod(round(seconds / 60), 60))
    return "{} d {} h".format(*divmod(round(seconds / 3600), 24))
