"""Every format, and the only code that chooses among them by name."""

import importlib
import os
from collections.abc import Iterator
from typing import Literal

from jaxckpt.errors import UnsupportedError
from jaxckpt.formats.format import Format
from jaxckpt.operations.foreign_suffixes import refuse_foreign_suffix
from jaxckpt.stores.destination import Destination

FormatName = Literal["jaxckpt", "orbax", "safetensors", "flax", "npz"]
"""The formats that can be written."""

OWN = Format(name="jaxckpt")
"""Our own format. It is opened before any other is tried, and is written in parts, by a plan."""

ROWS = [
    "jaxckpt.formats.t5x",  # Its folders look like Orbax's old ones.
    "jaxckpt.formats.orbax.format",
    "jaxckpt.formats.torch.distributed",
    "jaxckpt.formats.safetensors",  # The length that opens its files can look like any signature.
    "jaxckpt.formats.torch.files",
    "jaxckpt.formats.flax",
    "jaxckpt.formats.keras",
    "jaxckpt.formats.packed",  # It takes the zips whose checkpoints an npz would give as bytes.
    "jaxckpt.formats.npz",
    "jaxckpt.formats.equinox",
    "jaxckpt.formats.npy",
    "jaxckpt.formats.hdf5",
    "jaxckpt.formats.zarr",
    "jaxckpt.formats.refused",
    "jaxckpt.legacy.format",  # It takes every file, and so comes last.
]
"""The module of each `FORMAT`, in the order in which they are tried and preferred."""


def formats() -> Iterator[Format]:
    """Yield each format. Its module is imported only when its turn comes."""
    yield OWN
    for row in ROWS:
        yield importlib.import_module(row).FORMAT


def format_to_write(name: str | None, destination: Destination) -> Format:
    """Return the format of that name, or else that of the destination's suffix, or else our own."""
    destination.store.check_writable()
    writable = (one for one in formats() if one is OWN or one.write is not None)
    if name is None:
        suffix = os.path.splitext(destination.store.location)[1].lower()
        format = next((one for one in writable if one.suffix == suffix), OWN)
        if format is OWN:
            refuse_foreign_suffix(destination.store, OWN.name)
    else:
        passed = []
        for format in writable:
            if format.name == name:
                break
            passed.append(format.name)
        else:
            raise UnsupportedError(f"There is no format {name!r}. Choose from {', '.join(passed)}.")
    if format is not OWN and (destination.base or destination.compress):
        raise UnsupportedError(
            f"base and compress belong to jaxckpt's own format, not to {format.name}."
        )
    return format
