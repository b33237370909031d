"""A table that does not fit is refused whole, by name, before anything is read or written."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import From
from jaxckpt.mapping.axes import ANY, parse_axes
from tests.mapping.tables import LLAMA, assert_same, llama, numbered, random


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    state = numbered("layers.{}.up", range(3), 6, 4) | numbered("gap.{}", [0, 1, 3], 2)
    state |= numbered("late.{}", [1, 2], 2) | numbered("padded.{:02}", range(2), 2)
    state |= {
        "w": random(6, 4),
        "v": random(3, 5),
        "n": np.arange(4),
        "step": 3,
        "far.99999999999": random(1),
    }
    state |= {
        "key": jax.random.key(0),
        "odd.0": random(2),
        "odd.1": random(3),
        "none": random(0, 2),
    }
    state |= {"a.b": random(1), "a": {"b": random(1)}, "text": np.array(["a"])}
    jaxckpt.save(state, folder := tmp_path_factory.mktemp("refusals"))
    return folder


@pytest.fixture
def no_reading(reads):
    yield
    assert not reads, "An array was read."


BAD = [
    ("layer.{l}.upp", "matches nothing with layer.{l}.upp. Closest: layers.0.up"),
    ("layers", "matches nothing with layers. Closest: layers.0.up"),
    (From(["w", "vv"], "a b -> a b", a=(6, 3)), "matches nothing with vv. Closest: v"),
    ("gap.{l}", "has a gap in its numbers: there is no gap.2."),
    ("late.{l}", "there is no late.0. Numbers start at 0, unless given, as in l=range(1, 4)"),
    ("far.{l}", "there is no far.0."),
    (From("layers.{l}.up", l=range(4)), "there is no layers.3.up."),
    (
        "padded.{l}",
        "padded.00 writes its number as 00, which padded.{l} would not give back. Write {l:02}.",
    ),
    (
        From("w", "(h k) d -> h k d"),
        "needs a size: (h k) is 6 in the shape (6, 4), so add h= or k=",
    ),
    (From("w", "(h k) d -> h k d", h=4), "(h k) is 6 in the shape (6, 4), which does not fit h=4"),
    (From("w", "a b -> b a", a=5), "a is 6 in the shape (6, 4), which does not fit a=5"),
    (From("layers.{l}.up", l=2), "l is 3 in the shape (3, 6, 4), which does not fit l=2"),
    (From("layers.{l}.up", "f d -> d f"), "That shape starts with the stack, l."),
    (From("layers.{l}.up", "f l d -> l d f"), '"f l d" must start with "l"'),
    (From("w", "a b -> a"), 'cannot run backwards: "a" lacks b'),
    (From("w", "a b -> a c", c=2), 'cannot run backwards: "a c" lacks b'),
    (From("w", "a b -> a b c"), '"a b" lacks c, so the array is repeated along it. Give the'),
    (From("w", "a b -> a b g", g=0), "number of copies, from 1 up, as in g=4."),
    (From("w", "a b -> a b ..."), '"a b" lacks ..., which must be on both sides'),
    (From("w", flip="h w"), "flips h w, which its axes do not name"),
    (From("w", "a b -> b a", flip="..."), "flips ..., which its axes do not name"),
    (From("w", "a b -> b a", flip="a,b"), "flips a,b, which"),
    (From("w", "a b -> b a", flip="a a"), "has an axis twice"),
    (From("w", "a b -> b a", flip=(0, 1)), 'as in flip="h w", not (0, 1)'),
    (From("step", flip="..."), "step is a Python value"),
    (From("w", "... -> (...)"), "cannot run backwards: name those in (...)"),
    (From("w", "(a 2) b -> a b 2"), "hold a number. Name that axis"),
    (From("w", "a b"), 'need one "->"'),
    (From("w", "a a -> a a"), "duplicate dimension"),
    (From("w", "a b -> b a", c=2), "has a size for c, which its axes do not name"),
    (From("w", l=range(2)), "has l=range(0, 2), and no placeholder {l}"),
    (From("w", "a b -> b a", a=1.5), "a=1.5 will not do"),
    (From(["w", "v"], "a b -> a b"), "needs a size: give the axis on which its 2 parts meet"),
    (
        From(["w", "v"], "a b -> a b", a=(6, 3)),
        "b is 5 in the shape (3, 5), which does not fit b=4",
    ),
    (From(["w", "v"], "a b -> a b", a=(6, 3, 1)), "has 2 parts, and a=(6, 3, 1) has 3"),
    (From(["w", "v"], "a b -> a b", a=(6, 3), b=(4, 5)), "a and b are tuples"),
    (
        From(["w", "w"], ["a b -> a b", "a b -> b a"], a=(6, 6)),
        "is one array, whose axes are given",
    ),
    (From(["w", "w"], ["a b -> a b"] * 3, a=(6, 6)), "has 3 patterns of axes"),
    (From(["w", "layers.{l}.up"], a=(1, 1)), "need the same placeholders"),
    (From("w", "a b -> a b", a=(3, 3)), "nothing is joined or split"),
    ("odd.{l}", "cannot stack odd.0, (2,), with odd.1, (3,)"),
    (From(["n", "gap.0"], "a -> a", a=(4, 2)), "cannot make one array of float32 and int64"),
    (From("step", " -> 1"), "step is a Python value, which an entry can only move"),
    (From("key", " -> 1"), "key is a PRNG key"),
    (From("text", via=(abs, abs)), "via works on numbers"),
    (From("w", via=abs), "via takes two functions"),
    ("a.b", "a.b may mean ('a.b',) and ('a', 'b')"),
    ("w.{l", "has a stray brace"),
    ("w.{l.__class__}", "braces that hold no placeholder"),
    ("{w,v}", "a list of names to join"),
    ("layers.{l}{e}.up", "two numbers with nothing between them"),
    ({"nested": "w"}, "takes a name, a list of names or a From"),
]


@pytest.mark.parametrize(("value", "text"), BAD, ids=[text for _, text in BAD])
def test_a_bad_entry_is_refused_with_its_cause(path, no_reading, value, text):
    with pytest.raises(jaxckpt.MismatchError) as raised:
        jaxckpt.restore(path, mapping={"x": value})
    assert text in str(raised.value)


def test_one_error_lists_every_entry_that_fails(path, no_reading):
    table = {f"x{n}": value for n, (value, _) in enumerate(BAD)}
    with pytest.raises(
        jaxckpt.MismatchError, match=f"{len(BAD)} of {len(BAD) + 1} entries"
    ) as raised:
        jaxckpt.restore(path, mapping=table | {"sound": "w"})
    assert sorted(raised.value.leaves) == sorted(table)
    assert [text for _, text in BAD if text not in str(raised.value)] == []


@pytest.mark.parametrize(
    ("table", "text"),
    [
        ({"x/{l}": "layers.{l}.up", "x/1": "w"}, "gives x/1 twice: x/{l} gives it too"),
        ({"v": "w"}, "gives v twice: no entry names v, which therefore keeps its path"),
        ({"x": "w", "x/y": "v"}, "cannot give x/y: x would be both a leaf and a node"),
        ({"x/y": "v", "x": "w"}, "cannot give x: x would be both"),
        ({"x/{i}": From("gap.{i}", i=range(4))}, "has a gap: nothing matches for i = 2"),
        ({"x/{i}": From("w", i=range(4))}, "i is 6 in the shape (6, 4), which does not fit i=4"),
        ({"x/{i}": From("w", "a b -> b a", i=range(3))}, "has i=range(0, 3), for an axis of 4"),
        ({"x/{i}": From("late.{i}", flip="i")}, "flips i, which its axes do not name"),
        ({"x/{i}": "none"}, "cannot unstack i from the shape (0, 2)"),
    ],
)
def test_a_key_that_has_no_room_or_no_numbers_is_refused(path, no_reading, table, text):
    with pytest.raises(jaxckpt.MismatchError) as raised:
        jaxckpt.restore(path, mapping=table)
    assert text in str(raised.value)


def test_a_template_that_does_not_fit_is_never_told_to_rename(tmp_path):
    theirs, ours = llama()
    jaxckpt.save(theirs, tmp_path)
    like = {"tokens": ours["embed"], "blocks": ours["blocks"]}
    with pytest.raises(jaxckpt.MismatchError, match="as the mapping gives them") as raised:
        jaxckpt.restore(tmp_path, like, mapping=LLAMA)
    assert "rename" not in str(raised.value)


TIED = {"embed": "wte", "head": From("wte", "v d -> d v")}


def converted(state, path, **options):
    jaxckpt.save(state, source := path.parent.parent / "source")
    jaxckpt.convert(source, path, backwards=True, **options)


@pytest.mark.parametrize("write", [jaxckpt.save, jaxckpt.save_async, converted])
@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda head: head.at[-1, -1].add(1e-6), "gives wte other values than embed"),
        (lambda head: head.astype(jnp.bfloat16), "gives wte other values than embed"),
        (lambda head: head[1:], r"gives wte as float32\[5,2\], and embed as float32\[5,3\]"),
    ],
)
def test_tied_entries_that_disagree_are_refused_and_nothing_is_written(
    tmp_path, write, change, text
):
    embed = jnp.ones((5, 3))
    (out := tmp_path / "out").mkdir()
    with pytest.raises(jaxckpt.MismatchError, match=text):
        write({"embed": embed, "head": change(embed.T)}, out / "a.safetensors", mapping=TIED)
    assert list(out.iterdir()) == []


def test_tied_entries_agree_by_the_bits_that_are_stored(tmp_path):
    embed = np.float32([[1, np.nan], [3, 4]])
    jaxckpt.save({"embed": embed, "head": embed.T + 1e-5}, tmp_path, mapping=TIED, dtype="float16")
    assert_same(jaxckpt.restore(tmp_path), {"wte": embed.astype("f2")})


HEADS = {"blocks/{i}/k": From("k", "i (kv d) -> i (kv g) d", d=3, g=2)}


def blocks_of_copies():
    return {"blocks": [{"k": np.repeat(random(2, 3), 2, axis=0)} for _ in range(12)]}


@pytest.mark.parametrize("write", [jaxckpt.save, jaxckpt.save_async, converted])
@pytest.mark.parametrize("name", ["own", "a.safetensors"])
def test_copies_that_differ_are_refused_by_leaf_and_the_destination_stays(tmp_path, write, name):
    state = blocks_of_copies()
    state["blocks"][10]["k"][-1, -1] += 1e-3
    (out := tmp_path / "out").mkdir()
    jaxckpt.save(old := {"old": random(2)}, out / name)
    with pytest.raises(jaxckpt.MismatchError, match="copies along g differ in blocks/10/k, and k "):
        write(state, out / name, mapping=HEADS, overwrite=True)
    assert [file.name for file in out.iterdir()] == [name]
    assert_same(jaxckpt.restore(out / name), old)


@pytest.mark.parametrize("via", [None, (np.negative, np.negative)])
def test_copies_agree_by_the_bits_that_are_stored(tmp_path, via):
    table = {"w": From("w", "d -> g d", g=2, via=via)}
    close = np.float32([[1, np.nan], [1 + 1e-5, np.nan]])
    jaxckpt.save({"w": close}, tmp_path / "half", mapping=table, dtype="float16")
    np.testing.assert_array_equal(
        jaxckpt.restore(tmp_path / "half", mapping=table)["w"], close.astype("f2"), strict=True
    )
    for copies in close, np.float32([[0.0], [-0.0]]):
        with pytest.raises(jaxckpt.MismatchError, match="copies along g differ in w"):
            jaxckpt.save({"w": copies}, tmp_path / "full", mapping=table)


def test_the_copies_of_a_tied_entry_must_agree_too(tmp_path):
    state = {"one": np.float32([1, 2]), "two": np.float32([[1, 2], [1, 3]])}
    table = {"one": "w", "two": From("w", "d -> g d", g=2)}
    with pytest.raises(jaxckpt.MismatchError, match="copies along g differ in two"):
        jaxckpt.save(state, tmp_path / "out", mapping=table)


def test_copies_that_are_not_written_need_not_agree(tmp_path):
    jaxckpt.save({"w": random(2, 3), "b": (bias := random(3))}, tmp_path / "in")
    table = {"w": From("w", "d -> g d", g=2)}
    jaxckpt.convert(tmp_path / "in", tmp_path / "out", mapping=table, backwards=True, select="b")
    assert_same(jaxckpt.restore(tmp_path / "out"), {"b": bias})


def test_the_way_back_may_need_a_size_of_its_own(tmp_path):
    with pytest.raises(jaxckpt.MismatchError, match=r"Nothing was saved(.|\n)*add h= or k="):
        jaxckpt.save({"w": random(6)}, tmp_path / "out", mapping={"w": From("w", "h k -> (h k)")})
    assert list(tmp_path.iterdir()) == []


def test_arguments_of_the_wrong_kind_are_named(path, tmp_path):
    with pytest.raises(TypeError, match="mapping takes a dict"):
        jaxckpt.restore(path, mapping="llama.toml")
    with pytest.raises(jaxckpt.UnsupportedError, match="needs a mapping"):
        jaxckpt.convert(path, tmp_path / "out", backwards=True)
    for dtype, text in ("like", "is for restore"), ("int8", "takes a floating type"):
        for save in jaxckpt.save, jaxckpt.save_async:
            with pytest.raises(jaxckpt.MismatchError, match=text):
                save({"w": random(2)}, tmp_path / "out", dtype=dtype)


def test_the_parser_of_einops_still_gives_what_we_take_from_it():
    left, right = parse_axes("(in k) 1 ...\t-> ... () k in")
    assert (left, right) == ((("in", "k"), (), ANY), (ANY, (), ("k",), ("in",)))
