"""Drawn tables, shapes and shardings, against NumPy and einops in both directions."""

import itertools
import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt import From
from jaxckpt.sources import mapped, transposing
from jaxckpt.sources.live import LiveSource
from jaxckpt.tree.outline import slices
from jaxckpt.tree.paths import format_path
from jaxckpt.tree.wanted import TreeChanges
from tests.devices.meshes import assert_shards
from tests.mapping.tables import assert_same, flat, nested


class Case(NamedTuple):
    table: dict
    theirs: dict
    ours: dict


def spelled(groups):
    return " ".join(g[0] if len(g) == 1 else f"({' '.join(g)})" for g in groups)


@st.composite
def groupings(draw, axes):
    """The axes in any order, in any parentheses, perhaps with a dimension of 1."""
    groups = []
    for axis in draw(st.permutations(axes)):
        if groups and draw(st.booleans()):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    if draw(st.integers(0, 4)) == 0:
        groups.insert(draw(st.integers(0, len(groups))), [])
    return groups


@st.composite
def cases(draw):
    """Both trees are cut from one array with every parenthesis opened, by einops alone."""
    axes = list("abcde"[: draw(st.integers(0, 5))])
    sizes = {axis: draw(st.sampled_from([1, 2, 2, 3, 4])) for axis in axes}
    parted = draw(st.sampled_from(["", "join", "split", "both"])) if axes else ""
    parts = draw(st.lists(st.integers(1, 3), min_size=2, max_size=3)) if parted else []
    given = sizes | ({"a": tuple(parts)} if parted else {})
    sizes |= {"a": sum(parts)} if parted else {}
    dtype = draw(st.sampled_from([np.int32, np.float32, jnp.bfloat16, np.uint8]))
    layers = draw(st.sampled_from([[None], [0, 1], [2, 11]]))
    random = np.random.default_rng(0)
    opened = {n: random.uniform(0, 250, [*sizes.values()]).astype(dtype) for n in layers}

    def side(is_parted, placeholders, name):
        patterns = [draw(groupings(axes)) for _ in (parts if is_parted else [0])]
        if draw(st.booleans()):
            patterns = [patterns[0]] * len(patterns)
        own = placeholders[: draw(st.integers(0, min(2, *map(len, patterns))))]
        names = [
            name(part, ["{i}"] * (layers != [None]) + [f"{{{one}}}" for one in own])
            for part in "qkv"[: len(patterns)]
        ]
        tree = {}
        for layer, whole in opened.items():
            pieces = np.split(whole, np.cumsum(parts)[:-1]) if is_parted else [whole]
            for text, groups, piece in zip(names, patterns, pieces, strict=True):
                stack = einops.rearrange(piece, f"{' '.join(axes)} -> {spelled(groups)}")
                for index in np.ndindex(stack.shape[: len(own)]):
                    numbers = dict(zip(own, index, strict=True))
                    tree[text.format(i=layer, **numbers)] = np.array(stack[index])
        return names, list(map(spelled, patterns)), tree

    joins, splits = parted in ("join", "both"), parted in ("split", "both")
    names, lefts, theirs = side(joins, "lm", lambda part, n: ".".join(["t", *n, part]))
    keys, rights, ours = side(splits, "uv", lambda part, n: "/".join(["o", *n, part]))
    count = max(len(lefts), len(rights))
    patterns = [f"{lefts[n % len(lefts)]} -> {rights[n % len(rights)]}" for n in range(count)]
    key = f"{keys[0][:-1]}{{{','.join('qkv'[:count])}}}" if splits else keys[0]
    pattern = patterns[0] if len(set(patterns)) == 1 else patterns
    return Case({key: From(names if joins else names[0], pattern, **given)}, theirs, ours)


def draw_sharding(data, shape):
    counts = []
    for length in shape:
        fits = [n for n in range(1, 9) if length % n == 0 and math.prod(counts) * n <= 8]
        counts.append(data.draw(st.sampled_from(fits[::-1])))
    names = [f"x{n}" for n in range(len(shape))]
    devices = np.array(jax.devices("cpu")[: math.prod(counts)]).reshape(*counts, 1)
    return NamedSharding(Mesh(devices, (*names, "rest")), PartitionSpec(*names))


@settings(max_examples=settings.default.max_examples * 3 // 2)
@given(cases(), st.sampled_from(["own", "flat.safetensors", "a.msgpack"]), st.data())
def test_a_table_runs_both_ways_on_any_sharding(case, name, data):
    shapes = sorted({values.shape for values in case.ours.values()})
    shardings = {shape: draw_sharding(data, shape) for shape in shapes}
    with tempfile.TemporaryDirectory() as scratch:
        path, back = Path(scratch, name), Path(scratch, "back.safetensors")
        jaxckpt.save(case.theirs, path)
        state = jaxckpt.restore(path, mapping=case.table, to=lambda _, a: shardings[a.shape])
        assert_same(flat(state), case.ours)
        for key, array in flat(state).items():
            assert_shards(array, case.ours[key], shardings[array.shape])
        jaxckpt.save(state, back, mapping=case.table)
        assert_same(jaxckpt.restore(back, to="numpy"), case.theirs)


@settings(max_examples=settings.default.max_examples * 5)
@given(
    cases(), st.booleans(), st.sampled_from([1, 8, 1000]), st.sampled_from([4, 24, 1000]), st.data()
)
def test_any_regions_are_built_from_reads_of_any_size(case, backwards, gap, limit, data):
    stored, expected = (nested(case.ours), case.theirs) if backwards else (case.theirs, case.ours)
    changes = TreeChanges(mapping=case.table, backwards=backwards)
    source, fitted = mapped.fit_mapped(LiveSource(stored), None, changes, None)
    assert {format_path(one.path) for one in fitted.leaves} == expected.keys()
    chosen = data.draw(st.lists(st.sampled_from(fitted.leaves), min_size=1, max_size=3))

    def span(length):
        start = data.draw(st.integers(0, length - 1))
        return start, length - data.draw(st.integers(0, length - start - 1))

    requests = [(one.array, tuple(map(span, one.spec.shape))) for one in chosen]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mapped, "WORTH_SKIPPING", gap)
        patch.setattr(mapped, "STREAM_BYTES", limit)
        found = source.read(requests)
    for one, (_, region), values in zip(chosen, requests, found, strict=True):
        np.testing.assert_array_equal(
            values, expected[format_path(one.path)][slices(region)], strict=True
        )


@pytest.mark.parametrize("dtype", [np.uint8, jnp.bfloat16, np.float64, np.complex128])
@pytest.mark.parametrize("shape", [(700, 300), (3, 40_000), (2, 270, 3, 50)])
def test_a_large_copy_in_blocks_equals_a_plain_one(shape, dtype):
    values = np.random.default_rng(0).uniform(0, 250, shape).astype(dtype)
    for order in itertools.permutations(range(len(shape))):
        wider = np.zeros([shape[axis] + 1 for axis in order], dtype)
        out = wider[(slice(1, None),) * len(shape)]
        transposing.copy_into(out.transpose(np.argsort(order)), values)
        np.testing.assert_array_equal(out, values.transpose(order))
        assert np.count_nonzero(wider) == np.count_nonzero(values)
