import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.legacy.cudamat.conftest import expected, pbtxt, weights  # noqa: F401
from tests.legacy.forward.conftest import _forget_added_rules, case, trained  # noqa: F401


@pytest.fixture
def path(tmp_path):
    """Where nothing is yet."""
    return tmp_path / "ckpt"
