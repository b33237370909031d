"""What a file is, by its first bytes, and what to tell the user when it is no model."""

import re

from jaxckpt.errors import CheckpointError, CorruptError, UnsupportedError

HEAD = 1024
"""How many bytes are looked at."""

NPY = b"\x93NUMPY"
OLD_JOBLIB = re.compile(rb"ZF0x[0-9a-f]+L? *")

_KINDS = {
    "tar": re.compile(rb".{257}ustar(\x0000|  \x00)", re.DOTALL),
    "gzip": re.compile(rb"\x1f\x8b"),
    "bz2": re.compile(rb"BZh[1-9]"),
    "xz": re.compile(rb"\xfd7zXZ\x00|\x5d\x00\x00"),
    "zlib": re.compile(rb"\x78[\x01\x5e\x9c\xda]|" + OLD_JOBLIB.pattern),
    "zip": re.compile(rb"PK(\x03\x04|\x05\x06)"),
    "npy": re.compile(NPY),
    "hdf5": re.compile(rb"(.{512})?\x89HDF\r\n\x1a\n", re.DOTALL),
    # Protocols 0 and 1 have no header, so these are the ways in which an object can begin.
    "pickle": re.compile(
        rb"\x80[\x02-\x09]|(\xef\xbb\xbf)?\s*\(*"
        rb"([ld]p\d+\s|[ic][\w.]+[ \t]*[\r\n]+\w+[ \t]*[\r\n]|[\]}]q[\x00\x01]|S'.*'\s+p\d)"
    ),
}
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|\?xml|!--|[a-z][a-z\d]*[\s>])", re.I)
_OTHER_FILES = {
    b"Rar!": "a RAR archive",
    b"7z\xbc\xaf": "a 7-Zip archive",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\x04\x22\x4d\x18": "compressed with LZ4",
}


def kind_of(head: bytes) -> str | None:
    """Return the kind of layer that begins with these bytes, if they leave no doubt."""
    return next((kind for kind, start in _KINDS.items() if start.match(head)), None)


def is_pointer(head: bytes) -> bool:
    """Tell whether a file is what Git LFS leaves in place of a large one."""
    return b"git-lfs" in head[:60] and b"version " in head[:12]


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
