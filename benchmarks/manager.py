"""Orbax's manager with jaxckpt's handler, beside the same manager with its own."""

import contextlib
from pathlib import Path
from typing import Any

import jax

from benchmarks import workloads
from benchmarks.method import Setup, check, set_cache, timed, used
from benchmarks.workloads import State, fresh


def manager(setup: Setup) -> None:
    """One manager for each contender saves step after step, as in a training job."""
    import orbax.checkpoint as ocp

    from jaxckpt.orbax import Restore, Save

    handlers = {
        "jaxckpt": (Save, Restore),
        "Orbax": (ocp.args.StandardSave, ocp.args.StandardRestore),
    }
    for name, workload, most in ("large", workloads.large, None), ("many", workloads.many, 3):
        state = workload(setup.size)
        with contextlib.ExitStack() as stack:
            managers = {
                peer: stack.enter_context(ocp.CheckpointManager(setup.folder / name / peer))
                for peer in handlers
            }
            small = dict([min(state.items(), key=lambda item: item[1].size)])
            for peer in handlers:
                _round("warm-up", peer, managers[peer], 0, small, *handlers[peer])
            for step, peer in enumerate(setup.turns(list(handlers), most), 1):
                _round(f"manager, {name}", peer, managers[peer], step, state, *handlers[peer])


def _round(
    measure: str, peer: str, manager: Any, step: int, state: State, save: Any, restore: Any
) -> None:
    def save_and_wait(own: State) -> None:
        manager.save(step, args=save(own))
        manager.wait_until_finished()

    timed(f"{measure}: save", peer, save_and_wait, fresh(state))
    set_cache(Path(manager.directory), warm=True)
    like = {
        k: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=v.sharding) for k, v in state.items()
    }
    restored = timed(
        f"{measure}: warm restore", peer, used, lambda: manager.restore(step, args=restore(like))
    )
    check(restored, state)
    manager.delete(step)
