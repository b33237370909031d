"""Names with numbers in them, such as `layers.{l}.weight`, and the leaves that they match."""

import difflib
import re
import string
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from jaxckpt.mapping.problems import EntryError
from jaxckpt.tree.paths import KeyPath, key_text, parse_path

Numbers = tuple[int, ...]

_DIGITS = re.compile(r"([0-9]+)")
_WIDTH = re.compile(r"(0[1-9])?d?")
_LONGEST_NUMBER = 18
_MOST_COMPARED = 50


def name_of(path: KeyPath) -> str:
    """Return a path as one name, in which a dot stands for every slash."""
    return ".".join(map(key_text, path)).replace("/", ".")


class NamePattern:
    """A name as a table gives it.

    Attributes:
        between: The texts before, between and after its numbers.
        numbers: Each number: its digits, or a placeholder's name and format.
        placeholders: The names of the placeholders, in order of appearance.
    """

    def __init__(self, text: str) -> None:
        keys = parse_path(text) if "\\" in text else filter(None, text.split("/"))
        self.text = text
        self._keys = list(map(str, keys))
        self.between = [""]
        self.numbers: list[str | tuple[str, str]] = []
        try:
            parts = list(string.Formatter().parse(name_of(tuple(self._keys))))
        except ValueError:
            raise EntryError(f"{text} has a stray brace. Write {{{{ or }}}} for one.") from None
        for literal, field, width, conversion in parts:
            first, *rest = _DIGITS.split(literal)
            self.between[-1] += first
            self.numbers += rest[::2]
            self.between += rest[1::2]
            if field is not None:
                if not field.isidentifier() or conversion or not _WIDTH.fullmatch(width or ""):
                    raise EntryError(
                        f"{text} has braces that hold no placeholder. Write {{l}} for a number, "
                        "{q,k,v} once in a key to split, or a list of names to join."
                    )
                self.numbers.append((field, width or ""))
                self.between.append("")
        if "" in self.between[1:-1]:
            raise EntryError(
                f"{text} has two numbers with nothing between them to tell them apart."
            )
        self.placeholders = tuple(
            dict.fromkeys(number[0] for number in self.numbers if type(number) is tuple)
        )

    def path(self, numbers: Mapping[str, int]) -> KeyPath:
        """Return the path for some numbers. A key that is just a placeholder is an integer."""
        return tuple(
            numbers[key[1:-1]]
            if key[1:-1] in numbers and key[0] + key[-1] == "{}"
            else key.format_map(numbers)
            for key in self._keys
        )


class NameIndex:
    """Finds the names that a pattern matches, without trying each of them."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_form: dict[tuple[str, ...], list[tuple[str, list[str]]]] = defaultdict(list)
        for name in names:
            parts = _DIGITS.split(name)
            self._by_form[tuple(parts[::2])].append((name, parts[1::2]))
        self._by_digits: dict[object, dict[tuple[str, ...], list[tuple[str, list[str]]]]] = {}

    def find(self, pattern: NamePattern, placeholders: Sequence[str]) -> dict[Numbers, str]:
        """Return each name that matches, by the values that it gives to some placeholders."""
        free = [
            (position, *number)
            for position, number in enumerate(pattern.numbers)
            if type(number) is tuple
        ]
        found = {}
        for name, digits in self._candidates(pattern):
            values: dict[str, int] = {}
            for position, placeholder, width in free:
                written = digits[position]
                if len(written) > _LONGEST_NUMBER:
                    break
                number = int(written)
                if values.setdefault(placeholder, number) != number:
                    break
                if format(number, width) != written:
                    cure = f"{placeholder}:0{len(written)}" if written[0] == "0" else placeholder
                    raise EntryError(
                        f"{name} writes its number as {written}, which {pattern.text} would not "
                        f"give back. Write {{{cure}}}."
                    )
            else:
                found[tuple(values[placeholder] for placeholder in placeholders)] = name
        return found

    def _candidates(self, pattern: NamePattern) -> list[tuple[str, list[str]]]:
        """Return the names that differ from a pattern only where it has placeholders."""
        fixed = {
            position: number
            for position, number in enumerate(pattern.numbers)
            if type(number) is str
        }
        key = (tuple(pattern.between), tuple(fixed))
        if key not in self._by_digits:
            table = self._by_digits[key] = {}
            for name, digits in self._by_form.get(key[0], ()):
                table.setdefault(tuple(digits[position] for position in fixed), []).append(
                    (name, digits)
                )
        return self._by_digits[key].get(tuple(fixed.values()), [])

    @cached_property
    def _examples(self) -> list[str]:
        return [names[0][0] for names in self._by_form.values()]

    def closest(self, pattern: NamePattern) -> list[str]:
        """Return a few names that read like a pattern, but no two that differ only by number."""
        name = name_of(pattern.path(dict.fromkeys(pattern.placeholders, 0)))
        words = set(name.split("."))
        examples = sorted(
            self._examples, key=lambda example: -len(words.intersection(example.split(".")))
        )
        return difflib.get_close_matches(name, examples[:_MOST_COMPARED], 3, 0.4) or examples[:3]
