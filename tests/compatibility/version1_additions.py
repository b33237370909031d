"""What version 1 has gained without a new number. Neither the committed files nor this may change.

`python -m tests.compatibility.version1_additions FOLDER` wrote them.
"""

import datetime
import random
import sys
import time
import types
import warnings
from pathlib import Path, PurePosixPath, PureWindowsPath
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import AxisType

import jaxckpt
from tests.compatibility.version1 import module, ramp, step_state
from tests.devices.meshes import make_mesh
from tests.run.states import damage

EXPORTS = {"flax": "a.msgpack", "npz": "a.npz", "safetensors": "a.safetensors", "orbax": "a.orbax"}
SAVED_AT = 1_800_000_000.0


def metadata():
    moment = datetime.datetime(2026, 1, 2, 3, 4, 5, 6, datetime.UTC)
    paths = [Path("a/b"), PurePosixPath("/a"), PureWindowsPath("C:/a")]
    return {
        "paths": paths,
        "times": [moment, moment.date(), moment.time(), datetime.timedelta(1, 2, 3)],
    }


def loose():
    return {"log": [1.5, None], "seen": ramp("i4", 3)}


def reduced():
    sharding = jax.NamedSharding(make_mesh(AxisType.Explicit, x=2, y=2), jax.P("x", reduced={"y"}))
    return jax.device_put(ramp("f4", 4), sharding)


def dropout(rate):
    return nnx.Dropout(rate)


def exported():
    tied = ramp("f4", 2, 2)
    return {"tied": (tied, tied), 3: [ramp("i4", 2), 1.5]}


def write_types(folder):
    class Tensor:
        """PyTorch is no dependency of the quick tests."""

        dtype, numpy = "float32", staticmethod(lambda: ramp("f4", 2))

        def detach(self):
            return self

    state = {
        "opaque": jaxckpt.Opaque(loose()),
        "numpy": jaxckpt.Stateful(np.random.default_rng(5)),
        "python": jaxckpt.Stateful(random.Random(5)),
        "tensor": jaxckpt.Opaque(Tensor()),
        "reduced": reduced(),
        "module": module(5),
        "dropout": dropout(0.25),
    }
    sys.modules["torch"] = types.SimpleNamespace(Tensor=Tensor, bfloat16=None)
    jaxckpt.save(state, folder, metadata=metadata())
    del sys.modules["torch"]


def write_run(folder):
    """It ends with steps 0 (pinned), 2 (reported and trimmed), 4, and 5 (marked as damaged)."""
    options = {"keep_last": 2, "incremental": True, "metadata": {"rate": 0.5}}
    with jaxckpt.Run(folder, keep_best=("loss", "min"), **options) as run:
        for step, loss in enumerate([1.0, 2.0, 3.0, 9.0]):
            run.save(step, step_state(step), metrics={"loss": loss}, metadata={"epoch": step})
        run.rewind(2)
    with jaxckpt.Run(folder, keep_best=("score", "max"), keep_last=3) as run:
        run.report(2, {"score": 0.75})
        run.trim(2, "step")
        for step in (4, 5):
            run.save(step, step_state(step), metrics={"loss": float(step)})
        run.wait()
        damage(folder / "5")
        run.resume(step_state(0))
        run.save(4, step_state(4))
        run.report(4, {"score": 0.5})


def write_managed(folder):
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
    with ocp.CheckpointManager(folder, options=options, metadata={"rate": 0.5}) as manager:
        items = {"state": jaxckpt.orbax.Save(step_state(7)), "data": ocp.args.JsonSave({"n": 7})}
        manager.save(7, args=ocp.args.Composite(**items), metrics={"loss": 0.25})


def write(folder):
    write_types(folder / "types")
    clock = types.SimpleNamespace(time=lambda: SAVED_AT, monotonic=time.monotonic)
    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch("jaxckpt.run.saver.time", clock),
    ):
        write_run(folder / "run")
    write_managed(folder / "managed")
    for format, name in EXPORTS.items():
        jaxckpt.save(
            exported(), folder / name, format=format, metadata={"when": metadata()["times"][1]}
        )
    for marker in folder.rglob("commit_success.txt"):
        marker.write_text("Done.")  # Orbax writes the folder's path there, and never reads it.


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    write(Path(sys.argv[1]).resolve())
