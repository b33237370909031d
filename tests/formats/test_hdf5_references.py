"""What HDF5 can hold beside numbers and text is returned whole, or named as left out."""

import h5py
import numpy as np
import pytest

import jaxckpt


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "file.h5", "w") as file:
        file["layer/w"], file["b"] = np.ones((4, 6)), np.zeros(2)
    return tmp_path / "file.h5"


def test_a_reference_is_the_path_of_its_object(path):
    with h5py.File(path, "a") as file:
        references = [file["layer/w"].ref, file["layer"].ref, file.ref, h5py.Reference()]
        file.create_dataset("best", data=references, dtype=h5py.ref_dtype)
        file["pair"] = np.array((7, file["b"].ref), [("step", "i4"), ("at", h5py.ref_dtype)])
        file.attrs["bias"] = file["b"].ref
    found = jaxckpt.restore(path)
    assert found["best"] == ["/layer/w", "/layer", "/", None] and found["pair"] == [7, "/b"]
    assert jaxckpt.inspect(path).metadata == {"bias": "/b"}


def test_diff_tells_references_to_different_objects_apart(tmp_path):
    for target in "ab":
        with h5py.File(tmp_path / target, "w") as file:
            file["a"], file["b"] = np.ones(2), np.zeros(2)
            file.create_dataset("best", data=[file[target].ref], dtype=h5py.ref_dtype)
    assert len(jaxckpt.diff(tmp_path / "a", tmp_path / "b").changes) == 1


@pytest.mark.parametrize(
    ("index", "boxes"),
    [
        (np.s_[1:3, 2:], [[[1, 3], [2, 6]]]),
        (np.s_[::2, :1], [[[0, 1], [0, 1]], [[2, 3], [0, 1]]]),
        (np.s_[...], [[[0, 4], [0, 6]]]),
        (np.s_[:0], []),
        (np.arange(24).reshape(4, 6) == 7, [[[1, 2], [1, 2]]]),
    ],
)
def test_a_reference_to_a_region_has_its_boxes(path, index, boxes):
    with h5py.File(path, "a") as file:
        region = file["layer/w"].regionref[index]
        file.create_dataset("part", data=region, dtype=h5py.regionref_dtype)
    assert jaxckpt.restore(path)["part"] == {"path": "/layer/w", "boxes": boxes}


def test_a_reference_to_a_deleted_object_is_named(path):
    with h5py.File(path, "a") as file:
        file.create_dataset("best", data=[file["b"].ref], dtype=h5py.ref_dtype)
        file.attrs["bias"] = file["b"].ref
        del file["b"]
    assert [name for name, _ in jaxckpt.inspect(path).left_out] == ["bias", "best"]
    with pytest.raises(jaxckpt.UnsupportedError, match="has been deleted") as caught:
        jaxckpt.restore(path)
    assert jaxckpt.restore(path, **caught.value.arguments)["layer"]["w"].sum() == 24


def test_a_date_in_an_attribute_is_text(path):
    with h5py.File(path, "a") as file:
        day = np.array(["2026-01-02"], "datetime64[D]")
        file.attrs["day"] = day.astype(h5py.opaque_dtype(day.dtype))
    assert jaxckpt.inspect(path).metadata == {"day": ["2026-01-02"]}


def test_tagged_bytes_a_named_type_and_a_loop_are_named_and_are_no_damage(path):
    with h5py.File(path, "a") as file:
        tagged = h5py.h5t.create(h5py.h5t.OPAQUE, 4)
        tagged.set_tag(b"image/png")
        h5py.h5a.create(file.id, b"icon", tagged, h5py.h5s.create_simple((1,)))
        h5py.h5d.create(file.id, b"images", tagged, h5py.h5s.create_simple((2,)))
        file["type"], file["layer/self"] = np.dtype("f4"), file["layer"]
    named = {name for name, _ in jaxckpt.inspect(path).left_out}
    assert named == {"icon", "images", "type", "layer/self"}
    assert jaxckpt.restore(path, at="b").tolist() == [0, 0]
