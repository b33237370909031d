"""Small states that tell which step they are, and the ways in which a test hurts or holds a run."""

import contextlib
import errno
import os
import shutil
import tempfile
import threading
import types
import warnings
from pathlib import Path

import numpy as np
import pytest

import jaxckpt
from jaxckpt.stores import names
from jaxckpt.stores.local import LocalStore
from tests.trees import assert_identical

MANIFEST = "manifest.msgpack"
ELSEWHERE = "0123456789abcdef"
"""Another machine, as the names of its files give it."""


def state_of(step):
    return {"step": step, "w": np.arange(64.0) + step}


class Counter:
    """Something to be `Stateful`, which refuses a negative count."""

    def __init__(self, count=0):
        self.state = {"count": np.array([count], "f8"), "log": [count]}

    def get_state(self):
        return self.state

    def set_state(self, state):
        if state["count"] < 0:
            raise KeyError("negative")
        self.state = state


def fill(folder, steps, **options):
    with jaxckpt.Run(folder, **options) as run:
        for step in steps:
            run.save(step, state_of(step), metrics={"loss": step})
    return run


def folders(run):
    return sorted(int(path.name) for path in run.iterdir() if path.name.isdigit())


def content(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def content_beside_history(folder):
    return {path: data for path, data in content(folder).items() if ".history" not in path.parts}


def assert_resumes(run, step):
    assert_identical(run.resume(state_of(0)), (state_of(step), step + 1))


def damage(step, how="flip", file=None):
    """Hurt the checkpoint in a folder. Doing it twice does not undo it."""
    file = step / MANIFEST if how == "manifest" else file or max(step.glob("*.data"))
    data = file.read_bytes()
    if how == "remove":
        file.unlink()
    elif how == "cut":
        file.write_bytes(data[: len(data) // 2])
    else:
        middle = len(data) // 2
        file.write_bytes(data[:middle] + bytes([(data[middle] + 1) % 256]) + data[middle + 1 :])


def unfinish(step, machine=None):
    """Take a checkpoint's manifest away, and perhaps name its files as another machine would."""
    (step / MANIFEST).unlink()
    for file in list(step.iterdir()) if machine else ():
        file.rename(step / (machine + file.name[len(machine) :]))


def half_copy(step, machine=None):
    """Put the data of a checkpoint into a step's folder, as a copy does before the manifest."""
    with tempfile.TemporaryDirectory() as folder:
        jaxckpt.save(state_of(0), folder)
        unfinish(Path(folder), machine)
        shutil.copytree(folder, step, dirs_exist_ok=True)


def kill_save(folder, step, machine=None):
    """Leave what a run's save does if it is killed just before its commit, on some machine."""
    before = set(folder.rglob("*"))
    with tempfile.TemporaryDirectory() as aside:

        def freeze_and_fail(_):
            shutil.copytree(folder, aside, dirs_exist_ok=True)
            raise OSError(errno.EIO, "Killed")

        with warnings.catch_warnings(action="ignore"):
            (run := jaxckpt.Run(folder)).resume(state_of(0))
        with before_each_commit(freeze_and_fail), pytest.raises(OSError, match="Killed"), run:
            run.save(step, state_of(step))
        shutil.copytree(aside, folder, dirs_exist_ok=True)
    for file in set(folder.rglob("*")) - before if machine else ():
        file.rename(file.with_name(file.name.replace(names.machine(), machine)))


def break_stat(monkeypatch, path, code):
    scandir = os.scandir

    def refuse(**_):
        raise OSError(code, os.strerror(code))

    def listing(folder):
        with scandir(folder) as entries:
            broken = types.SimpleNamespace(name=path.name, path=str(path), stat=refuse)
            return contextlib.nullcontext([broken if e.path == str(path) else e for e in entries])

    monkeypatch.setattr(os, "scandir", listing)


def hide(monkeypatch, path, how):
    if how == "dangling link":
        path.rename(path.parent / "moved")
        path.symlink_to(path.parent / "nowhere")
    else:
        break_stat(monkeypatch, path, how)


def write_orbax(folder, state):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as saver:
        saver.save(folder, state)


@contextlib.contextmanager
def before_each_commit(action):
    """Run `action(folder)` in the saving thread, once the data is written."""
    publish = LocalStore.publish

    def act_and_publish(store, name, *arguments, **options):
        if name == MANIFEST:
            action(store.location)
        publish(store, name, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalStore, "publish", act_and_publish)
        yield


@contextlib.contextmanager
def before_data_is_first_opened(action, folder):
    """Run `action()` once, when a reader that has a manifest turns to the data under a folder."""
    real_open, first = os.open, threading.Lock()

    def act_and_open(path, *arguments, **options):
        is_data = str(path).endswith(".data") and Path(path).is_relative_to(folder)
        if is_data and first.acquire(blocking=False):
            action()
        return real_open(path, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "open", act_and_open)
        yield
    assert first.locked(), f"No data was opened under {folder}."


def full_disk():
    def refuse(folder):
        raise OSError(errno.ENOSPC, "No space left on device", folder)

    return before_each_commit(refuse)


@contextlib.contextmanager
def slow_disk():
    """Hold every commit until the event that this yields is set, or the block ends."""
    release = threading.Event()
    with before_each_commit(lambda _: release.wait(60)):
        try:
            yield release
        finally:
            release.set()


def curve(run, name="loss"):
    found = run.history.get(name, {"step": [], "value": []})
    return dict(zip(found["step"], found["value"], strict=True))


def save(run, step, weights=None, **metrics):
    run.save(step, state_of(step if weights is None else weights), metrics=metrics)
    run.wait()
