"""HDF5 files as nested dicts. Their attributes are the metadata, under `object/attribute`."""

import contextlib

from jaxckpt.containers import signatures
from jaxckpt.formats.format import Format
from jaxckpt.sources.lazy import TreeSource
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.base import FileReader
from jaxckpt.text import printable


def _open(file: FileReader) -> TreeSource:
    from jaxckpt.containers.hdf5 import Hdf5File

    with parsing(file):
        opened = Hdf5File(file.stream, printable(file))
        source = TreeSource("hdf5", file, opened.tree, stored=file.size, metadata=opened.attributes)
    with contextlib.ExitStack() as stack:
        stack.callback(opened.close)
        source = source.with_facts(
            left_out=opened.omissions(file), is_general_container=True, is_unordered=True
        )
        return source.owning(stack)


FORMAT = Format(
    name="hdf5",
    recognises=lambda file: signatures.kind_of(file.head, file.stream) == "hdf5",
    open_file=_open,
)
