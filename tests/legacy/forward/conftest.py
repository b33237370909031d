import numpy as np
import pytest

from jaxckpt import legacy
from jaxckpt.legacy.forward import registry
from tests.legacy.corpus import DATA


@pytest.fixture(autouse=True)
def _forget_added_rules(monkeypatch):
    monkeypatch.setattr(registry, "_added", {})


@pytest.fixture
def case(tmp_path):
    """Open a saved model and its library's results, maybe after replacing text in its pickle."""

    def open_case(name, file="model.pkl", replacing=None):
        path = DATA / "cases" / name / file
        with np.load(path.with_name("expected.npz")) as results:
            expected = dict(results)
        if replacing is not None:
            old, new = replacing
            content = path.read_bytes()
            assert old in content
            path = tmp_path / file
            path.write_bytes(content.replace(old, new))
        return legacy.load(path), expected

    return open_case
