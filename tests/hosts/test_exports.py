"""Exports from two real processes. The program holds the assertions."""

import pytest

from tests import processes

DIFFERING = """
    import os, sys
    import jax.numpy as jnp, numpy as np, pytest, jaxckpt

    os.chdir(sys.argv[1])
    for save, seen, options in [
        (jaxckpt.save, np.full(2, RANK), {"format": "safetensors"}),
        (jaxckpt.save_async, RANK, {"format": "flax"}),
        (jaxckpt.save, jnp.full(2, RANK), {"format": "orbax"}),
        (jaxckpt.save, np.full(2, RANK / 2), {"format": "npz", "dtype": "float16"}),
        (jaxckpt.save, np.full(2, RANK), {"mapping": {"w": "a", "seen": "b"}}),
    ]:
        with pytest.raises(jaxckpt.MismatchError, match=r"different values at seen\\.") as caught:
            save({"w": np.ones(2), "seen": seen}, "refused", **options)
        assert caught.value.leaves == ("seen",)
    assert not os.path.exists("refused")

    state = {"w": np.ones(2), "seen": np.full(2, RANK)}
    if RANK == 1:
        jaxckpt.save(state, "one.safetensors", collective=False)
    jaxckpt.save(state | {"seen": jaxckpt.PerProcess(state["seen"])}, "all")
    assert jaxckpt.restore("all")["seen"].value.tolist() == [RANK, RANK]
    assert jaxckpt.restore("one.safetensors")["seen"].tolist() == [1, 1]

    for step in range(3):
        own = jaxckpt.PerProcess(np.full(2, 10 * step + RANK))
        state = {"body": np.arange(1 << 22, dtype="f4"), "own": own}
        jaxckpt.save(state, f"step{step}", base=f"step{step - 1}" if step else None)
    files = [file.stat() for file in os.scandir("step2")]
    assert sum(file.st_size for file in files if file.st_nlink == 1) < 100_000
"""


@pytest.mark.system
def test_values_that_differ_between_hosts_stop_every_export(tmp_path):
    processes.run_hosts(2, DIFFERING, tmp_path)
