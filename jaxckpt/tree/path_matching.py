"""Decide which saved leaf each leaf of a template gets, by their paths alone.

A leaf usually gets the saved one at the same path. Failing that, it may get one at an "alias": a
path that is spelled in another way and means the same, as `dense.kernel` does for
`dense/kernel/value`. The outcome for each leaf is a `LeafChoice`.

Below a node whose class in the template is not the one that was saved, equal paths need not mean
the same thing. The usual case is an Optax chain, whose state is a tuple of namedtuples. If a step
is added, each state moves to the next one's position, and fields with a common name, such as
`count`, would still seem to match.

An NNX Variable or module, or a `jax.Ref`, is one object however many paths lead to it. Those paths
are "tied", as an embedding often is to the output layer. They stay tied in the result if they were
saved as one. If they were saved with different values, the object has to come apart.

- An "owner" is an NNX Variable or module above a leaf. A "graph" is a module with all it holds.
- A leaf is "loose" if it lies in a module but in none of its Variables, as a plain number does.
- A "slot" is a leaf's place in its innermost owner. Tied paths have the same slot.
- A "variant" is one of the copies that an object becomes when it comes apart.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxckpt.tree import rearrange
from jaxckpt.tree.encoding import pack
from jaxckpt.tree.functions import is_function
from jaxckpt.tree.outline import Child, Node, NodeKind, Value, walk
from jaxckpt.tree.paths import KeyPath, ancestors, is_below, key_text, split_names
from jaxckpt.tree.wanted import Fittable, TreeChanges

_VARIABLE_KIND = "custom"
"""The kind of node that an NNX Variable has. An owner of any other kind is a module."""

# Both of these hold the starts of names of classes. A "box" wraps one array with its metadata. A
# container only holds its children, so a change from one type of container to another is harmless.
_BOXES = ("flax.nnx.", "flax.core.meta:", "flax.linen.spmd:")
_CONTAINERS = (
    "builtins:", "collections:", "flax.nnx.statelib:", "flax.nnx.helpers:List",
    "flax.nnx.helpers:Dict", "flax.core.frozen_dict:",
)  # fmt: skip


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


def _is_owner(node: Node) -> bool:
    return node.identity is not None or node.kind == "nnx"


class LeafChoice(NamedTuple):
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


# --- Equal paths, and aliases ---


def choose(
    template: Paths,
    saved: Paths,
    changes: TreeChanges,
    stored: Fittable,
    by_name: Callable[[KeyPath], KeyPath],
) -> tuple[dict[KeyPath, LeafChoice], list[KeyPath]]:
    """Return what each leaf of the template gets, and the selected saved leaves that none gets.

    `by_name` turns a path into the one that the patterns of `select` are matched with. It is
    `Aligned.by_name`.
    """
    # Many formats store every key as text, and the new paths of a `rename` are typed as text.
    by_text = not stored.keeps_key_types or changes.rename is not None
    aliases = _aliases(template, saved, by_text)
    saved_paths = {
        path: path if path in saved.leaves else aliases.get(path) for path in template.leaves
    }
    for path in _in_other_classes(template, saved, changes, stored.separator):
        saved_paths[path] = None
    used = set(saved_paths.values())
    extra = [
        path
        for path, leaf in saved.leaves.items()
        if path not in used and not stored.is_spare(leaf)
    ]

    selection = changes.selection(stored.separator)
    if selection is None:
        chosen = {path: LeafChoice(saved_at, True) for path, saved_at in saved_paths.items()}
    else:
        all_paths = [*saved.nodes, *saved.leaves, *template.nodes, *template.leaves]
        spellings = [by_name(path) for path in all_paths]
        if stored.separator:
            spellings += [split_names(path, [stored.separator]) for path in spellings]
        rearrange.check_patterns(selection, spellings)
        extra = [path for path in extra if by_name(path) in selection]
        chosen = {
            path: LeafChoice(saved_at, selection.takes([by_name(path), by_name(saved_at or path)]))
            for path, saved_at in saved_paths.items()
        }
    return follow(template, saved, chosen, extra, stored)


def _in_other_classes(
    template: Paths, saved: Paths, changes: TreeChanges, separator: str | None
) -> list[KeyPath]:
    """Return the template's leaves that must not get the saved leaf at their path.

    They lie in a node whose class has changed, where `allow_missing` or `allow_extra` would hide
    the change. Suppose that `clip` is put in front of an Optax chain. Every state moves along by
    one, and Adam's `count` would get the value that was saved for a schedule's.
    """
    may_be_missing = changes.allowed("allow_missing", separator)
    may_be_extra = changes.allowed("allow_extra", separator)
    if not (may_be_missing or may_be_extra):
        return []

    def is_allowed(path: KeyPath) -> bool:
        return path in may_be_missing or path in may_be_extra

    changed = {path for path in changed_nodes(template, saved) if is_allowed(path)}
    return [path for path in template.leaves if is_below(path, changed) and is_allowed(path)]


def _aliases(template: Paths, saved: Paths, by_text: bool) -> dict[KeyPath, KeyPath]:
    """Return the saved path for each leftover path of the template that has exactly one alias.

    An NNX Variable or a linen box stands for its array, so `w/value` means `w`. With `by_text`,
    paths that only read the same are paired too, and a saved name may end in `.value`.
    """
    unsaved = template.leaves.keys() - saved.leaves.keys()
    unwanted = saved.leaves.keys() - template.leaves.keys()
    if not unsaved or not unwanted:
        return {}
    boxes = {
        path for tree in (saved, template) for path, node in tree.nodes.items() if is_variable(node)
    }
    template_groups = _by_meaning(unsaved, boxes, by_text=by_text, may_end_in_value=False)
    saved_groups = _by_meaning(unwanted, boxes, by_text=by_text, may_end_in_value=True)
    aliases = {}
    for meaning, template_paths in template_groups.items():
        saved_paths = saved_groups.get(meaning, [])
        if len(template_paths) == len(saved_paths) == 1:
            aliases[template_paths[0]] = saved_paths[0]
    return aliases


def _by_meaning(
    paths: set[KeyPath], boxes: set[KeyPath], *, by_text: bool, may_end_in_value: bool
) -> dict[Any, list[KeyPath]]:
    """Group paths by what they may mean. One path can have two meanings, with and without a box."""
    groups: dict[Any, list[KeyPath]] = {}
    for path in paths:
        unboxed = path[:-1] if path[:-1] in boxes else path
        if not by_text:
            groups.setdefault(unboxed, []).append(path)
            continue
        text = re.sub("/+", ".", ".".join(map(key_text, unboxed)))
        groups.setdefault(text, []).append(path)
        if unboxed != path:
            groups.setdefault(f"{text}.{key_text(path[-1])}", []).append(path)
        elif may_end_in_value and text.endswith(".value"):
            groups.setdefault(text.removesuffix(".value"), []).append(path)
    return groups


# --- Nodes whose class has changed ---


def is_variable(node: Node) -> bool:
    """Tell whether a node is an NNX Variable or a linen box, which stands for its array."""
    if node.kind != "custom" or tuple(node.keys) != ("value",):
        return False
    return node.identity is not None or node.name.startswith(_BOXES)


def _bare_class_name(node: Node) -> str:
    """Return a class's name without its module, or "" for a mere container or box.

    The module is dropped because libraries move their classes from one version to the next.
    """
    if node.name.startswith(_CONTAINERS) or is_variable(node):
        return ""
    return node.name.rpartition(":")[2].rpartition(".")[2]


def is_other_class(saved: Node, template: Node) -> bool:
    """Tell whether two nodes each have a class, and not the same."""
    if saved.name == template.name:
        return False
    saved_class = _bare_class_name(saved)
    template_class = _bare_class_name(template)
    return bool(saved_class and template_class) and saved_class != template_class


def changed_nodes(template: Paths, saved: Paths) -> list[KeyPath]:
    """Return the paths at which the template has another class than the one that was saved.

    Many formats store no classes. There, a namedtuple inside a plain tuple, as each state of an
    Optax chain is, counts as changed if its fields have.
    """
    changed = []
    saved_without_class = []
    for path, node in template.nodes.items():
        saved_node = saved.nodes.get(path)
        if saved_node is not None and _bare_class_name(saved_node):
            if is_other_class(saved_node, node):
                changed.append(path)
        elif _is_namedtuple(node) and path and type(template.nodes[path[:-1]].live) is tuple:
            saved_without_class.append(path)
    return changed + _with_other_fields(saved_without_class, template, saved)


def _is_namedtuple(node: Node) -> bool:
    return isinstance(node.live, tuple) and hasattr(node.live, "_fields")


def _with_other_fields(paths: Sequence[KeyPath], template: Paths, saved: Paths) -> list[KeyPath]:
    """Return the namedtuples whose fields are not the saved ones.

    A field without data need not be saved, since flat formats have no form for it.
    """
    if not paths:
        return []
    saved_keys = _saved_keys_below(paths, saved)
    data_paths = [path for path, leaf in template.leaves.items() if not is_function(leaf)]
    with_data = ancestors(data_paths).union(data_paths)
    changed = []
    for path in paths:
        fields = set(template.nodes[path].live._fields)
        needed = {field for field in fields if (*path, field) in with_data}
        saved_fields = saved_keys[_levels(path)]
        if saved_fields and not needed <= saved_fields <= fields:
            changed.append(path)
    return changed


def _saved_keys_below(paths: Sequence[KeyPath], saved: Paths) -> dict[tuple[str, ...], set[str]]:
    """Return the keys that the saved tree has right below each path, by that path's `_levels`."""
    keys: dict[tuple[str, ...], set[str]] = {_levels(path): set() for path in paths}
    depths = set(map(len, keys))
    for saved_path in (*saved.nodes, *saved.leaves):
        levels = _levels(saved_path)
        for depth in depths:
            if depth < len(levels) and levels[:depth] in keys:
                keys[levels[:depth]].add(levels[depth])
    return keys


def holding_any(tops: Iterable[KeyPath], paths: Iterable[KeyPath]) -> set[KeyPath]:
    """Return those of `tops` that lie above one of `paths`, however a format spells them."""
    above = ancestors(map(_levels, paths))
    return {top for top in tops if _levels(top) in above}


def _levels(path: KeyPath) -> tuple[str, ...]:
    """Return a path so that `("opt", 1)`, `("opt", "1")` and the flat `opt.1` are equal."""
    if not path:
        return ()
    return tuple(".".join(map(key_text, path)).replace("/", ".").split("."))


# --- Ties ---


def follow(
    template: Paths,
    saved: Paths,
    changes: dict[KeyPath, LeafChoice],
    extra: list[KeyPath],
    stored: Fittable,
) -> tuple[dict[KeyPath, LeafChoice], list[KeyPath]]:
    """Return the choices, and the saved leaves that no leaf gets, once every tie is accounted for.

    `nnx.state` lists a shared Variable under one path, and a module has it under all of them. A
    checkpoint of either must fit the other as a template.
    """
    changes, extra = _merge_saved_ties(saved, changes, extra)
    if template.has_owners:
        changes = changes | _references_in_modules(template, changes)
    changes = changes | _choices_for_tied_leaves(template, saved, changes, stored)
    return changes, extra


def _merge_saved_ties(
    saved: Paths, changes: dict[KeyPath, LeafChoice], extra: list[KeyPath]
) -> tuple[dict[KeyPath, LeafChoice], list[KeyPath]]:
    """Deal with a saved module's ties, of whose paths the template has only some.

    The other paths are not extra, since their value is restored. `extra` holds only selected
    leaves, so a leaf that is tied to one of them is selected too.
    """
    extra_slots = {saved.slot(path) for path in extra if saved.graph_of(path) is not None}
    extra_slots.discard(None)
    if not extra_slots:
        return changes, extra
    changes = dict(changes)
    restored_slots = set()
    for path, choice in changes.items():
        slot = None if choice.saved_at is None else saved.slot(choice.saved_at)
        if slot in extra_slots:
            changes[path] = choice._replace(taken=True)
            restored_slots.add(slot)
    still_extra = [
        path
        for path in extra
        if saved.graph_of(path) is None or saved.slot(path) not in restored_slots
    ]
    return changes, still_extra


def _references_in_modules(
    template: Paths, changes: Mapping[KeyPath, LeafChoice]
) -> dict[KeyPath, LeafChoice]:
    """Return choices for the unsaved paths of a bare `jax.Ref` that several modules hold."""
    groups: dict[int, list[KeyPath]] = defaultdict(list)
    for path, leaf in template.leaves.items():
        if type(leaf) is jax.Ref and template.is_loose_in_graph(path):
            groups[id(leaf)].append(path)
    changed = {}
    for paths in groups.values():
        for path in paths:
            if changes[path].saved_at is not None:
                continue
            saved_at = _saved_path(template, path, paths, changes)
            taken = any(changes[tied].taken for tied in paths if changes[tied].saved_at == saved_at)
            changed[path] = LeafChoice(saved_at, taken)
    return changed


def _choices_for_tied_leaves(
    template: Paths, saved: Paths, changes: Mapping[KeyPath, LeafChoice], stored: Fittable
) -> dict[KeyPath, LeafChoice]:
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
    changed: dict[KeyPath, LeafChoice] = {}
    for paths in groups.values():
        if len(paths) == 1:
            continue
        saved_paths = {path: _saved_path(template, path, paths, changes) for path in paths}
        for variant, members in enumerate(_split_into_variants(saved, saved_paths, stored)):
            taken = any(changes[path].taken for path in members)
            for path in members:
                changed[path] = LeafChoice(saved_paths[members[0]], taken, variant)
    return changed


def _split_into_variants(
    saved: Paths, saved_paths: Mapping[KeyPath, KeyPath | None], stored: Fittable
) -> list[list[KeyPath]]:
    """Split tied paths into those that were saved as one, given the saved path of each."""
    variants: list[list[KeyPath]] = []
    for path, saved_at in saved_paths.items():
        for members in variants:
            if _were_one(saved, saved_paths[members[0]], saved_at, stored):
                members.append(path)
                break
        else:
            variants.append([path])
    return variants


def _saved_path(
    template: Paths, path: KeyPath, tied: list[KeyPath], changes: Mapping[KeyPath, LeafChoice]
) -> KeyPath | None:
    """Return the saved leaf for one of some tied paths. Failing that, use the nearest other's."""
    if changes[path].saved_at is not None:
        return changes[path].saved_at
    graph = template.graph_of(path)
    if graph is None:
        return None
    candidates = [
        other
        for other in tied
        if changes[other].saved_at is not None and _may_follow(template, graph, other)
    ]
    # The nearest is the one with the longest common prefix.
    for depth in reversed(range(len(path))):
        for other in candidates:
            if other[:depth] == path[:depth]:
                return changes[other].saved_at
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


def _were_one(saved: Paths, a: KeyPath | None, b: KeyPath | None, stored: Fittable) -> bool:
    """Tell whether two saved leaves were tied. If the checkpoint does not say, equal ones count."""
    if a is None or b is None:
        return a is b
    first_slot = saved.slot(a)
    second_slot = saved.slot(b)
    first = saved.leaves[a]
    second = saved.leaves[b]
    if first_slot is not None and second_slot is not None and first_slot != second_slot:
        return (
            isinstance(first, int)
            and isinstance(second, int)
            and _were_split(first, second, stored)
        )
    if isinstance(first, Value) and isinstance(second, Value):
        if first.is_whole or second.is_whole:
            return first_slot == second_slot
        return pack(first.data) == pack(second.data)
    return type(first) is type(second) and (first == second or stored.same_values(first, second))


def _were_split(first: int, second: int, stored: Fittable) -> bool:
    """Tell whether the arrays of two saved Variables were one until `jax.tree.map` made two.

    Over a lazy tree, that leaves arrays of the kind "any", which do not claim to have been apart.
    """
    specs = stored.outline.arrays
    parts = [*stored.stored_arrays(first), *stored.stored_arrays(second)]
    are_unsure = all(specs[part].kind == "any" for part in parts)
    return first != second and are_unsure and stored.same_values(first, second)


def variants_of(template: Paths, changes: Mapping[KeyPath, LeafChoice]) -> dict[Node, Hashable]:
    """Return a key for each Variable and module that comes apart. Equal keys mean the same copy.

    A node that is not in the result belongs to the first copy.
    """
    variants: dict[Node, set[Hashable]] = defaultdict(set)
    for path, choice in changes.items():
        if choice.variant:
            for _, owner in template.owners(path):
                variants[owner].add((template.slot(path), choice.variant))
    return {owner: frozenset(slots) for owner, slots in variants.items()}
