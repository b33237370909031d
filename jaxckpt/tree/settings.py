"""The plain part of a node's static data, such as `num_heads`: noted at a save, then compared.

A template supplies the static data of what is restored. Where that differs from the saved, the
same arrays may mean something else.
"""

import dataclasses
import enum
import math
import reprlib
from collections import OrderedDict
from collections.abc import Hashable, Iterator, KeysView, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxckpt.errors import CheckpointError
from jaxckpt.text import scrubbed
from jaxckpt.tree import functions, nnx, static_names
from jaxckpt.tree.attributes import are_positions, attributes_of, has_no_fixed_order, places
from jaxckpt.tree.classes import field_names, keyed_children
from jaxckpt.tree.functions import MODES
from jaxckpt.tree.opaque import Opaque, Stateful
from jaxckpt.tree.outline import Names, Node
from jaxckpt.tree.private_text import with_text_of
from jaxckpt.tree.record import Placeholder, Record
from jaxckpt.tree.static_names import TREEDEF
from jaxckpt.tree.values import decode_value, encode_value, pack, unpack

_UNKNOWN = Placeholder("")
"""Stands for a dtype or another object, and equals anything. Code has its name in one of these."""
NO_SETTINGS = pack(encode_value(_UNKNOWN))

_DEEPEST, _LONGEST = 8, 1000
_PENZAI_VARIABLES = "penzai.core.variables:"


class Difference(NamedTuple):
    """How a template's static data differs from the saved."""

    text: str
    changes_values: bool
    """Whether the restored node would hold other values than the saved one did."""
    labels: tuple[str, str] | None = None
    """The saved name and the template's, for a node that carries its own name."""


def note(live: Any, *, static_is_stored: bool) -> bytes | None:
    """Return the settings of a node, packed. None means that there is nothing to add."""
    if not _has_settings(live):
        return None
    if (named := _named(live)) is not None:
        return pack(encode_value(_plain(named, _LONGEST))) if named else None
    static = None if static_is_stored else keyed_children(live)[2]
    return None if static is None else pack(encode_value(_plain(static, _LONGEST)))


def differences(saved: Node, template: Node, *, renumbered: bool) -> list[Difference]:
    """Compare the settings of two nodes that stand at one path.

    `renumbered` says that the saved children were put in the template's order by their attributes.
    """
    live = template.live
    if not template.name or not _has_settings(live) or (pair := _comparable(saved, live)) is None:
        return []
    before, now = pair
    before, names = _in_own_order(saved, live, before, now)
    if repr(before) == repr(now):
        return []
    by_position = not renumbered and _named(live) is None and are_positions(template.keys)
    conflicts = list(static_names.conflicts(saved, template, before, now, by_position=by_position))
    if conflicts:
        return [Difference(_text(*conflict), True) for conflict in conflicts]
    is_same_class = saved.name.rpartition(":")[2] == template.name.rpartition(":")[2]
    if not is_same_class or not (renumbered or set(saved.keys) == set(template.keys)):
        return []
    if tuple(saved.keys) != tuple(template.keys) and static_names.is_reordering(before, now):
        return []  # It lists the keys, and children are matched by those.
    if names and all(names):
        before, now = dict(zip(names, before, strict=True)), dict(zip(names, now, strict=True))
    found = []
    for name, first, second in _differing("", before, now):
        text = _text(f"{name or 'its static data'} is", first, second)
        is_label = name == "label" and template.name.startswith(_PENZAI_VARIABLES)
        found.append(Difference(text, False, (repr(first), repr(second)) if is_label else None))
    return found


def _in_own_order(saved: Node, live: Any, before: Any, now: Any) -> tuple[Any, Names]:
    """Return saved static data in the order of the template's, and the attributes of its items."""
    own = None if saved.attributes is None else attributes_of(live)
    if saved.attributes is not None and own is not None and type(before) is type(now) is tuple:
        lengths = set(map(len, (before, now, saved.attributes.static, own.static)))
        if len(lengths) == 1:
            return tuple(before[n] for n in places(saved.attributes.static, own.static)), own.static
    return _UNKNOWN if has_no_fixed_order(type(live)) else before, ()


def _has_settings(live: Any) -> bool:
    """The metadata of Flax's boxes says where a value lies, and changes with the mesh."""
    is_box = nnx.is_variable(live) or any(c.__name__ == "AxisMetadata" for c in type(live).__mro__)
    is_node = nnx.is_graph(live) or jax.tree_util.is_tree_node(type(live))
    return is_node and not is_box and type(live) not in (dict, list, tuple, Record)


def _named(live: Any) -> dict[str, Any] | None:
    """Return the static attributes of a module or dataclass. Other nodes give None."""
    fields = field_names(type(live))
    if not (fields or nnx.is_graph(live)):
        return None
    keys: Sequence[Hashable] = ()
    if jax.tree_util.is_tree_node(type(live)):
        keys = keyed_children(live)[0]
    if nnx.is_graph(live):
        attributes = vars(live).items()
        fields = tuple(name for name, one in attributes if type(one) not in (Opaque, Stateful))
    elif not set(keys) <= set(fields):
        return None
    skipped = MODES | set(map(str, keys))
    found = {name: getattr(live, name, _UNKNOWN) for name in fields if name not in skipped}
    return {
        name: value
        for name, value in found.items()
        if not name.startswith("_") or isinstance(value, jax.tree_util.PyTreeDef)
    }


def _comparable(saved: Node, live: Any) -> tuple[Any, Any] | None:
    """Return what is known of the saved settings, and the template's in the same form."""
    named = _named(live)
    try:
        if saved.settings is not None:
            before = decode_value(unpack(saved.settings))
        elif saved.kind == "custom" and saved.static is not None and not nnx.is_graph(live):
            (before, fields), named = decode_value(unpack(saved.static)), None
            if fields != field_names(type(live)):
                return None
        else:
            return None
    except (CheckpointError, TypeError, ValueError):  # Its types have changed or are absent.
        return None
    now = _plain(keyed_children(live)[2] if named is None else named, math.inf)
    return with_text_of(now, _plain(before, math.inf)), now


def _plain(value: Any, longest: float, depth: int = 0) -> Any:
    """Return a value as numbers and text in tuples and dicts, with placeholders for the rest."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if value is None or type(value) in (bool, int, float, complex):
        return value
    if isinstance(value, jax.tree_util.PyTreeDef):
        return static_names.plain_treedef(value) or _UNKNOWN
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Placeholder):
        value = {name: getattr(value, name, _UNKNOWN) for name in field_names(type(value))}
    elif callable(value):
        return Placeholder(functions.name_of(value))
    known = type(value) in (str, bytes) or isinstance(value, tuple | list | KeysView | Mapping)
    if not known or isinstance(value, Record) or depth > _DEEPEST or len(value) > longest:
        return _UNKNOWN
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, Mapping):
        named = ((key, item) for key, item in value.items() if type(key) in (str, int))
        items = {key: _plain(item, longest, depth + 1) for key, item in named if key not in MODES}
        return OrderedDict(items) if isinstance(value, OrderedDict) else items
    return tuple(_plain(item, longest, depth + 1) for item in value)


def _differing(name: str, before: Any, now: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in (key for key in before if key in now and key not in MODES):
            yield from _differing(f"{name}.{key}" if name else str(key), before[key], now[key])
    elif isinstance(before, tuple) and isinstance(now, tuple) and len(before) == len(now):
        if any(any(_differing(name, *pair)) for pair in zip(before, now, strict=True)):
            yield name, before, now
    elif isinstance(before, Placeholder) or isinstance(now, Placeholder):
        # A template of Flax's `TrainState` often does without the model.
        is_optional = name == "apply_fn" and None in (before, now)
        if not is_optional and functions.is_other_code(_code(before), _code(now), name):
            yield name, before, now
    elif before != now and repr(before) != repr(now):
        yield name, before, now


def _code(value: Any) -> str:
    """Return the name of a function, or of its absence. No other value can be compared with one."""
    if isinstance(value, Placeholder):
        return value.name
    return "None" if value is None else ""


class _Short(reprlib.Repr):
    """Shows settings in a message."""

    def __init__(self) -> None:
        super().__init__()
        self.maxtuple = self.maxdict = 20
        self.maxstring = 60

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, Placeholder):
            return functions.shown(x.name) or "..."
        if isinstance(x, dict):
            x = x.get(TREEDEF, dict(x))
        return super().repr1(x, level)


def _text(what: str, before: Any, now: Any) -> str:
    short = _Short()
    first, second = scrubbed(short.repr(before)), scrubbed(short.repr(now))
    if first == second:  # A long value is shortened, and a URL loses its query.
        return f"{what} {first} in both, and differs in a part that is not shown"
    return f"{what} {first} in the checkpoint, and {second} in the template"
