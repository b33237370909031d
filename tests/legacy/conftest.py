import pickle

import pytest


@pytest.fixture
def written(tmp_path):
    """Write bytes, or the pickle of any other value, to a file whose name tells nothing."""

    def write(content, name="model"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
        return path

    return write
