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
from jaxckpt.tree.matching import NUMBERS, kind_of
from jaxckpt.tree.opaque import Opaque, Stateful, get_state, set_state
from jaxckpt.tree.paths import KeyPath, Selection, format_path, label, parse_path

Init = Callable[[], Any]


def resume(saver: Saver, like: Any, options: RestoreOptions, init: Init | None) -> tuple[Any, int]:
    """Do what `Saver.resume` does, and take from `init` the values that no step has."""
    if isinstance(like, types.FunctionType | jax.stages.Wrapped):
        raise UnsupportedError(
            "The state is a function. If that makes the state, give jax.eval_shape(new_state) in "
            "its place, and init=new_state."
        )
    if init is None:
        return saver.resume(like, options)
    if not callable(init):
        raise UnsupportedError(
            f"init must be a function of no arguments, not a {type(init).__name__}. Pass the "
            "function that makes the state, as in init=new_state, and do not call it."
        )

    # The first attempt lets no abstract leaf be missing. If one is, that attempt fails before it
    # has read an array. `init` can then run, and most of its state be dropped, while the devices
    # are still free of the saved state.
    optional = _optional_paths(like, options)
    made: Leaves = {}
    try:
        state, start = saver.resume(like, _requiring(optional, options))
    except MismatchError as error:
        if not optional:
            raise
        lacking = _lacking_paths(error, optional, options)
    else:
        if start == 0:
            return _first_state(like, init, options), 0
        return _completed(state, init, options, made), start

    if lacking:
        made = _values_from(init, like, options, lacking)
    state, start = saver.resume(like, options)
    if start == 0:  # Someone has deleted the steps in between.
        return _first_state(like, init, options), 0
    return _completed(state, init, options, made), start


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
    return [path for path, leaf in leaves.items() if _is_abstract(leaf)]


def _is_abstract(leaf: Any) -> bool:
    if type(leaf) is Opaque:
        return any(map(_is_abstract, jax.tree.leaves(leaf)))
    return isinstance(leaf, jax.ShapeDtypeStruct)


# --- Which values are needed ---


def _optional_paths(like: Any, options: RestoreOptions) -> list[KeyPath]:
    """Return the abstract leaves that `allow_missing` names."""
    allowed = options.changes.allowed("allow_missing")
    if not isinstance(allowed, Selection):
        return []
    return [path for path in abstract_paths(paths_of(like).leaves) if path and path in allowed]


def _requiring(paths: list[KeyPath], options: RestoreOptions) -> RestoreOptions:
    """Return the options with some paths taken out of `allow_missing`."""
    allowed = options.changes.allowed("allow_missing")
    if not paths or not isinstance(allowed, Selection):
        return options
    patterns = [pattern.text for pattern in allowed.patterns]
    patterns += [f"!{format_path(path)}" for path in paths]
    changes = dataclasses.replace(options.changes, allow_missing=patterns)
    return dataclasses.replace(options, changes=changes)


def _lacking_paths(
    error: MismatchError, optional: list[KeyPath], options: RestoreOptions
) -> list[KeyPath]:
    """Return the optional leaves that an error names, unless the step does not fit in any case."""
    may_be_missing = options.changes.allowed("allow_missing")
    may_be_extra = options.changes.allowed("allow_extra")
    for path in map(parse_path, error.leaves):
        if path not in may_be_missing and path not in may_be_extra:
            return []
    named = set(error.leaves)
    return [path for path in optional if format_path(path) in named]


# --- Making them ---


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


def _completed(state: Any, init: Init, options: RestoreOptions, made: Leaves) -> Any:
    """Return a resumed state with a value in the place of each leaf that is still abstract."""
    if options.changes.allow_missing is None:
        return state
    resumed = paths_of(state)
    lacking = abstract_paths(resumed.leaves)
    if not lacking:
        return state
    if not made.keys() >= set(lacking):
        # `init` may draw from a live object, such as a batch from a loader that is resumed by now.
        live = [leaf for leaf in resumed.leaves.values() if type(leaf) is Stateful]
        states = [get_state(stateful) for stateful in live]
        made = _values_from(init, state, options, lacking)
        for stateful, saved in zip(live, states, strict=True):
            set_state(stateful, saved)
    return with_leaves(resumed, {path: made[path] for path in lacking})


def _values_from(
    init: Init, like: Any, options: RestoreOptions, paths: Collection[KeyPath]
) -> Leaves:
    """Return some leaves of the first state, in their places. The rest of it is let go."""
    template = paths_of(like).leaves
    with on_all_hosts("init"):
        made = _fitting_leaves(init(), template)
    return _placed({path: made[path] for path in paths}, template, options)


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
        elif _is_abstract(made[path]):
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
