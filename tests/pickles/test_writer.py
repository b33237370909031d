import collections
import io
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxckpt import pickles

KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
ATOMS = KEYS | st.floats(allow_nan=False) | st.sampled_from([1 << 40, -(1 << 90), "é" * 2000])
VALUES = st.recursive(
    ATOMS | st.sets(KEYS) | st.frozensets(KEYS) | st.binary().map(bytearray),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=20,
)


class Holder:
    pass


class Table(dict):
    """Takes its items as an argument, as Python 2's OrderedDict does."""

    def __reduce__(self):
        return Table, ([list(item) for item in self.items()],)


class WithSetter:
    def __reduce__(self):
        return WithSetter, (), {"n": 1}, None, None, set_state


def set_state(target, state):
    target.doubled = 2 * state["n"]


def rewritten(data):
    file = io.BytesIO()
    pickles.write(pickles.read(io.BytesIO(data)), file)
    return pickle.loads(file.getvalue())


@given(VALUES, st.integers(0, 5))
def test_python_loads_the_same_value_from_what_was_written(value, protocol):
    assert rewritten(pickle.dumps(value, protocol)) == value


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_classes_and_shared_references_survive(protocol):
    holder = Holder()
    holder.weight = holder.tied = np.random.default_rng(0).random((30, 40)).T
    holder.rest = collections.OrderedDict(me=holder, queue=collections.deque([1]))
    again = rewritten(pickle.dumps(holder, protocol))
    assert type(again) is Holder
    assert again.tied is again.weight
    assert again.rest == {"me": again, "queue": collections.deque([1])}
    np.testing.assert_array_equal(again.weight, holder.weight)


@pytest.mark.parametrize("protocol", range(6))
def test_constructor_in_a_cycle_finds_its_arguments_complete(protocol):
    table = Table(first=Holder(), second=2)
    table["first"].table = table
    again = rewritten(pickle.dumps(table, protocol))
    assert list(again) == list(again["first"].table) == ["first", "second"]


def test_state_setter_is_still_called():
    assert rewritten(pickle.dumps([WithSetter()]))[0].doubled == 2


def test_depth_needs_no_recursion():
    nested, depth = rewritten(b"\x80\x02)" + b"\x85" * 20_000 + b"."), 0
    while nested:
        nested, depth = nested[0], depth + 1
    assert depth == 20_000
