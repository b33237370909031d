"""What a job gets of a saved `PerProcess`, which another number of processes may have saved.

A saved `PerProcess` is a node with a numbered child for each process. `own_values` chooses this
process's child. The node then has that alone, under the key `value`, as a template's does.

No child can be chosen if the job has another number of processes and the saved values differ. Such
a node stays "unchosen". Without a template it becomes a list of all the values (`as_lists`). With
one it is an error, unless the caller allows the values to be lost (`find_unusable`, `pass_over`).
"""

import itertools
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax

from jaxckpt.errors import MismatchError
from jaxckpt.text import argument, printable, some
from jaxckpt.tree.encoding import pack
from jaxckpt.tree.outline import Child, Node, Value, fold, walk, with_children
from jaxckpt.tree.path_matching import Paths
from jaxckpt.tree.paths import KeyPath, Selection, format_path, label, parse_path
from jaxckpt.tree.wanted import Fittable, TreeChanges

_INITIALIZE = "Call jax.distributed.initialize() at the start of each, so that each gets its own."


@dataclass(frozen=True)
class Reader:
    """The process that restores, among those of its job.

    Attributes:
        index: Its number in the job.
        count: How many processes the job has.
        alone: Whether it restores by itself, without the job's other processes.
    """

    index: int
    count: int
    alone: bool
    lacks_coordination: Callable[[], bool]
    """Tells whether the job has several processes that have not set up `jax.distributed`."""

    def fits(self, saved_by: int) -> bool:
        """Tell whether a `PerProcess` that some number of processes saved has a value for it."""
        return saved_by == self.count or (self.alone and saved_by == 1)


def own_values(root: Child, reader: Reader, changes: TreeChanges, stored: Fittable) -> Child:
    """Keep this process's value in each `PerProcess` that has one, or has only equal ones."""
    unchosen = _unchosen_nodes(root)
    if not unchosen or reader.lacks_coordination():
        return root
    # Comparing values reads their arrays, which is a waste for a node that `select` leaves out. But
    # after a `rename` or a mapping, its patterns name other paths than these, and cannot be used.
    selection = changes.selection() if changes.rename is None and changes.mapping is None else None
    chosen_child: dict[Node, int] = {}
    for node, path in unchosen.items():
        if reader.fits(len(node.children)):
            # A process that restores alone takes the only value, whatever its own index is.
            chosen_child[node] = reader.index % len(node.children)
        elif _is_selected(path, node, selection) and _are_equal(node.children, stored):
            chosen_child[node] = 0

    def on_node(node: Node, children: list[Child]) -> Child:
        if node in chosen_child:
            return Node(node.kind, ("value",), [children[chosen_child[node]]])
        return with_children(node, children)

    return fold(root, lambda leaf: leaf, on_node)


def _unchosen_nodes(root: Child) -> dict[Node, KeyPath]:
    return {node: path for path, node in walk(root) if type(node) is Node and _is_unchosen(node)}


def _is_unchosen(node: Node) -> bool:
    return node.kind == "per_process" and "value" not in node.keys


def _is_selected(path: KeyPath, node: Node, selection: Selection | None) -> bool:
    """Tell whether `select` takes some part of a `PerProcess`, by its number or as its `value`."""
    if selection is None:
        return True
    for process, value in zip(node.keys, node.children, strict=True):
        for inner_path, child in walk(value):
            if isinstance(child, Node) and child.children:
                continue
            if any((*path, key, *inner_path) in selection for key in (process, "value")):
                return True
    return False


def _are_equal(values: Sequence[Child], stored: Fittable) -> bool:
    """Tell whether some saved trees are the same, bit for bit. Their arrays are read last."""
    if len(values) < 2:
        return len(values) == 1
    first_form = _form(values[0], stored)
    if any(_form(other, stored) != first_form for other in values[1:]):
        return False
    array_paths = [path for path, child in walk(values[0]) if type(child) is int]
    trees: list[dict[KeyPath, Any]] = [dict(walk(value)) for value in values]
    # The digests come tree by tree, and on demand, so reading stops at the first difference.
    digests = stored.digests([tree[path] for tree in trees for path in array_paths])
    first_digests = list(itertools.islice(digests, len(array_paths)))
    return all(digest == first for digest, first in zip(digests, itertools.cycle(first_digests)))


def _form(root: Child, stored: Fittable) -> dict[KeyPath, Hashable]:
    """Return all that a tree holds, by path, except the data and the devices of its arrays."""
    form: dict[KeyPath, Hashable] = {}
    for path, child in walk(root):
        if isinstance(child, Node):
            order = None if child.kind in ("dict", "defaultdict") else tuple(child.keys)
            form[path] = (child.kind, child.name, child.static, child.attributes, order)
        elif isinstance(child, Value):
            form[path] = pack(child.data)
        else:
            spec = stored.outline.arrays[child]
            form[path] = (spec.shape, spec.dtype, spec.prng)
    return form


def as_lists(root: Child, reader: Reader, changes: TreeChanges) -> Child:
    """Turn each `PerProcess` that has no value for this process into a list of all its values."""
    unchosen = _unchosen_nodes(root)
    if not unchosen:
        return root
    if reader.lacks_coordination():
        selection = changes.selection()
        paths = [path for node, path in unchosen.items() if _is_selected(path, node, selection)]
        if paths:
            raise _uncoordinated_error(paths, changes)

    def on_node(node: Node, children: list[Child]) -> Child:
        if node in unchosen:
            return Node("list", range(len(children)), children)
        return with_children(node, children)

    return fold(root, lambda leaf: leaf, on_node)


def _uncoordinated_error(paths: Sequence[KeyPath], changes: TreeChanges) -> MismatchError:
    names = tuple(map(format_path, paths))
    problem = _uncoordinated(paths[0])
    if () in paths:  # The whole tree is a `PerProcess`, so there is no rest to restore.
        return MismatchError(problem, leaves=names, arguments={})
    select = changes.select_without(names)
    cure = f" To restore the rest, pass {argument('select', select)}."
    return MismatchError(problem + cure, leaves=names, arguments={"select": select})


class Unusable(NamedTuple):
    """A saved `PerProcess` that a template wants, and that has no value for this process."""

    path: KeyPath
    saved_by: int
    """How many processes saved it."""
    top: KeyPath
    """Its path, or that of the `Opaque` or `Stateful` around it, which only comes whole."""
    wanted: list[KeyPath]
    """The template's leaves that get no value."""


def find_unusable(template: Paths, saved: Paths, changes: TreeChanges) -> list[Unusable]:
    """Return each unchosen `PerProcess` of which a template wants some part."""
    unusable = []
    for path, node in saved.nodes.items():
        if not _is_unchosen(node):
            continue
        # A template with a list or a tuple in its place asks for the values of all processes.
        if path in template.nodes and template.nodes[path].kind in ("list", "tuple"):
            continue
        # If the template has a leaf above it, that leaf is an `Opaque` or a `Stateful`.
        above = (path[:depth] for depth in range(len(path)))
        top = next((ancestor for ancestor in above if ancestor in template.leaves), path)
        wanted = _at_or_below(top, template)
        selection = changes.selection()
        if selection is not None:
            wanted = [leaf for leaf in wanted if leaf in selection]
        if wanted:
            unusable.append(Unusable(path, len(node.children), top, wanted))
    return unusable


def _at_or_below(top: KeyPath, tree: Paths) -> list[KeyPath]:
    return [path for path in tree.leaves if path[: len(top)] == top]


def pass_over(
    unusable: Sequence[Unusable],
    template: Paths,
    saved: Paths,
    changes: TreeChanges,
    reader: Reader,
) -> str:
    """Remove the unusable values from `saved.leaves`, and return a warning that says so.

    This raises instead, unless `allow_extra` covers the saved values that are lost, and
    `allow_missing` covers the template's that stay.
    """
    lost = [path for part in unusable for path in _at_or_below(part.top, saved)]
    kept = [path for part in unusable for path in part.wanted]
    lacking: list[Literal["allow_missing", "allow_extra"]] = []
    if not _covers(changes.allowed("allow_missing"), kept):
        lacking.append("allow_missing")
    if not _covers(changes.allowed("allow_extra"), lost):
        lacking.append("allow_extra")
    problem = _problem(unusable, reader)
    if not lacking:
        for path in set(lost):
            del saved.leaves[path]
        return f"{problem} The saved values are not restored, and the template's stay."

    names = list(dict.fromkeys(format_path(part.top) for part in unusable))
    lines = [problem]
    if not reader.lacks_coordination():
        lines.append(_to_keep_them(unusable[0], changes))
    arguments: dict[str, Any] = {}
    # If these are all of the template's leaves, allowing their loss would only lead to the error
    # that nothing matches.
    if len(set(kept)) < len(template.leaves):
        is_abstract = any(isinstance(template.leaves[path], jax.ShapeDtypeStruct) for path in kept)
        advice, arguments = _to_lose_them(names, lacking, is_abstract, changes)
        lines.append(advice)
    raise MismatchError("\n".join(lines), leaves=tuple(names), arguments=arguments)


def _to_lose_them(
    names: list[str],
    lacking: Sequence[Literal["allow_missing", "allow_extra"]],
    is_abstract: bool,
    changes: TreeChanges,
) -> tuple[str, dict[str, Any]]:
    """Return advice on how to go on without the saved values, and the arguments that do so.

    The paths in `names` must be added to the `lacking` arguments. `is_abstract` says that the
    template has no values of its own to go on with.
    """
    arguments: dict[str, Any] = {name: changes.also_allowing(name, names) for name in lacking}
    if all(arguments.values()):
        cure = "pass " + ", ".join(argument(name, value) for name, value in arguments.items())
    else:
        cure = f"let {' and '.join(lacking)} take in {some(names)}"
        arguments = {}
    if is_abstract:
        cure = f"give the template arrays in place of its shapes there, and {cure}"
    return f"To lose the saved values, and go on with the template's, {cure}.", arguments


def _covers(allowed: Container[KeyPath], paths: Sequence[KeyPath]) -> bool:
    return all(path in allowed for path in paths)


def _uncoordinated(path: KeyPath) -> str:
    return (
        f"{printable(label(path))} is a PerProcess, and this job has several processes that "
        f"cannot meet. {_INITIALIZE}"
    )


def _problem(unusable: Sequence[Unusable], reader: Reader) -> str:
    first = unusable[0]
    others = [label(part.path) for part in unusable[1:]]
    also = f" The same goes for {some(others)}." if others else ""
    if reader.lacks_coordination():
        return _uncoordinated(first.path) + also
    return (
        f"{printable(label(first.path))} is a PerProcess that {first.saved_by} processes saved "
        f"with different values, and this job has {reader.count}.{also}"
    )


def _to_keep_them(first: Unusable, changes: TreeChanges) -> str:
    """Return advice on how to get at the saved values after all."""
    prefix = () if changes.at is None else parse_path(changes.at)
    at = format_path((*prefix, *first.path))
    is_saved_path = changes.rename is None and changes.mapping is None
    call = f"restore(path, {argument('at', at)})" if at and is_saved_path else "restore(path)"
    return (
        f"To go on where they were, start {first.saved_by} processes. To share the values out "
        f"yourself, read them as a list with jaxckpt.{call}."
    )
