"""The hints that the command line prints. Each is pasted back as a shell would split it."""

import shlex
import subprocess
import sys

import numpy as np
import pytest

import jaxckpt
from jaxckpt import restore, save
from tests.hints.hint import Hint
from tests.run.states import damage, fill, folders, half_copy, state_of
from tests.trees import assert_identical

pytestmark = pytest.mark.system

W = np.arange(6, dtype="f4")
PNG = b"\x89PNG"


def test_overwrite_replaces_the_output(cli, path, tmp_path):
    save({"w": W}, path)
    (picture := tmp_path / "a.png").write_bytes(b"old")
    Hint("To replace it, pass --overwrite").read(cli("plot", path, "-o", picture, status=2).err)
    assert picture.read_bytes() == b"old"
    cli("plot", path, "-o", picture, "--overwrite")
    assert picture.read_bytes().startswith(PNG)


def test_the_flags_that_verify_prints_rescue_the_sound_leaves(cli, path):
    hurt = {"it's *": np.full(9, 0.5), "a/b": np.full(9, 0.5), "-x": np.full(9, 0.5)}
    save({"w": W, "it's here": W, "a": {"b": W}} | hurt, path)
    (file,) = path.glob("*.data")
    file.write_bytes(file.read_bytes().replace(hurt["-x"].tobytes(), bytes(72)))
    flags = (
        cli("verify", path, status=3)
        .err.partition("damaged ones, pass ")[2]
        .strip()
        .removesuffix(".")
    )
    cli("convert", path, "rest", *shlex.split(flags))
    assert_identical(restore("rest"), {"w": W, "it's here": W, "a": {"b": W}})


def test_either_of_csv_and_json_prints_the_history(cli, path):
    fill(path, [1, 2])
    Hint("choose one of --csv and --json").read(
        cli("history", path, "--csv", "--json", status=2).err
    )
    assert cli("history", path, "--csv").out.split() == ["step,loss", "1,1.0", "2,2.0"]
    assert cli("history", path, "--json").json["loss"]["value"] == [1, 2]


def test_the_history_is_drawn_without_step(cli, path, tmp_path):
    fill(path, [1, 2])
    command = "plot", path, "--history", "-o", "a.svg"
    Hint("Leave out --step").read(cli(*command, "--step", 1, status=2).err)
    cli(*command)
    assert "loss" in (tmp_path / "a.svg").read_text()


def test_select_draws_a_leaf_that_had_no_room(cli, path, tmp_path):
    save({f"w{n:02}": W for n in range(40)}, path)
    Hint("Choose others with --select").read(cli("plot", path, "-o", "a.svg").out)
    drawn = (tmp_path / "a.svg").read_text()
    absent = next(name for name in restore(path) if name not in drawn)
    cli("plot", path, "-o", "b.svg", "--select", absent)
    assert absent in (tmp_path / "b.svg").read_text()


def test_stats_takes_the_run_that_is_named(cli, tmp_path):
    fill(tmp_path / "sweep/a", [1])
    fill(tmp_path / "sweep/b", [2])
    refusal = cli("ls", "sweep", "--stats", status=2).err
    hint = Hint("--stats and --select take one run, such as {}").read(refusal)
    (leaf,) = cli("ls", hint.blanks[0], "--stats", "--select", "w", "--json").json["leaves"]
    assert leaf["stats"]["mean"] == 32.5


def test_json_prints_all_of_a_long_metadata(cli, path):
    save(W, path, metadata=(metadata := {f"k{n}": n for n in range(99)}))
    Hint("in all, which --json prints").read(cli("ls", path).out)
    assert cli("ls", path, "--json").json["metadata"] == metadata


def test_json_lists_all_the_keys_at_which_configs_differ(cli, tmp_path):
    configs = [{f"k{n}": n + offset for n in range(30)} for offset in (0, 1)]
    for name, config in zip("ab", configs, strict=True):
        fill(tmp_path / "sweep" / name, [1], metadata=config)
    Hint("keys, which --json lists").read(cli("ls", "sweep").out)
    assert [run["metadata"] for run in cli("ls", "sweep", "--json").json["runs"]] == configs


def test_a_steps_number_stands_in_for_best(cli, path):
    fill(path, [1, 2])
    refusal = cli("convert", path, "out", "--step", "best", status=2).err
    Hint("Give the step's number; jaxckpt history lists the metrics").read(refusal)
    assert cli("history", path).rows["1"] == ["1"]
    cli("convert", path, "out", "--step", 1)
    assert_identical(restore("out"), state_of(1))


def test_the_command_for_the_newest_steps_leaves_lists_them(cli, path):
    fill(path, [1, 2])
    hint = Hint("For the newest step's leaves: jaxckpt ls {}").read(cli("ls", path).out)
    assert cli("ls", *shlex.split(hint.blanks[0])).rows["step"][-1] == "2"


def test_delete_clears_a_step_that_no_run_began(cli, path):
    run = fill(path, [1])
    half_copy(path / "5")
    hint = Hint("To delete it, call run.delete({})").read(cli("ls", path).out)
    run.delete(int(hint.blanks[0]))
    assert folders(path) == [1]
    assert_identical(restore(path), state_of(1))


@pytest.mark.parametrize(
    ("how", "hint", "said"),
    [
        ("manifest", Hint("jaxckpt verify says why"), "checksum does not match"),
        ("cut", Hint("jaxckpt verify names them"), ".data"),
    ],
)
def test_verify_tells_more_of_a_step_that_ls_marks(cli, path, how, hint, said):
    fill(path, [1, 2])
    damage(path / "1", how)
    hint.read(cli("ls", path).out)
    (line,) = (line for line in cli("verify", path, status=3).err.splitlines() if said in line)
    assert " 1/" in line


def test_the_entries_that_a_mapping_file_is_shown_work(cli, path, tmp_path):
    save({"their.name": W.reshape(2, 3)}, path)
    (table := tmp_path / "map.toml").write_text("our/path: their.name")
    command = "convert", path, "out", "--overwrite", "--mapping", table
    hint = Hint('"our/path" = "their.name", or = { names = "their.name", axes = "a b -> b a" }')
    hint.read(cli(*command, status=2).err)
    plain, turned = hint.words.split(", or ")
    for entry, wanted in [(plain, W.reshape(2, 3)), (f'"our/path" {turned}', W.reshape(2, 3).T)]:
        table.write_text(entry)
        cli(*command)
        assert restore("out")["our"]["path"].tolist() == wanted.tolist()


def test_the_development_mode_prints_a_traceback(path, tmp_path):
    """A broken `msgpack` in the working folder stands for a fault that nobody has foreseen."""
    jaxckpt.save(W, path)
    (tmp_path / "msgpack.py").write_text("raise ZeroDivisionError")

    def errors_of(*options):
        command = [sys.executable, *options, "ls", path]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr

    plain = errors_of("-m", "jaxckpt")
    hint = Hint("run the same command as python -X dev -m jaxckpt").read(plain)
    assert "Traceback (most" not in plain
    assert 'msgpack.py", line 1' in errors_of(*hint.words.partition("python ")[2].split())
