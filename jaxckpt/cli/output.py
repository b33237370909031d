"""What the commands print: lines of text, and strict JSON."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from jaxckpt.tree.display import printable


def say(*blocks: object) -> None:
    """Print each block of lines. No control character gets through but the line ends."""
    lines = (line for block in blocks for line in str(block).split("\n"))
    print("\n".join(map(printable, lines)), flush=True)


def say_json(data: Any) -> None:
    """Print data as ASCII JSON that any parser takes."""
    print(json.dumps(plain(data), indent=2, allow_nan=False), flush=True)


def plain(data: Any) -> Any:
    """Return data in JSON's types. What JSON lacks becomes text, such as `"nan"` and `"-inf"`."""
    if data is None or isinstance(data, str | int):
        return data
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
    if hasattr(data, "tolist") and type(values := data.tolist()) is not type(data):
        return plain(values)
    return str(data)
