"""Settle a run's rules and `metadata` between what it is given and what it has stored."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxckpt.errors import CorruptError, warn
from jaxckpt.formats.orbax import records
from jaxckpt.formats.shared import step_names
from jaxckpt.run.retention import KeepRules, milestones_among
from jaxckpt.runfolder import history
from jaxckpt.runfolder.history import metrics_of
from jaxckpt.runfolder.settings import SETTINGS_FILE, RunSettings, StoredRules, write_settings
from jaxckpt.runfolder.state import Reach, RunState
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.text import printable, some
from jaxckpt.tree.configs import differing_keys
from jaxckpt.tree.paths import label


def stored_settings(state: RunState) -> RunSettings:
    """Return what a run has stored. Damaged settings count as none, with a warning."""
    if state.settings is None:
        warn(f"{_damaged(state)} Give them to the Run again.")
        return RunSettings()
    return dataclasses.replace(state.settings, rules=state.rules)


def stored_metadata(state: RunState, settings: RunSettings) -> Any:
    """Return a run's stored config, else that of an Orbax manager before it, else an empty dict."""
    if settings.metadata is not None:
        return settings.metadata
    try:
        return records.managers_metadata(state.store)
    except CorruptError as error:
        warn(f"The run has lost the metadata of Orbax's manager. {error}")
        return {}


def _damaged(state: RunState) -> str:
    file = printable(state.journal.folder.child(SETTINGS_FILE))
    return f"{file} is damaged, so the run has lost its keep_best and its metadata."


def rules_to_carry(state: RunState, given: KeepRules) -> dict[str, Any]:
    """Return what the next step's manifest says of the rules, as plain data."""
    rules = _rules_to_store(state, given)
    is_reported = rules.best is not None and history.comes_by_report(state, rules.best.metric)
    return rules.as_fields() | {"is_reported": is_reported}


def _rules_to_store(state: RunState, given: KeepRules) -> StoredRules:
    """Return the rules to remember from the next save on."""
    old = state.rules
    others = (step_names.parse(step.name) for step in state.entries() if step.is_anothers)
    prefix = next((name.prefix for name in others if name and not name.is_usual), old.prefix)
    return StoredRules(best=given.best or old.best, every=given.every or old.every, prefix=prefix)


def store_settings(
    state: RunState, saved: Step, given: KeepRules, metadata: Any
) -> tuple[RunState, list[str]]:
    """Store the arguments that differ from the settings, once a step has been `saved` with them.

    The steps that a replaced rule was keeping are pinned: they stay until the user deletes them.

    Returns:
        The state with the settings that now hold, and what to warn of.
    """
    before = state.without([saved.name])
    rules = _rules_to_store(before, given)
    if not rules.prefix:
        carried = saved.rules or StoredRules()
        rules = rules._replace(prefix=carried.prefix or None)
    old = state.settings
    if old is None:
        return _replace_damaged(state, _earlier_steps(state, saved), rules, given, metadata)
    pinned = dict(old.pinned)
    warnings: list[str] = []
    if before.rules != rules:
        earlier = _earlier_steps(state, saved)
        kept, warnings = _kept_by_replaced_rules(state, earlier, before.rules, rules)
        pinned |= {number: earlier[number].first_save for number in kept}
    if not state.has_settings:
        # The old rules came with a step, perhaps of another run, so replacing them is no news.
        warnings = []
    changed = [] if metadata is None else differing_keys(old.metadata, metadata)
    if changed and old.metadata is not None:
        keys = some(list(map(label, changed)), 20)
        warnings.append(f"The run's metadata replaces the stored one, which differs at {keys}.")
    if changed or rules != old.rules:
        state = _store(state, RunSettings(rules, metadata if changed else old.metadata, pinned))
    return state, warnings


def adopt_carried_rules(state: RunState) -> RunState:
    """In a copy that lacks its settings, store the rules that its steps carry, before those go."""
    if state.settings is None or state.has_settings or state.rules == StoredRules():
        return state
    return _store(state, RunSettings(state.rules))


def _store(state: RunState, new: RunSettings) -> RunState:
    write_settings(state.journal, new)
    return dataclasses.replace(state.refresh(Reach.JOURNAL), settings=new)


def _earlier_steps(state: RunState, saved: Step) -> dict[int, Step]:
    """Return the steps that were there before a save. The journal speaks for those out of reach."""
    steps = {}
    for step in state.entries():
        if step.kind is Kind.OWN and step.has_all_files and step.first_save != saved.save:
            steps[step.number] = step
        elif step.kind is Kind.UNREACHABLE:
            event = state.journal.expected(step.number)
            if event is not None:
                steps[step.number] = dataclasses.replace(
                    step, first_save=event.first_save, metrics=event.metrics
                )
    return steps


def _kept_by_replaced_rules(
    state: RunState, steps: Mapping[int, Step], old: StoredRules, new: StoredRules
) -> tuple[list[int], list[str]]:
    """Return the steps that lose the rule which was keeping them, and what to warn of."""
    kept: list[int] = []
    warnings = []
    if old.best is not None and new.best is not None and old.best != new.best:
        metrics = {number: metrics_of(state.journal, step) for number, step in steps.items()}
        kept = sorted(history.ranked(metrics, old.best))
        replaces = f"keep_best={tuple(new.best)} replaces the stored {tuple(old.best)}."
        warnings.append(f"{replaces} {_staying(kept)}" if kept else replaces)
    milestones = sorted(milestones_among(steps, old.every) - milestones_among(steps, new.every))
    if milestones:
        replaces = f"keep_every={new.every!r} replaces the stored {old.every!r}."
        warnings.append(f"{replaces} {_staying(milestones)}")
    return kept + milestones, warnings


def _staying(steps: list[int]) -> str:
    stay = "which stays" if len(steps) == 1 else "which stay"
    return f"It was keeping step {some(steps)}, {stay} until run.delete."


def _replace_damaged(
    state: RunState,
    earlier: Mapping[int, Step],
    rules: StoredRules,
    given: KeepRules,
    metadata: Any,
) -> tuple[RunState, list[str]]:
    """Store new settings in place of damaged ones, and return what to warn of.

    The lost `keep_best` may have been keeping any step, so all that are there are pinned. Without
    a new `keep_best`, it might also keep any future step. Then the file is left as it is, which
    stops all deleting.
    """
    if given.best is None:
        cure = (
            "No step is deleted until you pass keep_best again. If you remove that file in its "
            "place, you lose each step that only the stored rules were keeping."
        )
        return state, [f"{_damaged(state)} {cure}"]
    pinned = {number: step.first_save for number, step in earlier.items()}
    stay = "The steps that are there now stay until run.delete."
    warning = f"{_damaged(state)} It has stored those that it was given. {stay}"
    return _store(state, RunSettings(rules, metadata, pinned)), [warning]
