"""Devices by the names that people type."""

import re

import jax

from jaxckpt.errors import NotFoundError


def find_device(name: str) -> jax.Device:
    """Return this process's device for a name such as `"cpu"` or `"gpu:1"`."""
    match = re.fullmatch(r"([a-z]+)(?::(\d+))?", name.strip().lower())
    devices = local_devices(match[1]) if match else []
    index = int(match[2] or 0) if match else 0
    if index < len(devices):
        return devices[index]
    platforms = dict.fromkeys([jax.default_backend(), "cpu"])
    present = [f"{name}:{i}" for name in platforms for i in range(len(local_devices(name)))]
    raise NotFoundError(
        f"There is no device {name!r} here. Choose one of {', '.join(present)}, or 'numpy'."
    )


def local_devices(platform: str) -> list[jax.Device]:
    """Return this process's devices of one platform, which may be none."""
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []
