"""The ways in which a folder changes, and what must be true of it whenever they stop."""

import warnings
from dataclasses import dataclass

import msgpack
import numpy as np

import jaxckpt
from jaxckpt.native import manifest
from tests.trees import assert_identical

MANIFEST = "manifest.msgpack"


def state(version):
    return {
        "frozen": np.arange(500.0),
        "w": np.arange(500.0) + version + 0.5,
        "version": np.full(500, version),
    }


def version_in(store):
    """Return which state a folder holds, whole, or None if it has no manifest."""
    if MANIFEST not in store.list():
        return None
    jaxckpt.verify(store)
    restored = jaxckpt.restore(store)
    assert_identical(restored, state(version := int(restored["version"][0])))
    return version


def debris_in(store):
    """Return the names that the folder's manifest does not account for."""
    body = msgpack.unpackb(msgpack.unpackb(store.get(MANIFEST))["body"])
    found = store.list().keys() - {MANIFEST, *(file[0] for file in body["files"])}
    return {name for name in found if not name.endswith(".notes")}


@dataclass
class Save:
    """Version 1 is saved to the folder `a/new`, over version 0 if there is an `old`."""

    old: int | None = None
    base: str | None = None
    overwrite: bool = True
    calls = frozenset({"write", "publish"})
    """Operations of the store that a trial must have come across."""

    def target(self, root):
        return root.child("a").child("new")

    def set_up(self, root):
        if self.old is not None:
            jaxckpt.save(state(self.old), self.target(root))
        if self.base == "other":
            jaxckpt.save(state(0), root.child("other"))

    def act(self, root):
        base = {None: None, "other": root.child("other"), "itself": self.target(root)}[self.base]
        jaxckpt.save(state(1), self.target(root), base=base, overwrite=self.overwrite)

    def check(self, root, succeeded):
        found = version_in(self.target(root))
        assert found in ([1] if succeeded else [self.old, 1])
        assert self.base != "other" or version_in(root.child("other")) == 0
        return found

    def recover(self, root):
        jaxckpt.save(state(2), self.target(root))
        assert version_in(self.target(root)) == 2
        assert not debris_in(self.target(root))


class Retention:
    """An incremental run that keeps two steps saves its third, and so deletes its first."""

    calls = Save.calls

    def save_next(self, root):
        with jaxckpt.Run(root, keep_last=2, incremental=True) as run:
            _, step = run.resume(state(0))
            run.save(step, state(step), metrics={"loss": step})
        return step

    def set_up(self, root):
        self.save_next(root)
        self.save_next(root)

    def act(self, root):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Step 2 is saved, but older ones")
            assert self.save_next(root) == 2

    def check(self, root, succeeded):
        found = [version_in(root.child(str(step))) for step in range(3)]
        assert found in [[0, 1, 2], [None, 1, 2]] + [[0, 1, None]] * (not succeeded)
        return tuple(found)

    def recover(self, root):
        last = self.save_next(root)
        assert sorted(root.list()) == [".history", str(last - 1), str(last)]
        assert jaxckpt.Run(root).history["loss"]["value"].tolist() == list(range(last + 1))
        assert len(root.child(".history").list()) == 1
        for step in (last - 1, last):
            assert version_in(root.child(str(step))) == step
            assert not debris_in(root.child(str(step)))


class Change:
    """A run whose best step by a report is 0, and whose newest is 1, is changed by one call."""

    def open(self, root):
        return jaxckpt.Run(root, keep_last=1, keep_best=("score", "max"))

    def save(self, root, step):
        with self.open(root) as run:
            run.save(step, state(step), metrics={"loss": step})

    def set_up(self, root):
        self.save(root, 0)
        self.open(root).report(0, {"score": 1})
        self.save(root, 1)

    def check(self, root, succeeded):
        assert self.open(root).history["loss"]["step"].tolist() == [0, 1]
        is_new = self.is_new(root)
        assert is_new or not succeeded
        return is_new

    def recover(self, root):
        best = self.open(root).best
        with jaxckpt.Run(root, keep_last=1) as run:  # No step waits for a score now.
            run.save(2, state(2))
        kept = [step for step in (best, 2) if step is not None]
        assert sorted(root.list()) == [".history", *map(str, kept)]
        assert not any(debris_in(root.child(str(step))) for step in kept)
        assert len(root.child(".history").list()) == 2 and jaxckpt.verify(root)


class Trim(Change):
    calls = Save.calls

    def act(self, root):
        self.open(root).trim(0, "!frozen")

    def is_new(self, root):
        got = jaxckpt.restore(root.child("0"))
        assert_identical({"frozen": state(0)["frozen"]} | got, state(0))
        assert self.open(root).best == 0
        return "frozen" not in got


class Compress(Change):
    calls = Save.calls

    def act(self, root):
        self.open(root).trim(0, compress=True)

    def is_new(self, root):
        assert version_in(root.child("0")) == 0 and self.open(root).best == 0
        return manifest.read(root.child("0")).is_compressed


class Delete(Change):
    calls = frozenset({"delete"})

    def act(self, root):
        self.open(root).delete(0)

    def is_new(self, root):
        return {0: False, None: True}[version_in(root.child("0"))]


class Report(Change):
    """The report is one too many, so its writer also merges the files."""

    calls = frozenset({"publish"})

    def set_up(self, root):
        super().set_up(root)
        for _ in range(6):
            self.open(root).report(1, {"score": 0})

    def act(self, root):
        self.open(root).report(1, {"score": 2})

    def is_new(self, root):
        run = self.open(root)
        found = run.history["score"]["value"].tolist(), run.best
        assert found in (([1, 0], 0), ([1, 2], 1))
        return bool(run.best)


SCENARIOS = {
    "first": Save(),
    "create-only": Save(overwrite=False),
    "overwrite": Save(old=0),
    "incremental": Save(base="other"),
    "incremental overwrite": Save(old=0, base="itself"),
    "retention": Retention(),
    "trim": Trim(),
    "compress": Compress(),
    "delete": Delete(),
    "report": Report(),
}
