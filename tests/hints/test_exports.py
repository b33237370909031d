"""The hints of a file that is not written: for its suffix, its dtype, or what is in its place."""

import pickle
import shutil
import subprocess

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxckpt
from jaxckpt import legacy, restore, save
from tests.hints.hint import Hint
from tests.legacy.corpus import fingerprints
from tests.trees import assert_identical

pytestmark = pytest.mark.system

W = np.arange(6, dtype="f4").reshape(2, 3)
TREE = {"b": -W[0], "w": W}


def by_pickle(arrays, file):
    with file.open("wb") as stream:
        pickle.dump(arrays, stream)
    return pickle.loads(file.read_bytes())


def by_h5py(arrays, file):
    with h5py.File(file, "w") as group:
        group.update(arrays)
    with h5py.File(file) as group:
        return {name: group[name][...] for name in arrays}


@pytest.mark.parametrize(
    ("name", "write_and_read", "hint"),
    [
        ("a.pkl", by_pickle, Hint('give pickle.dump what jaxckpt.restore(path, to="numpy")')),
        ("a.h5", by_h5py, Hint('jaxckpt.restore(path, to="numpy"), and write them with h5py')),
    ],
)
def test_the_formats_own_library_writes_the_arrays(path, tmp_path, name, write_and_read, hint):
    save(jax.tree.map(jnp.asarray, TREE), path)
    with hint:
        jaxckpt.convert(path, tmp_path / name)
    assert_identical(write_and_read(restore(path, **hint.arguments), tmp_path / name), TREE)
    assert not jaxckpt.diff(tmp_path / name, TREE)


def test_zarr_writes_a_nested_tree_from_a_flat_dict(path, tmp_path):
    import zarr

    save({"params": TREE}, path)
    with Hint('jaxckpt.restore(path, to="numpy"), and write them with zarr.save(folder,') as hint:
        jaxckpt.convert(path, folder := tmp_path / "a.zarr")
    params = restore(path, **hint.arguments)["params"]
    zarr.save(folder, **{f"params/{name}": array for name, array in params.items()})
    assert_identical(restore(folder, to="numpy"), {"params": TREE})


def test_rewrite_makes_a_pickle_of_an_old_model(repository, tmp_path, cli):
    old = repository / "examples/data/pylearn2_mlp_gpu.pkl"
    with Hint("use jaxckpt.legacy.rewrite, or the command jaxckpt rewrite"):
        jaxckpt.convert(old, "a.pkl")
    legacy.rewrite(old, "a.pkl")
    cli("rewrite", old, "b.pkl")
    for file in (tmp_path / "a.pkl", tmp_path / "b.pkl"):
        assert b"CudaNdarray" in old.read_bytes() and b"CudaNdarray" not in file.read_bytes()
        assert fingerprints(legacy.load(file).params) == fingerprints(legacy.load(old).params)


def test_equinox_writes_the_model_that_restore_returns(path, tmp_path):
    import equinox

    model, like = (equinox.nn.Linear(2, 3, key=jax.random.key(seed)) for seed in (0, 1))
    save(model, path)
    with Hint("equinox.tree_serialise_leaves. jaxckpt.restore(path, model) returns it"):
        jaxckpt.convert(path, file := tmp_path / "a.eqx")
    equinox.tree_serialise_leaves(file, restore(path, like))
    assert_identical(equinox.tree_deserialise_leaves(file, like), model)


def test_safetensors_keeps_a_dtype_that_numpy_lacks(tmp_path):
    with Hint("such as bfloat16, so for those end it in .safetensors"):
        save(tree := {"w": W.astype(jnp.bfloat16)}, tmp_path / "a.npy")
    save(tree, tmp_path / "a.safetensors")
    assert_identical(restore(tmp_path / "a.safetensors", to="numpy"), tree)


def test_numpy_reads_an_npz_and_writes_one_array(tmp_path):
    with Hint("End the path in .npz, or give the one array to numpy.save"):
        save({"w": jnp.asarray(W)}, tmp_path / "a.npy")
    save({"w": jnp.asarray(W)}, tmp_path / "a.npz")
    with np.load(tmp_path / "a.npz") as arrays:
        assert_identical(arrays["w"], W)
    np.save(tmp_path / "a.npy", jnp.asarray(W))
    assert_identical(restore(tmp_path / "a.npy", to="numpy"), W)


@pytest.mark.parametrize(
    ("kind", "unpack"), [("zip", ["unzip", "-q"]), ("gztar", ["tar", "-xf"])], ids=["zip", "tar"]
)
def test_a_folder_is_packed_and_then_unpacked(path, tmp_path, kind, unpack):
    with Hint("write a folder without the suffix, and pack it with shutil.make_archive"):
        save(TREE, path.with_suffix(".zip"))
    save(TREE, path)
    archive = shutil.make_archive(path, kind, path)
    with Hint("as with `unzip`, `tar -xf` or `gunzip`, and give jaxckpt.restore what comes out"):
        restore(archive)
    (tmp_path / "out").mkdir()
    subprocess.run([*unpack, archive], cwd=tmp_path / "out", check=True)
    assert_identical(restore(tmp_path / "out"), TREE)


def test_format_makes_our_folder_under_any_name(tmp_path):
    with Hint("own format, give the name no suffix, or pass format={}") as hint:
        save(TREE, folder := tmp_path / "a.tar.gz")
    save(TREE, folder, **hint.arguments)
    save(TREE, bare := tmp_path / "a")
    assert_identical([restore(folder), restore(bare)], [TREE, TREE])


def test_an_export_keeps_the_metadata_when_it_is_asked_to(path, cli):
    save(TREE, path, metadata={"rate": 0.5})
    (left_out,) = jaxckpt.convert(path, "bare.npz").left_out
    hint = Hint("pass keep_metadata=True, or --keep-metadata").read(left_out.reason)
    jaxckpt.convert(path, "a.npz", **hint.arguments)
    cli("convert", path, "b.npz", "--keep-metadata")
    assert jaxckpt.inspect("a.npz").metadata == jaxckpt.inspect("b.npz").metadata == {"rate": 0.5}


def test_overwrite_replaces_a_file_of_another_writer(tmp_path):
    safetensors.numpy.save_file({"w": W}, file := tmp_path / "a.safetensors")
    with Hint(
        "changed since. Choose another path. Or, to replace it and lose what it holds, pass "
        "overwrite=True"
    ) as hint:
        save({"w": -W}, file)
    save({"w": -W}, file, **hint.arguments)
    assert_identical(safetensors.numpy.load_file(file), {"w": -W})


def test_overwrite_replaces_a_folder_of_orbax(path):
    save({"w": W}, path, format="orbax")
    with Hint(
        "reads it. Choose another path. Or, to replace it and lose what it holds, pass "
        "overwrite=True"
    ) as hint:
        save({"w": -W}, path, format="orbax")
    save({"w": -W}, path, format="orbax", **hint.arguments)
    assert_identical(restore(path, to="numpy"), {"w": -W})


def test_overwrite_replaces_the_output_of_rewrite(path, tmp_path):
    path.write_bytes(pickle.dumps(TREE))
    (output := tmp_path / "notes").write_text("Some notes.")
    with Hint("name. Or, to replace it and lose what it holds, pass overwrite=True") as hint:
        legacy.rewrite(path, output)
    legacy.rewrite(path, output, **hint.arguments)
    assert_identical(pickle.loads(output.read_bytes()), TREE)


def test_a_file_is_replaced_once_the_slash_is_left_out(tmp_path):
    save({"w": W}, file := tmp_path / "a", format="safetensors")
    with Hint("Or, to replace that file, leave out the slash"):
        save({"w": -W}, f"{file}/", format="safetensors")
    save({"w": -W}, file, format="safetensors")
    assert_identical(safetensors.numpy.load_file(file), {"w": -W})


def test_a_template_or_a_cast_gives_each_leaf_its_own_dtype(path):
    wanted = {"b": TREE["b"], "w": W.astype("f2")}
    save(TREE, path)
    with Hint('To give each its own, restore into a template with dtype="like"') as hint:
        restore(path, dtype={"w": "float16"})
    assert_identical(restore(path, jax.tree.map(np.zeros_like, wanted), **hint.arguments), wanted)


def test_numpy_and_x64_keep_what_float32_cannot_hold(path):
    save(large := np.array([1e300]), path)
    with Hint('as a NumPy array, with to="numpy", or under jax_enable_x64') as hint:
        restore(path, to="cpu")
    assert_identical(restore(path, **hint.arguments), large)
    with jax.enable_x64(True):
        assert_identical(restore(path, to="cpu"), jnp.asarray(large))
