"""Open an Orbax step, or one of its items."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from jaxckpt.containers.folders import files_under, unread_entries
from jaxckpt.containers.json_files import outside, read_bytes, read_json
from jaxckpt.errors import CheckpointError, CorruptError
from jaxckpt.formats.exports import embedded_outline
from jaxckpt.formats.orbax import folders, records
from jaxckpt.formats.orbax.incomplete import refuse_incomplete
from jaxckpt.formats.orbax.trees import read_tree
from jaxckpt.native import manifest
from jaxckpt.native.read import NativeSource
from jaxckpt.sources.base import Facts, Source
from jaxckpt.sources.joined import JoinedSource
from jaxckpt.sources.lazy import TreeSource, unreadable
from jaxckpt.sources.omissions import Omission, may_hold_weights
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores import names
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable
from jaxckpt.tree.foreign import Foreign, SecondTree
from jaxckpt.tree.outline import Child, Node
from jaxckpt.tree.paths import Selection, parse_path
from jaxckpt.tree.wanted import TreeChanges

_NAME = "orbax"
_LARGEST_BYTES = 1 << 20
"""A file of an item that is neither a tree nor JSON comes back as bytes, up to this size."""


def open_folder(folder: Folder) -> Source | None:
    """Open a folder if it is a step or an item that Orbax wrote."""
    items = folders.trees_in(folder)
    refuse_incomplete(folder, items)
    if not items:
        return None
    with parsing(folder):
        if folder not in items:
            return _open_step(folder, items)
        source = _open_tree(folder, folder)
        source = source.with_facts(metadata=records.metadata_of(folder, items, []))
    if folders.is_own_file(folder, folders.EMBEDDED):
        return embedded_outline.applied(source, read_bytes(folder.store.child(folders.EMBEDDED)))
    return source


def _open_step(step: Folder, trees: list[Folder]) -> Source:
    parts = {item.name: _open_item(step, item) for item in trees}
    others = [item for item in folders.items(step) if item not in trees]
    metadata = records.metadata_of(step, trees, others)
    used = [item.name for item in (*trees, *others)]
    left_out = [
        *_left_out_of(parts),
        *map(_omission, others),
        *unread_entries(step, [*used, *folders.OWN_FILES]),
        *map(_absence, folders.absent_items(step)),
    ]
    facts = Facts(format=_NAME, locations=[str(step)], metadata=metadata, left_out=left_out)
    return _StepSource(step, parts, others, facts)


def _left_out_of(parts: Mapping[str, Source]) -> list[Omission]:
    return [omission for part in parts.values() for omission in part.facts.left_out]


class _StepSource(JoinedSource):
    """A step with one pytree gives that tree, and one with several a dict of them.

    Its other items are read when they are asked for by name. Those of JSON are in the metadata too.
    No item holds a file open, so there is nothing to close.

    Args:
        step: The step's folder.
        parts: The items that are open.
        others: The items that are no pytrees.
    """

    def __init__(
        self,
        step: Folder,
        parts: Mapping[str, Source],
        others: Sequence[Folder],
        facts: Facts,
        *,
        always_by_name: bool = False,
    ) -> None:
        super().__init__(parts, facts, always_by_name=always_by_name)
        self._step = step
        self._others = tuple(others)

    def second_reading(self, like: Any, changes: TreeChanges) -> Source | None:
        """Return a dict by the names of items, if an argument or the template names some."""
        asked = _items_asked_for(like, changes)
        wanted = [item for item in self._others if item.name in asked]
        names_the_lone_tree = len(self._names) == 1 and asked == set(self._names)
        if not wanted and not names_the_lone_tree:
            return None
        with parsing(self._step):
            more = {item.name: _open_item(self._step, item) for item in wanted}
        left_out = [omission for omission in self.facts.left_out if omission.name not in asked]
        facts = self.facts.replace(left_out=left_out + _left_out_of(more))
        parts = dict(zip(self._names, self._parts, strict=True)) | more
        return _StepSource(self._step, parts, self._others, facts, always_by_name=True)

    def foreign(self) -> Foreign | None:
        has_opened_others = any(item.name in self._names for item in self._others)
        if has_opened_others or (self._by_name and not self._others):
            return super().foreign()  # This is the second reading, or there is none.
        items = {name: self._renumbered(place) for place, name in enumerate(self._names)}
        optional = {item.name: _as_values(self._step, item) for item in self._others}
        items |= {name: root for name, root in optional.items() if root is not None}
        root = Node("dict", list(items), list(items.values()))
        return Foreign(second=SecondTree(root, optional_items=tuple(optional)))


def _items_asked_for(like: Any, changes: TreeChanges) -> set[Any]:
    """Return the first keys of the paths that a call names."""
    if changes.at is not None:
        return set(parse_path(changes.at)[:1])
    if like is None and changes.select is not None:
        patterns = Selection(changes.select).patterns
        return {pattern.parts[0] for pattern in patterns if pattern.parts}
    return set(like) if isinstance(like, Mapping) else set()


def _as_values(step: Folder, item: Folder) -> Child | None:
    """Return the tree of an item that holds only Python values, as one of JSON does."""
    with contextlib.suppress(CheckpointError), parsing(step), _open_item(step, item) as source:
        return None if source.outline.arrays else source.outline.root
    return None


def _omission(item: Folder) -> Omission:
    reason = f"an item that is no pytree, which at={item.name!r} or a template with that key reads"
    if manifest.NAME in item.entries or any(map(may_hold_weights, item.entries)):
        return Omission(item.name, reason)
    return Omission(item.name, reason, "aside" if item.name == folders.METRICS else "item")


def _absence(name: str) -> Omission:
    """Name an item without a folder, of which nothing proves that it held a part of the state."""
    reason = "an item that has no folder: it was saved empty, or has been deleted"
    return Omission(name, reason, "aside" if name == folders.METRICS else "weights")


def _open_item(step: Folder, item: Folder) -> Source:
    if step.entries[item.name].is_link:
        raise outside(step, item.name)
    if manifest.NAME in item.entries or folders.is_in_our_format(step, item):
        return _open_ours(item)
    if folders.can_be_read_as_tree(item):
        return _open_tree(step, item)
    return _open_files(item)


def _open_ours(item: Folder) -> Source:
    if not item.has_file(manifest.NAME):
        raise CorruptError(
            f"{printable(item)} is damaged: its {manifest.NAME} is missing. Use another copy."
        )
    source = NativeSource(item.store)
    own = [manifest.NAME, folders.COMMITTED, *filter(names.save_of, item.entries)]
    return source.with_facts(left_out=unread_entries(item, own, f"{item.name}/"))


def _open_tree(step: Folder, item: Folder) -> TreeSource:
    tree, stored, left_out, watch = read_tree(item, "" if item is step else item.name)
    # `ArraySave` writes its array as a tree with one leaf, which it calls `checkpoint`.
    if isinstance(tree, dict) and list(tree) == ["checkpoint"]:
        handlers = folders.own_json(step, folders.STEP).get("item_handlers")
        handler = handlers.get(item.name) if isinstance(handlers, dict) else handlers
        tree = tree["checkpoint"] if str(handler).endswith(".ArrayCheckpointHandler") else tree
    return TreeSource(_NAME, item, tree, stored=stored, left_out=left_out, watch=watch)


def _open_files(item: Folder) -> Source:
    """Open an item by its files. A lone file, as Grain and `JsonSave` write, is its value."""
    files = {name: entry for name, entry in files_under(item).items() if "/" not in name}
    parts = {inner.name: _open_item(item, inner) for inner in folders.items(item)}
    for name in sorted(files.keys() - {folders.COMMITTED, folders.STEP}):
        if name in records.JSON_FILES or name.endswith(".json"):
            content = read_json(item.store.child(name))
        elif files[name].size <= _LARGEST_BYTES:
            content = read_bytes(item.store.child(name))
        else:
            content = unreadable("is a large file of a handler that jaxckpt does not know")
        parts[name] = TreeSource(_NAME, item, content, stored=None)
    facts = Facts(format=_NAME, locations=[str(item)], left_out=_left_out_of(parts))
    return JoinedSource(parts, facts)
