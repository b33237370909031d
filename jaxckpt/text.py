"""Text for people. Names come from files, so they are made harmless before they are shown."""

import html
import json
import re
from collections.abc import Sequence

_NARROW = ["utf_8", "cp1252", "latin_1"]
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
# Any scheme counts before two slashes. Before one, only ours do, since a folder may end in a colon.
_URL_START = re.compile(
    r"(?i)(?<![a-z0-9])(?P<scheme>[a-z][a-z0-9]*(?=://)|https?|s3|gs|az|hf):/+",
)
# A password with a slash or a question mark is told from a port by not being a number.
_USER = re.compile(r"(?s)[^/?#]*@|[^/?#:\[]*:(?!\d*(?:[/?#]|\Z)).*?@(?=[\w.:\[\]-]*(?:[/?#]|\Z))")
_AZURE_CONTAINER = re.compile(
    r"[a-z0-9$-]+@[\w-]+\.(?:blob|dfs)\.(?:core\.windows\.net|fabric\.microsoft\.com)(?:[/?]|\Z)"
)
_QUERY = re.compile("[?#]")
_BUCKET_QUERY = re.compile(r"\?(?=[^/]*=)")
# A URL in quotes is one word, even with a space in it.
_WORD = re.compile(r"""\S*?(['"])\w+:/.*?\1|\S+""")
_CLOSING_SIGNS = ".,:;)]}>'\"`"


def printable(text: object) -> str:
    """Return text in which control and direction characters are visible escapes."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def size(nbytes: float) -> str:
    """Return a byte count in decimal units, such as `1.49 GB`."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if abs(nbytes) < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} PB"


def count(number: int, singular: str, plural: str | None = None) -> str:
    """Return a number with its noun, such as `1 leaf` or `1,200 leaves`."""
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def some(items: Sequence[object], most: int = 10) -> str:
    """Return the first few of some items, as in `a, b and 3 more`."""
    shown = ", ".join(map(printable, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def argument(name: str, value: object) -> str:
    """Return a keyword argument as Python, for a message whose error lists it in `arguments`."""
    return f"{name}={printable(value if value is True else json.dumps(value, ensure_ascii=False))}"


def text_table(rows: Sequence[Sequence[object]], most: int | None = None) -> str:
    """Return rows as indented lines, without empty columns. Those past `most` are only counted."""
    columns = [list(map(printable, one)) for one in zip(*rows[:most], strict=True) if any(one)]
    widths = [min(60, max(map(len, column))) for column in columns]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]
    return "\n".join(f"  {line}" for line in lines + _more(len(rows) - len(rows[:most])))


def titled_text(title: str, rows: Sequence[Sequence[str]], most: int = 40) -> str:
    """Return a title over the first rows of a table, for a terminal."""
    return "\n".join(filter(None, [title, text_table(rows, most)]))


def titled_html(
    title: str, header: Sequence[str], rows: Sequence[Sequence[str]], most: int = 40
) -> str:
    """Return a title over the first rows of a table, for a notebook. Empty columns are left out."""

    def line(tag: str, row: Sequence[str]) -> str:
        # A notebook typesets text between dollar signs as math, except inside <code>.
        texts = (f"<code>{html.escape(printable(cell))}</code>" for cell in row)
        cells = (f'<{tag} style="text-align:left">{text}</{tag}>' for text in texts)
        return f"<tr>{''.join(cells)}</tr>"

    used = [i for i in range(len(header)) if any(row[i] for row in rows[:most])]
    body = [line("td", [row[i] for i in used]) for row in rows[:most]]
    body += [line("td", [more]) for more in _more(len(rows) - most)]
    table = f"<table>{line('th', [header[i] for i in used])}{''.join(body)}</table>"
    return f"<table>{line('th', [title])}</table>{table if rows else ''}"


def _more(hidden: int) -> list[str]:
    return [f"and {hidden:,} more"] if hidden > 0 else []


def without_secrets(location: object) -> str:
    """Return a location as text. A URL in it loses its user, its password and its query.

    That holds also for a URL that is slightly off: one that `pathlib` has folded, that has a space
    or a folder before it, or whose password has a slash.
    """
    text = str(location)
    start = _URL_START.search(text) if ":/" in text else None
    if start is None:
        return text
    scheme, rest = start["scheme"].lower(), text[start.end() :]
    user = _USER.match(rest)
    if user is not None and not (scheme == "az" and _AZURE_CONTAINER.match(rest)):
        rest = rest[user.end() :]
    # A key in a bucket is taken as it is typed, and may have a question mark of its own.
    query = _BUCKET_QUERY if scheme in ("s3", "gs", "az") else _QUERY
    return text[: start.end()] + query.split(rest, maxsplit=1)[0]


def scrubbed(message: object) -> str:
    """Return a message in which each URL is `without_secrets`."""

    def scrub(word: re.Match[str]) -> str:
        url = word[0].rstrip(_CLOSING_SIGNS)
        return without_secrets(url) + word[0][len(url) :]

    text = str(message)
    return _WORD.sub(scrub, text) if ":/" in text else text


def typed_lines(data: bytes) -> list[str] | None:
    """Return the lines of a file that a person has typed, or None if it is not text."""
    from charset_normalizer import from_bytes

    # Text has zero bytes only in a wide encoding. Offered both kinds, the library takes some short
    # files in UTF-8 for UTF-16.
    encodings = _WIDE if b"\0" in data else _NARROW
    # Such a file is no prose, so the threshold accepts any mixture of signs.
    best = from_bytes(data, threshold=1e9, cp_isolation=encodings).best()
    if best is None or "\0" in str(best):
        return None
    # Editors leave a byte order mark at the start, and those of DOS a Ctrl-Z at the end.
    text = str(best).lstrip("\ufeff").rstrip("\x1a")
    # The parsers end a comment only at a line feed, so after another line end it would hide the
    # rest of the file.
    return re.split("\r*\n|[\r\x85\u2028\u2029]", text)
