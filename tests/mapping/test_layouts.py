"""The layouts of real models, each against NumPy written by hand, and back to the same bits."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import jaxckpt
from jaxckpt import From
from tests.mapping.tables import assert_same, flat, numbered, random


@pytest.fixture
def both_ways(tmp_path):
    """Return what a table makes of their arrays, once they have come back from it unchanged."""

    def run(theirs, table):
        save_file(theirs, tmp_path / "in.safetensors")
        ours = jaxckpt.restore(tmp_path / "in.safetensors", mapping=table, to="numpy")
        jaxckpt.save(ours, tmp_path / "out.safetensors", mapping=table)
        assert_same(load_file(tmp_path / "out.safetensors"), theirs)
        return ours

    return run


def test_layers_are_stacked_in_numeric_order(both_ways):
    theirs = numbered("layers.{}.up", range(12), 6, 4)
    ours = both_ways(theirs, {"up": From("layers.{l}.up", "l f d -> l d f")})
    assert_same(ours, {"up": np.stack([theirs[f"layers.{n}.up"].T for n in range(12)])})


def test_experts_are_stacked_on_two_axes_after_the_dense_layers(both_ways):
    theirs = numbered("layers.{}.mlp.w", range(2), 3, 5)
    for layer in range(2, 5):
        theirs |= numbered(f"layers.{layer}.experts.{{}}.w", range(11), 3, 5)
    theirs |= numbered("layers.{}.norm", range(5), 5)
    table = {
        "dense/w": "layers.{l}.mlp.w",
        "dense/norm": From("layers.{l}.norm", l=range(2)),
        "moe/norm": From("layers.{l}.norm", l=range(2, 5)),
        "moe/w": From("layers.{l}.experts.{e}.w", "l e f d -> e l d f", l=range(2, 5)),
    }
    ours = both_ways(theirs, table)
    stack = [[theirs[f"layers.{n}.experts.{e}.w"].T for n in (2, 3, 4)] for e in range(11)]
    np.testing.assert_array_equal(ours["moe"]["w"], stack)
    np.testing.assert_array_equal(
        ours["moe"]["norm"], [theirs[f"layers.{n}.norm"] for n in (2, 3, 4)]
    )
    assert ours["dense"]["norm"].shape == (2, 5)


@pytest.mark.parametrize("axes", ["(h t k) d -> d h k", "(h t k) d -> d (t h) k"])
def test_gpt_neox_interleaves_its_heads(both_ways, axes):
    fused = random(4 * 3 * 2, 8)
    ours = both_ways({"qkv": fused}, {"{q,k,v}": From("qkv", axes, h=4, t=(1, 1, 1))})
    by_head = fused.reshape(4, 3 * 2, 8)
    parts = [part.transpose(2, 0, 1) for part in np.split(by_head, 3, axis=1)]
    assert_same(ours, dict(zip("qkv", parts, strict=True)))


def test_grouped_heads_are_joined(both_ways):
    heads = {"q": 9, "k": 3, "v": 3}
    theirs = {f"{n}.{x}": random(h * 2, 5) for x, h in heads.items() for n in range(2)}
    table = {"qkv": From([f"{{l}}.{x}" for x in "qkv"], "l (h k) d -> l d h k", h=(9, 3, 3))}
    joined = [np.concatenate([theirs[f"{n}.{x}"] for x in "qkv"]).T for n in range(2)]
    assert_same(both_ways(theirs, table), {"qkv": np.stack(joined).reshape(2, 5, 15, 2)})


def test_each_part_may_have_axes_of_its_own(both_ways):
    theirs = {"gate": random(6, 4), "up": random(4, 2)}
    ours = both_ways(theirs, {"w": From(["gate", "up"], ["f d -> d f", "d f -> d f"], f=(6, 2))})
    assert_same(ours, {"w": np.hstack([theirs["gate"].T, theirs["up"]])})


def test_rotary_halves_become_pairs(both_ways):
    halves = random(3 * 8, 5)
    table = {"q": From("q", "(h two k) d -> d h (k two)", h=3, two=2)}
    pairs = halves.reshape(3, 8, 5)[:, [0, 4, 1, 5, 2, 6, 3, 7]].transpose(2, 0, 1)
    assert_same(both_ways({"q": halves}, table), {"q": pairs})


def test_convolution_kernels_of_any_rank_and_with_gaps_between_their_numbers(both_ways):
    theirs = {"net.0.weight": random(8, 3, 5, 4), "net.2.weight": random(6, 8, 3)}
    ours = both_ways(theirs, {"net/{i}/kernel": From("net.{i}.weight", "out in ... -> ... in out")})
    np.testing.assert_array_equal(
        ours["net"][0]["kernel"], theirs["net.0.weight"].transpose(2, 3, 1, 0)
    )
    np.testing.assert_array_equal(
        ours["net"][2]["kernel"], theirs["net.2.weight"].transpose(2, 1, 0)
    )


@pytest.mark.parametrize(
    ("axes", "flip"), [("o i h w -> h w i o", "h w"), ("o i ... -> ... i o", "...")]
)
def test_theanos_filters_are_flipped(both_ways, axes, flip):
    filters = random(5, 4, 3, 2)
    ours = both_ways({"W": filters}, {"kernel": From("W", axes, flip=flip)})
    assert_same(ours, {"kernel": filters[:, :, ::-1, ::-1].transpose(2, 3, 1, 0)})


def test_without_a_pattern_a_stack_or_all_other_axes_can_be_flipped(both_ways):
    theirs = numbered("h.{}", range(3), 2, 4) | {"w": random(2, 4)}
    table = {
        "layers": From("h.{l}", flip="l"),
        "values": From("h.{l}", flip="..."),
        "plain": "w",
        "turned": From("w", flip="..."),
    }
    stack = np.stack([theirs[f"h.{n}"] for n in range(3)])
    expected = {"layers": stack[::-1], "values": stack[:, ::-1, ::-1], "plain": theirs["w"]}
    assert_same(both_ways(theirs, table), expected | {"turned": theirs["w"][::-1, ::-1]})


def test_a_flip_comes_after_the_join_and_before_the_split(both_ways):
    theirs = {"a": np.arange(2), "b": np.arange(2, 5)}
    ours = both_ways(theirs, {"{x,y}": From(["a", "b"], "n -> n", n=(2, 3), flip="n")})
    assert_same(ours, {"x": np.array([4, 3]), "y": np.array([2, 1, 0])})


def test_kv_heads_are_repeated(both_ways):
    keys = random(2 * 3, 5)
    ours = both_ways({"k": keys}, {"k": From("k", "(kv d) e -> e (kv g) d", d=3, g=4)})
    assert_same(ours, {"k": np.repeat(keys.T.reshape(5, 2, 3), 4, axis=1)})


def test_kv_heads_are_repeated_as_they_are_joined_to_the_queries(both_ways):
    theirs = {"q": random(2 * 4 * 3, 5), "k": random(2 * 3, 5)}
    axes = ["(kv g d) e -> t e (kv g) d", "(kv d) e -> t e (kv g) d"]
    ours = both_ways(theirs, {"qk": From(["q", "k"], axes, t=(1, 1), d=3, g=4)})
    keys = np.repeat(theirs["k"].T.reshape(5, 2, 3), 4, axis=1)
    assert_same(ours, {"qk": np.stack([theirs["q"].T.reshape(5, 8, 3), keys])})


def test_one_array_is_repeated_into_the_leaves_of_a_range(both_ways):
    shared = random(4)
    ours = both_ways({"w": shared}, {"experts/{e}": From("w", "d -> e d", e=range(2, 5))})
    assert_same(flat(ours), {f"experts/{e}": shared for e in (2, 3, 4)})


def test_a_flip_and_a_repeat_go_through_via(both_ways):
    counts = np.arange(6, dtype="float32").reshape(2, 3)
    entry = From("w", "a b -> (b g) a", g=2, flip="b", via=(lambda x: x + 1, lambda x: x - 1))
    expected = np.repeat(counts.T[::-1], 2, axis=0) + 1
    assert_same(both_ways({"w": counts}, {"w": entry}), {"w": expected})


def test_an_array_with_no_elements_is_flipped_and_repeated(both_ways):
    ours = both_ways({"w": random(0, 3)}, {"w": From("w", "a b -> g b a", g=2, flip="a b")})
    assert ours["w"].shape == (2, 3, 0)


def test_a_tied_head_is_read_twice_and_written_once(both_ways):
    theirs = {"wte.weight": random(7, 4)}
    ours = both_ways(theirs, {"embed": "wte.weight", "head": From("wte.weight", "v d -> d v")})
    assert_same(ours, {"embed": theirs["wte.weight"], "head": theirs["wte.weight"].T})


def test_a_stack_of_theirs_is_unstacked_and_numbered_as_given(both_ways):
    theirs = {"stack": random(3, 2)}
    ours = both_ways(theirs, {"layer_{n:02}/b": From("stack", n=range(9, 12))})
    assert_same(flat(ours), {f"layer_{n + 9:02}/b": theirs["stack"][n] for n in range(3)})


def test_arrays_with_no_elements_or_no_axes_are_mapped_too(both_ways):
    theirs = numbered("empty.{}", range(2), 0, 3) | numbered("scale.{}", range(3))
    ours = both_ways(theirs, {"empty": From("empty.{l}", "l a b -> b l a"), "scale": "scale.{l}"})
    assert ours["empty"].shape == (3, 2, 0)
    np.testing.assert_array_equal(ours["scale"], [theirs[f"scale.{n}"] for n in range(3)])


def test_a_leaf_that_no_entry_names_keeps_its_path(both_ways):
    theirs = {"a.b": random(2), "c.d": random(3)}
    assert_same(both_ways(theirs, {"x": "a.b"}), {"x": theirs["a.b"], "c.d": theirs["c.d"]})


class Tied(nnx.Module):
    def __init__(self):
        self.embed = nnx.Param(jnp.zeros((7, 4)))
        self.head = self.embed
        self.layers = nnx.List([nnx.Linear(4, 3, rngs=nnx.Rngs(0)) for _ in range(2)])


@pytest.mark.parametrize("table_has_head", [True, False])
def test_a_path_to_an_nnx_variable_means_its_array(tmp_path, table_has_head):
    theirs = {"wte": random(7, 4)} | numbered("fc.{}.weight", range(2), 3, 4)
    theirs |= numbered("layers.{}.bias", range(2), 3)
    save_file(theirs, tmp_path / "in.safetensors")
    table = {"embed": "wte", "layers/{i}/kernel": From("fc.{i}.weight", "o i -> i o")}
    table |= {"head": "wte"} if table_has_head else {}
    model = jaxckpt.restore(tmp_path / "in.safetensors", nnx.eval_shape(Tied), mapping=table)
    assert model.head is model.embed
    np.testing.assert_array_equal(model.layers[1].kernel[...], theirs["fc.1.weight"].T)
    jaxckpt.save(
        model if table_has_head else nnx.state(model), tmp_path / "out.safetensors", mapping=table
    )
    assert_same(load_file(tmp_path / "out.safetensors"), theirs)
