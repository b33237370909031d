"""Keep the text of a module's settings, such as a path or a token in its config, out of an export.

Settings are only ever compared, and for that a digest of the text is enough.
"""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from jaxckpt.tree.outline import Child, Node, fold, with_children
from jaxckpt.tree.record import Placeholder
from jaxckpt.tree.static_names import TREEDEF
from jaxckpt.tree.values import encode_value, pack, unpack

_WORD = re.compile(r"[A-Za-z_-]{0,20}")
_DIGEST = "jaxckpt:text-"
_MAPPINGS = "dict", "OrderedDict"


def with_digests(root: Child, *, drop_static: bool = False) -> Child:
    """Return a tree whose settings have digests in place of text.

    A plain word that is a setting by itself, as in `padding="SAME"`, stays. With `drop_static`, a
    node with any other text also loses its static data, which a template must then supply.
    """

    def on_node(node: Node, children: list[Child]) -> Node:
        if node.settings is None:
            return with_children(node, children)
        settings = pack(_hidden(unpack(node.settings), 0))
        static = None if drop_static and settings != node.settings else node.static
        return dataclasses.replace(node, children=children, settings=settings, static=static)

    return fold(root, lambda leaf: leaf, on_node)


def _hidden(data: Any, mappings: int) -> Any:
    """Do that to a value as `encode_value` gives it, which lies inside so many mappings."""
    if type(data) in (str, bytes):
        is_word = type(data) is str and mappings <= 1 and _WORD.fullmatch(data)
        return data if is_word else encode_value(_digest(data))
    if type(data) is list and data[:1] == ["tuple"]:
        return ["tuple", *(_hidden(item, mappings) for item in data[1:])]
    if type(data) is list and data and data[0] in _MAPPINGS and data[1:2] != [TREEDEF]:
        # Keys and values take turns.
        return [
            _hidden(one, mappings + 1) if n and n % 2 == 0 else one for n, one in enumerate(data)
        ]
    return data


def _digest(text: str | bytes) -> Placeholder:
    return Placeholder(_DIGEST + hashlib.sha256(pack(text)).hexdigest()[:16])


def with_text_of(template: Any, saved: Any) -> Any:
    """Return saved settings with the template's text for each digest that it has the text of."""
    if not any(map(_is_digest, _atoms(saved))):
        return saved
    known = {_digest(one): one for one in _atoms(template) if type(one) in (str, bytes)}

    def text(one: Any) -> Any:
        if not _is_digest(one):
            return one
        return known.get(one, f"(other text, #{one.name.removeprefix(_DIGEST)[:6]})")

    return _mapped(saved, text)


def _is_digest(value: Any) -> bool:
    return isinstance(value, Placeholder) and value.name.startswith(_DIGEST)


def _atoms(settings: Any) -> Iterator[Any]:
    if not isinstance(settings, dict | tuple):
        yield settings
        return
    for item in settings.values() if isinstance(settings, dict) else settings:
        yield from _atoms(item)


def _mapped(settings: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(settings, dict):
        return type(settings)((key, _mapped(item, change)) for key, item in settings.items())
    if isinstance(settings, tuple):
        return tuple(_mapped(item, change) for item in settings)
    return change(settings)
