"""Installed outside the checkout, with only its required dependencies, the package works."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import importlib.resources, sys, jax.numpy as jnp, jaxckpt
assert jaxckpt.__file__.startswith(sys.prefix)
assert importlib.resources.files("jaxckpt").joinpath("py.typed").is_file()
for format in ("jaxckpt", "orbax", "safetensors", "flax", "npz"):
    jaxckpt.save({"w": jnp.arange(3.0)}, format, format=format)
    assert jaxckpt.restore(format)["w"].tolist() == [0, 1, 2]
assert jaxckpt.restore("converted")["h0"]["W"].ndim == 2
try:
    jaxckpt.save({}, "s3://bucket/key")
except jaxckpt.UnsupportedError as error:
    print(error)
"""


@pytest.mark.download
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_saves_restores_and_converts(source, repository, tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}

    def call(*command):
        options = {"cwd": tmp_path, "env": environment, "text": True, "check": True}
        return subprocess.run(command, stdout=subprocess.PIPE, **options).stdout

    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", repository)
        (requirement,) = (tmp_path / "dist").iterdir()
    call(sys.executable, "-m", "venv", "env")
    call("env/bin/pip", "install", "--quiet", "--no-compile", requirement)
    pickle = repository / "examples" / "data" / "pylearn2_mlp_gpu.pkl"
    assert "h0/W" in call("env/bin/jaxckpt", "convert", pickle, "converted")
    environment |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_ACCESS_KEY_ID": "dummy"}
    environment |= {"AWS_SECRET_ACCESS_KEY": "dummy"}
    assert "pip install" in call("env/bin/python", "-c", PROGRAM)
