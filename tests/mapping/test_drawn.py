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
    copied: dict
    """For each of our leaves, which of its values are one of several copies."""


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


def subsets(axes):
    """Any of the axes. Few examples are drawn, so most of them must have some."""
    counts = st.sampled_from([1, 2, 0, 3])
    return st.builds(lambda order, count: order[:count], st.permutations(axes), counts)


@st.composite
def cases(draw):
    """Both trees are cut from one array with every parenthesis opened, by einops and NumPy alone.

    Each of their arrays may lack some axes, along which it is repeated. Ours are cut after a flip.
    """
    axes = list("abcde"[: draw(st.integers(0, 5))])
    spelled_axes = " ".join(axes)
    sizes = {axis: draw(st.sampled_from([1, 2, 2, 3, 4])) for axis in axes}
    parted = draw(st.sampled_from(["", "join", "split", "both"])) if axes else ""
    joins, splits = parted in ("join", "both"), parted in ("split", "both")
    parts = draw(st.lists(st.integers(1, 3), min_size=2, max_size=3)) if parted else []
    given = sizes | ({"a": tuple(parts)} if parted else {})
    dtype = draw(st.sampled_from([np.int32, np.float32, jnp.bfloat16, np.uint8]))
    layers = draw(st.sampled_from([[None], [0, 1], [2, 11]]))
    flipped = draw(subsets(axes))
    random = np.random.default_rng(0)

    def draw_patterns(count, may_repeat):
        patterns = []
        for _ in range(count):
            repeated = draw(subsets(axes)) if may_repeat else []
            patterns.append(draw(groupings([axis for axis in axes if axis not in repeated])))
        return [patterns[0]] * count if draw(st.booleans()) else patterns

    def draw_names(patterns, placeholders, name):
        own = placeholders[: draw(st.integers(0, min(2, *map(len, patterns))))]
        numbers = ["{i}"] * (layers != [None]) + [f"{{{one}}}" for one in own]
        return own, [name(part, numbers) for part in "qkv"[: len(patterns)]]

    def unstacked(stack, text, own, layer):
        return {
            text.format(i=layer, **dict(zip(own, index, strict=True))): np.array(stack[index])
            for index in np.ndindex(stack.shape[: len(own)])
        }

    lefts = draw_patterns(len(parts) if joins else 1, draw(st.sampled_from([True, True, False])))
    rights = draw_patterns(len(parts) if splits else 1, False)
    stacked_by, names = draw_names(lefts, "lm", lambda part, n: ".".join(["t", *n, part]))
    unstacked_by, keys = draw_names(rights, "uv", lambda part, n: "/".join(["o", *n, part]))
    theirs, ours, copied = {}, {}, {}
    for layer in layers:
        pieces, marks = [], []
        for number, (text, groups) in enumerate(zip(names, lefts, strict=True)):
            own = dict(sizes)
            if parted:
                own["a"] = parts[number] if joins else sum(parts)
            shape = [math.prod(own[axis] for axis in group) for group in groups]
            stack = random.uniform(0, 250, shape).astype(dtype)
            theirs |= unstacked(stack, text, stacked_by, layer)
            pieces.append(einops.repeat(stack, f"{spelled(groups)} -> {spelled_axes}", **own))
            marks.append(np.full(pieces[-1].shape, pieces[-1].size > stack.size))
        for tree, arrays in (ours, pieces), (copied, marks):
            whole = np.concatenate(arrays) if joins else arrays[0]
            whole = np.asarray(np.flip(whole, [axes.index(axis) for axis in flipped]))
            cut = np.split(whole, np.cumsum(parts)[:-1]) if splits else [whole]
            for text, groups, piece in zip(keys, rights, cut, strict=True):
                stack = einops.rearrange(piece, f"{spelled_axes} -> {spelled(groups)}")
                tree |= unstacked(stack, text, unstacked_by, layer)

    count = max(len(lefts), len(rights))
    patterns = [
        f"{spelled(lefts[n % len(lefts)])} -> {spelled(rights[n % len(rights)])}"
        for n in range(count)
    ]
    key = f"{keys[0][:-1]}{{{','.join('qkv'[:count])}}}" if splits else keys[0]
    pattern = patterns[0] if len(set(patterns)) == 1 else patterns
    entry = From(names if joins else names[0], pattern, flip=" ".join(flipped), **given)
    return Case({key: entry}, theirs, ours, copied)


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


@settings(max_examples=settings.default.max_examples * 2)
@given(cases(), st.sampled_from([4, 24, 1000]), st.data())
def test_one_changed_bit_is_refused_by_its_leaf_only_if_the_value_is_a_copy(case, limit, data):
    key = data.draw(st.sampled_from(sorted(case.ours)))
    changed = case.ours[key].copy()
    element = data.draw(st.integers(0, changed.size - 1))
    changed.reshape(-1).view(np.uint8)[element * changed.itemsize] ^= 1
    state = nested(case.ours | {key: changed})
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setattr(mapped, "STREAM_BYTES", limit)
        path = Path(scratch, "back.safetensors")
        if case.copied[key].flat[element]:
            with pytest.raises(jaxckpt.MismatchError, match=rf"differ in (\S+, )?{key},"):
                jaxckpt.save(state, path, mapping=case.table)
            assert not list(Path(scratch).iterdir())
        else:
            jaxckpt.save(state, path, mapping=case.table)
            assert_same(flat(jaxckpt.restore(path, mapping=case.table, to="numpy")), flat(state))


@pytest.mark.parametrize("dtype", [np.uint8, jnp.bfloat16, np.complex128])
@pytest.mark.parametrize(
    ("copies", "shape"),
    [
        ((), (512, 256)),
        ((), (3, 40_000)),
        ((3,), (270, 3, 100)),
        ((3, 3), (300, 256)),
        ((70_000,), ()),
    ],
)
def test_a_large_copy_that_is_flipped_or_repeated_equals_a_plain_one(shape, dtype, copies):
    values = np.random.default_rng(0).uniform(0, 250, shape).astype(dtype)
    full = (*copies, *shape)
    for order in range(len(full)), range(len(full))[::-1]:
        for flipped in (0,), (-1,), tuple(range(len(full))):
            memory = np.zeros([full[axis] for axis in order], dtype)
            out = np.flip(memory.transpose(np.argsort(order)), flipped)
            transposing.copy_into(out, values)
            assert out.tobytes() == np.broadcast_to(values, full).tobytes()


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
