"""Configs as metadata."""

import argparse
import dataclasses
import datetime
import decimal
import json
import typing
from pathlib import Path, PureWindowsPath

import attrs
import jax.numpy as jnp
import numpy as np
import pydantic
import pytest
from etils import epath
from ml_collections import ConfigDict, FrozenConfigDict
from omegaconf import OmegaConf

import jaxckpt
from jaxckpt.cli import main

PLAIN = {
    "paths": [Path("data/a b"), PureWindowsPath("C:/data")],
    "day": datetime.date(2020, 2, 29),
    "moment": datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.UTC),
    "others": (datetime.time(1, 2), datetime.timedelta(-1, 2, 3)),
    "dtypes": [jnp.bfloat16, np.float32, np.dtype("i2"), jnp.dtype("bfloat16")],
}


@dataclasses.dataclass
class Config:
    rate: float
    inner: object


@pytest.mark.parametrize("name", ["own", "a.safetensors", "a.npz", "orbax"])
def test_configs_come_back_as_dicts_and_what_they_hold_as_it_was(tmp_path, capsys, name):
    nested = ConfigDict({"a": {"b": 1}, "url": epath.Path("gs://bucket/data")})
    config = Config(0.1, [argparse.Namespace(**PLAIN), nested, FrozenConfigDict({"c": 2})])
    inner = [PLAIN, {"a": {"b": 1}, "url": "gs://bucket/data"}, {"c": 2}]
    format = name if name == "orbax" else None
    jaxckpt.save({"w": np.ones(1)}, tmp_path / name, metadata=config, format=format)
    jaxckpt.convert(tmp_path / name, tmp_path / "copy")
    for path in tmp_path / name, tmp_path / "copy":
        assert jaxckpt.inspect(path).metadata == {"rate": 0.1, "inner": inner}
    assert not main(["ls", str(tmp_path / name), "--json"])
    assert "data/a b" in str(json.loads(capsys.readouterr().out)["metadata"])


def test_what_cannot_be_stored_is_named_by_its_key(tmp_path):
    with pytest.raises(jaxckpt.UnsupportedError, match="at inner/file, cannot be stored"):
        jaxckpt.Run(tmp_path, metadata=Config(0.1, {"file": object()}))
    (circle := Config(0.1, [])).inner.extend([circle, circle])
    with pytest.raises(jaxckpt.UnsupportedError, match="contains itself"):
        jaxckpt.save(1, tmp_path, metadata=circle)


def test_any_path_like_is_stored_as_its_path(tmp_path):
    class Place:
        def __fspath__(self):
            return "gs://bucket/data"

    jaxckpt.save({}, tmp_path / "c", metadata={"data": Place()})
    assert jaxckpt.inspect(tmp_path / "c").metadata == {"data": "gs://bucket/data"}


def test_a_key_that_cannot_be_stored_is_refused_as_metadata(tmp_path):
    with pytest.raises(jaxckpt.UnsupportedError, match=r"metadata, at model, .*jaxckpt.register"):
        jaxckpt.save({}, tmp_path / "c", metadata={"model": {object(): 1}})


def stored(config, folder):
    """Return a config as a run gives it back, which must be as its step does."""
    with jaxckpt.Run(folder, metadata=config) as run:
        run.save(0, {}, metadata={"config": config})
    found = jaxckpt.Run(folder).metadata
    assert jaxckpt.inspect(folder).metadata["config"] == found
    return found


def test_hydras_config_is_stored_as_the_program_reads_it(tmp_path):
    written = {
        "rate": 0.1,
        "opt": {"betas": [0.9, "${rate}"], "stages": [{"sizes": [[1], []]}, None]},
        "same": "${opt.betas}",
        "unset": ["???", {"name": "???"}],
        "folder": "${hydra:runtime.output_dir}",
    }
    found = stored(OmegaConf.create(written), tmp_path)
    opt = {"betas": [0.9, 0.1], "stages": [{"sizes": [[1], []]}, None]}
    assert found == written | {"opt": opt, "same": [0.9, 0.1]}
    assert type(found["opt"]["betas"]) is list


def test_a_structured_config_of_hydra_is_stored(tmp_path):
    @dataclasses.dataclass
    class Schema:
        data: Path = Path("data")
        sizes: list[int] = dataclasses.field(default_factory=lambda: [1, 2])
        stages: list[int] | None = None

    expected = {"data": Path("data"), "sizes": [1, 2], "stages": None}
    assert stored(OmegaConf.structured(Schema), tmp_path) == expected


def test_an_attrs_config_is_stored(tmp_path):
    @attrs.define
    class Slotted:
        inner: object
        _sizes: tuple = (1, 2)
        later: int = attrs.field(init=False)

    config = Slotted([Slotted(Config(0.1, jnp.bfloat16))])
    inner = {"inner": {"rate": 0.1, "inner": jnp.bfloat16}, "_sizes": (1, 2)}
    assert stored(config, tmp_path) == {"inner": [inner], "_sizes": (1, 2)}


def test_a_pydantic_config_is_stored_whole(tmp_path):
    class Optimizer(pydantic.BaseModel):
        rate: float = 0.1

    class Adam(Optimizer):
        betas: tuple[float, float] = (0.9, 0.99)

    class Settings(pydantic.BaseModel, extra="allow"):
        optimizer: Optimizer
        sizes: pydantic.RootModel[list[int]]
        data: Path
        url: pydantic.AnyUrl
        price: decimal.Decimal

    config = Settings(
        optimizer=Adam(), sizes=[1], data="a", url="s3://b/c", price="0.10", dtype=jnp.bfloat16
    )
    assert stored(config, tmp_path) == {
        "optimizer": {"rate": 0.1, "betas": (0.9, 0.99)},
        "sizes": [1],
        "data": Path("a"),
        "url": "s3://b/c",
        "price": "0.10",
        "dtype": jnp.bfloat16,
    }


def test_what_a_pydantic_config_hides_is_not_stored(tmp_path):
    class Settings(pydantic.BaseModel):
        token: pydantic.SecretStr
        key: str = pydantic.Field(exclude=True)
        masked: typing.Annotated[str, pydantic.PlainSerializer(lambda _: "hidden")]

    config = Settings(token="hunter2", key="hunter2", masked="hunter2")
    assert stored(config, tmp_path) == {"token": "**********", "masked": "hidden"}


def test_what_pydantic_cannot_store_either_is_named_by_its_key(tmp_path):
    class Settings(pydantic.BaseModel):
        files: list[typing.Any]

    with pytest.raises(jaxckpt.UnsupportedError, match="at files/0, cannot be stored"):
        jaxckpt.Run(tmp_path, metadata=Settings(files=[object()]))


def test_a_subclass_of_list_or_tuple_is_stored_as_a_plain_one(tmp_path):
    class Commented(list):
        pass

    class Size(tuple):
        pass

    assert stored({"a": Commented([Size([1, 2])])}, tmp_path) == {"a": [(1, 2)]}
