"""A run against a simple model, over saves, crashes, damage, deletions, rewinds and restarts."""

import contextlib
import math
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import jaxckpt
from jaxckpt.stores.local import LocalStore
from tests.faults.failing import Crash, FailingStore, Fault
from tests.training.states import MANIFEST, damage, state_of
from tests.trees import assert_identical

LOSSES = st.sampled_from([0.0, 1.0, 2.0, 3.0, math.nan])
GAPS = st.integers(1, 3)


@dataclass
class Step:
    version: int
    loss: float
    damaged: bool = False
    counts: bool = True
    """False once the run can know of the damage."""


def kept(steps, keep_last, keep_every, keep_best):
    order = sorted(number for number, step in steps.items() if step.counts)
    if not (keep_last or keep_every or keep_best):
        return set(order)
    keep = set(order[-(keep_last or 1) :]) | {
        n for n in order if keep_every and n % keep_every == 0
    }
    return keep | set(ranking(steps, keep_best)[: keep_best[2]] if keep_best else [])


def ranking(steps, keep_best):
    order = sorted(n for n, step in steps.items() if step.counts and not math.isnan(step.loss))
    return sorted(order, key=lambda n: steps[n].loss, reverse=keep_best[1] == "max")


class RunMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.steps, self.at, self.version = {}, -1, 0

    def teardown(self):
        shutil.rmtree(self.folder)

    @initialize(
        keep_last=st.sampled_from([2, 1, 3, None]),
        keep_every=st.sampled_from([None, 4]),
        keep_best=st.sampled_from([("loss", "min", 1), ("loss", "max", 2), None]),
    )
    def open(self, keep_last, keep_every, keep_best):
        self.rules = {"keep_last": keep_last, "keep_every": keep_every, "keep_best": keep_best}
        self.resume()

    def doomed(self):
        return {n for n, step in self.steps.items() if step.counts} - kept(self.steps, **self.rules)

    def manifest(self, number):
        file = self.folder / str(number) / MANIFEST
        return file.read_bytes() if file.exists() else None

    def start_save(self, number, loss):
        self.version += 1
        self.run.save(number, state_of(self.version), metrics={"loss": loss})

    @rule(saves=st.lists(st.tuples(GAPS, LOSSES), min_size=1, max_size=3))
    def save(self, saves):
        for gap, loss in saves:
            self.at += gap
            self.start_save(self.at, loss)
            self.steps[self.at] = Step(self.version, loss)
            for number in self.doomed():
                del self.steps[number]
        self.run.wait()

    @rule(gap=GAPS, loss=LOSSES, operations=st.integers(0, 45))
    def crash(self, gap, loss, operations):
        number = self.at + gap
        before, self.fault.number = self.manifest(number), self.fault.seen + operations
        with contextlib.suppress(Crash):
            self.start_save(number, loss)
            self.run.wait()
        if self.manifest(number) != before:
            self.steps[number] = Step(self.version, loss)
            for old in self.doomed():
                if self.manifest(old) is None:
                    del self.steps[old]
        else:
            assert self.fault.struck
        self.resume()

    @precondition(lambda self: any(not step.damaged for step in self.steps.values()))
    @rule(back=st.integers(0, 2), how=st.sampled_from(["flip", "cut", "remove", "manifest"]))
    def damage(self, back, how):
        sound = sorted((n for n, step in self.steps.items() if not step.damaged), reverse=True)
        number = sound[back % len(sound)]
        damage(self.folder / str(number), how)
        self.steps[number].damaged, self.steps[number].counts = True, how != "manifest"
        self.resume()

    @precondition(lambda self: self.steps)
    @rule(back=st.integers(0, 3))
    def delete(self, back):
        number = sorted(self.steps, reverse=True)[back % len(self.steps)]
        shutil.rmtree(self.folder / str(number))
        del self.steps[number]
        if number == self.at:
            self.resume()

    @precondition(lambda self: self.steps)
    @rule(back=st.integers(0, 3))
    def rewind(self, back):
        number = sorted(self.steps, reverse=True)[back % len(self.steps)]
        self.run.rewind(number)
        self.steps = {n: step for n, step in self.steps.items() if n <= number}
        self.resume()

    @precondition(lambda self: self.at > 0)
    @rule()
    def save_below(self):
        with pytest.raises(jaxckpt.MismatchError, match=f"already has step {self.at}"):
            self.start_save(self.at - 1, 0.0)

    @rule()
    def resume(self):
        self.fault = Fault("crash", -1)
        self.run = jaxckpt.Run(FailingStore(LocalStore(self.folder), self.fault), **self.rules)
        self.at = max((n for n, step in self.steps.items() if not step.damaged), default=-1)
        if self.steps and self.at == -1:
            with pytest.raises(jaxckpt.CorruptError, match="Every step"):
                self.run.resume(state_of(0))
            self.run.rewind(-1)
            self.steps = {}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", ".* with data but no manifest")
            state, start = self.run.resume(state_of(0))
        assert start == self.at + 1
        assert_identical(state, state_of(self.steps[self.at].version if self.steps else 0))
        passed = sorted((n for n in self.steps if n > self.at), reverse=True)
        assert [int(str(warning.message).split()[1]) for warning in caught] == passed
        for number in passed:
            self.steps[number].counts = False

    @invariant()
    def agrees(self):
        committed = {int(file.parent.name) for file in self.folder.glob(f"*/{MANIFEST}")}
        assert committed == self.steps.keys()
        assert self.run.steps == sorted(n for n, step in self.steps.items() if step.counts)
        if best := self.rules["keep_best"]:
            assert self.run.best == next(iter(ranking(self.steps, best)), None)
        for number, step in self.steps.items():
            if not step.damaged:
                assert_identical(jaxckpt.restore(self.run.path(number)), state_of(step.version))


TestRun = RunMachine.TestCase
TestRun.settings = settings(max_examples=25, stateful_step_count=20)
