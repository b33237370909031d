"""Models that a pickle holds as bytes, and masked arrays."""

import gzip
import io
import lzma
import pickle
import zlib

import dill
import jax
import numpy as np
import optax
import pytest
from flax import serialization

import jaxckpt
from jaxckpt import MismatchError, UnsupportedError, legacy
from tests.formats import writers
from tests.legacy.corpus import DATA, fingerprints
from tests.trees import assert_identical

W = np.arange(600, dtype="f4").reshape(20, 30)
RNG = np.ones(2, "f4")
KERAS = DATA / "keras_pickles"
PEERS = DATA.parents[1] / "formats" / "data"
FLAX = serialization.to_bytes({"w": W})
HOLDERS = {
    "bytes": bytes,
    "bytearray": bytearray,
    "BytesIO": io.BytesIO,
    "uint8": lambda data: np.frombuffer(data, np.uint8),
    "void": np.void,
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "pickle": pickle.dumps,
}


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class PacksItself:
    def __init__(self, data):
        self.data, self.mean = data, RNG


def restored(path, *like, **choices):
    return jaxckpt.restore(path, *like, to="numpy", **choices)


@pytest.mark.parametrize("writer", writers.FILES, ids=lambda writer: writer.__name__)
def test_a_model_of_any_format_is_read_from_its_bytes(written, tmp_path, writer):
    def holding(w, name):
        data = writer({"w": w}, tmp_path / f"{name}.inner").read_bytes()
        return written({"model": data, "rng": RNG}, name)

    first, second = holding(W, "first"), holding(W + 1, "second")
    # One of Equinox's records alone is an npy file.
    wanted = {"model": W if writer is writers.equinox else {"w": W}, "rng": RNG}
    assert not jaxckpt.diff(restored(first), wanted)
    assert not jaxckpt.diff(legacy.load(first).params, wanted)
    assert jaxckpt.diff(first, second) and not jaxckpt.diff(first, first)


@pytest.mark.parametrize("name", ["tensors.pt", "before_zip.pt"])
def test_pytorchs_bytes_give_what_its_file_does(written, name):
    path = written({"model": (PEERS / "torch" / name).read_bytes()})
    like = {"model": restored(PEERS / "torch" / name)}
    assert not jaxckpt.diff(restored(path, like), like)


@pytest.mark.parametrize(("library", "protocol"), [(pickle, 2), (pickle, 5), (dill, 4)])
@pytest.mark.parametrize("holder", HOLDERS)
def test_the_bytes_may_be_held_in_any_way(written, holder, library, protocol):
    path = written(library.dumps([HOLDERS[holder](FLAX)], protocol))
    assert_identical(restored(path), [{"w": W}])


def test_a_template_gets_a_state_out_of_flaxs_bytes(written):
    def state(n):
        slots = jax.tree.map(lambda leaf: leaf + n, optax.scale_by_adam().init({"w": W}))
        return {"params": {"w": W + n}, "opt": (slots,), "step": n}

    path = written({"state": serialization.to_bytes(state(1)), "epoch": 3})
    found = jaxckpt.restore(path, {"state": state(2), "epoch": 0})
    assert not jaxckpt.diff(found, {"state": state(1), "epoch": 3})
    assert not jaxckpt.diff(jaxckpt.restore(path, state(2), at="state"), state(1))


def test_a_template_names_equinoxs_arrays(written, tmp_path):
    saved, like = {"b": RNG, "a": {"w": W}}, {"b": 0 * RNG, "a": {"w": 0 * W}}
    path = written({"model": writers.equinox(saved, tmp_path / "m").read_bytes(), "step": 2})
    assert not jaxckpt.diff(restored(path, like, at="model"), saved)
    found = restored(path, {"model": like, "step": 0})
    assert not jaxckpt.diff(found, {"model": saved, "step": 2})


def test_pytorchs_tensors_in_a_plain_pickle_have_their_shapes():
    path, base = DATA / "torch_pickle/tensors.pkl", np.arange(12, dtype="f4").reshape(3, 4)
    with pytest.raises(UnsupportedError, match="only PyTorch") as caught:
        jaxckpt.restore(path)
    wanted = {
        "turned": base.T,
        "slice": base[1:, 1::2],
        "parameter": base,
        "half": base.astype("bfloat16"),
        "scalar": np.array(3),
        "empty": np.zeros((0, 2), "f4"),
    }
    assert not jaxckpt.diff(restored(path, **caught.value.arguments), wanted)


def test_the_bytes_themselves_can_still_be_had(written):
    path = written({"state": FLAX, "rng": RNG})
    assert restored(path, {"state": b"", "rng": RNG})["state"] == FLAX
    assert restored(path, b"", at="state") == FLAX
    assert bytes(legacy.objects(path)["state"].data) == FLAX
    path = written({"state": (array := np.frombuffer(FLAX, np.uint8))})
    assert_identical(restored(path, {"state": 0 * array}), {"state": array})


def test_no_code_in_an_inner_pickle_runs(written, tmp_path):
    path = written({"inner": pickle.dumps({"w": W, "x": RunsCode(tmp_path / "ran")})})
    assert_identical(legacy.load(path).params, {"inner": {"w": W}})
    assert not (tmp_path / "ran").exists()


def test_bytes_inside_bytes_have_a_limit(written):
    data = FLAX
    for _ in range(20):
        data = pickle.dumps([data])
    with pytest.raises(UnsupportedError) as caught:
        legacy.load(written(data))
    assert caught.value.limit == "JAXCKPT_MAX_WRAPPERS"


def test_bytes_that_expand_have_a_limit(written, monkeypatch):
    monkeypatch.setenv("JAXCKPT_MAX_EXPANDED_BYTES", "1000")
    with pytest.raises(UnsupportedError) as caught:
        legacy.load(written([zlib.compress(pickle.dumps(np.zeros(1 << 20)))]))
    assert caught.value.limit == "JAXCKPT_MAX_EXPANDED_BYTES"


@pytest.mark.parametrize("start", [b"\x1f\x8b", b"PK\x03\x04", b"\x80\x02", b"\x81\xa1", b"x\x9c"])
def test_an_array_that_only_begins_like_a_model_stays(written, start):
    array = np.frombuffer(start + bytes(range(200)), np.uint8)
    assert_identical(restored(written({"labels": array})), {"labels": array})


@pytest.mark.parametrize("case", ["keras231", "keras3"])
def test_a_pickled_keras_model_gives_its_weights(case):
    expected = np.load(KERAS / "expected.npz")
    weights = [expected[name] for name in expected if name.startswith(f"{case}.w")]
    model = legacy.load(KERAS / f"{case}.pkl", expect="keras")
    assert fingerprints(model.params) == fingerprints(weights)
    assert not jaxckpt.diff(restored(KERAS / f"{case}.pkl", model.params), model.params)
    with pytest.raises(UnsupportedError, match="Keras 2 or 3"):
        model.apply(model.params, W)


def test_diff_sees_a_changed_weight_of_a_pickled_keras_model(written):
    data, expected = (KERAS / "keras231.pkl").read_bytes(), np.load(KERAS / "expected.npz")
    weight = next(expected[name] for name in expected if name.startswith("keras231.w"))
    other = written(data.replace(weight.tobytes(), (weight + 1).tobytes()))
    (change,) = jaxckpt.diff(KERAS / "keras231.pkl", other).changes
    assert change.path == "model_weights/dense_1/dense_1/kernel:0"


def test_a_pickled_saved_model_is_refused_by_name():
    path = KERAS / "keras29.pkl.xz"
    for call in (jaxckpt.restore, legacy.load, lambda path: jaxckpt.diff(path, path)):
        with pytest.raises(UnsupportedError, match="SavedModel"):
            call(path)


@pytest.mark.parametrize("words", ["SavedModel", "cut short", "GGUF"])
def test_a_model_that_cannot_be_read_leaves_the_other_arrays_to_select(written, words):
    data = {
        "SavedModel": lzma.decompress((KERAS / "keras29.pkl.xz").read_bytes()),
        "cut short": FLAX[:-9],
        "GGUF": b"GGUF" + bytes(200),
    }[words]
    path = written({"model": data, "rng": RNG})
    with pytest.raises(UnsupportedError, match=words):
        legacy.load(path)
    with pytest.raises(UnsupportedError, match=words):
        jaxckpt.diff(path, path)
    with pytest.raises(UnsupportedError, match=words) as caught:
        jaxckpt.restore(path)
    assert_identical(restored(path, **caught.value.arguments), {"rng": RNG})
    assert [one.name for one in jaxckpt.inspect(path).left_out] == ["model"]
    held = legacy.objects(path)["model"]
    assert bytes(getattr(held, "data", held)) == data


def test_diff_compares_bytes_of_no_known_kind(written):
    old = gzip.decompress((DATA / "theanets/model.pkl.gz").read_bytes())
    for before in (b"", old):
        first, second = (
            written(before + pickle.dumps(PacksItself((W + n).tobytes())), str(n)) for n in (0, 1)
        )
        assert jaxckpt.diff(first, second) and not jaxckpt.diff(first, first)


def test_rewrite_keeps_the_bytes_and_refuses_to_lose_new_parameters(written, tmp_path):
    path = written({"state": FLAX})
    legacy.rewrite(path, tmp_path / "same")
    assert pickle.loads((tmp_path / "same").read_bytes()) == {"state": FLAX}
    with pytest.raises(UnsupportedError, match="no parameters are written back"):
        legacy.rewrite(path, tmp_path / "new", {"state": {"w": W + 1}})


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("library", [pickle, dill], ids=["pickle", "dill"])
def test_a_masked_array_comes_with_its_mask(written, library, order):
    data, mask = np.array(W, order=order), W % 7 == 0
    path = written(library.dumps({"w": np.ma.array(data, mask=mask)}))
    for found in (restored(path), legacy.load(path).params):
        assert not jaxckpt.diff(found, {"w": {"data": W, "mask": mask}})
    assert jaxckpt.diff(path, written({"w": np.ma.array(data, mask=~mask)}, "other"))
    with pytest.raises(MismatchError):
        jaxckpt.restore(path, {"w": W})


def test_a_masked_array_that_hides_nothing_is_an_array(written):
    assert_identical(restored(written({"w": np.ma.array(W)})), {"w": W})


def test_a_masked_array_in_pytorchs_file_comes_with_its_mask(written):
    first = [0x1950A86A20F9469CFC6C, 1001, {}]
    parts = [*first, {"w": np.ma.array(RNG, mask=[True, False])}, []]
    path = written(b"".join(pickle.dumps(part, 2) for part in parts))
    assert_identical(restored(path), {"w": {"data": RNG, "mask": np.array([True, False])}})
