"""The options of `diff`, and `convert --compress`."""

import numpy as np

import jaxckpt
from tests.trees import assert_identical


def test_diff_takes_patterns_and_tolerances(cli, ckpt, state):
    state["params"]["b"] += np.float32(0.25)
    jaxckpt.save(state | {"step": 70}, "other")
    assert "Equal: 1 leaf" in cli("diff", ckpt, "other", "--select", "params/w").out
    near = ["diff", ckpt, "other", "--select", "params"]
    assert "within the tolerance" in cli(*near, "--atol", "0.25").out
    assert cli(*near, "--rtol", "0.08", "--json").json["equal"]
    assert cli(*near, "--rtol", "0.07", status=1).rows["params/b"][:4] == [
        "changed",
        "1",
        "of",
        "2",
    ]
    assert "rtol must be" in cli(*near, "--rtol", "nan", status=2).err
    assert "matches nothing" in cli(*near, "--select", "parms", status=2).err


def test_diff_sorts_the_largest_change_first(cli):
    ones = np.ones(2)
    a = {"step": 1, "cast": ones, "small": 1000 * ones, "large": ones, "bias": 0 * ones}
    b = {"step": 2, "cast": ones.astype("f4"), "small": 1010 * ones, "large": 2 * ones}
    a |= {"gone": ones, "inf": ones, "nan": ones}
    b |= {"bias": ones / 9, "inf": ones * np.inf, "nan": np.array([1, np.nan])}
    jaxckpt.save(a, "a")
    jaxckpt.save(b, "b")
    expected = ["nan", "inf", "gone", "bias", "large", "small", "cast", "step"]
    changes = cli("diff", "a", "b", "--sort", "--json", status=1).json["changes"]
    assert [change["path"] for change in changes] == expected
    assert [
        name for name in cli("diff", "a", "b", "--sort", status=1).rows if name in a
    ] == expected
    assert [name for name in cli("diff", "a", "b", status=1).rows if name in a] == list(a)


def test_convert_compresses_only_if_asked(cli, tmp_path):
    def size_of(name):
        return sum(file.stat().st_size for file in (tmp_path / name).iterdir())

    state = {"w": np.arange(50_000.0)}
    jaxckpt.save(state, "a.npz")
    cli("convert", "a.npz", "small", "--compress")
    cli("convert", "small", "plain")
    assert 2 * size_of("small") < state["w"].nbytes < size_of("plain")
    assert_identical(jaxckpt.restore("small", state), state)
    refusal = cli("convert", "small", "b.npz", "--compress", status=2).err
    assert "own format, not to npz" in refusal and not (tmp_path / "b.npz").exists()
