"""What each of two processes does with lazy trees."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from tests.hints.hint import Hint
from tests.stores.spying import record_reads


def main(rank, folder):
    values = np.arange(1 << 22, dtype="f4").reshape(2048, 2048)
    for step in (0, 2):
        jaxckpt.save({"w": values + step}, f"{folder}/{step}")
    if rank == 0:
        jaxckpt.lazy(f"{folder}/0")  # No other host takes part.
    a, b = (jaxckpt.lazy(f"{folder}/{step}")["w"] for step in (0, 2))
    mean = jaxckpt.defer(lambda x, y: (x + y) / 2, a, b, elementwise=True)
    reads = record_reads(pytest.MonkeyPatch())

    placed = jaxckpt.to_device(mean, NamedSharding(Mesh(jax.devices(), "x"), P("x")))
    assert all((s.data == (values + 1)[s.index]).all() for s in placed.addressable_shards)
    assert sum(reads) == values.nbytes
    reads.clear()
    jaxckpt.save({"mean": mean}, f"{folder}/soup")
    assert sum(reads) == values.nbytes

    state = {"t": jaxckpt.defer(np.transpose, mean, like=a), "real": placed}
    for name in ("mixed", "mixed.safetensors"):
        jaxckpt.save(state, f"{folder}/{name}", dtype="float64")
        back = jaxckpt.restore(f"{folder}/{name}", to="numpy")
        assert (back["t"] == values.T + 1).all() and (back["real"] == values + 1).all()

    with Hint("First bring the lazy arrays to the devices, with jaxckpt.to_device") as hint:
        jaxckpt.save({"w": jaxckpt.defer(jax.numpy.add, a, placed)}, f"{folder}/soup")
    assert hint.error.leaves == ("w",)
    jaxckpt.save({"w": jaxckpt.to_device(a, placed.sharding) + placed}, f"{folder}/sum")
    assert (jaxckpt.restore(f"{folder}/sum", to="numpy")["w"] == 2 * values + 1).all()

    for differing in ([a, b][rank], a[rank], jaxckpt.defer(np.add, a, np.float32(rank), like=a)):
        with pytest.raises(jaxckpt.MismatchError, match="different values at w"):
            jaxckpt.save({"w": differing}, f"{folder}/soup")
    assert (jaxckpt.restore(f"{folder}/soup", to="numpy")["mean"] == values + 1).all()
