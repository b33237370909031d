"""Finding objects of the old file by their attribute paths."""

import re
from collections.abc import Callable

from jaxckpt import pickles
from jaxckpt.errors import MismatchError
from jaxckpt.legacy.forward.stored import as_container, is_variable
from jaxckpt.pickles import Inert, Instance
from jaxckpt.text import printable, some
from jaxckpt.tree.paths import KeyPath, TypedPath, format_path, key_text, label, parse_path


def members(node: Inert) -> dict[str, Inert]:
    """Return the attributes and items of a node, by the text that names them in a path."""
    items = as_container(node) or {}
    found = dict(enumerate(items)) if isinstance(items, list) else dict(items)
    if type(node) is Instance:
        found |= node.attrs
        # A compiled function, its maker and a frozen graph are pickled as calls.
        if node.class_name == "_constructor_Function" and node.args:
            found["maker"] = node.args[0]
        elif node.class_name == "_constructor_FunctionMaker" and node.args:
            found |= pickles.as_dict(node.args[0]) or {}
        elif node.class_name == "FrozenFunctionGraph":
            found |= zip(("inputs", "outputs"), node.args, strict=False)
        # These hold their parts in a list of their own, yet are indexed like one.
        for name in ("_children", "_layers"):
            if type(node.get(name)) is list and all(type(n) is not str for n in node[name]):
                found |= enumerate(node[name])
    return {key_text(key): value for key, value in found.items() if isinstance(key, str | int)}


def locate(root: Inert, path: TypedPath) -> Inert:
    """Return the node at `layers/0/output`, which may also be typed as `layers[0].output`."""
    pending = [key_text(key) for key in reversed(parse_path(path))]
    node = root
    reached: list[str] = []
    while pending:
        key = pending.pop()
        inside = members(node)
        chunks = re.findall(r"""[^.\[\]'"]+""", key)
        if key not in inside and chunks != [key]:
            pending.extend(reversed(chunks))
            continue
        if re.fullmatch(r"-\d+", key) and key not in inside:
            key = str(sum(name.isdigit() for name in inside) + int(key))
        if key not in inside:
            raise MismatchError(
                printable(f"The file has nothing at {path!r}: {label(reached)} holds ")
                + f"{listing(sorted(inside))}."
            )
        node = inside[key]
        reached.append(key)
    return node


def outermost(root: Inert, wanted: Callable[[Instance], bool]) -> dict[Instance, str]:
    """Return the wanted objects that lie in no other one, each with its shortest path."""
    found = {}
    seen = {id(root)}
    # A trail is a linked list of keys, so that a deep file costs no more than its size.
    queue: list[tuple[Inert, KeyPath]] = [(root, ())]
    for node, trail in queue:
        if type(node) is Instance and wanted(node):
            found[node] = _spell(trail)
        elif not is_variable(node):
            for key, member in members(node).items():
                if id(member) not in seen:
                    seen.add(id(member))
                    queue.append((member, (trail, key)))
    return found


def _spell(trail: Inert) -> str:
    keys = []
    while trail:
        trail, key = trail
        keys.append(key)
    return format_path(reversed(keys))


def listing(names: list[str]) -> str:
    """Return names for a message, cut short if they are many."""
    return some(list(map(repr, names)), 20) or "nothing"
