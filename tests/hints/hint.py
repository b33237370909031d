"""Catch the error or warning that gives a hint, and take the advice from it."""

import ast
import re
import warnings

from jaxckpt import CheckpointWarning
from tests.hints.collector import BLANK
from tests.hints.losses import faults_of

_ARGUMENT = re.compile(r"""\b([a-z_]+)=(True|False|"[^"]*"|'[^']*'|\[[^]]*\]|\{[^}]*\})""")


def pattern_of(words):
    """Return the pattern that finds a hint's words once their blanks are filled in."""
    pattern = "(.*?)".join(map(re.escape, words.split(BLANK)))
    return re.compile(pattern + r"(?=\.?$|\. )" if words.endswith(BLANK) else pattern, re.MULTILINE)


class Hint:
    """A block that must raise or warn with some words. Write them as a literal in the call.

    Attributes:
        text: The whole message.
        blanks: What it has for each `{}` of the words.
        error: The error or the warning.
    """

    def __init__(self, words):
        self.words = words

    def __enter__(self):
        self._catching = warnings.catch_warnings(record=True)
        self._warnings = self._catching.__enter__()
        warnings.simplefilter("always", CheckpointWarning)
        return self

    def __exit__(self, kind, error, trace):
        self._catching.__exit__(kind, error, trace)
        said = [one.message for one in self._warnings]
        if isinstance(error, Exception):
            said.insert(0, error)
        for one in said:
            if pattern_of(self.words).search(str(one)):
                self.error = one
                self.read(str(one))
                # The collector reads words, so it would miss advice that only a field has.
                assert all(f"{name}=" in self.text for name in getattr(one, "arguments", ()))
                return one is error
        assert error is not None, f"Nothing said {self.words!r}. The warnings were {said}."
        return False

    def read(self, text):
        """Find the hint in a text that was not raised, such as a command's output."""
        found = pattern_of(self.words).search(text)
        assert found, f"{self.words!r} is not in {text!r}"
        assert not faults_of(text), faults_of(text)
        self.text, self.blanks, self._found = text, found.groups(), found[0]
        return self

    @property
    def arguments(self):
        """The keyword arguments that the hint's own words spell, with their values."""
        return {name: ast.literal_eval(value) for name, value in _ARGUMENT.findall(self._found)}
