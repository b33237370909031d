"""`run.delete` and `run.trim`."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt.formats.native import manifest, plan
from jaxckpt.stores.local import LocalStore
from tests.run.states import content, damage, fill, folders, state_of, write_orbax
from tests.trees import assert_identical


def data_bytes(folder):
    return sum({f.stat().st_ino: f.stat().st_size for f in folder.rglob("*.data")}.values())


@pytest.mark.parametrize("compress", [False, True])
def test_a_trimmed_step_keeps_all_but_the_leaves_that_go(tmp_path, compress):
    rows = NamedSharding(jax.make_mesh((8,), ("x",)), P("x"))
    params = {"w": jax.device_put(jnp.ones(8000), rows)}
    state = {"params": params, "opt": optax.adam(1.0).init(params), "key": jax.random.key(0)}
    run = jaxckpt.Run(tmp_path, compress=compress)
    run.save(0, state, metrics={"loss": 1}, metadata={"note": "x"})
    (run.path(0) / "plot.png").touch()
    before, nbytes = manifest.read(LocalStore(tmp_path / "0")), data_bytes(tmp_path)
    run.trim(0, "!opt")
    after, got = manifest.read(LocalStore(tmp_path / "0")), jaxckpt.restore(tmp_path)
    assert_identical(got, {"params": params, "key": state["key"]})
    assert got["params"]["w"].sharding == rows and (tmp_path / "0/plot.png").exists()
    assert (after.metadata, after.stamp.time) == (before.metadata, before.stamp.time)
    assert data_bytes(tmp_path) < 0.7 * nbytes
    assert_identical(run.resume(state, allow_missing="opt")[0], state)


def test_trimming_holds_little_and_shared_bytes_stay_shared(tmp_path, monkeypatch):
    for size in ("FILE", "PIECE"):
        monkeypatch.setattr(plan, size, 1 << 20)
    frozen = np.arange(8 << 20, dtype="f8")
    with jaxckpt.Run(tmp_path, incremental=True) as run:
        for step in range(2):
            run.save(step, {"frozen": frozen, "opt": np.full(9, step)})
    run.trim(1, "frozen")
    assert data_bytes(tmp_path) < 1.3 * frozen.nbytes
    tracemalloc.start()
    try:
        run.trim(0, "frozen")
        assert tracemalloc.get_traced_memory()[1] < frozen.nbytes * 0.6
    finally:
        tracemalloc.stop()


def test_a_follower_does_not_take_a_trimmed_step_for_a_new_one(tmp_path):
    run = fill(tmp_path, range(3))
    steps = jaxckpt.Run(tmp_path).follow(0)
    assert [next(steps) for _ in range(3)] == [0, 1, 2]
    for step in range(3):
        run.trim(step, "w")
    assert list(steps) == []


def test_what_is_refused_changes_nothing(tmp_path):
    write_orbax(tmp_path / "run/checkpoint_0", state_of(0))
    run = fill(tmp_path / "run", [1, 2])
    jaxckpt.save(state_of(3), tmp_path / "theirs")
    (tmp_path / "run/3").symlink_to(tmp_path / "theirs")
    damage(tmp_path / "run/2")
    before = content(tmp_path)
    for call, arguments, error, text in [
        (run.delete, [0], jaxckpt.MismatchError, "Orbax's"),
        (run.trim, [0, "w"], jaxckpt.MismatchError, "Orbax's"),
        (run.delete, [9], jaxckpt.NotFoundError, "no step 9"),
        (run.trim, [9, "w"], jaxckpt.NotFoundError, "no step 9"),
        (run.trim, [1, "!opt"], jaxckpt.MismatchError, "matches nothing"),
        (run.trim, [1, "!*"], jaxckpt.MismatchError, "leaves nothing"),
        (run.trim, [1, None], jaxckpt.UnsupportedError, "the leaves to keep"),
        (run.trim, [2, "w"], jaxckpt.CorruptError, "damaged"),
        (run.trim, [3, "w"], jaxckpt.UnsupportedError, "is a link"),
    ]:
        with pytest.raises(error, match=text):
            call(*arguments)
        assert content(tmp_path) == before
    run.delete(2)
    run.delete(3)
    assert folders(tmp_path / "run") == [1] and jaxckpt.verify(tmp_path / "theirs")
