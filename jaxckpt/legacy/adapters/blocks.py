"""Blocks: bricks, main loops and their tar archives."""

from jaxckpt import pickles
from jaxckpt.legacy.adapters.history import IN_HISTORY, Curves, from_rows
from jaxckpt.legacy.arrays.inventory import Found, Inventory
from jaxckpt.legacy.arrays.object_paths import Keys, clean, split
from jaxckpt.legacy.arrays.variables import attribute
from jaxckpt.pickles import Inert, Instance

_PARAMETER_ROLES = ("Parameter", "Weight", "Bias", "InitialState", "Filter", "Collector")


def library(inventory: Inventory) -> str | None:
    """Recognise Blocks' classes, or an archive with its names for parameters."""
    named = any(name.startswith("|") for name in inventory.file.members)
    return "blocks" if named or "blocks" in inventory.packages else None


def adapt(inventory: Inventory) -> Curves:
    """Name parameters by their bricks, as in `mlp/linear_0/W`."""
    paths: dict[int, Keys] = {}
    stored = {inventory.find(array): name for name, array in inventory.file.members.items()}
    for found in inventory.found:
        name = stored.get(found, "")
        if found.variable:
            paths[id(found.visit)] = _claim(found, found.variable.node, name.startswith("|"))
        elif name.startswith("|"):
            bricks, _, last = name.rpartition(".")
            paths[id(found.visit)] = (*split(clean(bricks), "|"), clean(last))
            found.claim("parameter", "a stored parameter", trainable="population" not in last)
    inventory.closed = any(found.role == "parameter" for found in inventory.found)
    inventory.rename(lambda visit: paths.get(id(visit)) or None)
    for found, _ in inventory.under(lambda visit: _is_log(visit.node)):
        found.claim("left out", IN_HISTORY)
    for found, _ in inventory.under(lambda visit: visit.key in ("algorithm", "extensions")):
        found.claim("state", "used in training only")
    return _history(inventory)


def _claim(found: Found, node: Instance, is_stored: bool) -> Keys:
    """Claim a variable by its roles, and return its path if it belongs to a brick."""
    tagged = pickles.as_list(attribute(node, "tag", "roles")) or ()
    roles = " ".join(role.class_name for role in tagged if type(role) is Instance)
    if "Population" in roles:
        found.claim("parameter", "a running statistic", trainable=False)
    elif "Algorithm" in roles or "Collected" in roles:
        found.claim("state", "an optimiser's state")
    elif is_stored or any(word in roles for word in _PARAMETER_ROLES):
        found.claim("parameter", "a parameter of a brick")
    bricks = _bricks(node)
    return (*bricks, clean(found.name or "parameter")) if bricks else ()


def _bricks(variable: Instance) -> Keys:
    """Return the names of a variable's brick and its ancestors, outermost first."""
    annotations = pickles.as_list(attribute(variable, "tag", "annotations")) or ()
    brick = next(
        (annotation for annotation in annotations if attribute(annotation, "parents") is not None),
        None,
    )
    names: list[str] = []
    while brick is not None and len(names) < 30:
        names.append(clean(pickles.as_text(attribute(brick, "name")) or "brick"))
        brick = next(iter(pickles.as_list(attribute(brick, "parents")) or ()), None)
    return tuple(reversed(names))


def _is_log(node: Inert) -> bool:
    return type(node) is Instance and node.class_name == "TrainingLog"


def _history(inventory: Inventory) -> Curves:
    log = next((node for _, node in inventory.objects() if _is_log(node)), None)
    rows = {at: row for at, row in (pickles.as_dict(log) or {}).items() if type(at) is int}
    timed = ({**(pickles.as_dict(rows[at]) or {}), " step": at} for at in sorted(rows))
    return from_rows(timed, {" step": "step"})
