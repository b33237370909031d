"""The rules for any file, and so for the user's own classes."""

import re

from jaxckpt import pickles
from jaxckpt.legacy.adapters.history import Curves
from jaxckpt.legacy.arrays.inventory import Found, Inventory
from jaxckpt.legacy.arrays.object_paths import PARAMETER_LISTS, Visit
from jaxckpt.legacy.arrays.variables import as_variable, default_update, is_random, stored_array
from jaxckpt.pickles import Inert, Instance

_GENERATORS = re.compile(r"Random(State|Streams?|Generator)|__(randomstate|(bit_)?generator)_ctor")
_SLOTS = re.compile(
    r"(\b|_)(velocit(y|ies)|moment(um|ums|a)|optimi[sz]er|opt_state|accumulators?|updates)(\b|_)"
    r"|(\b|_)grad(ient)?s?2?$",
    re.IGNORECASE,
)
_COUNTERS = re.compile(
    r"(\b|_)(lr|learning_?rate|steps?|epochs?|iter(ations?)?|t|count(er)?|decay)(\b|_)",
    re.IGNORECASE,
)
_STATISTICS = re.compile(r"(running|moving|avg|population)_(mean|var|std)", re.IGNORECASE)
_RECORDS = re.compile(r"history_errs?|(train|valid|test)_errs?|uidx|zipped_params|classes_")
"""What the Theano tutorials save beside the weights, and the labels of an sklearn classifier."""
_COUNTER = "a counter or a setting"
_NO_NUMBERS = "not numbers"


def library(inventory: Inventory) -> str:
    """Return "numpy", the name for every file that no other adapter recognises."""
    return "numpy"


def claim_random_state(inventory: Inventory) -> None:
    """Set random state aside before anything else: on a GPU it looks like a float32 weight."""
    for found in inventory.found:
        if found.variable and is_random(found.variable):
            found.claim("state", "random state")
    for found, _ in inventory.under(_is_generator):
        found.claim("state", "random state")


def claim_flags(inventory: Inventory) -> None:
    """Set aside the switches between training and inference, which may be floats too."""
    if not inventory.flags:
        return
    for found in inventory.found:
        if id(stored_array(found.visit.node)) in inventory.flags:
            found.claim("state", "a switch between training and inference")


def adapt(inventory: Inventory) -> Curves:
    """Give a role to each array that has none yet."""
    for found in inventory.found:
        if found.hidden:
            found.claim("left out", found.reason)
        elif found.array is not None and not _is_numeric(found):
            found.role = "state"
            found.reason = _NO_NUMBERS
    has_variables = any(found.variable and found.role != "state" for found in inventory.found)
    _follow_parameter_lists(inventory, has_variables)
    in_objects = {found for found, _ in inventory.under(_is_object)}
    for found, visit in inventory.under(_is_slot):
        if found.variable or found in in_objects or visit.keyed_by is not None:
            found.claim("state", "an optimiser's state, by its place in the file")
    for found in inventory.found:
        if found.role is None:
            _guess(found, inventory, has_variables, found in in_objects)
    return {}


def keep_small_arrays(inventory: Inventory) -> None:
    """Count a state's 0-d arrays, and the texts of an npz, among what `restore` returns."""
    for found in inventory.found:
        if found.role == "state" and found.array is not None and found.variable is None:
            is_member = inventory.file.named and found.visit.depth == 1
            is_scalar = found.reason == _COUNTER and not found.array.ndim
            if is_scalar or (is_member and found.reason == _NO_NUMBERS):
                found.role = "parameter"
                found.trainable = False


def _guess(found: Found, inventory: Inventory, has_variables: bool, in_object: bool) -> None:
    assert found.array is not None
    label = f"{found.name or ''} {found.visit.key}"
    single = found.array.size == 1
    if found.variable is None and has_variables:
        found.claim("state", "a plain array beside the model's variables")
    elif id(stored_array(found.visit.node)) in inventory.only_updated:
        found.claim("state", "used only in updates")
    elif inventory.closed:
        found.claim("state", "not among the library's parameters")
    elif found.variable is None and _RECORDS.fullmatch(str(found.visit.key)):
        found.claim("state", "a record of training, by its name")
    elif found.variable and _SLOTS.search(found.name or ""):
        found.claim("state", "an optimiser's state, by its name")
    elif single and (found.variable or in_object) and _is_counter(found, label, inventory):
        found.claim("state", _COUNTER)
    elif _STATISTICS.search(label) or default_update(found.visit.node) is not None:
        found.claim("parameter", "a running statistic", trainable=False)
    else:
        found.claim("parameter", "a variable of the model" if found.variable else "an array")


def _is_counter(found: Found, label: str, inventory: Inventory) -> bool:
    """One integer is a counter, unless it stands in a list of weights, as the bias of one unit."""
    assert found.array is not None
    is_named = _COUNTERS.search(label) is not None
    if is_named or found.array.dtype.kind not in "iub":
        return is_named
    holder = found.visit.parent
    items = pickles.as_list(holder.node) if holder and type(found.visit.key) is int else None
    position = int(found.visit.key or 0) if items else 0
    before = inventory.find(items[position - 1]) if items and 0 < position <= len(items) else None
    return before is None or before.array is None or before.array.dtype.kind != "f"


def _is_numeric(found: Found) -> bool:
    assert found.array is not None
    dtype = found.array.dtype
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"


def _follow_parameter_lists(inventory: Inventory, has_variables: bool) -> None:
    """Let the outermost `params` list decide for all that lies under its object."""
    lists: dict[int, list[Found]] = {}

    def decides(visit: Visit) -> bool:
        if type(visit.node) is Instance and not as_variable(visit.node):
            attrs = visit.node.attrs
        else:
            attrs = visit.node if type(visit.node) is dict and has_variables else {}
        for key in PARAMETER_LISTS:
            listed = listed_in(attrs.get(key), inventory)
            listed = [found for found in listed if found.variable or not has_variables]
            if listed:
                lists[id(visit)] = listed
                return True
        return False

    governed = inventory.under(decides, outermost=True)
    for listed in lists.values():
        for found in listed:
            found.claim("parameter", "in the model's list of parameters")
    for found, _ in governed:
        found.claim("state", "not in the model's list of parameters")


def listed_in(node: Inert, inventory: Inventory) -> list[Found]:
    """Return the arrays in a list or dict of parameters, which may be nested."""
    found = []
    seen = set()
    pending = [node]
    for item in pending:
        if type(item) not in pickles.nodes.COMPOUND or id(item) in seen:
            continue
        seen.add(id(item))
        entry = inventory.find(item)
        if entry:
            found.append(entry)
            continue
        mapping = pickles.as_dict(item)
        if mapping is not None:
            pending += (*mapping, *mapping.values())
        else:
            pending += pickles.as_list(item) or pickles.object_items(item) or ()
    return found


def _is_generator(visit: Visit) -> bool:
    return type(visit.node) is Instance and _GENERATORS.search(visit.node.class_name) is not None


def _is_object(visit: Visit) -> bool:
    """Tell whether a visit is an object with attributes, unlike the containers of a pytree."""
    return (
        type(visit.node) is Instance and bool(visit.node.attrs) and not pickles.is_array(visit.node)
    )


def _is_slot(visit: Visit) -> bool:
    return visit.keyed_by is not None or (
        isinstance(visit.key, str) and bool(_SLOTS.search(visit.key))
    )
