"""Put restored values into a template's own NNX modules, Variables and `jax.Ref`s.

One of those objects may stand at several paths whose saved values differ. It can take the values of
only one path, which is said to "keep" it. The other paths get copies. `ties.py` explains the
"variants" into which such an object comes apart.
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
        self._template = template
        self._node_variants = variants
        restored = [path for path, choice in chosen.items() if choice.is_restored]
        self._restored = ancestors(restored).union(restored)
        self.variants: dict[int, Hashable] = {}

        objects = {path: node for path, node in template.nodes.items() if node.identity is not None}
        modules = [path for path, node in objects.items() if nnx.is_graph(node.live)]
        variables = [path for path, node in objects.items() if nnx.is_variable(node.live)]
        # Modules come first, since the rank of a Variable depends on which of them are copied.
        for path in sorted(modules, key=self._module_rank):
            self._keep_if_first(objects[path])
        for path in sorted(variables, key=self.rank):
            self._keep_if_first(objects[path])

    def _keep_if_first(self, node: Node) -> None:
        self.variants.setdefault(id(node.live), self._node_variants.get(node))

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
        """Tell whether another path has already been chosen to keep the object at a node."""
        variant = self._node_variants.get(node)
        return self.variants.get(id(node.live), variant) != variant


def _update_references(
    template: Paths,
    chosen: Mapping[KeyPath, Choice],
    values: Mapping[KeyPath, Any],
    keepers: _Keepers,
) -> dict[KeyPath, Any]:
    """Write to the template's `jax.Ref`s, and return what is to stand at each of their paths."""
    paths = [path for path, leaf in template.leaves.items() if isinstance(leaf, jax.Ref)]
    writes: dict[int, tuple[Any, Any]] = {}  # A reference and its new value, by its `id`.
    # Paths that share a reference, and get the same value, share the result too.
    results: dict[Hashable, Any] = {}
    by_path = {}
    for path in sorted(paths, key=keepers.rank):
        ref = template.leaves[path]
        value = values[path]
        key = (id(ref), id(value), chosen[path].variant)
        if key not in results:
            if id(ref) not in writes and _can_hold(ref, value):
                writes[id(ref)] = (ref, value)
                results[key] = ref
            elif value is ref:  # Nothing is restored at this path, and another keeps the reference.
                results[key] = jax.new_ref(ref[...])
            elif isinstance(value, jax.Array):
                results[key] = jax.new_ref(value)
            else:
                results[key] = value
        by_path[path] = results[key]
    # The writes come last, since the loop above may need to copy a reference's old value.
    for ref, value in writes.values():
        if value is not ref:
            ref[...] = value
    return by_path


def _can_hold(ref: Any, value: Any) -> bool:
    """Tell whether a reference can take a value. It cannot if `to` has put that elsewhere."""
    if value is ref:
        return True
    return isinstance(value, jax.Array) and value.sharding.is_equivalent_to(ref.sharding, ref.ndim)
