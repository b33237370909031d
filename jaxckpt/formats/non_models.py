"""What to tell the user of a file that is no model, by its first bytes."""

import re

from jaxckpt.containers.signatures import is_pointer
from jaxckpt.errors import CheckpointError, CorruptError, UnsupportedError

_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|\?xml|!--|[a-z][a-z\d]*[\s>])", re.I)
_OTHER_FILES = {
    b"Rar!": "a RAR archive",
    b"7z\xbc\xaf": "a 7-Zip archive",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\x04\x22\x4d\x18": "compressed with LZ4",
}


def no_model(head: bytes, name: object) -> CheckpointError | None:
    """Return the error for something that people often have in place of their model."""
    if not head.strip():
        return CorruptError(f"{name} is empty. Copy or download it again.")
    if not head.strip(b"\0"):
        return CorruptError(f"{name} begins with nothing but zeros. Copy or download it again.")
    if is_pointer(head):
        return CorruptError(
            f"{name} is a Git LFS pointer, not the model. Run `git lfs pull` in its repository."
        )
    if _WEB_PAGE.match(head):
        return CorruptError(
            f"{name} is a web page (HTML), not the model. Download the raw file behind that page."
        )
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) or re.match(rb"([ -~]\0){4}|(\0[ -~]){4}", head):
        return CorruptError(
            f"{name} is text in the UTF-16 or UTF-32 encoding. If it was a pickle, an editor or a "
            "shell saved it again: go back to the original."
        )
    for start, what in _OTHER_FILES.items():
        if head.startswith(start):
            return UnsupportedError(f"{name} is {what}. Unpack it first.")
    return None


def unknown(head: bytes, name: object) -> CheckpointError:
    """Return the error for a file of no known kind."""
    return UnsupportedError(
        f"{name} is not a checkpoint, a pickle or a model file of any known kind, or it is cut "
        f"short. It begins with {head[:24]!r}."
    )
