"""The plain part of a node's static data, such as `num_heads`: noted at a save, then compared.

A template supplies the static data of what is restored. Where that differs from the saved, the same
arrays may mean something else. Static data often cannot be stored, since it holds functions and
other objects. So a save notes its "settings": the numbers and text in it, in tuples and dicts, with
a `Placeholder` for anything else. They serve only to be compared with a template's.

Throughout, `before` is the saved settings and `now` is the template's. Most differences earn only a
warning. `static_names.py` finds those that are errors.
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
from jaxckpt.tree.encoding import decode_value, encode_value, pack, unpack
from jaxckpt.tree.functions import MODES
from jaxckpt.tree.opaque import Opaque, Stateful
from jaxckpt.tree.outline import Names, Node
from jaxckpt.tree.private_text import with_text_of
from jaxckpt.tree.record import Placeholder, Record
from jaxckpt.tree.static_names import TREEDEF

_UNKNOWN = Placeholder("")
"""Stands for a value that is not noted, such as a dtype, and is taken to equal anything."""
NO_SETTINGS = pack(encode_value(_UNKNOWN))
"""Settings that agree with those of any template."""

# A value that is nested more deeply, or has more items or characters, is not noted.
_MAX_DEPTH = 8
_MAX_LENGTH = 1000
_PENZAI_VARIABLES = "penzai.core.variables:"


class Difference(NamedTuple):
    """How a template's static data differs from the saved."""

    text: str
    changes_values: bool
    """Whether the restored node would hold other values than the saved one did."""
    labels: tuple[str, str] | None = None
    """The saved name and the template's, for a node that carries its own name."""


def note(live: Any, *, static_is_stored: bool) -> bytes | None:
    """Return the settings of an object that is being saved, packed, or None if it needs none.

    If its static data is stored whole, that can be compared instead. Modules and dataclasses get
    settings even so, since those have names that a message can show.
    """
    if not _has_settings(live):
        return None
    attributes = _static_attributes(live)
    if attributes is not None:
        return pack(encode_value(_as_settings(attributes, _MAX_LENGTH))) if attributes else None
    if static_is_stored:
        return None
    _, _, static = keyed_children(live)
    return None if static is None else pack(encode_value(_as_settings(static, _MAX_LENGTH)))


def differences(saved: Node, template: Node, *, renumbered: bool) -> list[Difference]:
    """Compare the settings of two nodes that stand at one path.

    `renumbered` says that the saved children were put in the template's order by their attributes.
    """
    live = template.live
    if not template.name or not _has_settings(live):
        return []
    comparable = _comparable(saved, live)
    if comparable is None:
        return []
    before, now = comparable
    before, names = _in_template_order(saved, live, before, now)
    # Unlike `==`, this sees the order of a dict's keys, and takes NaN to equal itself.
    if repr(before) == repr(now):
        return []

    by_position = (
        not renumbered and _static_attributes(live) is None and are_positions(template.keys)
    )
    conflicts = list(static_names.conflicts(saved, template, before, now, by_position=by_position))
    if conflicts:
        return [
            Difference(
                _difference_text(conflict.what, conflict.before, conflict.now), changes_values=True
            )
            for conflict in conflicts
        ]

    # A change of class or of children is reported elsewhere, and explains any other difference.
    is_same_class = saved.name.rpartition(":")[2] == template.name.rpartition(":")[2]
    if not is_same_class or not (renumbered or set(saved.keys) == set(template.keys)):
        return []
    if tuple(saved.keys) != tuple(template.keys) and static_names.is_reordering(before, now):
        return []  # The static data lists the keys, whose order does not matter to matching.
    if names and all(names):
        before = dict(zip(names, before, strict=True))
        now = dict(zip(names, now, strict=True))
    return [
        _harmless_difference(template, name, saved_value, template_value)
        for name, saved_value, template_value in _differing("", before, now)
    ]


def _harmless_difference(template: Node, name: str, before: Any, now: Any) -> Difference:
    """Describe a setting that differs, but leaves the meaning of the node's arrays as it is."""
    text = _difference_text(f"{name or 'its static data'} is", before, now)
    is_label = name == "label" and template.name.startswith(_PENZAI_VARIABLES)
    labels = (repr(before), repr(now)) if is_label else None
    return Difference(text, changes_values=False, labels=labels)


def _in_template_order(saved: Node, live: Any, before: Any, now: Any) -> tuple[Any, Names]:
    """Return saved settings in the order of the template's, and the attributes of their items."""
    if saved.attributes is not None:
        current = attributes_of(live)
        if current is not None and type(before) is tuple and type(now) is tuple:
            saved_names = saved.attributes.static
            if len(before) == len(now) == len(saved_names) == len(current.static):
                order = places(saved_names, current.static)
                return tuple(before[position] for position in order), current.static
    if has_no_fixed_order(type(live)):  # Without their attributes, its items cannot be paired.
        return _UNKNOWN, ()
    return before, ()


def _has_settings(live: Any) -> bool:
    """Tell whether an object has static data that is worth comparing."""
    # The metadata of Flax's boxes says how a value is sharded, and rightly changes with the mesh.
    is_linen_box = any(base.__name__ == "AxisMetadata" for base in type(live).__mro__)
    if is_linen_box or nnx.is_variable(live) or type(live) in (dict, list, tuple, Record):
        return False
    return nnx.is_graph(live) or jax.tree_util.is_tree_node(type(live))


def _static_attributes(live: Any) -> dict[str, Any] | None:
    """Return the static attributes of an NNX module or a dataclass. Other nodes give None."""
    names = field_names(type(live))
    if not (names or nnx.is_graph(live)):
        return None
    child_keys: Sequence[Hashable] = ()
    if jax.tree_util.is_tree_node(type(live)):
        child_keys, _, _ = keyed_children(live)
    if nnx.is_graph(live):
        names = tuple(
            name for name, value in vars(live).items() if type(value) not in (Opaque, Stateful)
        )
    elif not set(child_keys) <= set(names):
        return None  # It flattens itself in its own way, so we cannot tell which fields are static.
    skipped = MODES | set(map(str, child_keys))
    values = {name: getattr(live, name, _UNKNOWN) for name in names if name not in skipped}
    # A private attribute is no setting. But a `PyTreeDef` in one says what the children are.
    return {
        name: value
        for name, value in values.items()
        if not name.startswith("_") or isinstance(value, jax.tree_util.PyTreeDef)
    }


def _comparable(saved: Node, live: Any) -> tuple[Any, Any] | None:
    """Return what is known of the saved settings, and the template's in the same form."""
    attributes = _static_attributes(live)
    try:
        if saved.settings is not None:
            before = decode_value(unpack(saved.settings))
        elif saved.kind == "custom" and saved.static is not None and not nnx.is_graph(live):
            # No settings were noted, so the static data itself is compared, on both sides.
            before, saved_fields = decode_value(unpack(saved.static))
            attributes = None
            if saved_fields != field_names(type(live)):
                return None
        else:
            return None
    except (CheckpointError, TypeError, ValueError):  # Its types have changed or are absent.
        return None
    if attributes is None:
        _, _, static = keyed_children(live)
        now = _as_settings(static, math.inf)
    else:
        now = _as_settings(attributes, math.inf)
    return with_text_of(now, _as_settings(before, math.inf)), now


def _as_settings(value: Any, max_length: float, depth: int = 0) -> Any:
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
    is_text = type(value) in (str, bytes)
    is_container = isinstance(value, tuple | list | KeysView | Mapping)
    if not (is_text or is_container) or isinstance(value, Record):
        return _UNKNOWN
    if depth > _MAX_DEPTH or len(value) > max_length:
        return _UNKNOWN
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, Mapping):
        items = {
            key: _as_settings(item, max_length, depth + 1)
            for key, item in value.items()
            if type(key) in (str, int) and key not in MODES
        }
        return OrderedDict(items) if isinstance(value, OrderedDict) else items
    return tuple(_as_settings(item, max_length, depth + 1) for item in value)


def _differing(name: str, before: Any, now: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name and both values of each setting that differs. A tuple is reported whole."""
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before:
            if key in now and key not in MODES:
                yield from _differing(f"{name}.{key}" if name else str(key), before[key], now[key])
    elif isinstance(before, tuple) and isinstance(now, tuple) and len(before) == len(now):
        for saved_item, template_item in zip(before, now, strict=True):
            if any(_differing(name, saved_item, template_item)):
                yield name, before, now
                break
    elif isinstance(before, Placeholder) or isinstance(now, Placeholder):
        # A template of Flax's `TrainState` is often made without the model, with `apply_fn=None`.
        is_optional = name == "apply_fn" and None in (before, now)
        if not is_optional and functions.is_other_code(_code_name(before), _code_name(now), name):
            yield name, before, now
    elif before != now and repr(before) != repr(now):  # The second test is for NaN.
        yield name, before, now


def _code_name(value: Any) -> str:
    """Return the name of a function, or "None". Other values give "", which matches any name."""
    if isinstance(value, Placeholder):
        return value.name
    return "None" if value is None else ""


class _SettingsRepr(reprlib.Repr):
    """Shows settings in a message."""

    def __init__(self) -> None:
        super().__init__()
        self.maxtuple = 20
        self.maxdict = 20
        self.maxstring = 60

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, Placeholder):
            return functions.shown(x.name) or "..."
        if isinstance(x, dict):
            x = x.get(TREEDEF, dict(x))
        return super().repr1(x, level)


def _difference_text(what: str, before: Any, now: Any) -> str:
    short = _SettingsRepr()
    saved = scrubbed(short.repr(before))
    wanted = scrubbed(short.repr(now))
    if saved == wanted:  # A long value is shortened, and a URL loses its query.
        return f"{what} {saved} in both, and differs in a part that is not shown"
    return f"{what} {saved} in the checkpoint, and {wanted} in the template"
