"""A run with a local tier, as two hosts left it. Neither the committed files nor this may change.

`python -m tests.compatibility.local1 FOLDER` wrote them. The folder of a run inside a local one is
named after the run's real path, so they are stored as if that had been `LOCATION`.
"""

import sys
from pathlib import Path

import numpy as np

from tests.processes import run_hosts

LOCATION = "gs://bucket/run"

_JOB = """
    import os, sys
    import numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec
    import jaxckpt
    from jaxckpt.localtier import folder, writing
    from jaxckpt.run import local_attempt
    from tests.compatibility.local1 import LOCATION, state_at

    local_attempt.run_key = lambda identity, _: folder.run_key(identity, LOCATION)
    writing.without_secrets = lambda _: LOCATION
    mesh = Mesh(np.array(jax.devices()), ("hosts",))
    os.chdir(sys.argv[1])
    run = jaxckpt.Run("run", every=10, local=f"host{RANK}", local_every=2, local_copies=2)
    for step in 10, 12:
        state = state_at(step)
        state["w"] = jax.device_put(state["w"], NamedSharding(mesh, PartitionSpec("hosts")))
        state["b"] = jax.device_put(state["b"], NamedSharding(mesh, PartitionSpec()))
        run.save(step, state, metrics={"loss": 1 / step})
        run.wait()
"""


def state_at(step):
    """`w` is sharded by rows, and `b` is replicated."""
    w = np.arange(24, dtype="f4").reshape(4, 6) + step
    return {"w": w, "b": np.full(8, step / 4, "f4"), "step": step}


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    run_hosts(2, _JOB, sys.argv[1])
