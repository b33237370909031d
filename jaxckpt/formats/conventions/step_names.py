"""Which names in a run's folder are those of steps: ours, Orbax's, or some other program's."""

import re
from collections.abc import Container, Sequence
from fractions import Fraction
from typing import NamedTuple

LAST_STEP = 10**19 - 1
UNFINISHED = ".orbax-checkpoint-tmp"
"""What is in the name of an Orbax folder until its save has ended."""

# A run's own steps: `100`, without leading zeros.
_OURS = re.compile(r"0|[1-9][0-9]{0,18}")
# An Orbax manager's: `00100`, `checkpoint_100` or `model_100`.
_ORBAX = re.compile(r"(?:(.+)_)?([0-9]{1,19})")
_WORD = "checkpoint|ckpt|chkpt|(?:global_?)?step|iter(?:ation)?|epoch"
_SUFFIX = r"\.(?:msgpack|safetensors|pt|pth|ckpt|eqx|distcp)"
_ANY_SUFFIX = rf"(?:{_SUFFIX}|\.(?:npz|pkl|pickle|h5|hdf5|bin|index))"
_NUMBER = r"[0-9]{1,19}(?:\.[0-9]{1,19})?(?:e-[0-9]{2})?"
# Those of Flax and of other programs: `checkpoint_1.5`, `step-100` or `100.msgpack`.
_OTHER = re.compile(
    rf"(?:((?:model\.)?(?:{_WORD}))[-_=]?)?({_NUMBER})({_ANY_SUFFIX})?",
    re.I,
)
# Any word before a number: `model100`.
_ANY_PREFIX = re.compile(rf"([^.](?:.*?[^0-9])??)({_NUMBER})")
# Files inside a folder that are sure to hold weights, and those that are sure not to.
_WEIGHTS = re.compile(
    rf".*{_SUFFIX}|(?:.*[-_])?(?:model|state|params|weights|checkpoint|ckpt){_ANY_SUFFIX}?", re.I
)
_NO_WEIGHTS = re.compile(
    r"\..*|.*\.(?:png|jpe?g|gif|svg|pdf|mp4|wav|txt|log|csv|jsonl?|html)", re.I
)


class StepName(NamedTuple):
    """A name with a step's number in it.

    Attributes:
        is_ours: Whether a run writes this name.
        may_be_read: Whether a run, an Orbax manager or `flax.training.checkpoints` writes it.
        is_usual: Whether it has no prefix, or one that means "step". Others may name exports.
        is_temporary: Whether it is that of an Orbax save that has not ended.
        fraction: What follows the whole `number`, since Flax's steps may be floats.
    """

    number: int
    prefix: str = ""
    is_ours: bool = False
    may_be_read: bool = True
    is_usual: bool = True
    is_temporary: bool = False
    fraction: float = 0.0


def parse(name: str) -> StepName | None:
    """Return what a name says of a step, or None if it names none."""
    if _OURS.fullmatch(name):
        return StepName(int(name), is_ours=True)
    stem, temporary, _ = name.partition(UNFINISHED)
    match = _ORBAX.fullmatch(stem)
    if match and not name.startswith("."):
        prefix = match[1] or ""
        usual = not prefix or re.fullmatch(_WORD, prefix, re.I) is not None
        return StepName(int(match[2]), prefix, is_usual=usual, is_temporary=bool(temporary))
    match = _OTHER.fullmatch(name)
    if match:
        prefix = match[1] or ""
        number = Fraction(match[2])
        by_flax = bool(prefix) and not match[3]  # Flax writes a prefix, and no suffix.
        return StepName(int(number), prefix, may_be_read=by_flax, fraction=float(number % 1))
    return None


def parse_loosely(name: str) -> StepName | None:
    """Do what `parse` does, and also take any word before a number, as in Flax's `model100`."""
    parsed = parse(name)
    if parsed is not None:
        return parsed
    match = _ANY_PREFIX.fullmatch(name)
    if match is None:
        return None
    return StepName(int(Fraction(match[2])), match[1], may_be_read=False, is_usual=False)


def is_usual(name: str) -> bool:
    """Tell whether a name is plainly that of a step."""
    parsed = parse(name)
    return parsed is not None and parsed.is_usual


def is_doubtful(name: str) -> bool:
    """Tell whether an Orbax folder under this name may as well be an export."""
    parsed = parse(name)
    return parsed is not None and parsed.prefix not in ("", "checkpoint", "step")


def is_checkpoint_file(name: str) -> bool:
    """Tell whether a file is named as a step, as `checkpoint_100` and `100.msgpack` are."""
    match = _OTHER.fullmatch(name)
    return bool(match and (match[1] or re.fullmatch(_SUFFIX, match[3] or "")))


def holds_checkpoint(folder: StepName, files: Sequence[str], known: Container[str]) -> bool:
    """Tell, by the names of its files, whether a folder holds a checkpoint of some program.

    Under a plain number a run's user may keep anything, so there it takes more to say so.
    """
    if folder.prefix:
        return not all(map(_NO_WEIGHTS.fullmatch, files))
    return any(name in known or _WEIGHTS.fullmatch(name) for name in files)
