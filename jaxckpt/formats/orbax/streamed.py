"""Leaves that are written a slab at a time, for which Orbax only records the name and type.

Its own handlers want every NumPy array in memory at once, and write on process 0 alone.
"""

import json
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import tensorstore

from jaxckpt.containers import zarr
from jaxckpt.formats.exports.leaf_names import NamedLeaf, refuse, spec_of
from jaxckpt.runtime import context
from jaxckpt.sources.base import STREAM_BYTES, Source, batches
from jaxckpt.stores import Store
from jaxckpt.tree.dtypes import DType, is_numeric, native
from jaxckpt.tree.nesting import nest
from jaxckpt.tree.outline import Grid, extent, slices

# These are Orbax's own settings. It can only merge databases that agree on them.
_COMPRESSOR = {"id": "zstd", "level": 1}
_DATABASE = {
    "config": {
        "max_inline_value_bytes": 1024,
        "max_decoded_node_bytes": 100_000_000,
        "manifest_kind": "single",
    },
    "assume_config": True,
    "cache_pool": "cache_pool#ocdbt",
}


class _Array:
    typestr = "np.ndarray"


class _Number:
    typestr = "scalar"


class _Text:
    typestr = "string"


def stand_in(entry: NamedLeaf) -> Any:
    """Return what Orbax is given in place of a leaf that `write_leaves` writes."""
    if entry.array is not None:
        return _Array()
    return _Text() if isinstance(entry.value, str) else _Number()


def stand_in_handlers(ocp: Any) -> list[tuple[type, Any]]:
    """Return the type handlers of the stand-ins."""

    class Written(ocp.type_handlers.NumpyHandler):  # type: ignore[misc]
        def __init__(self, typestr: str) -> None:
            super().__init__()
            self._typestr = typestr

        def typestr(self) -> str:
            return self._typestr

        async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
            return []

        def memory_size(self, values: Sequence[Any]) -> list[tuple[int, int]]:
            return [(0, 0)] * len(values)

    return [(cls, Written(cls.typestr)) for cls in (_Array, _Number, _Text)]


@cache
def is_storable(dtype: DType) -> bool:
    """Tell whether this TensorStore has a Zarr 2 form for a dtype."""
    if not is_numeric(dtype):
        return False
    place = {"driver": "zarr", "kvstore": "memory://"}
    try:
        tensorstore.open(place, create=True, dtype=native(dtype), shape=[1]).result()
    except (TypeError, ValueError):
        return False
    return True


def strings_file(entries: Sequence[NamedLeaf]) -> str | None:
    """Return the content of `STRINGS`, in which each name is a JSON Pointer, so that `/` nests."""
    texts = {".".join(entry.name): entry for entry in entries if isinstance(entry.value, str)}
    parents = {
        name[:position] for name in texts for position, sign in enumerate(name) if sign == "/"
    }
    odd = [texts[name].path for name in texts if "~" in name or name in parents]
    refuse("orbax", [(path, "is text under a name that Orbax cannot look up") for path in odd])
    tree = nest({tuple(name.split("/")): entry.value for name, entry in texts.items()})
    return json.dumps(tree) if texts else None


def write_leaves(
    source: Source,
    entries: Sequence[NamedLeaf],
    database: Store,
    manifest: Store | None = None,
) -> None:
    """Write the arrays and numbers among some leaves into a database, in bounded memory.

    Its manifest is kept in the folder `manifest`, if one is given.
    """
    shared_resources = zarr.new_context()
    kvstore = {"driver": "ocdbt", "base": database.tensorstore_spec(), **_DATABASE}
    if manifest is not None:
        kvstore["manifest"] = manifest.tensorstore_spec()

    def create(entry: NamedLeaf, chunk: tuple[int, ...]) -> Any:
        spec = spec_of(source, entry)
        description = {
            "driver": "zarr",
            "kvstore": kvstore | {"path": ".".join(entry.name)},
            "metadata": {"shape": spec.shape, "chunks": chunk, "compressor": _COMPRESSOR},
            "store_data_equal_to_fill_value": True,
            "recheck_cached_data": False,
            "recheck_cached_metadata": False,
        }
        return tensorstore.open(
            description, dtype=native(spec.dtype), create=True, context=shared_resources
        )

    def put(target: Any, values: np.ndarray) -> Any:
        values = values.astype(native(values.dtype), copy=False)
        return target.write(values, can_reference_source_data_indefinitely=True)

    numbers = [entry for entry in entries if not isinstance(entry.value, str)]
    for batch in batches(numbers, lambda entry: spec_of(source, entry).nbytes, STREAM_BYTES):
        spec = spec_of(source, batch[0])
        if spec.nbytes > STREAM_BYTES:
            assert batch[0].array is not None
            slabs = list(Grid.of_slabs(spec.shape, spec.dtype.itemsize, STREAM_BYTES))
            opened = create(batch[0], extent(slabs[0])).result()
            for slab in slabs:
                (values,) = source.read([(batch[0].array, slab)])
                put(opened[slices(slab)], values).result()
                context.count_written(values.nbytes)
            continue
        arrays = iter(
            source.read([(entry.array, None) for entry in batch if entry.array is not None])
        )
        targets = _results(create(entry, spec_of(source, entry).shape) for entry in batch)
        _results(
            put(opened, np.asarray(entry.value) if entry.array is None else next(arrays))
            for entry, opened in zip(batch, targets, strict=True)
        )
        context.count_written(sum(spec_of(source, entry).nbytes for entry in batch))


def _results(futures: Iterable[Any]) -> list[Any]:
    """Start operations, and let all end before any failure is raised.

    One that went on would bring back the folder of a failed save after it was removed.
    """
    started: list[Any] = []
    try:
        started.extend(futures)
    finally:
        for future in started:
            future.exception()
    return [future.result() for future in started]
