import re
import runpy
import shutil
import sys

import jax
import numpy as np
import pytest

import jaxckpt


@pytest.fixture
def run(repository, monkeypatch, capsys):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(repository / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def test_a_chain_composed_from_its_links_gives_chainers_output(run):
    errors = re.findall(r"differs from Chainer's by (\S+)", run("chainer_links.py"))
    assert len(errors) == 2
    assert all(float(error) < 1e-5 for error in errors)


@pytest.mark.system
def test_a_gpu_model_is_converted_tuned_on_a_mesh_and_saved(run, repository, tmp_path):
    assert "on 8 devices" in run("finetune_legacy_model.py", tmp_path)
    model = jaxckpt.legacy.load(repository / "examples/data/pylearn2_mlp_gpu.pkl")
    converted, tuned = (jaxckpt.restore(tmp_path / name) for name in ("converted", "tuned"))
    jax.tree.map(np.testing.assert_array_equal, converted, model.params)
    assert len(tuned["h0"]["W"].sharding.device_set) == 8

    x = np.random.default_rng(12345).normal(size=(400, 12))
    before, after = (
        np.mean(np.argmax(model.apply(params, x), axis=1) == x[:, :4].argmax(axis=1))
        for params in (converted, tuned)
    )
    assert before < 0.5 < 0.9 < after


@pytest.mark.system
def test_each_line_of_the_migration_tables_runs(repository, tmp_path, monkeypatch):
    page = (repository / "docs/migrating.md").read_text(encoding="utf-8")
    lines = re.findall(r"^\| .+ \| `(.+)` \|$", page, re.MULTILINE)
    rows = [row for row in page.splitlines() if row.startswith("| ") and row != "| Old | New |"]
    assert len(lines) == len(rows) > 20
    shutil.copytree(repository / "examples/data", tmp_path / "examples/data")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join([re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], *lines]), names)
    assert names["inputs"].shape == (5, 12)
    np.testing.assert_allclose(names["p"], 1 / 12)
