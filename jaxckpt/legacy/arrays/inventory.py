"""Every array of a file, each once, with the route to it. Adapters then give each its role."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxckpt import limits, pickles
from jaxckpt.errors import CheckpointError
from jaxckpt.legacy.arrays import graphs
from jaxckpt.legacy.arrays.flags import values_in_inference
from jaxckpt.legacy.arrays.object_paths import Key, Keys, Visit, clean, explore, is_in_update, split
from jaxckpt.legacy.arrays.roles import Role
from jaxckpt.legacy.arrays.variables import (
    Variable,
    as_variable,
    is_random,
    promote_scalar,
    stored_array,
    value_of,
)
from jaxckpt.legacy.files import inner_trees
from jaxckpt.legacy.files.parts import UNINITIALISED, pickles_within
from jaxckpt.legacy.files.unpacking import UnpackedFile
from jaxckpt.pickles import Absent, Inert, Instance

_ATOMS = "an array of Python objects, such as text, which legacy.objects gives"
_IN_FUNCTION = "held by a pickled function, which is never run"
_LARGEST_VALUE = 200
"""How many objects make up a variable's value that is no array: a generator, or a sparse matrix."""


@dataclass(eq=False)
class Found:
    """One array, or a name that has none."""

    array: np.ndarray | None
    visit: Visit
    name: str | None = None
    variable: Variable | None = None
    role: Role | None = None
    reason: str = ""
    trainable: bool = False
    hidden: bool = False
    """Whether it lies inside a graph or a variable. If no adapter claims it, it is left out."""

    def claim(self, role: Role, reason: str, *, trainable: bool = True) -> None:
        """Give it a role, unless it has one: the first claim stands."""
        if self.role is None:
            self.role = role
            self.reason = reason
            self.trainable = trainable


class Inventory:
    """The objects and arrays of one file.

    Attributes:
        file: The file.
        config: The `config` argument of `load`.
        inner: What its bytes and masked arrays stand for. Empty if they are taken `as_stored`.
        visits: The route to each object outside symbolic graphs. A parent precedes its children.
        found: The arrays, in the order in which they were met.
        instances: Every instance, inside graphs too.
        packages: The top-level package of every class that the file names.
        only_updated: The ids of the arrays that are used in updates and nowhere else.
        closed: Whether the library's adapter has claimed all of the model's parameters.
        flags: See `ModelFile`.
        conventions: See `ModelFile`.
        architecture: The model that a config beside the arrays describes, or why it cannot be used.
    """

    def __init__(self, file: UnpackedFile, config: object = None, as_stored: bool = False) -> None:
        self.file = file
        self.config = config
        self.inner = inner_trees.InnerTrees() if as_stored else inner_trees.find(file)
        self.instances = instances_of(file)
        self.packages = {node.module.partition(".")[0] for node in self.instances}
        self._variables = list(filter(None, map(as_variable, self.instances)))
        for variable in self._variables:
            promote_scalar(variable)
        self.visits = list(explore(file.root, self.inner.trees))
        self.closed = False
        self.flags = values_in_inference(self.instances)
        self.conventions: dict[str, str] = {}
        self.architecture: Instance | CheckpointError | None = None
        self.found: list[Found] = []
        self.only_updated: set[int] = set()
        self._by_array: dict[int, Found] = {}
        self._placed = {id(visit.node) for visit in self.visits if not pickles.is_array(visit.node)}
        self._bytes = 0
        self._unnamed: Counter[int] = Counter()
        self._find_all()
        if file.named:
            self.rename(lambda visit: split(str(visit.key)) if visit.depth == 1 else None)

    def find(self, node: Inert) -> Found | None:
        """Return the entry of a variable or array node. Clones of a variable share one."""
        array = stored_array(node)
        return None if array is None else self._by_array.get(id(array))

    def add(self, node: Inert, visit: Visit, name: str | None = None) -> Found:
        """Return the entry of a variable or array node, making it at `visit` if there is none."""
        found = self.find(node)
        if found:
            return found
        variable = as_variable(node)
        stored = stored_array(node)
        budget = self.file.budget
        # Arrays may share one buffer, and each would be copied in the end.
        self._bytes += 0 if stored is None else stored.nbytes
        if self._bytes > budget.size + budget.expanded:
            limits.check_expansion(self._bytes - budget.expanded, budget.size, budget.name)
        found = Found(value_of(node), visit, variable.name if variable else name, variable)
        self._by_array[id(stored)] = found
        self.found.append(found)
        return found

    def extend(self, parent: Visit, key: Key | None, node: Inert) -> Visit:
        """Return a new visit under `parent`."""
        visit = parent.child(key, node)
        self.visits.append(visit)
        return visit

    def objects(self) -> Iterator[tuple[Visit, Instance]]:
        """Yield each instance outside symbolic graphs, with its visit."""
        return ((visit, visit.node) for visit in self.visits if type(visit.node) is Instance)

    def rename(self, rule: Callable[[Visit], Keys | None]) -> None:
        """Work out all paths again, parents first. Where `rule` gives None, the key is kept."""
        for visit in self.visits:
            keys = rule(visit)
            visit.keys = visit.default_keys() if keys is None or len(keys) > 64 else keys

    def under(
        self, test: Callable[[Visit], object], *, outermost: bool = False
    ) -> list[tuple[Found, Visit]]:
        """Pair each array with the nearest, or outermost, visit on its route that passes `test`."""
        marks: dict[int, Visit] = {}
        for visit in self.visits:
            inherited = marks.get(id(visit.parent))
            mark = visit if not (inherited and outermost) and test(visit) else inherited
            if mark is not None:
                marks[id(visit)] = mark
        visible = (found for found in self.found if not found.hidden)
        return [(found, marks[id(found.visit)]) for found in visible if id(found.visit) in marks]

    def _find_all(self) -> None:
        visits = list(self.visits)
        variables = []
        for visit in visits:
            variable = as_variable(visit.node)
            if variable:
                variables.append((visit, variable))
        entries = [
            visit
            for visit in visits
            if type(visit.node) is Instance and graphs.is_symbolic(visit.node)
        ]
        targets = []
        for visit, variable in variables:
            if variable.data is None:
                self.found.append(
                    Found(None, visit, variable.name, None, "left out", UNINITIALISED)
                )
            elif not pickles.is_array(variable.data):
                self._add_number(variable, visit)
            elif is_in_update(visit) and not is_random(variable):
                targets.append(visit)
            else:
                self.add(visit.node, visit)
        self._follow_data_flow([visit for visit in entries if not as_variable(visit.node)], targets)
        for variable in self._variables:
            self._add_from_graph(variable, visits[0])
        for visit in visits:
            name = visit.key if self.file.named and visit.depth == 1 else None
            if isinstance(visit.node, Absent):
                self.found.append(Found(None, visit, None, None, "left out", visit.node.reason))
            elif pickles.is_array(visit.node):
                self.add(visit.node, visit, None if name is None else str(name))
            elif _holds_only_atoms(visit.node):
                self.found.append(Found(None, visit, None, None, "left out", _ATOMS))
        self._find_hidden([*entries, *(visit for visit, _ in variables), visits[0]])

    def _add_number(self, variable: Variable, visit: Visit) -> None:
        if type(variable.data) in (bool, int, float):
            value = np.asarray(variable.data)
            if not value.dtype.hasobject:
                found = self.add(value, self.extend(visit, None, value), variable.name)
                found.claim("state", "a counter or a setting")

    def _follow_data_flow(self, entries: list[Visit], targets: list[Visit]) -> None:
        """Add what expressions read, and then the `targets`, which only updates name."""
        seen: set[int] = set()
        computed: set[int] = set()
        for visit in itertools.filterfalse(is_in_update, entries):
            for variable in graphs.shared_inputs(graphs.results(visit.node), seen):
                computed.add(id(stored_array(variable.node)))
                self._add_from_graph(variable, visit)
        has_model = bool(self._by_array)
        for visit in targets:
            if has_model and not self.find(visit.node):
                self.only_updated.add(id(stored_array(visit.node)))
            self.add(visit.node, visit)
        for visit in filter(is_in_update, entries):
            for variable in graphs.shared_inputs([visit.node], seen):
                self._add_from_graph(variable, visit)
        for visit in entries:
            for variable in graphs.shared_inputs(graphs.updates(visit.node), seen):
                if computed and id(stored_array(variable.node)) not in computed:
                    self.only_updated.add(id(stored_array(variable.node)))
                self._add_from_graph(variable, visit)

    def _add_from_graph(self, variable: Variable, entry: Visit) -> None:
        """Place a variable that only a graph refers to beside the attribute that holds it."""
        if type(variable.data) not in pickles.nodes.COMPOUND or id(variable.data) in self._placed:
            return
        self._placed.add(id(variable.data))
        if self.find(variable.node):
            return
        holder: Visit | None = entry
        while holder and not isinstance(holder.key, str) and entry.depth - holder.depth < 8:
            holder = holder.parent
        holder = holder.parent if holder and holder.parent else entry
        key: Key = clean(variable.name) if variable.name else self._unnamed[id(holder)]
        if not variable.name:
            self._unnamed[id(holder)] += 1
        visit = self.extend(holder, key, variable.node)
        if pickles.is_array(variable.data):
            self.add(variable.node, visit)
            return
        for inner in itertools.islice(explore(variable.data, {}), _LARGEST_VALUE):
            if pickles.is_array(inner.node) and not self.find(inner.node):
                found = self.add(inner.node, self.extend(visit, inner.key, inner.node))
                found.claim(
                    "state", "random state" if is_random(variable) else "part of a variable"
                )

    def _find_hidden(self, holders: list[Visit]) -> None:
        """Account for the arrays that no route leads to, under the holder that is nearest."""
        seen = {id(visit.node) for visit in self.visits}
        for holder in holders:
            variable = as_variable(holder.node)
            reason = _INSIDE.get(variable.kind if variable else "", _INSIDE[""])
            pending = [holder.node]
            for parent in pending:
                for node in pickles.children(parent):
                    if type(node) in pickles.nodes.COMPOUND and id(node) not in seen:
                        seen.add(id(node))
                        pending.append(node)
                        self._add_hidden(node, holder, reason)
        for node in self.instances:
            self._add_hidden(node, self.visits[0], _INSIDE[""])
        for node in _closure_arrays(self.file, self.instances):
            self._add_hidden(node, self.visits[0], _IN_FUNCTION)
        for name, array in self.file.members.items():
            if not self.find(array):
                self.add(array, self.extend(self.visits[0], clean(name), array), name)

    def _add_hidden(self, node: Inert, holder: Visit, reason: str) -> None:
        if pickles.is_array(node) and not self.find(node) and id(node) not in self.inner.trees:
            found = self.add(node, self.extend(holder, None, node))
            found.reason = reason
            found.hidden = True


_INSIDE = {
    "": "a constant or scratch value of a symbolic graph",
    "chainer": "the gradient or initial value of a variable",
}


def _closure_arrays(file: UnpackedFile, reached: list[Instance]) -> list[Instance]:
    """Return the arrays that no object refers to. dill and cloudpickle fill closures by a call."""
    if not any(node.module.startswith(("dill", "cloudpickle")) for node in reached):
        return []
    known = set(map(id, reached))
    made = (node for pickle in pickles_within(file.part) for node in pickle.events)
    return [node for node in made if id(node) not in known and pickles.is_array(node)]


def _holds_only_atoms(node: Inert) -> bool:
    """Tell whether a node is an array of objects that is more than a box for other arrays."""
    items = pickles.object_items(node) or ()
    return any(isinstance(item, str | bytes | int | float) for item in items) and not any(
        type(item) in pickles.nodes.COMPOUND for item in items
    )


def instances_of(file: UnpackedFile) -> list[Instance]:
    """Return every instance, refusing a file in which very many share their large contents."""
    instances = []
    width = 0
    budget = file.budget
    bound = limits.NODES.value + budget.size + budget.opcodes
    for node in pickles.walk(file.root, *(inner.root for inner in file.inner_files)):
        if type(node) is Instance:
            instances.append(node)
            for part in (node.state, node.args, *node.args[:3]):
                width += len(part) if type(part) in (list, tuple, dict) else 0
            if type(node.state) is Instance:
                width += len(node.attrs)
            if width > bound:
                limits.NODES.check(width, budget.name, allowance=budget.size + budget.opcodes)
    return instances
