"""A class without keys may list its children in another order than it did at the save."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import jaxckpt
from jaxckpt import MismatchError, restore, save
from jaxckpt.native import manifest
from tests.processes import run_hosts


@jax.tree_util.register_pytree_node_class
class Normal:
    """Its two tuples stand for sets of names, whose order follows the hash seed."""

    data, static = ("loc", "scale", "cache"), ("batch", "event")

    def __init__(self, loc, scale, batch=(2,), event=()):
        self.loc, self.scale, self.batch, self.event = loc, scale, batch, event

    def tree_flatten(self):
        children = [getattr(self, name, None) for name in self.data]
        return children, tuple(getattr(self, name) for name in self.static)

    @classmethod
    def tree_unflatten(cls, static, children):
        node = object.__new__(cls)
        for name, value in zip(cls.data + cls.static, (*children, *static), strict=True):
            setattr(node, name, value)
        return node


@jax.tree_util.register_pytree_node_class
class Slotted:
    __slots__ = ("batch", "cache", "event", "loc", "scale")
    data, static = Normal.data, Normal.static
    __init__, tree_flatten = Normal.__init__, Normal.tree_flatten
    tree_unflatten = vars(Normal)["tree_unflatten"]


@jax.tree_util.register_pytree_with_keys_class
class Keyed(Normal):
    static = ("batch",)
    event = ()

    def tree_flatten_with_keys(self):
        children, static = self.tree_flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, self.data), children, strict=True)), static


@jax.tree_util.register_pytree_node_class
class Distribution(Normal):
    """Has the method by which numpyro's are known."""

    @classmethod
    def gather_pytree_data_fields(cls):
        return cls.data


class Holder(nnx.Module):
    def __init__(self, held):
        self.held = nnx.data(held)


FIVE, TENTH, ZERO = jnp.full(2, 5.0), jnp.full(2, 0.125), jnp.zeros(2)
SAVED = (5, 0.125, (2,), ())


def meaning(node):
    return float(node.loc[0]), float(node.scale[0]), node.batch, node.event


@pytest.fixture
def reorder(monkeypatch):
    """Gives a class the order that it might have in another process."""

    def change(cls, data=("scale", "loc", "cache")):
        monkeypatch.setattr(cls, "data", data)
        monkeypatch.setattr(cls, "static", cls.static[::-1])

    return change


@pytest.mark.parametrize("cls", [Normal, Slotted, Keyed, Distribution])
def test_every_order_gives_the_saved_meaning(tmp_path, reorder, cls):
    save(cls(FIVE, TENTH), tmp_path)
    for order in itertools.permutations(cls.data):
        reorder(cls, order)
        for like in (None, cls(ZERO, TENTH), cls(ZERO, ZERO)):
            assert meaning(restore(tmp_path, like)) == SAVED


@pytest.mark.parametrize("name", ["own", "a.safetensors", "a.npz", "a.msgpack"])
def test_a_conversion_keeps_which_child_is_which(tmp_path, reorder, name):
    save({"old": Normal(FIVE, TENTH), "n": 1}, tmp_path / "first")
    jaxckpt.convert(tmp_path / "first", tmp_path / name, rename={"old": "new"}, select="new")
    reorder(Normal)
    for like in (None, {"new": Normal(ZERO, ZERO)}):
        assert meaning(restore(tmp_path / name, like)["new"]) == SAVED


def test_a_part_of_a_node_keeps_its_attribute(tmp_path, reorder):
    save(Normal(FIVE, TENTH), tmp_path / "whole")
    jaxckpt.convert(tmp_path / "whole", tmp_path / "part", select="0")
    reorder(Normal)
    got = restore(tmp_path / "part", Normal(ZERO, ZERO), allow_missing="*")
    assert meaning(got)[:2] == (5, 0)


def test_nodes_in_one_another_and_in_a_module_are_put_in_order(tmp_path, reorder):
    save(Holder(Normal(Normal(FIVE, TENTH), Normal(TENTH, FIVE))), tmp_path)
    reorder(Normal)
    got = restore(tmp_path, Holder(Normal(Normal(ZERO, ZERO), Normal(ZERO, ZERO)))).held
    assert (meaning(got.loc), meaning(got.scale)[:2]) == (SAVED, (0.125, 5))


def test_a_record_that_is_saved_again_still_tells_the_order(tmp_path, reorder, monkeypatch):
    save(Normal(FIVE, TENTH), tmp_path / "a")
    with monkeypatch.context() as patch:
        patch.delitem(globals(), "Normal")
        record = jax.tree.map(lambda leaf: leaf, restore(tmp_path / "a"))
    assert type(record) is jaxckpt.Record
    save(record, tmp_path / "b")
    reorder(Normal)
    assert meaning(restore(tmp_path / "b", Normal(ZERO, ZERO))) == SAVED


def test_static_data_is_compared_by_its_attributes(tmp_path, reorder):
    save(Normal(FIVE, TENTH), tmp_path)
    reorder(Normal)
    with pytest.warns(UserWarning, match=r"batch is \(2,\) in the checkpoint, and \(3,\)"):
        assert meaning(restore(tmp_path, Normal(ZERO, ZERO, (3,)))) == (5, 0.125, (3,), ())


def test_diff_pairs_children_by_their_attributes(tmp_path, reorder):
    save(Normal(FIVE, TENTH), tmp_path)
    reorder(Normal)
    assert not jaxckpt.diff(tmp_path, Normal(FIVE, TENTH))
    assert len(jaxckpt.diff(tmp_path, Normal(TENTH, FIVE)).changes) == 2


def test_a_child_that_the_template_lacks_takes_no_others_place(tmp_path, reorder):
    saved = Normal(FIVE, TENTH)
    saved.cache = jnp.ones(2)
    save({"d": saved}, tmp_path)
    reorder(Normal, ("cache", "loc", "scale"))
    with pytest.raises(MismatchError) as caught:
        restore(tmp_path, like := {"d": Normal(ZERO, ZERO)})
    assert caught.value.arguments == {"allow_extra": "d/cache"}
    assert meaning(restore(tmp_path, like, **caught.value.arguments)["d"]) == SAVED


def test_a_renamed_attribute_passes_unless_the_others_have_moved(tmp_path, reorder):
    save(Normal(FIVE, TENTH), tmp_path)
    like = Normal(ZERO, ZERO)
    like.theta = vars(like).pop("loc")
    reorder(Normal, ("theta", "scale", "cache"))
    assert restore(tmp_path, like).theta[0] == 5
    reorder(Normal, ("scale", "theta", "cache"))
    with pytest.raises(MismatchError, match=r"children \(scale, theta\)"):
        restore(tmp_path, like)


def save_as_the_first_release(tree, path, monkeypatch):
    """It stored no attributes."""
    as_fields = manifest.EncodedTree.as_fields
    with monkeypatch.context() as patch:
        patch.setattr(
            manifest.EncodedTree,
            "as_fields",
            lambda self: {k: v for k, v in as_fields(self).items() if k != "attributes"},
        )
        save(tree, path)


def test_without_attributes_a_class_with_a_fixed_order_goes_by_position(tmp_path, monkeypatch):
    save_as_the_first_release(Normal(FIVE, TENTH), tmp_path, monkeypatch)
    for like in (None, Normal(ZERO, ZERO)):
        assert meaning(restore(tmp_path, like)) == SAVED


@pytest.mark.parametrize("name", ["own", "a.safetensors"])
def test_where_nothing_tells_the_order_the_user_does(tmp_path, reorder, monkeypatch, name):
    path = tmp_path / name
    if name == "own":
        save_as_the_first_release({"d": Distribution(FIVE, TENTH), "n": FIVE}, path, monkeypatch)
    else:
        arrays = {"d.0": FIVE, "d.1": TENTH, "n": FIVE}
        safetensors.numpy.save_file(jax.tree.map(np.asarray, arrays), path)
    reorder(Distribution)
    like = {"d": Distribution(ZERO, ZERO), "n": ZERO}
    with pytest.raises(MismatchError, match=r'(?s)\(loc, scale\).*rename={"d/0": "d/NAME"}'):
        restore(path, like)
    assert [leaf[0] for leaf in jax.tree.leaves(restore(path))] == [5, 0.125, 5]
    assert name != "own" or type(restore(path)["d"]) is jaxckpt.Record
    assert meaning(restore(path, like, rename={"d/0": "d/loc", "d/1": "d/scale"})["d"]) == SAVED
    assert restore(path, like, select="n")["n"][0] == 5


@pytest.mark.parametrize("cls", [Normal, Distribution])
def test_a_pickle_tells_the_order_by_its_attributes(tmp_path, reorder, cls):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(cls(np.asarray(FIVE), np.asarray(TENTH))))
    reorder(cls)
    assert meaning(restore(tmp_path / "a.pkl", cls(ZERO, TENTH))) == SAVED


@pytest.mark.system
def test_hosts_that_list_the_children_in_two_orders_are_refused(tmp_path):
    code = """
        import sys, numpy as np, jaxckpt

        class Pair:
            names = ("a", "b") if RANK else ("b", "a")

            def __init__(self):
                self.a, self.b = np.ones(2), np.ones(2)

        flatten = lambda pair: ([getattr(pair, name) for name in pair.names], None)
        jax.tree_util.register_pytree_node(Pair, flatten, lambda *_: Pair())
        try:
            jaxckpt.save({"pair": Pair()}, sys.argv[1])
        except jaxckpt.MismatchError as error:
            print(error)
    """
    assert all("pair" in said for said in run_hosts(2, code, tmp_path / "ckpt"))


def test_select_names_a_child_whose_number_differs_between_processes(tmp_path, reorder):
    save({"d": Distribution(FIVE, TENTH)}, tmp_path)
    reorder(Distribution)
    like = {"d": Distribution(ZERO, ZERO + 1)}
    assert meaning(restore(tmp_path, like, select="d/loc")["d"])[:2] == (5, 1)
    with pytest.raises(MismatchError, match="d/loc"):
        restore(tmp_path, like, select="d/0")
    like = {"d": Distribution(ZERO, jnp.ones(3))}
    with pytest.raises(MismatchError, match='select="!d/scale"') as caught:
        restore(tmp_path, like)
    assert meaning(restore(tmp_path, like, select="!d/scale")["d"])[:2] == (5, 1)
    assert meaning(restore(tmp_path, like, **caught.value.arguments)["d"])[:2] == (5, TENTH[0])


@pytest.mark.parametrize("name", ["own", "a.safetensors"])
def test_a_save_selects_such_a_child_by_its_name_too(tmp_path, reorder, name):
    save({"d": Distribution(FIVE, TENTH)}, tmp_path / name, select="d/scale")
    reorder(Distribution)
    like = {"d": Distribution(ZERO, ZERO)}
    assert meaning(restore(tmp_path / name, like, select="d/scale")["d"])[:2] == (0, 0.125)
