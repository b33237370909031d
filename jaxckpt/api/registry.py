"""Every format, and the only code that chooses among them by name.

It also knows the suffixes of formats that jaxckpt does not write, each with the way to get such a
file.
"""

import importlib
import os
from collections.abc import Iterator
from typing import Literal

from jaxckpt.errors import UnsupportedError
from jaxckpt.formats.format import Format
from jaxckpt.native import manifest
from jaxckpt.stores import Store
from jaxckpt.stores.destination import Destination
from jaxckpt.stores.listing import Folder
from jaxckpt.text import argument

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

_FOREIGN_SUFFIXES = {
    (".pkl", ".pickle", ".joblib", ".dill"): (
        "a pickle",
        "To make an old model's pickle load on a CPU, use jaxckpt.legacy.rewrite, or the command "
        'jaxckpt rewrite. To pickle arrays, give pickle.dump what jaxckpt.restore(path, to="numpy")'
        " returns.",
    ),
    (".pt", ".pth", ".bin"): (
        "a PyTorch file",
        "End the path in .safetensors, and read that with safetensors.torch.load_file.",
    ),
    (".h5", ".hdf5", ".keras"): (
        "an HDF5 or Keras file",
        'Take the arrays from jaxckpt.restore(path, to="numpy"), and write them with h5py, or give '
        "them to a Keras model's set_weights and save that.",
    ),
    (".eqx",): (
        "an Equinox file",
        "Give the model to equinox.tree_serialise_leaves. jaxckpt.restore(path, model) returns it.",
    ),
    (".npy",): (
        "a file of one array",
        "End the path in .npz, or give the one array to numpy.save. Neither keeps a dtype that "
        "NumPy lacks, such as bfloat16, so for those end it in .safetensors.",
    ),
    (".zarr",): (
        "a Zarr folder",
        'Take the arrays from jaxckpt.restore(path, to="numpy"), and write them with '
        'zarr.save(folder, **arrays), from a flat dict with keys such as "params/w".',
    ),
    (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst"): (
        "an archive or a compressed file",
        "For one file, end the path in .safetensors, .msgpack or .npz. For an archive, write a "
        "folder without the suffix, and pack it with shutil.make_archive.",
    ),
    (".onnx", ".gguf", ".tflite", ".pb", ".pt2"): (
        "a model with its architecture",
        "A checkpoint holds only the weights. End the path in .safetensors, and give that to the "
        "converter of that format, with the model's code.",
    ),
}
"""By its suffixes, each kind of file that we do not write, and how the user can get one."""


def formats() -> Iterator[Format]:
    """Yield each format. Its module is imported only when its turn comes."""
    yield OWN
    for row in ROWS:
        yield importlib.import_module(row).FORMAT


def format_to_write(name: str | None, destination: Destination) -> Format:
    """Return the format of that name, or else that of the destination's suffix, or else our own."""
    destination.store.check_writable()
    format = _by_suffix(destination.store) if name is None else _by_name(name)
    if format is not OWN and (destination.base or destination.compress):
        raise UnsupportedError(
            f"base and compress belong to jaxckpt's own format, not to {format.name}."
        )
    return format


def _writable_formats() -> Iterator[Format]:
    return (format for format in formats() if format is OWN or format.write is not None)


def _by_name(name: str) -> Format:
    other_names = []
    for format in _writable_formats():
        if format.name == name:
            return format
        other_names.append(format.name)
    raise UnsupportedError(f"There is no format {name!r}. Choose from {', '.join(other_names)}.")


def _by_suffix(store: Store) -> Format:
    suffix = os.path.splitext(store.location)[1].lower()
    format = next((format for format in _writable_formats() if format.suffix == suffix), OWN)
    if format is OWN:
        _refuse_foreign_suffix(store, suffix)
    return format


def _refuse_foreign_suffix(store: Store, suffix: str) -> None:
    """Refuse to make a folder in our own format under a name that promises another."""
    for suffixes, (kind, cure) in _FOREIGN_SUFFIXES.items():
        # A checkpoint that is already there under such a name may still be replaced.
        if suffix in suffixes and manifest.NAME not in Folder(store).entries:
            raise UnsupportedError(
                f"{store} is named as {kind}, which jaxckpt does not write. {cure} For a folder in "
                "jaxckpt's own format, give the name no suffix, or pass "
                f"{argument('format', OWN.name)}.",
                arguments={"format": OWN.name},
            )
