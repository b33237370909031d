import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxckpt import MismatchError, legacy
from tests.legacy.forward.comparing import assert_close


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    with zipfile.ZipFile(Path(__file__).parent / "data/videos.zip") as archive:
        archive.extractall(folder)

    def open_model(index):
        with np.load(folder / f"{index}.npz") as expected:
            return legacy.load(folder / f"{index}.h5"), dict(expected)

    return open_model


@pytest.mark.parametrize("index", range(8))
@pytest.mark.sampled(1)
def test_decoder_and_future_predictor_give_the_frames_of_the_original(videos, index):
    model, expected = videos(index)
    reconstruction, future = jax.jit(model.apply)(model.params, expected["x"])
    assert_close(reconstruction, expected["reconstruction"])
    assert_close(future, expected["future"])


@pytest.mark.slow
def test_the_future_is_predicted_without_its_frames(videos):
    model, expected = next(pair for pair in map(videos, range(8)) if pair[1]["future"].size)
    past = expected["x"][:, : expected["reconstruction"].shape[1]]
    assert_close(model.apply(model.params, past)[1], expected["future"])


@pytest.mark.parametrize(("width", "message"), [(4, r"frames \* 3"), (30, "x has 10 frames")])
def test_a_video_of_the_wrong_length_is_explained(videos, width, message):
    model, _ = videos(0)
    with pytest.raises(MismatchError, match=message):
        model.apply(model.params, np.zeros((2, width)))
