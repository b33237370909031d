"""Memory that the caller can change is never trusted to stay still."""

import contextlib
import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt.stores.buffers import aligned


@contextlib.contextmanager
def changing(*arrays):
    """Count up in every element of some arrays, from another thread."""
    stop = threading.Event()

    def count():
        for number in itertools.count():
            if stop.is_set():
                return
            for array in arrays:
                array.fill(number % 1000)

    thread = threading.Thread(target=count)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize(
    ("name", "options"),
    [("own", {}), ("own", {"compress": True}), ("a.npz", {}), ("own", {"base": True})],
    ids=str,
)
@pytest.mark.sampled(1)
def test_a_buffer_that_changes_during_a_save_gives_a_sound_checkpoint(tmp_path, name, options):
    buffer, small = np.zeros(2_000_000, "f4"), np.zeros((20, 10_000), "f4")
    read_only = buffer[:500_000].view()
    read_only.flags.writeable = False
    state, path = {"replay": buffer, "view": read_only, "small": list(small)}, tmp_path / name
    jaxckpt.save(state, path)
    with changing(buffer, small):
        for _ in range(5):
            jaxckpt.save(state, path, **({"base": path} if "base" in options else options))
            jaxckpt.verify(path)
            assert np.isin(jaxckpt.restore(path, at="replay"), np.arange(1000)).all()


def test_to_device_does_not_follow_later_changes():
    values = aligned(4096).view("f4")  # The CPU backend adopts aligned memory.
    values[:] = 1
    moved = jax.block_until_ready(jaxckpt.to_device({"w": values}))
    values[:] = 2
    assert moved["w"].tolist() == [1] * 1024


def test_predict_copies_a_buffer_that_preprocess_or_postprocess_reuses():
    data = np.arange(64 * 256, dtype="f4").reshape(64, 256)
    before, after = (aligned(8 * 1024).view("f4").reshape(8, 256) for _ in range(2))
    outputs, inputs = jaxckpt.predict(
        lambda x: x + 1,
        data,
        batch_size=8,
        preprocess=lambda batch: np.multiply(batch, 2, out=before),
        postprocess=lambda batch: np.negative(batch, out=after),
        keep_inputs=True,
    )
    np.testing.assert_array_equal(inputs, 2 * data)
    np.testing.assert_array_equal(outputs, -(2 * data + 1))


@pytest.mark.parametrize("convert", [np.array, jnp.array])
def test_a_preprocess_that_works_in_place_leaves_the_data_alone(convert):
    def halve(batch):
        batch /= 2
        return batch

    data = convert(np.full((4, 2), 8, "f4"))
    outputs = jaxckpt.predict(lambda x: x, data, preprocess=halve, postprocess=halve)
    assert (outputs.tolist(), data.tolist()) == ([[2, 2]] * 4, [[8, 8]] * 4)


@pytest.mark.parametrize("ids", [np.array([1, 2**31]), np.array([1, 2**32], "u8"), [1, -(2**40)]])
def test_predict_refuses_an_integer_that_would_wrap(ids):
    with pytest.raises(jaxckpt.MismatchError, match=r"id in a batch .* jax_enable_x64"):
        jaxckpt.predict(lambda batch: batch["id"], {"id": ids})
    with jax.enable_x64():
        assert jaxckpt.predict(lambda batch: batch["id"], {"id": ids}).tolist() == list(ids)


@pytest.mark.parametrize("examples", [lambda data: data, list])
def test_predict_refuses_masked_values(examples):
    data = np.ma.masked_invalid([[1.0], [np.nan]])
    with pytest.raises(jaxckpt.UnsupportedError, match="masked"):
        jaxckpt.predict(lambda x: x, examples(data))
