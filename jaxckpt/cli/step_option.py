"""`--step`: which of a run's checkpoints a command looks at."""

import re

from jaxckpt.api.opening import is_of_local_tier, run_state
from jaxckpt.cli.failures import show_warning
from jaxckpt.errors import NotFoundError, UnsupportedError
from jaxckpt.localtier.listing import list_folder
from jaxckpt.run import retention
from jaxckpt.run.run import Run
from jaxckpt.runfolder.state import Reach, RunState
from jaxckpt.runfolder.steps import Kind
from jaxckpt.stores import Store, open_store
from jaxckpt.text import printable, some


def chosen(path: str, step: str | None) -> str:
    """Return the path of the step that was typed, or with none the path itself."""
    if step is None:
        return path
    typed = step.strip().lower()
    store = open_store(path)
    if typed != "best" and not re.fullmatch(r"[0-9]{1,19}|[0-9]{1,3}([,_][0-9]{3}){1,6}", typed):
        raise UnsupportedError(
            f"--step takes a whole number or best, not {step!r:.40}. For the newest, leave it out."
        )
    if is_of_local_tier(store):
        return _local_step(store, typed)
    folder = run_state(store, Reach.ALL)
    if folder is None or not folder.entries():
        raise NotFoundError(
            f"--step is for a run, and {printable(store)} has no steps. Check the path."
        )
    number = _best(folder) if typed == "best" else int(typed.replace(",", ""))
    found = folder.numbered(number)
    if not found:
        numbers = [step.number for step in folder.entries() if step.is_readable]
        nearest = sorted(sorted(numbers, key=lambda other: abs(other - number))[:4])
        others = f" The nearest that it has: {some(nearest)}." if nearest else ""
        raise NotFoundError(f"{printable(store)} has no step {number}.{others}")
    if found[0].is_lost and found[0].error:
        raise found[0].error
    return next((step for step in found if step.is_readable), found[0]).folder.location


def _local_step(store: Store, typed: str) -> str:
    """Return the folder of a local step. Several runs or jobs may have saved that step."""
    steps = [step for run in list_folder(store).runs for step in run.steps]
    number = None if typed == "best" else int(typed.replace(",", ""))
    matching = [step for step in steps if step.step == number]
    if len(matching) == 1:
        return matching[0].folder
    text = f"{printable(store)} is a local folder, and has no single step {typed}."
    if steps:
        text += f" Give the path of one: {some([step.folder for step in matching or steps], 4)}."
    raise NotFoundError(text)


def _best(folder: RunState) -> int:
    folder = folder.refresh(Reach.ALL)
    for step in folder.entries():
        if step.kind is Kind.DAMAGED and folder.journal.expected(step.number):
            show_warning(f"Step {step.number} is damaged, and so cannot be the best.")
    number = Run(folder.store).best
    if number is not None:
        return number
    run = printable(folder.store)
    cure = "Give the step's number; jaxckpt history lists the metrics."
    rule = retention.stored_settings(folder).rules.best
    if rule is None:
        raise NotFoundError(f"{run} has no stored keep_best, so no step is best. {cure}")
    raise NotFoundError(f"No step of {run} has a {printable(rule.metric)}. {cure}")
