"""What a job gets of a saved `PerProcess`, which another number of processes may have saved.

A saved one has a child for each process. Once this process's value is chosen, it has that alone,
under the key `value`, as a template's does.
"""

import itertools
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax

from jaxckpt.errors import MismatchError
from jaxckpt.text import argument, printable, some
from jaxckpt.tree.outline import Child, Node, Value, fold, walk, with_children
from jaxckpt.tree.paths import KeyPath, Selection, format_path, label, parse_path
from jaxckpt.tree.ties import Paths
from jaxckpt.tree.values import pack
from jaxckpt.tree.wanted import Choices, Fittable

_INITIALIZE = "Call jax.distributed.initialize() at the start of each, so that each gets its own."


@dataclass(frozen=True)
class Reader:
    """The process that restores, among those of its job."""

    index: int
    count: int
    alone: bool
    lacks_coordination: Callable[[], bool]
    """Tells whether the job has other processes too, which this one cannot count on."""

    def fits(self, saved_by: int) -> bool:
        """Tell whether a `PerProcess` that some number of processes saved has a value for it."""
        return saved_by == self.count or (self.alone and saved_by == 1)


def own_values(root: Child, reader: Reader, choices: Choices, stored: Fittable) -> Child:
    """Keep this process's value in each `PerProcess` that has one, or has only equal ones."""
    found = {node: path for path, node in walk(root) if type(node) is Node and _is_unchosen(node)}
    if not found or reader.lacks_coordination():
        return root
    # After a rename, the patterns name other paths than these.
    selection = choices.selection() if choices.rename is None and choices.mapping is None else None
    own: dict[Node, int] = {}
    for node, path in found.items():
        if reader.fits(len(node.children)):
            own[node] = reader.index % len(node.children)
        elif _is_selected(path, node, selection) and _are_equal(node.children, stored):
            own[node] = 0

    def on_node(node: Node, children: list[Child]) -> Child:
        if node in own:
            return Node(node.kind, ("value",), [children[own[node]]])
        return with_children(node, children)

    return fold(root, lambda leaf: leaf, on_node)


def _is_unchosen(node: Node) -> bool:
    return node.kind == "per_process" and "value" not in node.keys


def _is_selected(path: KeyPath, node: Node, selection: Selection | None) -> bool:
    """Tell whether `select` takes some part of a `PerProcess`, by its number or as its `value`."""
    return selection is None or any(
        (*path, name, *below) in selection
        for key, value in zip(node.keys, node.children, strict=True)
        for below, child in walk(value)
        if not (isinstance(child, Node) and child.children)
        for name in (key, "value")
    )


def _are_equal(values: Sequence[Child], stored: Fittable) -> bool:
    """Tell whether some saved trees are the same, bit for bit. Their arrays are read last."""
    if len(values) < 2:
        return len(values) == 1
    first = _form(values[0], stored)
    if any(_form(other, stored) != first for other in values[1:]):
        return False
    paths = [path for path, child in walk(values[0]) if type(child) is int]
    trees: list[dict[KeyPath, Any]] = [dict(walk(value)) for value in values]
    digests = stored.digests([tree[path] for tree in trees for path in paths])
    expected = list(itertools.islice(digests, len(paths)))
    return all(found == wanted for found, wanted in zip(digests, itertools.cycle(expected)))


def _form(root: Child, stored: Fittable) -> dict[KeyPath, Hashable]:
    """Return all that a tree holds but the data of its arrays, and where those were."""
    found: dict[KeyPath, Hashable] = {}
    for path, child in walk(root):
        if isinstance(child, Node):
            order = None if child.kind in ("dict", "defaultdict") else tuple(child.keys)
            found[path] = child.kind, child.name, child.static, child.attributes, order
        elif isinstance(child, Value):
            found[path] = pack(child.data)
        else:
            spec = stored.outline.arrays[child]
            found[path] = spec.shape, spec.dtype, spec.prng
    return found


def as_lists(root: Child, reader: Reader, choices: Choices) -> Child:
    """Turn each `PerProcess` that has no value for this process into a list of all its values."""
    found = {node: path for path, node in walk(root) if type(node) is Node and _is_unchosen(node)}
    if not found:
        return root
    if reader.lacks_coordination():
        selection = choices.selection()
        if paths := [path for node, path in found.items() if _is_selected(path, node, selection)]:
            select = choices.select_without(names := tuple(map(format_path, paths)))
            cure = f" To restore the rest, pass {argument('select', select)}." if all(paths) else ""
            raise MismatchError(
                f"{_uncoordinated(paths[0])}{cure}",
                leaves=names,
                arguments={"select": select} if cure else {},
            )

    def on_node(node: Node, children: list[Child]) -> Child:
        if node in found:
            return Node("list", range(len(children)), children)
        return with_children(node, children)

    return fold(root, lambda leaf: leaf, on_node)


class Unusable(NamedTuple):
    """A saved `PerProcess` that a template wants, and that has no value for this process."""

    path: KeyPath
    saved_by: int
    top: KeyPath
    """Its path, or that of the `Opaque` or `Stateful` around it, which only comes whole."""
    wanted: list[KeyPath]
    """The template's leaves that get no value."""


def find_unusable(template: Paths, saved: Paths, choices: Choices) -> list[Unusable]:
    """Return what `own_values` has left that a template asks for. A list there takes all values."""
    found = []
    for path, node in saved.nodes.items():
        if not _is_unchosen(node):
            continue
        if path in template.nodes and template.nodes[path].kind in ("list", "tuple"):
            continue
        above = (path[:depth] for depth in range(len(path)))
        top = next((one for one in above if one in template.leaves), path)
        wanted = _at_or_below(top, template)
        if (selection := choices.selection()) is not None:
            wanted = [leaf for leaf in wanted if leaf in selection]
        if wanted:
            found.append(Unusable(path, len(node.children), top, wanted))
    return found


def _at_or_below(top: KeyPath, tree: Paths) -> list[KeyPath]:
    return [path for path in tree.leaves if path[: len(top)] == top]


def pass_over(
    unusable: Sequence[Unusable], template: Paths, saved: Paths, choices: Choices, reader: Reader
) -> str:
    """Take some values out of `saved.leaves` and return a warning, or raise if not allowed to."""
    lost = [path for one in unusable for path in _at_or_below(one.top, saved)]
    kept = [path for one in unusable for path in one.wanted]
    needs: dict[Literal["allow_missing", "allow_extra"], list[KeyPath]]
    needs = {"allow_missing": kept, "allow_extra": lost}
    lacking = [name for name, paths in needs.items() if not _covers(choices.allowed(name), paths)]
    problem = _problem(unusable, reader)
    if not lacking:
        for path in set(lost):
            del saved.leaves[path]
        return f"{problem} The saved values are not restored, and the template's stay."

    names = list(dict.fromkeys(format_path(one.top) for one in unusable))
    lines = [problem]
    if not reader.lacks_coordination():
        lines.append(_to_keep_them(unusable[0], choices))
    arguments: dict[str, Any] = {}
    if len(set(kept)) < len(template.leaves):  # A restore in which nothing matches is an error.
        patterns = {name: choices.also_allowing(name, names) for name in lacking}
        if all(patterns.values()):
            arguments = {str(name): value for name, value in patterns.items()}
            cure = "pass " + ", ".join(argument(name, value) for name, value in patterns.items())
        else:
            cure = f"let {' and '.join(lacking)} take in {some(names)}"
        if any(isinstance(template.leaves[path], jax.ShapeDtypeStruct) for path in kept):
            cure = f"give the template arrays in place of its shapes there, and {cure}"
        lines.append(f"To lose the saved values, and go on with the template's, {cure}.")
    raise MismatchError("\n".join(lines), leaves=tuple(names), arguments=arguments)


def _covers(allowed: Container[KeyPath], paths: Sequence[KeyPath]) -> bool:
    return all(path in allowed for path in paths)


def _uncoordinated(path: KeyPath) -> str:
    return (
        f"{printable(label(path))} is a PerProcess, and this job has several processes that "
        f"cannot meet. {_INITIALIZE}"
    )


def _problem(unusable: Sequence[Unusable], reader: Reader) -> str:
    first, others = unusable[0], [label(one.path) for one in unusable[1:]]
    also = f" The same goes for {some(others)}." if others else ""
    if reader.lacks_coordination():
        return _uncoordinated(first.path) + also
    return (
        f"{printable(label(first.path))} is a PerProcess that {first.saved_by} processes saved "
        f"with different values, and this job has {reader.count}.{also}"
    )


def _to_keep_them(first: Unusable, choices: Choices) -> str:
    at = format_path((*parse_path(() if choices.at is None else choices.at), *first.path))
    is_saved_path = choices.rename is None and choices.mapping is None
    call = f"restore(path, {argument('at', at)})" if at and is_saved_path else "restore(path)"
    return (
        f"To go on where they were, start {first.saved_by} processes. To share the values out "
        f"yourself, read them as a list with jaxckpt.{call}."
    )
