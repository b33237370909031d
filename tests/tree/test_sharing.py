"""NNX graphs: what they share, what they hold beside Variables, and their mutable forms."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import jaxckpt
from jaxckpt import restore, save

FORMATS = ["own", "a.safetensors", "a.npz", "a.msgpack"]


class Half(nnx.Module):
    def __init__(self, embed, value):
        self.embed, self.w = embed, nnx.Param(jnp.full(2, value))


class Model(nnx.Module):
    def __init__(self, value, other=None):
        embed = nnx.Param(jnp.full(2, value))
        self.decoder = Half(embed, value)
        self.encoder = Half(embed if other is None else nnx.Param(jnp.full(2, other)), value)


def values(model):
    """The decoder's embedding and weight, and then the encoder's."""
    return [float(v[0]) for half in (model.decoder, model.encoder) for v in (half.embed, half.w)]


def is_tied(model):
    return model.encoder.embed is model.decoder.embed


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("as_state", [False, True])
def test_select_reaches_a_shared_variable_by_each_of_its_paths(tmp_path, name, as_state):
    save(nnx.state(Model(7.0)) if as_state else Model(7.0), tmp_path / name)
    for select, expected in [("encoder", [7, 0, 7, 7]), ("decoder", [7, 7, 7, 0])]:
        model = restore(tmp_path / name, Model(0.0), select=select)
        assert (values(model), is_tied(model)) == (expected, True)


def test_at_and_an_export_reach_a_shared_variable(tmp_path):
    save(Model(7.0), tmp_path / "c")
    assert restore(tmp_path / "c", Model(0.0).encoder, at="encoder").embed[0] == 7
    jaxckpt.convert(tmp_path / "c", tmp_path / "e.safetensors", at="encoder")
    exported = safetensors.numpy.load_file(tmp_path / "e.safetensors")
    assert {name: array[0] for name, array in exported.items()} == {"embed.value": 7, "w.value": 7}
    plain = restore(tmp_path / "c")
    assert plain.encoder["embed"] is plain.decoder["embed"]
    assert jaxckpt.inspect(tmp_path / "c").nbytes == 3 * 8


def test_the_state_of_a_module_still_takes_the_modules_checkpoint(tmp_path):
    save(Model(7.0), tmp_path)
    for select, expected in [(None, [7, 7, 7, 7]), ("encoder", [7, 0, 7, 7])]:
        graph, state = nnx.split(Model(0.0))
        assert values(nnx.merge(graph, restore(tmp_path, state, select=select))) == expected


def test_a_checkpoint_that_lists_a_shared_variable_once_reaches_every_path(repository, tmp_path):
    from tests.compatibility import version1

    old = shutil.copytree(repository / "tests/compatibility/data/version1/nnx", tmp_path / "old")
    first, second, _ = restore(old, version1.module(0), select="layers/1").layers
    assert first.kernel is second.kernel and first.kernel[0, 0] == 5


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("options", [{"allow_missing": "decoder"}, {"select": "encoder"}])
@pytest.mark.parametrize("shared", [nnx.Param, lambda array: nnx.List([nnx.Param(array)])])
def test_a_module_that_is_left_out_still_shares_with_its_neighbour(tmp_path, name, options, shared):
    def halves(value):
        embed = shared(jnp.full(2, value))
        return {"decoder": Half(embed, value), "encoder": Half(embed, value)}

    save({"encoder": halves(7.0)["encoder"]}, tmp_path / name)
    got = restore(tmp_path / name, halves(0.0), **options)
    assert got["decoder"].embed is got["encoder"].embed
    assert [leaf[0] for leaf in jax.tree.leaves(got)] == [7, 0, 7, 7]


@pytest.mark.parametrize("shared", [nnx.Param, jax.new_ref])
def test_resume_keeps_the_tie_to_a_module_that_is_new(tmp_path, shared):
    with jaxckpt.Run(tmp_path) as run:
        run.save(0, [Half(shared(jnp.full(2, 7.0)), 7.0)])
    embed = shared(jnp.zeros(2))
    like = [Half(embed, 0.0), Half(embed, 0.0)]
    got = restore(tmp_path, like, allow_missing="1")
    assert got[0].embed is got[1].embed and got[1].embed[0] == 7
    jaxckpt.Run(tmp_path).resume(like, allow_missing="1")
    assert like[0].embed is like[1].embed is embed and (embed[0], like[1].w[0]) == (7, 0)


def with_ema(value):
    model = nnx.Linear(2, 2, kernel_init=nnx.initializers.constant(value), rngs=nnx.Rngs(0))
    return {"ema": nnx.state(model, nnx.Param), "model": model}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("step", [lambda x: x + 1, lambda x: x + 0, lambda x: x])
def test_variables_that_were_saved_apart_come_back_apart(tmp_path, name, step):
    state = with_ema(1.0)
    state["ema"] = jax.tree.map(step, state["ema"])
    save(state, tmp_path / name)
    for like in (with_ema(0.0), dict(reversed(with_ema(0.0).items()))):
        got = restore(tmp_path / name, like)
        assert (got["model"].kernel[0, 0], got["ema"]["kernel"][0, 0]) == (1, step(1))
        assert got["model"].kernel is not got["ema"]["kernel"]
    got = restore(tmp_path / name, with_ema(0.0), select="model")
    assert (got["model"].kernel[0, 0], got["ema"]["kernel"][0, 0]) == (1, 0)


def test_variables_that_were_saved_as_one_stay_one_if_the_template_agrees(tmp_path):
    save(with_ema(1.0), tmp_path / "ema")
    got = restore(tmp_path / "ema", with_ema(0.0))
    assert got["model"].kernel is got["ema"]["kernel"]
    save(Model(7.0), tmp_path / "tied")
    untied = restore(tmp_path / "tied", Model(0.0, other=1.0), select="encoder")
    assert (values(untied), is_tied(untied)) == ([0, 0, 7, 7], False)


def test_a_checkpoint_without_the_ema_does_not_fit_a_template_that_shares_one(tmp_path):
    save({"model": with_ema(1.0)["model"]}, tmp_path)
    with pytest.raises(jaxckpt.MismatchError, match=r"ema/kernel/value +not saved"):
        restore(tmp_path, with_ema(0.0))


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("other", [7.0, 8.0])
def test_equal_values_decide_in_a_format_that_records_no_ties(tmp_path, other, converted):
    names = {"decoder.embed": 7, "decoder.w": 7, "encoder.embed": other, "encoder.w": 7}
    path = tmp_path / "a.safetensors"
    safetensors.numpy.save_file({name: np.full(2, v, "f4") for name, v in names.items()}, path)
    if converted:
        halves = {"decoder": "decoder", "encoder": "encoder"}
        jaxckpt.convert(path, path := tmp_path / "own", rename=halves)
    model = restore(path, Model(0.0))
    assert (values(model), is_tied(model)) == ([7, 7, other, 7], other == 7)


def test_a_shared_module_comes_apart_only_where_the_checkpoint_has_two(tmp_path):
    def pair(first, second=None):
        layer = Half(nnx.Param(jnp.zeros(2)), first)
        return nnx.List([layer, layer if second is None else Half(layer.embed, second)])

    save(pair(1.0), tmp_path / "one")
    save(pair(1.0, 2.0), tmp_path / "two")
    a, b = restore(tmp_path / "one", pair(0.0))
    assert a is b and a.w[0] == 1
    a, b = restore(tmp_path / "two", pair(0.0))
    assert (a.w[0], b.w[0]) == (1, 2) and a.embed is b.embed


@pytest.mark.parametrize("pytree", [True, False])
def test_circles_and_modules_without_state_are_copied(tmp_path, pytree):
    class Tree(nnx.Module, pytree=pytree):
        def __init__(self, value):
            self.child = Half(nnx.Param(jnp.zeros(1)), value)
            self.child.parent, self.drop, self.sizes = self, nnx.Dropout(0.5), (3, 3)

    save(Tree(7.0), tmp_path)
    got = restore(tmp_path, like := Tree(0.0))
    assert got.child.parent is got and got.child.w[0] == 7 and got.sizes == (3, 3)
    got.eval()
    assert (got.drop.deterministic, like.drop.deterministic) == (True, False)
    assert set(restore(tmp_path)) == {"child"}


class Counter(nnx.Module):
    def __init__(self, n):
        self.stats = nnx.data({"mean": jnp.full(1, n), "n": n, "log": [str(n), np.float32(n)]})


def test_every_leaf_that_jax_sees_in_a_module_comes_back(tmp_path):
    save(Counter(9), tmp_path)
    assert jax.tree.leaves(restore(tmp_path, Counter(0))) == jax.tree.leaves(Counter(9))
    other = Counter(9)
    other.stats["n"] = 8
    assert [change.path for change in jaxckpt.diff(tmp_path, other).changes] == ["stats/n"]


def test_a_number_that_one_side_lacks_is_named(tmp_path):
    save(nnx.state(Counter(9)), tmp_path / "state")  # It has what earlier releases stored.
    with pytest.warns(UserWarning, match="no value for stats/log/0, stats/log/1, stats/n, so"):
        got = restore(tmp_path / "state", Counter(0))
    assert (got.stats["mean"][0], got.stats["n"]) == (9, 0)
    save(Counter(9), tmp_path / "module")
    with pytest.warns(UserWarning, match="no place for stats/log/0, stats/log/1, stats/n, which"):
        assert restore(tmp_path / "module", nnx.state(Counter(0)))["stats"]["mean"][0] == 9


def test_references_are_saved_and_restored_into_new_ones(tmp_path):
    def make(value):
        shared = jax.new_ref(jnp.full(2, value))
        return {"a": shared, "b": shared, "key": jax.new_ref(jax.random.key(int(value)))}

    state = make(7.0)
    pending = jaxckpt.save_async(state, tmp_path)
    state["a"][...] += 1
    pending.result()
    got = restore(tmp_path, like := make(0.0), select=["b", "key"])
    assert isinstance(got["a"], jax.Ref) and got["a"] is got["b"]
    assert (got["a"][0], like["a"][0], got["key"][...]) == (7, 0, jax.random.key(7))
    assert restore(tmp_path)["a"].tolist() == [7, 7]


@pytest.mark.parametrize("form", [{"ref": True}, {"hijax": True}, {"ref": True, "hijax": True}])
def test_mutable_variables_and_ordinary_ones_take_each_others_checkpoints(tmp_path, form):
    def mutable(value):
        return nnx.with_vars(Model(value), allow_duplicates=True, **form)

    for saved in (mutable(7.0), Model(7.0)):
        save(saved, tmp_path)
        assert values(restore(tmp_path, Model(0.0))) == [7] * 4
        assert restore(tmp_path).encoder["w"].get_metadata() == nnx.Param(0).get_metadata()
        got = restore(tmp_path, like := mutable(0.0))
        for look in (type, lambda v: v.get_metadata(), lambda v: type(v.get_raw_value())):
            assert look(got.encoder.w) == look(like.encoder.w)
        got.encoder.embed[...] = jnp.ones(2)
        assert (values(got), values(like)) == ([1, 7, 1, 7], [0] * 4)


def test_what_is_made_from_the_state_of_a_module_still_fits_the_module(tmp_path):
    state = nnx.state(model := Model(7.0))
    save(model, tmp_path)
    to = jax.tree.map(lambda _: jax.devices("cpu")[1], state)
    for got in (restore(tmp_path, model, to=to), jaxckpt.to_device(model, to)):
        assert is_tied(got) and got.encoder.embed[...].devices() == {jax.devices("cpu")[1]}
    assert not jaxckpt.diff(state, tmp_path)
    assert [c.path for c in jaxckpt.diff(state, Model(7.0, 7.0)).changes] == ["encoder/embed/value"]


def test_a_value_of_one_process_may_lie_in_a_module(tmp_path):
    def make(offset):
        return Half(nnx.data(jaxckpt.PerProcess({"offset": offset})), 0.0)

    save(make(5), tmp_path)
    assert restore(tmp_path, make(0)).embed == jaxckpt.PerProcess({"offset": 5})
