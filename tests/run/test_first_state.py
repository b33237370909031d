"""`init=` makes the first state only when its values are needed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxckpt import MismatchError, Opaque, Run, Stateful
from jaxckpt.run import resuming
from tests.run.states import damage
from tests.trees import assert_identical


def new_state():
    return {"ema": jnp.full(8, 2.0), "key": jax.random.key(1), "step": 0, "w": jnp.arange(8.0)}


def never():
    raise AssertionError("init was called")


def save(folder, state, step=4):
    with Run(folder) as run:
        run.save(step, state)


def old_state():
    return {"key": jax.random.key(2), "step": 5, "w": jnp.ones(8)}


@pytest.fixture
def rows():
    return NamedSharding(jax.make_mesh((4,), ("x",), (AxisType.Auto,)), PartitionSpec("x"))


def test_a_new_run_calls_it_and_a_restart_does_not(tmp_path):
    like = jax.eval_shape(new_state)
    assert Run(tmp_path).resume(like) == (like, 0)
    assert_identical(Run(tmp_path).resume(like, init=new_state), (new_state(), 0))
    assert_identical(Run(tmp_path).resume(None, init=new_state), (new_state(), 0))
    save(tmp_path, old_state() | {"ema": jnp.zeros(8)})
    for allowed in (None, "ema", "**"):
        state, start = Run(tmp_path).resume(like, init=never, allow_missing=allowed)
        assert (start, state["ema"][0], state["w"][0]) == (5, 0, 1)


def test_loop_takes_it(tmp_path):
    like = jax.ShapeDtypeStruct((), "f4")
    assert Run(tmp_path).loop(lambda x, _: (x * 2, None), like, 2, init=lambda: jnp.ones(())) == 4
    assert Run(tmp_path).loop(lambda x, _: (x * 2, None), like, 3, init=never) == 8


def test_its_arrays_go_where_the_template_or_to_says_and_else_stay(tmp_path, rows):
    def init():
        return {"a": jnp.ones(8), "b": jax.device_put(jnp.ones(8), rows), "c": np.ones(8)}

    like = {name: jax.ShapeDtypeStruct((8,), "f4") for name in "abc"}
    state, _ = Run(tmp_path).resume(like, init=init)
    assert not state["a"].committed and state["b"].sharding == rows
    assert_identical(state["c"], np.ones(8))

    like["a"] = like["a"].update(sharding=rows)
    assert Run(tmp_path).resume(like, init=init)[0]["a"].sharding == rows
    state, _ = Run(tmp_path).resume(like, init=init, to={"a": "numpy", "b": rows.mesh, "c": None})
    assert type(state["a"]) is np.ndarray and state["b"].sharding == rows


def test_the_templates_live_objects_take_its_values(tmp_path):
    def init():
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        rng = np.random.default_rng(7)
        return {"data": Stateful(rng), "log": Opaque([1]), "model": model, "ref": jax.new_ref(2.0)}

    rng = np.random.default_rng(0)
    model = nnx.eval_shape(lambda: init()["model"])
    like = {"data": Stateful(rng), "log": Opaque([]), "model": model, "ref": jax.new_ref(0.0)}
    state, _ = Run(tmp_path).resume(like, init=init)
    assert state["data"].obj is rng and state["model"] is model and state["ref"] is like["ref"]
    assert rng.random() == np.random.default_rng(7).random()
    assert_identical(model.kernel[...], init()["model"].kernel[...])
    assert state["log"].value == [1] and like["ref"][...] == 2


def test_donate_deletes_only_the_templates_arrays_that_it_replaces(tmp_path):
    like = {"a": jnp.zeros(2), "b": jnp.ones(2)}
    state, _ = Run(tmp_path).resume(
        like, init=lambda: {"a": like["b"], "b": jnp.full(2, 2.0)}, donate=True
    )
    assert like["a"].is_deleted() and (state["a"][0], state["b"][0]) == (1, 2)


@pytest.mark.parametrize("allowed", ["ema", "**", "!w"])
def test_missing_leaves_get_its_values_in_their_places(tmp_path, rows, allowed):
    save(tmp_path, old_state())
    like = jax.eval_shape(new_state)
    like["ema"] = like["ema"].update(sharding=rows)
    state, start = Run(tmp_path).resume(like, init=new_state, allow_missing=allowed)
    assert (start, state["ema"][0], state["w"][0], state["step"]) == (5, 2, 1, 5)
    assert state["ema"].sharding == rows


def test_it_is_not_called_for_values_that_the_template_has_or_that_cure_nothing(tmp_path):
    save(tmp_path, old_state())
    like = jax.eval_shape(new_state)
    state, _ = Run(tmp_path).resume(like | {"ema": jnp.ones(3)}, init=never, allow_missing="ema")
    assert state["ema"].tolist() == [1, 1, 1]
    with pytest.raises(MismatchError) as caught:
        Run(tmp_path).resume(like | {"w": jnp.ones(3)}, init=never, allow_missing="ema")
    assert caught.value.leaves == ("w",)


def test_the_first_state_and_the_saved_one_are_never_on_the_devices_together(tmp_path, monkeypatch):
    def note():
        copies.append(sum(array.shape == (1239,) for array in jax.live_arrays()))

    def init():
        note()
        return {"ema": jnp.ones(2), "w": jnp.zeros(1239)}

    def restore(*arguments, restore=resuming.restore_and_warn):
        note()
        return restore(*arguments)

    copies = []
    save(tmp_path, {"w": np.ones(1239, "f4")})
    monkeypatch.setattr(resuming, "restore_and_warn", restore)
    state, _ = Run(tmp_path).resume(jax.eval_shape(init), init=init, allow_missing="**")
    note()
    assert copies == [0, 0, 0, 0, 1] and state["w"][0] == 1


def test_a_fall_back_to_an_older_step_gets_what_that_one_lacks(tmp_path):
    save(tmp_path, old_state())
    with Run(tmp_path) as run:
        run.resume(old_state())
        run.save(5, old_state() | {"ema": jnp.zeros(8)})
    damage(tmp_path / "5", "manifest")
    with pytest.warns(UserWarning, match="resumes from"):
        state, start = run.resume(jax.eval_shape(new_state), init=new_state, allow_missing="ema")
    assert (start, state["ema"][0], state["w"][0]) == (5, 2, 1)


def test_what_it_draws_from_a_live_object_does_not_move_the_resumed_one(tmp_path):
    rng = np.random.default_rng(0)
    save(tmp_path, {"data": Stateful(rng)})
    expected = rng.random()

    def init():
        return {"data": Stateful(rng), "new": jnp.full(2, rng.random())}

    state, _ = Run(tmp_path).resume(jax.eval_shape(init), init=init, allow_missing="new")
    assert rng.random() == expected and isinstance(state["new"], jax.Array)


def test_a_new_layer_of_a_module_is_filled_in_place(tmp_path):
    def init(names=("old", "new"), seed=0):
        return nnx.Dict({name: nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for name in names})

    saved = init(["old"], seed=1)
    save(tmp_path, saved)
    model = nnx.eval_shape(init)
    assert Run(tmp_path).resume(model, init=init, allow_missing="new")[0] is model
    assert_identical(model["old"].kernel[...], saved["old"].kernel[...])
    assert_identical(model["new"].kernel[...], init()["new"].kernel[...])


def test_every_leaf_that_does_not_fit_is_named(tmp_path):
    like = jax.eval_shape(new_state)
    made = {"ema": jnp.ones(8, "f2"), "key": like["key"], "w": jnp.ones(3), "more": 1}
    with pytest.raises(MismatchError, match=r"made float32\[3\], wanted float32\[8\]") as caught:
        Run(tmp_path).resume(like, init=lambda: made)
    assert caught.value.leaves == ("ema", "key", "step", "w", "more")
