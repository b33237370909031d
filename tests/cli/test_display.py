"""What is shown is true, keeps to its lines, and can be typed back."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import jaxckpt
from tests.api.test_rescue import advice_after_damage, doomed
from tests.run.states import MANIFEST, fill


def train(folder, losses, **others):
    with jaxckpt.Run(folder, keep_last=1, keep_best=("loss", "min")) as run:
        for step, loss in enumerate(losses):
            metrics = {name: values[step] for name, values in others.items()}
            run.save(step, {"w": 1}, metrics={"loss": loss, **metrics})


def test_ls_has_no_literal_line_end(cli, repository):
    lines = cli("ls", repository / "examples/data/pylearn2_mlp_gpu.pkl").out.splitlines()
    assert "MLP" in lines[lines.index("Outputs for model.function(PATH)") + 1]
    jaxckpt.save({}, "ckpt", metadata={"matrix": np.eye(2, dtype=int)})
    assert "matrix: array([[1, 0], [0, 1]])" in cli("ls", "ckpt").out


@pytest.mark.filterwarnings("ignore:Every step that the keep_ rules keep")
def test_a_diverged_run_does_not_pass_for_the_winner(cli):
    train("runs/diverged", [0.5, np.nan, np.nan])
    train("runs/sound", [0.9, 0.8, 0.7], unused=[np.inf] * 3)
    train("runs/swollen", [0.9, 0.8, 0.75], norm=[1, 2, np.inf])
    rows = cli("ls", "runs").rows
    assert " ".join(rows["run"][3:]) == "diverged min loss at step last loss"
    assert " ".join(rows["diverged"][4:]) == "loss nan from 1 0.5 0 nan"
    assert " ".join(rows["sound"][4:]) == "0.7 2 0.7"
    assert " ".join(rows["swollen"][4:]) == "norm inf from 2 0.75 2 0.75"
    found = [run["diverged"] for run in cli("ls", "runs", "--json").json["runs"]]
    assert found == [{"loss": 1}, {}, {"norm": 2}]


def test_a_run_that_ends_worse_than_it_began_shows_its_last_value(cli):
    train("runs/blown", [0.5, 900])
    train("runs/sound", [0.9, 0.7])
    assert cli("ls", "runs").rows["blown"][4:] == ["0.5", "0", "900"]


def test_a_plot_marks_the_end_of_a_curve_that_has_diverged(cli, monkeypatch):
    from matplotlib.figure import Figure

    train("runs/diverged", [0.5, 0.25, np.nan])
    train("runs/sound", [0.9, np.nan, 0.7])
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    cli("plot", "runs", "--history", "-o", "curves.png")
    (mark,) = drawn[0].axes[0].texts
    assert (mark.get_text().strip(), mark.xy) == ("diverged", (1, 0.25))


def test_a_bar_never_passes_its_total(tmp_path, capsys, monkeypatch):
    jaxckpt.save({name: np.ones(4, "f4") for name in "abcd"}, tmp_path)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    jaxckpt.verify(tmp_path)
    assert re.findall(r"\d+/\d+ bytes", capsys.readouterr().err)[-1] == "64/64 bytes"


def test_inspect_prints_the_statistics_that_it_was_asked_for(tmp_path):
    jaxckpt.save({"w": np.array([3, 4, np.nan]), "step": 7}, tmp_path)
    found = jaxckpt.inspect(tmp_path, stats=True)
    for text in (str(found), found._repr_html_()):
        assert "min 3, max 4, mean 3.5, norm 5, 1 NaN" in text
    assert "mean" not in str(jaxckpt.inspect(tmp_path))


def test_diff_gives_the_finite_figures_beside_the_nans(cli):
    jaxckpt.save({"w": np.ones(4)}, "a")
    jaxckpt.save({"w": np.array([1, 1, 51, np.nan])}, "b")
    rows = cli("diff", "a", "b", status=1).rows
    assert rows["leaf"][-3:] == ["max", "relative", "nans"]
    assert rows["w"][-3:] == ["50", "25", "1"]


def test_a_line_end_in_a_path_or_a_metric_forges_no_line(cli):
    forged = "s/b\nFORGED"
    for name in ("s/a", forged):
        with jaxckpt.Run(name) as run:
            for step in (0, 1):
                run.save(step, {"w": np.ones(2)}, metrics={"loss\nFORGED": 1.0})
    os.truncate(f"{forged}/0/{MANIFEST}", 10)
    for status, *command in [
        (0, "history", "s"),
        (0, "ls", "s"),
        (0, "ls", forged),
        (0, "convert", forged, "copy"),
        (2, "ls", forged, "--step", "7"),
        (2, "ls", forged, "--step", "best"),
        (2, "ls", f"{forged}/7"),
        (2, "ls", forged, "s/a", "--stats"),
        (2, "history", f"{forged}/1"),
        (2, "convert", forged, "other", "--at", "nothing"),
        (2, "convert", "copy", f"{forged}/1"),
        (3, "verify", forged),
        (3, "ls", f"{forged}/0"),
    ]:
        outcome = cli(*command, status=status)
        assert "\nFORGED" not in outcome.out + outcome.err, command


def test_the_select_that_verify_prints_runs_whatever_the_names(cli):
    names = ["a\tb", "a\nb", "\x1b[2J", "\0", "\u202e", "it's", r"a\tb", "a/*", "\U000e0001"]
    jaxckpt.save({name: doomed() for name in names} | {"atb": np.ones(2)}, "ckpt")
    advice_after_damage(Path("ckpt"))
    last = cli("verify", "ckpt", status=3).err.splitlines()[-1]
    cli("convert", "ckpt", "out", *shlex.split(last[last.index("--select") :].removesuffix(".")))
    assert {name: w.tolist() for name, w in jaxckpt.restore("out").items()} == {"atb": [1, 1]}


@pytest.mark.parametrize("name", ["my run", "it's\n$HOME\\"])
def test_the_command_that_ls_prints_runs(cli, name):
    fill(name, [5])
    typed = cli("ls", name).out.splitlines()[-1].partition("jaxckpt ls ")[2]
    path = subprocess.check_output(["bash", "-c", f"printf %s {typed}"], text=True)
    assert cli("ls", path, "--json").json["metadata"]["step"] == 5


def test_a_warning_of_history_names_its_run(cli):
    for name in ("first", "second"):
        fill(f"sweep/{name}", [1, 2])
    shutil.rmtree("sweep/second/2")
    assert "In second: Step 2 was saved whole, and is gone" in cli("history", "sweep").err
