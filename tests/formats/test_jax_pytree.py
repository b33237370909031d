"""The folders of JAX's own `pytree_serialization`."""

import base64
import collections
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.array_serialization import pytree_serialization

import jaxckpt
from tests.trees import assert_identical

W = np.arange(24, dtype="f4").reshape(4, 6)
Moments = collections.namedtuple("Moments", "nu mu")
Stateless = collections.namedtuple("Stateless", "")
jax.export.register_namedtuple_serialization(Moments, serialized_name="Moments")
jax.export.register_namedtuple_serialization(Stateless, serialized_name="Stateless")


@jax.tree_util.register_pytree_node_class
class Scaled:
    def __init__(self, value):
        self.value = value

    def tree_flatten(self):
        return [self.value], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


jax.export.register_pytree_node_serialization(
    Scaled,
    serialized_name="Scaled",
    serialize_auxdata=lambda _: b"\xff",
    deserialize_auxdata=lambda _: None,
)


def saved(tree, tmp_path):
    pytree_serialization.save(tree, tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize(
    "tree",
    [
        {"a.b": None, "layers": [{"w": W}, (W[0].astype("bfloat16"), [])], "zeros": 0 * W},
        [np.full(1, n, "i4") for n in range(12)],
        W,
        {"nothing": None},
    ],
)
def test_the_tree_comes_back_as_it_was(tmp_path, tree):
    path = saved(jax.tree.map(jnp.asarray, tree), tmp_path)
    assert_identical(jaxckpt.restore(path, to="numpy"), tree)
    assert jaxckpt.inspect(path).left_out == ()


def test_namedtuples_keep_their_fields_and_fit_a_template(tmp_path):
    tree = (Moments(nu=jnp.ones(2), mu=jnp.zeros(2)), Stateless())
    path = saved(tree, tmp_path)
    assert jaxckpt.restore(path)[0]["nu"].tolist() == [1, 1]
    assert_identical(jaxckpt.restore(path, jax.tree.map(jnp.zeros_like, tree)), tree)


def test_another_class_gives_its_children_and_its_static_data_is_named(tmp_path):
    path = saved({"w": Scaled(jnp.asarray(W))}, tmp_path)
    assert_identical(jaxckpt.restore(path, to="numpy"), {"w": [W]})
    assert [name for name, _ in jaxckpt.inspect(path).left_out] == ["Scaled"]


def test_a_save_without_its_arrays_is_damaged(tmp_path):
    path = saved({"w": jnp.ones(2)}, tmp_path)
    shutil.rmtree(path / "array_store")
    with pytest.raises(jaxckpt.CorruptError, match="lacks array_store"):
        jaxckpt.restore(path)


def test_a_changed_byte_in_the_tree_raises_only_our_errors(tmp_path):
    file = saved({"a": [None], "b": Stateless()}, tmp_path) / "pytreedef.json"
    described = json.loads(file.read_text())
    data, failures = base64.b64decode(described["__jax_pytreedef_repr"]), 0
    for place in range(len(data)):
        changed = base64.b64encode(data[:place] + b"\xf0" + data[place + 1 :]).decode()
        file.write_text(json.dumps(described | {"__jax_pytreedef_repr": changed}))
        try:
            jaxckpt.inspect(file.parent)
        except (jaxckpt.CorruptError, jaxckpt.UnsupportedError):
            failures += 1
    assert 0 < failures < len(data)
