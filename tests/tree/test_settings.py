"""A template supplies static data, and so has to agree with what was saved."""

import dataclasses

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.experimental import sparse

from jaxckpt import MismatchError, restore, save


@jax.tree_util.register_pytree_node_class
class Keyless(dict):
    def tree_flatten(self):
        return tuple(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, keys, values):
        return cls(zip(keys, values, strict=True))


@jax.tree_util.register_pytree_with_keys_class
class Keyed(Keyless):
    def tree_flatten_with_keys(self):
        return [(jax.tree_util.DictKey(key), value) for key, value in self.items()], tuple(self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Block:
    w: jax.Array
    num_heads: int = dataclasses.field(metadata={"static": True})


class Attention(nnx.Module):
    def __init__(self, num_heads, classes=2):
        self.qkv, self.num_heads, self.act = nnx.Param(jnp.ones(4)), num_heads, lambda x: x
        self.head, self.classes = nnx.Param(jnp.ones(classes)), classes
        self.drop = nnx.Dropout(0.1, rngs=nnx.Rngs(0))


class Holder(nnx.Module):
    def __init__(self, held):
        self.held = nnx.data(held)


@pytest.mark.parametrize("wrap", [lambda x: {"held": x}, Holder])
def test_children_without_keys_in_another_order_are_a_mismatch(tmp_path, wrap):
    save(wrap(Keyless(q=jnp.ones(1), k=jnp.zeros(1))), tmp_path)
    like = wrap(Keyless(k=jnp.zeros(1), q=jnp.zeros(1)))
    for select in (None, "held/0"):
        with pytest.raises(MismatchError, match=r"held .*\('q', 'k'\).*\('k', 'q'\)"):
            restore(tmp_path, like, select=select)
    got = restore(tmp_path, like, rename={"held/0": "held/1", "held/1": "held/0"})
    assert [leaf[0] for leaf in jax.tree.leaves(got)] == [0, 1]


def test_children_with_keys_may_come_in_any_order(tmp_path):
    save(Keyed(q=1, k=2), tmp_path)
    assert restore(tmp_path, Keyed(k=0, q=0)) == {"q": 1, "k": 2}


@pytest.mark.parametrize("wrap", [lambda x: x, Holder])
@pytest.mark.parametrize("cls", [sparse.BCOO, sparse.COO])
@pytest.mark.slow
def test_a_sparse_array_of_another_shape_is_a_mismatch(tmp_path, cls, wrap):
    save(wrap(cls.fromdense(jnp.eye(6))), tmp_path)
    with pytest.raises(MismatchError, match=r"shape is \(6, 6\).*\(2, 3\)"):
        restore(tmp_path, wrap(cls.fromdense(jnp.ones((2, 3)))))


@pytest.mark.parametrize("name", ["own", "a.safetensors"])
@pytest.mark.parametrize(
    "make",
    [
        lambda heads: Block(jnp.ones(2), heads),
        lambda heads: eqx.nn.MultiheadAttention(heads, 8, key=jax.random.key(0)),
        lambda heads: nnx.List([Attention(heads)]),
    ],
)
def test_other_static_data_that_differs_is_named_with_both_values(tmp_path, make, name):
    save({"model": make(2)}, tmp_path / name)
    restore(tmp_path / name, make(2), at="model")
    both = "num_heads is 2 in the checkpoint, and 4 in the template"
    with pytest.warns(UserWarning, match=both) as caught:
        got = restore(tmp_path / name, make(4), at="model")
    assert len(caught) == 1 and both.split()[0] in repr(got)


def test_what_is_meant_to_differ_earns_no_warning(tmp_path):
    save([Attention(2), flax.linen.Partitioned(jnp.ones(2), ("data",))], tmp_path)
    like = [Attention(2, classes=5), flax.linen.Partitioned(jnp.zeros(2), ("model",))]
    like[0].eval()
    model, box = restore(tmp_path, like, select="!0/head")
    assert (model.classes, model.drop.deterministic, box.names) == (5, True, ("model",))
