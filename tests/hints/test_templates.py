"""The hints of a restore that does not fit."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt import From, restore, save
from tests.hints.hint import Hint
from tests.hints.losses import faults_of
from tests.trees import assert_identical

pytestmark = pytest.mark.system

A, B = np.arange(4, dtype="f4"), np.arange(6, dtype="f4") + 10
SAVED = {"p": {"a": A, "b": B}}
BLANK = jax.tree.map(np.zeros_like, SAVED)


@pytest.fixture
def saved(path):
    save(SAVED, path)
    return path


@pytest.fixture
def mesh():
    return Mesh(np.array(jax.devices("cpu")[:4]), ("x",))


def test_select_keeps_the_templates_value_for_another_shape(saved):
    like = {"p": {"a": np.full(3, 7, "f4"), "b": np.zeros(6, "f4")}}
    with Hint("and lose the saved ones, pass select={}") as hint:
        restore(saved, like)
    assert hint.arguments == hint.error.arguments
    assert_identical(restore(saved, like, **hint.arguments), {"p": {"a": like["p"]["a"], "b": B}})


def test_allowing_keeps_a_new_leaf_and_passes_over_an_old_one(saved):
    like = {"p": {"a": np.zeros(4, "f4"), "new": np.full(2, 7, "f4")}}
    with Hint("To {}, pass {}={}") as hint:
        restore(saved, like)
    assert hint.arguments == hint.error.arguments
    got = restore(saved, like, **hint.arguments)
    assert_identical(got, {"p": {"a": A, "new": like["p"]["new"]}})


def test_rename_finds_the_leaves_that_have_moved(saved):
    with Hint("If they have only moved, pass rename={}") as hint:
        restore(saved, {"q": BLANK["p"]})
    assert_identical(restore(saved, {"q": BLANK["p"]}, **hint.arguments), {"q": SAVED["p"]})


def test_dtype_like_casts_to_the_templates(saved):
    like = jax.tree.map(np.float16, BLANK)
    with Hint('cast by dtype="like"') as hint:
        restore(saved, like)
    assert_identical(restore(saved, like, **hint.arguments), jax.tree.map(np.float16, SAVED))


def test_every_kind_of_misfit_at_once_is_cured_with_the_losses_last(path):
    save({"same": A, "half": A, "longer": A, "old": B, "gone": np.ones(1)}, path)
    like = {"same": 0 * A, "half": np.zeros(4, "f2"), "longer": 0 * B, "new": np.ones(2)}
    with Hint("and lose the saved ones, pass select={}") as hint:
        restore(path, like)
    assert_identical(
        restore(path, like, **hint.error.arguments),
        like | {"same": A, "half": A.astype("f2"), "longer": np.pad(A, (0, 2))},
    )


NAMES = st.sampled_from(["a", "b", "a.b", "a/b", "*", "**", "!a", "0", "a b", "it's", '"', "é\t"])
FATES = {
    "fits": lambda x: (x, 0 * x, x),
    "half": lambda x: (x, np.zeros(4, "f2"), x.astype("f2")),
    "longer": lambda x: (x, -B, np.concatenate([x, -B[4:]])),
    "new": lambda x: (None, -A[:3], -A[:3]),
    "gone": lambda x: (x[:2], None, None),
}
"""What is saved, what the template has, and what must come out."""


@given(st.dictionaries(st.tuples(NAMES, NAMES), st.sampled_from(sorted(FATES)), max_size=8))
def test_the_arguments_of_any_misfit_cost_no_leaf_that_fits(tmp_path_factory, fates):
    saved, like, wanted = trees = [{"kept": value} for value in FATES["fits"](A)]
    for number, ((top, name), fate) in enumerate(fates.items()):
        for tree, value in zip(trees, FATES[fate](A + number), strict=True):
            if value is not None:
                tree.setdefault(top, {})[name] = value
    save(saved, path := tmp_path_factory.getbasetemp() / "misfit")
    try:
        got = restore(path, like)
    except jaxckpt.MismatchError as error:
        assert not faults_of(str(error))
        got = restore(path, like, **error.arguments)
    assert_identical(got, wanted)


def test_at_and_rename_move_leaves_of_which_none_matches(saved):
    like, anything = {"a": 0 * A, "b": 0 * B}, {"allow_missing": "**", "allow_extra": "**"}
    with Hint("Check the path, or move the saved leaves with at= or rename="):
        restore(saved, like, **anything)
    assert_identical(restore(saved, like, at="p", **anything), SAVED["p"])
    assert_identical(restore(saved, like, rename={"p/a": "a", "p/b": "b"}, **anything), SAVED["p"])


def test_at_and_rename_move_leaves_whose_new_place_cannot_be_guessed(path):
    save({"p": {"a": A}, "q": {"a": -A}}, path)
    with Hint("Change the template to fit, or move the saved leaves with at= or rename="):
        restore(path, {"a": 0 * A})
    assert_identical(restore(path, {"a": 0 * A}, at="q"), {"a": -A})
    assert_identical(restore(path, {"x": A, "y": A}, rename={"p/a": "x", "q/a": "y"})["y"], -A)


def test_dtype_like_gets_a_template_or_a_name(saved):
    with Hint('dtype="like" needs a template. Pass one as like='):
        restore(saved, dtype="like")
    halves = jax.tree.map(np.float16, SAVED)
    assert_identical(restore(saved, like=jax.tree.map(np.float16, BLANK), dtype="like"), halves)
    assert_identical(restore(saved, dtype="float16"), halves)


def test_a_dtype_that_will_not_do_names_one_that_will(saved):
    with Hint("dtype={} will not do: it takes a floating type, such as bfloat16"):
        restore(saved, dtype="int8")
    assert_identical(restore(saved, dtype="bfloat16")["p"]["a"], A.astype(jnp.bfloat16))


def test_select_leaves_out_what_rename_cannot(saved):
    with Hint("To leave leaves out, use select"):
        restore(saved, rename=lambda path: None if path == "p/a" else path)
    assert_identical(restore(saved, select="!p/a"), {"p": {"b": B}})


def test_the_arguments_of_restore_go_in_the_order_that_is_named(saved):
    with Hint("The order is restore(path, like)"):
        restore(BLANK, saved)
    assert_identical(restore(saved, BLANK), SAVED)


def test_a_template_gives_a_class_its_methods_back(path):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        w: np.ndarray
        axis: int = dataclasses.field(default=0, metadata={"static": True})

        def added_up(self):
            return self.w.sum(self.axis)

    save(Layer(A), path)
    with Hint("with its methods and static data, restore with like="):
        restore(path).added_up()
    assert restore(path, like=Layer(0 * A)).added_up() == 6


def test_a_template_gives_a_function_back(path):
    save({"w": A, "activation": np.square}, path)
    with Hint("To call it, restore with like="):
        restore(path)["activation"](A)
    got = restore(path, like={"w": 0 * A, "activation": np.square})
    assert got["activation"](got["w"]).tolist() == [0, 1, 4, 9]


def test_a_mesh_replicates_what_does_not_divide(saved, mesh):
    with Hint("As to=, pass a Mesh, which replicates what does not divide"):
        restore(saved, to=NamedSharding(mesh, PartitionSpec("x")))
    got = restore(saved, to=mesh)["p"]
    assert (got["a"].tolist(), got["b"].tolist()) == (A.tolist(), B.tolist())
    assert got["b"].sharding.device_set == set(mesh.devices.flat)


def test_a_partition_spec_works_under_a_mesh(saved, mesh):
    with Hint("Call this under jax.set_mesh(mesh)"):
        restore(saved, at="p/a", to=PartitionSpec("x"))
    with jax.set_mesh(mesh):
        got = restore(saved, at="p/a", to=PartitionSpec("x"))
    assert [shard.data.tolist() for shard in got.addressable_shards] == [[0], [1], [2], [3]]


def test_a_sharding_for_each_leaf_ends_the_warning_of_replicas(saved, mesh, monkeypatch):
    monkeypatch.setattr("jaxckpt.devices.placement.LARGE_REPLICA", 1)
    with Hint("To shard them, pass a sharding for each as to="):
        restore(saved, select="p/a", to=mesh)
    got = restore(saved, select="p/a", to={"p": {"a": NamedSharding(mesh, PartitionSpec("x"))}})
    assert [shard.data.tolist() for shard in got["p"]["a"].addressable_shards] == [
        [0],
        [1],
        [2],
        [3],
    ]


def test_x64_keeps_every_bit_of_a_float(path):
    save(third := np.full(2, 1 / 3), path)
    with Hint("To keep every bit, turn on jax_enable_x64"):
        restore(path, to="cpu")
    with jax.enable_x64():
        assert restore(path, to="cpu").tolist() == third.tolist()
    assert_identical(restore(path, to="numpy"), third)


def test_x64_keeps_a_large_integer(path):
    save(np.array([2**40]), path)
    with Hint("Turn on jax_enable_x64"):
        restore(path, to="cpu")
    with jax.enable_x64():
        assert restore(path, to="cpu").tolist() == [2**40]


def test_a_range_lets_the_numbers_of_a_mapping_start_later(path):
    save({f"h{n}": A + n for n in (1, 2, 3)}, path)
    with Hint("as in {}=range(1, 4)") as hint:
        restore(path, mapping={"w": From("h{l}")})
    got = restore(path, mapping={"w": From("h{l}", **{hint.blanks[0]: range(1, 4)})})
    assert_identical(got, {"w": np.stack([A + 1, A + 2, A + 3])})


def test_a_tuple_of_sizes_tells_where_parts_meet(path):
    fused = np.arange(60, dtype="f4").reshape(30, 2)
    parts = dict(zip("qkv", np.split(fused, [18, 24]), strict=True))
    save(parts, path)
    with Hint('as in "(h k) d -> d h k" with h=(9, 3, 3)'):
        restore(path, mapping={"w": From(["q", "k", "v"], "(h k) d -> d h k", k=2)})
    got = restore(path, mapping={"w": From(["q", "k", "v"], "(h k) d -> d h k", h=(9, 3, 3))})
    assert_identical(got, {"w": fused.reshape(15, 2, 2).transpose(2, 0, 1)})


@pytest.mark.parametrize("flip", ["h w", (2, 3)])
def test_a_flip_names_axes_of_the_pattern(path, flip):
    filters = np.arange(24, dtype="f4").reshape(2, 2, 3, 2)
    save({"W": filters}, path)
    if isinstance(flip, str):
        hint = Hint('as in "out in h w -> h w in out" with flip="h w"')
    else:
        hint = Hint('takes names of axes, as in flip="h w"')
    with hint:
        restore(path, mapping={"w": From("W", flip=flip)})
    got = restore(path, mapping={"w": From("W", "out in h w -> h w in out", **hint.arguments)})
    assert_identical(got, {"w": filters[:, :, ::-1, ::-1].transpose(2, 3, 1, 0)})


def test_a_size_tells_how_often_a_new_axis_repeats(path):
    save({"w": A}, path)
    with Hint("from 1 up, as in {}=4") as hint:
        restore(path, mapping={"w": From("w", "d -> g d")})
    got = restore(path, mapping={"w": From("w", "d -> g d", **{hint.blanks[0]: 4})})
    assert_identical(got, {"w": np.stack([A] * 4)})


def test_copies_that_differ_are_made_equal_or_all_kept(path, tmp_path):
    copies = np.stack([A, A + 2])
    table = {"w": From("w", "d -> g d", g=2)}
    with Hint("Make them equal, such as by their mean, or keep them all: put {} on both sides"):
        save({"w": copies}, path, mapping=table)
    save({"w": np.broadcast_to(copies.mean(0), copies.shape)}, path, mapping=table)
    assert_identical(restore(path), {"w": A + 1})
    save({"w": copies}, tmp_path / "all", mapping={"w": From("w", "g d -> g d", g=2)})
    assert_identical(restore(tmp_path / "all"), {"w": copies})


def test_rename_tells_apart_two_leaves_that_one_name_may_mean(path):
    save({"a.b": A, "a": {"b": B}}, path)
    with Hint("Move one of them with rename"):
        restore(path, mapping={"w": "a.b"})
    got = restore(path, rename={"a/b": "c"}, mapping={"w": "a.b", "v": "c"})
    assert_identical((got["w"], got["v"]), (A, B))


def test_dtype_settles_a_stack_of_two_types(path):
    save({"h0": A, "h1": A.astype("f2")}, path)
    with Hint("Say which it is to be, with dtype"):
        restore(path, mapping={"w": "h{l}"})
    assert_identical(restore(path, mapping={"w": "h{l}"}, dtype="float32"), {"w": np.stack([A, A])})


def test_backwards_runs_once_it_has_a_mapping(saved, tmp_path):
    with Hint("backwards=True needs a mapping") as hint:
        jaxckpt.convert(saved, tmp_path / "theirs", backwards=True)
    jaxckpt.convert(saved, tmp_path / "theirs", mapping={"p/a": "x", "p/b": "y"}, **hint.arguments)
    assert_identical(restore(tmp_path / "theirs"), {"x": A, "y": B})
