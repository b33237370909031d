"""How much memory the host and its devices have."""

from dataclasses import dataclass

import jax

from jaxckpt.text import size


@dataclass(frozen=True)
class Usage:
    """The bytes of one memory. `free` is what can still be had, caches included."""

    used: int
    free: int
    total: int

    def __str__(self) -> str:
        return f"{size(self.used)} used, {size(self.free)} free, {size(self.total)} in all"


def memory() -> dict[str, Usage]:
    """Return the used, free and total bytes of the host, and of each device that reports them.

    The keys are `"host"` and names such as `"gpu:0"`. A device's total is what JAX's allocator
    may take, and CPU devices report nothing of their own.

    Examples:
        >>> host = jaxckpt.memory()["host"]
        >>> 0 < host.free < host.total
        True
    """
    import psutil

    host = psutil.virtual_memory()
    usages = {"host": Usage(host.total - host.available, host.available, host.total)}
    for position, device in enumerate(jax.local_devices()):
        stats = device.memory_stats() or {}
        if "bytes_in_use" in stats and "bytes_limit" in stats:
            used = stats["bytes_in_use"]
            total = stats["bytes_limit"]
            usages[f"{device.platform}:{position}"] = Usage(used, total - used, total)
    return usages
