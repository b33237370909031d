"""The ways in which a folder changes, and what must be true of it whenever they stop."""

import warnings
from dataclasses import dataclass

import msgpack
import numpy as np

import jaxckpt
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
    return store.list().keys() - {MANIFEST, *(file[0] for file in body["files"])}


@dataclass
class Save:
    """Version 1 is saved to the folder `a/new`, over version 0 if there is an `old`."""

    old: int | None = None
    base: str | None = None
    overwrite: bool = True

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

    def save_next(self, root):
        with jaxckpt.Run(root, keep_last=2, incremental=True) as run:
            _, step = run.resume(state(0))
            run.save(step, state(step))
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
        assert sorted(root.list()) == [str(last - 1), str(last)]
        for step in (last - 1, last):
            assert version_in(root.child(str(step))) == step
            assert not debris_in(root.child(str(step)))


SCENARIOS = {
    "first": Save(),
    "create-only": Save(overwrite=False),
    "overwrite": Save(old=0),
    "incremental": Save(base="other"),
    "incremental overwrite": Save(old=0, base="itself"),
    "retention": Retention(),
}
