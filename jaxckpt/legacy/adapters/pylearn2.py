"""pylearn2: models, layers and monitors."""

from jaxckpt import pickles
from jaxckpt.legacy.adapters.history import IN_HISTORY, Curves, aligned, curve_name, numbers
from jaxckpt.legacy.adapters.plain import listed_in
from jaxckpt.legacy.arrays import conventions
from jaxckpt.legacy.arrays.inventory import Found, Inventory
from jaxckpt.legacy.arrays.object_paths import Keys, Visit, clean
from jaxckpt.legacy.arrays.variables import attribute
from jaxckpt.pickles import Instance

_WEIGHTS = ("_W", "_filters")
_TRANSPARENT = ("transformer", "layer_content", "raw_layer")
_FIXED = ("mask", "permute")
_RECORDS = {
    "value": "val",
    "epoch": "epoch",
    "batch": "batch",
    "example": "example",
    "time": "time",
}


def library(inventory: Inventory) -> str | None:
    """A model of the user's own class still holds pylearn2's spaces or monitor."""
    return "pylearn2" if "pylearn2" in inventory.packages else None


def adapt(inventory: Inventory) -> Curves:
    """Name parameters by their layer, as in `h0/W`."""
    # Before the renaming, a layer's key is its position, so sorting gives the forward order.
    inventory.found.sort(key=lambda found: [(type(key) is str, key) for key in found.visit.keys])
    inventory.rename(_path)
    for found, _ in inventory.under(lambda visit: _is(visit, "MonitorChannel")):
        if found.variable is None:
            found.claim("left out", IN_HISTORY)
    for found, _ in inventory.under(lambda visit: _is(visit, "Monitor") and _is_part(visit)):
        found.claim("state", "used for monitoring")
    _claim_parameters(inventory)
    inventory.conventions |= _age(inventory) | conventions.chosen(inventory.config, "pylearn2")
    return _history(inventory)


def _age(inventory: Inventory) -> dict[str, str]:
    """Tell which convention for flattening images the file follows, if its age shows.

    Until 2013-06-25, pylearn2 flattened images in their own order of axes. A file records no
    version, so it is dated by attributes that pylearn2 gained or lost around that time.
    """
    is_old = is_new = False
    for node in inventory.instances:
        if "validate_callbacks" in node:  # Added on 2013-12-17.
            is_new = True
        if "use_dropout" in node and "dropout_scales" in node:  # Removed on 2013-04-02.
            is_old = True
        if node.class_name == "Monitor" and "topo" in node:  # Removed earlier in June 2013.
            is_old = True
        if (
            node.module.startswith("pylearn2.")
            and node.class_name in ("ConvRectifiedLinear", "MaxoutConvC01B")
            and "kernel_stride" not in node  # Added in May 2013.
            and "kernel_shape" in node
        ):
            is_old = True
    if is_old == is_new:
        return {}
    return {"flatten": "old" if is_old else "new"}


def _claim_parameters(inventory: Inventory) -> None:
    frozen = {
        found for found, _ in inventory.under(lambda s: attribute(s.node, "freeze_params") is True)
    }
    listed: set[Found] = set()
    for _, node in inventory.objects():
        frozen.update(listed_in(node.get("freeze_set"), inventory))
        listed.update(listed_in(node.get("_params"), inventory))
    for found, model in inventory.under(_is_model):
        if found.variable is None:
            continue
        # A layer without a list of its own works out its parameters in code, from its attributes.
        has_list = bool(pickles.as_list(model.node.get("_params")))
        is_weight = found.visit.key in (*_WEIGHTS, "W", "b")
        if found in listed or is_weight:
            found.claim("parameter", "a parameter of the model", trainable=found not in frozen)
        elif has_list or found.visit.key in _FIXED:
            found.claim("state", "not among the model's parameters")
        elif found in frozen:
            found.claim("parameter", "a parameter of the model", trainable=False)


def _is(visit: Visit, class_name: str) -> bool:
    return type(visit.node) is Instance and visit.node.class_name == class_name


def _is_part(monitor: Visit) -> bool:
    """Tell whether a monitor was reached from its model, and not the model from it."""
    return monitor.parent is not None and attribute(monitor.node, "model") is monitor.parent.node


def _is_model(visit: Visit) -> bool:
    node = visit.node
    marks = ("names_to_del", "layer_name", "monitor", "_params")
    return type(node) is Instance and any(mark in node for mark in marks)


def _path(visit: Visit) -> Keys | None:
    parent = visit.parent
    if parent is None:
        return None
    name = pickles.as_text(attribute(visit.node, "layer_name"))
    if name and parent.parent and parent.key in ("layers", "hidden_layers"):
        return (*parent.parent.keys, clean(name))
    if visit.key in _TRANSPARENT:
        return parent.keys
    return (*parent.keys, "W") if visit.key in _WEIGHTS else None


def _history(inventory: Inventory) -> Curves:
    monitors = [
        (visit, node) for visit, node in inventory.objects() if node.class_name == "Monitor"
    ]
    history: Curves = {}
    for visit, monitor in monitors:
        prefix = visit.keys[:-1] if len(monitors) > 1 else ()
        for name, channel in (pickles.as_dict(monitor.get("channels")) or {}).items():
            curve = {
                axis: numbers(attribute(channel, f"{key}_record")) for axis, key in _RECORDS.items()
            }
            if curve["value"]:
                history[curve_name(prefix, name)] = aligned(curve)
    return history
