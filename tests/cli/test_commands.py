"""The command as a whole: its help, its process, and the commands that write."""

import os
import pty
import shlex
import subprocess
import sys
import tomllib

import flax.serialization
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
import safetensors.numpy

import jaxckpt
from jaxckpt.cli.output import duration
from tests import processes
from tests.trees import assert_identical

COMMANDS = ["convert", "rewrite", "ls", "verify", "diff", "plot", "history", "devices"]


def examples_in(help):
    return [line.strip() for line in help.splitlines() if line.startswith("    jaxckpt ")]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_with_examples_in_80_columns(cli, command):
    assert command in cli("--help").rows
    text = cli(command, "--help", columns=80).out
    assert any(example.startswith(f"jaxckpt {command}") for example in examples_in(text))
    assert "--json" in text
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize("command", [None, *COMMANDS])
@pytest.mark.sampled(4)
def test_the_examples_in_the_help_run(cli, command, case, tmp_path):
    params = {"conv1": np.ones((3, 3, 1, 2), "float32")}
    tree = {"params": params, "encoder": np.ones(2), "head": np.ones(2)}
    for name in "ab":
        with jaxckpt.Run(tmp_path / "runs" / name, keep_last=2, keep_best=("loss", "min")) as run:
            for step in (100, 200):
                run.save(step, tree, metrics={"loss": 1 / step})
    jaxckpt.save(tree, tmp_path / "ckpt")
    safetensors.numpy.save_file({"h.bias": np.ones(2)}, tmp_path / "model.safetensors")
    for name in ("model.pkl", "gpu.pkl", "gpu_model.pkl"):
        (tmp_path / name).write_bytes((case / "model.pkl").read_bytes())
    (tmp_path / "table.toml").write_text('bias = "h.bias"')
    if command == "diff":
        jaxckpt.convert(case / "model.pkl", tmp_path / "converted")
    examples = list(examples_in(cli(*filter(None, [command, "-h"])).out))
    assert examples
    for example in examples:
        cli(*shlex.split(example.split(" > ")[0].split(" && ")[0])[1:])


def test_version_is_that_of_the_project(cli, repository):
    project = tomllib.loads((repository / "pyproject.toml").read_text())["project"]
    assert cli("--version").out == f"jaxckpt {project['version']}\n"


@pytest.mark.slow
def test_help_needs_no_jax_and_looking_starts_no_backend(ckpt, case, tmp_path):
    processes.run(
        """
        import sys
        from jaxckpt.cli import main

        assert main(["ls", "--help"]) == 0 and "jax" not in sys.modules
        assert main(["convert", sys.argv[1], "new"]) == 0
        assert main(["ls", "ckpt", "--stats"]) == main(["verify", "ckpt"]) == 0
        assert main(["diff", "ckpt", "new"]) == 1
        """,
        case / "model.pkl",
        cwd=tmp_path,
        env={"JAX_PLATFORMS": "absent"},
    )


@pytest.mark.slow
def test_on_a_real_terminal_progress_goes_to_stderr(ckpt):
    reader, terminal = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-m", "jaxckpt", "verify", ckpt],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
    ) as process:
        assert process.stdout.read().startswith(b"Sound")
        assert process.wait() == 0
    assert b"Verifying" in os.read(reader, 1 << 16)
    os.close(reader)
    os.close(terminal)


def test_a_reader_that_leaves_early_causes_no_noise():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(
        [sys.executable, "-m", "jaxckpt", "--version"], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_convert_prints_what_it_found_in_a_gpu_pickle(cli, case):
    outcome = cli("convert", case / "model.pkl", "out")
    assert "3 parameters, 149 values" in outcome.out
    assert outcome.rows["weights"] == ["float32[14,9]", "W"]
    assert "not written (--keep-state keeps them)" in outcome.out
    assert outcome.out.endswith("Wrote out (jaxckpt): 3 arrays, 596 B\n")
    assert outcome.err == ""
    with np.load(case / "expected.npz") as expected:
        assert_identical(jaxckpt.restore("out", to="numpy")["weights"], expected["W"])


def test_convert_reports_in_json_and_can_keep_the_state(cli, case):
    report = cli("convert", case / "model.pkl", "out", "--keep-state", "--json").json
    assert (report["src_format"], report["dst_format"]) == ("pylearn2", "jaxckpt")
    names = {one["name"] for one in report["findings"] if one["role"] == "parameter"}
    assert names == {"W", "vb", "hb"}
    assert set(jaxckpt.inspect("out").tree) == {"params", "state"}


def test_convert_applies_its_options_in_order(cli, ckpt, state):
    options = "--at params --rename w=kernel --rename b=bias --select !bias --dtype float16"
    cli("convert", ckpt, "out.safetensors", *options.split())
    expected = {"kernel": state["params"]["w"].astype("float16")}
    assert_identical(safetensors.numpy.load_file("out.safetensors"), expected)


def test_convert_takes_a_format_and_bfloat16(cli, ckpt, tmp_path):
    cli("convert", ckpt, "out", "--format", "flax", "--dtype", "bfloat16")
    found = flax.serialization.msgpack_restore((tmp_path / "out").read_bytes())
    assert_identical(found["params"]["b"], np.array([3, -4], jnp.bfloat16))


def test_a_backslash_escapes_an_equals_sign_in_a_rename(cli):
    jaxckpt.save({"a=b": 1}, "in")
    cli("convert", "in", "out", "--rename", r"a\=b=c=d")
    assert jaxckpt.restore("out") == {"c=d": 1}


def test_rewrite_leaves_no_gpu_class(cli, case, tmp_path):
    assert b"CudaNdarray" in (case / "model.pkl").read_bytes()
    assert cli("rewrite", case / "model.pkl", "cpu.pkl").out.startswith("Wrote cpu.pkl for the CPU")
    assert b"CudaNdarray" not in (tmp_path / "cpu.pkl").read_bytes()
    assert cli("rewrite", "cpu.pkl", "gpu.pkl", "--device", "gpu", "--json").json["device"] == "gpu"
    assert b"CudaNdarray" in (tmp_path / "gpu.pkl").read_bytes()


def test_devices_lists_the_host_and_each_device(cli):
    host, *devices = cli("devices", "--json").json
    assert host["total"] == psutil.virtual_memory().total == host["used"] + host["free"]
    assert [device["name"] for device in devices] == [f"cpu:{n}" for n in range(8)]
    rows = cli("devices").rows
    assert rows["device"] == ["kind", "used", "free", "total"]
    assert rows["cpu:7"] == ["cpu", "-", "-", "-"]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0.0341, "34 ms"),
        (0.9999, "1 s"),
        (12.54, "12.5 s"),
        (59.99, "1 min 0 s"),
        (200, "3 min 20 s"),
        (3599.9, "1 h 0 min"),
        (2 * 86400 + 5 * 3600, "2 d 5 h"),
    ],
)
def test_durations_are_readable(seconds, text):
    assert duration(seconds) == text
