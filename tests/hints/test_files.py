"""The hints about files that are damaged, too large, or hold more than a tree."""

import gzip
import io
import json
import os
import pickle
import zipfile

import h5py
import jax
import numpy as np
import pytest
from flax.serialization import msgpack_serialize

import jaxckpt
from jaxckpt import legacy, restore, save
from tests.hints.hint import Hint
from tests.run.states import damage, fill, state_of
from tests.trees import assert_identical

pytestmark = pytest.mark.system

W = np.arange(6, dtype="f4")


@pytest.mark.parametrize("count", [1, 60])
def test_verify_says_how_to_restore_the_leaves_that_are_sound(path, tmp_path, count):
    hurt = {f"h{n}": np.full(9, n + 0.5) for n in range(count)}
    save({"w": W} | hurt, path)
    (file,) = path.glob("*.data")
    data = file.read_bytes()
    for array in hurt.values():
        data = data.replace(array.tobytes(), bytes(array.nbytes))
    file.write_bytes(data)
    with Hint("jaxckpt.verify lists every damaged leaf"):
        restore(path)
    with Hint("and go without the damaged ones, pass select={}") as hint:
        jaxckpt.verify(path)
    assert_identical(restore(path, **hint.arguments), {"w": W})
    jaxckpt.convert(path, tmp_path / "rest", **hint.error.arguments)
    assert_identical(restore(tmp_path / "rest"), {"w": W})


def test_select_gives_the_rest_of_a_file_with_unreadable_leaves(path, tmp_path):
    with h5py.File(path, "w") as file:
        file["w"], file["link"] = W, h5py.ExternalLink("other.h5", "/")
    with Hint("To restore, list or convert the rest, use select={}") as hint:
        restore(path)
    assert_identical(restore(path, to="numpy", **hint.arguments), {"w": W})
    jaxckpt.convert(path, tmp_path / "rest", **hint.arguments)
    assert_identical(restore(tmp_path / "rest", to="numpy"), {"w": W})


def test_select_is_not_advised_where_it_would_leave_nothing(path, tmp_path):
    with h5py.File(path, "w") as file:
        file["link"] = h5py.ExternalLink("other.h5", "/")
    save({"a": W, "b": -W}, own := tmp_path / "own")
    max(own.glob("*.data")).unlink()
    for call in (lambda: restore(path), lambda: jaxckpt.verify(own)):
        with pytest.raises(jaxckpt.CheckpointError) as caught:
            call()
        assert caught.value.leaves and not caught.value.arguments
        assert "select=" not in str(caught.value)


def test_in_a_run_the_rescue_is_for_the_step_that_verify_names(path):
    fill(path, [1, 2])
    damage(path / "1")
    with Hint("only the other leaves{}, and go without the damaged ones, pass select={}") as hint:
        jaxckpt.verify(path)
    assert restore(hint.blanks[0].removeprefix(" of "), **hint.arguments) == {"step": 1}
    assert_identical(restore(path), state_of(2))


def test_left_out_lists_what_was_not_restored(path):
    with path.open("wb") as file:
        np.savez(file, w=W)
        file.write(b"?" * 300)
    with Hint("jaxckpt.inspect(path).left_out lists it all") as hint:
        assert_identical(restore(path, to="numpy"), {"w": W})
    (left_out,) = jaxckpt.inspect(path).left_out
    assert f"{left_out.name} ({left_out.reason})" in hint.text


def test_at_and_a_template_read_a_python_value_of_a_pickle(path):
    path.write_bytes(pickle.dumps({"w": W, "epoch": 3}))
    (left_out,) = jaxckpt.inspect(path).left_out
    Hint("a template or at= reads it").read(left_out.reason)
    assert restore(path, at=left_out.name) == 3
    assert_identical(restore(path, {"w": 0 * W, "epoch": 0}), {"w": W, "epoch": 3})


def test_at_and_a_template_read_an_item_of_orbax_that_is_no_pytree(path):
    import orbax.checkpoint as ocp

    items = {"state": ocp.args.StandardSave({"w": W}), "config": ocp.args.JsonSave({"rate": 0.5})}
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        checkpointer.save(path, ocp.args.Composite(**items))
    (left_out,) = jaxckpt.inspect(path).left_out
    hint = Hint("which at={} or a template with that key reads").read(left_out.reason)
    assert restore(path, **hint.arguments) == {"rate": 0.5}
    got = restore(path, {"state": {"w": 0 * W}, "config": {"rate": 0.0}})
    assert_identical(got, {"state": {"w": W}, "config": {"rate": 0.5}})


def test_the_metadata_of_an_equinox_file_builds_its_template(path):
    with path.open("wb") as file:
        file.write(json.dumps({"depth": 2}).encode() + b"\n")
        np.save(file, W)
        np.save(file, -W)
    with Hint("with what inspect(path).metadata says of it"):
        restore(path, {"layers": [0 * W] * 3})
    like = {"layers": [0 * W for _ in range(jaxckpt.inspect(path).metadata["depth"])]}
    assert_identical(restore(path, like), {"layers": [W, -W]})


def test_restore_reads_arrays_in_a_row_once_they_are_unpacked(path, tmp_path):
    data = io.BytesIO()
    np.save(data, W)
    np.save(data, -W)
    path.write_bytes(gzip.compress(data.getvalue()))
    with Hint("jaxckpt.restore reads plain arrays in a row"):
        restore(path)
    (tmp_path / "unpacked").write_bytes(gzip.decompress(path.read_bytes()))
    assert_identical(restore(tmp_path / "unpacked", to="numpy"), [W, -W])


def test_a_plain_pickle_replaces_one_with_buffers_out_of_band(path):
    path.write_bytes(pickle.dumps({"w": W}, 5, buffer_callback=[].append))
    with Hint("Save it again there with a plain pickle.dump"):
        restore(path)
    with path.open("wb") as file:
        pickle.dump({"w": W}, file)
    assert_identical(restore(path, to="numpy"), {"w": W})


def test_stats_reads_the_arrays(path):
    save({"w": W}, path)
    with Hint("Call inspect(path, stats=True)") as hint:
        _ = jaxckpt.inspect(path).stats
    assert jaxckpt.inspect(path, **hint.arguments).stats["w"].mean == 2.5


def test_a_folder_for_each_step_is_never_replaced_under_its_reader(path, monkeypatch):
    """A trainer saves each time that the reader has the manifest, and opens the data."""
    steps, real_open = iter(range(1, 1000)), os.open

    def while_saving(save_next, call):
        def opening(name, flags, *more, **options):
            if str(name).endswith(".data") and flags & os.O_ACCMODE == os.O_RDONLY:
                save_next(next(steps))
            return real_open(name, flags, *more, **options)

        with monkeypatch.context() as patch:
            patch.setattr(os, "open", opening)
            return call()

    save(W, path)
    with Hint("Save each step to a folder of its own, as jaxckpt.Run does"):
        while_saving(lambda step: save(W + step, path), lambda: restore(path))
    with jaxckpt.Run(folder := path.with_name("run")) as run:
        run.save(0, W)
        run.wait()
        assert_identical(while_saving(lambda n: run.save(n, W + n), lambda: restore(folder)), W)


def packed(data):
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as writer:
        writer.writestr("model.pkl", data)
    return gzip.compress(archive.getvalue())


@pytest.mark.parametrize(
    ("variable", "others"),
    [
        ("JAXCKPT_MAX_DECLARED_BYTES", []),
        ("JAXCKPT_MAX_EXPANDED_BYTES", ["JAXCKPT_MAX_EXPANSION_RATIO"]),
        ("JAXCKPT_MAX_EXPANDED_OPCODES", []),
        ("JAXCKPT_MAX_NESTING", []),
        ("JAXCKPT_MAX_NODES", []),
        ("JAXCKPT_MAX_WRAPPERS", []),
    ],
)
def test_a_higher_limit_lets_the_file_through(path, monkeypatch, variable, others):
    state = {"a": {"b": [W + n for n in range(900)]}}
    is_about_trees = variable in ("JAXCKPT_MAX_NESTING", "JAXCKPT_MAX_NODES")
    path.write_bytes(msgpack_serialize(state) if is_about_trees else packed(pickle.dumps(state)))
    for name in (variable, *others):
        monkeypatch.setenv(name, "1")
    with Hint("set the environment variable {} higher") as hint:
        restore(path, state)
    assert hint.blanks == (hint.error.limit,) == (variable,)
    monkeypatch.setenv(variable, "1e7")
    assert_identical(restore(path, {"a": {"b": [0 * W for _ in range(900)]}}), state)


def test_restore_reads_a_file_of_pytorch_that_legacy_cannot(repository):
    folder = repository / "tests/formats/data/torch_kinds"
    with Hint("If it is a PyTorch file, read it with jaxckpt.restore"):
        legacy.load(folder / "dtensor_1.pt")
    assert restore(folder / "dtensor_1.pt")["rows"].ravel().tolist() == list(range(24))


def test_jax_loads_a_tree_with_a_kind_of_node_that_is_new(path, tmp_path, monkeypatch):
    """Today's JAX writes no such node, so the reader is made to forget one kind."""
    from jax.experimental.array_serialization import pytree_serialization

    pytree_serialization.save({"w": jax.numpy.asarray(W)}, path)
    monkeypatch.setattr("jaxckpt.formats.jax_pytree._DICT", None)
    with Hint("Load it with JAX, and give the tree to jaxckpt.save"):
        restore(path)
    here = jax.device_put(0, jax.devices()[0]).sharding
    save(pytree_serialization.load(path, here), tmp_path / "own")
    assert_identical(restore(tmp_path / "own", to="numpy"), {"w": W})


def test_scipy_reads_a_file_of_matlab(tmp_path):
    import scipy.io

    scipy.io.savemat(file := tmp_path / "a.mat", {"w": W.reshape(2, 3)})
    with Hint("Read it with scipy.io.loadmat, and give the arrays to jaxckpt.save as a dict"):
        restore(file)
    save(scipy.io.loadmat(file), tmp_path / "own")
    assert_identical(restore(tmp_path / "own")["w"], W.reshape(2, 3))
