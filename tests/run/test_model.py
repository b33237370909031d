"""Whatever happens to a run's folder, in whatever order, the run keeps its promises.

This file draws what happens. `world` does it, `model` is the user's diary of it, and `promises`
and `reasons` say what must hold.
"""

import math

import pytest
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import jaxckpt
from tests.run import promises
from tests.run.states import ELSEWHERE
from tests.run.world import World

SCORES = st.sampled_from([1.0, 0.0, 2.0, 3.0, 4.0, 5.0, math.nan, math.nan, math.inf])
LOSSES = st.none() | SCORES
GAPS = st.integers(1, 3)
SAVES = st.lists(st.tuples(GAPS, SCORES), min_size=1, max_size=4)
THEN = st.lists(st.tuples(GAPS, SCORES), max_size=2)
BACK = st.sampled_from([0, 0, 1, 2, 3, 5])
REPORTS = st.lists(st.tuples(BACK, SCORES), max_size=3)
KILLS = st.none() | st.integers(0, 30)
# Half of them aim at the time between a save's first byte and its commit.
KILLS_OF_A_SAVE = st.integers(10, 22) | st.integers(0, 60)
OPTIONS = st.fixed_dictionaries(
    {
        "every": st.sampled_from([1, 1, 2, 3]),
        "keep_last": st.sampled_from([1, 2, 3, None]),
        "keep_every": st.sampled_from([None, None, 4, 7]),
        "keep_best": st.sampled_from([("loss", "min", 1), ("loss", "max", 2), None]),
        "compress": st.booleans(),
        "incremental": st.booleans(),
    }
)
HARMS = ["flip", "cut", "remove", "manifest", "lost manifest", "lost folder", "out of reach"]


class RunMachine(RuleBasedStateMachine):
    """Many rules end with some training, since only a save shows what a run makes of them."""

    def __init__(self):
        super().__init__()
        self.world = World()
        self.diary = self.world.diary

    def teardown(self):
        self.world.close()

    def pick(self, back, wanted=lambda step: step.is_sound):
        found = [step for step in reversed(self.diary.own()) if wanted(step)]
        return found[back % len(found)] if found else None

    def go_on(self, saves, job=None):
        job = job or self.world.trainer
        for gap, loss in saves:
            number = job.last_called + gap
            if job.is_due(number):
                self.every_promise_holds()
            self.world.save(
                job, number, loss if self.saves_scores else None, force=job.is_overtaken
            )
            if job.is_overtaken:
                self.world.save(job, self.diary.highest() + 1, None, force=True)
                self.world.resume(job)

    def evaluate(self, scores):
        for back, loss in scores:
            if step := self.pick(back, lambda step: step.harm in (None, "flip", "cut", "remove")):
                self.world.report(step.number, loss)

    def carry_on(self, saves, *, restarts=True):
        """A job that outlives a change has the folder to itself, and still has its last step."""
        world = self.world
        last = self.diary.steps.get(world.trainer.last_saved)
        if restarts or world.rival or world.trainer.is_overtaken or not (last and last.is_sound):
            world.restart()
        self.go_on(saves)

    @initialize(
        options=OPTIONS,
        saves_scores=st.booleans(),
        asks_the_trainer=st.booleans(),
        placeholder=st.booleans(),
        saves=THEN,
    )
    def begin(self, options, saves_scores, asks_the_trainer, placeholder, saves):
        self.asks_the_trainer = asks_the_trainer
        self.saves_scores = saves_scores
        if placeholder:
            self.world.other_metrics = {"best_so_far": math.inf}
        self.world.restart(options)
        self.go_on(saves)

    @rule(saves=SAVES)
    def train(self, saves):
        self.go_on(saves)

    @rule(loss=st.sampled_from([math.nan, math.inf]))
    def diverge(self, loss):
        job = self.world.trainer
        if not job.is_overtaken:
            for one in [1.0] + [loss] * (job.rules.keep_last or 1):
                self.world.save(job, job.last_called + 1, one, force=True)

    @rule(options=OPTIONS, saves=THEN)
    def restart_with_other_options(self, options, saves):
        self.world.restart(options)
        self.go_on(saves)

    @rule(keep_last=st.integers(1, 2), saves=SAVES)
    def restart_with_fewer_options(self, keep_last, saves):
        fewer = {"keep_last": keep_last, "keep_every": None, "keep_best": None}
        self.world.restart(self.world.trainer.options | fewer)
        self.go_on(saves)

    @rule(score=SCORES, loss=LOSSES, same_weights=st.booleans())
    def score_and_save_again(self, score, loss, same_weights):
        job = self.world.trainer
        if job.last_saved != job.last_called:
            self.world.save(job, job.last_called + 1, None, force=True)
        step = self.pick(0)
        if step and step.number == job.last_saved == job.last_called:
            self.world.report(step.number, score)
            weights = step.weights if same_weights and not step.is_trimmed else None
            self.world.save(job, step.number, loss, force=True, weights=weights)

    @rule(back=st.integers(0, 2))
    def script_forgets_to_resume(self, back):
        step = self.pick(0)
        if step and step.number >= back and not self.world.is_orbaxs(step.number - back):
            self.world.save_without_resuming(step.number - back)

    @rule(options=OPTIONS, saves=THEN, first_jobs_saves=THEN)
    def second_job(self, options, saves, first_jobs_saves):
        if self.world.rival is None:
            self.world.rival = self.world.start(options)
        self.go_on(saves, self.world.rival)
        self.go_on(first_jobs_saves)

    @rule(gap=st.integers(0, 3), loss=SCORES, operations=KILLS_OF_A_SAVE, saves=SAVES)
    def kill_save(self, gap, loss, operations, saves):
        self.world.kill_save(gap, loss if self.saves_scores else None, operations)
        self.go_on(saves)

    @rule(scores=REPORTS, saves=THEN)
    def evaluator_reports_out_of_order(self, scores, saves):
        self.evaluate(scores)
        self.go_on(saves)

    @rule(back=st.integers(0, 6), loss=SCORES)
    def evaluator_reports_any_number(self, back, loss):
        number = max(0, self.world.trainer.last_saved - back)
        if not self.world.is_harmed(number):
            self.world.report(number, loss)

    @rule(back=BACK, loss=SCORES, operations=st.integers(0, 20))
    def kill_report(self, back, loss, operations):
        if step := self.pick(back):
            self.world.kill_report(step, loss, operations)

    @rule(loss=SCORES, saves=SAVES)
    def evaluator_follows(self, loss, saves):
        held = self.diary.held
        if held and not self.world.is_harmed(held.number):
            self.world.score_held_step(loss)
        self.world.take_next_step()
        self.go_on(saves)

    @precondition(lambda self: not self.world.trainer.is_overtaken)
    @rule(gap=GAPS, score=SCORES, loss=LOSSES, by_the_trainer=st.booleans())
    def report_and_then_save(self, gap, score, loss, by_the_trainer):
        world, job = self.world, self.world.trainer
        number = job.last_called + gap
        if not world.is_harmed(number):
            world.report(number, score, job.run if by_the_trainer else None)
            world.save(job, number, loss, force=True, reported=score if by_the_trainer else None)

    @rule(back=BACK, operations=KILLS)
    def trim(self, back, operations):
        if step := self.pick(back, lambda step: step.is_sound and not step.is_trimmed):
            self.world.trim(step, operations)

    @rule(back=BACK, operations=KILLS, restarts=st.booleans(), saves=THEN)
    def delete(self, back, operations, restarts, saves):
        self.world.bring_within_reach()
        newest = self.diary.newest_sound()
        step = self.pick(back, lambda step: not step.may_be_forgotten)
        if step and (step.harm != "lost folder" or step.number == self.diary.highest() > newest):
            self.world.delete(step, None if step.harm else operations)
        self.carry_on(saves, restarts=restarts)

    @rule(back=BACK, operations=KILLS, restarts=st.booleans(), saves=THEN)
    def rewind(self, back, operations, restarts, saves):
        world = self.world
        world.bring_within_reach()
        step = self.pick(
            back, lambda step: not step.may_be_forgotten and step.harm != "lost folder"
        )
        world.rewind(world.trainer, step.number if step else -1, operations)
        world.rival = None
        self.carry_on(saves, restarts=restarts)

    @rule(back=BACK, how=st.sampled_from(HARMS), restarts=st.booleans(), saves=THEN)
    def harm(self, back, how, restarts, saves):
        if step := self.pick(back, lambda step: step.is_sound and step.is_announced):
            self.world.harm(step, how)
            self.every_promise_holds()
            self.carry_on(saves, restarts=restarts)

    @rule(saves=THEN)
    def remove_every_step(self, saves):
        if all(step.is_sound and step.is_announced for step in self.diary.own()):
            for step in self.diary.own():
                self.world.harm(step, "lost folder")
            self.carry_on(saves)

    @rule(back=BACK, saves=THEN)
    def repair(self, back, saves):
        if step := self.pick(back, lambda step: step.harm not in (None, "lost folder")):
            self.world.repair(step)
            self.carry_on(saves)

    @rule(
        without_hidden=st.sampled_from(["at the top", "at every depth", None]),
        scores=REPORTS,
        forgets=st.booleans(),
        saves=THEN,
    )
    def go_on_in_a_copy(self, without_hidden, scores, forgets, saves):
        self.evaluate(scores)
        self.world.move_to_copy(without_hidden)
        fewer = {"keep_last": 1, "keep_every": None, "keep_best": None} if forgets else {}
        self.world.restart(self.world.trainer.options | fewer)
        self.go_on(saves)

    @rule(
        gaps=st.lists(GAPS, min_size=1, max_size=2),
        machine=st.sampled_from([None, ELSEWHERE]),
        restarts=st.booleans(),
        saves=THEN,
    )
    def half_copy(self, gaps, machine, restarts, saves):
        for gap in gaps:
            number = self.diary.highest() + gap
            if not self.world.files_of(number):
                self.world.begin_copy(number, machine)
        self.carry_on(saves, restarts=restarts)

    @precondition(lambda self: self.diary.half_copies)
    @rule()
    def delete_half_copy(self):
        self.world.delete_half_copy(min(self.diary.half_copies))

    @rule(gap=GAPS, prefix=st.sampled_from(["", "checkpoint_"]))
    def orbax_step(self, gap, prefix):
        number = max([self.diary.highest(), *self.diary.steps, *self.diary.unreadable]) + gap
        if not self.world.path(number).exists():
            self.world.add_orbax_step(number, prefix)
            self.world.restart()

    @rule(gap=GAPS)
    def step_of_another_library(self, gap):
        number = self.diary.highest() + gap
        self.world.leave(f"checkpoint_{number}")
        self.diary.unreadable.add(number)
        self.world.restart()

    @rule(gap=st.integers(-2, 3), name=st.sampled_from(["{}/plot.png", "log_{}/events", "{}.txt"]))
    def stray_file(self, gap, name):
        self.world.leave(name.format(max(0, self.world.trainer.last_saved + gap)))

    @rule()
    def verify(self):
        promises.verify_finds_the_harm(self.diary, self.world.folder)

    @invariant()
    def every_promise_holds(self):
        diary, folder, job = self.diary, self.world.folder, self.world.trainer
        changed = self.world.changes()
        if not changed:
            return
        # Asking the trainer's own `Run` may freshen what it knows, and so hide a fault.
        run = job.run if self.asks_the_trainer else jaxckpt.Run(folder, **job.options)
        for name, data in self.world.protected.items():
            assert (folder / name).exists(), f"{name} is not the run's, and is gone"
            assert (folder / name).read_bytes() == data
        promises.steps_restore_to_what_was_saved(diary, folder, changed)
        promises.restore_gives_the_newest_sound_step(diary, folder)
        promises.listing_is_true(diary, run, job.rules.keep_best or diary.stored.keep_best)
        promises.history_is_the_present_line(diary, run)


def explore(seeds, events):
    """Draw four stories from each seed. Further ones would mostly be variants of those."""
    # Shrinking a story takes minutes.
    limits = settings(max_examples=4, stateful_step_count=events, phases=[Phase.generate])
    for number in seeds:
        run_state_machine_as_test(seed(number)(lambda: RunMachine()), settings=limits)


@pytest.mark.parametrize("number", range(7))
@pytest.mark.sampled(1)
def test_run_keeps_its_promises(number):
    explore(seeds=[number], events=20)


@pytest.mark.system
def test_run_keeps_its_promises_in_longer_stories():
    explore(seeds=range(100, 116), events=40)
