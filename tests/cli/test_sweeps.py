"""`--step`, and several runs side by side."""

import csv
import shutil
from xml.etree import ElementTree

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxckpt
from jaxckpt.cli.sweeps import short_names
from tests.run.states import damage

LOSSES = {"a": [3.0, 1.0, 2.0], "b2": [4.0, 3.0, 0.5], "b10": [9.0, 8.0]}


def train(folder, losses, rate=0.1, keep_best=("loss", "min"), **options):
    config = {"optimizer": {"rate": rate, "name": "adam"}, "width": 8}
    with jaxckpt.Run(folder, keep_last=1, keep_best=keep_best, metadata=config, **options) as run:
        for step, loss in enumerate(losses):
            run.save(1000 * step, {"w": np.full(100, step, "f4")}, metrics={"loss": loss})


def manage(folder, losses):
    options = ocp.CheckpointManagerOptions(best_fn=lambda m: m["loss"], step_prefix="step")
    with ocp.CheckpointManager(folder, options=options, metadata={"width": 9}) as manager:
        for step, loss in enumerate(losses):
            state = ocp.args.StandardSave({"w": np.full(100, step, "f4")})
            manager.save(step, args=state, metrics={"loss": loss})


@pytest.fixture
def runs(tmp_path):
    for rate, (name, losses) in enumerate(LOSSES.items()):
        train(tmp_path / "runs" / name, losses, rate)
    return tmp_path / "runs"


@pytest.mark.parametrize("step", ["best", "BEST", "1000", " 1,000", "1_000", "01000"])
def test_step_chooses_what_each_command_reads(cli, runs, step):
    (leaf,) = cli("ls", "runs/a", "--step", step, "--stats", "--json").json["leaves"]
    assert leaf["stats"]["mean"] == 1
    cli("convert", "runs/a", "out.npz", "--step", step)
    assert np.load("out.npz")["w"].tolist() == [1] * 100


def test_step_spares_verify_and_plot_the_other_steps(cli, runs):
    damage(runs / "a/2000")
    assert "Sound" in cli("verify", "runs/a", "--step", "best").out
    assert cli("plot", "runs/a", "--step", "1000", "-o", "w.png", "--json").json["drawn"] == ["w"]
    cli("verify", "runs/a", "--step", "2000", status=3)


def test_step_finds_orbaxs_steps_under_their_own_names(cli, tmp_path):
    manage(tmp_path / "theirs", [2.0, 1.0, 3.0])
    train(tmp_path / "ours", [5.0])
    shutil.copytree(tmp_path / "ours/.history", tmp_path / "theirs/.history")
    for step in ("1", "best"):
        cli("convert", "theirs", "out.npz", "--step", step, "--overwrite")
        assert np.load("out.npz")["w"][0] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ls runs/a --step 7", "has no step 7. The nearest that it has: 1000, 2000."),
        ("ls runs/a --step latest", "takes a whole number or best"),
        ("ls runs/a --step=-1", "takes a whole number or best"),
        ("ls runs/a --step 1,5", "takes a whole number or best"),
        ("ls runs/a --step 1.000", "takes a whole number or best"),
        ("verify runs/a/1000 --step 1000", "--step is for a run"),
        ("ls runs --step best", "--step is for a run"),
        ("ls runs/a runs/b2 --step 0", "--step takes one path"),
        ("ls run --step best", "no stored keep_best"),
        ("ls runs --stats", "take one run, such as"),
        ("ls runs/a/1000 runs/a/2000", "None of these paths is a run"),
        ("plot runs/a --history --step 0 -o a.png", "Leave out --step"),
        ("plot runs/a runs/b2 -o a.png", "without --history, plot takes one path"),
        ("history runs --select nothing", "nothing"),
    ],
)
@pytest.mark.sampled(5)
def test_a_choice_that_cannot_be_met_says_why(cli, runs, run, arguments, message):
    assert message in cli(*arguments.split(), status=2).err


def test_ls_gives_a_row_for_each_run(cli, runs):
    (runs / "notes.txt").touch()
    shown = cli("ls", "runs", columns=80)
    assert shown.out == cli("ls", *sorted(runs.iterdir()), columns=80).out
    assert list(shown.rows)[2:5] == ["a", "b2", "b10"]
    assert " ".join(shown.rows["run"]) == "steps newest disk min loss at step optimizer/rate"
    assert shown.rows["a"][:2] + shown.rows["a"][4:] == ["2", "2000", "1", "1000", "0"]
    assert shown.out.endswith(f"Not a run: {runs / 'notes.txt'}\n")
    first = cli("ls", "runs", "--json").json["runs"][0]
    assert first["best"] == {"metric": "loss", "mode": "min", "step": 1000, "value": 1}
    assert first["nbytes_on_disk"] == sum(f.stat().st_size for f in runs.glob("a/[0-9]*/*"))


def test_ls_takes_runs_of_any_kind_one_folder_further_down(cli, tmp_path):
    train(tmp_path / "sweep/0/checkpoints", [2.0, 1.0], keep_best=None)
    manage(tmp_path / "sweep/1/checkpoints", [5.0, 6.0])
    train(tmp_path / "sweep/2/checkpoints", [1.0, 2.0], keep_best=("loss", "max"))
    jaxckpt.Run(tmp_path / "sweep/2/checkpoints").rewind(-1)
    (tmp_path / "sweep/latest").symlink_to("nowhere")
    found = cli("ls", "sweep", "--json").json
    assert [(run["name"], run["steps"], run["metrics"]) for run in found["runs"]] == [
        ("0", [1000], {"loss": 1}),
        ("1", [0, 1], {"loss": 6}),
        ("2", [], {}),
    ]
    assert found["differing"] == ["optimizer", "width"] and len(found["others"]) == 1
    assert "last loss" in cli("ls", "sweep").out


def test_a_damaged_step_is_not_shown_as_the_best_or_the_newest(cli, runs):
    damage(runs / "a/1000", "manifest")
    damage(runs / "b2/2000", "manifest")
    outcome = cli("ls", "runs", "--json")
    first, second, _ = outcome.json["runs"]
    assert (first["best"]["step"], second["best"], second["steps"]) == (2000, None, [])
    assert "In a: Step 1000 is damaged" in outcome.err and "In b2: Step 2000" in outcome.err


def test_history_puts_the_curves_side_by_side(cli, runs):
    shown = cli("history", "runs")
    assert shown.rows["step"] == ["a", "b2", "b10"] and shown.rows["2,000"] == ["2", "0.5"]
    header, *rows = csv.reader(cli("history", "runs/b2", "runs/a", "--csv").out.splitlines())
    assert header == ["step", "loss (a)", "loss (b2)"] and rows[1] == ["1000", "1.0", "3.0"]
    found = cli("history", "runs", "--select", "loss", "--json").json
    assert {name: curve["value"] for name, curve in found["loss"].items()} == LOSSES


def test_history_names_what_has_no_curves(cli, runs, tmp_path):
    manage(runs / "theirs", [7.0])
    with jaxckpt.Run(runs / "bare") as run:
        run.save(0, 0)
    (runs / "notes.txt").write_text("The second sweep.")
    for paths in ([runs], sorted(runs.iterdir())):
        outcome = cli("history", *paths, "--json")
        assert list(outcome.json["loss"]) == [*LOSSES, "theirs"]
        assert "No training curves in bare" in outcome.err and "notes.txt" in outcome.err
    assert cli("history", runs / "theirs", "--json").json == {"loss": {"value": [7], "step": [0]}}


def test_the_plot_names_each_run_once(cli, runs):
    assert cli("plot", "runs", "--history", "-o", "a.svg", "--json").json["drawn"] == ["loss"]
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    texts = [
        one.text.strip() for one in ElementTree.parse("a.svg", parser).iter(ElementTree.Comment)
    ]
    assert [text for text in texts if text in LOSSES] == list(LOSSES)


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["x/a/ckpt", "x/b/ckpt/", "x/./a/ckpt"], ["a", "b"]),
        (["x/a", "x/a/a"], ["a", "a/a"]),
        (["x/lr1/s0", "x/lr1/s1", "x/lr2/s0"], ["lr1/s0", "lr1/s1", "lr2/s0"]),
        (["x/only"], ["only"]),
    ],
)
def test_names_drop_what_all_paths_share(paths, names):
    assert list(short_names(paths)) == names


def test_configs_that_differ_everywhere_do_not_flood_the_table(cli):
    def sweep(folder, config):
        for seed in (0, 1):
            with jaxckpt.Run(f"{folder}/{seed}", metadata=config(seed)) as run:
                run.save(0, 0)

    sweep("wide", lambda seed: {f"key{n}": seed for n in range(50)})
    shown = cli("ls", "wide")
    assert shown.rows["run"][-1] == "key19" and "differ at 50 keys" in shown.out
    sweep("greedy", lambda seed: {"x" * 100_000: dict.fromkeys(range(5000), seed)})
    assert "JAXCKPT_MAX_EXPANDED_BYTES" in cli("ls", "greedy", status=2).err
