"""The hints of a save that is refused, and of `predict`."""

import fractions

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import define_prng_impl, threefry_prng_impl
from jax.sharding import AxisType, PartitionSpec

import jaxckpt
from jaxckpt import Opaque, Stateful, restore, save
from tests.hints.hint import Hint
from tests.run.states import Counter
from tests.trees import assert_identical

pytestmark = pytest.mark.system

W = np.arange(4, dtype="f4")


def test_the_arguments_of_save_go_in_the_order_that_is_named(path):
    with Hint("The order is {}, but path is a") as hint:
        save(path, {"w": W})
    assert hint.blanks == ("save(state, path)",)
    save({"w": W}, path)
    assert_identical(restore(path), {"w": W})


def test_a_save_takes_the_dtype_that_is_named(path):
    with Hint('dtype="like" is for restore. Name a dtype, such as "bfloat16"'):
        save(W, path, dtype="like")
    save(W, path, dtype="bfloat16")
    assert_identical(restore(path), W.astype(jnp.bfloat16))


@pytest.mark.parametrize("name", ["ckpt", "a.safetensors", "a.npz", "a.msgpack"])
def test_overwrite_replaces_the_checkpoint(tmp_path, name):
    save({"w": W}, path := tmp_path / name)
    with Hint("To replace it, pass overwrite=True") as hint:
        save({"w": -W}, path, overwrite=False)
    assert_identical(restore(path), {"w": W})
    save({"w": -W}, path, **hint.arguments)
    assert_identical(restore(path), {"w": -W})


def test_a_registered_type_is_saved_as_a_leaf(path):
    class Rate(fractions.Fraction):
        pass

    with Hint("leave it out, or teach jaxckpt its type with jaxckpt.register"):
        save({"rate": Rate(1, 3)}, path)
    jaxckpt.register(Rate, str, Rate)
    save({"rate": Rate(1, 3)}, path)
    assert_identical(restore(path), {"rate": Rate(1, 3)})


def test_a_registered_type_is_saved_as_metadata(path):
    class Rate(fractions.Fraction):
        pass

    with Hint("lists and dicts, or teach jaxckpt its type with jaxckpt.register"):
        save(W, path, metadata={"rate": Rate(1, 3)})
    jaxckpt.register(Rate, str, Rate)
    save(W, path, metadata={"rate": Rate(1, 3)})
    assert_identical(jaxckpt.inspect(path).metadata, {"rate": Rate(1, 3)})


def test_stateful_stores_an_objects_state(path):
    with Hint("wrap it in jaxckpt.Stateful"):
        save({"data": Counter(5)}, path)
    save({"data": Stateful(Counter(5))}, path)
    restore(path, {"data": Stateful(counter := Counter())})
    assert_identical(counter.state, Counter(5).state)


def test_opaque_stores_plain_data(path):
    with Hint("For plain data, use jaxckpt.Opaque"):
        save(Stateful({"seen": [1, 2]}), path)
    save(Opaque({"seen": [1, 2]}), path)
    assert restore(path, Opaque({})).value == {"seen": [1, 2]}


def test_a_subclass_of_ndarray_is_kept_whole_by_register_and_in_part_by_asarray(path):
    class Masked(np.ma.MaskedArray):
        pass

    masked = Masked(W, [0, 1, 0, 0])
    with Hint("its type with jaxckpt.register. To lose the rest, such as a mask, store np.asarray"):
        save({"w": masked}, path)
    save({"w": np.asarray(masked)}, path)
    assert_identical(restore(path), {"w": W})
    jaxckpt.register(Masked, lambda one: (one.data, one.mask), lambda parts: Masked(*parts))
    save({"w": masked}, path)
    assert restore(path)["w"].tolist() == [0, None, 2, 3]


def test_an_array_of_objects_is_saved_as_a_list(path):
    objects = np.array([["a", 1], [None, 2.5]], object)
    with Hint("Store its .tolist() instead"):
        save(objects, path)
    save(objects.tolist(), path)
    assert_identical(restore(path), [["a", 1], [None, 2.5]])


def test_the_data_of_a_custom_key_gives_the_same_stream(path):
    fields = {name: getattr(threefry_prng_impl, name) for name in ("key_shape", "seed", "split")}
    fields |= {name: getattr(threefry_prng_impl, name) for name in ("random_bits", "fold_in")}
    impl = define_prng_impl(**fields, name="custom", tag="custom")
    key = jax.random.key(7, impl=impl)
    with Hint("Save its key_data"):
        save(key, path)
    save(jax.random.key_data(key), path)
    again = jax.random.wrap_key_data(restore(path), impl=impl)
    assert jax.random.bits(again, 3).tolist() == jax.random.bits(key, 3).tolist()


def test_reshard_adds_up_partial_sums(path):
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (AxisType.Explicit,))):
        rows = jax.reshard(jnp.asarray(W), PartitionSpec("x"))
        partial = jnp.dot(rows, rows, out_sharding=PartitionSpec(unreduced={"x"}))
        with Hint("partial sums, which jax.reshard can add up"):
            save(partial, path)
        save(jax.reshard(partial, PartitionSpec()), path)
    assert restore(path, to="numpy") == 0 + 1 + 4 + 9


def test_our_own_format_holds_what_another_cannot(tmp_path):
    state = {"w": W, "names": np.array(["a", "bc"])}
    with Hint("Save in jaxckpt's own format, or rename or cast them"):
        save(state, tmp_path / "a.safetensors")
    save(state, tmp_path / "a")
    assert_identical(restore(tmp_path / "a"), state)


def test_collate_pads_examples_to_one_shape():
    def padded(examples):
        return np.stack([np.pad(one, (0, 3 - len(one))) for one in examples])

    examples = [W[1:2], W[1:4], W[2:4]]
    with Hint("Pad them to one shape, as collate= can"):
        jaxckpt.predict(lambda x: x.sum(1), examples, batch_size=2)
    got = jaxckpt.predict(lambda x: x.sum(1), examples, batch_size=2, collate=padded)
    assert got.tolist() == [1, 6, 5]
