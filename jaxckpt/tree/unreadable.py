"""Add to a mismatch the reason why one of its leaves cannot be read.

A checkpoint may list an array that we cannot read, such as one of an unknown dtype. Its outline
may then have a spec that only stands in for the real one. No template fits that, and a message
about shapes and dtypes alone would send the user the wrong way.
"""

from collections.abc import Mapping

from jaxckpt.errors import MismatchError
from jaxckpt.text import printable
from jaxckpt.tree.outline import Outline
from jaxckpt.tree.paths import format_path, label

_MOST_REASONS = 3


def with_reasons(
    error: MismatchError, outline: Outline, problems: Mapping[int, str]
) -> MismatchError:
    """Return a mismatch, with the problem of each of its leaves that is an unreadable array.

    `problems` says, by the number of each unreadable array, why it cannot be read.
    """
    if not problems:
        return error
    # The template may be for only a subtree, so its paths are compared with the ends of the saved.
    misfits = tuple(map(_with_slashes, error.leaves))
    paths = outline.array_paths()
    reasons = [
        printable(f"{label(paths[number])} {problem}.")
        for number, problem in problems.items()
        if number in paths and _with_slashes(format_path(paths[number])).endswith(misfits)
    ]
    if not reasons:
        return error
    return MismatchError("\n".join([str(error), *reasons[:_MOST_REASONS]]), **vars(error))


def _with_slashes(path: str) -> str:
    """Return a path with a slash before each level, so that `a.b` and `a/b` are equal."""
    return "/" + path.replace(".", "/")
