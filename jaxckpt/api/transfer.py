"""`transfer`: find or make a plan, and carry it out. `transferring/` has how it is made."""

import dataclasses
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from typing_extensions import TypeVar

from jaxckpt.api import resizing
from jaxckpt.api.argument_errors import explains_slips
from jaxckpt.api.assembly import assemble, warn_of_narrowing
from jaxckpt.api.restore import RestoreOptions, set_states
from jaxckpt.api.transferring import recipes
from jaxckpt.api.transferring.arguments import Arguments
from jaxckpt.api.transferring.fitting import HeldSource, can_build_again, fit_and_place
from jaxckpt.api.transferring.planning import Leaf, Plan, plan_transfer, prepared
from jaxckpt.api.transferring.scheduling import compile_jobs
from jaxckpt.devices import transfers
from jaxckpt.devices.pipeline import Findings, Pipeline
from jaxckpt.devices.placement import Place
from jaxckpt.devices.uploads import uncommitted
from jaxckpt.errors import CheckpointError, MismatchError, UnsupportedError, warn
from jaxckpt.hosts.meeting import lacks_coordination, meet
from jaxckpt.mapping.table import WeightMapping
from jaxckpt.runtime import context
from jaxckpt.sources.base import Source
from jaxckpt.sources.compared import ComparedSource, Comparison
from jaxckpt.stores.locations import HasFolder, is_location
from jaxckpt.tree.paths import Patterns, Rename, TypedPath
from jaxckpt.tree.wanted import TreeChanges, Wanted

Template = TypeVar("Template", default=Any)

KEPT_PLANS = 16

_plans: OrderedDict[Hashable, Plan] = OrderedDict()
"""By the key of their arguments. The one that was used last is at the end."""
_plans_lock = threading.RLock()


@explains_slips
def transfer(
    tree: Any,
    like: Template | None = None,
    *,
    at: TypedPath | None = None,
    rename: Rename | None = None,
    mapping: WeightMapping | None = None,
    backwards: bool = False,
    select: Patterns | None = None,
    dtype: Any = None,
    allow_missing: Patterns | None = None,
    allow_extra: Patterns | None = None,
    allow_resize: Patterns | None = None,
    to: Any = None,
) -> Template:
    """Return what `save` followed by `restore` would, without a file and without the host.

    The arrays go from device to device. The plan and its programs are kept, so that it can be
    called at every step. The result shares no buffer with `tree`, and either may be donated.

    It returns while the devices are still at work, unless something must be checked, such as a cast
    that may overflow. If arrays go from one process to another, every process must make the call.

    Args:
        tree: Any pytree that `save` takes.
        like: As in `restore`, and so are the arguments that follow, but for `backwards`.
        mapping: A table of `{our_path: their_name}`. Here `via` gets JAX arrays, and is traced.
        backwards: Run `mapping` from our paths to their names, as `save` does.

    Raises:
        MismatchError: The tree does not fit the template, the mapping, a pattern, `dtype` or `to`.
        UnsupportedError: A leaf could not be saved.

    Examples:
        >>> table = {"kernel": jaxckpt.From("w", "out in -> in out")}
        >>> weights = jaxckpt.transfer(state, at="params", mapping=table, dtype="bfloat16")
        >>> weights["kernel"].shape, weights["kernel"].dtype.name
        ((2, 3), 'bfloat16')
    """
    if is_location(tree) or isinstance(tree, HasFolder):
        raise UnsupportedError("transfer takes a live tree. To read a path, call jaxckpt.restore.")
    changes = TreeChanges(
        at=at,
        rename=rename,
        select=select,
        dtype=dtype,
        allow_missing=allow_missing,
        allow_extra=allow_extra,
        mapping=mapping,
        backwards=backwards,
        allow_resize=allow_resize,
    )
    arguments = Arguments(tree, like, changes, to)
    plan = _kept_plan(arguments)
    if plan is not None:
        with context.Call(_meet(plan)):
            leaves = _leaves(plan, arguments)
        return plan.builder.result(arguments, leaves)

    options = RestoreOptions(to, changes, donation=None, read_once=False)
    try:
        fitted = fit_and_place(arguments)
    except MismatchError as error:
        if backwards or mapping is None or not _fits_backwards(arguments):
            raise
        message = (
            f"{error}\nThe tree has the table's own paths. To get their names, pass backwards=True."
        )
        raise MismatchError(message, **vars(error) | {"arguments": {"backwards": True}}) from None
    with transfers.moving_bytes(keeps_guard_on_host=True):
        plan = plan_transfer(arguments, fitted)
    with context.Call(_meet(plan)):
        leaves = _leaves(plan, arguments)
    result = fitted.source.fit.build(leaves)
    set_states(fitted.source.fit, options)
    can_be_kept = arguments.key is not None and plan.can_be_kept and not fitted.depends_on_values
    if can_be_kept and can_build_again(fitted, arguments, result):
        _keep(arguments.key, plan)
    return result


def _fits_backwards(arguments: Arguments) -> bool:
    changes = dataclasses.replace(arguments.changes, backwards=True)
    try:
        fit_and_place(Arguments(arguments.given, arguments.like, changes, None))
    except CheckpointError:
        return False
    return True


def _kept_plan(arguments: Arguments) -> Plan | None:
    with _plans_lock:
        plan = _plans.get(arguments.key)
    if plan is None or not plan.suits(arguments):
        return None
    _keep(arguments.key, plan)
    return plan


def _keep(key: Hashable, plan: Plan) -> None:
    with _plans_lock:
        _plans[key] = plan
        _plans.move_to_end(key)
        if len(_plans) > KEPT_PLANS:
            _plans.popitem(last=False)


# --- Agreeing with the other processes ---


def _meet(plan: Plan) -> context.Meeting:
    if plan.spans_processes and lacks_coordination():
        raise UnsupportedError(
            "This transfer needs several processes, which cannot meet. Begin each with "
            "jax.distributed.initialize()."
        )
    return meet("transfer", plan.spans_processes)


def _pipeline(plan: Plan) -> Pipeline:
    """Return the compiled steps, once every process that has a part in them is ready.

    An array that lies wholly on this process may be its own, or one of the whole job. Only the
    others can tell, since they then hold none of it.
    """
    meeting = context.meeting()
    message = [plan.fingerprint, plan.held_elsewhere, bool(plan.compiled)]
    is_same, names, are_all_compiled = meeting.decide(message, _verdict)
    if not is_same:
        raise MismatchError(
            "The processes ask for different transfers. Give each the same tree and arguments."
        )
    held = frozenset(names)
    if held not in plan.compiled:
        with meeting.keeping_alive():
            plan.compiled[held] = compile_jobs(plan.inputs, plan.jobs, plan.comparisons, held)
    if not are_all_compiled:
        meeting.barrier()  # A first collective fails if one of its processes comes much later.
    return plan.compiled[held]


def _verdict(messages: list[Any]) -> list[Any]:
    fingerprints, names, are_compiled = zip(*messages, strict=True)
    return [len(set(fingerprints)) == 1, sorted(set().union(*names)), all(are_compiled)]


# --- Carrying out a plan ---


def _leaves(plan: Plan, arguments: Arguments) -> list[Any]:
    """Return the leaves of the result. All errors and warnings come before that."""
    tree_arrays = arguments.tree.arrays
    template_arrays = [] if arguments.template is None else arguments.template.arrays
    with transfers.moving_bytes(keeps_guard_on_host=True):
        pipeline = _pipeline(plan)
        inputs = []
        for one in plan.inputs:
            array = (template_arrays if one.of_template else tree_arrays)[one.number]
            inputs.append(prepared(array) if one.needs_preparing else array)
        made, findings = pipeline.run(inputs)

        arrays: list[Any] = [None] * len(plan.leaves)
        if findings or plan.on_host or any(leaf.job is None for leaf in plan.leaves):
            _finish_on_host(plan, arguments, made, findings, arrays)
        finished: dict[int, jax.Array] = {}
        for position, leaf in enumerate(plan.leaves):
            if leaf.job is not None:
                if leaf.job not in finished:
                    array = made[leaf.job]
                    finished[leaf.job] = array if leaf.is_ready else _finished(leaf, array)
                arrays[position] = finished[leaf.job]
    are_checked = (job.recipe.may_have_figures for job in plan.jobs)
    if plan.spans_processes and (plan.comparisons or any(are_checked)):
        context.meeting().barrier()  # Only the processes that hold an array have seen its figures.

    resized = [n for n, leaf in enumerate(plan.leaves) if leaf.wanted.resized is not None]
    for position in resized:
        wanted = _with_template(plan.leaves[position], arguments)
        arrays[position] = resizing.with_traced_values(wanted, arrays[position])
        resizing.log_resizes("The tree", [wanted])
    warn_of_narrowing(plan.narrowed)
    messages = [*context.take_warnings(), *plan.warnings]
    if messages:
        warn(*messages)
    return _without_arrays_of_tree(plan.builder.leaves(arguments, arrays), plan, arguments)


def _with_template(leaf: Leaf, arguments: Arguments) -> Wanted:
    if leaf.template is None or arguments.template is None:
        return leaf.wanted
    return leaf.wanted._replace(template=arguments.template.arrays[leaf.template])


def _finish_on_host(
    plan: Plan,
    arguments: Arguments,
    made: Sequence[jax.Array],
    findings: Findings,
    arrays: list[Any],
) -> None:
    """Raise for what the devices have found, and put the host's own results into `arrays`."""
    readable = {number: arguments.tree.arrays[number] for number in plan.on_host}
    readable |= {number: made[job] for number, job in plan.fetched.items()}
    source: Source = HeldSource(plan.outline, readable)
    wanted = [_with_template(leaf, arguments) for leaf in plan.leaves]
    if plan.mapping is not None:
        outcomes: dict[Comparison, list[int]] = {}
        for comparison, compared, _ in plan.comparisons:
            outcomes[comparison] = []
            for _, figure in findings.get(comparison, ()):
                outcomes[comparison] = recipes.differing_index(figure, compared[0].shape)
        mapped = ComparedSource(source, plan.mapping, outcomes.get)
        mapped, wanted = mapped.with_final_dtypes(wanted)
        mapped.check_ties(wanted, arguments.changes)
        source = mapped

    unjudged = dict(findings)
    for leaf in plan.leaves:
        if leaf.job is not None and leaf.job in unjudged:
            recipes.judge(leaf.wanted, plan.jobs[leaf.job].recipe, unjudged.pop(leaf.job), source)
    positions = [position for position, leaf in enumerate(plan.leaves) if leaf.job is None]
    targets = [plan.leaves[position].target for position in positions]
    with context.meeting().keeping_alive():
        assembled = assemble(source, [wanted[position] for position in positions], targets)
    for position, array in zip(positions, assembled, strict=True):
        arrays[position] = array


def _finished(leaf: Leaf, array: jax.Array) -> jax.Array:
    """Give an array what no program can: its freedom to move, its type, and its kind of memory."""
    target = leaf.target
    if isinstance(target, Place):
        return transfers.with_type(uncommitted(array), leaf.wanted.spec, leaf.weak, None)
    sharding = target.sharding if isinstance(target, Format) else target
    array = transfers.with_type(array, leaf.wanted.spec, leaf.weak, sharding)
    if isinstance(target, Format) and array.sharding.addressable_devices:
        return jax.device_put(array, target)
    return array


def _without_arrays_of_tree(leaves: list[Any], plan: Plan, arguments: Arguments) -> list[Any]:
    """Copy each array that the result keeps of the template, if the tree shares its memory."""
    origins = plan.builder.origins
    kept = [position for position, origin in enumerate(origins) if origin.place != "made"]
    if arguments.template is None or not kept:
        return leaves
    in_tree = {buffer for array in arguments.tree.arrays for buffer in _buffers(array)}
    both = {
        position: leaves[position]
        for position in kept
        if not in_tree.isdisjoint(_buffers(leaves[position]))
    }
    if both:
        copies = transfer(list(both.values()), list(both.values()))
        for position, copy in zip(both, copies, strict=True):
            leaves[position] = copy
    return leaves


def _buffers(leaf: Any) -> list[Hashable]:
    """Return what two leaves have in common if they share memory, as after `jax.device_put`."""
    if isinstance(leaf, np.ndarray):
        return [id(leaf if leaf.base is None else leaf.base)]
    if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer) or leaf.is_deleted():
        return [id(leaf)] if isinstance(leaf, jax.Ref) else []
    data = leaf if isinstance(leaf.dtype, np.dtype) else transfers.key_data(leaf)
    shards = data.addressable_shards
    return [id(leaf), *((shard.device, shard.data.unsafe_buffer_pointer()) for shard in shards)]
