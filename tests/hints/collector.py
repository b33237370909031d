"""Find the package's messages in its source, and the hints in them that a program can follow.

A message is a string of several words, with `{}` for each part that is filled in when it is said.
A hint is a sentence of a message that spells an argument, a call, a command, a flag or a variable
of the environment. Both are known by their words alone, so code may move freely.
"""

import ast
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from tests.processes import REPOSITORY

BLANK = "{}"
SPELLED = re.compile(
    r"""
      (?:\b[a-z_]\w*|\{\})=(?!=)                       # select=
    | (?:(?<=[Pp]ass\ )|(?<=[Uu]se\ )|(?<=with\ )|(?<=Save\ its\ ))
      (?:[a-z]+_[a-z_]+|select|rename|dtype)\b(?![=(]|\.\w)  # pass keep_best
    | (?<![\w./])[A-Za-z]\w+(?:\.[A-Za-z_]\w+)+        # run.rewind
    | \b[a-z_]\w+\(                                    # iter(dataset)
    | (?<![\w-])--[a-z][\w-]+                          # --overwrite
    | `[^`]+\ [^`]+`                                   # `git lfs pull`
    | \bjaxckpt\ (?:ls|verify|history|diff|convert|plot)\b
    | \bpip\ install\b | \bpython\ -\w+ | \bh5repack\b
    | \b[A-Z]{2,}(?:_[A-Z0-9]+)+\b | \bjax_\w+         # AWS_ALLOW_HTTP, jax_enable_x64
    | (?<=variable\ )\{\}(?=\ higher) | (?<=\bset\ )\{\}  # a variable whose name is filled in
    | (?<=\b[Cc]all\ )\{\} | \bjaxckpt\.\{\}            # a call that is filled in
    """,
    re.VERBOSE,
)
_FILE_NAME = re.compile(r".*\.(json|txt|msgpack|cpp|pt|pkl|h5|npz|npy|bin|zip|toml|yaml)")
_END_OF_SENTENCE = re.compile(r"(?<=[^.][.?])\s+|\n")


class Message(NamedTuple):
    text: str
    place: str
    """A file and a line, for people."""


class Spelling(NamedTuple):
    """One thing that a hint spells, with its span in the message."""

    message: Message
    sentence: str
    start: int
    stop: int

    @property
    def text(self) -> str:
        return self.message.text[self.start : self.stop]


@functools.cache
def package_messages() -> list[Message]:
    """Return each message of the package once."""
    found: dict[str, Message] = {}
    for path in sorted(REPOSITORY.glob("jaxckpt/**/*.py")):
        for message in messages_in(path.read_text("utf-8"), str(path.relative_to(REPOSITORY))):
            found.setdefault(message.text, message)
    return list(found.values())


def messages_in(source: str, file: str) -> Iterator[Message]:
    """Yield the messages of one module."""
    for text, line in _strings(ast.parse(source), {}):
        words = re.findall(r"(?:^| )(?:[a-z]+|[A-Z][a-z]+)\b(?![.(=:])", text)
        if len(words) > 1 or (words and text.endswith(".")):
            yield Message(text, f"{file}:{line}")


def spellings(message: Message) -> Iterator[Spelling]:
    """Yield what the hints of a message spell."""
    start = 0
    for sentence in sentences(message.text):
        start = message.text.index(sentence, start)
        for found in SPELLED.finditer(sentence):
            if not _FILE_NAME.fullmatch(found[0]):
                yield Spelling(message, sentence, start + found.start(), start + found.end())
        start += len(sentence)


def sentences(text: str) -> list[str]:
    return [one.strip() for one in _END_OF_SENTENCE.split(text) if one.strip()]


def _strings(node: ast.AST, arguments: dict[str, str]) -> Iterator[tuple[str, int]]:
    """Yield the strings below a node. `arguments` has the variables that spell an argument."""
    if _is_never_a_message(node):
        return
    if isinstance(node, ast.Constant):
        if isinstance(node.value, str):
            yield node.value, node.lineno
        return
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.FunctionDef):
        arguments = dict(arguments)
    elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
        # A string with words of its own is a message, and holds the hint itself.
        is_message = any(re.search(r"\w[ ,]+\w|\(", text) for text in _plain_words(node.value))
        if not is_message and (spelled := _argument_in(node.value, {})):
            arguments[node.targets[0].id] = spelled
    elif isinstance(node, ast.JoinedStr):
        children = [part.value for part in node.values if isinstance(part, ast.FormattedValue)]
        yield "".join(_part_of_f_string(part, arguments) for part in node.values), node.lineno
    for child in children:
        yield from _strings(child, arguments)


def _is_never_a_message(node: ast.AST) -> bool:
    """Whether a node is a docstring, the help of a command's option, or a regular expression."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    if isinstance(node, ast.keyword):
        return node.arg == "help"
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return getattr(node.func.value, "id", None) == "re"
    return False


def _plain_words(node: ast.AST) -> list[str]:
    constants = (one.value for one in ast.walk(node) if isinstance(one, ast.Constant))
    return [value for value in constants if isinstance(value, str)]


def _part_of_f_string(part: ast.expr, arguments: dict[str, str]) -> str:
    if isinstance(part, ast.Constant):
        return part.value
    return _argument_in(part.value, arguments) or BLANK


def _argument_in(node: ast.AST, arguments: dict[str, str]) -> str | None:
    """Return `name={}` if an expression spells an argument through `text.argument`."""
    for one in ast.walk(node):
        if isinstance(one, ast.Name) and one.id in arguments:
            return arguments[one.id]
        if isinstance(one, ast.Call) and ast.unparse(one.func) in ("argument", "text.argument"):
            name = one.args[0].value if isinstance(one.args[0], ast.Constant) else BLANK
            return f"{name}={BLANK}"
    return None
