"""`ls` and `verify` on a run's local folder, and what the other readers say of one."""

import dataclasses
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import jaxckpt
from jaxckpt.localtier.folder import Part
from jaxckpt.native import manifest
from jaxckpt.native.parts import PartSource
from jaxckpt.stores.local import LocalStore
from tests.hints.hint import Hint
from tests.processes import run as run_python
from tests.trees import assert_identical

TWO_HOSTS = Path(__file__).parent.parent / "compatibility/data/local1"

pytestmark = pytest.mark.filterwarnings("ignore:.*holds local steps of another run")


def state_of(step):
    return {"b": np.full(25, -step, "f4"), "w": np.full(75, step + 0.5, "f4")}


def train(tmp_path, name="run", state_of=state_of):
    """Leave steps 10, which is durable too, and 11, as a job does that is killed."""
    run = jaxckpt.Run(tmp_path / name, every=10, local=tmp_path / "local", local_every=1)
    for step in 10, 11:
        run.save(step, state_of(step))
        run.wait()


@pytest.fixture
def local(tmp_path):
    train(tmp_path)
    return tmp_path / "local"


def one(folder, pattern):
    [path] = folder.glob(pattern)
    return path


def steps_of(outcome):
    [run] = outcome.json["runs"]
    return {step["step"]: step for step in run["steps"]}


def spoil(local, step=11):
    file = one(local, f"*/{step}-*/*.data")
    file.write_bytes(file.read_bytes().replace(state_of(step)["w"].tobytes(), bytes(300)))
    return file


def rewrite_part(file, **facts):
    part = manifest.decode_sealed(file.read_bytes(), "it", Part.from_fields)
    file.write_bytes(dataclasses.replace(part, facts=part.facts._replace(**facts)).encode())


# --- Listing ---


def test_each_step_is_listed_without_the_durable_folder(cli, tmp_path):
    before = time.time()
    train(tmp_path)
    shutil.rmtree(tmp_path / "run")
    shown = cli("ls", "local", columns=80)
    assert f"Run {tmp_path / 'run'}" in shown.out
    assert shown.rows["10"][2:] == ["400", "B", "100%", "0", "of", "1", "yes", "yes"]
    assert shown.rows["11"][-2:] == ["yes", "no"]
    assert "Only resume can tell" in shown.out
    steps = steps_of(cli("ls", "local", "--json"))
    assert before <= steps[10]["time"] <= steps[11]["time"] <= time.time()
    assert [(step["nbytes"], step["share"]) for step in steps.values()] == [(400, 1)] * 2


@pytest.mark.parametrize("command", ["ls", "verify"])
def test_the_folder_of_a_run_or_a_step_is_listed_alone(cli, local, tmp_path, monkeypatch, command):
    folder = one(local, "*")
    train(tmp_path, "other")
    runs = cli(command, local, "--json").json["runs"]
    assert [run["run"] for run in runs] == [str(tmp_path / "other"), str(tmp_path / "run")]
    assert list(steps_of(cli(command, folder, "--json"))) == [10, 11]
    assert list(steps_of(cli(command, folder, "--step", 10, "--json"))) == [10]
    monkeypatch.chdir(one(folder, "11-*"))
    assert list(steps_of(cli(command, ".", "--json"))) == [11]


def test_a_step_that_two_runs_have_is_chosen_by_its_path(cli, local, tmp_path):
    train(tmp_path, "other")
    said = cli("ls", local, "--step", 11, status=2).err
    paths = Hint("Give the path of one: {}").read(said).blanks[0].split(", ")
    assert [list(steps_of(cli("ls", path, "--json"))) for path in paths] == [[11], [11]]
    assert "no single step best" in cli("ls", local, "--step", "best", status=2).err


@pytest.mark.parametrize("command", ["ls", "verify"])
def test_copies_are_told_from_parts_and_fit_80_columns(cli, command):
    shown = cli(command, TWO_HOSTS / "host1", columns=80)
    assert max(map(len, shown.out.splitlines())) <= 80
    assert shown.rows["step"] == ["saved", "size", "share", "parts", "copies", "ended", "upload"]
    assert shown.rows["12"][2:] == ["128", "B", "100%", "1", "of", "2", "0", "yes", "no"]


def test_the_share_counts_a_piece_once_and_only_what_lies_here(cli, tmp_path):
    both = shutil.copytree(TWO_HOSTS / "host0", tmp_path / "both")
    shutil.copytree(TWO_HOSTS / "host1", both, dirs_exist_ok=True)
    step = steps_of(cli("ls", both, "--json"))[12]
    assert (step["nbytes"], sum(part["nbytes"] for part in step["parts"])) == (128, 256)
    assert cli("ls", both).rows["12"][5:9] == ["0-1", "of", "2", "0-1"]
    for part in step["parts"]:
        if part["is_copy"] or part["process"] == 1:
            for file in both.glob(f"*/12-*/{part['file'].removesuffix('.part')}*"):
                file.unlink()
    assert cli("verify", both).rows["12"][2:5] == ["80", "B", "62%"]


def test_the_share_is_a_bound_where_other_processes_have_values_of_their_own(cli, tmp_path):
    train(tmp_path, state_of=lambda step: {"own": jaxckpt.PerProcess(np.zeros(4))})
    rewrite_part(one(tmp_path, "local/*/11-*/*.part"), processes=4)
    rows = cli("ls", "local").rows
    assert (rows["10"][4], rows["11"][4]) == ("100%", "<=100%")


def test_other_entries_are_named_and_a_run_or_a_model_beside_them_is_still_read(cli, local):
    jaxckpt.save(state_of(1), local / "model.safetensors")
    assert "model.safetensors" in cli("ls", local).out
    assert [name for name, _ in jaxckpt.verify(local).left_out] == ["model.safetensors"]
    assert_identical(jaxckpt.restore(local, to="numpy"), state_of(1))
    with jaxckpt.Run(local / "inside", local=local) as run:
        run.save(2, state_of(2))
    assert_identical(jaxckpt.restore(local / "inside"), state_of(2))


def test_a_run_of_another_user_is_named_and_alone_is_a_failure(cli, local, tmp_path, monkeypatch):
    theirs = one(local, "*")
    names = LocalStore.names

    def refusing(store):
        if store.path == theirs:
            raise PermissionError(13, "Permission denied", store.location)
        return names(store)

    monkeypatch.setattr(LocalStore, "names", refusing)
    assert "Only its owner" in cli("verify", local, status=2).err
    train(tmp_path, "ours")
    assert cli("verify", local, "--json").json["left_out"][0][0] == theirs.name


# --- Damage ---


def test_verify_says_what_it_has_checked(local, tmp_path):
    outcome = jaxckpt.verify(local)
    assert (outcome.format, outcome.nbytes, outcome.steps) == ("local", 800, (10, 11))
    assert str(outcome).split("\n")[:3] == [
        "Sound: all 800 B in 2 steps match their checksums.",
        f"Run {tmp_path / 'run'}",
        "  step 10: 400 B, 100% of it; parts of process 0; due for upload",
    ]


def test_a_damaged_leaf_is_named_and_resume_passes_over_it(cli, local, tmp_path):
    file = spoil(local)
    verdict = cli("verify", local, "--json", status=3)
    assert verdict.json["damage"] == [
        {"path": "w", "file": str(file.relative_to(local)), "problem": "fails its checksum"}
    ]
    assert [step["is_damaged"] for step in steps_of(verdict).values()] == [False, True]
    with Hint("Leave it as it is: run.resume never uses damaged bytes") as hint:
        jaxckpt.verify(local)
    assert (hint.error.leaves, "select" in hint.text) == (("w",), False)
    with pytest.warns(jaxckpt.CheckpointWarning, match="Local step 11"):
        resumed = jaxckpt.Run(tmp_path / "run", local=local).resume(state_of(0))
    assert_identical(resumed, (state_of(10), 11))


@pytest.mark.parametrize(
    ("pattern", "harm", "problem"),
    [
        ("*.data", Path.unlink, "is missing"),
        ("*.data", lambda file: file.write_bytes(bytes(8)), "is cut short"),
        ("*.part", Path.unlink, "is missing"),
        ("*.part", lambda file: file.write_bytes(file.read_bytes()[:-1]), "cannot be read"),
        ("*.part", lambda file: rewrite_part(file, time=1e300), "cannot be read"),
    ],
)
def test_ls_notices_a_harmed_file_and_verify_names_it(cli, local, pattern, harm, problem):
    file = one(local, f"*/11-*/{pattern}")
    harm(file)
    Hint("is damaged here. jaxckpt verify names the files").read(cli("ls", local).out)
    said = cli("verify", local, status=3).err
    assert (file.name in said, problem in said) == (True, True)
    cli("verify", local, "--step", 10)


def test_a_step_that_has_lost_all_but_its_mark_is_damaged(cli, local):
    for file in local.glob("*/11-*/*.*"):
        file.unlink()
    assert "*.part" in cli("verify", local, status=3).err


def test_a_listing_of_a_newer_version_is_no_damage(cli, local):
    one(local, "*/11-*/*.part").write_bytes(manifest.seal(b"", version=2))
    assert "Upgrade jaxckpt" in cli("verify", local, status=2).err


@pytest.mark.parametrize("pattern", ["*.part", "*.data"])
def test_a_step_that_is_half_written_or_half_removed_is_no_damage(cli, local, pattern):
    one(local, "*/11-*/whole").unlink()
    one(local, f"*/11-*/{pattern}").unlink()
    verdict = cli("verify", local, "--json")
    assert (verdict.json["steps"], steps_of(verdict)[11]["ended"]) == ([10], False)
    assert "Nothing to check" in cli("verify", local, "--step", 11).out


def test_wrong_bytes_are_damage_also_in_a_step_that_has_not_ended(cli, local):
    one(local, "*/11-*/whole").unlink()
    spoil(local)
    cli("verify", local, status=3)


def test_a_step_that_the_trainer_removes_while_it_is_checked_is_no_damage(tmp_path, monkeypatch):
    run = jaxckpt.Run(tmp_path / "run", every=100, local=tmp_path / "local", local_every=1)
    upcoming = [1, 2, 3]
    check = PartSource.check

    def save_next():
        run.save(upcoming[0], state_of(upcoming.pop(0)))
        run.wait()

    def check_after_a_save(source):
        if upcoming:
            save_next()
        return check(source)

    save_next()
    save_next()
    monkeypatch.setattr(PartSource, "check", check_after_a_save)
    assert (jaxckpt.verify(tmp_path / "local").steps, upcoming) == ((2,), [])


# --- Other readers ---


@pytest.mark.parametrize("pattern", ["local", "local/*", "local/*/11-*"])
def test_other_readers_say_what_the_folder_is_and_resume_reads_it(cli, local, tmp_path, pattern):
    path = one(tmp_path, pattern)
    files = sorted(local.rglob("*"))
    for call in (
        lambda: jaxckpt.restore(path),
        lambda: jaxckpt.inspect(path),
        lambda: jaxckpt.convert(path, tmp_path / "out"),
        lambda: jaxckpt.diff(path, state_of(11)),
        lambda: jaxckpt.Run(path).steps,
        lambda: jaxckpt.Run(path).resume(state_of(0)),
        lambda: jaxckpt.Run(path).save(12, state_of(12)),
        lambda: jaxckpt.Run(path).rewind(-1),
    ):
        with Hint("Run(folder, local=...).resume reads it, and jaxckpt ls on it names that folder"):
            call()
    assert sorted(local.rglob("*")) == files
    folder = cli("ls", path).rows["Run"][0]
    assert_identical(jaxckpt.Run(folder, local=local).resume(state_of(0)), (state_of(11), 12))


@pytest.mark.slow
def test_a_plain_restore_imports_nothing_of_the_local_tier(tmp_path):
    paths = tmp_path / "ckpt", tmp_path / "a.safetensors"
    for path in paths:
        jaxckpt.save(state_of(1), path)
    code = """
        import sys, jaxckpt
        for path in sys.argv[1:]:
            jaxckpt.restore(path)
        print([name for name in sys.modules if "localtier" in name])
    """
    assert run_python(code, *paths) == "[]\n"
