"""The account of every array in a legacy file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

from jaxckpt.sources.omissions import LeftOut
from jaxckpt.text import count, printable, titled_text
from jaxckpt.tree.outline import signature

Role = Literal["parameter", "state", "left out"]


@dataclass(frozen=True)
class Finding:
    """What became of one array.

    Attributes:
        role: `parameter` (in `.params`), `state` (in `.state`) or `left out`.
        path: Its path in that tree. For one that is left out, where in the file it lies.
        name: The name that the file gives it, if any.
        shape: Its shape. Empty if it has no value.
        dtype: Its dtype's name, or `none` if it has no value.
        reason: Why it has that role.
    """

    role: Role
    path: str
    name: str | None
    shape: tuple[int, ...]
    dtype: str
    reason: str


def parameter_rows(findings: Sequence[Finding]) -> list[tuple[str, str, str]]:
    """Return the path, the dtype and shape, and the name in the file of each parameter."""
    parameters = (finding for finding in findings if finding.role == "parameter")
    return [
        (finding.path or "(the root)", signature(finding), finding.name or "")
        for finding in parameters
    ]


def parameter_values(findings: Sequence[Finding]) -> str:
    """Return the size of all parameters, as in `31 values`."""
    return count(
        sum(prod(finding.shape) for finding in findings if finding.role == "parameter"), "value"
    )


def summary(findings: Sequence[Finding], kept_state: bool) -> list[str]:
    """List the parameters, and count the other arrays by their reason."""
    rows = parameter_rows(findings)
    listed = titled_text(f"{count(len(rows), 'parameter')}, {parameter_values(findings)}", rows)
    fate = "written under state/" if kept_state else "not written (--keep-state keeps them)"
    return [listed, *other_arrays(findings, f"of state, {fate}")]


def other_arrays(findings: Sequence[Finding], fate: str) -> list[str]:
    """Count the arrays that are no parameters by their reason. `fate` titles the state."""
    lines = []
    for role, title in (("state", fate), ("left out", "left out")):
        reasons = Counter(finding.reason for finding in findings if finding.role == role)
        if reasons:
            lines.append(f"{count(reasons.total(), 'array')} {title}")
            lines += [f"  {n:>6,}  {printable(reason)}" for reason, n in reasons.most_common()]
    return lines


def not_among(left_out: Sequence[LeftOut], findings: Sequence[Finding]) -> list[LeftOut]:
    """Return what is left out, but for the arrays that `other_arrays` counts."""
    counted = {(label_of(finding), finding.reason) for finding in findings}
    return [finding for finding in left_out if finding not in counted]


def label_of(finding: Finding) -> str:
    """Return what an array that is no parameter is called among the things left out."""
    return finding.path or finding.name or "(the root)"
