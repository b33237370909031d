"""A folder of steps that no manager keeps, such as `step-100/` or `checkpoint-500/`.

The programs that write these have no common mark for a save that has ended. So the newest step is
taken only if it has all that the step before it has.
"""

import contextlib
import json
from collections.abc import Callable

from jaxckpt.containers.folders import unread_entries
from jaxckpt.errors import CheckpointError, NotFoundError, UnsupportedError
from jaxckpt.formats.conventions import step_names
from jaxckpt.sources.base import Source
from jaxckpt.sources.omissions import Omission
from jaxckpt.stores import names
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable, some
from jaxckpt.tree.outline import leaves
from jaxckpt.tree.paths import label


def open_newest(folder: Folder, open_step: Callable[[Folder], Source]) -> Source | None:
    """Open the step with the highest number, or return None if the folder has no such steps."""
    steps = _steps_in(folder)
    if not steps:
        return None
    *earlier, newest = steps
    with contextlib.ExitStack() as stack:
        try:
            source = stack.enter_context(open_step(newest))
        except NotFoundError as error:
            if not earlier:
                raise
            raise NotFoundError(f"{error} {_to_go_back(earlier[-1])}") from None
        if earlier:
            _refuse_unfinished(newest, source, earlier[-1], open_step)
        left_out = [
            *source.facts.left_out,
            *(Omission(step.name, f"a step before {newest.name}", "aside") for step in earlier),
            *unread_entries(folder, [step.name for step in steps]),
        ]
        # Hosts compare this, and start again if a new step has come between their listings.
        identity = source.facts.identity or newest.name
        stack.pop_all()
    return source.with_facts(left_out=left_out, identity=identity)


def _steps_in(folder: Folder) -> list[Folder]:
    """Return the subfolders that are named by a word for a step and a number, oldest first."""
    parsed = {step: step_names.parse(step.name) for step in folder.subfolders()}
    usual = {step: name for step, name in parsed.items() if name is not None and name.is_usual}
    if not all(name.prefix for name in usual.values()):
        return []  # Plain numbers may be a run's own steps, and the rest its exports.
    named = {step: name for step, name in usual.items() if not name.is_temporary}
    order = {step: (name.number, name.fraction) for step, name in named.items()}
    prefixes = {name.prefix for name in named.values()}
    if len(prefixes) > 1 or len(set(order.values())) < len(order):
        raise UnsupportedError(
            f"{printable(folder)} holds steps that are numbered in several ways "
            f"({some([step.name for step in named], 5)}). Give the path of one step."
        )
    return sorted(order, key=order.__getitem__)


def _refuse_unfinished(
    newest: Folder, source: Source, before: Folder, open_step: Callable[[Folder], Source]
) -> None:
    # A step of ours is whole once it has a manifest, and its files' names differ from save to save.
    if any(map(names.save_of, newest.entries)):
        return
    lacking = sorted(
        name for name in before.entries.keys() - newest.entries.keys() if name[0] != "."
    )
    if not lacking:
        # A step that cannot be opened says nothing about the next.
        with contextlib.suppress(CheckpointError), open_step(before) as earlier:
            lacking = sorted(_paths(earlier) - _paths(source))
    if lacking:
        raise NotFoundError(
            f"{printable(newest)} lacks {some(lacking, 3)}, which {printable(before.name)} has, so "
            "its save or its copy may not have finished. If you know that it has, give its own "
            f"path. {_to_go_back(before)}"
        )


def _paths(source: Source) -> set[str]:
    return {label(path) for path, leaf in leaves(source.outline.root) if type(leaf) is int}


def _to_go_back(step: Folder) -> str:
    path = printable(json.dumps(str(step), ensure_ascii=False))
    return f"For the step before it, use jaxckpt.restore({path})."
