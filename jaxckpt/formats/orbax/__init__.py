"""Orbax checkpoints. Importing this does not import Orbax."""

from jaxckpt.formats.orbax.folders import manager_steps

__all__ = ["manager_steps"]
