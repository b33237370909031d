"""Match saved leaves to those of a template, strictly, and list every one that differs."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt.text import some, titled_text
from jaxckpt.tree import functions, per_process, settings, ties, whole_parts
from jaxckpt.tree.child_order import Aligned, align
from jaxckpt.tree.class_changes import changed_nodes, holding_any, is_other_class
from jaxckpt.tree.describe import describe
from jaxckpt.tree.in_place import update_template
from jaxckpt.tree.leaf_matching import MisfitError, fit_array, fit_value, kind_of
from jaxckpt.tree.misfits import Misfit, nothing_matches, refusal
from jaxckpt.tree.opaque import Opaque, Stateful
from jaxckpt.tree.outline import Child, Value
from jaxckpt.tree.path_matching import choose
from jaxckpt.tree.paths import KeyPath, Selection, ancestors, is_below, label
from jaxckpt.tree.per_process import Reader
from jaxckpt.tree.rebuild import rebuild_like
from jaxckpt.tree.settings import Difference
from jaxckpt.tree.ties import Choice, Paths
from jaxckpt.tree.values import decode_value
from jaxckpt.tree.wanted import Choices, Fit, Fittable
from jaxckpt.tree.whole_parts import WholePart


def match(root: Child, like: Any, choices: Choices, stored: Fittable, reader: Reader | None) -> Fit:
    """Fit a saved tree to a template, or raise a `MismatchError` that names each misfit."""
    described = describe(like, "template")
    template = Paths(described.root)
    aligned = align(template, Paths(root))
    whole = aligned.saved
    template, saved = whole_parts.as_leaves(template, whole)
    template.leaves = {
        path: leaf.data if isinstance(leaf, Value) else described.arrays[leaf]
        for path, leaf in template.leaves.items()
    }
    warnings = []
    if reader is not None and (unusable := per_process.find_unusable(template, whole, choices)):
        warnings.append(per_process.pass_over(unusable, template, saved, choices, reader))
    chosen, extra = choose(template, saved, choices, stored, aligned.by_name)
    matcher = _Matcher(template, saved, stored, choices)
    found = [matcher.leaf(path, choice) for path, choice in chosen.items()]
    for path in extra:
        matcher.extra(path)
    matcher.compare_settings(chosen, choices.selection(stored.separator), aligned)
    matcher.refuse_doubts(chosen, aligned.doubts)
    if matcher.misfits:
        matcher.add_lookalikes(chosen)
        # The advice for a leaf of another form is a `select`.
        misfits = [
            one._replace(path=aligned.by_name(one.path)) if one.kind == "form" else one
            for one in matcher.misfits
        ]
        fitting = matcher.fitting(chosen)
        fitting += map(aligned.by_name, list(fitting) if aligned.names else ())
        raise refusal(misfits, fitting, len(chosen) + len(extra), choices)
    if (matcher.missing or matcher.unread) and not matcher.fitting(chosen):
        raise nothing_matches(list(template.leaves), list(saved.leaves))
    states: list[tuple[KeyPath, Any, Any]] = []
    has_references = jax.Ref in map(type, described.arrays)

    def by_leaf(values: Sequence[Any], states: list[tuple[KeyPath, Any, Any]]) -> list[Any]:
        remaining = iter(values)
        return [
            one.build(remaining, states) if type(one) is WholePart else next(remaining)
            for one in found
        ]

    def build(values: Sequence[Any]) -> Any:
        values = by_leaf(values, states)
        if has_references:
            values = _with_references(values, template, chosen)
        return rebuild_like(template.root, values, ties.variants_of(template, chosen))

    def build_in_place(values: Sequence[Any]) -> Any:
        return update_template(template, chosen, by_leaf(values, []))

    flat = found
    if WholePart in map(type, found):
        flat = [leaf for one in found for leaf in (one.leaves if type(one) is WholePart else [one])]
    warnings += matcher.warnings()
    outcome = warnings, template.leaves, found, matcher.missing, matcher.unread, states
    is_mutable = template.has_owners or has_references
    return Fit(template.root, flat, build, *outcome, build_in_place if is_mutable else None)


class _Matcher:
    """Fits one leaf after another, and collects what does not fit or earns a warning.

    Attributes:
        missing: The leaves of the template that `allow_missing` lets pass.
        unread: The saved leaves that `allow_extra` lets pass.
    """

    def __init__(self, template: Paths, saved: Paths, stored: Fittable, choices: Choices) -> None:
        self._template, self._saved, self._choices = template, saved, choices
        self._specs = stored.outline.arrays
        self._may_be_missing = choices.allowed("allow_missing", stored.separator)
        self._may_be_extra = choices.allowed("allow_extra", stored.separator)
        self.missing: list[KeyPath] = []
        self.unread: list[KeyPath] = []
        self._floating = choices.floating_dtype()
        self.misfits: list[Misfit] = []
        self._unsaved: list[KeyPath] = []
        self._unwanted: list[KeyPath] = []
        self._settings: list[tuple[str, str]] = []

    def leaf(self, path: KeyPath, choice: Choice) -> Any:
        """Return what is to stand at a leaf of the template: a `Wanted`, or a finished value."""
        leaf = self._template.leaves[path]
        stored = None if choice.saved_at is None else self._saved.leaves[choice.saved_at]
        try:
            if not choice.taken:
                if isinstance(leaf, jax.ShapeDtypeStruct):
                    text = "left out by select, but the template has no value for it"
                    self.misfits.append(Misfit(path, text, "unselected"))
                return leaf
            if type(stored) is int:
                follows = self._choices.follows_template
                return fit_array(path, stored, self._specs[stored], leaf, self._floating, follows)
            if stored is not None and callable(leaf):
                self._compare_code(path, stored, leaf)
            if stored is None or not stored.is_whole:
                return fit_value(path, stored, leaf)
            if type(leaf) not in (Opaque, Stateful):
                raise MisfitError(f"saved Opaque or Stateful, wanted {kind_of(leaf)}")
            return WholePart(path, stored.data, leaf, self._specs)
        except MisfitError as problem:
            self._note(path, leaf, stored, problem)
        return leaf

    def _compare_code(self, path: KeyPath, stored: Value, leaf: Any) -> None:
        if stored.is_function or (isinstance(leaf, type) and not stored.is_whole):
            saved = decode_value(stored.data)
            names = functions.name_of(saved) if callable(saved) else "", functions.name_of(leaf)
            if functions.is_other_code(*names, held_as=path[-1:]):
                self._settings.append((label(path), _both("it is", *names)))

    def _note(self, path: KeyPath, leaf: Any, stored: Any, problem: MisfitError) -> None:
        abstract = isinstance(leaf, jax.ShapeDtypeStruct)
        if stored is not None:
            kind: Any = "dtype" if problem.cured_by_cast else "form"
            self.misfits.append(Misfit(path, str(problem), kind, abstract))
        elif path in self._may_be_missing:
            self.missing.append(path)
        # NNX's own state, and so a checkpoint that was made from it, has none of these.
        elif self._template.is_loose_in_graph(path) and not _is_whole_array(leaf):
            self._unsaved.append(path)
        else:
            self.misfits.append(Misfit(path, str(problem), "missing", abstract, kind_of(leaf)))

    def extra(self, path: KeyPath) -> None:
        """Account for a saved leaf that the template lacks."""
        stored = self._saved.leaves[path]
        if isinstance(stored, Value) and stored.is_function:
            return
        is_number = isinstance(stored, Value) or self._specs[stored].kind == "scalar"
        is_whole = isinstance(stored, Value) and stored.is_whole
        if path in self._may_be_extra:
            self.unread.append(path)
        elif self._saved.is_loose_in_graph(path) and is_number and not is_whole:
            self._unwanted.append(path)
        else:
            self.misfits.append(self._as_extra(path))

    def _as_extra(self, path: KeyPath) -> Misfit:
        stored = self._saved.leaves[path]
        if not isinstance(stored, Value):
            form = kind_of(self._specs[stored].abstract())
        else:
            form = "Opaque" if stored.is_whole else kind_of(decode_value(stored.data))
        return Misfit(path, f"saved {form}, not in the template", "extra", form=form)

    def fitting(self, chosen: dict[KeyPath, Choice]) -> list[KeyPath]:
        """Return the leaves of the template that get a saved value."""
        wrong = {one.path for one in self.misfits}
        return [
            path
            for path, (saved_at, taken, _) in chosen.items()
            if taken and saved_at is not None and path not in wrong
            if not getattr(self._saved.leaves[saved_at], "is_function", False)
        ]

    def add_lookalikes(self, chosen: dict[KeyPath, Choice]) -> None:
        """Count as misfits the leaves that fit by chance, in a namedtuple that has become another.

        Advice that spared them would hand one state's `count` to the next.
        """
        changed = changed_nodes(self._template, self._saved)
        tuples = [path for path in changed if isinstance(self._template.nodes[path].live, tuple)]
        tops = holding_any(tuples, (one.path for one in self.misfits))
        for path in self.fitting(chosen):
            if is_below(path, tops) and (saved_at := chosen[path].saved_at) is not None:
                form = kind_of(self._template.leaves[path])
                text = f"saved in another class, wanted {form}"
                self.misfits += [Misfit(path, text, "missing", form=form), self._as_extra(saved_at)]

    def refuse_doubts(self, chosen: dict[KeyPath, Choice], doubts: dict[KeyPath, str]) -> None:
        """Refuse to restore anything into a node whose children cannot be told apart."""
        if not doubts:
            return
        taken = [path for path, one in chosen.items() if one.taken and one.saved_at is not None]
        tops = ancestors(taken).intersection(doubts)
        # Advice on their leaves would go by positions, which mean nothing here.
        self.misfits = [one for one in self.misfits if not is_below(one.path, tops)]
        self.misfits += [Misfit(path, doubts[path], "order") for path in doubts if path in tops]

    def compare_settings(
        self, chosen: dict[KeyPath, Choice], selection: Selection | None, aligned: Aligned
    ) -> None:
        """Compare the classes and static data of the nodes from which something is restored.

        A node that is restored in part is meant to differ, as in its number of classes.
        """
        own, saved = self._template.nodes, self._saved.nodes
        paths = [path for path in own if own[path].name and path in saved]
        partial: set[KeyPath] = set()
        if paths and (self.missing or self.unread):
            partial = ancestors([*self.missing, *self.unread])
            touched = ancestors(self.fitting(chosen))
            paths = [path for path in paths if path in touched or path not in partial]
        if paths and selection is not None:
            taken = [path for path, choice in chosen.items() if choice.taken]
            touched = ancestors(taken)
            paths = [path for path in paths if path in touched or path in selection]
            unread = [path for path in self._saved.leaves if path not in selection]
            partial |= ancestors({*chosen, *unread}.difference(taken))
        found: list[tuple[KeyPath, Difference]] = []
        for path in paths:
            theirs, ours = saved[path], own[path]
            if is_other_class(theirs, ours):
                text = _both("its class is", theirs.name, ours.name)
                found.append((path, Difference(text, False)))
            differences = settings.differences(theirs, ours, renumbered=path in aligned.renumbered)
            found += [(path, one) for one in differences]
        # A new label is only a name. One that the checkpoint has elsewhere is another's value.
        displaced = {one.labels[0] for _, one in found if one.labels}
        for path, one in found:
            if one.changes_values or (one.labels and one.labels[1] in displaced):
                self.misfits.append(Misfit(path, one.text, "static"))
            elif path not in partial:
                self._settings.append((label(path), one.text))

    def warnings(self) -> list[str]:
        """Return what the user must hear of, though the restore goes on."""
        found = []
        if self._unsaved:
            found.append(
                f"The checkpoint has no value for {some(list(map(label, self._unsaved)))}, so the "
                "template's stays."
            )
        if self._unwanted:
            found.append(
                f"The template has no place for {some(list(map(label, self._unwanted)))}, which "
                "the checkpoint holds. A restore without a template gives every value."
            )
        if self._settings:
            title = "The template's static data differs from the saved, and is what you get"
            found.append(titled_text(title, self._settings, 20))
        return found


def _both(what: str, saved: str, own: str) -> str:
    first, second = functions.shown(saved), functions.shown(own)
    return f"{what} {first} in the checkpoint, and {second} in the template"


def _is_whole_array(leaf: Any) -> bool:
    return isinstance(
        leaf, jax.Array | np.ndarray | jax.Ref | jax.ShapeDtypeStruct | Opaque | Stateful
    )


def _with_references(
    values: Sequence[Any], template: Paths, chosen: dict[KeyPath, Choice]
) -> list[Any]:
    """Put each restored array in a new `jax.Ref` where the template has one."""
    made: dict[tuple[int, int, int], Any] = {}
    found = []
    for value, leaf, choice in zip(values, template.leaves.values(), chosen.values(), strict=True):
        if isinstance(leaf, jax.Ref) and isinstance(value, jax.Array):
            if (key := (id(leaf), id(value), choice.variant)) not in made:
                made[key] = jax.new_ref(value)
            value = made[key]
        found.append(value)
    return found
