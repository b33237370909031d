"""A run's folder and the jobs that work on it. Each deed is done for real, and put in the diary."""

import contextlib
import functools
import shutil
import tempfile
from pathlib import Path

import jaxckpt
from jaxckpt.stores.local import LocalStore
from tests.faults.failing import Crash, FailingStore, Fault
from tests.run import promises, reasons
from tests.run.model import Diary, Rules, Step
from tests.run.promises import attempt, listening, whole_state
from tests.run.states import MANIFEST, damage, state_of, unfinish, write_orbax

ORBAX_WEIGHTS = -7


@functools.cache
def orbax_files():
    with tempfile.TemporaryDirectory() as folder:
        write_orbax(top := Path(folder, "step"), state_of(ORBAX_WEIGHTS))
        return {f.relative_to(top): f.read_bytes() for f in top.rglob("*") if f.is_file()}


class Job:
    """One `Run`, and how far its script has come."""

    def __init__(self, place, options):
        self.options = options
        self.rules = Rules(options["keep_last"], options["keep_every"], options["keep_best"])
        self.announced = []
        self.run = jaxckpt.Run(place, on_save=self.announced.append, **options)
        self.go_on_from(-1)

    def go_on_from(self, number):
        self.last_saved = self.last_called = number
        self.is_overtaken = False

    def is_due(self, number):
        periods = [period for period in (self.options["every"], self.rules.keep_every) if period]
        passed = range(self.last_called + 1, number + 1)
        return any(one % period == 0 for one in passed for period in periods)


class World:
    def __init__(self):
        self.top = Path(tempfile.mkdtemp())
        self.folder = self.top / "run"
        self.folder.mkdir()
        self.diary = Diary()
        self.trainer = self.rival = self.evaluator = self.followed = None
        self.weights = 0
        self.other_metrics = {}
        self.protected = {}
        """The bytes of each file that is not the run's, by its name in the folder."""
        self.debris = set()
        self.backups = {}
        self.last_seen = set()

    def close(self):
        self.stop_evaluator()
        shutil.rmtree(self.top)

    def path(self, number):
        return self.folder / str(number)

    def files_of(self, number):
        files = [*self.path(number).glob("*.data"), *self.path(number).glob("*.tmp")]
        return {file.relative_to(self.folder) for file in files} - self.protected.keys()

    def changes(self):
        """Return the folders in which a file has come, gone or changed since the last call."""
        stats = {file: file.lstat() for file in self.folder.rglob("*")}
        seen = {(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()}
        changed, self.last_seen = seen ^ self.last_seen, seen
        return {file.parent for file, _, _ in changed}

    # Jobs start.

    def restart(self, options=None):
        self.rival = None
        self.trainer = self.start(options or self.trainer.options)

    def start(self, options, place=None):
        for step in self.diary.harmed():
            if step.harm != "flip":
                step.is_harm_known = True
        job = Job(place or self.folder, options)
        self.resume(job)
        return job

    def resume(self, job):
        for _ in range(5):
            outcome, said = attempt(lambda: job.run.resume(state_of(0), allow_extra="spare"))
            promises.resume_gives_the_newest_sound_step(self.diary, outcome, said)
            if not isinstance(outcome, Exception):
                break
            self.follow_advice(job, outcome)
        else:
            raise AssertionError(f"The advice does not help: {outcome!r}")
        job.go_on_from(outcome[1] - 1)
        for step in self.diary.harmed(above=job.last_saved):
            step.is_harm_known = True

    def follow_advice(self, job, error):
        diary = self.diary
        if any(step.harm == "out of reach" for step in diary.harmed()):
            self.bring_within_reach()
        elif isinstance(error, jaxckpt.UnsupportedError):
            for number in diary.unreadable:
                (self.folder / f"checkpoint_{number}").unlink()
                del self.protected[Path(f"checkpoint_{number}")]
            diary.unreadable.clear()
        else:
            assert "rewind(-1)" in str(error)
            self.rewind(job, -1)

    # Jobs save.

    def new_weights(self):
        self.weights += 1
        return self.weights

    def call_save(self, job, number, weights, loss, *, force):
        if number in self.diary.half_copies:  # The user sees to it first.
            with listening():
                jaxckpt.Run(self.folder).delete(number)
            self.release(number)
        metrics = self.other_metrics | ({} if loss is None else {"loss": loss})
        was_due = job.run.save(number, whole_state(weights), metrics=metrics, force=force)
        job.run.wait()
        return was_due

    def save(self, job, number, loss, *, force=False, weights=None, reported=None):
        """`reported` is a score that this job has reported for the step beforehand."""
        diary = self.diary
        weights = weights or self.new_weights()
        outcome, said = attempt(lambda: self.call_save(job, number, weights, loss, force=force))
        if job.is_overtaken:
            assert isinstance(outcome, jaxckpt.MismatchError), f"A second job is let be: {outcome}"
            return
        if isinstance(outcome, jaxckpt.CorruptError) and not diary.where(lambda s: s.is_there):
            assert diary.where(lambda step: step.number > number and step.weights is not None)
            self.follow_advice(job, outcome)  # Every step was deleted, and the history would mix.
            return
        assert not isinstance(outcome, Exception), f"Step {number} is refused: {outcome!r}"
        # It is open whether a new run whose first call is not for step 0 has passed that multiple.
        if job.last_called >= 0 or number == 0:
            assert outcome == (force or job.is_due(number)), f"Step {number} is due: {outcome}"
        job.last_called = number
        if not outcome:
            return
        assert job.announced[-1].step == number
        diary.went_on_from(job.last_saved, surely=True)
        step = diary.saved(number, weights, loss)
        if reported is not None:
            step.was_reported = True
            if loss is None:
                step.score(reported)
        self.expect_silence(job, said)
        gone = self.account_for_save(job, step)
        assert {one.number for one in gone if not one.harm} <= set(job.announced[-1].deleted)
        assert set(job.announced[-1].deleted) <= {one.number for one in gone}
        for one in diary.own():
            one.is_announced = one.is_announced or one.is_sound
        promises.nothing_stays_without_a_reason(diary, job.rules)
        promises.no_debris_is_left(diary, self.folder, self.protected, self.debris)

    def expect_silence(self, job, said):
        diary = self.diary
        own = diary.own()
        has_news = (
            promises.is_anything_wrong(diary)
            or diary.half_copies
            or self.replaces_a_rule(job)
            or (all(step.loss is None for step in own) and job.options.get("every", 1) > 1)
            or any(step.has_diverged for step in own)
            or sum(step.loss is None for step in own) >= 10
        )
        assert has_news or not said, f"Nothing is wrong, yet: {said}"

    def rules_after_a_save(self, job):
        given, stored = job.rules, self.diary.stored
        return Rules(
            None, given.keep_every or stored.keep_every, given.keep_best or stored.keep_best
        )

    def replaces_a_rule(self, job):
        old, new = self.diary.stored, self.rules_after_a_save(job)
        replaces_every = old.keep_every not in (None, new.keep_every)
        return replaces_every or old.keep_best not in (None, new.keep_best)

    def account_for_save(self, job, step):
        """Check and write down what a save has deleted, and return those steps."""
        diary = self.diary
        stored = self.rules_after_a_save(job)
        reasons.pin(diary, diary.stored, stored, step)
        diary.stored = stored
        gone = [one for one in diary.own() if self.has_gone(one)]
        promises.deletions_were_allowed(diary, gone, job.rules, stored)
        for one in gone:
            one.is_there = False
        job.last_saved = step.number
        for other in (self.trainer, self.rival):
            if other not in (None, job):
                other.is_overtaken = True
        return gone

    def has_gone(self, step):
        if step.harm == "lost folder":
            return False
        if step.harm == "lost manifest":
            return not self.files_of(step.number)
        manifest = self.path(step.number) / MANIFEST
        return not (manifest.exists() or manifest.is_symlink())

    def save_without_resuming(self, number):
        job = Job(self.folder, self.trainer.options)
        outcome, _ = attempt(lambda: self.call_save(job, number, 0, 0.0, force=True))
        assert isinstance(outcome, jaxckpt.MismatchError), f"Step {number} is saved: {outcome!r}"

    # Processes are killed.

    def failing_store(self):
        fault = Fault("crash", -1)
        return FailingStore(LocalStore(self.folder), fault), fault

    def killed(self, operations, deed):
        """Do something to a `Run` whose process dies after some operations on the store."""
        store, fault = self.failing_store()
        fault.number = operations
        with contextlib.suppress(Crash), listening():
            deed(jaxckpt.Run(store))

    def kill_save(self, gap, loss, operations):
        diary = self.diary
        if self.is_orbaxs(diary.newest_sound()):
            return  # TensorStore cannot read through a store of the tests.
        self.rival = None
        store, fault = self.failing_store()
        job = self.start(self.trainer.options, store)
        number, weights = job.last_saved + gap, self.new_weights()
        if number < 0 or self.is_orbaxs(number) or self.is_harmed(number):
            self.restart()
            return
        is_rule_in_doubt = self.rules_after_a_save(job) != diary.stored
        before = self.files_of(number)
        fault.number = fault.seen + operations
        with contextlib.suppress(Crash), listening():
            self.call_save(job, number, weights, loss, force=True)
        state, _ = attempt(lambda: jaxckpt.restore(self.path(number)))
        if isinstance(state, dict) and state["step"] == weights:
            diary.went_on_from(job.last_saved, surely=bool(job.announced))
            step = diary.saved(number, weights, loss)
            step.is_announced = bool(job.announced)
            self.account_for_save(job, step)
        else:
            assert fault.struck and not job.announced
            diary.went_on_from(job.last_saved, surely=False)
            self.debris |= self.files_of(number) - before
        self.restart()
        if is_rule_in_doubt:
            # Nothing tells whether the new rule was stored, so the requeued job settles that.
            self.save(self.trainer, self.trainer.last_saved + 1, loss, force=True)

    def is_orbaxs(self, number):
        return number in self.diary.steps and self.diary.steps[number].of_orbax

    def is_harmed(self, number):
        return any(step.number == number for step in self.diary.harmed())

    # Evaluators score steps.

    def report(self, number, loss, run=None):
        with listening():
            (run or jaxckpt.Run(self.folder)).report(number, {"loss": loss})
        self.diary.reported(number, loss)

    def kill_report(self, step, loss, operations):
        self.killed(operations, lambda run: run.report(step.number, {"loss": loss}))
        if promises.losses_in(jaxckpt.Run(self.folder)).get(step.number) in {loss}:
            self.report(step.number, loss)

    def take_next_step(self):
        if self.followed is None:
            self.evaluator = jaxckpt.Run(self.folder)
            self.followed = self.evaluator.follow(timeout=0)
        number, _ = attempt(lambda: next(self.followed, None))
        if isinstance(number, Exception):
            assert promises.is_anything_wrong(self.diary), repr(number)
        if isinstance(number, int):
            self.diary.held = self.diary.steps[number]
            assert self.diary.held.is_there
        else:
            self.stop_evaluator()

    def score_held_step(self, loss):
        diary = self.diary
        held = diary.held
        if diary.steps.get(held.number) is held:
            self.report(held.number, loss, self.evaluator)
            return
        # The weights that it evaluated were rewound or replaced, so the score is nobody's.
        with listening():
            self.evaluator.report(held.number, {"loss": loss})
        diary.has_reported_a_loss = True
        step = diary.steps.setdefault(held.number, Step(held.number, None, is_there=False))
        if step.weights is None:
            step.in_history.add(loss)

    def stop_evaluator(self):
        if self.followed is not None:
            self.followed.close()
        self.evaluator = self.followed = self.diary.held = None

    # The user edits the run.

    def trim(self, step, operations=None):
        if operations is None:
            with listening():
                jaxckpt.Run(self.folder).trim(step.number, "!spare")
            step.is_trimmed = True
        else:
            self.killed(operations, lambda run: run.trim(step.number, "!spare"))
            step.is_trimmed = "spare" not in jaxckpt.restore(self.path(step.number))

    def delete(self, step, operations=None):
        if operations is None:
            with listening():
                self.trainer.run.delete(step.number)
        else:
            self.killed(operations, lambda run: run.delete(step.number))
            if not self.has_gone(step):
                return
        if step.harm or not step.is_announced:
            step.doubt_history()
        step.is_there = False
        self.release(step.number)

    def delete_half_copy(self, number):
        with listening():
            self.trainer.run.delete(number)
        self.release(number)
        assert not self.files_of(number)

    def release(self, number):
        """The user has told the run to remove whatever checkpoint has this number."""
        self.diary.half_copies.discard(number)
        for name in list(self.protected):
            if name.parent.name == str(number) and name.suffix == ".data":
                del self.protected[name]

    def rewind(self, job, number, operations=None):
        diary = self.diary
        if operations is not None:
            with contextlib.suppress(jaxckpt.CheckpointError):
                self.killed(operations, lambda run: run.rewind(number))
        outcome, _ = attempt(lambda: job.run.rewind(number))
        if diary.where(lambda step: step.of_orbax and step.number > number):
            assert isinstance(outcome, jaxckpt.CheckpointError), "It has rewound past Orbax's step"
        elif self.is_harmed(number):
            assert isinstance(outcome, jaxckpt.CheckpointError), "It has rewound to a damaged step"
        elif isinstance(outcome, jaxckpt.MismatchError):
            assert diary.where(lambda step: step.number == number and step.is_trimmed), outcome
            assert diary.where(lambda step: step.number > number and not step.is_trimmed), outcome
        else:
            assert outcome is None, repr(outcome)
            diary.rewound(number)
            for name in list(self.protected):
                if name.parent.name.isdigit() and int(name.parent.name) > number:
                    self.release(int(name.parent.name))
            job.go_on_from(number)

    # Things happen to the folder.

    def harm(self, step, how):
        path = self.path(step.number)
        hurt = list(path.glob("*.data")) if how in ("flip", "cut", "remove") else [path / MANIFEST]
        self.backups[step.number] = {file.name: file.read_bytes() for file in hurt}
        for file in hurt:
            # An incremental run links files, and only this step is to suffer.
            data = file.read_bytes()
            file.unlink()
            if how == "out of reach":
                file.symlink_to(self.top / "nowhere")
            elif not how.startswith("lost"):
                file.write_bytes(data)
                damage(path, how, file)
        if how == "lost folder":
            shutil.rmtree(path)
            self.protected = {n: b for n, b in self.protected.items() if n.parent.name != path.name}
        step.harm = how

    def repair(self, step):
        for name, data in self.backups.pop(step.number).items():
            (self.path(step.number) / name).unlink(missing_ok=True)
            (self.path(step.number) / name).write_bytes(data)
        step.harm, step.is_harm_known, step.may_be_forgotten = None, False, False
        if len(step.in_history) > 1 or step.is_given_up:
            # It may come back with any score of its own, and is then judged by that.
            step.doubt_history()
            shown = promises.losses_in(jaxckpt.Run(self.folder)).get(step.number)
            assert shown in step.in_history
            step.loss, step.is_given_up, step.is_announced = shown, False, False

    def bring_within_reach(self):
        for step in self.diary.harmed():
            if step.harm == "out of reach":
                self.repair(step)

    def move_to_copy(self, without_hidden):
        """`without_hidden` is None, "at the top" as with `cp -r run/*`, or "at every depth"."""
        self.stop_evaluator()
        source = self.folder
        if not any(step.is_sound for step in self.diary.own()):
            without_hidden = None  # No step would be there to tell of the run's rules.
        if self.diary.where(lambda step: step.of_orbax and step.loss is not None):
            without_hidden = None  # A report is never written into Orbax's folder.

        def hidden(folder, names):
            if without_hidden == "at every depth" or (without_hidden and Path(folder) == source):
                return [name for name in names if name.startswith(".")]
            return []

        self.folder = source.with_name(source.name + "c")
        shutil.copytree(source, self.folder, symlinks=True, ignore=hidden)
        shutil.rmtree(source)
        if without_hidden:
            self.diary.lost_hidden_files()
            self.disown_debris()

    def disown_debris(self):
        """Without its record, the remains of a killed save are as good as a half-made copy."""
        self.debris.clear()
        steps = {step.number for step in self.diary.own()}
        for path in self.folder.iterdir():
            if path.name.isdigit() and int(path.name) not in steps:
                for name in self.files_of(int(path.name)):
                    self.protected[name] = (self.folder / name).read_bytes()
                    self.diary.half_copies.add(int(path.name))

    def leave(self, name, data=b"mine"):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(data)
        self.protected[Path(name)] = data

    def begin_copy(self, number, machine):
        jaxckpt.save(state_of(0), source := self.top / "source")
        unfinish(source, machine)
        for file in source.iterdir():
            self.leave(Path(str(number), file.name), file.read_bytes())
        shutil.rmtree(source)
        self.diary.half_copies.add(number)

    def add_orbax_step(self, number, prefix):
        for name, data in orbax_files().items():
            self.leave(Path(f"{prefix}{number}", name), data)
        self.diary.steps[number] = Step(number, ORBAX_WEIGHTS, of_orbax=True)
