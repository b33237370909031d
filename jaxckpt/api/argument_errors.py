"""Say what a caller has got wrong, where Python's own error or a later one would mislead.

Nothing here runs unless the call has already failed.
"""

import contextlib
import difflib
import functools
import inspect
import numbers
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import jax
from jax.sharding import Mesh, PartitionSpec, Sharding

from jaxckpt.api import counterparts
from jaxckpt.errors import CheckpointError, MismatchError, UnsupportedError
from jaxckpt.stores.locations import HasFolder, is_location
from jaxckpt.text import argument, printable, without_secrets

# With a ParamSpec, mypy would lose the default of the type that `restore` returns.
Function = TypeVar("Function", bound=Callable[..., Any])

_DEVICE = re.compile(r"numpy|(cpu|gpu|cuda|rocm|tpu)(:\d+)?")
_TEMPLATES = {"restore": "like", "transfer": "like", "Run.resume": "state"}
"""The calls that take a template, each with the name of that argument."""


def explains_slips(function: Function) -> Function:
    """Return a public call with the same signature, whose errors name a slip in its arguments.

    It holds on to the arguments until it returns, so it does not suit a call that lets go of one.
    """
    name = function.__qualname__.removesuffix(".__init__")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (TypeError, MismatchError) as error:
            better = _explained(error, name, inspect.signature(function), args, kwargs)
            if better is None:
                raise
            for note in getattr(error, "__notes__", ()):
                better.add_note(note)
            raise better from None

    return cast(Function, call)


def _explained(
    error: Exception,
    call: str,
    signature: inspect.Signature,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> CheckpointError | None:
    """Return a better error than the one that a call has raised, if its arguments show a slip."""
    unknown = [name for name in kwargs if name not in signature.parameters]
    if unknown:
        return UnsupportedError("\n".join(_of_keyword(call, signature, name) for name in unknown))
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as refusal:
        return UnsupportedError(f"{call}: {refusal}. {_usage(call, signature)}")
    if not isinstance(error, CheckpointError):  # It may come from the user's own code.
        return None
    for value in given.values():
        advice = counterparts.for_wrapper(value)
        if advice:
            return UnsupportedError(advice)
    if _is_swapped(given):
        order = _order(call, signature)
        return UnsupportedError(
            f"The order is {order}, but path is a {type(given['path']).__name__}."
        )
    if call in _TEMPLATES and _holds_restore_args(given.get(_TEMPLATES[call])):
        return UnsupportedError(
            "The template holds Orbax's RestoreArgs. Put in the place of each an array, or a "
            "ShapeDtypeStruct with its sharding."
        )
    # A checkpoint may hold a single value, whose path is empty, and then even a number is a sound
    # template. So the template is blamed only if some leaf that does not fit has a path.
    is_tree_saved = isinstance(error, MismatchError) and any(error.leaves)
    if not is_tree_saved or call not in _TEMPLATES:
        return None
    advice = _of_template(call, given.get(_TEMPLATES[call]), given.get("path"))
    return None if advice is None else MismatchError(advice, leaves=error.leaves)


def _of_keyword(call: str, signature: inspect.Signature, keyword: str) -> str:
    """Say what to use in place of a keyword that a call does not take."""
    advice = counterparts.for_keyword(call, keyword)
    if advice is None:
        close = difflib.get_close_matches(keyword, signature.parameters, n=1, cutoff=0.7)
        advice = f"Did you mean {close[0]}=?" if close else _usage(call, signature)
    return f"{call} takes no {printable(keyword)}=. {advice}"


def _order(call: str, signature: inspect.Signature) -> str:
    """Return a call with its positional arguments, as in `save(state, path)`."""
    positional = [
        name
        for name, parameter in signature.parameters.items()
        if name != "self" and parameter.kind is not parameter.KEYWORD_ONLY
    ]
    return f"{call.replace('Run.', 'run.')}({', '.join(positional)})"


def _usage(call: str, signature: inspect.Signature) -> str:
    usage = f"The order is {_order(call, signature)}."
    parameters = signature.parameters.values()
    named = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    return f"{usage} The other arguments go by name: {', '.join(named)}." if named else usage


def _holds_restore_args(like: Any) -> bool:
    """Look at the first leaf of nested dicts, which is how Orbax's users build such a tree."""
    seen = set()
    while type(like) is dict and like and id(like) not in seen:
        seen.add(id(like))
        like = next(iter(like.values()))
    return any(base.__name__ == "RestoreArgs" for base in type(like).__mro__)


def _is_swapped(given: Mapping[str, Any]) -> bool:
    """Tell whether a tree stands in the place of the path, and the path in that of the tree."""
    path = given.get("path")
    tree = given.get("state", given.get("like"))
    if path is None or is_location(path) or isinstance(path, HasFolder):
        return False
    return is_location(tree) or isinstance(tree, HasFolder)


def _of_template(call: str, like: Any, path: Any) -> str | None:
    """Say what was meant by an argument that is in the place of a template, and does not fit."""
    which = "argument" if call == "Run.resume" else "second argument"
    start = f"The {which} of {call} is a template"
    places = jax.Device | Mesh | Sharding | PartitionSpec
    # JAX cannot flatten every template, such as a dict whose keys cannot be sorted.
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        leaves = jax.tree.leaves(like, is_leaf=lambda node: isinstance(node, places))
        if (
            leaves
            and not isinstance(like, places)
            and all(isinstance(leaf, places) for leaf in leaves)
        ):
            return f"{start}, and not a tree of shardings. Pass that as to=."
    if isinstance(like, numbers.Integral) and call != "transfer":
        folder = f"run.path({like})"
        if is_location(path):
            folder = f"{printable(without_secrets(path)).rstrip('/')}/{like}, or {folder}"
        return f"{start}, and not a step. To read step {like}, give restore its folder: {folder}."
    if isinstance(like, str) and _DEVICE.fullmatch(like):
        return f"{start}, and not a device. Pass {argument('to', like)}."
    if isinstance(like, places):
        return f"{start}, and not a {type(like).__name__}. Pass that as to=."
    if isinstance(like, str | os.PathLike):
        return (
            f"{start}, and not a path. To read a part of a checkpoint, pass its name to restore "
            "as at=."
        )
    if isinstance(like, type):
        return (
            f"{start}, and a class is none. Pass an instance. jax.eval_shape makes one that holds "
            "no memory, and so does nnx.eval_shape."
        )
    if callable(like) and jax.tree_util.all_leaves([like]):
        return (
            f"{start}, and a function is none. Pass the state that it makes. "
            "jax.eval_shape(function) gives that in a form which holds no memory. For a Linen "
            "module, the function is its init."
        )
    return None
