"""What a template shares among several paths, and whether a checkpoint lets it stay shared.

An NNX Variable or module, or a `jax.Ref`, is one object however many paths lead to it. Those paths
are "tied", as an embedding often is to the output layer. They stay tied in the result if they were
saved as one. If they were saved with different values, the object has to come apart.

- An "owner" is an NNX Variable or module above a leaf. A "graph" is a module with all it holds.
- A leaf is "loose" if it lies in a module but in none of its Variables, as a plain number does.
- A "slot" is a leaf's place in its innermost owner. Tied paths have the same slot.
- A "variant" is one of the copies that an object becomes when it comes apart.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax

from jaxckpt.tree.outline import Child, Node, NodeKind, Value, walk
from jaxckpt.tree.paths import KeyPath
from jaxckpt.tree.values import pack

SameValues = Callable[[int, int], bool]
"""Tells whether two arrays of a checkpoint count as one, though they are stored apart."""

_VARIABLE_KIND = "custom"
"""The kind of node that an NNX Variable has. An owner of any other kind is a module."""


def _is_owner(node: Node) -> bool:
    return node.identity is not None or node.kind == "nnx"


class Paths:
    """The nodes and leaves of a tree, each in order and by path.

    Attributes:
        kinds: The kinds of node that the tree has.
        has_classes: Whether any node is an instance of a class other than Python's containers.
        has_owners: Whether any node is an NNX Variable or module.
    """

    def __init__(self, root: Child) -> None:
        self.root = root
        self.nodes: dict[KeyPath, Node] = {}
        self.leaves: dict[KeyPath, Any] = {}
        self.kinds: set[NodeKind] = set()
        self.has_classes = False
        self.has_owners = False
        for path, child in walk(root):
            if type(child) is not Node:
                self.leaves[path] = child
                continue
            self.nodes[path] = child
            self.kinds.add(child.kind)
            if child.name:
                self.has_classes = True
            if _is_owner(child):
                self.has_owners = True

    def owners(self, path: KeyPath) -> list[tuple[int, Node]]:
        """Return the Variables and modules above a leaf, outermost first, each with its depth."""
        if not self.has_owners:
            return []
        above = ((depth, self.nodes[path[:depth]]) for depth in range(len(path)))
        return [(depth, node) for depth, node in above if _is_owner(node)]

    def graph_of(self, path: KeyPath) -> KeyPath | None:
        """Return the path of the outermost module above a leaf, if there is one."""
        for depth, owner in self.owners(path):
            if owner.kind != _VARIABLE_KIND:
                return path[:depth]
        return None

    def is_loose_in_graph(self, path: KeyPath) -> bool:
        """Tell whether a leaf lies in a module, and in none of its Variables."""
        owners = self.owners(path)
        if not owners:
            return False
        _, innermost = owners[-1]
        return innermost.kind != _VARIABLE_KIND

    def slot(self, path: KeyPath) -> Hashable:
        """Return a leaf's place in its innermost owner. None means that this is not known."""
        owners = self.owners(path)
        if not owners:
            return None
        depth, innermost = owners[-1]
        if innermost.identity is None:
            return None
        return innermost.identity, path[depth:]


class Choice(NamedTuple):
    """What one leaf of a template gets."""

    saved_at: KeyPath | None
    """The path of the saved leaf, if there is one."""
    taken: bool
    """False if `select` leaves it out, so that it keeps the template's value."""
    variant: int = 0
    """Leaves that are tied in the template stay tied where this is equal."""

    @property
    def is_restored(self) -> bool:
        """Whether it gets a saved value."""
        return self.taken and self.saved_at is not None


def follow(
    template: Paths,
    saved: Paths,
    choices: dict[KeyPath, Choice],
    extra: list[KeyPath],
    same_values: SameValues,
) -> tuple[dict[KeyPath, Choice], list[KeyPath]]:
    """Return the choices, and the saved leaves that no leaf gets, once every tie is accounted for.

    `nnx.state` lists a shared Variable under one path, and a module has it under all of them. A
    checkpoint of either must fit the other as a template.
    """
    choices, extra = _merge_saved_ties(saved, choices, extra)
    if template.has_owners:
        choices = choices | _references_in_modules(template, choices)
    choices = choices | _choices_for_tied_leaves(template, saved, choices, same_values)
    return choices, extra


def _merge_saved_ties(
    saved: Paths, choices: dict[KeyPath, Choice], extra: list[KeyPath]
) -> tuple[dict[KeyPath, Choice], list[KeyPath]]:
    """Deal with a saved module's ties, of whose paths the template has only some.

    The other paths are not extra, since their value is restored. `extra` holds only selected
    leaves, so a leaf that is tied to one of them is selected too.
    """
    extra_slots = {saved.slot(path) for path in extra if saved.graph_of(path) is not None}
    extra_slots.discard(None)
    if not extra_slots:
        return choices, extra
    choices = dict(choices)
    restored_slots = set()
    for path, choice in choices.items():
        slot = None if choice.saved_at is None else saved.slot(choice.saved_at)
        if slot in extra_slots:
            choices[path] = choice._replace(taken=True)
            restored_slots.add(slot)
    still_extra = [
        path
        for path in extra
        if saved.graph_of(path) is None or saved.slot(path) not in restored_slots
    ]
    return choices, still_extra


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
        for path in paths:
            if choices[path].saved_at is not None:
                continue
            saved_at = _saved_path(template, path, paths, choices)
            taken = any(choices[tied].taken for tied in paths if choices[tied].saved_at == saved_at)
            changed[path] = Choice(saved_at, taken)
    return changed


def _choices_for_tied_leaves(
    template: Paths, saved: Paths, choices: Mapping[KeyPath, Choice], same_values: SameValues
) -> dict[KeyPath, Choice]:
    """Return new choices for the leaves that a template has under several paths.

    The paths that were saved as one stay one, and are taken if any of them is. A path that the
    checkpoint lacks follows the nearest in its own module, or else in another.
    """
    groups: dict[Hashable, list[KeyPath]] = defaultdict(list)
    for path, leaf in template.leaves.items():
        slot = template.slot(path)
        if slot is not None:
            groups[slot].append(path)
        elif type(leaf) is jax.Ref:
            groups[id(leaf)].append(path)
    changed: dict[KeyPath, Choice] = {}
    for paths in groups.values():
        if len(paths) == 1:
            continue
        saved_paths = {path: _saved_path(template, path, paths, choices) for path in paths}
        for variant, members in enumerate(_split_into_variants(saved, saved_paths, same_values)):
            taken = any(choices[path].taken for path in members)
            for path in members:
                changed[path] = Choice(saved_paths[members[0]], taken, variant)
    return changed


def _split_into_variants(
    saved: Paths, saved_paths: Mapping[KeyPath, KeyPath | None], same_values: SameValues
) -> list[list[KeyPath]]:
    """Split tied paths into those that were saved as one, given the saved path of each."""
    variants: list[list[KeyPath]] = []
    for path, saved_at in saved_paths.items():
        for members in variants:
            if _were_one(saved, saved_paths[members[0]], saved_at, same_values):
                members.append(path)
                break
        else:
            variants.append([path])
    return variants


def _saved_path(
    template: Paths, path: KeyPath, tied: list[KeyPath], choices: Mapping[KeyPath, Choice]
) -> KeyPath | None:
    """Return the saved leaf for one of some tied paths. Failing that, use the nearest other's."""
    if choices[path].saved_at is not None:
        return choices[path].saved_at
    graph = template.graph_of(path)
    if graph is None:
        return None
    candidates = [
        other
        for other in tied
        if choices[other].saved_at is not None and _may_follow(template, graph, other)
    ]
    # The nearest is the one with the longest common prefix.
    for depth in reversed(range(len(path))):
        for other in candidates:
            if other[:depth] == path[:depth]:
                return choices[other].saved_at
    return None


def _may_follow(template: Paths, graph: KeyPath, other: KeyPath) -> bool:
    """Tell whether a leaf of the module at `graph` may take the value saved for the path `other`.

    It may not if the two are tied only by the way that the template was made. A moving average of a
    model often starts as the model itself, or as its `nnx.state`, but is meant to differ from it.
    """
    other_graph = template.graph_of(other)
    if other_graph is None:
        return False
    if other_graph == graph:
        return True
    return template.nodes[other_graph].live is not template.nodes[graph].live


def _were_one(saved: Paths, a: KeyPath | None, b: KeyPath | None, same_values: SameValues) -> bool:
    """Tell whether two saved leaves were tied. If the checkpoint does not say, equal ones count."""
    if a is None or b is None:
        return a is b
    first_slot = saved.slot(a)
    second_slot = saved.slot(b)
    if first_slot is not None and second_slot is not None and first_slot != second_slot:
        return False
    first = saved.leaves[a]
    second = saved.leaves[b]
    if isinstance(first, Value) and isinstance(second, Value):
        if first.is_whole or second.is_whole:
            return first_slot == second_slot
        return pack(first.data) == pack(second.data)
    return type(first) is type(second) and (first == second or same_values(first, second))


def variants_of(template: Paths, choices: Mapping[KeyPath, Choice]) -> dict[Node, Hashable]:
    """Return a key for each Variable and module that comes apart. Equal keys mean the same copy.

    A node that is not in the result belongs to the first copy.
    """
    variants: dict[Node, set[Hashable]] = defaultdict(set)
    for path, choice in choices.items():
        if choice.variant:
            for _, owner in template.owners(path):
                variants[owner].add((template.slot(path), choice.variant))
    return {owner: frozenset(slots) for owner, slots in variants.items()}
