"""The suffixes of formats that jaxckpt does not write, each with the way to get such a file."""

import os

from jaxckpt.errors import UnsupportedError
from jaxckpt.formats.native import manifest
from jaxckpt.stores import Store
from jaxckpt.stores.listing import Folder
from jaxckpt.text import argument

_KINDS = {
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


def refuse_foreign_suffix(store: Store, own_format: str) -> None:
    """Refuse to make a folder in our own format under a name that promises another."""
    suffix = os.path.splitext(store.location)[1].lower()
    for suffixes, (kind, cure) in _KINDS.items():
        if suffix in suffixes and manifest.NAME not in Folder(store).entries:
            raise UnsupportedError(
                f"{store} is named as {kind}, which jaxckpt does not write. {cure} For a folder in "
                "jaxckpt's own format, give the name no suffix, or pass "
                f"{argument('format', own_format)}.",
                arguments={"format": own_format},
            )
