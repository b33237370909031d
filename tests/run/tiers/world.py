"""A run, three hosts and the jobs on them. Each deed is done for real, and held to the diary.

A host is a local folder. While a job runs on one, the other two are away.
"""

import contextlib
import itertools
import shutil
import signal
import tempfile
from pathlib import Path

import jaxckpt
from jaxckpt.runtime.save_queue import wait_for_saves
from tests.faults.failing import Crash
from tests.run.promises import attempt, listening
from tests.run.states import MANIFEST, content, damage, state_of
from tests.run.tiers.disks import Disks
from tests.run.tiers.model import Counts, Diary, Save
from tests.trees import assert_identical


class Job:
    """One `Run`, and how far its script has come.

    Attributes:
        start: The save that it has resumed or rewound to.
        newest_local: The newest local copy that it has written or resumed from.
        uploads: The saves that it has queued for the durable tier, and that have not got there.
        doubtful: Those that it may have queued too, though they are damaged or may not count.
        is_cut_off: Whether another has rewound or deleted the run since its last upload.
        must_finish: Whether it had saved before a deletion made it begin anew.
        said: Its warnings.
    """

    def __init__(self, folder, host, options):
        self.host = host
        self.run = jaxckpt.Run(folder, local=host, **options)
        self.said = []
        self.must_finish = False
        self.go_on_from(None, is_local=False)

    def go_on_from(self, save, *, is_local):
        self.start = save
        self.step = 0 if save is None else save.step
        self.newest_local = save if is_local else None
        self.uploads = []
        self.doubtful = []
        self.has_saved = False
        self.is_overtaken = False
        self.is_cut_off = False
        self.is_failing_locally = False
        self.may_owe_a_save = False


class World:
    def __init__(self, options):
        self.options = options
        self.top = Path(tempfile.mkdtemp()).resolve()
        self.folder = self.top / "bucket" / "run"
        self.hosts = [self.top / "hosts" / name for name in "abc"]
        self.disks = Disks(self.top / "bucket", self.top / "hosts")
        self.diary = Diary(options["keep_last"])
        self.saves = {}
        """Every save that was ever made, by its weights."""
        self.jobs = []
        self.is_bucket_away = False
        self.is_bucket_slow = False
        self.foreign = {}
        """What the hosts hold of other runs."""
        self.uncounted = set()
        """The local steps that an overtaken job has, beside those of the job that goes on."""
        self._weights = itertools.count(1)
        self._restored = {}

    def close(self):
        try:
            self.kill()
        finally:
            self.disks.close()
            shutil.rmtree(self.top)

    # Looking at the disks.

    def local_steps(self, host):
        return set() if host is None else set(host.glob("*/*")) - self.foreign.keys()

    def stored(self):
        """Return the save in each durable step. All of them must restore."""
        found = {}
        for manifest in self.folder.glob(f"*/{MANIFEST}"):
            files = frozenset(content(manifest.parent).items())
            if files not in self._restored:
                self._restored[files] = self.save_in(jaxckpt.restore(manifest.parent))
            found[int(manifest.parent.name)] = self._restored[files]
        return found

    def save_in(self, state):
        assert_identical(state, state_of(state["step"]))
        return self.saves[state["step"]]

    def check_durable(self, uploads, *, surely, doubtful=()):
        """Check that some uploads, and the rules, have made the only changes to durable steps."""
        diary = self.diary
        found = self.stored()
        arrived = {*uploads, *doubtful} & set(found.values())
        if surely:
            arrived.update(uploads)
        expected = diary.kept_after([save for save in diary.history if save in arrived])
        if surely:
            assert found == expected, "The durable steps are not those that were saved and kept"
        else:
            assert expected.items() <= found.items(), "A durable step is lost"
            assert set(found.values()) <= {*diary.durable.values(), *arrived}
        diary.void(save for save in diary.history if save.step in diary.durable.keys() - found)
        diary.durable = found

    def check_hosts(self):
        for host in self.hosts:
            for path in host.rglob("*"):
                assert not path.stat().st_mode & 0o077, f"Others can get at {path}"
        for path, data in self.foreign.items():
            assert path.exists() and (path.is_file() and path.read_bytes()) == data, path

    # Jobs start and die.

    def start(self, host):
        """Return a new job that has resumed, and check what it has got."""
        diary = self.diary
        disks = self.disks
        job = Job(self.folder, host, self.options)
        changes = disks.changes
        disks.has_read_bucket = False
        with listening() as said:
            state, first_step = job.run.resume(state_of(0))
        assert disks.changes == changes, "A resume has changed something"
        save = self.save_in(state) if first_step else None
        right = diary.right_resumes(host)
        assert save in right, f"A resume on {host} gives {save}, and not {right}"
        assert save is None or first_step == save.step + 1
        if save is not None and save.is_usable_on(host) and save.counts is Counts.YES:
            assert not disks.has_read_bucket, "The bucket is read for a step that is local"
        for later in diary.after(save):
            is_marked = any(file.with_name("whole").exists() for file in later.files)
            if later.host == host and later.is_harmed and later.counts is Counts.YES and is_marked:
                assert f"step {later.step} " in " ".join(said), f"{later} is passed over in silence"
        job.go_on_from(save, is_local=not disks.has_read_bucket)
        return job

    def launch(self, host):
        self.jobs.append(self.start(host))
        return self.jobs[-1]

    def kill(self):
        """End every job, with whatever it has in the background."""
        self.disks.has_crashed = True
        self.disks.uploads_go.set()
        for job in self.jobs:
            for _ in range(3):  # Each tier may have a failure to tell of.
                with contextlib.suppress(Crash, OSError, jaxckpt.MismatchError), listening():
                    job.run.wait()
        self.disks.has_crashed = False
        self.disks.crashes_at = None
        self.is_bucket_slow = False
        self.jobs = []

    def call(self, job, deed):
        """Return what a deed returns or raises, once all that can end in the background has."""
        disks = self.disks
        with disks.bucket_away(self.is_bucket_away), listening() as said:
            try:
                outcome = deed()
            except (Crash, OSError, SystemExit, jaxckpt.CheckpointError) as error:
                outcome = error
            if job.host is not None:
                wait_for_saves(str(job.host))
            if disks.has_crashed or not self.is_bucket_slow:
                disks.uploads_go.set()
                wait_for_saves(str(self.folder))
        job.said += said
        return outcome

    # Jobs save.

    def save(self, job, gap, *, force=False, is_last=False):
        """Take a step, or with a `gap` of 0 the same again. `is_last` sends SIGTERM first."""
        step = max(1, job.step + gap)
        force = force or job.may_owe_a_save
        is_due = force or is_last or step % self.options["every"] == 0
        is_saved = is_due or (job.host is not None and step % self.options["local_every"] == 0)
        if self.is_bucket_slow and is_due and len(job.uploads + job.doubtful) >= 2 and not is_last:
            self.let_uploads_end(job)  # A third would wait.
        save = Save(step, next(self._weights), job.host, is_due)
        self.saves[save.weights] = save
        older = job.newest_local if job.newest_local and job.newest_local.is_whole() else None
        before = self.local_steps(job.host)
        cut = []
        if not job.has_saved and job.newest_local is not None:
            cut = self.diary.cut_uploads(job.host, job.newest_local)
        whole_cut = [one for one in cut if one.counts is Counts.YES and one.is_whole()]

        def call_save():
            # Uploads wait for the local save, so that the order of the changes is always the same.
            self.disks.uploads_go.clear()
            return job.run.save(step, state_of(save.weights), force=force)

        def call_save_after_sigterm():
            with job.run:
                signal.raise_signal(signal.SIGTERM)
                self.disks.uploads_go.set()
                job.run.save(step, state_of(save.weights))

        outcome = self.call(job, call_save_after_sigterm if is_last else call_save)
        job.step = step
        print(" ", save, "->", repr(outcome), "and a crash" if self.disks.has_crashed else "")
        self._note_copy(save, self.local_steps(job.host) - before)
        if job.is_overtaken:
            self._check_overtaken(job, save, outcome)
            return
        has_crashed = self.disks.has_crashed
        if is_last and not has_crashed:
            assert isinstance(outcome, SystemExit) and outcome.code == 143, repr(outcome)
        elif not has_crashed:
            assert outcome is is_saved, f"{save} is answered with {outcome!r}"
        if not is_saved:
            return

        assert older is None or older.is_whole(), f"{older} has gone before a newer was safe"
        if not job.has_saved:
            self._begin(job, surely=not has_crashed or bool(save.files))
            job.uploads = whole_cut
            job.doubtful = [one for one in cut if one not in whole_cut]
        self.diary.history.append(save)
        if is_due:
            job.uploads.append(save)
            job.is_cut_off = False
        if job.is_cut_off:
            save.counts = Counts.MAYBE
        if has_crashed:
            self.check_durable(job.uploads, surely=False, doubtful=job.doubtful)
            if not job.has_saved and self.diary.is_durable(save):
                self._begin(job, surely=True)
            self.kill()
            return
        if not self.is_bucket_slow or is_last:
            self._account_for_uploads(job)
        if job.host is not None:
            self._account_for_local_save(job, save)
        if is_last:
            self.kill()

    def _note_copy(self, save, new_folders):
        for folder in new_folders:
            parts = list(folder.glob("*.part"))
            if parts:
                save.files = {file: file.read_bytes() for file in (*parts, *folder.glob("*.data"))}

    def _begin(self, job, *, surely):
        """A job's first save passes over all that came after its start."""
        diary = self.diary
        passed = diary.history if job.newest_local is None else diary.after(job.start)
        diary.void(passed, surely=surely)
        if surely:
            job.has_saved = True
            self.uncounted = set()
            for other in self.jobs:
                if other is not job:
                    other.is_overtaken = True

    def _account_for_uploads(self, job):
        uploads = [] if self.is_bucket_away else job.uploads
        self.check_durable(uploads, surely=True, doubtful=job.doubtful)
        if uploads:
            for other in self.jobs:
                if other is not job:
                    other.is_overtaken = True
        job.may_owe_a_save = bool(job.doubtful)
        job.uploads = []
        job.doubtful = []

    def _account_for_local_save(self, job, save):
        job.is_failing_locally = self.disks.is_local_full
        if not job.is_failing_locally:
            assert save.is_whole(), f"{save} is not saved locally"
            job.newest_local = save
        uploading = {file.parent for one in job.uploads + job.doubtful for file in one.files}
        held = self.local_steps(job.host) - uploading - self.uncounted
        assert len(held) <= 2, f"{job.host} holds {sorted(held)}"

    def _check_overtaken(self, job, save, outcome):
        """It may write to its own disk, but must not get a step into the run."""
        self.uncounted |= {file.parent for file in save.files}
        if save.is_due and not isinstance(outcome, Exception):
            outcome = self.call(job, job.run.wait)
            assert isinstance(outcome, Exception), "A second job is let be"
        self.check_durable([], surely=True)
        if isinstance(outcome, Exception):
            assert isinstance(outcome, jaxckpt.MismatchError), repr(outcome)
            self.jobs.remove(job)

    def let_uploads_end(self, job):
        self.is_bucket_slow = False
        self.disks.uploads_go.set()
        assert self.call(job, job.run.wait) is None
        self._account_for_uploads(job)

    def end_block(self, job):
        """Leave a `with` block normally."""
        diary = self.diary
        newest = job.newest_local
        if job.must_finish and not job.has_saved:
            self.disks.crashes_at = None
            if any(save is not newest for save in diary.cut_uploads(job.host, newest)):
                self.save(job, 1)  # This queues those, so that only the newest is left to do.
                newest = job.newest_local
            job.has_saved = True
        is_owed = job.has_saved and newest in diary.after(diary.newest_durable())
        uploads = [newest] if is_owed and newest.counts is not Counts.NO else []
        is_sound = all(save.is_whole() and save.counts is Counts.YES for save in uploads)
        before = self.local_steps(job.host)

        def leave():
            with job.run:
                pass

        outcome = self.call(job, leave)
        if self.disks.has_crashed:
            self.check_durable(uploads, surely=False)
            if job.has_saved and all(map(diary.is_durable, uploads)):
                diary.void(diary.history, surely=False)
        elif self.is_bucket_away and uploads:
            assert isinstance(outcome, OSError), f"A failed upload ends in {outcome!r}"
            assert before <= self.local_steps(job.host)
        else:
            assert outcome is None, repr(outcome)
            self.check_durable(uploads if is_sound else [], surely=True, doubtful=uploads)
            if not all(map(diary.is_durable, uploads)):
                assert f"Step {newest.step} is not durable" in " ".join(job.said)
            elif job.has_saved:
                assert not self.local_steps(job.host) - self.uncounted, "Local steps are left"
                diary.void(diary.history, surely=not self.is_bucket_away)
            else:
                assert before == self.local_steps(job.host)
        self.kill()

    def save_without_resuming(self, host, step):
        changes = self.disks.changes
        run = Job(self.folder, host, self.options).run
        outcome, _ = attempt(lambda: run.save(step, state_of(0), force=True))
        assert isinstance(outcome, jaxckpt.MismatchError), f"Step {step} is saved: {outcome!r}"
        assert self.disks.changes == changes

    # The user edits the run.

    def rewind(self, job, step):
        diary = self.diary
        left = {number: save for number, save in diary.durable.items() if number <= step}
        changes = self.disks.changes
        outcome = self.call(job, lambda: job.run.rewind(step))
        if self.disks.has_crashed:
            found = self.stored()
            assert left.items() <= found.items() <= diary.durable.items()
            diary.void(diary.history, surely=found != diary.durable)
            diary.durable = found
            self.kill()
        elif isinstance(outcome, jaxckpt.NotFoundError):
            assert step > 0 and not left and self.disks.changes == changes, outcome
        else:
            assert outcome is None, repr(outcome)
            if step > 0 and not left:
                assert not any(save.counts is Counts.YES and save.files for save in diary.history)
            assert self.stored() == left
            diary.durable = left
            diary.void(diary.history)
            job.must_finish = False
            job.go_on_from(diary.newest_durable(), is_local=False)

    def delete(self, job, step):
        diary = self.diary
        outcome = self.call(job, lambda: job.run.delete(step))
        has_gone = step not in self.stored()
        assert self.disks.has_crashed or (has_gone and outcome is None), repr(outcome)
        diary.void((save for save in diary.history if save.step == step), surely=has_gone)
        if has_gone:
            del diary.durable[step]
        self.check_durable([], surely=True)
        if self.disks.has_crashed:
            self.kill()
        elif job in self.jobs and job.newest_local is not None:
            self._stand_after_deletion(job, step)

    def _stand_after_deletion(self, job, step):
        """A job that deletes its newest local step stands where a resume would put it."""
        diary = self.diary
        here = [
            one for one in diary.history if one.host == job.host and one.counts is not Counts.NO
        ]
        is_open = any(one.is_harmed or one.counts is Counts.MAYBE for one in here)
        if is_open or job.is_failing_locally:
            self.kill()  # Where it stands depends on what it happens to know of its disk.
        elif job.newest_local.step == step:
            (start,) = diary.right_resumes(job.host)
            last_step = job.step
            job.must_finish = job.must_finish or job.has_saved
            job.go_on_from(start, is_local=start is not None and start.is_usable_on(job.host))
            job.step = last_step

    def remove_durable_steps(self, host):
        """Remove them by hand. No local step may stand in for them."""
        for step in self.diary.durable:
            shutil.rmtree(self.folder / str(step))
        self.diary.durable = {}
        job = Job(self.folder, host, self.options)
        outcome, _ = attempt(lambda: job.run.resume(state_of(0)))
        assert isinstance(outcome, jaxckpt.CorruptError), repr(outcome)
        self.rewind(job, -1)

    def delete_folder(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.diary.durable = {}
        self.diary.void(self.diary.history)

    def move_to_copy(self):
        """Go on in a copy at another path, which is another run."""
        copy = self.folder.with_name(f"{self.folder.name}c")
        if self.folder.exists():
            shutil.copytree(self.folder, copy)
        self.folder = copy
        self.diary.void(self.diary.history)

    def disown_local_steps(self):
        """What the hosts hold now is another run's, and so must stay as it is."""
        for host in self.hosts:
            self.foreign |= content(host)

    # Things happen to a host.

    def wipe(self, host):
        shutil.rmtree(host, ignore_errors=True)
        self.foreign = {
            path: data for path, data in self.foreign.items() if host not in path.parents
        }

    @contextlib.contextmanager
    def out_of_sight(self, save):
        folder = max(save.files).parent
        aside = folder.rename(self.top / "aside")
        yield
        aside.rename(folder)

    def harm(self, save, suffix, how):
        file = max(file for file in save.files if file.suffix == suffix)
        damage(file.parent, how, file)
        save.is_harmed = True
