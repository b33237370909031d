"""Checkpoints of every format for lazy trees, each with a successor of the same shapes."""

import os
import shutil
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
import zarr
from jax.experimental.array_serialization import pytree_serialization

import jaxckpt
import jaxckpt.orbax
from tests.formats import writers

# "a" is frozen, so that both versions of a file begin alike. No values can be compressed.
_VALUES = np.random.default_rng(0).random((5, 64, 256), "f4")
OLD = {"a": _VALUES[0], "b": _VALUES[1], "w": _VALUES[2]}
NEW = {"a": _VALUES[0], "b": _VALUES[3], "w": _VALUES[4]}


def _orbax_with(arrays, path, **options):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(path, arrays)
    return path


def orbax_folders(arrays, path):
    return _orbax_with(arrays, path, use_ocdbt=False)


def orbax_zarr3_folders(arrays, path):
    return _orbax_with(arrays, path, use_ocdbt=False, use_zarr3=True)


def orbax_unmerged(arrays, path):
    (writers.orbax(arrays, path) / "manifest.ocdbt").unlink()
    return path


def orbax_items(arrays, path):
    """A manager's folder, whose step has an item of Orbax's, one of ours and one of JSON."""
    with ocp.CheckpointManager(path) as manager:
        items = ocp.args.Composite(
            theirs=ocp.args.StandardSave({"a": arrays["a"], "w": arrays["w"]}),
            ours=jaxckpt.orbax.Save({"b": arrays["b"]}),
            notes=ocp.args.JsonSave({"lr": 1}),
        )
        manager.save(1, args=items)
    return path


def jax_pytree(arrays, path):
    pytree_serialization.save(jax.device_put(arrays), path)
    return path


def zarr3_shards(arrays, path):
    """Absent chunks have a value here, so nothing but the listing shows that one is lost."""
    for name, array in arrays.items():
        spec = {"driver": "zarr3", "kvstore": f"file://{path}/{name}"}
        layout = tensorstore.ChunkLayout(
            read_chunk_shape=[8, 128][-array.ndim :], write_chunk_shape=[16, 128][-array.ndim :]
        )
        options = {"dtype": array.dtype, "shape": array.shape, "chunk_layout": layout}
        tensorstore.open(spec, create=True, **options).result().write(array).result()
    return path


def zarr2_nested(arrays, path):
    group = zarr.create_group(path, zarr_format=2)
    keys = {"name": "v2", "separator": "/"}
    for name, array in arrays.items():
        group.create_array(name, data=array, chunks=(16, 128), chunk_key_encoding=keys)
    return path


def zarr_python_only(arrays, path):
    """TensorStore lacks this codec."""
    group = zarr.create_group(path, zarr_format=2)
    for name, array in arrays.items():
        group.create_array(name, data=array, chunks=(16, 256), compressors={"id": "lz4"})
    return path


def npz_compressed(arrays, path):
    with open(path, "wb") as file:
        np.savez_compressed(file, **arrays)
    return path


def own_parts(arrays, path):
    with mock.patch.dict(os.environ, JAXCKPT_SAFETENSORS_FILE_BYTES=str(arrays["w"].nbytes)):
        jaxckpt.save(arrays, f"{path}/", format="safetensors")
    return path


def run_folder(arrays, path):
    with jaxckpt.Run(path) as run:
        run.save(1, arrays)
    return path


BY_TENSORSTORE = [
    *(writers.orbax, writers.bare_orbax, writers.zarr, writers.t5x, orbax_folders),
    *(orbax_zarr3_folders, orbax_unmerged, orbax_items, jax_pytree, zarr3_shards, zarr2_nested),
    zarr_python_only,
]
FILES = [*writers.FILES, *writers.ONE_ARRAY, npz_compressed]
WRITERS = list(dict.fromkeys([*FILES, *writers.FOLDERS, own_parts, run_folder, *BY_TENSORSTORE]))
KEPT = [
    *("torch/tensors.pt", "torch/before_zip.pt", "torch_kinds/first_layout.pth"),
    *("torch_kinds/two_zips.pt", "torch_kinds/dcp", "torch_ranks/zstd", "torch_ranks/hub"),
    *("torch_ranks/safetensors", "others/model.keras", "others/split", "others/zarr3"),
    *("others/model.weights.h5", "orbax-0.3.5/7"),
]


def name_of(sample):
    return getattr(sample, "__name__", sample)


def files_of(path):
    return sorted(file for file in [path, *path.rglob("*")] if file.is_file())


def copy(source, target):
    """Copy a file or a folder over whatever is there, which is rewritten in place."""
    if source.is_dir():
        return shutil.copytree(source, target, copy_function=shutil.copyfile, dirs_exist_ok=True)
    return shutil.copyfile(source, target)


def versions(sample, folder):
    """Return a checkpoint and its successor, for a writer or the name of a kept checkpoint.

    No library is at hand to write the successor of a kept one. So that has the same files with
    every bit inverted, and whatever is read of it shows as wrong values or as damage.
    """
    if callable(sample):
        return sample(OLD, folder / "old"), sample(NEW, folder / "new")
    old = Path(__file__).parent / "data" / sample
    new = copy(old, folder / "new")
    for file in files_of(new):
        file.write_bytes(np.invert(np.fromfile(file, np.uint8)).tobytes())
    return old, new
