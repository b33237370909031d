"""Running a directed graph in order, without recursion."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxckpt.errors import CorruptError
from jaxckpt.pickles import Instance

Plan = dict[Instance, Sequence[Instance]]
"""Each node with those that it reads, in an order in which they can be computed."""


def plan(outputs: Iterable[Instance], sources: Callable[[Instance], Sequence[Instance]]) -> Plan:
    """Order all that the outputs depend on: depth first, and from left to right."""
    ordered: Plan = {}
    open_nodes: Plan = {}
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, ready = stack.pop()
        if ready:
            ordered[node] = open_nodes.pop(node)
        elif type(node) is not Instance or node in open_nodes:
            raise CorruptError("The model's graph is damaged: it has a loop or a missing link.")
        elif node not in ordered:
            open_nodes[node] = sources(node)
            stack.append((node, True))
            stack.extend((source, False) for source in reversed(open_nodes[node]))
    return ordered


def run(
    steps: Plan, outputs: Sequence[Instance], compute: Callable[[Instance, list[Any]], Any]
) -> list[Any]:
    """Compute each node from its sources' values, and free every value after its last use."""
    uses = Counter([*outputs, *(source for sources in steps.values() for source in sources)])
    values: dict[Instance, Any] = {}
    for node, sources in steps.items():
        values[node] = compute(node, [values[source] for source in sources])
        for source in sources:
            uses[source] -= 1
            if not uses[source]:
                del values[source]
    return [values[node] for node in outputs]
