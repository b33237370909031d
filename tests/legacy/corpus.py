"""The models that the real libraries saved, and what those libraries said of them."""

import hashlib
import json
from collections import Counter
from pathlib import Path

import jax
import numpy as np

DATA = Path(__file__).parent / "data"
_NOT_MODELS = ("expected.npz", "after3.h5", "optimizer.npz", "optimizer.h5")


def fingerprint(array):
    """Return the shape, dtype and SHA-256 of an array's little-endian bytes in C order."""
    array = np.asarray(array)
    data = array.astype(array.dtype.newbyteorder("<")).tobytes()
    return tuple(array.shape), array.dtype.name, hashlib.sha256(data).hexdigest()


def fingerprints(*trees):
    return Counter(fingerprint(leaf) for leaf in jax.tree.leaves(trees))


def description(case):
    return json.loads((case / "case.json").read_text())


def model_files(case):
    names = description(case)["files"]
    files = [case / n for n in names if n not in _NOT_MODELS and not n.endswith(".pbtxt")]
    assert files, f"{case} has no model, so a loop over its models would check nothing."
    return files


def expected_parameters(case):
    """Return a case's trained parameters, and Chainer's running statistics."""
    with np.load(case / "expected.npz") as expected:
        names = description(case)["param_names"]
        keys = [name if name in expected else f"param__{name}" for name in names]
        keys += [k for k in expected if k.startswith("persistent__") and not k.endswith("/N")]
        return [expected[key] for key in keys]


def paths(model, role="parameter"):
    return [finding.path for finding in model.report if finding.role == role]
