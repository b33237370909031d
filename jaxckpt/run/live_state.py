"""Read and replace the leaves of a user's state by path, and keep its NNX objects the same objects.

`jax.tree.map` would not do. It makes new modules, and parts a Variable that two of them share.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

from jaxckpt.tree import whole_parts
from jaxckpt.tree.describe import describe
from jaxckpt.tree.outline import Value
from jaxckpt.tree.path_matching import LeafChoice, Paths
from jaxckpt.tree.paths import KeyPath
from jaxckpt.tree.rebuild import update_template

Leaves = dict[KeyPath, Any]


def paths_of(state: Any) -> Paths:
    """Take a state apart. Its leaves are its own objects, and an `Opaque` is a single leaf."""
    described = describe(state, "template")
    paths = Paths(described.root)
    if "registered" in paths.kinds:
        paths, _ = whole_parts.with_whole_parts_as_leaves(paths, paths)
    paths.leaves = {
        path: leaf.data if isinstance(leaf, Value) else described.arrays[leaf]
        for path, leaf in paths.leaves.items()
    }
    return paths


def with_leaves(state: Paths, new_leaves: Mapping[KeyPath, Any]) -> Any:
    """Return a state with some other leaves. As in a resume, its NNX objects take them in place.

    A Variable that stands at several paths comes apart if those get different objects.
    """
    leaves = {**state.leaves, **new_leaves}
    variants_by_slot: dict[Hashable, dict[int, int]] = defaultdict(dict)
    chosen = {}
    for path, leaf in leaves.items():
        variants = variants_by_slot[state.slot(path) or path]
        variant = variants.setdefault(id(leaf), len(variants))
        chosen[path] = LeafChoice(path, taken=path in new_leaves, variant=variant)
    return update_template(state, chosen, list(leaves.values()))
