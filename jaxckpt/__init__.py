"""Fast, checksummed checkpoints for JAX pytrees."""

from jaxckpt.errors import (
    CheckpointError,
    CorruptError,
    MismatchError,
    NotFoundError,
    UnsupportedError,
)

__all__ = ["CheckpointError", "CorruptError", "MismatchError", "NotFoundError", "UnsupportedError"]
