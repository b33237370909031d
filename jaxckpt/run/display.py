"""What a `Run` shows in a terminal or a notebook: its newest steps and its best, as a table.

It reads the folder as it is at that moment, with a state of its own, and waits for no save. The
journal speaks for the steps that are not shown, so a long run costs no more manifests than a short.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from jaxckpt.errors import CheckpointError
from jaxckpt.runfolder import history
from jaxckpt.runfolder.journal import Best
from jaxckpt.runfolder.state import NO_KINDS, OURS_AND_ORBAXS, Reach, RunState, open_run
from jaxckpt.runfolder.steps import Kind, Step, metrics_of
from jaxckpt.stores import Store
from jaxckpt.text import count, printable, scrubbed, size, some, text_table, titled_html

_MOST_STEPS = 10
_MOST_METRICS = 8
_LONGEST_NAME = 40
_MOST_UNRECORDED = 100
"""The most steps that are opened for their metrics alone, because the journal lacks them."""


@dataclass(frozen=True)
class Overview:
    """A run in a few lines.

    Attributes:
        summary: How many steps it has, and which are the latest and the best.
        header: The names of the table's columns.
        rows: One for each step that is shown.
        notes: Sentences to go below the table.
    """

    summary: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()

    def as_text(self, name: str) -> str:
        """Return it for a terminal."""
        table = [text_table([self.header, *self.rows])] if self.rows else []
        return "\n".join([printable(f"{name}: {self.summary}"), *table, *self.notes])

    def as_html(self, name: str) -> str:
        """Return it for a notebook."""
        notes = (titled_html(note, (), ()) for note in self.notes)
        return titled_html(f"{name}: {self.summary}", self.header, self.rows) + "".join(notes)


def overview(store: Store, rule: Best | None, *, is_saving: bool, has_failed: bool) -> Overview:
    """Look at a run's folder. If that fails, the result says why.

    Args:
        rule: The run's `keep_best`, if it was given one.
        is_saving: Whether a save is under way in the background.
        has_failed: Whether one has failed, and the run has yet to raise that.
    """
    try:
        found = _read(store, rule)
    except (OSError, CheckpointError) as error:
        found = Overview(f"cannot be read. {scrubbed(error):.300}")
    notes = list(found.notes)
    if is_saving:
        notes.append("A save is under way.")
    if has_failed:
        notes.append("A save has failed, and its error has yet to be raised.")
    return dataclasses.replace(found, notes=notes)


def _read(store: Store, rule: Best | None) -> Overview:
    state = open_run(RunState.of(store), Reach.UNRECORDED, NO_KINDS)
    unrecorded = [step for step in state.entries() if step.is_readable]
    knows_all_metrics = len(unrecorded) <= _MOST_UNRECORDED
    if knows_all_metrics:
        state = _with_open(state, unrecorded)

    # A step may turn out to be damaged or gone once it is opened, and then another takes its place.
    tried: set[str] = set()
    while True:
        steps = _steps(state)
        rule = rule or state.rules.best
        best = history.best(state.journal, steps, rule) if rule and knows_all_metrics else None
        shown = list(steps)[-_MOST_STEPS:]
        if best is not None and best not in shown:
            shown.insert(0, best)
        closed = [steps[number] for number in shown if not steps[number].is_open]
        closed = [step for step in closed if step.name not in tried]
        if not closed:
            break
        tried.update(step.name for step in closed)
        state = _with_open(state, closed)
        # A state forgets a step that has gone, and the listing must not bring it back.
        gone = tried - state.steps.keys()
        state = dataclasses.replace(state, names=state.names - gone)

    notes = []
    if len(shown) < len(steps):
        notes.append(f"Not shown: {count(len(steps) - len(shown), 'older step')}.")
    unsound = (Kind.DAMAGED, Kind.UNREACHABLE)
    unreadable = [step.number for step in state.entries() if step.kind in unsound]
    if unreadable:
        notes.append(f"Cannot be read: step {some(unreadable)}.")
    if not steps:
        return Overview("no steps", notes=notes)
    summary = f"{count(len(steps), 'step')}, latest {shown[-1]}"
    if rule is not None and best is not None:
        summary += f", best {best} by {rule.mode} {_short(rule.metric)}"
    elif rule is not None and not knows_all_metrics:
        notes.append("The best step is not marked, since every step would have to be opened.")
    header, rows, more = _table(state, [steps[number] for number in shown], rule, best)
    if more:
        notes.append(f"Not shown: {count(more, 'further metric')}.")
    return Overview(summary, header, rows, notes)


def _with_open(state: RunState, steps: Sequence[Step]) -> RunState:
    """Return the state with some steps' own metrics and sizes. Flax's files have neither."""
    names = (step.name for step in steps if step.kind is not Kind.FLAX)
    return state.look_into(names, OURS_AND_ORBAXS)


def _steps(state: RunState) -> dict[int, Step]:
    """Return the readable steps in order. Ours that are not open have the journal's metrics."""
    steps = history.counted(state)
    for number, saved in state.journal.all_expected().items():
        name = str(number)
        seen = state.steps.get(name)
        is_closed = seen is None or (seen.kind is Kind.OWN and not seen.is_open)
        if name in state.names and is_closed:
            # Such a step is never read through this value, so it needs no store of its own.
            steps[number] = Step(
                number,
                name,
                Kind.OWN,
                state.store,
                first_save=saved.first_save,
                metrics=saved.metrics,
            )
    return dict(sorted(steps.items()))


def _table(
    state: RunState, steps: Sequence[Step], rule: Best | None, best: int | None
) -> tuple[list[str], list[list[str]], int]:
    """Return the header and the rows for some steps, and how many metrics have found no room."""
    metrics = [metrics_of(state.journal, step) for step in steps]
    names = list(dict.fromkeys(name for values in reversed(metrics) for name in values))
    if rule is not None and rule.metric in names:
        names.remove(rule.metric)
        names.insert(0, rule.metric)
    columns = names[:_MOST_METRICS]
    rows = []
    for step, values in zip(steps, metrics, strict=True):
        marks = {
            "best": step.number == best,
            "latest": step is steps[-1],
            "trimmed": step.is_trimmed,
            step.kind.value: step.is_anothers,
        }
        marked = ", ".join(mark for mark, holds in marks.items() if holds)
        nbytes = size(step.nbytes) if step.kind is Kind.OWN else ""
        rows.append([str(step.number), _time(step), nbytes, *_figures(values, columns), marked])
    return ["step", "saved", "size", *map(_short, columns), ""], rows, len(names) - len(columns)


def _figures(values: Mapping[str, float], names: Sequence[str]) -> list[str]:
    return [f"{values[name]:.4g}" if name in values else "" for name in names]


def _time(step: Step) -> str:
    if step.time is None:
        return ""
    try:
        return f"{datetime.fromtimestamp(step.time):%Y-%m-%d %H:%M:%S}"
    except (ValueError, OverflowError, OSError):  # A file may claim any time.
        return ""


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."
