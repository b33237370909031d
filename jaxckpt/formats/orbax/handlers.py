"""What the name of an item's handler, in a step's record, says of the item's files."""

OURS = "jaxckpt.orbax"
"""What a step's record calls the handler of an item in jaxckpt's format. It must never change."""

# Orbax has moved these classes from one module to another, and has kept their names.
_OF_TREES = frozenset({
    "BasePyTreeCheckpointHandler", "PyTreeCheckpointHandler", "PyTreeHandler",
    "StandardCheckpointHandler",
})  # fmt: skip
_OF_FILES = frozenset({
    "ArrayCheckpointHandler", "JaxRandomKeyCheckpointHandler", "JsonCheckpointHandler",
    "JsonHandler", "NumpyRandomKeyCheckpointHandler", "ProtoCheckpointHandler", "ProtoHandler",
})  # fmt: skip


def writes_a_tree(handler: object) -> bool:
    """Tell whether a handler is one of Orbax's own for pytrees."""
    return _orbax_class(handler) in _OF_TREES


def always_writes(handler: object) -> bool:
    """Tell whether a handler is known to write a file. A user's own may have nothing to save."""
    if handler == OURS or str(handler).startswith("grain."):
        return True
    return _orbax_class(handler) in _OF_TREES | _OF_FILES


def _orbax_class(handler: object) -> str | None:
    module, _, name = str(handler).rpartition(".")
    return name if module.startswith("orbax.") else None
