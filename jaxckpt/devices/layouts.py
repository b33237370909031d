"""Devices and shardings as names and plain data, and back again on this machine."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxckpt.errors import NotFoundError, UnsupportedError
from jaxckpt.tree.outline import Layout, MeshLayout


def special_memory(sharding: Sharding) -> str | None:
    """Return a sharding's memory kind, unless it is the default one."""
    return None if sharding.memory_kind in ("device", None) else sharding.memory_kind


def one_device(device: jax.Device, memory_kind: str | None = None) -> Sharding:
    """Return the sharding that puts a whole array on one device."""
    return jax.sharding.make_single_device_sharding(
        device, memory_kind=_offered(device, memory_kind)
    )


def on_mesh(
    mesh: Mesh, spec: Any, memory_kind: str | None = None, reduced: Iterable[str] = ()
) -> Sharding:
    """Return the sharding of a spec on a mesh."""
    offered = _offered(mesh.local_devices[0], memory_kind) if mesh.local_devices else None
    return NamedSharding(mesh, PartitionSpec(*spec, reduced=set(reduced)), memory_kind=offered)


def _offered(device: jax.Device, memory_kind: str | None) -> str | None:
    """Return a memory kind if the device has it, and otherwise None, for its default memory."""
    if memory_kind is None:
        return None
    kinds = [memory.kind for memory in device.addressable_memories()]
    return memory_kind if memory_kind in kinds else None


def processes_of(sharding: Sharding) -> set[int]:
    """Return the processes that have a device of a sharding."""
    devices: Any = sharding.device_set
    return {device.process_index for device in devices}


def layout_of(sharding: Sharding, meshes: dict[Any, MeshLayout], is_global: bool) -> Layout | None:
    """Describe the sharding of a committed array.

    Args:
        sharding: The sharding.
        meshes: Remembers the meshes that have been described.
        is_global: Whether the array is one of the whole job, and not this process's own copy.
    """
    device: Any = next(iter(sharding.device_set))
    memory_kind = special_memory(sharding)
    if isinstance(sharding, NamedSharding):
        if sharding.spec.unreduced:
            raise UnsupportedError("its shards are partial sums, which jax.reshard can add up")
        key = (sharding.mesh, is_global)
        if key not in meshes:
            meshes[key] = _mesh_layout(sharding.mesh, device.platform, is_global)
        spec = tuple(
            axes if isinstance(axes, str | tuple) else None for axes in sharding.spec.partitions
        )
        reduced = tuple(sorted(sharding.spec.reduced))
        return Layout(device.platform, meshes[key], spec, memory_kind=memory_kind, reduced=reduced)
    local = local_devices(device.platform)
    if len(sharding.device_set) > 1 or is_global or device not in local:
        return None
    return Layout(device.platform, device=local.index(device), memory_kind=memory_kind)


def _mesh_layout(mesh: Any, platform: str, is_global: bool) -> MeshLayout:
    local = jax.process_count() > 1 and not is_global
    known = local_devices(platform) if local else _devices(jax.devices, platform)
    positions = {device: position for position, device in enumerate(known)}
    return MeshLayout(
        names=tuple(map(str, mesh.axis_names)),
        shape=mesh.devices.shape,
        types=tuple(kind.name for kind in mesh.axis_types),
        devices=tuple(positions[device] for device in mesh.devices.flat),
        local=local,
        processes=jax.process_count(),
    )


def find_mesh(layout: Layout, alone: bool) -> Mesh | None:
    """Return the saved mesh, if this job has such devices.

    A process that restores `alone`, without the others, looks only among its own devices.
    """
    saved = layout.mesh
    devices = local_devices(layout.platform)
    if saved is None or not devices or not saved.devices:
        return None
    if not (saved.local or alone):
        devices = _devices(jax.devices, layout.platform)
    if max(saved.devices) >= len(devices) or not set(saved.types) <= {"Auto", "Explicit"}:
        return None
    grid = np.array([devices[position] for position in saved.devices]).reshape(saved.shape)
    mesh = Mesh(grid, saved.names, axis_types=tuple(AxisType[kind] for kind in saved.types))
    # A mesh that leaves some hosts out is used only by a job of the size that saved it. In a larger
    # job, the new hosts would be left without data by accident.
    hosts = {device.process_index for device in devices}
    covers = {device.process_index for device in grid.flat} == hosts
    return mesh if covers or saved.processes == len(hosts) else None


def find_single_device(layout: Layout) -> Sharding | None:
    """Return the saved single-device sharding, if this machine has that device."""
    devices = local_devices(layout.platform)
    if layout.device >= len(devices):
        return None
    return one_device(devices[layout.device], layout.memory_kind)


def find_device(name: str) -> jax.Device:
    """Return this process's device for a name such as `"cpu"` or `"gpu:1"`."""
    match = re.fullmatch(r"([a-z]+)(?::(\d+))?", name.strip().lower())
    if match:
        devices = local_devices(match[1])
        index = int(match[2] or 0)
        if index < len(devices):
            return devices[index]
    platforms = dict.fromkeys([jax.default_backend(), "cpu"])
    present = [
        f"{platform}:{i}" for platform in platforms for i in range(len(local_devices(platform)))
    ]
    raise NotFoundError(
        f"There is no device {name!r} here. Choose one of {', '.join(present)}, or 'numpy'."
    )


def local_devices(platform: str) -> list[jax.Device]:
    """Return this process's devices of one platform, which may be none."""
    return _devices(jax.local_devices, platform)


def _devices(listing: Callable[..., list[Any]], platform: str) -> list[jax.Device]:
    # The default backend may have another name than its platform, as Pathways' "proxy" does.
    default = listing()
    if default and default[0].platform == platform:
        return default
    try:
        return listing(backend=platform)
    except RuntimeError:  # This machine has no such backend.
        return []
