"""Bad input gets a short message on stderr and an exit status, and nothing is lost."""

import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import jaxckpt
from jaxckpt.cli import main
from tests import processes

READERS = {
    "ls": [],
    "verify": [],
    "history": [],
    "plot": ["-o", "out.png"],
    "diff": ["ckpt"],
    "convert": ["out"],
    "rewrite": ["out"],
}

BAD_FILES = {
    "empty": b"",
    "web page": b"<!DOCTYPE html>\n<html><body>Not Found</body></html>\n",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"0" * 64),
    "no arrays": b"\x80\x02}q\x00X\x01\x00\x00\x00aq\x01K\x01s.",
}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refused(cli, *arguments, status=2):
    """Return the message of a command that must fail and change nothing."""
    before = files_in(Path.cwd())
    outcome = cli(*arguments, status=status)
    assert outcome.out == ""
    assert files_in(Path.cwd()) == before
    assert not Path("out").exists()
    return outcome.err


@pytest.mark.parametrize("command", READERS)
@pytest.mark.parametrize("path", ["absent", "notes", "", "unknown://model"])
def test_a_path_with_no_checkpoint_is_one_line(cli, ckpt, tmp_path, command, path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/todo.txt").write_text("train")
    message = refused(cli, command, path, *READERS[command])
    assert message.startswith("jaxckpt: ")
    assert message.count("\n") == 1
    assert path[:3] in message


@pytest.mark.parametrize("command", ["ls", "convert"])
@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_file_that_is_no_model_is_named_for_what_it_is(cli, tmp_path, command, kind):
    (tmp_path / "model.pkl").write_bytes(BAD_FILES[kind])
    status = 2 if kind == "no arrays" else 3
    assert kind in refused(cli, command, "model.pkl", *READERS[command], status=status)


@pytest.mark.parametrize("command", READERS)
def test_a_cut_pickle_exits_with_3(cli, ckpt, case, tmp_path, command):
    (tmp_path / "model.pkl").write_bytes((case / "model.pkl").read_bytes()[:9000])
    assert "cut short" in refused(cli, command, "model.pkl", *READERS[command], status=3)


def test_a_missing_side_file_is_named(cli, repository, tmp_path):
    (tmp_path / "old.pkl").write_bytes(
        (repository / "tests/legacy/data/joblib/old.pkl").read_bytes()
    )
    assert "old.pkl_01.npy" in refused(cli, "convert", "old.pkl", "out")


@pytest.mark.parametrize("command", ["plot", "diff", "convert"])
@pytest.mark.parametrize("pattern", ["*.data", "manifest.msgpack"])
def test_a_cut_checkpoint_exits_with_3(cli, ckpt, command, pattern):
    (file,) = ckpt.glob(pattern)
    file.write_bytes(file.read_bytes()[:20])
    assert file.name in refused(cli, command, ckpt, *READERS[command], status=3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--at parms", "nothing at 'parms'"),
        ("--select nothing", "matches nothing"),
        ("--rename w", "is not OLD=NEW"),
        ("--rename step=a --rename step=b", "a second time"),
        ("--dtype int8", "--dtype int8 will not do: it takes a floating type"),
        ("--format zip", "no format 'zip'"),
        ("--keep-state", "--keep-state is for a legacy file"),
        ("--fast", "--fast"),
    ],
)
def test_a_bad_option_is_explained(cli, ckpt, options, words):
    assert words in refused(cli, "convert", ckpt, "out", *options.split())


def test_a_leaf_that_the_format_cannot_hold_is_named(cli):
    jaxckpt.save({"labels": np.array(["cat", "dog"])}, "in")
    assert "labels" in refused(cli, "convert", "in", "out.safetensors")


@pytest.mark.parametrize(
    "command",
    [
        "convert {} taken",
        "convert {} taken.safetensors",
        "convert {} taken.npz",
        "rewrite {} taken.pkl",
        "plot {} --select hidbias -o taken.png",
    ],
)
def test_nothing_is_replaced_without_overwrite(cli, case, command):
    arguments = [word.format(case / "model.pkl") for word in command.split()]
    target = Path(arguments[-1])
    if arguments[0] != "convert":
        target.write_text("precious")
    else:
        jaxckpt.save({"precious": 1}, target)
    assert "pass --overwrite" in refused(cli, *arguments)
    before = files_in(Path.cwd())
    cli(*arguments, "--overwrite")
    assert files_in(Path.cwd()) != before


@pytest.mark.parametrize("command", ["convert", "rewrite"])
def test_the_input_is_never_the_output(cli, case, tmp_path, command):
    (tmp_path / "model.pkl").write_bytes((case / "model.pkl").read_bytes())
    (tmp_path / "link.pkl").symlink_to("model.pkl")
    assert "another" in refused(cli, command, "model.pkl", "link.pkl", "--overwrite")


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("ckpt", "is a folder"),
        ("out/", "is a folder"),
        ("", "is empty"),
        ("out.jpg", "must end in .png"),
        ("ckpt/manifest.msgpack/out.png", "manifest.msgpack"),
    ],
)
def test_a_bad_place_for_a_picture_is_explained(cli, ckpt, output, words):
    assert words in refused(cli, "plot", ckpt, "--select", "params/b", "-o", output)


def test_without_matplotlib_plot_gives_the_install_command(cli, ckpt, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install 'jaxckpt[plot]'" in refused(cli, "plot", ckpt, "-o", "out.png")


@pytest.mark.slow
def test_a_write_that_the_disk_refuses_keeps_the_old_output(ckpt, tmp_path):
    jaxckpt.save({"w": np.ones(1 << 18)}, tmp_path / "large")
    jaxckpt.save({"w": np.ones(2)}, tmp_path / "old.npz")
    before = files_in(tmp_path)
    code = """
        import resource, sys
        from jaxckpt.cli import main

        sys.dont_write_bytecode = True
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        print([main(["convert", "large", old, "--overwrite"]) for old in ("ckpt", "old.npz")])
        """
    result = processes.finish(processes.start(code, cwd=tmp_path))
    assert result.stdout == "[2, 2]\n"
    first, second = result.stderr.splitlines()
    assert "ckpt" in first
    assert "old.npz" in second
    assert all("File too large" in line for line in (first, second))
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (KeyboardInterrupt(), 130, "interrupted"),
        (MemoryError(), 2, "out of memory"),
        (EOFError("a fault of ours"), 2, "python -X dev"),
        (KeyError("a fault of ours"), 2, "python -X dev"),
    ],
)
def test_no_other_failure_looks_like_a_difference(monkeypatch, capsys, error, status, words):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("jaxckpt.api.diff.diff", fail)
    assert main(["diff", "a", "b"]) == status
    assert words in capsys.readouterr().err


def test_ctrl_c_while_jax_is_imported_ends_the_process_quietly():
    code = """
        import signal, sys
        from jaxckpt.cli import main

        def interrupt(event, arguments):
            if event == "import" and arguments[0] == "numpy":
                signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(interrupt)
        main(["devices"])
        """
    result = processes.finish(processes.start(code))
    assert (result.returncode, result.stderr) == (-signal.SIGINT, "")


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line(cli, monkeypatch):
    monkeypatch.setattr(jaxckpt, "convert", lambda *_, **__: warnings.warn("mind", stacklevel=1))
    assert cli("convert", "a", "b").err == "jaxckpt: warning: mind\n"
