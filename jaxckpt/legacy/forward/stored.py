"""An object of the old file as a rule sees it: with plain attributes, and weights from `params`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt import pickles
from jaxckpt.errors import CheckpointError, MismatchError, UnsupportedError
from jaxckpt.legacy.arrays.model_file import ModelFile
from jaxckpt.legacy.arrays.variables import value_of
from jaxckpt.legacy.forward import registry
from jaxckpt.pickles import Global, Inert, Instance
from jaxckpt.text import printable
from jaxckpt.tree.paths import KeyPath, label

_NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class MissingAttributeError(UnsupportedError, AttributeError):
    """A stored object lacks an attribute that its rule reads."""


@dataclass(frozen=True)
class Scope:
    """What one call of a model computes with."""

    model_file: ModelFile
    params: Any
    evaluate: Callable[["Scope", Instance], Any]
    """Computes a symbolic Theano variable, which a layer may hold in place of a weight."""
    given: dict[Instance, Any] = field(default_factory=dict)
    """The values of the symbolic variables that stand for the model's inputs."""
    key: Any = None
    """The PRNG key, if the caller has given one."""

    def read(self, node: Inert) -> Any:
        """Return what a node of the file means in this call."""
        if type(node) in (list, tuple):
            return type(node)(map(self.read, node))
        if isinstance(node, str):
            return str(node)
        path = self.model_file.locate(node)
        if path is not None:
            return as_input(leaf_at(self.params, path))
        value = value_of(node)
        if value is not None:
            return value
        if type(node) is Instance:
            return self._read_instance(node)
        if type(node) is dict:
            return {key: self.read(value) for key, value in node.items()}
        return Stored(node, self) if type(node) is Global else node

    def _read_instance(self, node: Instance) -> Any:
        if is_variable(node):
            return self.evaluate(self, node)
        scalar = pickles.to_scalar(node)
        if scalar is not node:
            return scalar
        if node.module in ("builtins", "__builtin__") and node.class_name == "slice":
            return slice(*self.read(node.args))
        if node.class_name in ("_recover_parameter", "Parameter"):
            raise UnsupportedError("This link was saved before its first call, without weights.")
        content = None if registry.find_rule(node.cls) else as_container(node)
        return Stored(node, self) if content is None else self.read(content)


class Stored:
    """A layer, op or function of the old file. Calling it runs its rule."""

    def __init__(self, node: Instance | Global, scope: Scope) -> None:
        self._node = node
        self._scope = scope

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in self:
            raise MissingAttributeError(
                f"{self!r} has no `{name}`, so it is not of a version that is known. Add yours "
                f"with {registry.extension_point(class_of(self))}."
            )
        return self.get(name)

    def __contains__(self, name: str) -> bool:
        return isinstance(self._node, Instance) and name in self._node

    def get(self, name: str, default: Any = None) -> Any:
        """Return an attribute that only some versions of the class have."""
        return self._scope.read(node_of(self)[name]) if name in self else default

    def unsupported(self, option: str, value: Any = None) -> UnsupportedError:
        """Return the error for an option that the rule does not cover."""
        shown = printable(repr(self.get(option) if value is None else value))
        return UnsupportedError(
            f"{self!r} with {printable(option)}={shown} has no JAX version. Add one with "
            f"{registry.extension_point(class_of(self))}."
        )

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        fn = registry.find_rule(class_of(self))
        if fn is None:
            raise registry.unknown_layer(class_of(self))
        try:
            return fn(self, *inputs, **options)
        except CheckpointError:
            raise
        except _NEEDS_A_VALUE as error:
            raise UnsupportedError(
                f"The shape of the result of {self!r} depends on the values of its inputs, which "
                "JAX cannot trace. Call it outside jit and vmap, or close over those inputs."
            ) from error
        except (TypeError, ValueError, IndexError) as error:
            shapes = ", ".join(str(getattr(x, "shape", type(x).__name__)) for x in inputs)
            raise MismatchError(f"{self!r} cannot take inputs of {shapes}: {error}") from error

    def __repr__(self) -> str:
        return printable(class_of(self).full_name)


def node_of(stored: Stored) -> Any:
    """Return the inert node behind a stored object."""
    return stored._node


def scope_of(stored: Stored) -> Scope:
    """Return the call that a stored object takes its weights from."""
    return stored._scope


def class_of(stored: Stored) -> Global:
    """Return the class of a stored object, or the name of a stored function."""
    return stored._node if isinstance(stored._node, Global) else stored._node.cls


def kind_of(stored: Stored) -> str:
    """Return the name of the built-in rule that a stored object follows."""
    return registry.key_of(class_of(stored))


def is_variable(node: Inert) -> bool:
    """Tell whether a node is a Theano variable: symbolic, shared or constant."""
    return type(node) is Instance and "type" in node and "tag" in node


def as_container(node: Inert) -> dict[Inert, Inert] | list[Inert] | None:
    """Return the items of a dict or list of any class, or None for another node."""
    items = pickles.as_dict(node)
    return pickles.as_list(node) if items is None else items


def as_input(value: Any) -> Any:
    """Return an array for JAX. Integers stay on the host, where they can serve as shapes."""
    if value is None or isinstance(value, jax.Array):
        return value
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        raise MismatchError(f"Expected an array of numbers, but got a {type(value).__name__}.")
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    return array if array.dtype.kind in "biu" else jnp.asarray(array)


def leaf_at(params: Any, path: KeyPath) -> Any:
    """Return what `params` holds at a key path."""
    try:
        for key in path:
            params = params[key]
    except (LookupError, TypeError):
        raise MismatchError(
            f"params has nothing at {label(path)}. The first argument is a tree like model.params."
        ) from None
    return params
