"""Keep the text of a module's settings, such as a path or a token in its config, out of an export.

An "export" is a checkpoint in another library's format, which is likely to be published. "Settings"
are the plain part of a node's static data (see `settings.py`). They are only ever compared with a
template's, and for that a digest of each text is enough.
"""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from jaxckpt.tree.encoding import encode_value, pack, unpack
from jaxckpt.tree.outline import Child, Node, fold, with_children
from jaxckpt.tree.record import Placeholder
from jaxckpt.tree.static_names import TREEDEF

_WORD = re.compile(r"[A-Za-z_-]{0,20}")
_DIGEST_PREFIX = "jaxckpt:text-"
_MAPPING_TAGS = ("dict", "OrderedDict")


def with_digests(root: Child, *, drop_static: bool = False) -> Child:
    """Return a tree whose settings have digests in place of text.

    A plain word that is a setting by itself, as in `padding="SAME"`, stays. With `drop_static`, a
    node with any other text also loses its static data, which a template must then supply.
    """

    def on_node(node: Node, children: list[Child]) -> Node:
        if node.settings is None:
            return with_children(node, children)
        settings = pack(_hide_text(unpack(node.settings), mapping_depth=0))
        static = None if drop_static and settings != node.settings else node.static
        return dataclasses.replace(node, children=children, settings=settings, static=static)

    return fold(root, lambda leaf: leaf, on_node)


def _hide_text(data: Any, mapping_depth: int) -> Any:
    """Put digests in place of the text in a value as `encode_value` gives it.

    `mapping_depth` counts the dicts around the value. The first is that of the settings themselves.
    Any further one is a config, where even a plain word may be private.
    """
    if type(data) in (str, bytes):
        is_word = type(data) is str and mapping_depth <= 1 and _WORD.fullmatch(data)
        return data if is_word else encode_value(_digest(data))
    if type(data) is not list or not data:
        return data
    tag, *items = data
    if tag == "tuple":
        return [tag, *(_hide_text(item, mapping_depth) for item in items)]
    # The dict that stands for a `PyTreeDef` holds only paths, which the tree shows anyway.
    if tag in _MAPPING_TAGS and items[:1] != [TREEDEF]:
        # Keys and values take turns, and only the values are hidden.
        items[1::2] = [_hide_text(value, mapping_depth + 1) for value in items[1::2]]
        return [tag, *items]
    return data


def _digest(text: str | bytes) -> Placeholder:
    return Placeholder(_DIGEST_PREFIX + hashlib.sha256(pack(text)).hexdigest()[:16])


def with_text_of(template: Any, saved: Any) -> Any:
    """Return saved settings with text again in place of each digest, ready to be compared.

    A digest of some text in the template's settings becomes that text. Any other becomes a phrase
    that a message can show.
    """
    if not any(map(_is_digest, _setting_values(saved))):
        return saved
    texts = {
        _digest(text): text for text in _setting_values(template) if type(text) in (str, bytes)
    }

    def reveal(value: Any) -> Any:
        if not _is_digest(value):
            return value
        return texts.get(value, f"(other text, #{value.name.removeprefix(_DIGEST_PREFIX)[:6]})")

    return _map_settings(saved, reveal)


def _is_digest(value: Any) -> bool:
    return isinstance(value, Placeholder) and value.name.startswith(_DIGEST_PREFIX)


def _setting_values(settings: Any) -> Iterator[Any]:
    """Yield all that lies in nested dicts and tuples, apart from the keys."""
    if isinstance(settings, dict):
        for item in settings.values():
            yield from _setting_values(item)
    elif isinstance(settings, tuple):
        for item in settings:
            yield from _setting_values(item)
    else:
        yield settings


def _map_settings(settings: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(settings, dict):
        return type(settings)((key, _map_settings(item, change)) for key, item in settings.items())
    if isinstance(settings, tuple):
        return tuple(_map_settings(item, change) for item in settings)
    return change(settings)
