"""What the `config.json` beside a model's weights says of them."""

import contextlib

from jaxckpt.errors import CheckpointError
from jaxckpt.formats.shared.json_files import read_json
from jaxckpt.stores import Store


def quantisation_scheme(folder: Store) -> str | None:
    """Return the scheme that a model's config names, if it has a config that names one."""
    config = None
    # The weights are sound without their config, and their names show most schemes too.
    with contextlib.suppress(OSError, CheckpointError):
        config = read_json(folder.child("config.json"))
    if not isinstance(config, dict):
        return None
    # A model of several parts may have quantised one alone.
    for part in (config, *config.values()):
        settings = part.get("quantization_config") if isinstance(part, dict) else None
        if isinstance(settings, dict) and isinstance(settings.get("quant_method"), str):
            return settings["quant_method"][:40]
    return None
