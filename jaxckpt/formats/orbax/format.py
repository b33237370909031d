"""Orbax as a format. TensorStore is imported only once something is written or read."""

from jaxckpt.formats.format import Format
from jaxckpt.formats.orbax.reader import open_folder
from jaxckpt.sources.base import Source
from jaxckpt.stores.destination import Destination


def _write(source: Source, destination: Destination) -> None:
    from jaxckpt.formats.orbax.writer import write

    write(source, destination)


FORMAT = Format(name="orbax", open_folder=open_folder, write=_write, is_folder=True)
