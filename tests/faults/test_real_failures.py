"""Failures that the kernel itself brings about: signals, full and read-only file systems."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import jaxckpt
from jaxckpt.stores.local import LocalStore
from tests import processes
from tests.faults.scenarios import MANIFEST, debris_in, state, version_in


def run_under(wrapper, code, *arguments):
    result = subprocess.run(
        [*wrapper, sys.executable, "-c", code, *arguments],
        cwd=processes.REPOSITORY,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.system
def test_the_trials_beside_the_peers_never_go_wrong_for_us():
    code = "from benchmarks.faults import main; main()"
    lines = run_under([], code, "--peers", "ours", "--trials", "10", "--json").splitlines()
    found = {name: row["jaxckpt"] for line in lines for name, row in json.loads(line).items()}
    assert found.pop("flip") == {"error": 10}
    assert found == {trial: {"whole": 10} for trial in ("kill", "fail", "race")}


@pytest.mark.system
def test_a_run_with_a_local_tier_survives_kills_rewinds_and_an_absent_host(record_property):
    code = "from benchmarks.local_faults import main; main()"
    lines = run_under([], code, "--trials", "6", "--json").splitlines()
    found = {name: counts for line in lines for name, counts in json.loads(line).items()}
    trials = ("same_host", "cut_upload", "host_was_away", "rewind", "flipped_bit")
    assert {name: found[name].get("right") for name in found} == dict.fromkeys(trials, 6), found
    for cut in ("cut local saves", "cut uploads"):
        assert any(counts.get(cut) for counts in found.values()), f"No kill has {cut}"
    record_property("trials", 6 * len(trials))


SAVING_FOR_EVER = """
import itertools, os, signal, sys
import numpy as np
from jaxckpt import save

signal.signal(signal.SIGINT, signal.default_int_handler)
# Python itself drops a Ctrl-C that falls into a finaliser, and the loop would then never end.
sys.unraisablehook = lambda lost: os._exit(130 if lost.exc_type is KeyboardInterrupt else 1)
for _ in sys.stdin:
    if os.fork() == 0:
        try:
            for version in itertools.count():
                save([np.full(1 << 18, version)] * 2 + [np.full(1 << 19, version)], sys.argv[1])
                os.write(1, f"{os.getpid()} {version}\\n".encode())
        except KeyboardInterrupt:
            os._exit(130)
    os.write(1, f"ended {os.waitstatus_to_exitcode(os.wait()[1])}\\n".encode())
"""


@pytest.mark.parametrize("count", [5, pytest.param(100, marks=pytest.mark.system)])
@pytest.mark.sampled(1)
@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_signal_at_a_random_moment_loses_no_save(
    tmp_path, record_property, number, status, count
):
    command = [sys.executable, "-c", SAVING_FOR_EVER, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as parent:
        for pause in np.random.default_rng(0).uniform(0, 0.03, count):
            print(file=parent.stdin, flush=True)
            pid, reported = map(int, parent.stdout.readline().split())
            time.sleep(pause)
            os.kill(pid, number)
            while (words := parent.stdout.readline().split())[0] != "ended":
                reported = int(words[1])
            assert int(words[1]) == status
            (version,) = np.unique(np.concatenate(jaxckpt.restore(tmp_path)))
            assert version in (reported, reported + 1)
            jaxckpt.save(state(0), tmp_path)
            assert not debris_in(LocalStore(tmp_path))
    record_property("trials", count)


FAILING_OVERWRITE = """
import errno, os, resource, subprocess, sys
import numpy as np
import jaxckpt
from jaxckpt.stores.local import LocalStore
from tests.faults.scenarios import state, version_in

root = sys.argv[1]
folder = f"{{root}}/checkpoint"
def mount(options):
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", root], check=True)

{before}
jaxckpt.save(state(0), folder)
names = sorted(os.listdir(folder))
{harm}
for target in (folder, f"{{root}}/new"):
    try:
        jaxckpt.save({state}, target)
    except OSError as error:
        assert target in str(error), error
        print(errno.errorcode[error.errno])
{cure}
assert sorted(os.listdir(folder)) == names and os.listdir(root) == ["checkpoint"]
assert version_in(LocalStore(folder)) == 0
jaxckpt.save(state(1), folder)
assert version_in(LocalStore(folder)) == 1
"""
LARGE = "np.ones(1 << 20)"


@pytest.mark.slow
def test_a_limit_on_the_size_of_files_keeps_the_old_checkpoint(tmp_path):
    harm = "resource.setrlimit(resource.RLIMIT_FSIZE, (1_234_567, 1_234_567))"
    code = FAILING_OVERWRITE.format(before="", harm=harm, state=LARGE, cure="")
    assert run_under([], code, tmp_path).split() == ["EFBIG"] * 2


@pytest.mark.slow
def test_a_checkpoint_may_have_more_files_than_can_be_open(tmp_path):
    code = """if True:
        import os, resource, sys, numpy as np, jaxckpt
        from jaxckpt.native import plan
        plan.FILE = 64
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        jaxckpt.save([np.full(8, n) for n in range(200)], sys.argv[1])
        print(len(os.listdir(sys.argv[1])), sum(jaxckpt.restore(sys.argv[1]))[0])
    """
    assert run_under([], code, tmp_path).split() == ["201", str(sum(range(200)))]


@pytest.mark.system
@pytest.mark.parametrize(
    ("options", "harm", "saved", "cure", "code"),
    [
        pytest.param("size=3m", "", LARGE, "", "ENOSPC", id="full in the data"),
        pytest.param("size=1m", "", "bytes(2 << 20)", "", "ENOSPC", id="full in the manifest"),
        pytest.param(
            "nr_inodes=4", "", LARGE, "mount('remount,nr_inodes=9')", "ENOSPC", id="inodes"
        ),
        pytest.param("rw", "mount('remount,ro')", LARGE, "mount('remount,rw')", "EROFS", id="ro"),
    ],
)
def test_a_full_or_read_only_tmpfs_keeps_the_old_checkpoint(
    tmp_path, options, harm, saved, cure, code
):
    script = FAILING_OVERWRITE.format(
        before=f"mount({options!r})", harm=harm, state=saved, cure=cure
    )
    assert (
        run_under(["unshare", "--map-root-user", "--mount"], script, tmp_path).split() == [code] * 2
    )


@pytest.mark.system
def test_a_read_only_folder_can_be_read_and_keeps_its_checkpoint(tmp_path):
    harm = "os.chmod(folder, 0o555); os.chmod(root, 0o555); jaxckpt.verify(folder)"
    cure = "os.chmod(folder, 0o755); os.chmod(root, 0o755)"
    code = FAILING_OVERWRITE.format(before="", harm=harm, state=LARGE, cure=cure)
    # Root may write anywhere, until it gives that up.
    wrapper = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    assert run_under(wrapper, code, tmp_path).split() == ["EACCES"] * 2


@pytest.mark.system
def test_strace_shows_data_then_manifest_then_rename_then_deletion(tmp_path):
    code = """if True:
        import sys, numpy as np, jaxckpt
        for _ in range(2):
            jaxckpt.save(np.ones(1 << 18), sys.argv[1])
    """
    traced = "trace=/^(fsync|fdatasync|(mkdir|rename|unlink)(at2?)?)$"
    strace = ["strace", "-f", "--seccomp-bpf", "-y", "-e", traced, "-o", log := tmp_path / "log"]
    (root := tmp_path.resolve() / "root").mkdir()
    run_under(strace, code, root / "new")
    steps = []
    for call, paths in re.findall(r"^\d+ +(\w+?)(?:at2?)?\((.*)", log.read_text(), re.MULTILINE):
        if names := re.findall(rf'{root}[^">]*', paths):
            steps.append((call, re.split("[-/]", re.sub(r"\d+\.data", "data", names[-1]))[-1]))
    commit = [
        ("fsync", "data"),
        ("fsync", "new"),
        ("fsync", "manifest.tmp"),
        ("rename", MANIFEST),
        ("fsync", "new"),
    ]
    assert steps == [("mkdir", "new"), ("fsync", "root"), *commit, *commit, ("unlink", "data")]


def test_debris_of_another_machine_goes_after_a_day_and_no_sooner(tmp_path):
    jaxckpt.save(state(0), tmp_path)
    hours = {"0123456789abcdef-1-000000000023-0-0.data": 23, "notes.data": 99}
    hours |= {"0123456789abcdef-1-000000000025-0-0.data": 25}
    for name, age in hours.items():
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time.time() - 3600 * age,) * 2)
    jaxckpt.save(state(1), tmp_path)
    assert version_in(LocalStore(tmp_path)) == 1
    assert {hours[name] for name in debris_in(LocalStore(tmp_path))} == {23, 99}
