"""What a `Run` shows in a terminal and in a notebook."""

import shutil

import pytest

import jaxckpt
from jaxckpt.native import manifest
from jaxckpt.native.read import NativeSource
from jaxckpt.runfolder.journal import Event
from jaxckpt.runfolder.state import Reach, RunState, record_events
from jaxckpt.stores.local import LocalStore
from tests.run.states import content, damage, fill, full_disk, slow_disk, state_of, write_orbax


def rows(run):
    """Return the words of each step's line after its date and time, by the step."""
    lines = [line.split() for line in repr(run).splitlines() if line.startswith("  ")]
    return {int(words[0]): words[3:] for words in lines[1:]}


def test_it_shows_steps_sizes_and_metrics_without_reading_or_changing(tmp_path, monkeypatch):
    run = fill(tmp_path, range(12), keep_best=("score", "max"), keep_last=20)
    run.report(0, {"score": 0.5})
    run.trim(10, "w")
    before = content(tmp_path)
    monkeypatch.setattr(NativeSource, "read", lambda *_: pytest.fail("An array was read."))
    run = jaxckpt.Run(tmp_path)
    shown = rows(run)
    assert list(shown) == [0, *range(2, 12)]
    assert shown[0] == ["512", "B", "0.5", "0", "best"]
    assert (shown[10][2:], shown[11][2:]) == (["10", "trimmed"], ["11", "latest"])
    for text in (repr(run), run._repr_html_()):
        assert "12 steps, latest 11, best 0 by max score" in text and "1 older step" in text
    assert content(tmp_path) == before
    assert str(run) == f"Run({str(tmp_path)!r})"


def test_names_are_escaped_and_metrics_are_bounded(tmp_path):
    with jaxckpt.Run(tmp_path / "<b>") as run:
        metrics = {"<script>\x1b": 1, "x" * 9999: 2} | {f"m{index}": 3 for index in range(500)}
        run.save(0, state_of(0), metrics=metrics)
    html = run._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html and "<b>" not in html
    assert "\x1b" not in repr(run) and "494 further metrics" in html and len(html) < 5000


def test_ten_thousand_steps_cost_a_few_manifests(tmp_path, monkeypatch):
    fill(tmp_path, [17, *range(9990, 10_000)], keep_best=("loss", "min"), keep_last=10_000)
    older = [number for number in range(9990) if number != 17]
    for number in older:
        (tmp_path / str(number)).mkdir()
    state = RunState.of(LocalStore(tmp_path)).refresh(Reach.JOURNAL)
    turn = state.journal.next_turn
    record_events(state, [Event(turn, "save", number, "a", {"loss": 99.0}) for number in older])
    opened = []
    read = manifest.read
    monkeypatch.setattr(manifest, "read", lambda *given: opened.append(given) or read(*given))
    html = jaxckpt.Run(tmp_path)._repr_html_()
    assert "10,000 steps, latest 9999, best 17" in html and len(html) < 10_000
    assert len(opened) == 11


def test_it_neither_waits_for_a_save_nor_takes_its_error(tmp_path):
    run = fill(tmp_path, [0])
    with slow_disk():
        run.save(1, state_of(1))
        assert "1 step, latest 0" in repr(run) and "under way" in run._repr_html_()
    run.wait()
    with full_disk():
        run.save(2, state_of(2))
        assert run.latest == 1  # This waits for the save to end.
    assert "A save has failed" in repr(run) and "A save has failed" in run._repr_html_()
    with pytest.raises(OSError, match="No space"):
        run.wait()
    assert "failed" not in repr(run).split(": ", 1)[1]


def test_it_raises_for_no_folder(tmp_path):
    (tmp_path / "file").touch()
    jaxckpt.save(1, tmp_path / "ckpt")
    for name, text in [("none", "no steps"), ("file", "is a file"), ("ckpt", "one checkpoint")]:
        run = jaxckpt.Run(tmp_path / name)
        assert text in repr(run) and text in run._repr_html_()
    assert not (tmp_path / "none").exists()


def test_a_step_that_is_damaged_or_gone_is_neither_best_nor_latest(tmp_path):
    run = fill(tmp_path, range(5), keep_best=("loss", "min"), keep_last=9)
    damage(tmp_path / "0", "manifest")
    damage(tmp_path / "4", "manifest")
    shutil.rmtree(tmp_path / "1")
    assert "2 steps, latest 3, best 2" in repr(run) and "read: step 0, 4" in repr(run)


def test_a_copy_without_its_journal_and_the_steps_of_orbax_are_shown(tmp_path):
    write_orbax(tmp_path / "checkpoint_0", state_of(0))
    fill(tmp_path, [1, 2], keep_best=("loss", "min"), keep_last=9)
    shutil.rmtree(tmp_path / ".history")
    shown = repr(jaxckpt.Run(tmp_path))
    assert "3 steps, latest 2, best 1" in shown and "Orbax's" in shown
