"""A flat dict of arrays in each format, as its own library writes it where that is at hand.

Each writer takes the dict and an unused path, and returns the path to open.
"""

import io
import json
import pickle
import zipfile

import equinox as eqx
import h5py
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
import tensorstore
from flax import serialization

import jaxckpt


def own(arrays, path):
    jaxckpt.save(arrays, path)
    return path


def orbax(arrays, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, arrays)
    return path


def bare_orbax(arrays, path):
    (orbax(arrays, path) / "_METADATA").unlink()
    return path


def zarr(arrays, path):
    for name, array in arrays.items():
        spec = {"driver": "zarr", "kvstore": f"file://{path}/{name}"}
        layout = tensorstore.ChunkLayout(chunk_shape=[-(-n // 8) for n in array.shape])
        options = {"dtype": array.dtype, "shape": array.shape, "chunk_layout": layout}
        tensorstore.open(spec, create=True, **options).result().write(array).result()
    return path


def t5x_spec(name, array):
    kvstore = {"driver": "gcs", "bucket": "t5x-dummy-bucket", "path": f"{name}/"}
    metadata = {"shape": list(array.shape)}
    return {"driver": "zarr", "dtype": array.dtype.name, "kvstore": kvstore, "metadata": metadata}


def t5x(arrays, path):
    """T5X needs TensorFlow, so this does with TensorStore and Flax what it would."""
    specs = {name: t5x_spec(name, array) for name, array in arrays.items()}
    (zarr(arrays, path) / "checkpoint").write_bytes(serialization.msgpack_serialize(specs))
    return path


def safetensors_file(arrays, path):
    safetensors.numpy.save_file(arrays, path)
    return path


def hub_folder(arrays, path):
    path.mkdir()
    names = {
        name: f"model-0000{n}-of-0000{len(arrays)}.safetensors" for n, name in enumerate(arrays)
    }
    for name, file in names.items():
        safetensors_file({name: arrays[name]}, path / file)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    return path


def flax(arrays, path):
    path.write_bytes(serialization.to_bytes(arrays))
    return path


def npz(arrays, path):
    with open(path, "wb") as file:
        np.savez(file, **arrays)
    return path


def equinox(arrays, path):
    with open(path, "wb") as file:
        eqx.tree_serialise_leaves(file, arrays)
    return path


def hdf5(arrays, path):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            if array.dtype.name == "bfloat16":
                file.create_dataset(name, data=array.view("V2")).attrs["dtype"] = "bfloat16"
            else:
                file[name] = array
    return path


def keras(arrays, path):
    """Keras stores only a model's weights, so this packs any arrays as it would."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("model.weights.h5", hdf5(arrays, io.BytesIO()).getvalue())
    return path


def pickled(arrays, path):
    path.write_bytes(pickle.dumps(arrays))
    return path


def npy(arrays, path):
    with open(path, "wb") as file:
        np.save(file, arrays["w"])
    return path


# Every format is in one of these lists. The first two take a dict of arrays of any usual dtype.
FILES = [safetensors_file, flax, npz, equinox, hdf5, keras, pickled]
FOLDERS = [own, orbax, bare_orbax, zarr, t5x, hub_folder]
ONE_ARRAY = [npy]
