"""Write a manager's folder with whichever Orbax is installed, from 0.3 on.

XLA_FLAGS=--xla_force_host_platform_device_count=4 python write_old_orbax.py FOLDER [OPTIONS]
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def main(folder, options="{}"):
    mesh = Mesh(np.array(jax.devices()).reshape(2, -1), ("x", "y"))
    sharding = NamedSharding(mesh, PartitionSpec("x", "y"))
    handler = ocp.PyTreeCheckpointHandler(**json.loads(options))
    manager = ocp.CheckpointManager(folder, ocp.Checkpointer(handler))
    state = {
        "params": {
            "w": jax.device_put(jnp.arange(64.0).reshape(4, 16), sharding),
            "b": jnp.arange(3, dtype=jnp.bfloat16),
        },
        "layers": [np.zeros(2, np.int16), np.ones(2, np.int16)],
        "nothing": None,
        "step": 7,
    }
    manager.save(7, state)


if __name__ == "__main__":
    main(*sys.argv[1:])
