import json
import sys
from typing import NamedTuple

import numpy as np
import pytest

import jaxckpt
from jaxckpt.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        """The output, read as a strict parser would: NaN and Infinity are not JSON."""
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def rows(self):
        """The words of each line, under the first of them."""
        return {words[0]: words[1:] for line in self.out.splitlines() if (words := line.split())}


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command in `tmp_path`, and require an exit status. `columns` makes it a terminal."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0, columns=None):
        capsys.readouterr()
        with monkeypatch.context() as patch:
            if columns:
                patch.setenv("COLUMNS", str(columns))
                patch.setattr(sys.stdout, "isatty", lambda: True)
            outcome = Outcome(main([str(one) for one in arguments]), *capsys.readouterr())
        assert outcome.status == status, outcome.err
        assert "Traceback" not in outcome.err
        assert "unexpected" not in outcome.err
        return outcome

    return run


@pytest.fixture
def state():
    weights = np.arange(12, dtype="float32").reshape(3, 4)
    return {"params": {"w": weights, "b": np.array([3, -4], "float32")}, "step": 7}


@pytest.fixture
def ckpt(state, tmp_path):
    jaxckpt.save(state, tmp_path / "ckpt", metadata={"lr": 0.5})
    return tmp_path / "ckpt"


@pytest.fixture
def run(tmp_path):
    """Steps 0, 10 and 20. Only the last two have an accuracy."""
    with jaxckpt.Run(tmp_path / "run") as saving:
        for step, loss in [(0, 2.0), (10, 1 / 3), (20, 0.25)]:
            metrics = {"loss": loss} | ({"accuracy": step / 40} if step else {})
            saving.save(step, {"w": np.full(5, step, "float32")}, metrics=metrics)
    return tmp_path / "run"


@pytest.fixture
def case(repository):
    """A denoising autoencoder that pylearn2 trained, beside pylearn2's own account of it."""
    return repository / "tests/legacy/data/cases/pylearn2-dae-gpu"
