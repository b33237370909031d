"""After a SIGKILL and some further harm, training ends bit for bit where an unbroken run ends.

One job of four processes is killed at step 10. Each test starts from a copy of what that has left
in the bucket and the local folders. Every 6th step is durable, and every 2nd local. The runs are:

- "idle", with `local_copies=2`, which has ended all its saves;
- "uploading", with one folder for each two processes, whose step 6 is on its way to the bucket;
- "writing", whose step 10 is on its way to the local folders.
"""

import re
import shutil
import signal
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import jaxckpt
from benchmarks.distant_server import Link
from tests.hosts import training
from tests.hosts.standing_job import StandingJob
from tests.stores.whole_bucket import WholeBucket

pytestmark = pytest.mark.server

LAST = training.STEPS - 1


class Wreck(NamedTuple):
    """What the killed job has left, and the shards of an unbroken run after each step."""

    objects: dict
    folder: Path
    unbroken: list[dict]


def refusal(status, code):
    return status, f"<Error><Code>{code}</Code></Error>".encode(), {}


def is_data(request, verb, prefix=""):
    return request.verb == verb and request.key.startswith(prefix) and request.key.endswith(".data")


def joined(shards_by_process):
    return {place: data for shards in shards_by_process for place, data in shards.items()}


@pytest.fixture(scope="module")
def server():
    with WholeBucket() as server:
        server.link = Link(latency=0.005)
        yield server


def job(server, count):
    variables = server.variables() | {"JAXCKPT_RETRY_SECONDS": "1"}
    return StandingJob(count, devices=4 // count, env=variables)


@pytest.fixture(scope="module")
def four(server):
    with job(server, 4) as four:
        yield four


@pytest.fixture(scope="module")
def two(server):
    with job(server, 2) as two:
        yield two


@pytest.fixture(scope="module")
def wreck(server, four, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wreck")
    unbroken = [joined(shards) for shards in zip(*four.call(training.unbroken), strict=True)]
    killed = threading.Event()

    def hold_up(request):
        # The data of the other processes arrives, and is debris after the kill.
        if is_data(request, "PUT", "uploading/6/") and re.search(r"-2-\d+\.data", request.key):
            (folder / "uploading" / "held").touch()
            killed.wait()
            return refusal(503, "SlowDown")
        return None

    server.script = hold_up
    numbers = {"idle": [0, 1, 2, 3], "uploading": [0, 0, 1, 1], "writing": [0, 1, 2, 3]}
    folders = {name: [folder / name / str(one) for one in numbers[name]] for name in numbers}
    try:
        four.send(training.die_at_step_10, folders)
        assert four.exit_status(training.VICTIM) == -signal.SIGKILL, four.logs()
    finally:
        four.kill()
        killed.set()
    return Wreck(dict(server.objects), folder, unbroken)


class Restart:
    """A copy of the wreck, and the ways to harm it and to go on from it."""

    def __init__(self, wreck, server, folder):
        self.server = server
        self._unbroken = wreck.unbroken
        self._folder = shutil.copytree(wreck.folder, folder)
        server.objects = dict(wreck.objects)
        server.script = lambda request: None
        server.requests.clear()

    def folders(self, name, numbers):
        return [self._folder / name / str(number) for number in numbers]

    def flip_a_bit(self, step, numbers):
        """Damage the weights of process 1 in some folders of the idle run."""
        piece = self._unbroken[step]["weights", 64]
        for folder in self.folders("idle", numbers):
            files = folder.glob(f"*/{step}-*/*.data")
            (file,) = [file for file in files if piece in file.read_bytes()]
            data = bytearray(file.read_bytes())
            data[data.index(piece) + 1000] ^= 1
            file.write_bytes(data)

    def finish(
        self, job, name, numbers, *, step, is_local, durable=(0, 6, 12, 18, LAST), **options
    ):
        """Train to the end, check where from and to what, and return each process's `Ending`."""
        folders = self.folders(name, numbers)
        endings = job.call(training.resume_and_finish, name, folders, **options)
        assert [ending.start for ending in endings] == [step + 1] * job.count
        assert joined(ending.shards for ending in endings) == self._unbroken[LAST]
        read = {one.key.split("/")[1] for one in self.server.requests if is_data(one, "GET")}
        assert read == (set() if is_local else {str(step)})
        assert not [path for folder in folders for path in folder.iterdir()]

        run = jaxckpt.Run(training.url(name))
        assert run.steps == list(durable)
        for number in durable:
            model = jaxckpt.restore(run.path(number), at="model", to="numpy")
            for (leaf, row), data in self._unbroken[number].items():
                assert np.array_equal(
                    model[leaf][row : row + 64].ravel(), np.frombuffer(data, "f4")
                )
        return endings


@pytest.fixture
def restart(wreck, server, tmp_path, monkeypatch):
    server.use(monkeypatch)
    return Restart(wreck, server, tmp_path / "local")


def assert_match(texts, *patterns):
    assert len(texts) == len(patterns), texts
    for text, pattern in zip(texts, patterns, strict=True):
        assert re.search(pattern, text), text


def assert_all_warn_at_resume(endings, *patterns):
    for ending in endings:
        assert_match(ending.warnings_at_resume, *patterns)
        assert ending.later_warnings == []


def test_a_kill_in_a_local_write_costs_that_step_alone(restart, four):
    (victim,) = restart.folders("writing", [training.VICTIM])
    assert list(victim.glob("*/10-*/*.data")) and not list(victim.glob("*/10-*/*.part"))
    endings = restart.finish(four, "writing", [0, 1, 2, 3], step=8, is_local=True)
    assert_all_warn_at_resume(endings)


@pytest.mark.parametrize(
    ("hosts", "numbers"), [("four", [0, 0, 1, 1]), ("four", [1, 0, 2, 1]), ("two", [1, 0])]
)
def test_an_upload_that_a_kill_has_cut_short_becomes_durable(restart, request, hosts, numbers):
    assert jaxckpt.Run(training.url("uploading")).steps == [0]
    job = request.getfixturevalue(hosts)
    assert_all_warn_at_resume(restart.finish(job, "uploading", numbers, step=10, is_local=True))


@pytest.mark.parametrize("order", [[1, 2, 3, 0], [3, 1, 0, 2]])
def test_hosts_may_come_back_in_another_order(restart, four, order):
    assert_all_warn_at_resume(restart.finish(four, "writing", order, step=8, is_local=True))


@pytest.mark.parametrize("wiped", [0, 2])
def test_with_two_copies_one_folder_may_be_wiped(restart, four, wiped):
    shutil.rmtree(*restart.folders("idle", [wiped]))
    endings = restart.finish(four, "idle", [0, 1, 2, 3], step=10, is_local=True, copies=2)
    assert_all_warn_at_resume(endings)


def test_with_two_folders_wiped_it_falls_back_and_says_so(restart, four):
    for folder in restart.folders("idle", [1, 2]):
        shutil.rmtree(folder)
    endings = restart.finish(four, "idle", [0, 1, 2, 3], step=6, is_local=False, copies=2)
    lack = "is not whole, so the run resumes from durable step 6. No host has some pieces"
    assert_all_warn_at_resume(endings, f"step 10 {lack}", f"step 8 {lack}")


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 0, 1, 2], [1, 3, 0, 2]])
def test_a_flipped_bit_is_made_good_by_the_other_holder(restart, four, order):
    restart.flip_a_bit(10, [1])
    endings = restart.finish(four, "idle", order, step=10, is_local=True, copies=2)
    for number, ending in zip(order, endings, strict=True):
        patterns = ["damaged.*model/weights.*Another copy was read"] if number == 1 else []
        assert_match(ending.warnings_at_resume, *patterns)


def test_a_bit_that_is_flipped_in_both_copies_leads_to_the_older_local_step(restart, four):
    restart.flip_a_bit(10, [1, 2])
    endings = restart.finish(four, "idle", [0, 1, 2, 3], step=8, is_local=True, copies=2)
    assert_all_warn_at_resume(endings, "step 10 is not whole.*from local step 8.*model/weights")


def test_flipped_bits_in_both_local_steps_lead_to_the_durable_one(restart, four):
    restart.flip_a_bit(10, [1, 2])
    restart.flip_a_bit(8, [1, 2])
    endings = restart.finish(four, "idle", [3, 2, 1, 0], step=6, is_local=False, copies=2)
    lack = "is not whole.*from durable step 6.*model/weights"
    assert_all_warn_at_resume(endings, f"step 10 {lack}", f"step 8 {lack}")


def test_two_processes_go_on_with_one_old_folder_each(restart, two):
    endings = restart.finish(two, "idle", [3, 1], step=10, is_local=True, copies=2)
    assert_all_warn_at_resume(endings)


def test_two_processes_go_on_with_one_folder_that_has_all_parts(restart, two):
    first, *others = restart.folders("writing", [0, 1, 2, 3])
    for other in others:
        shutil.copytree(other, first, dirs_exist_ok=True)
    assert_all_warn_at_resume(restart.finish(two, "writing", [0, 0], step=8, is_local=True))


def test_two_processes_fall_back_if_their_folders_lack_pieces(restart, two):
    endings = restart.finish(two, "writing", [0, 1], step=6, is_local=False)
    assert_all_warn_at_resume(endings, "step 8 is not whole.*from durable step 6")


@pytest.mark.parametrize(
    ("sender", "status", "code"),
    [(r"\d", 503, "SlowDown"), ("2", 500, "InternalError"), ("2", 400, "RequestTimeout")],
)
def test_training_goes_on_while_the_bucket_is_away(restart, four, sender, status, code):
    """It goes at the first data of step 12, and is back once all have saved step 18 locally."""
    folders = restart.folders("idle", [0, 1, 2, 3])
    has_gone = threading.Event()
    is_back = threading.Event()

    def be_away(request):
        if any(any(folder.glob("*/18-*")) for folder in folders):
            is_back.set()
        is_of_sender = re.search(rf"-{sender}-\d+\.data", request.key)
        if is_data(request, "PUT", "idle/12/") and is_of_sender:
            has_gone.set()
        is_affected = is_of_sender or sender == r"\d"
        if has_gone.is_set() and is_affected and not is_back.is_set():
            return refusal(status, code)
        return None

    restart.server.script = be_away
    endings = restart.finish(
        four,
        "idle",
        [0, 1, 2, 3],
        step=10,
        is_local=True,
        durable=(0, 6, 18, LAST),
        after_save=training.outlast_upload_of_12,
    )
    for ending in endings:
        assert_match(ending.later_warnings, "Step 12 is saved locally, but its upload has failed")


def test_missing_rights_on_one_host_are_raised_on_all_at_the_same_step(restart, four):
    def refuse_process_2(request):
        if re.fullmatch(r"idle/12/.*-2-\d+\.data", request.key):
            return refusal(403, "AccessDenied")
        return None

    restart.server.script = refuse_process_2
    folders = restart.folders("idle", [0, 1, 2, 3])
    raised = four.call(training.be_refused, "idle", folders, PermissionError)
    (step,) = {step for step, _ in raised}
    assert 12 < step <= 18
    restart.server.script = lambda request: None
    newest = (step - 1) // 2 * 2
    restart.server.requests.clear()
    # The refused step has given up its place, unless it is one of the two that the folders keep.
    durable = (0, 6, 12, 18, LAST) if newest <= 14 else (0, 6, 18, LAST)
    restart.finish(four, "idle", [0, 1, 2, 3], step=newest, is_local=True, durable=durable)
