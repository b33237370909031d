"""What a config holds, as metadata that can be stored.

Whoever has a config of OmegaConf or pydantic has imported that library, so this file never does.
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
    """Return metadata with a dict in place of each config, or refuse it by the key at fault."""
    return _converted(value, (), in_pydantic=False)


def _converted(value: Any, path: KeyPath, in_pydantic: bool) -> Any:
    if len(path) > MAX_DEPTH:
        raise _refusal(path[:3], f"it contains itself, or is over {MAX_DEPTH} levels deep")
    if type(value) in CODEC_BY_TYPE or type(value) in (Placeholder, Record):
        return _checked(value, path)
    in_pydantic = in_pydantic or _is_pydantics(value)
    value = _opened(value, path)
    cls = type(value)
    if isinstance(value, Mapping):
        _checked(list(value), path)
        items = ((key, _converted(one, (*path, key), in_pydantic)) for key, one in value.items())
        return OrderedDict(items) if cls is OrderedDict else dict(items)
    if isinstance(value, list | tuple):
        parts = [_converted(one, (*path, n), in_pydantic) for n, one in enumerate(value)]
        if isinstance(value, list):
            return parts
        return tuple.__new__(cls if hasattr(cls, "_fields") else tuple, parts)
    if isinstance(value, os.PathLike) and cls not in PATH_TYPES:
        return os.fspath(value)  # It may be a URL, which a Path would change.
    return _checked(_storable_form(value) if in_pydantic else value, path)


def _checked(value: Any, path: KeyPath) -> Any:
    try:
        encode_value(value)
    except UnsupportedError as error:
        raise _refusal(path, error) from None
    return value


def _opened(value: Any, path: KeyPath) -> Any:
    """Return the dict or list of what a config holds. Any other value is returned as it is."""
    cls = type(value)
    if _is_instance(value, "omegaconf", "Container"):
        return _of_omegaconf(value)
    if _is_instance(value, "pydantic.main", "BaseModel"):
        return _of_pydantic(value, path)
    if _is_instance(value, "pydantic.v1.main", "BaseModel"):
        return _of_pydantic(value, path)
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(cls):
        return _attributes(value, field_names(cls))
    if hasattr(cls, "__attrs_attrs__"):
        return _attributes(value, [field.name for field in cls.__attrs_attrs__])
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if any(base.__name__ == "ConfigDict" for base in cls.__mro__):
        return dict(value.items())
    return value


def _is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _attributes(value: Any, names: Iterable[str]) -> dict[str, Any]:
    """A field that the constructor does not take may have no value yet."""
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _of_omegaconf(config: Any) -> Any:
    """Return each value as a program reads it, and as it is written where that would fail."""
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


def _is_pydantics(value: Any) -> bool:
    is_old_model = _is_instance(value, "pydantic.v1.main", "BaseModel")
    return is_old_model or hasattr(type(value), "__pydantic_serializer__")


def _of_pydantic(model: Any, path: KeyPath) -> Any:
    """Return a model's own dump, so that what it excludes or masks is not stored."""
    try:
        if not hasattr(model, "model_dump"):
            return model.dict()
        # By default, a field that holds a subclass of its annotation loses the subclass's fields.
        if "polymorphic_serialization" in inspect.signature(model.model_dump).parameters:
            return model.model_dump(polymorphic_serialization=True, warnings=False)
        return model.model_dump(serialize_as_any=True, warnings=False)
    except ValueError as error:
        raise _refusal(path, printable(error)) from None


def _storable_form(value: Any) -> Any:
    """Return pydantic's JSON form of a URL, a UUID, a secret or the like, which we cannot store."""
    with contextlib.suppress(UnsupportedError):
        encode_value(value)
        return value
    core = sys.modules.get("pydantic_core")
    try:
        return value if core is None else core.to_jsonable_python(value)
    except (ValueError, RuntimeError):
        return value


def _refusal(path: KeyPath, reason: object) -> UnsupportedError:
    where = f", at {printable(format_path(path))}," * bool(path)
    return UnsupportedError(
        f"Something in metadata{where} cannot be stored: {reason}. Use numbers, strings, bytes, "
        "lists and dicts, or teach jaxckpt its type with jaxckpt.register."
    )


def differing_keys(old: Any, new: Any, path: KeyPath = ()) -> list[KeyPath]:
    """Return where two configs differ. The order of their keys does not count."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if pack(encode_value(old)) == pack(encode_value(new)) else [path]
    found: list[KeyPath] = []
    for key in old | new:
        is_in_both = key in old and key in new
        found += differing_keys(old[key], new[key], (*path, key)) if is_in_both else [(*path, key)]
    return found
