"""Advice that drops saved data comes last, and says what is lost.

The rule is held on each message in the source, and on each whole message that a `Hint` catches,
since many are put together from parts.
"""

import re

from tests.hints.collector import sentences

_DROPS = re.compile(
    r"""
      \brun\.(?:rewind|delete)(?:\(|\ with) | (?:pass|with)\ (?:overwrite=True|--overwrite)
    | \bselect=["\[{] | --select\ '?! | \ballow_extra=["\[{]
    | ^To\ cut\ them\b
    | (?:^|\bor\ |\bthen\ |\byou\ |\}\ )(?:[Rr]emove|[Dd]elete)\ (?:it|one|them|th(?:e|at)\ f\w+)\b
    """,
    re.VERBOSE,
)
_NAMES_THE_LOSS = re.compile(
    r"\b(?:los[est]s?|(?:[Tt]o|which|That|and) (?:delete|replace|clear)s?|drops|pass over"
    r"|the rest|the other leaves)\b"
)
_ADVISES = re.compile(
    r"(?:To|If|Or|Otherwise|Build|Call|Change|Choose|Copy|Give|Move|Pass|Put|Save|Use"
    r"|choose|finish|move|pass|put|use)\b|A dtype that differs"
)
_SAYS_HOW_TO_PASS_IT = "To pass one, call jaxckpt.restore"
"""What follows a `select` in an error of `resume` is no other way out, but the same."""


def faults_of(text):
    """Return how a message breaks the rule, if it does."""
    faults, dropping = [], None
    all_sentences = sentences(text)
    for number, sentence in enumerate(all_sentences):
        for clause in re.split(r", or (?!with\b)", sentence):
            if _DROPS.search(clause):
                dropping = clause
                explained = " ".join([clause, *all_sentences[number + 1 : number + 2]])
                if not _NAMES_THE_LOSS.search(explained):
                    faults.append(f"{clause!r} does not say what is lost")
            elif dropping and _ADVISES.match(clause) and _SAYS_HOW_TO_PASS_IT not in clause:
                faults.append(f"{dropping!r} drops data, and must come after {clause!r}")
    return faults
