"""The `init` argument of a resume: make the first state only when its values are needed.

What `init` returns is treated as a checkpoint is. It must fit the template, its arrays go where the
template or `to` says, and the template's own NNX objects and `Stateful`s take its values. So a
script holds the same objects in a new run as after a restart, and a mistake shows at once.
"""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np

from jaxckpt.api.first_values import FirstValues, Needs, is_abstract, needs_of
from jaxckpt.api.restore import RestoreOptions
from jaxckpt.api.to_device import placed_like
from jaxckpt.errors import MismatchError, UnsupportedError
from jaxckpt.hosts.meeting import meet
from jaxckpt.run.live_state import Leaves, paths_of, with_leaves
from jaxckpt.run.saver import Saver
from jaxckpt.runtime import context
from jaxckpt.text import count, text_table
from jaxckpt.tree.describe import is_array
from jaxckpt.tree.dtypes import is_numeric, on_device
from jaxckpt.tree.fitting import refuse_resize_without_template
from jaxckpt.tree.leaf_matching import NUMBERS, kind_of
from jaxckpt.tree.opaque import Stateful, get_state, set_state
from jaxckpt.tree.paths import KeyPath, format_path, label

Init = Callable[[], Any]


def resume(saver: Saver, like: Any, options: RestoreOptions, init: Init | None) -> tuple[Any, int]:
    """Do what `Saver.resume` does, and take from `init` the values that no step has."""
    if isinstance(like, types.FunctionType | jax.stages.Wrapped):
        raise UnsupportedError(
            "The state is a function. If that makes the state, give jax.eval_shape(new_state) in "
            "its place, and init=new_state."
        )
    if like is None:  # A new run would otherwise hear of it only at its first restart.
        refuse_resize_without_template(options.changes)
    if init is None:
        return saver.resume(like, options)
    if not callable(init):
        raise UnsupportedError(
            f"init must be a function of no arguments, not a {type(init).__name__}. Pass the "
            "function that makes the state, as in init=new_state, and do not call it."
        )

    made = FirstValues()
    changes = options.changes
    may_need_values = changes.allowed("allow_missing") or changes.allowed("allow_resize")
    # An attempt that lacks values fails before it has read an array. `init` can then run, and most
    # of its state be dropped, while the devices are still free of the saved state. It runs again
    # only if that step proves damaged, and an older one needs yet more.
    while True:
        attempt = dataclasses.replace(options, first_values=made) if may_need_values else options
        try:
            state, start = saver.resume(like, attempt)
            break
        except MismatchError as error:
            needs = needs_of(error)
            if needs is None:
                raise
        made = _with_values_for(needs, made, like, init, options)
    if start == 0:
        return _first_state(like, init, options), 0
    return _completed(state, made), start


@contextlib.contextmanager
def on_all_hosts(verb: str) -> Iterator[None]:
    """Run a block of the user's code, however long it takes. One host's error is raised on all."""
    with context.Call(meet(verb)):
        meeting = context.meeting()
        with meeting.keeping_alive(for_ever=True):
            yield
        meeting.barrier()


def noting_shapes(state: Any) -> contextlib.AbstractContextManager[None]:
    """Return a block that explains a `TypeError`, if the state that it starts from is abstract."""
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(state)):
        return _noting_shapes()
    return contextlib.nullcontext()


@contextlib.contextmanager
def _noting_shapes() -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        error.add_note("The loop began with shapes that have no values. Give them with init=.")
        raise


def abstract_paths(leaves: Leaves) -> list[KeyPath]:
    """Return the paths of the leaves that have a shape and no value."""
    return [path for path, leaf in leaves.items() if is_abstract(leaf)]


# --- Making the values ---


def _first_state(like: Any, init: Init, options: RestoreOptions) -> Any:
    """Return the state of a new run."""
    with on_all_hosts("init"):
        first = init()
        template = paths_of(first if like is None else like)
        made = _fitting_leaves(first, template.leaves)
    made = _placed(made, template.leaves, options)
    for path, leaf in template.leaves.items():
        if type(leaf) is Stateful:
            if made[path].obj is not leaf.obj:
                set_state(leaf, get_state(made[path]))
            made[path] = leaf
    state = with_leaves(template, made)
    if options.donation is not None and like is not None:
        options.donation.delete_all_but(template.leaves.values(), made.values())
    return state


def _completed(state: Any, made: FirstValues) -> Any:
    """Return a resumed state with a value in the place of each leaf that is still abstract."""
    if not made.missing:
        return state
    resumed = paths_of(state)
    return with_leaves(
        resumed, {path: made.missing[path] for path in abstract_paths(resumed.leaves)}
    )


def _with_values_for(
    needs: Needs, made: FirstValues, like: Any, init: Init, options: RestoreOptions
) -> FirstValues:
    """Return `made` with some more leaves of the first state. The rest of that is let go."""
    template = paths_of(like).leaves
    with on_all_hosts("init"):
        first = _fitting_leaves(init(), template)
    missing = _named(first, needs.missing)
    growing = _named(first, needs.growing)
    del first
    # An array that `init` has not put anywhere is whole on each host, which takes what it needs.
    # Its leaf then goes where a restart would put it, which may be where the saved one was.
    committed = {
        path: leaf
        for path, leaf in growing.items()
        if isinstance(leaf, jax.Array) and leaf.committed
    }
    return FirstValues(
        missing={**made.missing, **_placed(missing, template, options)},
        growing={**made.growing, **growing, **_placed(committed, template, options)},
    )


def _named(leaves: Leaves, paths: Collection[str]) -> Leaves:
    names = set(paths)
    return {path: leaf for path, leaf in leaves.items() if format_path(path) in names}


def _placed(made: Leaves, template: Leaves, options: RestoreOptions) -> Leaves:
    """Put each array where a restore would. One for which no place is named stays where it is."""
    arrays = {}
    for path, leaf in made.items():
        if isinstance(leaf, jax.Ref):
            arrays[path] = leaf[...]  # The template's own reference takes the value.
        elif isinstance(leaf, jax.Array | np.ndarray):
            arrays[path] = leaf
    return made | placed_like(arrays, template, options.to)


def _fitting_leaves(first: Any, template: Leaves) -> Leaves:
    """Return the leaves of what `init` has made, or list all that differ from the template's."""
    made = paths_of(first).leaves
    misfits = {}
    for path in template | made:
        if path not in made:
            misfits[path] = f"not made, wanted {kind_of(template[path])}"
        elif path not in template:
            misfits[path] = f"made {kind_of(made[path])}, not in the template"
        elif is_abstract(made[path]):
            misfits[path] = "made a shape without values"
        elif not _fits(made[path], template[path]):
            misfits[path] = f"made {kind_of(made[path])}, wanted {kind_of(template[path])}"
    if misfits:
        rows = [(label(path), text) for path, text in misfits.items()]
        raise MismatchError(
            f"What init returns does not fit the template ({count(len(rows), 'leaf', 'leaves')})\n"
            f"{text_table(rows, 20)}\n"
            "Let init return the whole state, and make the template with jax.eval_shape(init).",
            leaves=tuple(map(format_path, misfits)),
        )
    return made


def _fits(made: Any, wanted: Any) -> bool:
    # `jax.eval_shape` turns a Python number into a scalar array, and narrows a 64-bit array.
    if type(made) in NUMBERS or type(wanted) in NUMBERS:
        return _is_scalar(made) and _is_scalar(wanted)
    if is_array(made) and is_array(wanted):
        return made.shape == wanted.shape and _narrowed(made.dtype) == _narrowed(wanted.dtype)
    return type(made) is type(wanted) or (callable(made) and callable(wanted))


def _is_scalar(leaf: Any) -> bool:
    return type(leaf) in NUMBERS or (is_array(leaf) and leaf.shape == ())


def _narrowed(dtype: Any) -> Any:
    return on_device(dtype) if isinstance(dtype, np.dtype) and is_numeric(dtype) else dtype
