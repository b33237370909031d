"""What a template shares among several paths, and whether a checkpoint lets it stay shared.

An NNX Variable or module, or a `jax.Ref`, is one object however many paths lead to it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax

from jaxckpt.tree.outline import Child, Node, Value, walk
from jaxckpt.tree.paths import KeyPath
from jaxckpt.tree.values import pack

SameValues = Callable[[int, int], bool]
"""Tells whether two arrays of a checkpoint count as one, though they are stored apart."""


def _is_owner(node: Node) -> bool:
    return node.identity is not None or node.kind == "nnx"


class Paths:
    """The nodes and leaves of a tree, each in order and by path."""

    def __init__(self, root: Child) -> None:
        self.root = root
        self.nodes: dict[KeyPath, Node] = {}
        self.leaves: dict[KeyPath, Any] = {}
        for path, child in walk(root):
            if type(child) is Node:
                self.nodes[path] = child
            else:
                self.leaves[path] = child
        self.has_owners = any(map(_is_owner, self.nodes.values()))

    def owners(self, path: KeyPath) -> list[tuple[int, Node]]:
        """Return the Variables and modules above a leaf, outermost first, each with its depth."""
        if not self.has_owners:
            return []
        above = ((depth, self.nodes[path[:depth]]) for depth in range(len(path)))
        return [(depth, node) for depth, node in above if _is_owner(node)]

    def graph_of(self, path: KeyPath) -> KeyPath | None:
        """Return the path of the outermost module above a leaf, if there is one."""
        return next((path[:n] for n, node in self.owners(path) if node.kind != "custom"), None)

    def is_loose_in_graph(self, path: KeyPath) -> bool:
        """Tell whether a leaf lies in a module, and in none of its Variables."""
        return any(node.kind != "custom" for _, node in self.owners(path)[-1:])

    def slot(self, path: KeyPath) -> Hashable:
        """Return what the paths of a leaf in one shared object have in common, or None."""
        for depth, node in self.owners(path)[-1:]:
            return None if node.identity is None else (node.identity, path[depth:])
        return None


class Choice(NamedTuple):
    """What one leaf of a template gets."""

    saved_at: KeyPath | None
    """The saved leaf, if there is one."""
    taken: bool
    """False if it keeps the template's value."""
    variant: int = 0
    """Leaves that were one in the template stay one where this is equal."""


def follow(
    template: Paths,
    saved: Paths,
    choices: dict[KeyPath, Choice],
    extra: list[KeyPath],
    same_values: SameValues,
) -> tuple[dict[KeyPath, Choice], list[KeyPath]]:
    """Return the choices and the extra saved leaves once every tie is accounted for.

    NNX's own state lists a shared Variable once, and a module has it under every path. Either may
    be the checkpoint of the other.
    """
    if repeated := {saved.slot(p) for p in extra if saved.graph_of(p) is not None} - {None}:
        slots = {p: saved.slot(c.saved_at) for p, c in choices.items() if c.saved_at is not None}
        reached = {path: slot for path, slot in slots.items() if slot in repeated}
        choices = choices | {path: choices[path]._replace(taken=True) for path in reached}
        placed = set(reached.values())
        extra = [p for p in extra if saved.graph_of(p) is None or saved.slot(p) not in placed]
    if template.has_owners:
        choices = choices | _references_in_modules(template, choices)
    return choices | _shared(template, saved, choices, same_values), extra


def _references_in_modules(
    template: Paths, choices: Mapping[KeyPath, Choice]
) -> dict[KeyPath, Choice]:
    """Return choices for the unsaved paths of a bare `jax.Ref` that several modules hold."""
    groups: dict[int, list[KeyPath]] = defaultdict(list)
    for path, leaf in template.leaves.items():
        if type(leaf) is jax.Ref and template.is_loose_in_graph(path):
            groups[id(leaf)].append(path)
    changed = {}
    for paths in groups.values():
        for path in (path for path in paths if choices[path].saved_at is None):
            saved_at = _saved_path(template, path, paths, choices)
            taken = any(choices[one].taken for one in paths if choices[one].saved_at == saved_at)
            changed[path] = Choice(saved_at, taken)
    return changed


def _shared(
    template: Paths, saved: Paths, choices: Mapping[KeyPath, Choice], same_values: SameValues
) -> dict[KeyPath, Choice]:
    """Return new choices for the leaves that a template has under several paths.

    The paths that were saved as one stay one, and are taken if any of them is. A path that the
    checkpoint lacks follows the nearest in its own module, or else in another.
    """
    groups: dict[Hashable, list[KeyPath]] = defaultdict(list)
    for path, leaf in template.leaves.items():
        slot = template.slot(path) or (id(leaf) if type(leaf) is jax.Ref else None)
        if slot is not None:
            groups[slot].append(path)
    changed: dict[KeyPath, Choice] = {}
    for paths in (paths for paths in groups.values() if len(paths) > 1):
        saved_paths = {path: _saved_path(template, path, paths, choices) for path in paths}
        variants: list[list[KeyPath]] = []
        for path, saved_at in saved_paths.items():
            alike = (
                v for v in variants if _were_one(saved, saved_paths[v[0]], saved_at, same_values)
            )
            if (variant := next(alike, None)) is None:
                variants.append([path])
            else:
                variant.append(path)
        for number, members in enumerate(variants):
            taken = any(choices[path].taken for path in members)
            changed |= dict.fromkeys(members, Choice(saved_paths[members[0]], taken, number))
    return changed


def _saved_path(
    template: Paths, path: KeyPath, group: list[KeyPath], choices: Mapping[KeyPath, Choice]
) -> KeyPath | None:
    """Return the saved leaf for one path of a shared object, or else that of its nearest."""
    if choices[path].saved_at is None and (graph := template.graph_of(path)) is not None:
        saved = (other for other in group if choices[other].saved_at is not None)
        found = [other for other in saved if _may_follow(template, graph, other)]
        for depth in reversed(range(len(path))):
            for other in found:
                if other[:depth] == path[:depth]:
                    return choices[other].saved_at
    return choices[path].saved_at


def _may_follow(template: Paths, graph: KeyPath, other: KeyPath) -> bool:
    """Tell whether the module at `graph` is meant to stay tied to another path.

    An EMA that starts as the model itself, or as its `nnx.state`, shares Variables only at first.
    """
    if (theirs := template.graph_of(other)) is None:
        return False
    return theirs == graph or template.nodes[theirs].live is not template.nodes[graph].live


def _were_one(saved: Paths, a: KeyPath | None, b: KeyPath | None, same_values: SameValues) -> bool:
    if a is None or b is None:
        return a is b
    slots, first, second = (saved.slot(a), saved.slot(b)), saved.leaves[a], saved.leaves[b]
    if None not in slots and slots[0] != slots[1]:
        return False
    if isinstance(first, Value) and isinstance(second, Value):
        is_subtree = first.is_whole or second.is_whole
        return slots[0] == slots[1] if is_subtree else pack(first.data) == pack(second.data)
    return type(first) is type(second) and (first == second or same_values(first, second))


def variants_of(template: Paths, choices: Mapping[KeyPath, Choice]) -> dict[Node, Hashable]:
    """Return, for each Variable and module that comes apart, what tells its copies apart."""
    found: dict[Node, set[Hashable]] = defaultdict(set)
    for path, choice in choices.items():
        for _, node in template.owners(path) if choice.variant else ():
            found[node].add((template.slot(path), choice.variant))
    return {node: frozenset(marks) for node, marks in found.items()}
