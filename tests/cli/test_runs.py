"""The commands say what they make of each entry of a run's folder."""

import os
import shutil
from pathlib import Path

import numpy as np

import jaxckpt
from tests.run.states import MANIFEST, damage, fill, half_copy, write_orbax


def test_history_and_ls_name_what_they_go_without(cli, run):
    os.truncate(run / "10" / MANIFEST, 10)
    write_orbax(run / "30", {"w": np.ones(5, "f4")})
    assert len(cli("history", run, "--csv").out.splitlines()) == 4
    shutil.rmtree(run / ".history")
    history, listing = cli("history", run, "--csv"), cli("ls", run).out
    assert [line[:2] for line in history.out.splitlines()[1:]] == ["0,", "20"]
    assert "Step 10 cannot be read" in history.err and "Step 10 cannot be read" in listing
    assert cli("ls", run).rows["30"][-1] == "Orbax"
    assert listing.endswith("/30\n")
    others = cli("ls", run, "--json").json["others"]
    assert [(one["step"], one["kind"]) for one in others] == [(10, "damaged"), (30, "orbax")]


def test_a_metric_named_step_has_a_column_of_its_own(cli):
    with jaxckpt.Run("named") as run:
        run.save(1, 0, metrics={"step": 10, "step (metric)": 20})
    header, row = cli("history", "named", "--csv").out.splitlines()
    assert (header, row) == ("step,step (metric) (metric),step (metric)", "1,10.0,20.0")


def test_convert_says_which_step_it_took(cli, run):
    assert "Took step 20 of 3 steps, and left out 0, 10" in cli("convert", run, "a").out
    report = cli("convert", run, "b", "--json").json
    assert (report["step"], report["other_steps"]) == (20, [0, 10])
    assert "Took" not in cli("convert", "a", "c").out


def test_ls_counts_linked_files_once(cli):
    with jaxckpt.Run("linked", incremental=True) as run:
        for step in range(10):
            run.save(step, np.arange(1_000_000.0))
    assert "80 MB, 8.01 MB on disk" in cli("ls", "linked").out


def test_verify_passes_one_unfinished_step_and_fails_two(cli, run):
    half_copy(run / "30")
    assert "Step 30 is unfinished" in cli("verify", run).out
    assert "run.delete(30)" in cli("ls", run).out
    assert cli("verify", run, "--json").json["unchecked"][0]["step"] == 30
    half_copy(run / "5")
    assert cli("verify", run, status=3).err.count("is unfinished") == 2


def test_the_commands_name_a_step_that_is_lost(cli, run):
    shutil.rmtree(run / "20")
    assert "Step 20 was saved whole, and is gone" in cli("ls", run).out
    assert cli("ls", run, "--json").json["unreadable"] == [20]
    for command in (["verify", run], ["ls", run, "--step", "20"]):
        assert "run.delete(20)" in cli(*command, status=3).err


def test_a_hint_with_several_patterns_becomes_several_flags(cli):
    import h5py

    with h5py.File("a.h5", "w") as file:
        file["w"] = np.ones(2)
        file["x"] = file["y"] = h5py.ExternalLink("other.h5", "/")
    for command in (["convert", "a.h5", "b"], ["ls", "a.h5", "--stats"]):
        assert "--select '!x' --select '!y'" in cli(*command, status=2).err
        cli(*command, "--select", "!x", "--select", "!y")


def test_the_commands_say_when_files_or_the_best_step_are_missing(cli):
    fill("hurt", range(3), keep_last=3, keep_best=("loss", "min"))
    os.remove(f"hurt/0/{MANIFEST}")
    assert "Step 0 is damaged, and so cannot be the best" in cli("ls", "hurt", "--step", "best").err
    damage(Path("hurt/2"), "remove")
    assert "Files are missing or cut in step 2" in cli("ls", "hurt").out
    for step in "012":
        shutil.rmtree(f"hurt/{step}")
    assert "run.rewind(-1)" in cli("verify", "hurt", status=3).err
