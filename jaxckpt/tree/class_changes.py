"""Find the nodes whose class in a template is not the one that was saved.

Below such a node, equal paths need not mean the same thing. The usual case is an Optax chain, whose
state is a tuple of namedtuples. If a step is added, each state moves to the next one's position,
and fields with a common name, such as `count`, would still seem to match.
"""

from collections.abc import Iterable, Sequence

from jaxckpt.tree.functions import is_function
from jaxckpt.tree.outline import Node
from jaxckpt.tree.paths import KeyPath, ancestors, key_text
from jaxckpt.tree.ties import Paths

# Both of these hold the starts of names of classes. A "box" wraps one array with its metadata. A
# container only holds its children, so a change from one type of container to another is harmless.
_BOXES = ("flax.nnx.", "flax.core.meta:", "flax.linen.spmd:")
_CONTAINERS = (
    "builtins:", "collections:", "flax.nnx.statelib:", "flax.nnx.helpers:List",
    "flax.nnx.helpers:Dict", "flax.core.frozen_dict:",
)  # fmt: skip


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
