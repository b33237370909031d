"""`allow_missing` and `allow_extra`, and the advice that leads to them."""

import logging
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx, serialization

import jaxckpt
from jaxckpt import MismatchError, restore
from tests.run.states import damage
from tests.trees import assert_identical

ONES, ZEROS = np.ones(3, "f4"), np.zeros(3, "f4")
PARAMS = {"a": jnp.ones(3), "b": jnp.ones((2, 2))}


def refusal(*arguments, **options):
    with pytest.raises(MismatchError) as caught:
        restore(*arguments, **options)
    return caught.value


@pytest.mark.parametrize("name", ["own", "a.safetensors", "a.npz", "a.msgpack"])
def test_what_is_allowed_passes_and_is_logged(tmp_path, caplog, name):
    jaxckpt.save({"w": ONES, "old": {"m": ONES, "n": 3}}, path := tmp_path / name)
    abstract = jax.ShapeDtypeStruct((2,), "f4")
    like = {"w": ZEROS, "ema": {"w": ZEROS, "v": abstract, "n": 7}}
    with caplog.at_level(logging.INFO, "jaxckpt"):
        got = restore(path, like, allow_missing=["ema", "w", "nothing"], allow_extra="old")
    assert got["w"].tolist() == [1, 1, 1]
    assert all(got["ema"][key] is like["ema"][key] for key in "wvn")
    assert "ema/w, ema/v, ema/n" in caplog.text and "old/m, old/n" in caplog.text


def test_a_leaf_under_allow_extra_is_not_read(tmp_path):
    jaxckpt.save({"w": np.ones(1 << 21), "old": np.ones(1 << 21)}, tmp_path)
    damage(tmp_path)
    with pytest.raises(jaxckpt.CorruptError, match="old"):
        restore(tmp_path)
    assert restore(tmp_path, {"w": np.zeros(1 << 21)}, allow_extra="old")["w"].all()


@pytest.mark.parametrize(
    ("like", "options", "leaves"),
    [
        ({"w": ZEROS, "v": ZEROS, "new": 1}, {"allow_extra": "new"}, ("new",)),
        ({"w": ZEROS}, {"allow_missing": "v"}, ("v",)),
        ({"w": ZEROS, "v": ZEROS[:2]}, {"allow_missing": "v", "allow_extra": "v"}, ("v",)),
        ({"w": ZEROS, "v": ZEROS, "x": 1, "y": 2}, {"allow_missing": ["*", "!y"]}, ("y",)),
        ({"w": ZEROS, "v": ZEROS, "x": 1}, {"allow_missing": []}, ("x",)),
        ({"p": {"w": ZEROS}}, {"allow_missing": "**", "allow_extra": "**"}, ()),
    ],
)
def test_other_differences_stay_errors(tmp_path, like, options, leaves):
    jaxckpt.save({"w": ONES, "v": ONES}, tmp_path)
    error = refusal(tmp_path, like, **options)
    assert error.leaves == leaves and ("no leaf matches" in str(error)) == (not leaves)


def test_a_flag_is_refused_also_by_a_new_run(tmp_path):
    with pytest.raises(MismatchError, match="allow_missing takes a pattern"):
        jaxckpt.Run(tmp_path).resume({}, allow_missing=True)


def test_patterns_name_the_levels_of_flat_names(tmp_path):
    safetensors.numpy.save_file({"h.0.w": ONES, "head.w": ONES}, path := tmp_path / "a.safetensors")
    like = {"h": [{"w": ZEROS, "lora": ZEROS}]}
    got = restore(path, like, allow_missing="**/lora", allow_extra="head")
    assert_identical(got, {"h": [{"w": ONES, "lora": ZEROS}]})


def chain(*first):
    return optax.chain(*first, optax.scale_by_adam(), optax.scale_by_schedule(lambda _: 1.0))


def used(optimizer):
    counts = iter(range(5, 100))
    return jax.tree.map(lambda leaf: leaf + next(counts), optimizer.init(PARAMS))


def test_a_clip_in_front_of_a_chain_gives_adam_no_count_of_a_schedule(tmp_path):
    jaxckpt.save({"params": PARAMS, "opt": (old := used(chain()))}, tmp_path)
    like = {"params": PARAMS, "opt": chain(optax.clip(1.0)).init(PARAMS)}
    assert_identical(restore(tmp_path, like, allow_missing="opt", allow_extra="opt"), like)
    assert "opt/1/count" in refusal(tmp_path, like, allow_missing="opt").leaves
    error = refusal(tmp_path, like)
    assert error.arguments == {"rename": {"opt/0": "opt/1", "opt/1": "opt/2"}}
    assert 'allow_missing="opt", allow_extra="opt"' in str(error)
    assert_identical(restore(tmp_path, like, **error.arguments)["opt"][1:], old)


def write_without_classes(state, path):
    if path.suffix == ".msgpack":
        path.write_bytes(serialization.to_bytes(state))
    elif path.suffix == ".safetensors":
        named = jax.tree.leaves_with_path(state)
        flat = {jax.tree_util.keystr(p, simple=True, separator="."): np.array(a) for p, a in named}
        safetensors.numpy.save_file(flat, path)
    else:
        import orbax.checkpoint as ocp

        ocp.PyTreeCheckpointer().save(path, state)


@pytest.mark.parametrize("name", ["orbax", "a.msgpack", "a.safetensors"])
def test_without_saved_classes_the_fields_tell_the_states_of_a_chain_apart(tmp_path, name):
    path, old = tmp_path / name, used(chain())
    write_without_classes({"params": PARAMS, "opt": old}, path)

    def counts(optimizer, **options):
        like = {"params": PARAMS, "opt": optimizer.init(PARAMS)}
        options = options or refusal(path, like).arguments
        return [int(one.count) for one in restore(path, like, **options)["opt"] if one._fields]

    allowed = {"allow_missing": "opt", "allow_extra": "opt"}
    schedule = optax.scale_by_schedule(lambda _: 1.0)
    adam_count, schedule_count = (int(one.count) for one in old)
    assert counts(chain(optax.clip(1.0)), **allowed) == [0, 0]
    assert counts(optax.chain(schedule, schedule), **allowed) == [0, schedule_count]
    longer = optax.chain(optax.scale_by_adam(), schedule, schedule)
    assert counts(longer, **allowed) == [adam_count, schedule_count, 0]
    assert counts(optax.chain(optax.scale_by_lion(), schedule)) == [0, schedule_count]


def test_without_saved_classes_a_namedtuple_outside_a_chain_matches_leaf_by_leaf(tmp_path):
    write_without_classes({"state": {"w": ONES}}, path := tmp_path / "a.msgpack")
    like = {"state": namedtuple("State", "w ema")(ZEROS, ZEROS)}
    got = restore(path, like, allow_missing="state", allow_extra="state")["state"]
    assert (got.w[0], got.ema[0]) == (1, 0)


def test_the_state_of_an_nnx_optimizer_gives_adam_no_count_of_a_schedule(tmp_path):
    def optimizer(tx):
        return nnx.Optimizer(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), tx, wrt=nnx.Param)

    jaxckpt.save(jax.tree.map(lambda leaf: leaf + 7, nnx.state(optimizer(chain()))), tmp_path)
    allowed = {"allow_missing": "opt_state", "allow_extra": "opt_state"}
    got = restore(tmp_path, optimizer(chain(optax.clip(1.0))), **allowed)
    assert (got.step[...], got.opt_state[1].count[...]) == (7, 0)
    assert restore(tmp_path, optimizer(chain()), **allowed).opt_state[0].count[...] == 7


def test_the_advice_for_another_optimizer_hands_on_none_of_its_state(tmp_path):
    jaxckpt.save({"params": PARAMS, "opt": used(optax.adam(1.0))}, tmp_path)
    like = {"params": PARAMS, "opt": optax.lion(1.0).init(PARAMS)}
    assert_identical(restore(tmp_path, like, **refusal(tmp_path, like).arguments), like)


class Stack(nnx.Module):
    def __init__(self, seed, rank=0):
        rngs = nnx.Rngs(seed)

        def layer():
            if rank:
                return nnx.LoRALinear(2, 2, lora_rank=rank, rngs=rngs)
            return nnx.Linear(2, 2, rngs=rngs)

        self.layers = nnx.List([layer() for _ in range(30)])


def test_the_advice_for_lora_is_one_pattern_that_keeps_the_weights(tmp_path):
    jaxckpt.save(old := Stack(0), tmp_path)
    error = refusal(tmp_path, like := Stack(1, rank=1))
    assert error.arguments == {"allow_missing": "**/lora"}
    got = restore(tmp_path, like, **error.arguments).layers[29]
    assert_identical(got.kernel[...], old.layers[29].kernel[...])
    assert got.lora.lora_a[...] is like.layers[29].lora.lora_a[...]


def test_the_state_of_a_module_is_no_other_class(tmp_path):
    jaxckpt.save({"m": nnx.state(old := Stack(0)), "n": 1}, tmp_path)
    got = restore(tmp_path, {"m": Stack(1), "n": 0}, allow_missing="m", allow_extra="m")
    assert_identical(got["m"].layers[0].kernel[...], old.layers[0].kernel[...])


def test_a_new_ema_that_shares_the_models_variables_keeps_the_templates_values(tmp_path):
    jaxckpt.save({"model": (old := nnx.Linear(2, 2, rngs=nnx.Rngs(0)))}, tmp_path)
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(1))
    before = np.array(model.kernel[...])
    like = {"model": model, "ema": nnx.state(model)}
    got = restore(tmp_path, like, allow_missing="ema", donate=True)
    np.testing.assert_array_equal(got["model"].kernel[...], old.kernel[...])
    np.testing.assert_array_equal(got["ema"]["kernel"][...], before)


@pytest.mark.parametrize(
    ("like", "rename"),
    [
        ({"net": {"a": ZEROS, "b": ZEROS}, "n": 0}, {"p": "net"}),
        ({"all": {"p": {"a": ZEROS, "b": ZEROS}, "n": 0}}, {"": "all"}),
        ({"p": {"a": ZEROS, "c": ZEROS}, "n": 0}, {"p/b": "p/c"}),
        ({"p": {"c": ZEROS, "d": ZEROS}, "n": 0}, None),
    ],
)
def test_rename_is_advised_where_it_is_plain_how_leaves_have_moved(tmp_path, like, rename):
    jaxckpt.save({"p": {"a": ONES, "b": ONES}, "n": 1}, tmp_path)
    error = refusal(tmp_path, like)
    assert error.arguments.get("rename") == rename
    got = restore(tmp_path, like, **error.arguments)
    assert all(map(np.all, jax.tree.leaves(got))) == bool(rename)


def test_resume_and_loop_take_the_advice_and_a_new_run_needs_no_branch(tmp_path):
    options = {"allow_missing": "ema", "dtype": "like", "to": jax.devices("cpu")[1], "donate": True}
    run, first = jaxckpt.Run(tmp_path), {"w": jnp.ones(3)}
    assert run.resume(first, **options)[0] is first and not first["w"].is_deleted()
    run.save(0, first)
    like = {"w": jnp.zeros(3, "bfloat16"), "ema": jnp.zeros(3)}
    with pytest.raises(MismatchError) as caught:
        run.resume(like, donate=True)
    assert caught.value.arguments == {"allow_missing": "ema", "dtype": "like"}
    assert "in its place" not in str(caught.value)
    got = run.loop(lambda state, _: (state, None), like, 2, **options)
    assert (got["w"].tolist(), got["w"].dtype) == ([1, 1, 1], "bfloat16")
    assert got["w"].devices() == {jax.devices("cpu")[1]} and like["w"].is_deleted()
