"""A run against a model, over all that happens to a folder: see the rules of `RunMachine`."""

import contextlib
import functools
import math
import re
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import jaxckpt
from jaxckpt.runfolder import journal
from jaxckpt.runfolder import settings as run_settings
from jaxckpt.stores.local import LocalStore
from tests.faults.failing import Crash, FailingStore, Fault
from tests.run.model import Folder
from tests.run.states import MANIFEST, damage, state_of, unfinish, write_orbax
from tests.trees import assert_identical

LOSSES = st.sampled_from([0.0, 1.0, 2.0, 3.0, math.nan, math.nan, math.inf])
GAPS = st.integers(1, 3)
BACK = st.integers(0, 3)
OPTIONS = st.fixed_dictionaries(
    {
        "keep_last": st.sampled_from([2, 1, 3, None]),
        "keep_every": st.sampled_from([None, 4]),
        "keep_best": st.sampled_from([("loss", "min", 1), ("loss", "max", 2), None]),
        "compress": st.booleans(),
    }
)
ORBAX_VERSION = -7


@functools.cache
def orbax_files():
    with tempfile.TemporaryDirectory() as folder:
        write_orbax(top := Path(folder, "step"), state_of(ORBAX_VERSION))
        return {f.relative_to(top): f.read_bytes() for f in top.rglob("*") if f.is_file()}


@contextlib.contextmanager
def warning_of(*patterns):
    """Require one warning for each pattern, in order, and no other."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    texts = [str(one.message) for one in caught]
    assert len(texts) == len(patterns) and all(map(re.search, patterns, texts)), (texts, patterns)


class Job:
    """One `Run`, with the newest step that it knows of and what it has warned of."""

    def __init__(self, folder, options):
        self.options, self.at, self.has_saved, self.said = options, None, False, set()
        self.announced = []
        self.run = jaxckpt.Run(folder, on_save=self.announced.append, **options)

    def resume(self):
        return self.run.resume(state_of(0), allow_extra="spare")


class RunMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.top = Path(tempfile.mkdtemp())
        self.folder, self.model, self.version = self.top / "run", Folder(), 0
        self.strays, self.rival = {}, None
        self.folder.mkdir()

    def teardown(self):
        shutil.rmtree(self.top)

    def path(self, number):
        return self.folder / str(number)

    def pick(self, back, wanted=lambda step: True):
        found = sorted((n for n, step in self.model.steps.items() if wanted(step)), reverse=True)
        return found[back % len(found)] if found else None

    def leave(self, file, data=b"mine"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
        self.strays[file] = data

    @initialize(options=OPTIONS)
    def open(self, options):
        self.restart(options)

    @rule(options=OPTIONS)
    def restart_with_other_options(self, options):
        self.restart(options)

    def restart(self, options=None):
        self.job = Job(self.folder, options or self.job.options)
        self.resume(self.job)

    def resume(self, job):
        model = self.model
        taken, passed = model.walk(finds_damage=True)
        for number in passed:
            model.steps[number].known = True
        if taken is OSError:
            with pytest.raises(OSError, match="leads nowhere"):
                job.resume()
            self.reveal()
        elif taken == -1 and passed:
            with pytest.raises(jaxckpt.CorruptError, match="Every step"):
                job.resume()
            job.run.rewind(-1)
            model.rewind(-1)
        elif taken == -1 and model.foreign:
            with pytest.raises(jaxckpt.UnsupportedError, match="cannot read"):
                job.resume()
            for number in model.foreign:
                del self.strays[file := self.folder / f"checkpoint_{number}"]
                file.unlink()
            model.foreign = set()
        else:
            with warning_of(*model.warnings(taken, passed)):
                state, start = job.resume()
            assert start == taken + 1
            assert_identical(state, state_of(0 if taken == -1 else model.version(taken)))
            job.at, job.has_saved = taken, False
            return
        self.resume(job)

    def store(self, job, number, loss):
        self.version += 1
        assert job.run.due(number)
        job.run.save(number, state_of(self.version) | {"spare": 1}, metrics={"loss": loss})
        job.run.wait()

    def save(self, job, number, loss):
        """Save a step, and bring the model to what must have become of the folder."""
        model = self.model
        newest, passed = model.walk(finds_damage=True)
        if newest is OSError:
            return
        for later in (n for n in passed if n > number):
            model.steps[later].known = True
        # Damage that nobody has met does not show in the very step that is saved.
        newest = max([newest, *(n for n in model.counted() if n <= number)])
        if number < newest or job.at < newest == number:
            with pytest.raises(jaxckpt.MismatchError, match=f"already has step {newest}"):
                self.store(job, number, loss)
            return
        if not job.has_saved and len(later := {n for n in model.unfinished if n > newest}) == 1:
            model.unfinished -= later
        model.unfinished = {n for n in model.unfinished if n > number}
        model.put(number, self.version + 1, loss)
        model.recorded |= model.records(n for n in model.counted() if n <= number)
        expected = ["replaces the stored"] * bool(
            model.adopt(job.options["keep_best"], self.version + 1)
        )
        doomed, rescued = model.doomed(**job.options)
        if rescued is not None and "nan" not in job.said:
            expected.append("NaN or infinite")
            job.said.add("nan")
        hidden = {n for n, step in model.steps.items() if step.hidden} - job.said
        if hidden and any(job.options[f"keep_{rule}"] for rule in ("last", "every", "best")):
            expected.append("cannot be weighed")
            job.said |= hidden
        with warning_of(*expected):
            self.store(job, number, loss)
        assert (job.announced[-1].step, set(job.announced[-1].deleted)) == (number, doomed)
        for old in doomed:
            del model.steps[old]
        job.at, job.has_saved = number, True

    @rule(saves=st.lists(st.tuples(GAPS, LOSSES), min_size=1, max_size=3))
    def train(self, saves):
        for gap, loss in saves:
            self.save(self.job, self.job.at + gap, loss)

    @precondition(lambda self: self.job.at > 0)
    @rule()
    def save_below(self):
        if self.job.at - 1 not in self.model.orbax:
            self.save(self.job, self.job.at - 1, 0.0)

    @rule(gap=GAPS, loss=LOSSES, options=OPTIONS)
    def second_writer(self, gap, loss, options):
        if self.rival is None:
            self.rival = Job(self.folder, options)
            self.resume(self.rival)
        self.save(self.rival, self.rival.at + gap, loss)

    def after_outside_change(self):
        self.rival = None
        self.restart()

    @precondition(lambda self: not self.model.orbax and not self.pick(0, lambda s: not s.counts))
    @rule(gap=GAPS, loss=LOSSES, operations=st.integers(0, 80))
    def crash(self, gap, loss, operations):
        self.after_outside_change()
        model, fault = self.model, Fault("crash", -1)
        job = Job(FailingStore(LocalStore(self.folder), fault), self.job.options)
        self.resume(job)
        number, fault.number = job.at + gap, fault.seen + operations
        file = self.path(number) / MANIFEST
        before = file.exists() and file.read_bytes()
        events = journal.read(LocalStore(self.folder)).events_of(number)
        with contextlib.suppress(Crash), warnings.catch_warnings(action="ignore"):
            self.store(job, number, loss)
        if (file.exists() and file.read_bytes()) != before:
            model.put(number, self.version, loss)
            stored = journal.read(LocalStore(self.folder))
            if stored.events_of(number)[-1:] != events[-1:]:
                model.recorded |= model.records(model.counted())
            if run_settings.read(stored).best != model.rule:
                model.adopt(job.options["keep_best"], self.version)
            for old in model.doomed(**job.options)[0]:
                if not (self.path(old) / MANIFEST).exists():
                    del model.steps[old]
        else:
            assert fault.struck
        model.unfinished = self.unfinished_on_disk()
        self.restart()

    @rule(back=BACK, how=st.sampled_from(["flip", "cut", "remove", "manifest"]))
    def damage(self, back, how):
        if (number := self.pick(back, lambda step: step.counts and not step.damage)) is not None:
            shutil.rmtree(backup := self.top / str(number), ignore_errors=True)
            shutil.copytree(self.path(number), backup)
            for file in self.path(number).glob("*.data") if how != "manifest" else ():
                damage(self.path(number), how, file)
            if how == "manifest":
                damage(self.path(number), how)
            self.model.steps[number].damage = "manifest" if how == "manifest" else "data"
            self.after_outside_change()

    @rule(back=BACK)
    def repair(self, back):
        if (number := self.pick(back, lambda step: step.damage)) is not None:
            shutil.copytree(self.top / str(number), self.path(number), dirs_exist_ok=True)
            step = self.model.steps[number]
            step.damage, step.known = None, False
            self.after_outside_change()

    @rule(back=BACK)
    def hide(self, back):
        if (number := self.pick(back, lambda step: step.counts and not step.damage)) is not None:
            (file := self.path(number) / MANIFEST).rename(self.top / f"{number}.manifest")
            file.symlink_to(self.top / "nowhere")
            self.model.steps[number].hidden = True
            self.after_outside_change()

    def reveal(self):
        for number, step in self.model.steps.items():
            if step.hidden:
                (self.top / f"{number}.manifest").replace(self.path(number) / MANIFEST)
                step.hidden = False

    @rule(gaps=st.lists(GAPS, min_size=1, max_size=2), elsewhere=st.booleans())
    def half_copy(self, gaps, elsewhere):
        for gap in gaps:
            number = self.model.top() + gap
            jaxckpt.save(state_of(0), self.top / "copy")
            unfinish(self.top / "copy", "0123456789abcdef" * elsewhere)
            shutil.copytree(self.top / "copy", self.path(number), dirs_exist_ok=True)
            shutil.rmtree(self.top / "copy")
            self.model.unfinished.add(number)
        self.after_outside_change()

    @rule(gap=GAPS, prefix=st.sampled_from(["", "checkpoint_"]))
    def orbax_step(self, gap, prefix):
        number = max([self.model.top(), *self.model.foreign]) + gap
        if not self.path(number).exists():
            for name, data in orbax_files().items():
                self.leave(self.folder / f"{prefix}{number}" / name, data)
            self.model.orbax[number] = ORBAX_VERSION

    @rule(gap=GAPS)
    def step_of_another_library(self, gap):
        self.leave(self.folder / f"checkpoint_{(number := self.model.top() + gap)}")
        self.model.foreign.add(number)

    @rule(gap=st.integers(-2, 3), name=st.sampled_from(["{}/plot.png", "log_{}/events", "{}.txt"]))
    def stray_file(self, gap, name):
        self.leave(self.folder / name.format(max(0, self.job.at + gap)))

    @rule(back=BACK, by_the_run=st.booleans())
    def delete(self, back, by_the_run):
        model = self.model
        if (number := self.pick(back, lambda step: not step.hidden)) is not None:
            if by_the_run:
                self.job.run.delete(number)
                model.recorded |= model.records({number}.intersection(model.counted()))
            else:
                shutil.rmtree(self.path(number))
                self.strays.pop(self.path(number) / "plot.png", None)
            del model.steps[number]
            if by_the_run or number in (self.job.at, self.rival and self.rival.at):
                self.after_outside_change()

    @rule(back=BACK)
    def trim(self, back):
        number = self.pick(back, lambda step: step.counts and not (step.damage or step.trimmed))
        if number is not None:
            jaxckpt.Run(self.folder).trim(number, "!spare")
            self.model.steps[number].trimmed = True

    @rule(back=BACK, loss=LOSSES, is_there=st.booleans())
    def evaluator_reports(self, back, loss, is_there):
        number = self.pick(back) if is_there else max(0, self.job.at - back)
        if number is not None and not getattr(self.model.steps.get(number), "hidden", False):
            jaxckpt.Run(self.folder).report(number, {"loss": loss})
            self.model.report(number, loss)

    @precondition(lambda self: self.job.at in self.model.counted() and self.rival is None)
    @rule(loss=LOSSES)
    def save_again(self, loss):
        self.save(self.job, self.job.at, loss)

    def stored_state(self, number):
        has_spare = number not in self.model.orbax and not self.model.steps[number].trimmed
        return state_of(self.model.version(number)) | ({"spare": 1} if has_spare else {})

    @rule(back=BACK)
    def rewind(self, back):
        model = self.model
        self.reveal()
        if (number := self.pick(back)) is not None and any(n > number for n in model.orbax):
            with pytest.raises(jaxckpt.MismatchError, match="is Orbax's"):
                self.job.run.rewind(number)
        elif number is not None:
            self.job.run.rewind(number)
            model.rewind(number)
        self.after_outside_change()

    def committed_on_disk(self):
        return {int(path.parent.name) for path in self.folder.glob("*/*") if path.name == MANIFEST}

    def unfinished_on_disk(self):
        files = [*self.folder.glob("*/*.data"), *self.folder.glob("*/*.tmp")]
        return {int(file.parent.name) for file in files} - self.committed_on_disk()

    @invariant()
    def keeps_what_it_must(self):
        model = self.model
        assert self.committed_on_disk() == model.steps.keys()
        assert self.unfinished_on_disk() == model.unfinished
        assert {file: file.read_bytes() for file in self.strays} == self.strays
        for number, step in model.steps.items():
            if not step.damage and not step.hidden:
                assert_identical(jaxckpt.restore(self.path(number)), self.stored_state(number))

    @invariant()
    def all_calls_agree(self):
        model, run, best = (
            self.model,
            self.job.run,
            self.job.options["keep_best"] or self.model.rule,
        )
        taken, passed = model.walk(finds_damage=False)
        hidden = [n for n, step in model.steps.items() if step.hidden]
        if taken is OSError:
            for call in (
                lambda: run.steps,
                lambda: run.latest,
                lambda: jaxckpt.restore(self.folder),
            ):
                with pytest.raises(OSError, match="leads nowhere"):
                    call()
            return
        with warning_of(*(f"Step {n} is out of reach" for n in sorted(hidden) * (1 + bool(best)))):
            assert (run.steps, run.latest) == (model.counted(), None if taken == -1 else taken)
            assert run.best == (model.best(best) if best else None)
        if taken != -1 and not (taken in model.steps and model.steps[taken].damage):
            with warning_of(*model.warnings(taken, passed)):
                assert_identical(jaxckpt.restore(self.folder), self.stored_state(taken))

    @invariant()
    def remembers_every_step(self):
        model, expected = self.model, self.model.history()
        gaps = sorted(model.steps.keys() - model.counted() - model.recorded.keys())
        with warning_of(*(f"goes without one step. Step {number} " for number in gaps)):
            curve = self.job.run.history.get("loss", {"step": [], "value": []})
        assert list(curve["step"]) == list(expected)
        np.testing.assert_array_equal(curve["value"], list(expected.values()))

    @precondition(lambda self: self.model.steps or self.model.orbax)
    @rule()
    def verify(self):
        steps = self.model.steps
        if any(step.hidden for step in steps.values()):
            expected = pytest.raises(OSError, match="leads nowhere")
        elif any(step.damage for step in steps.values()) or len(self.model.unfinished) > 1:
            expected = pytest.raises(jaxckpt.CorruptError)
        else:
            expected = contextlib.nullcontext()
        with expected:
            outcome = jaxckpt.verify(self.folder)
            assert outcome.steps == tuple(sorted([*steps, *self.model.orbax]))
            assert all(f"Step {n} is unfinished" in repr(outcome) for n in self.model.unfinished)


TestRun = RunMachine.TestCase
TestRun.settings = settings(max_examples=40, stateful_step_count=25, phases=[Phase.generate])
