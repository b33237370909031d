"""Keras' JSON and YAML as plain data, and where they lie beside the weights."""

import json
import os
from typing import Any

import numpy as np

from jaxckpt.errors import CheckpointError, CorruptError, NotFoundError
from jaxckpt.stores import Location, open_store
from jaxckpt.text import printable, typed_lines, without_secrets

_SUFFIXES = (".json", ".yaml", ".yml")
_MOST_BESIDE = 50
_LARGEST = 20_000_000


def read(path: Location) -> Any:
    """Return what a JSON or YAML file holds."""
    folder, name = open_store(path).split()
    shown = printable(without_secrets(path))
    try:
        with folder.open(name) as file:
            lines = typed_lines(file.stream.read()) if file.size <= _LARGEST else None
    except FileNotFoundError:
        raise NotFoundError(f"There is no config file at {shown}.") from None
    if lines is None:
        raise CorruptError(f"{shown} is not what Keras' to_json or to_yaml writes.")
    return parse("\n".join(lines), shown)


def parse(text: str, shown: str) -> Any:
    """Return what some JSON or YAML holds. Nothing that a tag of YAML names is called."""
    import yaml

    class Loader(yaml.SafeLoader):
        pass

    Loader.add_multi_constructor("tag:yaml.org,2002:python/", _python_value)
    try:
        found = json.loads(text) if text.lstrip()[:1] in '{["' else yaml.load(text, Loader)
    except (ValueError, LookupError, TypeError, RecursionError, yaml.YAMLError) as error:
        reason = printable(" ".join(str(error).split())[:300])
        raise CorruptError(f"{shown} is not valid JSON or YAML: {reason}") from None
    # Many scripts passed the text of `to_json` to `json.dump`, which encoded it twice.
    return parse(found, shown) if isinstance(found, str) and found[:1] == "{" else found


def _python_value(loader: Any, tag: str, node: Any) -> Any:
    """Return a value that `yaml.dump` has tagged. Any object but a NumPy number stays its tag."""
    if tag in ("tuple", "list"):
        return loader.construct_sequence(node, deep=True)
    if tag in ("str", "unicode", "long"):
        return int(node.value) if tag == "long" else node.value
    if tag.endswith(":numpy.dtype"):
        return np.dtype(loader.construct_mapping(node, deep=True)["args"][0])
    if tag.endswith("multiarray.scalar"):
        dtype, data = loader.construct_sequence(node, deep=True)
    elif tag.endswith("multiarray._reconstruct"):
        _, _, dtype, _, data = loader.construct_mapping(node, deep=True)["state"]
    else:
        return tag
    values = np.frombuffer(data.encode() if isinstance(data, str) else data, dtype)
    return values.item() if values.size == 1 else values.tolist()


def is_architecture(config: Any) -> bool:
    """Tell whether plain data has the form of what Keras' `get_config` or `to_json` gives."""
    if isinstance(config, list):
        return bool(config) and isinstance(config[0], dict) and "class_name" in config[0]
    keys = config.keys() if isinstance(config, dict) else set()
    return any(keys >= set(marks) for marks in _MARKS)


_MARKS = ("class_name", "config"), ("name", "layers"), ("name", "node_config")


def beside(weights: str) -> dict[str, Any]:
    """Return the architectures beside a file: the one of the same stem, or else all."""
    folder, name = open_store(weights).split()
    own = [os.path.splitext(name)[0] + suffix for suffix in _SUFFIXES]
    try:
        others = sorted(entry for entry in folder.names() if entry.lower().endswith(_SUFFIXES))
        own = [entry for entry in own if entry in others]
    except (ConnectionError, TimeoutError):
        raise
    except (OSError, CheckpointError):  # A folder on a web server cannot be listed.
        others = []
    found = {}
    for candidate in [*own, *others[:_MOST_BESIDE]]:
        try:
            config = read(folder.child(candidate))
        except (ConnectionError, TimeoutError):
            raise
        except (OSError, CheckpointError):
            if candidate in own and others:
                raise
            continue
        if is_architecture(config):
            if candidate in own:
                return {candidate: config}
            found[candidate] = config
    return found
