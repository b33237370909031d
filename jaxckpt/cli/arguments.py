"""The arguments that several commands share, and the checks on what the user typed."""

import os
import re
from typing import Annotated

from typer import Argument, BadParameter, Option

from jaxckpt.errors import ExistsError, UnsupportedError
from jaxckpt.text import without_secrets

# Paths are text, because pathlib would fold the slashes of a URL.
Checkpoint = Annotated[str, Argument(metavar="PATH", help="A checkpoint, run or legacy model.")]
Checkpoints = Annotated[
    list[str],
    Argument(metavar="PATH...", help="A checkpoint, run or legacy model, or several runs."),
]
StepChoice = Annotated[
    str | None,
    Option("--step", metavar="N|best", help="Of a run, take this step, or its best by keep_best."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Select = Annotated[
    list[str] | None,
    Option(
        metavar="PATTERN",
        help="Only what matches. * and ** are wildcards, and a leading ! leaves out. "
        "May be repeated.",
    ),
]


def only_path(paths: list[str], step: str | None, reason: str = "--step") -> str:
    """Return the one path that a command can take, or that of its `--step`."""
    from jaxckpt.cli.step_option import chosen  # --help needs no JAX.

    if len(paths) > 1:
        raise BadParameter(f"{reason} takes one path, and {len(paths)} were given.")
    return chosen(paths[0], step)


def renames(pairs: list[str]) -> dict[str, str]:
    """Return what `OLD=NEW` pairs ask for. A backslash escapes an `=` in the old path."""
    found: dict[str, str] = {}
    for pair in pairs:
        parts = re.fullmatch(r"((?:\\.|[^\\=])*)=(.*)", pair, re.DOTALL)
        if parts is None or parts[1] in found:
            problem = "is not OLD=NEW" if parts is None else "renames a path a second time"
            raise BadParameter(f"{pair!r} {problem}.", param_hint="--rename")
        found[parts[1]] = parts[2]
    return found


def check_output(src: str, dst: str, overwrite: bool) -> None:
    """Refuse to write a local file where something must be kept."""
    origin, target = map(os.path.expanduser, (src, dst))
    if not dst:
        raise UnsupportedError("The output's path is empty. Give the name of a file.")
    if "://" in dst or without_secrets(dst) != dst:
        raise UnsupportedError(
            f"{without_secrets(dst)} is a URL. Write a local file, then upload it."
        )
    if os.path.isdir(target) or not os.path.basename(target):
        raise ExistsError(f"{dst} is a folder. Give the name of a file.")
    if os.path.exists(origin) and os.path.exists(target) and os.path.samefile(origin, target):
        raise ExistsError(f"{dst} is both the input and the output. Give the output another name.")
    if os.path.exists(target) and not os.path.isfile(target):
        raise ExistsError(f"{dst} is not a regular file. Give the output another name.")
    if os.path.lexists(target) and not overwrite:
        raise ExistsError(f"{dst} exists. To replace it, pass --overwrite.")
