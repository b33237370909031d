"""Whose bytes a linked file brings along, beside the pieces for which it is linked.

They may be earlier values of the new checkpoint's own leaves, and never those of a leaf that it
lacks. Each linked file records whose they are, so that the next save in a chain knows too.
It names each leaf by a tag, which is a hash of its path and shape.
"""

from collections import defaultdict
from functools import cached_property

import numpy as np
from xxhash import xxh3_64_digest

from jaxckpt.formats.native.manifest import Manifest
from jaxckpt.tree.outline import Node, Outline, walk
from jaxckpt.tree.paths import KeyPath
from jaxckpt.tree.values import encode_value, pack

_TAG = 8


class Leftovers:
    """Decides which files of a base a new tree may link, in a job of `processes`."""

    def __init__(self, base: Manifest, new: Outline, processes: int) -> None:
        self._base = base
        self._places = base.locate()
        self._new = new
        self._processes = processes

    def of_file(self, number: int, needed: np.ndarray) -> bytes | None:
        """Return the tags of the leaves whose bytes a file holds beside some pieces, joined.

        None means that the new tree lacks one of those, or that nobody knows which they are.
        """
        base = self._base
        file = base.files[number]
        earlier = file.leftovers if file.reused else b""
        if earlier is None:
            return None
        tags = {earlier[start : start + _TAG] for start in range(0, len(earlier), _TAG)}
        files, offsets, _ = self._places
        pieces = np.flatnonzero(files == number)
        # Equal pieces may be stored once, so it is the place that tells whether bytes are needed.
        unneeded = pieces[~np.isin(offsets[pieces], offsets[needed])]
        for array in set(base.table.arrays_of(unneeded).tolist()):
            tags |= self._base_tags[array]
        if tags and not tags <= self._new_tags:
            return None
        return b"".join(sorted(tags))

    @cached_property
    def _base_tags(self) -> dict[int, set[bytes]]:
        return _tags(self._base.outline, self._processes)

    @cached_property
    def _new_tags(self) -> set[bytes]:
        return set().union(*_tags(self._new, self._processes).values())


def _tags(outline: Outline, processes: int) -> dict[int, set[bytes]]:
    """Return a hash of each array's shape with each of its paths.

    An array that has been cut short is another leaf. A process sees only its own value of a
    `PerProcess`, under the key 0, so that key stands for every process that is still in the job.
    """
    found = defaultdict(set)
    per_process: KeyPath | None = None
    for path, child in walk(outline.root):
        if per_process is not None and path[: len(per_process)] != per_process:
            per_process = None
        if isinstance(child, Node) and child.kind == "per_process":
            per_process = path
        elif isinstance(child, int):
            keys = list(path)
            if per_process is not None and keys[len(per_process)] in range(processes):
                keys[len(per_process)] = 0
            described = [encode_value(keys), outline.arrays[child].shape]
            found[child].add(xxh3_64_digest(pack(described)))
    return found
