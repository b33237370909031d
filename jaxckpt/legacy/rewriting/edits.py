"""Changes to an inert graph. Classes are shared nodes, so it is always an instance that changes."""

from collections import Counter
from typing import Any

import numpy as np

from jaxckpt import pickles
from jaxckpt.errors import UnsupportedError
from jaxckpt.legacy.files.parts import Array, Part, within
from jaxckpt.legacy.files.references import PERSISTENT_ID
from jaxckpt.pickles import Blob, ByteString, Global, Inert, Instance, Persistent, Pickle


class Editor:
    """Edits one pickle, and counts the changes by class."""

    def __init__(self, pickle: Pickle, changes: Counter[str]) -> None:
        self.pickle = pickle
        self.changes = changes
        self._replaced: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._postponed: set[int] = set()

    def instances(self) -> list[Instance]:
        """Return the instances that the root leads to now."""
        return [node for node in pickles.walk(self.pickle.root) if type(node) is Instance]

    def change(
        self,
        node: Instance,
        cls: str | Global | None = None,
        drop: tuple[str, ...] = (),
        **values: Inert,
    ) -> None:
        """Change an instance's class or attributes, keeping the kind of opcode that makes it."""
        self.changes[node.class_name] += 1
        if cls is not None and node.cls is node.callable:
            node.callable = named(cls)
        elif cls is not None:
            node.args = (named(cls), *node.args[1:])
        if type(node.state) is not dict:
            node.state = dict(node.attrs) if node.attrs or values else None
        if node.state:
            for name in drop:
                node.state.pop(name, None)
        for name, value in values.items():
            node.state[ByteString(name)] = value

    def call_instead(self, node: Instance, function: str, *args: Inert) -> None:
        """Make a node the result of a call, which happens when its state would have been set."""
        node.callable = named(function)
        node.args = args
        node.how = "reduce"
        node.state = None
        self._postponed.add(id(node))

    def set_array(self, node: Instance | Persistent, array: np.ndarray) -> None:
        """Give an array node another value."""
        if type(node) is Persistent:
            self._replaced[id(node.value)] = (node.value, array)
        elif type(node) is Instance:
            data = memoryview(bytearray(array.tobytes()))
            blob = Blob("bytes" if self.pickle.protocol > 2 else "string", data)
            pickles.arrays.become_array(
                node, (1, array.shape, dtype_node(array.dtype), False, blob)
            )
        node.value = array

    def retag(self, node: Persistent, on_gpu: bool) -> None:
        """Change the kind of array that a persistent id names."""
        match = PERSISTENT_ID.fullmatch(pickles.as_text(node.id) or "")
        if match is None or on_gpu == (match["type"] in ("cuda_ndarray", "gpuarray")):
            return
        mark = match["mark"]
        rest = match["rest"]
        if on_gpu:
            kind = "cuda_ndarray"
        elif mark:
            kind = "numpy_ndarray"
        else:
            kind = "ndarray"
        text = f"{mark}{kind}.{'None.' + rest.partition('.')[2] if mark == '#1' else rest}"
        node.id = ByteString(text.encode(), "latin-1") if type(node.id) is ByteString else text
        self.changes[match["type"]] += 1

    def finish(self, file: Part) -> None:
        """Bring the order of events and the archive's members in line with the edits."""
        for node in self.instances():
            # An array from one of joblib's side files moves into the pickle.
            if node.value is not None and node.state is None and node.class_name == "_reconstruct":
                self.set_array(node, node.value)
        last = {id(node): index for index, node in enumerate(self.pickle.events)}
        self.pickle.events = [
            node
            for index, node in enumerate(self.pickle.events)
            if id(node) not in self._postponed or last[id(node)] == index
        ]
        if self._replaced:
            for part in within(file):
                if isinstance(part, Array) and id(part.value) in self._replaced:
                    part.value = self._replaced[id(part.value)][1]


def named(cls: str | Global) -> Global:
    """Return the class or function with a dotted name."""
    return cls if isinstance(cls, Global) else Global(*cls.rsplit(".", 1))


def new(cls: str | Global, **attrs: Inert) -> Instance:
    """Return a new object. A Python 2 `str` names its attributes, since both Pythons take that."""
    return Instance(named(cls), (), "new", {ByteString(key): value for key, value in attrs.items()})


def dtype_node(dtype: np.dtype[Any]) -> Instance:
    """Return the call that makes a plain dtype in every version of NumPy."""
    if dtype.kind not in "biufcSU":
        raise UnsupportedError(f"An array of dtype {dtype.name} cannot be rewritten.")
    sizes = (dtype.itemsize, dtype.alignment, 0) if dtype.kind in "SU" else (-1, -1, 0)
    state = (3, ByteString(dtype.str[0]), None, None, None, *sizes)
    return Instance(Global("numpy", "dtype"), (ByteString(dtype.str[1:]), False, True), state=state)


def drop_compiled_graphs(editor: Editor) -> None:
    """Make each function compile again when it is loaded, from the graph that its author wrote."""
    for node in editor.instances():
        if node.class_name == "_constructor_FunctionMaker" and node.args:
            settings = node.args[0] if type(node.args[0]) is dict else {}
            # A profile is keyed by the nodes of the optimised graph.
            settings.update({key: None for key in ("fgraph", "profile") if key in settings})
            editor.changes["Function"] += 1
        elif node.class_name == "FunctionMaker" and "fgraph" in node:
            editor.call_instead(node, f"{node.module}._constructor_FunctionMaker", _settings(node))
            editor.changes["Function"] += 1


def _settings(maker: Instance) -> dict[Inert, Inert]:
    """Return the arguments that make again the object that Theano 1.0 pickles whole."""
    outputs = pickles.as_list(maker.get("outputs")) or []
    kept = "inputs", "mode", "accept_inplace", "function_builder", "on_unused_input", "output_keys"
    settings = {key: maker[key] for key in kept if key in maker}
    settings["outputs"] = outputs[0] if maker.get("unpack_single") and outputs else outputs
    if maker.get("return_none"):
        settings["outputs"] = None
    return {ByteString(key): value for key, value in {**settings, "fgraph": None}.items()}
