"""One table loads old weights into an NNX module, which then gives the old library's output."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import jaxckpt
from jaxckpt import From
from tests.mapping.tables import assert_same

pytestmark = pytest.mark.old_libraries


class ConvNet(nnx.Module):
    """The networks of `write_convnets.py`, with the channels last."""

    def __init__(self, has_norm):
        rngs = nnx.Rngs(0)
        self.conv1 = nnx.Conv(3, 4, (3, 2), padding="VALID", rngs=rngs)
        self.conv2 = nnx.Conv(4, 6, (2, 3), padding="VALID", rngs=rngs)
        if has_norm:
            self.norm = nnx.BatchNorm(6, epsilon=2e-5, use_running_average=True, rngs=rngs)
        else:
            self.norm = nnx.identity
        self.fc1 = nnx.Linear(4 * 3 * 6, 7, rngs=rngs)
        self.fc2 = nnx.Linear(7, 5, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.conv1(x)), (2, 2), (2, 2))
        x = nnx.relu(self.norm(self.conv2(x)))
        return self.fc2(nnx.relu(self.fc1(x.reshape(len(x), -1))))


def lasagne_table(name):
    return {
        "conv1/kernel": From(name.format(0), "out in h w -> h w in out", flip="h w"),
        "conv1/bias": name.format(1),
        "conv2/kernel": From(name.format(2), "out in h w -> h w in out", flip="h w"),
        "conv2/bias": name.format(3),
        "fc1/kernel": From(name.format(4), "(c h w) out -> (h w c) out", h=4, w=3),
        "fc1/bias": name.format(5),
        "fc2/kernel": name.format(6),
        "fc2/bias": name.format(7),
    }


CHAINER = {
    "conv{i}/kernel": From("conv{i}/W", "out in h w -> h w in out"),
    "conv{i}/bias": "conv{i}/b",
    "norm/scale": "norm/gamma",
    "norm/bias": "norm/beta",
    "norm/mean": "norm/avg_mean",
    "norm/var": "norm/avg_var",
    "fc1/kernel": From("fc1/W", "out (c h w) -> (h w c) out", h=4, w=3),
    "fc2/kernel": From("fc2/W", "out in -> in out"),
    "fc{i}/bias": "fc{i}/b",
}


def written_by(library, variable, folder):
    flags = f"cxx=,floatX=float32,mode=FAST_COMPILE,base_compiledir={folder / 'theano'}"
    result = subprocess.run(
        [os.environ[variable], Path(__file__).with_name("write_convnets.py"), library, folder],
        env={**os.environ, "THEANO_FLAGS": flags},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture(scope="module")
def lasagne(tmp_path_factory):
    return written_by("lasagne", "JAXCKPT_THEANO_PYTHON", tmp_path_factory.mktemp("lasagne"))


def largest_error(model, folder):
    with np.load(folder / "expected.npz") as expected:
        return np.abs(model(expected["x"].transpose(0, 2, 3, 1)) - expected["y"]).max()


def arrays_in(path):
    with np.load(path) as arrays:
        return dict(arrays)


@pytest.mark.parametrize(("file", "name"), [("lasagne.npz", "arr_{}"), ("lasagne.pkl", "{}")])
def test_a_lasagne_list_of_values_gives_lasagnes_output(lasagne, file, name):
    like = nnx.eval_shape(lambda: ConvNet(has_norm=False))
    model = jaxckpt.restore(lasagne / file, like, mapping=lasagne_table(name))
    assert largest_error(model, lasagne) < 1e-5


@pytest.mark.parametrize(
    "slip",
    [
        {"conv1/kernel": From("0", "out in h w -> h w in out", flip="h")},
        {"conv2/kernel": From("2", "out in h w -> h w in out", flip="w")},
        {"fc1/kernel": From("4", "(c w h) out -> (h w c) out", h=4, w=3)},
    ],
)
def test_the_network_shows_a_wrong_order(lasagne, slip):
    like = nnx.eval_shape(lambda: ConvNet(has_norm=False))
    model = jaxckpt.restore(lasagne / "lasagne.pkl", like, mapping=lasagne_table("{}") | slip)
    assert largest_error(model, lasagne) > 1e-2


def test_a_port_is_saved_as_the_npz_that_lasagne_wrote(lasagne, tmp_path):
    table = lasagne_table("arr_{}")
    like = nnx.eval_shape(lambda: ConvNet(has_norm=False))
    model = jaxckpt.restore(lasagne / "lasagne.npz", like, mapping=table)
    jaxckpt.save(model, tmp_path / "back.npz", mapping=table)
    assert_same(arrays_in(tmp_path / "back.npz"), arrays_in(lasagne / "lasagne.npz"))


def test_a_chainer_npz_gives_chainers_output(tmp_path):
    folder = written_by("chainer", "JAXCKPT_CHAINER_PYTHON", tmp_path)
    like = nnx.eval_shape(lambda: ConvNet(has_norm=True))
    # Chainer also counts the batches that its batch norm has seen, and Flax does not.
    model = jaxckpt.restore(folder / "chainer.npz", like, mapping=CHAINER, allow_extra="norm/N")
    assert largest_error(model, folder) < 1e-5
