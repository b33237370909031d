"""Say why a leaf cannot be read, where a template has met only the stand-in for it."""

from collections.abc import Mapping

from jaxckpt.errors import MismatchError
from jaxckpt.text import printable
from jaxckpt.tree.outline import Outline
from jaxckpt.tree.paths import format_path, label

_MOST_REASONS = 3


def with_reasons(
    error: MismatchError, outline: Outline, problems: Mapping[int, str]
) -> MismatchError:
    """Return a mismatch, with the problem of each of its leaves that is an unreadable array."""
    # The template may spell a flat name as a path, and may begin below the root.
    misfits = tuple(f"/{leaf.replace('.', '/')}" for leaf in error.leaves)
    paths = outline.array_paths() if problems else {}
    reasons = [
        printable(f"{label(paths[number])} {problem}.")
        for number, problem in problems.items()
        if number in paths and f"/{format_path(paths[number]).replace('.', '/')}".endswith(misfits)
    ]
    if not reasons:
        return error
    return MismatchError("\n".join([str(error), *reasons[:_MOST_REASONS]]), **vars(error))
