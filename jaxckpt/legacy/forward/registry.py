"""The tables from an old class or function to the JAX function that stands for it."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

from jaxckpt.errors import UnsupportedError
from jaxckpt.pickles import Global
from jaxckpt.text import printable

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

# Classes moved between modules from release to release, so a built-in rule is registered under
# its library and its name alone, as in `lasagne.DenseLayer`.
_built_in: dict[str, Rule] = {}
_added: dict[str, Rule | str] = {}
_RENAMED = {"aesara": "theano", "pytensor": "theano", "nntools": "lasagne"}


@overload
def register_layer(name: str) -> Callable[[R], R]: ...
@overload
def register_layer(name: str, fn: Rule | str) -> Rule | str: ...
def register_layer(name: str, fn: Rule | str | None = None) -> Any:
    """Teach `Model.apply` a layer, link or nonlinearity. Without `fn`, this is a decorator.

    Args:
        name: The class or function as the file names it, with or without its module.
        fn: Either `fn(layer, *inputs)`, which returns the output, or the name of a known class
            that computes the same, such as `"pylearn2.MLP"`. `layer` has the stored object's
            attributes: its weights are arrays from `params`, and its sublayers and
            nonlinearities can be called.

    Examples:
        >>> @jaxckpt.legacy.register_layer("GatedLayer")
        ... def gated(layer, x):
        ...     return (x @ layer.W) * jax.nn.sigmoid(x @ layer.V)
    """
    return _add(name, fn)


@overload
def register_op(name: str) -> Callable[[R], R]: ...
@overload
def register_op(name: str, fn: Rule | str) -> Rule | str: ...
def register_op(name: str, fn: Rule | str | None = None) -> Any:
    """Teach `Model.function` a Theano op or scalar op. Without `fn`, this is a decorator.

    Args:
        name: The op's class as the file names it, with or without its module.
        fn: Either `fn(op, *inputs)`, which returns the output or a tuple of them, or the name of a
            known op that computes the same, such as `"theano.Dot"`. `op` has the stored op's
            attributes. Constants and shapes arrive as NumPy arrays, also under `jit`.

    Examples:
        >>> @jaxckpt.legacy.register_op("Cube")
        ... def cube(op, x):
        ...     return x**3
    """
    return _add(name, fn)


def _add(name: str, fn: Rule | str | None) -> Any:
    if not isinstance(name, str):
        raise UnsupportedError(f"Name the old class as text, such as 'MyLayer', not {name!r}.")
    if fn is None:
        return lambda fn: _add(name, fn)
    if not callable(fn) and not (isinstance(fn, str) and fn in _built_in):
        example = _likeliest(str(fn)) or "lasagne.DenseLayer"
        raise UnsupportedError(f"{fn!r} is no function, and no known class such as {example!r}.")
    _added[name] = fn
    return fn


def rule(library: str, names: str) -> Callable[[R], R]:
    """Register a built-in rule under each of some names, which spaces separate."""

    def add(fn: R) -> R:
        _built_in.update({f"{library}.{name}": fn for name in names.split()})
        return fn

    return add


def plain_rules(library: str, functions: dict[str, Rule]) -> None:
    """Register built-in rules that need only their inputs, and nothing of the stored object."""
    for names, fn in functions.items():
        rule(library, names)(_ignoring_the_layer(fn))


def _ignoring_the_layer(fn: Rule) -> Rule:
    def call(layer: Any, *inputs: Any, **options: Any) -> Any:
        for name in options:
            if name not in inspect.signature(fn).parameters:
                raise layer.unsupported(name, options[name])
        return fn(*inputs, **options)

    return call


def key_of(cls: Global) -> str:
    """Return the name of the built-in rule that a class has, or would have."""
    added = _added.get(cls.full_name, _added.get(cls.name))
    if isinstance(added, str):
        return added
    package, *inner = cls.module.split(".")
    # Sparse and labelled tensors reuse the names of ordinary ops.
    if added is not None or {"sparse", "xtensor", "typed_list"}.intersection(inner):
        return cls.full_name
    return f"{_RENAMED.get(package, package)}.{cls.name}"


def is_added(cls: Global) -> bool:
    """Tell whether the user has given a function of their own for a class."""
    return callable(_added.get(cls.full_name, _added.get(cls.name)))


def find_rule(cls: Global) -> Rule | None:
    """Return the user's rule for a class, else the built-in one, else None."""
    added = _added.get(cls.full_name, _added.get(cls.name))
    return added if callable(added) else _built_in.get(key_of(cls))


def extension_point(cls: Global) -> str:
    """Return the call with which a user supplies a rule for a class."""
    name = printable(cls.name)
    if key_of(cls).startswith("theano."):
        return f'jaxckpt.legacy.register_op("{name}", lambda op, *inputs: ...)'
    return f'jaxckpt.legacy.register_layer("{name}", lambda layer, *inputs: ...)'


def unknown_ops(classes: Iterable[Global]) -> UnsupportedError:
    """Return the error for ops of a graph that have no rule."""
    ordered = sorted(classes, key=lambda cls: cls.full_name)
    names = printable(", ".join(cls.full_name for cls in ordered))
    return UnsupportedError(
        f"This graph needs ops that have no JAX version: {names}. Add one with jaxckpt.legacy."
        f'register_op("{printable(ordered[0].name)}", lambda op, *inputs: ...), or list the '
        "op's output among the inputs."
    )


def unknown_layer(cls: Global) -> UnsupportedError:
    """Return the error for a layer or function that has no rule."""
    known = _likeliest(cls.name)
    alias = f" If it computes the same as {known!r}, give that name in place of the function."
    return UnsupportedError(
        f"{printable(cls.full_name)} has no JAX version: its forward pass was the user's own "
        "Python, or a part of the library that is not covered, and the file holds no code. Add it "
        f"with {extension_point(cls)}.{alias if known else ''} Each layer or link inside it is "
        "also a function to compose: model.function(PATH)."
    )


def _likeliest(name: str) -> str | None:
    """Return the known layer whose name makes up most of another, as `MLP` in `SparseMLP`."""
    names = {key: key.rpartition(".")[2] for key in _built_in if not key.startswith("theano.")}
    inside = [key for key, own in names.items() if re.search(f"(?=[A-Z]){own}(?![a-z])", name)]
    # Where two libraries have the name, it is pylearn2's that people derived classes from.
    return max(inside, key=lambda key: (len(names[key]), key), default=None)
