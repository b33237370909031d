"""Whatever happens to either tier, in whatever order, a resume gives the newest step that counts.

This file draws what happens. `world` does it and checks it, on the disks of `disks`, and `model`
says what is right. After each event, a job resumes on every host. A failure prints its story. Set
JAXCKPT_TIERS_SEED for other ones.
"""

import os
import random

import pytest

from tests.run.promises import attempt
from tests.run.states import state_of
from tests.run.tiers.model import Counts
from tests.run.tiers.world import Job, World

SEED = os.environ.get("JAXCKPT_TIERS_SEED", "0")


class Story:
    """Each method in `EVENTS` is one thing that can happen. `job` is the trainer."""

    def __init__(self, chance):
        self.chance = chance
        options = {
            "every": chance.choice([2, 3, 5, 100]),
            "local_every": chance.choice([1, 1, 1, 2]),
            "keep_last": chance.choice([None, None, 1, 2, 3]),
            "incremental": chance.choice([False, True]),
        }
        self.world = World(options)
        self.diary = self.world.diary
        self.host = self.world.hosts[0]

    @property
    def job(self):
        """The trainer. If it has ended, it is started again where it was."""
        return self.world.jobs[-1] if self.world.jobs else self.world.launch(self.host)

    def happens(self, probability):
        return self.chance.random() < probability

    def take_step(self, job, *, force=False):
        gap = 0 if self.happens(0.15) else 1
        self.world.save(job, gap, force=force or self.happens(0.15))

    def doom(self, most):
        """Let the process die at one of its next changes to a file or a folder."""
        disks = self.world.disks
        disks.crashes_at = disks.changes + self.chance.randint(0, most)

    def check(self):
        self.world.check_durable([], surely=True)
        self.world.check_hosts()
        for host in self.world.hosts:
            self.world.start(host)

    # Jobs train, and end.

    def train(self):
        for _ in range(self.chance.randint(1, 4)):
            self.take_step(self.job)

    def come_back_elsewhere(self):
        self.world.kill()
        self.host = self.chance.choice(self.world.hosts)
        if self.happens(0.8):
            self.train()

    def train_without_a_local_tier(self):
        self.world.kill()
        job = self.world.launch(None)
        if self.happens(0.3):
            self.doom(20)
        self.take_step(job, force=self.happens(0.8))
        self.world.kill()

    def crash_while_training(self):
        if self.happens(0.5):  # The first save of a job has the most to do.
            self.world.kill()
        job = self.job
        self.doom(self.chance.choice([8, 25, 50]))
        while self.world.jobs:
            self.take_step(job, force=self.happens(0.4))

    def end_block(self):
        job = self.job
        if self.happens(0.4):
            self.doom(30)
        self.world.end_block(job)

    def sigterm(self):
        self.world.save(self.job, 1, is_last=True)

    def second_job(self):
        world = self.world
        first = self.job
        second = world.launch(self.chance.choice([None, *world.hosts]))
        if self.happens(0.3):
            self.take_step(first)
        loser = first
        if second.is_overtaken:
            loser = second
        else:
            self.take_step(second, force=second.host is None)
            while not second.has_saved:
                self.take_step(second)
            world.uncounted = world.local_steps(first.host)
        while loser in world.jobs:
            self.take_step(loser, force=self.happens(0.3))
            self.check()
        if first not in world.jobs:
            self.host = second.host or self.host
        if second.host is None and second in world.jobs:
            world.kill()

    def script_forgets_to_resume(self):
        newest = self.diary.right_resumes(self.host)[-1]
        if newest is not None:
            self.world.save_without_resuming(self.host, newest.step - self.chance.randint(0, 1))

    # The bucket and the disks fail.

    def slow_bucket(self):
        world = self.world
        job = self.job
        if job.is_failing_locally:
            return
        world.is_bucket_slow = True
        for _ in range(self.chance.randint(1, 5)):
            self.take_step(job, force=len(job.uploads) < 2 and self.happens(0.5))
        ending = self.chance.choice(["kill", "kill", "sigterm", "none"])
        if ending == "kill":
            world.kill()
        elif ending == "sigterm":
            self.sigterm()
        else:
            world.let_uploads_end(job)

    def outage(self):
        world = self.world
        with world.disks.bucket_away(True):
            outcome, _ = attempt(lambda: Job(world.folder, self.host, {}).run.resume(state_of(0)))
        assert isinstance(outcome, OSError), f"A resume without the bucket gives {outcome!r}"
        job = self.job
        while not job.has_saved or job.is_failing_locally or job.may_owe_a_save:
            self.take_step(job)
        world.call(job, job.run.wait)
        job.said.clear()
        world.is_bucket_away = True
        saves_before = len(self.diary.history)
        self.take_step(job, force=True)
        self.train()
        failed = [save for save in self.diary.history[saves_before:] if save.is_due]
        ending = self.chance.choice(["kill", "wait", "end in it", "end after it"])
        world.is_bucket_away = ending == "end in it"
        if ending == "kill":
            world.kill()
        elif ending == "wait":
            assert isinstance(world.call(job, job.run.wait), OSError), "wait hides a failure"
            assert sum("upload has failed" in text for text in job.said) == len(failed)
        else:
            world.end_block(job)
        world.is_bucket_away = False

    def full_local_disk(self):
        world = self.world
        job = self.job
        world.call(job, job.run.wait)
        job.said.clear()
        was_failing = job.is_failing_locally
        world.disks.is_local_full = True
        self.train()
        world.disks.is_local_full = False
        assert world.call(job, job.run.wait) is None
        warnings = [text for text in job.said if "No space left" in text]
        assert len(warnings) == (1 if job.is_failing_locally and not was_failing else 0)

    def newest_local_step_is_away_for_a_while(self):
        """On many hosts, that is so while any one is away. It must not undo what came since."""
        world = self.world
        self.train()
        newest = self.job.newest_local
        world.kill()
        if newest is not None and newest.is_whole():
            with world.out_of_sight(newest):
                job = self.job
                self.take_step(job)
                world.kill()
            if job.newest_local is not None and job.newest_local.is_whole():
                world.harm(job.newest_local, ".data", "flip")

    def wipe_a_host(self):
        self.world.wipe(self.chance.choice([self.host, *self.world.hosts]))

    def damage_a_local_step(self):
        saves = [save for save in self.diary.history if save.counts is not Counts.NO]
        saves = [save for save in saves if save.is_whole()]
        if saves:
            suffix = self.chance.choice([".data", ".data", ".part"])
            how = self.chance.choice(["flip", "cut", "remove"])
            self.world.harm(self.chance.choice(saves[-2:]), suffix, how)

    # The user edits the run.

    def editor(self):
        """Return the trainer, or a script of the user's on any host or on none."""
        if self.happens(0.5):
            return self.job
        self.world.kill()
        return Job(self.world.folder, self.chance.choice([None, *self.world.hosts]), {})

    def rewind(self):
        world = self.world
        steps = [*sorted(self.diary.durable)[-3:], self.chance.randint(-1, self.job.step)]
        step = self.chance.choice(steps)
        job = self.editor()
        if step in self.diary.durable and self.happens(0.3):
            self.doom(15)
            world.rewind(job, step)
            world.kill()
            self.check()
            job = Job(world.folder, None, {})
        world.rewind(job, step)

    def delete(self):
        if len(self.diary.durable) > 1:
            job = self.editor()
            is_doomed = self.happens(0.3)
            if is_doomed:
                self.doom(12)
            self.world.delete(job, self.chance.choice(sorted(self.diary.durable)[-2:]))
            if is_doomed:
                self.world.kill()

    def delete_the_step_that_was_just_saved(self):
        world = self.world
        job = self.job
        self.take_step(job, force=True)
        if self.happens(0.6):
            world.is_bucket_slow = not job.is_failing_locally
            world.save(job, 0, force=self.happens(0.3))
            if self.happens(0.5):
                world.kill()
            else:
                world.let_uploads_end(job)
        job = self.job
        if len(self.diary.durable) > 1:
            world.delete(job, max(self.diary.durable))
            if self.happens(0.5):
                world.end_block(self.job)
            else:
                world.save(self.job, self.chance.randint(0, 1))

    def edit_under_a_living_job(self):
        """Its local steps from before do not count. Those from its next durable one on do."""
        world = self.world
        job = self.job
        while not job.has_saved:
            self.take_step(job)
        deletes_folder = self.happens(0.5)
        if deletes_folder:
            world.delete_folder()
        else:
            step = self.chance.choice([-1, *self.diary.durable])
            world.rewind(Job(world.folder, None, {}), step)
        job.is_cut_off = True
        for _ in range(self.chance.randint(0, 3)):
            world.save(job, 1, force=self.happens(0.4))
        if job.is_cut_off:
            world.kill()
            if deletes_folder:
                world.disown_local_steps()

    def remove_durable_steps_by_hand(self):
        self.take_step(self.job, force=True)
        self.world.kill()
        self.world.remove_durable_steps(self.host)

    def delete_the_folder(self):
        self.world.kill()
        self.world.delete_folder()
        self.world.disown_local_steps()

    def go_on_in_a_copy(self):
        self.world.kill()
        self.world.move_to_copy()
        self.world.disown_local_steps()


EVENTS = {
    Story.train: 8,
    Story.come_back_elsewhere: 8,
    Story.train_without_a_local_tier: 2,
    Story.crash_while_training: 8,
    Story.end_block: 3,
    Story.sigterm: 1,
    Story.second_job: 3,
    Story.script_forgets_to_resume: 1,
    Story.slow_bucket: 5,
    Story.outage: 3,
    Story.full_local_disk: 3,
    Story.newest_local_step_is_away_for_a_while: 2,
    Story.wipe_a_host: 2,
    Story.damage_a_local_step: 4,
    Story.rewind: 4,
    Story.delete: 3,
    Story.delete_the_step_that_was_just_saved: 2,
    Story.edit_under_a_living_job: 2,
    Story.remove_durable_steps_by_hand: 1,
    Story.delete_the_folder: 1,
    Story.go_on_in_a_copy: 1,
}
"""How often each is drawn, beside the others."""


def tell(number, length):
    chance = random.Random(f"{SEED} {number}")
    story = Story(chance)
    print(story.world.options)
    try:
        for event in chance.choices(list(EVENTS), list(EVENTS.values()), k=length):
            print(event.__name__)
            event(story)
            story.check()
    finally:
        story.world.close()


@pytest.mark.parametrize("number", range(30))
@pytest.mark.sampled(4)
def test_a_run_with_a_local_tier_keeps_its_promises(number):
    tell(number, length=30)
