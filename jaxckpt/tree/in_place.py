"""Put restored values into a template's own NNX modules, Variables and `jax.Ref`s.

One of those may stand at several paths that were saved apart. It can take only one path's values,
and the other paths get new objects.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax

from jaxckpt.tree import nnx, ties
from jaxckpt.tree.outline import Node
from jaxckpt.tree.paths import KeyPath, ancestors
from jaxckpt.tree.rebuild import rebuild_like
from jaxckpt.tree.ties import Choice, Paths


def update_template(
    template: Paths, chosen: Mapping[KeyPath, Choice], values: Sequence[Any]
) -> Any:
    """Give a template's mutable objects their values, and return a tree that holds those objects.

    `values` has what is to stand at each leaf, in order. Other containers are not changed.
    """
    variants = ties.variants_of(template, chosen)
    keepers = _Keepers(template, chosen, variants)
    by_path = dict(zip(template.leaves, values, strict=True))
    by_path |= _update_references(template, chosen, by_path, keepers)
    return rebuild_like(template.root, list(by_path.values()), variants, keepers.variants)


class _Keepers:
    """Decides which of its paths keeps each object.

    Attributes:
        variants: By the `id` of each module and Variable, the variant that it becomes itself.
    """

    def __init__(
        self, template: Paths, chosen: Mapping[KeyPath, Choice], variants: Mapping[Node, Hashable]
    ) -> None:
        self._template, self._variant_of = template, variants.get
        restored = [path for path, one in chosen.items() if one.taken and one.saved_at is not None]
        self._restored = ancestors(restored).union(restored)
        self.variants: dict[int, Hashable] = {}
        objects = {path: node for path, node in template.nodes.items() if node.identity is not None}
        modules = [path for path, node in objects.items() if nnx.is_graph(node.live)]
        variables = [path for path, node in objects.items() if nnx.is_variable(node.live)]
        for paths, rank in (modules, self._module_rank), (variables, self.rank):
            for path in sorted(paths, key=rank):
                self.variants.setdefault(id(objects[path].live), variants.get(objects[path]))

    def _module_rank(self, path: KeyPath) -> tuple[bool, int]:
        """Prefer a path with saved values, and then the outermost, which a script would hold."""
        return path not in self._restored, len(self._template.owners(path))

    def rank(self, path: KeyPath) -> tuple[bool, bool, bool]:
        """Return a key that sorts first the path that is to keep a Variable or a `jax.Ref`."""
        owners = self._template.owners(path)
        is_in_copy = any(self._is_copied(node) for _, node in owners)
        is_outside_modules = not any(nnx.is_graph(node.live) for _, node in owners)
        return is_in_copy, is_outside_modules, path not in self._restored

    def _is_copied(self, node: Node) -> bool:
        variant = self._variant_of(node)
        return self.variants.get(id(node.live), variant) != variant


def _update_references(
    template: Paths,
    chosen: Mapping[KeyPath, Choice],
    values: Mapping[KeyPath, Any],
    keepers: _Keepers,
) -> dict[KeyPath, Any]:
    """Write to the template's `jax.Ref`s, and return what is to stand at each of their paths."""
    paths = [path for path, leaf in template.leaves.items() if isinstance(leaf, jax.Ref)]
    kept: dict[int, tuple[Any, Any]] = {}
    made: dict[Hashable, Any] = {}
    found = {}
    for path in sorted(paths, key=keepers.rank):
        ref, value = template.leaves[path], values[path]
        key = id(ref), id(value), chosen[path].variant
        if key not in made:
            if id(ref) not in kept and _can_hold(ref, value):
                kept[id(ref)], made[key] = (ref, value), ref
            elif value is ref:
                made[key] = jax.new_ref(ref[...])
            else:
                made[key] = jax.new_ref(value) if isinstance(value, jax.Array) else value
        found[path] = made[key]
    # Only now, since a path that was not saved has just copied the value from before.
    for ref, value in kept.values():
        if value is not ref:
            ref[...] = value
    return found


def _can_hold(ref: Any, value: Any) -> bool:
    """A reference cannot move to where `to` has sent its value."""
    if value is ref:
        return True
    return isinstance(value, jax.Array) and value.sharding.is_equivalent_to(ref.sharding, ref.ndim)
