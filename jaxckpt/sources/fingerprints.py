"""On many hosts, check that all save the same state, and name where they differ if not."""

import dataclasses
from typing import Any, NoReturn

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from jaxckpt.errors import MismatchError
from jaxckpt.runtime import context
from jaxckpt.sources.base import Source
from jaxckpt.sources.padding import with_zero_padding
from jaxckpt.stores.buffers import as_bytes
from jaxckpt.text import printable, some
from jaxckpt.tree.encoding import encode_dtype, encode_value, pack
from jaxckpt.tree.outline import Child, Node, Value, fold, walk, with_children
from jaxckpt.tree.paths import label

_WRAP_IT = "Wrap what is meant to differ in jaxckpt.PerProcess."


def sort_key(key: Any) -> bytes:
    """Return what puts keys or paths of any types in the same order on every process."""
    return pack(encode_value(key))


def fingerprints(source: Source) -> dict[str, bytes]:
    """Return a hash of each node and leaf that must be the same on every process, by its path."""
    arrays = [_array_fingerprint(source, number) for number in range(source.shared)]
    common = fold(source.outline.root, lambda leaf: leaf, _common_part)
    by_name = {}
    for position, (path, child) in enumerate(walk(common)):
        if isinstance(child, Node):
            keys = encode_value(list(child.keys))
            data = pack([child.kind, child.name, child.static, keys, child.attributes])
        elif isinstance(child, Value):
            data = pack(child.data)
        else:
            data = pack([child, arrays[child]])
        name = printable(label(path))
        if name in by_name:  # The keys 0 and "0" read the same.
            name = f"{name} ({position})"
        by_name[name] = xxh3_128_digest(data)
    return by_name


def _common_part(node: Node, children: list[Child]) -> Node:
    """Return a node without what may differ: the order of a dict, or a `PerProcess`'s value."""
    if node.kind == "per_process":
        return Node(node.kind, (), [])
    if node.kind not in ("dict", "defaultdict"):
        return with_children(node, children)
    items = sorted(zip(node.keys, children, strict=True), key=lambda item: sort_key(item[0]))
    keys = [key for key, _ in items]
    return dataclasses.replace(node, keys=keys, children=[child for _, child in items])


def _array_fingerprint(source: Source, number: int) -> bytes:
    """Hash an array's form, and its values too if each process has a copy of its own."""
    spec = source.outline.arrays[number]
    digest = xxh3_128(pack([spec.shape, encode_dtype(spec.dtype), spec.kind, spec.weak, spec.prng]))
    if spec.layout is not None:
        mesh = spec.layout.mesh
        mesh_hash = None if mesh is None else hash(mesh.shape + mesh.devices)
        digest.update(pack([spec.layout.spec, mesh_hash]))
    recipe = source.recipe(number)
    if recipe is not None:
        digest.update(recipe)
    elif spec.nbytes and not source.is_global(number):
        for part in source.stream(number):
            digest.update(as_bytes(with_zero_padding(np.ascontiguousarray(part))).data)
    return digest.digest()


def find_odd_process(own: dict[str, bytes]) -> int | None:
    """Begin a round. On process 0, return the first process with other `fingerprints`, if any."""
    digests = context.meeting().gather(xxh3_128_digest(pack(own)))
    if digests is None:
        return None
    return next((process for process, digest in enumerate(digests) if digest != digests[0]), None)


def require_same(own: dict[str, bytes], cure: str = _WRAP_IT, told: Any = None) -> Any:
    """Raise unless all have the same `fingerprints`, and return what process 0 has `told`."""
    odd_process, told = context.meeting().broadcast([find_odd_process(own), told])
    if odd_process is not None:
        refuse_differences(own, odd_process, cure)
    return told


def refuse_differences(own: dict[str, bytes], odd: int, cure: str = _WRAP_IT) -> NoReturn:
    """Raise, on every process, the error that names where one's state differs from process 0's."""
    meeting = context.meeting()
    received = meeting.gather(own if meeting.index in (0, odd) else None)
    if received is None:
        meeting.broadcast(None)  # No verdict comes. This wait ends with the error of process 0.
        raise AssertionError("process 0 has found no difference")
    first, other = received[0], received[odd]
    differing = [name for name in first | other if first.get(name) != other.get(name)]
    raise MismatchError(
        f"Process {odd} and process 0 hold different values at {some(differing)}. {cure}",
        leaves=tuple("" if name == label(()) else name for name in differing),
    )
