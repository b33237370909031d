"""The scalers of scikit-learn, which stand before a network in a `Pipeline`."""

from jaxckpt import pickles
from jaxckpt.legacy.arrays.inventory import Inventory
from jaxckpt.legacy.arrays.object_paths import clean

_STATISTICS = ("mean_", "scale_", "std_", "min_", "center_")


def adapt(inventory: Inventory) -> None:
    """Beside a library's own parameters, claim what the scalers need, as in `scale/mean_`."""
    if not inventory.closed:
        return
    for _, pipeline in inventory.objects():
        if not (pipeline.module.startswith("sklearn.") and pipeline.class_name == "Pipeline"):
            continue
        for step in pickles.as_list(pipeline.get("steps")) or ():
            pair = pickles.as_list(step) or []
            name, scaler = pair if len(pair) == 2 else (None, None)
            if type(scaler) is pickles.Instance and scaler.class_name.endswith("Scaler"):
                for key in _STATISTICS:
                    found = inventory.find(scaler.get(key))
                    if found and found.role is None:
                        found.claim("parameter", "a statistic of a scaler", trainable=False)
                        found.visit.keys = clean(pickles.as_text(name) or "scaler"), key
