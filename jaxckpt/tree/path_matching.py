"""Decide which saved leaf each leaf of a template gets, by their paths alone.

A leaf usually gets the saved one at the same path. Failing that, it may get one at an "alias": a
path that is spelled in another way and means the same, as `dense.kernel` does for
`dense/kernel/value`. The outcome for each leaf is a `Choice`.
"""

import re
from collections.abc import Callable
from typing import Any

from jaxckpt.tree import rearrange, ties
from jaxckpt.tree.class_changes import changed_nodes, is_variable
from jaxckpt.tree.paths import KeyPath, is_below, key_text, split_names
from jaxckpt.tree.ties import Choice, Paths
from jaxckpt.tree.wanted import Choices, Fittable


def choose(
    template: Paths,
    saved: Paths,
    choices: Choices,
    stored: Fittable,
    by_name: Callable[[KeyPath], KeyPath],
) -> tuple[dict[KeyPath, Choice], list[KeyPath]]:
    """Return what each leaf of the template gets, and the selected saved leaves that none gets.

    `by_name` turns a path into the one that the patterns of `select` are matched with. It is
    `Aligned.by_name`.
    """
    # Many formats store every key as text, and the new paths of a `rename` are typed as text.
    by_text = not stored.keeps_key_types or choices.rename is not None
    aliases = _aliases(template, saved, by_text)
    saved_paths = {
        path: path if path in saved.leaves else aliases.get(path) for path in template.leaves
    }
    for path in _in_other_classes(template, saved, choices, stored.separator):
        saved_paths[path] = None
    used = set(saved_paths.values())
    extra = [
        path
        for path, leaf in saved.leaves.items()
        if path not in used and not stored.is_spare(leaf)
    ]

    selection = choices.selection(stored.separator)
    if selection is None:
        chosen = {path: Choice(saved_at, True) for path, saved_at in saved_paths.items()}
    else:
        all_paths = [*saved.nodes, *saved.leaves, *template.nodes, *template.leaves]
        spellings = [by_name(path) for path in all_paths]
        if stored.separator:
            spellings += [split_names(path, [stored.separator]) for path in spellings]
        rearrange.check_patterns(selection, spellings)
        extra = [path for path in extra if by_name(path) in selection]
        chosen = {
            path: Choice(saved_at, selection.takes([by_name(path), by_name(saved_at or path)]))
            for path, saved_at in saved_paths.items()
        }
    return ties.follow(template, saved, chosen, extra, stored.same_values)


def _in_other_classes(
    template: Paths, saved: Paths, choices: Choices, separator: str | None
) -> list[KeyPath]:
    """Return the template's leaves that must not get the saved leaf at their path.

    They lie in a node whose class has changed, where `allow_missing` or `allow_extra` would hide
    the change. Suppose that `clip` is put in front of an Optax chain. Every state moves along by
    one, and Adam's `count` would get the value that was saved for a schedule's.
    """
    may_be_missing = choices.allowed("allow_missing", separator)
    may_be_extra = choices.allowed("allow_extra", separator)
    if not (may_be_missing or may_be_extra):
        return []

    def is_allowed(path: KeyPath) -> bool:
        return path in may_be_missing or path in may_be_extra

    changed = {path for path in changed_nodes(template, saved) if is_allowed(path)}
    return [path for path in template.leaves if is_below(path, changed) and is_allowed(path)]


def _aliases(template: Paths, saved: Paths, by_text: bool) -> dict[KeyPath, KeyPath]:
    """Return the saved path for each leftover path of the template that has exactly one alias.

    An NNX Variable or a linen box stands for its array, so `w/value` means `w`. With `by_text`,
    paths that only read the same are paired too, and a saved name may end in `.value`.
    """
    unsaved = template.leaves.keys() - saved.leaves.keys()
    unwanted = saved.leaves.keys() - template.leaves.keys()
    if not unsaved or not unwanted:
        return {}
    boxes = {
        path for tree in (saved, template) for path, node in tree.nodes.items() if is_variable(node)
    }
    template_groups = _by_meaning(unsaved, boxes, by_text=by_text, may_end_in_value=False)
    saved_groups = _by_meaning(unwanted, boxes, by_text=by_text, may_end_in_value=True)
    aliases = {}
    for meaning, template_paths in template_groups.items():
        saved_paths = saved_groups.get(meaning, [])
        if len(template_paths) == len(saved_paths) == 1:
            aliases[template_paths[0]] = saved_paths[0]
    return aliases


def _by_meaning(
    paths: set[KeyPath], boxes: set[KeyPath], *, by_text: bool, may_end_in_value: bool
) -> dict[Any, list[KeyPath]]:
    """Group paths by what they may mean. One path can have two meanings, with and without a box."""
    groups: dict[Any, list[KeyPath]] = {}
    for path in paths:
        unboxed = path[:-1] if path[:-1] in boxes else path
        if not by_text:
            groups.setdefault(unboxed, []).append(path)
            continue
        text = re.sub("/+", ".", ".".join(map(key_text, unboxed)))
        groups.setdefault(text, []).append(path)
        if unboxed != path:
            groups.setdefault(f"{text}.{key_text(path[-1])}", []).append(path)
        elif may_end_in_value and text.endswith(".value"):
            groups.setdefault(text.removesuffix(".value"), []).append(path)
    return groups
