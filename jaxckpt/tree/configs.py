"""Turn the configs in a checkpoint's metadata into dicts that can be stored, and compare two.

A "config" is an object that holds a program's options: a dataclass, an attrs class, a namespace of
argparse, a `ConfigDict`, or an object of OmegaConf or pydantic. Those libraries are looked up in
`sys.modules` and never imported, since whoever has one of their objects has imported them already.
"""

import argparse
import contextlib
import dataclasses
import inspect
import os
import sys
import types
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from jaxckpt.errors import UnsupportedError
from jaxckpt.text import printable
from jaxckpt.tree.classes import CODEC_BY_TYPE, field_names
from jaxckpt.tree.paths import KeyPath, format_path
from jaxckpt.tree.record import Placeholder, Record
from jaxckpt.tree.values import MAX_DEPTH, PATH_TYPES, encode_value, pack


def as_metadata(value: Any) -> Any:
    """Return metadata with a dict in place of each config. An error names the key at fault."""
    return _as_storable(value, (), in_pydantic=False)


def _as_storable(value: Any, path: KeyPath, in_pydantic: bool) -> Any:
    """Convert the part of the metadata at `path`. `in_pydantic` says that a model is above it."""
    if len(path) > MAX_DEPTH:
        raise _metadata_refusal(path[:3], f"it contains itself, or is over {MAX_DEPTH} levels deep")
    if type(value) in CODEC_BY_TYPE or type(value) in (Placeholder, Record):
        return _checked_storable(value, path)
    in_pydantic = in_pydantic or _is_from_pydantic(value)
    value = _config_content(value, path)
    cls = type(value)
    if isinstance(value, Mapping):
        _checked_storable(list(value), path)
        items = [
            (key, _as_storable(item, (*path, key), in_pydantic)) for key, item in value.items()
        ]
        return OrderedDict(items) if cls is OrderedDict else dict(items)
    if isinstance(value, list | tuple):
        parts = [
            _as_storable(item, (*path, index), in_pydantic) for index, item in enumerate(value)
        ]
        if isinstance(value, list):
            return parts
        if hasattr(cls, "_fields"):  # A namedtuple keeps its class, whose constructor is not run.
            return tuple.__new__(cls, parts)
        return tuple(parts)
    if isinstance(value, os.PathLike) and cls not in PATH_TYPES:
        return os.fspath(value)  # It may be a URL, which a Path would change.
    if in_pydantic:
        value = _pydantic_json_form(value)
    return _checked_storable(value, path)


def _checked_storable(value: Any, path: KeyPath) -> Any:
    """Return a value as it is, or raise if it cannot be stored."""
    try:
        encode_value(value)
    except UnsupportedError as error:
        raise _metadata_refusal(path, error) from None
    return value


def _config_content(value: Any, path: KeyPath) -> Any:
    """Return the dict or list of what a config holds. Any other value is returned as it is."""
    cls = type(value)
    if _is_instance(value, "omegaconf", "Container"):
        return _omegaconf_content(value)
    if _is_instance(value, "pydantic.main", "BaseModel"):
        return _pydantic_content(value, path)
    if _is_instance(value, "pydantic.v1.main", "BaseModel"):
        return _pydantic_content(value, path)
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(cls):
        return _existing_attributes(value, field_names(cls))
    if hasattr(cls, "__attrs_attrs__"):
        return _existing_attributes(value, [field.name for field in cls.__attrs_attrs__])
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if any(base.__name__ == "ConfigDict" for base in cls.__mro__):
        return dict(value.items())
    return value


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Like `isinstance`, for a class given by name. It is False if the module is not imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _existing_attributes(value: Any, names: Iterable[str]) -> dict[str, Any]:
    """Return attributes by name. A field with `init=False` may not be set yet, and is left out."""
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _omegaconf_content(config: Any) -> Any:
    """Return one level of a config, with each interpolation resolved if it can be."""
    omegaconf = sys.modules["omegaconf"]
    written = omegaconf.OmegaConf.to_container(config, resolve=False)

    def read(key: Any) -> Any:
        try:
            return config[key]
        except omegaconf.errors.OmegaConfBaseException:
            return written[key]

    if isinstance(written, dict):
        return {key: read(key) for key in written}
    if isinstance(written, list | tuple):
        return type(written)(read(index) for index in range(len(written)))
    return written


def _is_from_pydantic(value: Any) -> bool:
    is_old_model = _is_instance(value, "pydantic.v1.main", "BaseModel")
    return is_old_model or hasattr(type(value), "__pydantic_serializer__")


def _pydantic_content(model: Any, path: KeyPath) -> Any:
    """Return a model's own dump, so that what it excludes or masks is not stored."""
    try:
        if not hasattr(model, "model_dump"):
            return model.dict()
        # By default, a field that holds a subclass of its annotation loses the subclass's fields.
        if "polymorphic_serialization" in inspect.signature(model.model_dump).parameters:
            return model.model_dump(polymorphic_serialization=True, warnings=False)
        return model.model_dump(serialize_as_any=True, warnings=False)
    except ValueError as error:
        raise _metadata_refusal(path, printable(error)) from None


def _pydantic_json_form(value: Any) -> Any:
    """Return pydantic's JSON form of a value that we cannot store, such as a URL or a UUID."""
    with contextlib.suppress(UnsupportedError):
        encode_value(value)
        return value
    core = sys.modules.get("pydantic_core")
    try:
        return value if core is None else core.to_jsonable_python(value)
    except (ValueError, RuntimeError):
        return value


def _metadata_refusal(path: KeyPath, reason: object) -> UnsupportedError:
    where = f", at {printable(format_path(path))}," if path else ""
    return UnsupportedError(
        f"Something in metadata{where} cannot be stored: {reason}. Use numbers, strings, bytes, "
        "lists and dicts, or teach jaxckpt its type with jaxckpt.register."
    )


def differing_keys(old: Any, new: Any, path: KeyPath = ()) -> list[KeyPath]:
    """Return where two configs differ. The order of their keys does not count."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if pack(encode_value(old)) == pack(encode_value(new)) else [path]
    paths: list[KeyPath] = []
    for key in old | new:
        if key in old and key in new:
            paths += differing_keys(old[key], new[key], (*path, key))
        else:
            paths.append((*path, key))
    return paths
