"""Nodes whose class in a template is not the saved one, so that equal paths may mean nothing."""

from collections.abc import Iterable, Sequence

from jaxckpt.tree.functions import is_function
from jaxckpt.tree.outline import Node
from jaxckpt.tree.paths import KeyPath, ancestors, key_text
from jaxckpt.tree.ties import Paths

_BOXES = "flax.nnx.", "flax.core.meta:", "flax.linen.spmd:"
_CONTAINERS = (
    "builtins:", "collections:", "flax.nnx.statelib:", "flax.nnx.helpers:List",
    "flax.nnx.helpers:Dict", "flax.core.frozen_dict:",
)  # fmt: skip


def is_variable(node: Node) -> bool:
    """Tell whether a node is an NNX Variable or a linen box, which stands for its array."""
    if node.kind != "custom" or tuple(node.keys) != ("value",):
        return False
    return node.identity is not None or node.name.startswith(_BOXES)


def _class_of(node: Node) -> str:
    """Return a class without its module, which libraries change. A mere container has none."""
    if node.name.startswith(_CONTAINERS) or is_variable(node):
        return ""
    return node.name.rpartition(":")[2].rpartition(".")[2]


def is_other_class(saved: Node, template: Node) -> bool:
    """Tell whether two nodes each have a class, and not the same."""
    if saved.name == template.name:
        return False
    first, second = _class_of(saved), _class_of(template)
    return bool(first and second) and first != second


def changed_nodes(template: Paths, saved: Paths) -> list[KeyPath]:
    """Return the paths at which the template has another class than the one that was saved.

    Where no class was saved, the fields tell it for the states of an Optax chain.
    """
    changed, classless = [], []
    for path, own in template.nodes.items():
        theirs = saved.nodes.get(path)
        if theirs is not None and _class_of(theirs):
            if is_other_class(theirs, own):
                changed.append(path)
        elif _is_namedtuple(own) and path and type(template.nodes[path[:-1]].live) is tuple:
            classless.append(path)
    return changed + _with_other_fields(classless, template, saved)


def _is_namedtuple(node: Node) -> bool:
    return isinstance(node.live, tuple) and hasattr(node.live, "_fields")


def _with_other_fields(paths: Sequence[KeyPath], template: Paths, saved: Paths) -> list[KeyPath]:
    """Return the namedtuples whose fields are not the saved ones.

    A field without data need not be saved, since flat formats have no form for it.
    """
    if not paths:
        return []
    saved_fields: dict[tuple[str, ...], set[str]] = {_levels(path): set() for path in paths}
    depths = set(map(len, saved_fields))
    for levels in map(_levels, (*saved.nodes, *saved.leaves)):
        for depth in depths:
            if depth < len(levels) and levels[:depth] in saved_fields:
                saved_fields[levels[:depth]].add(levels[depth])
    data = [path for path, leaf in template.leaves.items() if not is_function(leaf)]
    with_data = ancestors(data).union(data)
    found = []
    for path in paths:
        fields, theirs = set(template.nodes[path].live._fields), saved_fields[_levels(path)]
        needed = {field for field in fields if (*path, field) in with_data}
        if theirs and not needed <= theirs <= fields:
            found.append(path)
    return found


def holding_any(tops: Iterable[KeyPath], paths: Iterable[KeyPath]) -> set[KeyPath]:
    """Return the nodes of a template that hold one of some paths, however a format spells those."""
    above = ancestors(map(_levels, paths))
    return {top for top in tops if _levels(top) in above}


def _levels(path: KeyPath) -> tuple[str, ...]:
    """Return a path so that `("opt", 1)`, `("opt", "1")` and the flat `opt.1` are equal."""
    if not path:
        return ()
    return tuple(".".join(map(key_text, path)).replace("/", ".").split("."))
