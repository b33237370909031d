"""Functions and classes in a tree, which are together called "code".

A checkpoint holds only the name of such a leaf, and a restore takes the code itself from the
template. The names are compared, to warn of a model that was saved with `gelu` and is restored with
`relu`.
"""

import functools
import inspect
import re
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jaxckpt.tree.classes import qualified_name
from jaxckpt.tree.outline import Value
from jaxckpt.tree.record import Placeholder

MODES = frozenset(
    {"deterministic", "use_running_average", "decode", "inference", "train", "training"}
    | {"is_training"}
)
"""The names of flags that switch a model between training and inference.

They are never compared, since a model that was saved while it trained is often restored to infer.
"""

_FUNCTION_TYPES = (
    functools.partial, np.ufunc, jax.numpy.ufunc, jax.custom_jvp, jax.custom_vjp, Placeholder,
)  # fmt: skip
_NAMELESS = ("", "partial", "Partial")
_INITIALISER = re.compile(r"(?<![a-z])init(iali[sz]ers?)?(?![a-z])", re.IGNORECASE)


def is_function(leaf: Any) -> bool:
    """Tell whether a leaf is code. An object that is merely callable may hold weights."""
    if inspect.isroutine(leaf) or isinstance(leaf, _FUNCTION_TYPES):
        return True
    # This finds what `jax.jit` and other decorators return.
    return callable(leaf) and not isinstance(leaf, type) and hasattr(leaf, "__wrapped__")


def name_of(code: Any) -> str:
    """Return `module:name` for anything callable, or "" for a class that stands for a dtype.

    A partial is named after its function, with its keyword arguments that are booleans or floats.
    """
    if isinstance(code, Placeholder):
        return code.name
    if isinstance(code, type):
        return "" if _stands_for_dtype(code) else qualified_name(code)
    if not isinstance(code, functools.partial):
        return qualified_name(code)
    # Integers and texts are left out. One may be a process's index or a path, and the hosts of a
    # job would then disagree on the tree.
    options = [
        f"{name}={value}"
        for name, value in sorted(code.keywords.items())
        if type(value) in (bool, float) and name not in MODES
    ]
    return f"{name_of(code.func)}({', '.join(options)})" if options else name_of(code.func)


def _stands_for_dtype(cls: type) -> bool:
    """Tell whether a class is one such as `np.float32`, `jnp.float32` or `float`."""
    if issubclass(cls, np.generic) or isinstance(getattr(cls, "dtype", None), np.dtype):
        return True
    return cls in (bool, int, float, complex)


def is_other_code(saved: str, template: str, held_as: Hashable) -> bool:
    """Tell whether two names stand for code that makes a model behave in another way.

    Code that has only moved to another module does not. Neither does an initialiser, since the
    restored values replace what it made. `held_as` is the attribute or key that holds the code.
    """
    if saved == template:
        return False
    saved_name = _bare_name(saved)
    template_name = _bare_name(template)
    if saved_name == template_name or saved_name in _NAMELESS or template_name in _NAMELESS:
        return False
    modules = [name.partition(":")[0].rpartition(".")[2] for name in (saved, template)]
    return not any(map(_INITIALISER.search, [str(held_as), saved_name, template_name, *modules]))


def may_be_one_partial(first: Value, second: Value) -> bool:
    """Tell whether two leaves are functions, of which one is known only to be some partial."""
    if not (first.is_function and second.is_function):
        return False
    return ["function", "functools:partial"] in (first.data, second.data)


def _bare_name(name: str) -> str:
    """Return a name without its module, and without the class or function that defines it."""
    qualified, bracket, options = name.partition("(")
    return qualified.rpartition(":")[2].rpartition(".")[2] + bracket + options


def shown(name: str) -> str:
    """Return a stored name for a message."""
    return name.removeprefix("None:").replace(":", ".")
