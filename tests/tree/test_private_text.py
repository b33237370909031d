"""An export holds no free text of a module's settings, and those are still compared."""

import base64
import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
import safetensors
from flax import nnx

import jaxckpt

TOKEN = "hunter"


class Module(nnx.Module):
    def __init__(self, token=TOKEN, padding="SAME"):
        self.config = {"hub": {"token": token}, "width": 2}
        self.files, self.padding = (f"/home/{token}/data",), padding
        self.w = nnx.Param(jnp.ones(2))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Static:
    w: jax.Array
    folder: str = dataclasses.field(metadata={"static": True})


def hidden_in(path):
    with safetensors.safe_open(path, "np") as file:
        return base64.b64decode(file.metadata()["jaxckpt"].partition(":")[2])


def test_the_text_of_a_config_is_in_no_export_and_is_still_compared(tmp_path):
    jaxckpt.save(Module(), saved := tmp_path / "saved.safetensors")
    jaxckpt.save(Module(), tmp_path / "own")
    jaxckpt.convert(tmp_path / "own", converted := tmp_path / "converted.safetensors")
    for path in saved, converted:
        assert b"SAME" in hidden_in(path) and TOKEN.encode() not in hidden_in(path)
        assert jaxckpt.restore(path, Module()).w[...].tolist() == [1, 1]
        with pytest.warns(jaxckpt.CheckpointWarning, match=r"(?s)token is '\(other text.*'SAME'"):
            jaxckpt.restore(path, Module("another", "VALID"))


def test_static_text_is_converted_only_with_the_metadata(tmp_path):
    jaxckpt.save(model := Static(jnp.ones(2), f"/home/{TOKEN}"), tmp_path / "own")
    report = jaxckpt.convert(tmp_path / "own", path := tmp_path / "a.safetensors")
    assert [one.name for one in report.left_out] == ["static data"]
    assert TOKEN.encode() not in hidden_in(path)
    assert eqx.tree_equal(jaxckpt.restore(path, model), model)
    jaxckpt.convert(tmp_path / "own", path, keep_metadata=True, overwrite=True)
    assert eqx.tree_equal(jaxckpt.restore(path), model)


def test_a_warning_says_so_if_the_difference_is_in_a_urls_hidden_query(tmp_path):
    jaxckpt.save(Static(jnp.ones(2), "https://example.org/data?key=1"), tmp_path)
    with pytest.warns(jaxckpt.CheckpointWarning, match="/data' in both, and differs in a part"):
        jaxckpt.restore(tmp_path, Static(jnp.ones(2), "https://example.org/data?key=2"))
