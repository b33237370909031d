"""`diff` and `verify`, and every reading command on every format."""

import shlex

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxckpt
from tests.trees import assert_identical


def test_diff_of_equal_checkpoints_exits_with_0(cli, ckpt, state):
    jaxckpt.save(state, "twin")
    assert cli("diff", ckpt, "twin").out == "Equal: 3 leaves\n"
    assert cli("diff", ckpt, "twin", "--json").json == {
        "equal": True,
        "changes": [],
        "unchanged": 3,
    }


def test_diff_lists_each_change_and_exits_with_1(cli, ckpt):
    jaxckpt.save({"params": {"w": np.ones(2), "b": np.array([3, -3], "f4")}, "new": 1}, "other")
    outcome = cli("diff", ckpt, "other", status=1)
    assert outcome.rows["params/w"] == ["reshaped", "float32[3,4]", "->", "float64[2]"]
    assert outcome.rows["params/b"] == ["changed", "1", "of", "2", "1", "0.2"]
    assert outcome.rows["step"] == ["removed", "7"]
    assert outcome.rows["new"] == ["added", "1"]
    assert outcome.out.endswith("Of 4 leaves, 1 reshaped, 1 changed, 1 removed, 1 added\n")
    found = cli("diff", ckpt, "other", "--json", status=1).json
    assert not found["equal"]
    assert [one["max_abs"] for one in found["changes"]] == [None, 1, None, None]


def test_diff_prints_every_change_however_many(cli):
    jaxckpt.save(list(range(100)), "a")
    jaxckpt.save(list(range(1, 101)), "b")
    assert cli("diff", "a", "b", status=1).rows["99"] == ["changed", "99", "->", "100"]


def test_verify_of_a_sound_checkpoint_or_run(cli, ckpt, run):
    assert cli("verify", ckpt).out.startswith("Sound: all 56 B match their checksums.")
    found = cli("verify", run, "--json").json
    assert (found["damaged"], found["steps"], found["nbytes"]) == (False, [0, 10, 20], 60)


@pytest.mark.parametrize("name", ["w", "it's $(here)", 'a/"b"\\', "*"])
def test_the_advice_of_verify_can_be_pasted_into_a_shell(cli, tmp_path, name):
    sound = np.arange(1 << 17, dtype="float32")
    jaxckpt.save({name: np.full(1 << 20, 0x55, "uint8"), "sound": sound}, "ckpt")
    file = next(one for one in tmp_path.glob("ckpt/*.data") if b"U" * 99 in one.read_bytes())
    file.write_bytes(file.read_bytes().replace(b"U" * 99, b"V" * 99, 1))
    outcome = cli("verify", "ckpt", "--json", status=3)
    assert [one["file"] for one in outcome.json["damage"]] == [file.name]
    assert file.name in outcome.err
    advice = outcome.err[outcome.err.index("--select") :].removesuffix(".\n")
    cli("convert", "ckpt", "rest", *shlex.split(advice))
    assert_identical(jaxckpt.restore("rest"), {"sound": sound})


def test_verify_gives_json_even_without_a_sound_manifest(cli, ckpt):
    (ckpt / "manifest.msgpack").write_bytes((ckpt / "manifest.msgpack").read_bytes()[:-1])
    assert cli("verify", ckpt, "--json", status=3).json["damaged"]


@pytest.mark.parametrize(
    ("format", "checked"),
    [("jaxckpt", True), ("orbax", False), ("safetensors", False), ("flax", False), ("npz", True)],
)
def test_each_command_reads_each_format(cli, ckpt, format, checked):
    cli("convert", ckpt, "out", "--format", format)
    found = cli("ls", "out", "--stats", "--json").json
    norms = {one["path"]: one["stats"]["norm"] for one in found["leaves"] if "stats" in one}
    assert (found["format"], norms["params/b"]) == (format, 5)
    assert ("has no checksums" not in cli("verify", "out").out) == checked
    cli("diff", ckpt, "out")
    drawn = cli("plot", "out", "-o", "out.svg", "--select", "params/w", "--json").json["drawn"]
    assert drawn == ["params/w"]


def test_an_orbax_manager_is_listed_at_its_newest_step_and_verified_at_each(cli, tmp_path):
    with ocp.CheckpointManager(tmp_path / "manager") as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(3, step)}))
    assert "This is step 2, the newest of 2" in cli("ls", "manager").out
    found = cli("verify", "manager", "--json").json
    assert (found["format"], found["steps"], found["has_checksums"]) == ("orbax", [1, 2], False)
    for file in tmp_path.glob("manager/1/**/d/*"):
        file.write_bytes(b"")
    damage = cli("verify", "manager", "--json", status=3).json["damage"]
    assert {one["file"].partition("/")[0] for one in damage} == {"1"}


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("formats/data/torch/module.pt", "torch"),
        ("legacy/data/cases/chainer-chain/model.h5", "hdf5"),
    ],
)
def test_each_command_reads_the_formats_that_are_only_read(cli, repository, name, format):
    path = repository / "tests" / name
    assert cli("ls", path, "--stats", "--json").json["format"] == format
    assert cli("verify", path, "--json").json["nbytes"] > 0
    cli("convert", path, "out")
    cli("diff", path, "out")
