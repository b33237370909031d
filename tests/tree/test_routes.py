"""Any mix of `at`, `rename`, `select`, `dtype` and `like`, against a reference on plain paths."""

import fnmatch
import itertools
import tempfile
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import jaxckpt

# Leaves are named u and v, and containers a and b, so that no path lies under another.
PATHS = [
    (*top, leaf) for n in range(3) for top in itertools.product("ab", repeat=n) for leaf in "uv"
]
PATTERNS = ["a", "b", "u", "a/u", "*/v", "**/u", "**/b/*", "b/**/v", "*"]
SWAP = {"a": "b", "b": "a"}


class Box(nnx.Module):
    def __init__(self, children):
        for name, child in children.items():
            setattr(self, name, child)


def nest(leaves, container):
    below = {}
    for (first, *rest), leaf in leaves.items():
        if rest:
            below.setdefault(first, {})[tuple(rest)] = leaf
        else:
            below[first] = leaf
    return container({k: nest(v, container) if type(v) is dict else v for k, v in below.items()})


def build(numbers, graph, dtype="f4"):
    """Return a tree in which the paths with one number share one array or Variable."""
    arrays = {n: jnp.full(2, n, dtype) for n in numbers.values()}
    objects = {n: nnx.Param(array) if graph else array for n, array in arrays.items()}
    return nest({path: objects[n] for path, n in numbers.items()}, Box if graph else dict)


def flatten(tree, path=()):
    if isinstance(tree, Box):
        tree = {name: child for name, child in vars(tree).items() if len(name) == 1}
    if not isinstance(tree, Mapping):
        return {path: tree}
    levels = {(*path, *key.replace("/", ".").split(".")): child for key, child in tree.items()}
    return {p: leaf for start, child in levels.items() for p, leaf in flatten(child, start).items()}


def matches(parts, path):
    if not parts:
        return True
    if parts[0] == "**":
        return any(matches(parts[1:], path[n:]) for n in range(len(path) + 1))
    return bool(path) and fnmatch.fnmatch(path[0], parts[0]) and matches(parts[1:], path[1:])


def is_selected(patterns, path):
    hits = [p for p in patterns if matches(p.lstrip("!").split("/"), path)]
    wanted = hits or all(p.startswith("!") for p in patterns)
    return bool(wanted) and not any(p.startswith("!") for p in hits)


def write(numbers, form, folder):
    if form in ("dict", "graph", "exported graph"):
        path = folder / ("a.safetensors" if "exported" in form else "own")
        jaxckpt.save(build(numbers, form != "dict"), path)
        return path
    arrays = {form.join(path): np.full(2, n, "f4") for path, n in numbers.items()}
    if form == "/":
        np.savez(folder / "a.npz", **arrays)
        return folder / "a.npz"
    safetensors.numpy.save_file(arrays, folder / "a.safetensors")
    return folder / "a.safetensors"


def swap_top(text):
    first, slash, rest = text.partition("/")
    return SWAP.get(first, first) + slash + rest if slash else text


@settings(max_examples=settings.default.max_examples * 7)
@given(
    st.dictionaries(st.sampled_from(PATHS), st.integers(1, 4), min_size=2, max_size=8),
    st.sampled_from(["dict", "graph", "exported graph", ".", "/"]),
    st.sampled_from([None, "a"]),
    st.sampled_from([None, "table", "function"]),
    st.sampled_from([None, "float16"]),
    st.sampled_from(["graph", "dict", "restore", "convert"]),
    st.data(),
)
def test_every_route_gives_what_the_reference_does(saved, form, at, rename, dtype, route, data):
    numbers = {path[1:]: n for path, n in saved.items() if path[0] == at} if at else saved
    assume(numbers)
    arguments = {"at": at, "dtype": dtype}
    if rename:
        table = {old: new for old, new in SWAP.items() if any(p[0] == old for p in numbers)}
        arguments["rename"] = swap_top if rename == "function" else table or None
        numbers = {(SWAP.get(p[0], p[0]), *p[1:]): n for p, n in numbers.items()}
    usable = [p for p in PATTERNS if any(is_selected([p], path) for path in numbers)]
    patterns = data.draw(st.lists(st.sampled_from(usable + [f"!{p}" for p in usable]), max_size=3))
    arguments["select"] = patterns or None
    expected = {path: n for path, n in numbers.items() if is_selected(patterns, path)}
    assume(expected)
    like, own = None, {}
    if route in ("graph", "dict"):
        own = {path: data.draw(st.integers(-3, -1)) for path in numbers}
        like = build(own, route == "graph", dtype or "f4")
        # Paths of a template's Variable are one if they were saved as one, or cannot say and agree.
        one = {path: (own[path], numbers[path]) if route == "graph" else path for path in own}
        reached = {one[path] for path in expected}
        expected = {path: numbers[path] if one[path] in reached else own[path] for path in own}
    with tempfile.TemporaryDirectory() as folder:
        path = write(saved, form, Path(folder))
        if route == "convert":
            jaxckpt.convert(path, path := Path(folder, "converted"), **arguments)
            arguments = {}
        got = flatten(jaxckpt.restore(path, like, **arguments))
    assert {path: float(leaf[0]) for path, leaf in got.items()} == expected
    assert {leaf.dtype for leaf in got.values()} == {np.dtype(dtype or "f4")}
    if route == "graph":
        for a, b in itertools.combinations(own, 2):
            assert (got[a] is got[b]) == (one[a] == one[b])
    if like is not None:
        assert {path: float(leaf[0]) for path, leaf in flatten(like).items()} == own
