"""The groups and arrays of a Zarr folder, which any library may have written.

TensorStore reads what it can, and zarr-python the text, dates and codecs that it lacks. An array
that neither can decode is unreadable alone.
"""

import collections
import functools
import math
import re
from typing import Any

from jaxckpt.containers.json_files import parse_json
from jaxckpt.containers.zarr import DRIVERS, Arrays
from jaxckpt.errors import CorruptError
from jaxckpt.sources.lazy import Lazy, unreadable
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable
from jaxckpt.tree.encoding import naturals, require

_ATTRIBUTES = ".zattrs"
_REQUIRED = {
    "zarr": ("zarr_format", "shape", "chunks", "dtype"),
    "zarr3": ("zarr_format", "shape", "chunk_grid", "data_type", "codecs"),
}
# TensorStore opens bytes and records too, but as an array of another shape or of one field.
_NUMBERS = re.compile(r"[<>|][biufc]\d+|bool|(u?int|b?float|complex|r)\d\w*")
_OMITTED = {"b": "false", "i": "0", "u": "0", "f": "0", "U": '""', "O": '""'}
"""By the kind of a dtype, the value whose chunks zarr-python does not store, in JSON."""
_CHUNK_OF_VERSION_2 = re.compile(r"\d+([./]\d+)*")


class Nodes:
    """The descriptions of a folder's groups and arrays. Use it while `parsing`."""

    def __init__(self, folder: Folder, arrays: Arrays) -> None:
        self._folder = folder
        self._arrays = arrays
        own = [key for key in arrays.keys if key.rpartition("/")[2] in (*DRIVERS, _ATTRIBUTES)]
        self._texts = arrays.read_descriptions(own)
        self._described = {key: self._parse(key) for key in own}
        self._files: dict[str, str] = {}
        for name, driver in arrays.stored_arrays().items():
            file = f"{name}/{'.zarray' if driver == 'zarr' else 'zarr.json'}".lstrip("/")
            # In Zarr 3, a group is described by a file of the same name as an array is.
            if driver == "zarr" or self._described[file]["node_type"] == "array":
                is_whole = all(field in self._described[file] for field in _REQUIRED[driver])
                require(is_whole, f"the description in {file}")
                self._files[name] = file

    def _parse(self, key: str) -> dict[str, Any]:
        path = f"{self._folder}/{key}"
        with parsing(path):
            content = parse_json(self._texts[key], path)
        if not isinstance(content, dict):
            raise CorruptError(f"{printable(path)} is no JSON object. Copy or download it again.")
        return content

    def attributes(self) -> dict[str, object]:
        """Return the attributes under `object/attribute`, as those of an HDF5 file are."""
        attributes: dict[str, object] = {}
        for key, content in self._described.items():
            owner, _, file = key.rpartition("/")
            items = content if file == _ATTRIBUTES else content.get("attributes") or {}
            attributes |= {f"{owner}/{name}".lstrip("/"): value for name, value in items.items()}
        return attributes

    def open_arrays(self) -> dict[str, Any]:
        """Return each array by its name."""
        options = {}
        for name, file in self._files.items():
            described = self._described[file]
            dtype = described.get("dtype", described.get("data_type"))
            if isinstance(dtype, str) and _NUMBERS.fullmatch(dtype):
                driver = DRIVERS[file.rpartition("/")[2]]
                fills = self._has_fill_value(name)
                options[name] = {"driver": driver, "fill_missing_data_reads": fills}
        opened = self._arrays.open(options, skip_unknown=True)
        return {name: self._array(name, opened.get(name)) for name in self._files}

    def _array(self, name: str, opened: Lazy | None) -> Any:
        file = self._files[name]
        # TensorStore stores every chunk of such an array, so there an absent one is damage. Its
        # descriptions are known by their lack of spaces.
        may_omit_chunks = opened is None or b'": ' in self._texts[file]
        if not self._has_fill_value(name) and may_omit_chunks and self._lacks_chunks(name):
            value = _OMITTED.get(str(self._described[file]["dtype"])[1:2], "their value")
            problem = (
                "has no fill value for the chunks that are absent. zarr-python leaves out blank "
                f'chunks, but they may also be lost. If none is lost, set "fill_value" to {value} '
                f"in {file}"
            )
            return unreadable(problem, None if opened is None else opened.spec)
        if opened is not None:
            return opened
        from jaxckpt.containers import zarr_python

        subject = printable(f"{name or 'The array'} in {self._folder}")
        return zarr_python.open_array(self._arrays, name, self._described[file], subject)

    def _has_fill_value(self, name: str) -> bool:
        """Tell whether absent chunks have a value. If not, the libraries would make up zeros."""
        file = self._files[name]
        return file.endswith("zarr.json") or self._described[file].get("fill_value") is not None

    def _lacks_chunks(self, name: str) -> bool:
        described = self._described[self._files[name]]
        axes = zip(naturals(described["shape"]), naturals(described["chunks"]), strict=True)
        wanted = math.prod(-(-length // max(1, chunk)) for length, chunk in axes)
        return self._stored_chunks[name] < wanted

    @functools.cached_property
    def _stored_chunks(self) -> collections.Counter[str]:
        """How many chunks each array of Zarr 2 has."""
        counts: collections.Counter[str] = collections.Counter()
        for key in self._arrays.keys:
            parts = key.split("/")
            for depth in range(len(parts)):
                owner = "/".join(parts[:depth])
                rest = "/".join(parts[depth:])
                if owner in self._files and _CHUNK_OF_VERSION_2.fullmatch(rest):
                    counts[owner] += 1
        return counts
