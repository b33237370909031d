"""`allow_resize` in a run, where leaves only grow, and `init` gives what a template lacks."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxckpt import MismatchError, Run
from tests.api.test_resizing import Tied, expected
from tests.devices.meshes import assert_shards, make_mesh, put
from tests.run.states import damage
from tests.trees import assert_identical


class Init:
    """Makes a state with an embedding of some size and Adam's moments, and counts the calls."""

    def __init__(self, size, **more):
        self.size, self.more, self.calls = size, more, 0
        self.like = jax.eval_shape(self.state)

    def state(self):
        params = {"embed": -jnp.arange(2.0 * self.size).reshape(-1, 2), "bias": jnp.zeros(2)}
        return {"params": params, "optimizer": optax.adam(1e-3).init(params)} | self.more

    def __call__(self):
        self.calls += 1
        return self.state()


def trained(size):
    return jax.tree.map(lambda x: x + 100, Init(size).state())


def grown(saved, rest):
    return jax.tree.map(lambda *pair: jnp.asarray(expected(*pair)), saved, rest)


def save(folder, *states):
    with Run(folder) as run:
        for step, state in enumerate(states):
            run.save(step, state)


def test_init_gives_new_rows_and_moments_and_is_not_called_again(tmp_path):
    save(tmp_path, trained(3))
    init = Init(5)
    with Run(tmp_path) as run:
        state, start = run.resume(init.like, init=init, allow_resize="**/embed")
        assert (start, init.calls) == (1, 1)
        assert_identical(state, grown(trained(3), init.state()))
        assert state["optimizer"][0].mu["embed"][:, 0].tolist() == [100, 100, 100, 0, 0]
        run.save(start, state)
    assert_identical(Run(tmp_path).resume(init.like, init=init, allow_resize="**"), (state, 2))
    assert init.calls == 1


def test_one_call_of_init_serves_new_leaves_and_new_rows(tmp_path):
    save(tmp_path, trained(3))
    init = Init(5, ema=jnp.ones(2))
    state, _ = Run(tmp_path).resume(init.like, init=init, allow_resize="**", allow_missing="ema")
    assert init.calls == 1 and state.pop("ema").tolist() == [1, 1]
    assert_identical(state, grown(trained(3), Init(5).state()))


def test_init_is_not_called_for_a_template_with_values_or_a_step_that_does_not_fit(tmp_path):
    save(tmp_path, trained(3))
    init = Init(5)
    like = jax.tree.map(jnp.ones_like, init.state())
    state, _ = Run(tmp_path).resume(like, init=init, allow_resize="**")
    assert_identical(state, grown(trained(3), like))
    for like, allowed in (Init(2).like, "**"), (init.like, "params"):
        with pytest.raises(MismatchError):
            Run(tmp_path).resume(like, init=init, allow_resize=allowed)
    assert init.calls == 0


def test_without_init_an_abstract_leaf_grows_by_zeros(tmp_path):
    save(tmp_path, trained(3))
    state, _ = Run(tmp_path).resume(Init(5).like, allow_resize="**")
    assert_identical(state, grown(trained(3), jax.tree.map(jnp.zeros_like, Init(5).state())))


def test_one_axis_may_not_shrink_while_another_grows(tmp_path):
    save(tmp_path, {"w": np.ones((2, 3))})
    with pytest.raises(MismatchError, match="only grows") as caught:
        Run(tmp_path).resume({"w": np.ones((9, 2))}, allow_resize="w")
    assert caught.value.leaves == ("w",) and not caught.value.arguments


def test_a_new_run_refuses_a_bad_argument_at_once(tmp_path):
    with pytest.raises(MismatchError, match="allow_resize takes a pattern"):
        Run(tmp_path).resume({}, allow_resize=True)
    with pytest.raises(MismatchError, match="allow_resize needs a template"):
        Run(tmp_path).resume(None, init=Init(2), allow_resize="**")


@pytest.mark.parametrize("is_placed_by_init", [False, True])
def test_a_leaf_stays_where_init_has_put_it_or_else_lies_as_it_was_saved(
    tmp_path, is_placed_by_init
):
    mesh = make_mesh(x=2)
    saved, rest = np.ones((4, 2), "f4"), np.full((6, 2), 7, "f4")
    save(tmp_path, put(saved, mesh, "x"))
    first = put(rest, mesh, None, "x") if is_placed_by_init else jnp.asarray(rest)
    like = jax.ShapeDtypeStruct(rest.shape, "f4")
    got, _ = Run(tmp_path).resume(like, init=lambda: first, allow_resize="**")
    spec = P(None, "x") if is_placed_by_init else P("x")
    assert_shards(got, expected(saved, rest), NamedSharding(mesh, spec))


@pytest.mark.parametrize("is_abstract", [False, True])
def test_a_fall_back_to_a_smaller_step_still_has_the_values_under_donate(tmp_path, is_abstract):
    save(tmp_path, trained(3), trained(5000))
    damage(tmp_path / "1")
    init = Init(5000)
    like = init.like if is_abstract else jax.tree.map(jnp.copy, init.state())
    with pytest.warns(UserWarning, match="resumes from"):
        state, start = Run(tmp_path).resume(like, init=init, allow_resize="**/embed", donate=True)
    assert (start, init.calls) == (1, int(is_abstract))
    assert_identical(state, grown(trained(3), init.state()))


@pytest.mark.parametrize("is_abstract", [False, True])
@pytest.mark.filterwarnings("error")
def test_modules_and_references_grow_in_place(tmp_path, is_abstract):
    def init(size=8, seed=1):
        model = Tied(size, seed)
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(1), wrt=nnx.Param)}

    saved = init(5, seed=0)
    save(tmp_path, saved | {"ref": jax.new_ref(jnp.ones(1))})
    ref = jax.new_ref(jnp.full(2, 7.0))
    like = (nnx.eval_shape(init) if is_abstract else init()) | {"ref": ref}
    state, _ = Run(tmp_path).resume(
        like, init=lambda: init() | {"ref": ref}, allow_resize=["**/embed", "ref"]
    )
    assert all(state[name] is like[name] for name in like) and ref[...].tolist() == [1, 7]
    assert like["model"].head is like["model"].embed.embedding
    wanted = expected(saved["model"].head[...], init()["model"].head[...])
    np.testing.assert_array_equal(like["model"].head[...], wanted)


@pytest.mark.parametrize("method", ["loop", "scan"])
def test_the_loops_take_it(tmp_path, method):
    save(tmp_path, jnp.ones(2))
    first = jnp.full(3, 7.0)
    result = getattr(Run(tmp_path), method)(lambda x, _: (2 * x, None), first, 3, allow_resize="**")
    assert (result if method == "loop" else result[0]).tolist() == [4, 4, 28]
    assert first.tolist() == [7, 7, 7]


def test_a_local_step_grows_and_is_uploaded_as_it_was_saved(tmp_path, caplog):
    def run():
        return Run(tmp_path / "run", local=tmp_path / "local", every=10, local_every=1)

    crashed = run()
    crashed.resume(trained(3))
    crashed.save(1, trained(3))
    crashed.wait()
    assert crashed.steps == []
    init = Init(5)
    with caplog.at_level(logging.INFO, "jaxckpt"), run() as resumed:
        state, start = resumed.resume(init.like, init=init, allow_resize="**/embed")
    assert (start, init.calls) == (2, 1)
    assert_identical(state, grown(trained(3), init.state()))
    assert caplog.text.count("resized to float32[5,2], and the new part has the values of") == 3
    assert_identical(run().resume(Init(3).like), (trained(3), 2))
