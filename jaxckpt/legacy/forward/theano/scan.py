"""Theano's `scan`, on `jax.lax.scan`.

Its inputs come in this order: the number of steps, the sequences, the buffers that a gradient reads
and writes at several taps, the buffers of the recurrent outputs, the shared variables that it
updates, the number of rows to keep of each plain output, and the non-sequences. A recurrent
output's buffer starts with its first state. The optimiser may cut it to the last few rows.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.legacy.forward.registry import rule
from jaxckpt.legacy.forward.stored import Stored, node_of, scope_of
from jaxckpt.legacy.forward.theano.graph import Graph
from jaxckpt.legacy.forward.theano.inner_graphs import ScanForm, inner_variables, scan_form
from jaxckpt.legacy.forward.theano.open_ended import OpenEnded, refusal
from jaxckpt.legacy.forward.theano.sizes import size
from jaxckpt.legacy.forward.theano.unknown import Unknown, unknown_among


class _State(NamedTuple):
    """What one step hands to the next. None stands for what is unknown."""

    buffers: list[Any]
    windows: list[Any]
    """The last rows of each recurrent output, as far back as its taps reach."""
    shared: list[Any]


class _BecameUnknownError(Exception):
    """A step has shown that more of the state is unknown, so the loop must be traced again."""


def _split(values: Iterable[Any], counts: Sequence[int]) -> list[list[Any]]:
    """Return runs of some lengths, and then the rest."""
    remaining = iter(values)
    return [*(list(itertools.islice(remaining, count)) for count in counts), list(remaining)]


class _Loop:
    """One call of a `scan`."""

    def __init__(self, op: Stored, inputs: Sequence[Any]) -> None:
        self.form: ScanForm = scan_form(node_of(op))
        self._scope = scope_of(op)
        self._inputs, outputs = inner_variables(node_of(op))
        self._graph = Graph(outputs, self._inputs)
        form = self.form
        counts = [form.sequences, len(form.reads), len(form.taps), form.shared, form.plain]
        self.sequences, self.buffers, self.recurrent, self.shared, self.kept, self._constants = (
            _split(inputs, counts)
        )
        self.plain: list[Unknown | None] = [None] * form.plain
        """Which of the plain outputs are unknown."""

    def first_state(self) -> _State:
        windows = [
            buffer if isinstance(buffer, Unknown) else getattr(buffer, "rows", buffer)[: -min(taps)]
            for buffer, taps in zip(self.recurrent, self.form.taps, strict=True)
        ]
        return _State(*map(_known, (self.buffers, windows, self.shared)))

    def step(self, state: _State, number: Any, rows: list[Any]) -> tuple[_State, list[Any], Any]:
        """Return the next state, the new row of each output, and whether the loop is to end."""
        form = self.form
        values = _or(rows, self.sequences)
        for buffer, taps in zip(_or(state.buffers, self.buffers), form.reads, strict=True):
            values += [_row(buffer, number + tap - min(taps)) for tap in taps]
        for window, taps in zip(_or(state.windows, self.recurrent), form.taps, strict=True):
            values += [_row(window, tap) for tap in taps]
        values += _or(state.shared, self.shared) + self._constants
        results = self._graph.values(self._scope, dict(zip(self._inputs, values, strict=True)))
        counts = [*map(len, form.writes), len(form.taps), form.plain, form.shared]
        *written, recurrent, plain, shared, ends = _split(results, counts)
        self._note_unknown(written, recurrent, shared, ends)
        self.plain = [unknown_among([value]) for value in plain]
        buffers = list(state.buffers)
        for n, (taps, new) in enumerate(zip(form.writes, written, strict=True)):
            if buffers[n] is None:
                continue
            for tap, row in zip(taps, new, strict=True):
                buffers[n] = buffers[n].at[number + tap - min(form.reads[n])].set(row)
        recurrent = _like(recurrent, state.windows)
        shared = _like(shared, state.shared)
        windows = [
            None if old is None else jnp.concatenate([old[1:], new[None]])
            for old, new in zip(state.windows, recurrent, strict=True)
        ]
        has_ended = jnp.reshape(ends[0], ()) != 0 if form.is_while else False
        return _State(buffers, windows, shared), recurrent + _known(plain), has_ended

    def _note_unknown(
        self, written: list[list[Any]], recurrent: list[Any], shared: list[Any], ends: list[Any]
    ) -> None:
        unknown = unknown_among(ends)
        if unknown:
            raise unknown.error()
        news = list(map(unknown_among, written)), recurrent, shared
        for olds, new in zip((self.buffers, self.recurrent, self.shared), news, strict=True):
            for n, value in enumerate(new):
                if isinstance(value, Unknown) and not isinstance(olds[n], Unknown):
                    olds[n] = value
                    raise _BecameUnknownError


def _known(values: Sequence[Any]) -> list[Any]:
    return [None if isinstance(value, Unknown) else jnp.asarray(value) for value in values]


def _or(values: Sequence[Any], unknowns: Sequence[Any]) -> list[Any]:
    return [
        other if value is None else value for value, other in zip(values, unknowns, strict=True)
    ]


def _like(values: Sequence[Any], models: Sequence[Any]) -> list[Any]:
    pairs = zip(values, models, strict=True)
    return [None if model is None else jnp.asarray(value, model.dtype) for value, model in pairs]


def _row(array: Any, index: Any) -> Any:
    return array if isinstance(array, Unknown) else array[index]


@rule("theano", "Scan")
def _scan(op: Stored, steps: Any, *inputs: Any) -> list[Any]:
    loop = _Loop(op, inputs)
    count = len(loop.buffers) + len(loop.recurrent) + len(loop.kept) + len(loop.shared)
    unknown = unknown_among([steps, *loop.kept])
    if unknown:
        return [unknown] * count
    is_traced = isinstance(steps, jax.core.Tracer)
    open_ended = sum(isinstance(value, OpenEnded) for value in inputs)
    # An open-ended input is allowed only as the recurrent buffer of a loop of traced length.
    allowed = sum(isinstance(buffer, OpenEnded) for buffer in loop.recurrent) if is_traced else 0
    if open_ended > allowed:
        raise refusal()
    while True:
        try:
            return _for_traced_steps(loop, steps) if is_traced else _for_steps(loop, size(steps))
        except _BecameUnknownError:
            continue


def _for_steps(loop: _Loop, steps: Any) -> list[Any]:
    """Run a loop whose greatest number of steps is known."""
    form = loop.form
    first = loop.first_state()
    if isinstance(steps, int) and steps < 0:
        raise ValueError(f"it is asked for {steps} steps")

    def step(carry: tuple[_State, Any, Any], given: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        state, done, has_ended = carry

        def run() -> tuple[Any, list[Any]]:
            following, rows, ends = loop.step(state, *given)
            if form.truncated_to > 0:
                following, rows = _without_gradient(
                    given[0] < steps - form.truncated_to, (following, rows)
                )
            return (following, done + 1, ends), rows

        if not form.is_while:
            return run()
        # A step after the end is not run at all. It might overflow, and spoil the gradient.
        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(run)[1])
        return jax.lax.cond(has_ended, lambda: (carry, nothing), run)

    given = (
        jnp.arange(steps),
        [sequence if sequence is None else sequence[:steps] for sequence in _known(loop.sequences)],
    )
    (last, done, _), rows = jax.lax.scan(step, (first, 0, False), given)
    if not form.is_while:
        done = steps
    elif not isinstance(done, jax.core.Tracer):
        done = int(done)
    outputs = []
    for given_buffer, start, end, new in zip(
        loop.recurrent, first.windows, last.windows, rows, strict=False
    ):
        if start is None:
            outputs.append(given_buffer)
        elif given_buffer.shape[0] == len(start):
            outputs.append(end)
        else:
            everything = jnp.concatenate([start, new])
            outputs.append(_kept(everything, given_buffer.shape[0], steps - done))
    for unknown, kept, new in zip(loop.plain, loop.kept, rows[len(form.taps) :], strict=True):
        outputs.append(unknown or _kept(new, size(kept), steps - done))
    return _or(last.buffers, loop.buffers) + outputs + _or(last.shared, loop.shared)


def _without_gradient(is_early: Any, values: Any) -> Any:
    """Pass no gradient through a step that `truncate_gradient` leaves out."""
    return jax.tree.map(lambda x: jnp.where(is_early, jax.lax.stop_gradient(x), x), values)


def _kept(rows: jax.Array, room: Any, unused: Any) -> Any:
    """Return a buffer with `room` rows, after a loop that ended `unused` steps early."""
    total = rows.shape[0]
    if isinstance(unused, jax.core.Tracer):
        if room >= total:
            return OpenEnded(_kept(rows, room, 0), room - unused)
        return jax.lax.dynamic_slice_in_dim(rows, jnp.maximum(total - unused - room, 0), room)
    if room >= total:
        return jnp.pad(rows, [(0, room - total)] + [(0, 0)] * (rows.ndim - 1))[: room - unused]
    return rows[: total - unused][-room:]


def _for_traced_steps(loop: _Loop, steps: Any) -> list[Any]:
    """Run a loop with no sequence for a number of steps that is traced, and keep its last rows."""
    if loop.sequences or loop.buffers:
        raise refusal()
    first = loop.first_state()
    recurrent = len(loop.recurrent)

    def step(carry: tuple[Any, Any, _State, list[Any]]) -> tuple[Any, Any, _State, list[Any]]:
        state, rows, has_ended = loop.step(carry[2], carry[0], [])
        return carry[0] + 1, has_ended, state, rows[recurrent:]

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, (0, False, first, []))[3])
    done, _, last, plain = jax.lax.while_loop(
        lambda carry: (carry[0] < steps) & ~jnp.asarray(carry[1]), step, (0, False, first, empty)
    )

    def ending(rows: jax.Array, room: Any, total: Any) -> OpenEnded:
        length = jnp.minimum(room, total)
        return OpenEnded(rows, length, length - len(rows))

    outputs = [
        buffer if end is None else ending(end, _length(buffer), done + len(end))
        for buffer, end in zip(loop.recurrent, last.windows, strict=True)
    ]
    for unknown, kept, row in zip(loop.plain, loop.kept, plain, strict=True):
        outputs.append(unknown or ending(row[None], kept, done))
    return outputs + _or(last.shared, loop.shared)


def _length(buffer: Any) -> Any:
    return buffer.length if isinstance(buffer, OpenEnded) else np.shape(buffer)[0]
