"""Match saved leaves to those of a template, strictly, and list every one that differs.

The template is the pytree that the caller passed as `like`. `match` first decides by their paths
which saved leaf each of its leaves gets (`path_matching.py`), and then whether the two agree in
type, shape and dtype (`leaf_matching.py`). Whatever does not is a "misfit". All the misfits are
collected, so that one error can list them and give advice that cures them all
(`mismatch_errors.py`).
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxckpt.text import some, titled_text
from jaxckpt.tree import functions, path_matching, per_process, settings, whole_parts
from jaxckpt.tree.child_order import Aligned, align
from jaxckpt.tree.describe import Described, describe
from jaxckpt.tree.encoding import decode_value
from jaxckpt.tree.leaf_matching import (
    MisfitError,
    fit_array,
    fit_value,
    has_other_rank,
    kind_of,
    other_lengths,
    resize_to_advise,
)
from jaxckpt.tree.mismatch_errors import Misfit, nothing_matches, refusal
from jaxckpt.tree.opaque import Opaque, Stateful
from jaxckpt.tree.outline import Child, Node, Value
from jaxckpt.tree.path_matching import (
    LeafChoice,
    Paths,
    changed_nodes,
    choose,
    holding_any,
    is_other_class,
)
from jaxckpt.tree.paths import KeyPath, Selection, ancestors, is_below, label
from jaxckpt.tree.per_process import Reader
from jaxckpt.tree.rebuild import rebuild_like, update_template
from jaxckpt.tree.record import Unread
from jaxckpt.tree.settings import Difference
from jaxckpt.tree.wanted import Fit, Fittable, TreeChanges, Wanted
from jaxckpt.tree.whole_parts import WholePart


def match(
    root: Child, like: Any, changes: TreeChanges, stored: Fittable, reader: Reader | None
) -> Fit:
    """Fit a saved tree to a template, or raise a `MismatchError` that names each misfit.

    Args:
        root: The saved tree, after `at` and `rename`.
        like: The template.
        changes: The other arguments of the restore.
        stored: The checkpoint, which knows the arrays to which `root` refers.
        reader: The process that restores. None keeps every process's value of a `PerProcess`.
    """
    described = describe(like, "template")
    template = Paths(described.root)
    saved = Paths(root)

    # Three kinds of node need work before paths can be compared. A plain tree has none of them.
    if template.has_classes:
        aligned = align(template, saved)
    else:
        aligned = Aligned(saved, renumbered=set(), doubts={}, names={})
    saved = aligned.saved
    if described.has_stateful_leaves or "registered" in template.kinds | saved.kinds:
        template, saved = whole_parts.with_whole_parts_as_leaves(template, saved)
    template.leaves = _live_leaves(template, described)
    warnings = []
    if reader is not None and "per_process" in aligned.saved.kinds:
        # `aligned.saved` still shows a `PerProcess` that lies inside an `Opaque`.
        unusable = per_process.find_unusable(template, aligned.saved, changes)
        if unusable:
            warnings.append(per_process.pass_over(unusable, template, saved, changes, reader))

    chosen, extra = choose(template, saved, changes, stored, aligned.by_name)
    resizable = _resizable(
        chosen, changes.allowed("allow_resize", stored.separator), aligned.by_name
    )
    matcher = _Matcher(template, saved, stored, changes, resizable)
    fitted = [matcher.fit_leaf(path, choice) for path, choice in chosen.items()]
    for path in extra:
        matcher.note_extra(path)
    matcher.compare_settings(chosen, changes.selection(stored.separator), aligned)
    matcher.refuse_unknown_orders(chosen, aligned.doubts)
    if matcher.misfits:
        raise matcher.error(chosen, aligned, leaf_count=len(chosen) + len(extra))
    if (matcher.missing or matcher.unread) and not matcher.fitting(chosen):
        raise nothing_matches(list(template.leaves), list(saved.leaves))

    has_references = jax.Ref in map(type, described.arrays)
    is_mutable = template.has_owners or has_references
    builder = _ResultBuilder(template, chosen, fitted, has_references)
    return Fit(
        root=template.root,
        leaves=_with_whole_parts_expanded(fitted),
        build=builder.build,
        warnings=warnings + matcher.warnings(),
        template=template.leaves,
        successors=fitted,
        missing=matcher.missing,
        extra=matcher.unread,
        states=builder.states,
        build_in_place=builder.build_in_place if is_mutable else None,
        resizable=resizable,
    )


def _resizable(
    chosen: dict[KeyPath, LeafChoice],
    allowed: Container[KeyPath],
    by_name: Callable[[KeyPath], KeyPath],
) -> set[KeyPath]:
    """Return the template's leaves that `allow_resize` covers.

    Tied paths get one saved leaf, and stay one array. So to name any of them is to name all.
    """
    if not isinstance(allowed, Selection):
        return set()
    named = {
        choice.saved_at
        for path, choice in chosen.items()
        if choice.saved_at is not None and allowed.takes([by_name(path), by_name(choice.saved_at)])
    }
    return {path for path, choice in chosen.items() if choice.saved_at in named}


def _live_leaves(template: Paths, described: Described) -> dict[KeyPath, Any]:
    """Return the template's own objects by path, in place of `Value`s and numbers of arrays."""
    return {
        path: leaf.data if isinstance(leaf, Value) else described.arrays[leaf]
        for path, leaf in template.leaves.items()
    }


def _with_whole_parts_expanded(fitted: list[Any]) -> list[Any]:
    """Return the fitted leaves with the leaves of each `WholePart` in its place."""
    if WholePart not in map(type, fitted):
        return fitted
    expanded = []
    for leaf in fitted:
        if type(leaf) is WholePart:
            expanded += leaf.leaves
        else:
            expanded.append(leaf)
    return expanded


class _ResultBuilder:
    """Puts the restored pytree together, once its arrays have been read.

    Both ways to build take a value for each of `Fit.leaves`, in order.

    Attributes:
        states: After `build`, each `Stateful` of the template with its path and its saved state.
    """

    def __init__(
        self,
        template: Paths,
        chosen: dict[KeyPath, LeafChoice],
        fitted: list[Any],
        has_references: bool,
    ) -> None:
        self._template = template
        self._chosen = chosen
        self._fitted = fitted
        self._has_references = has_references
        self.states: list[tuple[KeyPath, Any, Any]] = []

    def build(self, values: Sequence[Any]) -> Any:
        """Return a copy of the template that holds the values."""
        values = self._for_template_leaves(values, self.states)
        if self._has_references:
            values = _with_references(values, self._template, self._chosen)
        variants = path_matching.variants_of(self._template, self._chosen)
        return rebuild_like(self._template.root, values, variants)

    def build_in_place(self, values: Sequence[Any]) -> Any:
        """Put the values into the template's own NNX objects and `jax.Ref`s."""
        values = self._for_template_leaves(values, states=[])
        return update_template(self._template, self._chosen, values)

    def _for_template_leaves(
        self, values: Sequence[Any], states: list[tuple[KeyPath, Any, Any]]
    ) -> list[Any]:
        """Return one value for each leaf of the template. A `WholePart` makes one of several."""
        remaining = iter(values)
        return [
            leaf.build(remaining, states) if type(leaf) is WholePart else next(remaining)
            for leaf in self._fitted
        ]


class _Matcher:
    """Fits one leaf after another, and collects what does not fit or earns a warning.

    Attributes:
        misfits: All that makes the restore fail.
        missing: The leaves of the template that `allow_missing` lets pass.
        unread: The saved leaves that `allow_extra` lets pass.
    """

    def __init__(
        self,
        template: Paths,
        saved: Paths,
        stored: Fittable,
        changes: TreeChanges,
        resizable: Container[KeyPath],
    ) -> None:
        self._template = template
        self._saved = saved
        self._changes = changes
        self._specs = stored.outline.arrays
        self._may_be_missing = changes.allowed("allow_missing", stored.separator)
        self._may_be_extra = changes.allowed("allow_extra", stored.separator)
        self._resizable = resizable
        self._floating = changes.floating_dtype()
        self.misfits: list[Misfit] = []
        self.missing: list[KeyPath] = []
        self.unread: list[KeyPath] = []
        self._resized: list[KeyPath] = []
        # These earn only a warning: the plain values in an NNX module that the checkpoint lacks,
        # those that the template lacks, and each setting that differs, as a path and a text.
        self._unsaved: list[KeyPath] = []
        self._unwanted: list[KeyPath] = []
        self._changed_settings: list[tuple[str, str]] = []

    def fit_leaf(self, path: KeyPath, choice: LeafChoice) -> Any:
        """Return what is to stand at a leaf of the template.

        That is a `Wanted` array, a `WholePart`, or a finished value. A leaf that does not fit is
        noted, and returned as it is.
        """
        leaf = self._template.leaves[path]
        stored = None if choice.saved_at is None else self._saved.leaves[choice.saved_at]
        if not choice.taken:
            if isinstance(leaf, jax.ShapeDtypeStruct):
                text = "left out by select, but the template has no value for it"
                self.misfits.append(Misfit(path, text, "unselected"))
            return leaf
        try:
            if type(stored) is int:
                return self._fit_saved_array(path, stored, leaf)
            if stored is not None and callable(leaf):
                self._compare_code(path, stored, leaf)
            if stored is None or not stored.is_whole:
                return fit_value(path, stored, leaf)
            if type(leaf) not in (Opaque, Stateful):
                raise MisfitError(f"saved Opaque or Stateful, wanted {kind_of(leaf)}")
            return WholePart(path, stored.data, leaf, self._specs)
        except MisfitError as problem:
            self._note_problem(path, leaf, stored, problem)
            return leaf

    def _fit_saved_array(self, path: KeyPath, number: int, leaf: Any) -> Wanted:
        """Fit a saved array to a leaf, resized if that is allowed, or raise `MisfitError`."""
        spec = self._specs[number]
        follows = self._changes.follows_template
        try:
            return fit_array(path, number, spec, leaf, self._floating, follows)
        except MisfitError as problem:
            text = str(problem)
            shape = other_lengths(spec, leaf)
            if shape is None:
                if path in self._resizable and has_other_rank(spec, leaf):
                    text += ", and allow_resize never changes the number of axes"
                    raise MisfitError(text) from None
                raise

        # All but the lengths must agree as usual, so the array is fitted as if it had the new ones.
        try:
            wanted = fit_array(
                path, number, replace(spec, shape=shape), leaf, self._floating, follows
            )
        except MisfitError as problem:
            if not problem.cured_by_cast:
                raise MisfitError(text) from None
            wanted = None

        is_cut = any(new < saved for saved, new in zip(spec.shape, shape, strict=True))
        is_forbidden = is_cut and self._changes.only_grows
        if path not in self._resizable:
            resize = None if is_forbidden else resize_to_advise(spec, shape, leaf)
            cured_by_cast = resize is not None and wanted is None
            raise MisfitError(text, cured_by_cast=cured_by_cast, resize=resize)
        if is_forbidden:
            raise MisfitError(text, resize="forbidden")
        if wanted is None:
            raise MisfitError(text, cured_by_cast=True)

        self._resized.append(path)
        wanted = wanted._replace(spec=replace(wanted.spec, shape=spec.shape), resized=shape)
        if wanted.grows and wanted.dtype.kind in "SU":
            # The template's texts may be longer than any of the saved.
            return wanted._replace(dtype=np.promote_types(wanted.dtype, leaf.dtype))
        return wanted

    def _compare_code(self, path: KeyPath, stored: Value, leaf: Any) -> None:
        """Note a function or class of the template that is not the one whose name was saved."""
        if stored.is_function or (isinstance(leaf, type) and not stored.is_whole):
            saved = decode_value(stored.data)
            saved_name = functions.name_of(saved) if callable(saved) else ""
            template_name = functions.name_of(leaf)
            if functions.is_other_code(saved_name, template_name, held_as=path[-1:]):
                text = _names_in_both("it is", saved_name, template_name)
                self._changed_settings.append((label(path), text))

    def _note_problem(self, path: KeyPath, leaf: Any, stored: Any, problem: MisfitError) -> None:
        """Account for a leaf of the template that has no saved leaf, or one that does not fit."""
        abstract = isinstance(leaf, jax.ShapeDtypeStruct)
        if stored is not None:
            needs_cast = problem.cured_by_cast
            kind: Any = "dtype" if needs_cast and problem.resize is None else "form"
            self.misfits.append(
                Misfit(
                    path, str(problem), kind, abstract, resize=problem.resize, needs_cast=needs_cast
                )
            )
        elif path in self._may_be_missing:
            self.missing.append(path)
        elif self._template.is_loose_in_graph(path) and not _must_be_saved(leaf):
            # `nnx.state` leaves out a module's plain values, so a checkpoint of it has none.
            self._unsaved.append(path)
        else:
            self.misfits.append(Misfit(path, str(problem), "missing", abstract, kind_of(leaf)))

    def note_extra(self, path: KeyPath) -> None:
        """Account for a saved leaf that the template lacks."""
        stored = self._saved.leaves[path]
        if isinstance(stored, Value):
            if stored.is_function:  # Only its name was saved, so nothing is lost.
                return
            is_plain_value = not stored.is_whole
        else:
            is_plain_value = self._specs[stored].kind == "scalar"
        if path in self._may_be_extra:
            self.unread.append(path)
        elif is_plain_value and self._saved.is_loose_in_graph(path):
            self._unwanted.append(path)
        else:
            self.misfits.append(self._extra_misfit(path))

    def _extra_misfit(self, path: KeyPath) -> Misfit:
        stored = self._saved.leaves[path]
        if not isinstance(stored, Value):
            form = kind_of(self._specs[stored].abstract())
        elif stored.is_whole:
            form = "Opaque"
        else:
            form = kind_of(decode_value(stored.data))
        return Misfit(path, f"saved {form}, not in the template", "extra", form=form)

    def fitting(self, chosen: dict[KeyPath, LeafChoice]) -> list[KeyPath]:
        """Return the leaves of the template that get a saved value."""
        misfit_paths = {misfit.path for misfit in self.misfits}
        paths = []
        for path, (saved_at, taken, _) in chosen.items():
            if not taken or saved_at is None or path in misfit_paths:
                continue
            stored = self._saved.leaves[saved_at]
            if not (isinstance(stored, Value) and stored.is_function):
                paths.append(path)
        return paths

    def refuse_unknown_orders(
        self, chosen: dict[KeyPath, LeafChoice], doubts: dict[KeyPath, str]
    ) -> None:
        """Count as a misfit each node that is restored though its children cannot be told apart.

        `doubts` has the reason for each node of that kind, restored or not.
        """
        if not doubts:
            return
        restored = [path for path, choice in chosen.items() if choice.is_restored]
        refused = ancestors(restored).intersection(doubts)
        # Advice on the leaves of these nodes would go by their positions, which mean nothing here.
        self.misfits = [misfit for misfit in self.misfits if not is_below(misfit.path, refused)]
        self.misfits += [Misfit(path, doubts[path], "order") for path in doubts if path in refused]

    def compare_settings(
        self, chosen: dict[KeyPath, LeafChoice], selection: Selection | None, aligned: Aligned
    ) -> None:
        """Compare the classes and static data of the nodes from which something is restored.

        A difference that gives the saved arrays another meaning is a misfit. Any other earns a
        warning, unless the node is restored only in part. Then it is meant to differ, as a model
        with a new head does in its number of classes. So is a node with a resized leaf.
        """
        paths, restored_in_part = self._nodes_to_compare(chosen, selection)
        differences = [
            (path, difference)
            for path in paths
            for difference in _node_differences(
                self._saved.nodes[path], self._template.nodes[path], path in aligned.renumbered
            )
        ]
        # Penzai's variables carry labels. A new label is harmless. But if the checkpoint has it on
        # another variable, the two have changed places, and each would get the other's value.
        saved_labels = {difference.labels[0] for _, difference in differences if difference.labels}
        for path, difference in differences:
            has_moved = difference.labels is not None and difference.labels[1] in saved_labels
            if difference.changes_values or has_moved:
                self.misfits.append(Misfit(path, difference.text, "static"))
            elif path not in restored_in_part:
                self._changed_settings.append((label(path), difference.text))

    def _nodes_to_compare(
        self, chosen: dict[KeyPath, LeafChoice], selection: Selection | None
    ) -> tuple[list[KeyPath], set[KeyPath]]:
        """Return the nodes with a class that are restored, and the nodes that lose some leaves."""
        paths = [
            path
            for path, node in self._template.nodes.items()
            if node.name and path in self._saved.nodes
        ]
        incomplete: set[KeyPath] = set()
        if paths and (self.missing or self.unread):
            incomplete = ancestors([*self.missing, *self.unread])
            restored = ancestors(self.fitting(chosen))
            paths = [path for path in paths if path in restored or path not in incomplete]
        if paths and selection is not None:
            taken = [path for path, choice in chosen.items() if choice.taken]
            restored = ancestors(taken)
            paths = [path for path in paths if path in restored or path in selection]
            unselected = [path for path in self._saved.leaves if path not in selection]
            incomplete |= ancestors({*chosen, *unselected}.difference(taken))
        return paths, incomplete | ancestors(self._resized)

    def error(
        self, chosen: dict[KeyPath, LeafChoice], aligned: Aligned, leaf_count: int
    ) -> Exception:
        """Return the error that lists all the misfits, with advice."""
        self._add_lookalikes(chosen)
        # The advice for a leaf of another form is a `select`, so its path is spelled as that needs.
        misfits = [
            misfit._replace(path=aligned.by_name(misfit.path)) if misfit.kind == "form" else misfit
            for misfit in self.misfits
        ]
        fitting = self.fitting(chosen)
        if aligned.names:
            fitting += [aligned.by_name(path) for path in fitting]
        return refusal(misfits, fitting, leaf_count, self._changes)

    def _add_lookalikes(self, chosen: dict[KeyPath, LeafChoice]) -> None:
        """Count as misfits the leaves that fit by chance, in a namedtuple that has become another.

        Many of Optax's states have a field `count`. If a chain has gained a step, advice that left
        those fields alone would restore the count of one state into the next.
        """
        changed = changed_nodes(self._template, self._saved)
        tuples = [path for path in changed if isinstance(self._template.nodes[path].live, tuple)]
        with_misfits = holding_any(tuples, (misfit.path for misfit in self.misfits))
        for path in self.fitting(chosen):
            saved_at = chosen[path].saved_at
            if saved_at is not None and is_below(path, with_misfits):
                form = kind_of(self._template.leaves[path])
                text = f"saved in another class, wanted {form}"
                self.misfits.append(Misfit(path, text, "missing", form=form))
                self.misfits.append(self._extra_misfit(saved_at))

    def warnings(self) -> list[str]:
        """Return what the user must hear of, though the restore goes on."""
        warnings = []
        if self._unsaved:
            warnings.append(
                f"The checkpoint has no value for {some(list(map(label, self._unsaved)))}, so the "
                "template's stays."
            )
        if self._unwanted:
            warnings.append(
                f"The template has no place for {some(list(map(label, self._unwanted)))}, which "
                "the checkpoint holds. A restore without a template gives every value."
            )
        if self._changed_settings:
            title = "The template's static data differs from the saved, and is what you get"
            warnings.append(titled_text(title, self._changed_settings, 20))
        return warnings


def _node_differences(saved: Node, template: Node, renumbered: bool) -> list[Difference]:
    """Return how the class and the static data of two nodes at one path differ."""
    differences = []
    if is_other_class(saved, template):
        text = _names_in_both("its class is", saved.name, template.name)
        differences.append(Difference(text, changes_values=False))
    return differences + settings.differences(saved, template, renumbered=renumbered)


def _names_in_both(what: str, saved_name: str, template_name: str) -> str:
    saved = functions.shown(saved_name)
    wanted = functions.shown(template_name)
    return f"{what} {saved} in the checkpoint, and {wanted} in the template"


def _must_be_saved(leaf: Any) -> bool:
    """Tell whether a leaf is state, and not a plain value such as a number or a string."""
    return isinstance(
        leaf, jax.Array | np.ndarray | jax.Ref | jax.ShapeDtypeStruct | Unread | Opaque | Stateful
    )


def _with_references(
    values: Sequence[Any], template: Paths, chosen: dict[KeyPath, LeafChoice]
) -> list[Any]:
    """Put each restored array in a new `jax.Ref` where the template has one."""
    # Paths that share a reference in the template, and get the same value, share the new one too.
    new_references: dict[tuple[int, int, int], Any] = {}
    results = []
    for value, leaf, choice in zip(values, template.leaves.values(), chosen.values(), strict=True):
        if isinstance(leaf, jax.Ref) and isinstance(value, jax.Array):
            key = (id(leaf), id(value), choice.variant)
            if key not in new_references:
                new_references[key] = jax.new_ref(value)
            value = new_references[key]
        results.append(value)
    return results
