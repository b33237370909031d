"""Decide which saved leaf each leaf of a template gets, by their paths alone."""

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
    """Return what each leaf of the template gets, and the selected saved leaves that none does.

    `by_name` spells a path as `select` does.
    """
    aliases = _aliases(template, saved, not stored.keeps_key_types or choices.rename is not None)
    saved_paths = {
        path: path if path in saved.leaves else aliases.get(path) for path in template.leaves
    }
    saved_paths |= dict.fromkeys(_in_other_classes(template, saved, choices, stored.separator))
    used = set(saved_paths.values())
    extra = [p for p, leaf in saved.leaves.items() if p not in used and not stored.is_spare(leaf)]
    if (selection := choices.selection(stored.separator)) is None:
        chosen = {path: Choice(saved_at, True) for path, saved_at in saved_paths.items()}
    else:
        paths = [by_name(p) for tree in (saved, template) for p in (*tree.nodes, *tree.leaves)]
        levels = [split_names(p, [stored.separator]) for p in paths] if stored.separator else []
        rearrange.check_patterns(selection, paths + levels)
        extra = [path for path in extra if by_name(path) in selection]
        chosen = {
            path: Choice(saved_at, selection.takes([by_name(path), by_name(saved_at or path)]))
            for path, saved_at in saved_paths.items()
        }
    return ties.follow(template, saved, chosen, extra, stored.same_values)


def _in_other_classes(
    template: Paths, saved: Paths, choices: Choices, separator: str | None
) -> list[KeyPath]:
    """Return the leaves that match nothing, since under an `allow_` pattern their class differs.

    Else a `clip` that is put in front of an Optax chain would give Adam a schedule's `count`.
    """
    missing = choices.allowed("allow_missing", separator)
    extra = choices.allowed("allow_extra", separator)
    if not (missing or extra):
        return []
    tops = {path for path in changed_nodes(template, saved) if path in missing or path in extra}
    return [p for p in template.leaves if is_below(p, tops) and (p in missing or p in extra)]


def _aliases(template: Paths, saved: Paths, loose: bool) -> dict[KeyPath, KeyPath]:
    """Pair the paths that are left over on each side and mean the same, where that is unique.

    An NNX Variable or a linen box stands for its array. With `loose`, paths that only read the
    same are paired too, and a saved name may end in the `.value` of a Variable.
    """
    wanted, held = template.leaves.keys(), saved.leaves.keys()
    unsaved, unwanted = wanted - held, held - wanted
    if not unsaved or not unwanted:
        return {}
    boxes = {
        path for tree in (saved, template) for path, node in tree.nodes.items() if is_variable(node)
    }

    def grouped(paths: set[KeyPath], may_be_boxed: bool) -> dict[Any, list[KeyPath]]:
        groups: dict[Any, list[KeyPath]] = {}
        for path in paths:
            bare = path[:-1] if path[:-1] in boxes else path
            meaning = re.sub("/+", ".", ".".join(map(key_text, bare))) if loose else bare
            groups.setdefault(meaning, []).append(path)
            if loose and bare != path:
                groups.setdefault(f"{meaning}.{key_text(path[-1])}", []).append(path)
            elif loose and may_be_boxed and str(meaning).endswith(".value"):
                groups.setdefault(str(meaning).removesuffix(".value"), []).append(path)
        return groups

    ours, theirs = grouped(unsaved, False), grouped(unwanted, True)
    pairs = ((paths, theirs.get(meaning, [])) for meaning, paths in ours.items())
    return {a[0]: b[0] for a, b in pairs if len(a) == len(b) == 1}
