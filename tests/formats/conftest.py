from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh


@pytest.fixture(scope="session")
def grid():
    """A mesh of 2 by 4 devices."""
    return Mesh(np.array(jax.devices()).reshape(2, 4), ("x", "y"))


@pytest.fixture(scope="session")
def peer_files():
    return Path(__file__).parent / "data"


@pytest.fixture(scope="session")
def peer_scripts():
    return Path(__file__).parent / "peers"
