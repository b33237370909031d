"""Functions and classes in a tree. Only their names are stored, and compared with a template's."""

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
"""A model that was saved while it trained is often restored for inference."""

_FUNCTION_TYPES = (
    functools.partial, np.ufunc, jax.numpy.ufunc, jax.custom_jvp, jax.custom_vjp, Placeholder,
)  # fmt: skip
_NAMELESS = ("", "partial", "Partial")
_INITIALISER = re.compile(r"(?<![a-z])init(iali[sz]ers?)?(?![a-z])", re.IGNORECASE)


def is_function(leaf: Any) -> bool:
    """Tell whether a leaf is code. An object that is merely callable may hold weights."""
    if inspect.isroutine(leaf) or isinstance(leaf, _FUNCTION_TYPES):
        return True
    return callable(leaf) and not isinstance(leaf, type) and hasattr(leaf, "__wrapped__")


def name_of(code: Any) -> str:
    """Return `module:name` for anything callable, or "" for a class that stands for a dtype."""
    if isinstance(code, Placeholder):
        return code.name
    if isinstance(code, type):
        is_dtype = issubclass(code, np.generic) or isinstance(getattr(code, "dtype", 0), np.dtype)
        return "" if is_dtype or code in (bool, int, float, complex) else qualified_name(code)
    if not isinstance(code, functools.partial):
        return qualified_name(code)
    # An integer or a text may be a rank or a path, which differs between the hosts of one job.
    options = [
        f"{name}={value}"
        for name, value in sorted(code.keywords.items())
        if type(value) in (bool, float) and name not in MODES
    ]
    return f"{name_of(code.func)}({', '.join(options)})" if options else name_of(code.func)


def is_other_code(saved: str, own: str, held_as: Hashable) -> bool:
    """Tell whether two names stand for code that makes a model behave in another way.

    A name that has only moved does not, and neither does an initialiser, whose work is replaced.
    `held_as` is the attribute or key under which they stand.
    """
    if saved == own:
        return False
    first, second = _bare(saved), _bare(own)
    if first == second or first in _NAMELESS or second in _NAMELESS:
        return False
    modules = [name.partition(":")[0].rpartition(".")[2] for name in (saved, own)]
    return not any(map(_INITIALISER.search, [str(held_as), first, second, *modules]))


def may_be_one_partial(first: Value, second: Value) -> bool:
    """Tell whether two leaves are functions, and one was stored only as some partial."""
    both = first.is_function and second.is_function
    return both and ["function", "functools:partial"] in (first.data, second.data)


def _bare(name: str) -> str:
    """Return a name without its module, and without the class or function that defines it."""
    qualified, bracket, options = name.partition("(")
    return qualified.rpartition(":")[2].rpartition(".")[2] + bracket + options


def shown(name: str) -> str:
    """Return a stored name for a message."""
    return name.removeprefix("None:").replace(":", ".")
