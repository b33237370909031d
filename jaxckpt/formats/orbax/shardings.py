"""The shardings and PRNG types that Orbax records, read without the devices that they name."""

import base64
import contextlib
import json
import math
from typing import Any

from jaxckpt.containers.json_files import read_json
from jaxckpt.errors import CorruptError
from jaxckpt.formats.orbax.folders import own_json
from jaxckpt.stores.listing import Folder
from jaxckpt.tree.outline import Layout, MeshLayout


def saved_layouts(folder: Folder) -> dict[str, Layout]:
    """Return the layout of each array that was on a mesh, under each name that it may have.

    A layout is only a hint, so one that makes no sense is left out. So is a single device: Orbax
    does not record whether the array was committed to it, and most are not.
    """
    try:
        entries = own_json(folder, "_sharding")
    except CorruptError:
        return {}
    layouts: dict[str, Layout] = {}
    meshes: dict[MeshLayout, MeshLayout] = {}
    for key, text in entries.items():
        with contextlib.suppress(LookupError, TypeError, ValueError, RecursionError):
            saved = json.loads(text)
            mesh = _mesh(saved)
            spec = tuple(_axes(entry, mesh) for entry in saved["partition_spec"])
            # Older versions wrote the name itself, and newer ones write it in base64.
            layouts[key] = layout = Layout("", meshes.setdefault(mesh, mesh), spec)
            layouts[base64.urlsafe_b64decode(key).decode()] = layout
    return layouts


def _mesh(saved: dict[str, Any]) -> MeshLayout:
    names = tuple(map(str, saved["axis_names"]))
    shape = tuple(map(int, saved["shape"]))
    types = [
        str(kind).rpartition(".")[2] for kind in saved.get("axis_types") or ["Auto"] * len(shape)
    ]
    if not len(set(names)) == len(names) == len(shape) == len(types) <= 64 or min(shape) < 1:
        raise ValueError("no mesh")
    grid = [saved.get("device_mesh", {"mesh": []})["mesh"]]
    for _ in shape:
        grid = [item for row in grid for item in row]
    # Ids have gaps between hosts, so a device is known by its rank among them.
    ids = [int(device["id"]) for device in grid]
    ranks = {number: rank for rank, number in enumerate(sorted(ids))}
    are_ids_known = len(ranks) == len(ids) == math.prod(shape)
    order = tuple(ranks[number] for number in ids) if are_ids_known else ()
    return MeshLayout(names, shape, tuple(types), order)


def _axes(entry: Any, mesh: MeshLayout) -> tuple[str, ...] | str | None:
    if isinstance(entry, list):
        return tuple(name for name in entry if name in mesh.names) or None
    return entry if entry in mesh.names else None


def saved_prngs(folder: Folder) -> dict[str, str]:
    """Return the PRNG of each array that was a typed key."""
    kept = folder.child("array_metadatas")
    names = sorted(kept.entries) if kept.name in folder.entries else []
    records = [kept.store.child(name) for name in names if name.startswith("process_")]
    if not records:
        return {}
    prngs = {}
    for item in read_json(records[0])["array_metadatas"]:
        array = item["array_metadata"]
        prng = (array.get("ext_metadata") or {}).get("random_key_impl")
        if prng:
            prngs[array["param_name"]] = prng_name(prng)
    return prngs


def prng_name(text: str) -> str:
    """Return the name of a PRNG, which older versions of JAX print as `PRNGSpec('name')`."""
    return text.removeprefix("PRNGSpec(").removesuffix(")").strip("'")
