"""`donate=True`."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt import Opaque, restore
from jaxckpt.devices import transfers
from jaxckpt.devices.uploads import Uploader
from tests.run.states import damage

LENGTH = 1 << 18


def state_of(value, names="abcd"):
    return {name: jnp.full(LENGTH, value, "f4") for name in names}


def deleted(tree):
    return [name for name, array in tree.items() if array.is_deleted()]


def live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


@pytest.fixture
def peaks(monkeypatch):
    """The bytes of all live arrays after each that a restore makes, one batch for each leaf."""
    found, put = [], Uploader.put

    def watched(uploader, parts):
        array = put(uploader, parts)
        found.append(live_bytes())
        return array

    monkeypatch.setattr(Uploader, "put", watched)
    monkeypatch.setattr(transfers, "HOST_BUDGET", 8 * LENGTH)
    monkeypatch.setattr(transfers, "in_host_memory", lambda _: False)
    gc.collect()
    gc.disable()
    yield found
    gc.enable()


@pytest.mark.parametrize(
    ("options", "leaves"),
    [({}, 8), ({"donate": True}, 4), ({"donate": True, "allow_missing": "a"}, 5)],
)
@pytest.mark.sampled(1)
def test_the_state_is_on_the_devices_once_also_past_a_damaged_step(
    tmp_path, peaks, options, leaves
):
    for step in range(2):
        jaxckpt.save(state_of(step + 1), tmp_path / str(step))
    file = max((tmp_path / "1").glob("*.data"))
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    before, like = live_bytes(), state_of(0)
    with pytest.warns(UserWarning, match="Step 1 is damaged"):
        got, start = jaxckpt.Run(tmp_path).resume(like, **options)
    assert len(peaks) > 4 and (max(peaks) - before) / (4 * LENGTH) == leaves
    assert start == 1 and all(np.all(array == 1) for array in got.values())
    assert deleted(like) == (list(like) if options else [])


def test_nothing_goes_until_the_checkpoint_fits(tmp_path):
    jaxckpt.save(state_of(1), tmp_path)
    odd = NamedSharding(jax.sharding.Mesh(np.array(jax.devices("cpu")[:3]), "x"), P("x"))
    for like, to in (state_of(0, "abc"), None), (state_of(0), odd):
        with pytest.raises(jaxckpt.MismatchError) as caught:
            restore(tmp_path, like, to=to, donate=True)
        assert not deleted(like) and not hasattr(caught.value, "__notes__")


def test_what_the_result_keeps_or_shares_stays(tmp_path):
    jaxckpt.save(state_of(1, "abcde") | {"key": jax.random.key(1), "o": Opaque(2)}, tmp_path)
    like = state_of(0, "abcd") | {"e": np.zeros(LENGTH, "f4"), "key": jax.random.key(0)}
    parts = like["b"].shape, like["b"].sharding, [like["b"]]
    like |= {"same": like["a"], "view": jax.make_array_from_single_device_arrays(*parts)}
    like["o"] = Opaque([jnp.ones(2)])
    got = restore(tmp_path, like, select="!c", allow_missing=["same", "view"], donate=True)
    assert [float(got[name][0]) for name in ("a", "b", "c", "same", "view")] == [1, 1, 0, 0, 0]
    assert like.pop("o").value[0].is_deleted() and not like.pop("e").any()
    assert deleted(like) == ["d", "key"]


def test_an_older_step_gets_the_leaves_that_it_lacks_and_the_templates_placement(tmp_path):
    mesh = jax.make_mesh((8,), ("x",))
    odd = Format(Layout((1, 0)), jax.device_put(0, jax.devices("cpu")[2]).sharding)

    def make(value):
        w = jax.device_put(jnp.full(LENGTH, value), NamedSharding(mesh, P("x")))
        t = jax.device_put(jnp.full((2, 3), value), odd)
        return {"w": w, "t": t, "key": jax.random.key(int(value)), "ema": jnp.full(3, value)}

    jaxckpt.save({k: v for k, v in make(1.0).items() if k != "ema"}, tmp_path / "0")
    jaxckpt.save(make(2.0), tmp_path / "1")
    damage(tmp_path / "1")
    with pytest.warns(UserWarning, match="Step 1 is damaged"):
        got, _ = jaxckpt.Run(tmp_path).resume(like := make(0.0), allow_missing="ema", donate=True)
    assert deleted(like) == ["w", "t", "key"] and got["key"] == jax.random.key(1)
    assert got["ema"].tolist() == [0, 0, 0] and got["w"].sharding.spec == P("x")
    assert got["t"].format.layout.major_to_minor == (1, 0) and got["t"].sum() == 6


@pytest.mark.parametrize("call", [restore, lambda path, *a, **k: jaxckpt.Run(path).resume(*a, **k)])
def test_a_failure_says_that_the_template_has_gone(tmp_path, call):
    jaxckpt.save(state_of(1), tmp_path / "0")
    damage(tmp_path / "0")
    with pytest.raises(jaxckpt.CorruptError, match="build the state anew"):
        call(tmp_path, state_of(0), donate=True)
