"""Static data that names a node's children, leaves or axes has to agree with the saved."""

import dataclasses
from collections import OrderedDict

import jax
import jax.numpy as jnp
import pytest
from jax.example_libraries import optimizers

import jaxckpt
from jaxckpt import MismatchError, restore, save
from tests.tree.test_settings import Holder, Keyless

ONE, TWO = jnp.ones(2), jnp.full(2, 2.0)
MATRIX = jnp.array([[0.0, 1.0], [2.0, 3.0]])
INIT = optimizers.sgd(0.1).init_fn


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Named:
    data: jax.Array
    axes: object = dataclasses.field(default=(), metadata={"static": True})
    sharding: object = dataclasses.field(default=(), metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class Axis:
    name: str
    size: int = 2


@jax.tree_util.register_pytree_node_class
class Flat:
    def __init__(self, tree):
        self.leaves, self.structure = jax.tree.flatten(tree)

    def tree_flatten(self):
        return self.leaves, self.structure

    @classmethod
    def tree_unflatten(cls, structure, leaves):
        return cls(structure.unflatten(leaves))


@pytest.mark.parametrize("name", ["own", "a.safetensors"])
@pytest.mark.parametrize("make", [INIT, Flat, lambda tree: Holder(Flat(tree))])
def test_other_names_in_a_static_treedef_are_a_mismatch(tmp_path, make, name):
    save({"opt": make({"loc": ONE, "scale": TWO})}, tmp_path / "first")
    jaxckpt.convert(tmp_path / "first", tmp_path / name, at="opt")
    with pytest.raises(MismatchError, match=r"\('loc', 'scale'\) .* \('scale', 'theta'\)"):
        restore(tmp_path / name, make({"theta": ONE, "scale": ONE}))
    got = restore(tmp_path / name, make({"scale": ONE, "loc": TWO}))
    assert [leaf[0] for leaf in jax.tree.leaves(got)] == [1, 2]


def test_a_record_that_is_saved_again_keeps_the_names(tmp_path):
    save(INIT({"loc": ONE, "scale": TWO}), tmp_path / "first")
    save(restore(tmp_path / "first"), tmp_path / "second")
    with pytest.raises(MismatchError, match="theta"):
        restore(tmp_path / "second", INIT({"theta": ONE, "scale": ONE}))


@pytest.mark.parametrize("inner", [Flat, Keyless])
def test_names_are_found_in_the_nodes_of_a_treedef_that_have_no_keys(tmp_path, inner):
    save(INIT({"net": inner({"b": ONE, "w": TWO})}), tmp_path)
    with pytest.raises(MismatchError, match=r"\('net/b', 'net/w'\) .* \('net/a', 'net/b'\)"):
        restore(tmp_path, INIT({"net": inner({"a": ONE, "b": TWO})}))


def test_a_long_treedef_is_compared_too(tmp_path):
    names = [f"w{n:04}" for n in range(1100)]
    save(Flat(dict.fromkeys(names, 1)), tmp_path)
    with pytest.raises(MismatchError, match=r"'w1099'.*'x'"):
        restore(tmp_path, Flat(dict.fromkeys([*names[:-1], "x"], 0)))


@pytest.mark.parametrize("make", [INIT, Flat, Keyless])
def test_a_new_child_may_be_missing_only_if_it_moves_no_other(tmp_path, make):
    save(make({"a": ONE, "c": TWO}), tmp_path)
    zero = jnp.zeros(2)
    got = restore(tmp_path, make(dict.fromkeys("acd", zero)), allow_missing="**")
    assert [leaf[0] for leaf in jax.tree.leaves(got)] == [1, 2, 0]
    with pytest.raises(MismatchError, match="saved names"):
        restore(tmp_path, make(dict.fromkeys("abc", zero)), allow_missing="**")


def test_a_mapping_without_keys_has_to_have_the_saved_names(tmp_path):
    save(Keyless(loc=ONE, scale=TWO), tmp_path)
    with pytest.raises(MismatchError, match=r"\('loc', 'scale'\) .* \('theta', 'scale'\)"):
        restore(tmp_path, Keyless(theta=ONE, scale=ONE))


@pytest.mark.parametrize("name", ["own", "a.npz"])
@pytest.mark.parametrize(
    "axes",
    [
        lambda *names: OrderedDict.fromkeys(names, 2),
        lambda *names: names,
        lambda *names: tuple(map(Axis, names)),
    ],
)
def test_axes_in_another_order_are_a_mismatch(tmp_path, axes, name):
    save(Named(MATRIX, axes("in", "out")), tmp_path / name)
    with pytest.raises(MismatchError, match=r"axes is .*'in'.*'out'.* and .*'out'.*'in'"):
        restore(tmp_path / name, Named(MATRIX.T, axes("out", "in")))
    assert restore(tmp_path / name, Named(MATRIX.T, axes("in", "out"))).data[0, 1] == 1


@pytest.mark.parametrize(
    ("saved", "own"),
    [
        ({"axes": (1, 2)}, {"axes": (2, 1)}),
        ({"axes": ("in", "out")}, {"axes": ("in", "features")}),
        ({"sharding": ("data", "model")}, {"sharding": ("model", "data")}),
    ],
)
def test_settings_that_move_no_axis_only_warn(tmp_path, saved, own):
    save(Named(MATRIX, **saved), tmp_path)
    with pytest.warns(UserWarning, match="in the checkpoint"):
        assert restore(tmp_path, Named(MATRIX.T, **own)).data[0, 1] == 1
