"""What is wrong with the entries of a table. One error lists them all."""

from collections.abc import Sequence

from jaxckpt.text import titled_text
from jaxckpt.tree.mismatch_errors import TemplateMismatchError

Problem = tuple[str, str]
"""The key of an entry, and what is wrong with it."""


class EntryError(Exception):
    """One entry cannot be carried out. The text says why, and what to do."""


def refuse(problems: Sequence[Problem], entries: int) -> None:
    """Raise the error for some problems, if there are any, in a table of so many entries."""
    if problems:
        keys = tuple(dict.fromkeys(key for key, _ in problems))
        title = f"the mapping does not fit ({len(keys):,} of {entries:,} entries)"
        text = titled_text(title, list(dict.fromkeys(problems)), 500)
        raise TemplateMismatchError(text, leaves=keys)
