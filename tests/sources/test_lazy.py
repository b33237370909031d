"""A source keeps the arrays that it holds in memory, unless its last user asks for them."""

import numpy as np
import pytest

import jaxckpt
from jaxckpt import limits
from jaxckpt.runtime import context
from jaxckpt.sources.lazy import Lazy, TreeSource
from jaxckpt.tree.outline import ArraySpec

ROWS = (0, 2), (0, 4)


@pytest.mark.parametrize("region", [None, ROWS, ((1, 3), (2, 3))])
def test_a_held_array_is_read_without_a_copy_and_cannot_be_written_to(region):
    array = np.arange(24).reshape(6, 4)
    (values,) = TreeSource("test", "here", [array], stored=None).read([(0, region)])
    assert np.shares_memory(values, array) and not values.flags.writeable


@pytest.mark.parametrize("shape", [(), (6, 4)])
def test_the_last_user_gets_a_held_array_once_and_then_copies(shape):
    array = np.ones(shape)
    source = TreeSource("test", "here", [array], stored=None).for_last_use()
    first, second = (source.read([(0, None)])[0] for _ in range(2))
    assert first is array and first.flags.writeable
    assert np.array_equal(second, array) and not np.shares_memory(second, array)


def test_an_array_of_which_someone_has_a_view_is_not_handed_over():
    array = np.arange(24).reshape(6, 4)
    source = TreeSource("test", "here", [array], stored=None).for_last_use()
    (rows,) = source.read([(0, ROWS)])
    (everything,) = source.read([(0, None)])
    assert not rows.flags.writeable and not everything.flags.writeable


def test_the_limit_on_expansion_counts_what_one_call_reads(monkeypatch):
    monkeypatch.setenv(limits.EXPANDED_BYTES.variable, "1500")
    spec = ArraySpec((1000,), np.dtype("u1"))
    arrays = [Lazy(spec, lambda _: np.zeros(1000, "u1")) for _ in range(2)]
    source = TreeSource("test", "here", arrays, stored=0)
    for number in [0, 1] * 5:
        with context.Call():
            source.read([(number, None)])
            source.read([(number, None)])
            with pytest.raises(jaxckpt.UnsupportedError):
                source.read([(1 - number, None)])
