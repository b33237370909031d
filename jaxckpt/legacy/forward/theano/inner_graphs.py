"""The graph that an op holds, and what a `scan` says of its inputs and outputs."""

from typing import Any, NamedTuple

from jaxckpt import pickles
from jaxckpt.errors import UnsupportedError
from jaxckpt.legacy.forward.locate import members
from jaxckpt.legacy.forward.theano.frozen import thaw
from jaxckpt.pickles import Inert, Instance
from jaxckpt.text import printable


def inner_variables(op: Instance) -> tuple[list[Instance], list[Instance]]:
    """Return the inputs and the outputs of the graph that an op holds."""
    for holder in (members(op), members(op.get("fgraph"))):
        for prefix in ("local_", "new_", ""):
            if f"{prefix}inputs" in holder:
                inputs = pickles.as_list(holder[f"{prefix}inputs"]) or []
                nodes = thaw([*inputs, *(pickles.as_list(holder[f"{prefix}outputs"]) or [])])
                return nodes[: len(inputs)], nodes[len(inputs) :]
    raise UnsupportedError(
        f"{printable(op.full_name)} holds its graph in a form that is not known."
    )


class ScanForm(NamedTuple):
    """How many inputs of each kind a `scan` has.

    Attributes:
        reads: For each buffer of a gradient, the taps at which a step reads it.
        writes: And those at which it writes.
        taps: For each recurrent output, the earlier steps that a step reads, such as -1.
        plain: How many outputs no step reads.
        truncated_to: How many of the last steps pass a gradient on, or -1 for all.
    """

    sequences: int
    reads: list[list[int]]
    writes: list[list[int]]
    taps: list[list[int]]
    plain: int
    shared: int
    is_while: bool
    truncated_to: int


def scan_form(op: Instance) -> ScanForm:
    """Read a `scan` of Theano, Aesara or PyTensor."""
    info: dict[str, Any] = members(op) | members(op.get("info"))

    def taps(node: Inert) -> list[list[int]]:
        lists = pickles.as_list(node) or []
        return [
            [int(pickles.to_scalar(tap)) for tap in pickles.as_list(taps) or ()] for taps in lists
        ]

    if "mit_mot_in_slices" in info:
        reads = taps(info["mit_mot_in_slices"])
        recurrent = taps(info["mit_sot_in_slices"]) + taps(info["sit_sot_in_slices"])
    else:
        every = taps(info["tap_array"])
        reads = every[: info["n_mit_mot"]]
        recurrent = every[info["n_mit_mot"] :]
    shared = next(
        value for name, value in info.items() if name.startswith(("n_shared", "n_untraced"))
    )
    return ScanForm(
        info["n_seqs"],
        reads,
        taps(info["mit_mot_out_slices"]),
        recurrent,
        info["n_nit_sot"],
        shared,
        bool(info.get("as_while")),
        int(pickles.to_scalar(info.get("truncate_gradient", -1))),
    )
