"""`Model.function` and `Model.apply`: any stored graph, layer, link or model as a function."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxckpt import pickles
from jaxckpt.errors import CheckpointError, MismatchError
from jaxckpt.legacy.arrays.model_file import ModelFile
from jaxckpt.legacy.forward import registry, whole
from jaxckpt.legacy.forward.chainer.weights import link_function
from jaxckpt.legacy.forward.finding import is_model
from jaxckpt.legacy.forward.inputs import of_graph, of_lasagne, of_model
from jaxckpt.legacy.forward.lasagne import network
from jaxckpt.legacy.forward.locate import listing, locate, members, outermost
from jaxckpt.legacy.forward.outputs import outputs_of
from jaxckpt.legacy.forward.running import run
from jaxckpt.legacy.forward.stored import Stored, is_variable
from jaxckpt.legacy.forward.theano import function as graphs
from jaxckpt.legacy.keras import layers as keras
from jaxckpt.legacy.signatures import Input, reading_structure
from jaxckpt.pickles import Global, Inert, Instance
from jaxckpt.text import printable
from jaxckpt.tree.paths import format_path, parse_path

Forward = Callable[..., Any]
Takes = Callable[[], Sequence[Input]]


def apply(model_file: ModelFile, params: Any, *values: Any, key: Any = None) -> Any:
    """Run the model that a file stores, in inference mode."""
    with _naming_shapes(functools.partial(_inputs_of_whole, model_file), values):
        return run(whole.forward, model_file, params, values, key)


def function(model_file: ModelFile, outputs: Any, inputs: Any = None) -> Callable[..., Any]:
    """Return what lies at some paths as a pure function `fn(params, *inputs)`."""
    forward, takes = _forward(model_file, outputs, inputs)

    def fn(params: Any, *values: Any, key: Any = None, **options: Any) -> Any:
        with _naming_shapes(takes, values):
            return run(functools.partial(forward, **options), model_file, params, values, key)

    return fn


@contextlib.contextmanager
def _naming_shapes(takes: Takes, values: Sequence[Any]) -> Iterator[None]:
    """Start an error with the shapes that the model takes, if those were not given.

    They are not checked beforehand, since many a network also runs on other sizes than its own.
    """
    try:
        yield
    except MismatchError as error:
        try:
            with reading_structure():
                expected = takes()
        except CheckpointError:
            raise error from error.__cause__
        wrong = []
        for declared, value in zip(expected, values, strict=False):
            shape = getattr(value, "shape", None)
            if shape is None:
                continue
            if len(shape) != len(declared.shape) or any(
                wanted not in (None, length)
                for wanted, length in zip(declared.shape, shape, strict=True)
            ):
                wrong.append(f"It takes {declared}, and got the shape {shape}.")
        raise MismatchError(" ".join([*wrong, str(error)]), **vars(error)) from error.__cause__


def _forward(model_file: ModelFile, outputs: Any, inputs: Any) -> tuple[Forward, Takes]:
    root = model_file.root
    if model_file.library == "chainer" and _holds_only_arrays(model_file):
        return link_function(outputs), tuple
    if outputs == "" and inputs is None and _means_the_whole(model_file):
        return whole.forward, functools.partial(_inputs_of_whole, model_file)
    layer = _keras_layer(root, outputs)
    if layer is not None and inputs is None:
        return (
            lambda scope, *values: Stored(root, scope)(*values, until=layer),
            functools.partial(of_model, root),
        )
    found = [_located(root, path, None) for path in _paths(model_file, outputs)]
    target: Inert = found[0] if _is_one_path(model_file, outputs) else found
    fed = None
    if graphs.is_compiled(target):
        compiled = target
        target = graphs.compiled_outputs(compiled)
        fed = graphs.compiled_inputs(compiled)
    several = pickles.as_list(target)
    nodes = [target] if several is None else several
    if nodes and all(map(is_variable, nodes)):
        if inputs is not None:
            fed = [_located(root, path, nodes) for path in _paths(model_file, inputs)]
        forward = graphs.graph_function(nodes, fed)
        takes = functools.partial(of_graph, nodes, fed)
    elif nodes and all(map(network.is_layer, nodes)):
        if inputs is not None:
            fed = [_located(root, path, None) for path in _paths(model_file, inputs)]
        forward = network.network_function(nodes, fed)
        takes = functools.partial(of_lasagne, nodes, fed)
    elif several is None and inputs is None and type(target) in (Instance, Global):
        _refuse_a_holder_of_graphs(target, outputs)
        return (
            lambda scope, *values, **options: Stored(target, scope)(*values, **options),
            lambda: of_model(target),
        )
    else:
        raise MismatchError(
            printable(f"Cannot make a function of {outputs!r}. ")
            + "Name Theano variables, one compiled function, Lasagne layers, or (without inputs) "
            "one link, or one model or layer of pylearn2 or Keras. model.outputs lists them."
        )
    return forward if several is not None else lambda *arguments: forward(*arguments)[0], takes


def _inputs_of_whole(model_file: ModelFile) -> Sequence[Input]:
    return next((output.inputs for output in outputs_of(model_file)), ())


def _means_the_whole(model_file: ModelFile) -> bool:
    """Tell whether the root is no function by itself, so that its path means what `apply` runs."""
    root = model_file.root
    items = pickles.as_list(root) or [root]
    if (
        all(map(is_variable, items))
        or all(map(network.is_layer, items))
        or graphs.is_compiled(root)
    ):
        return False
    return not (type(root) is Instance and is_model(root))


def _keras_layer(root: Inert, name: Any) -> Instance | None:
    inside = keras.within(root) if keras.is_model(root) and name not in ("", *members(root)) else ()
    return next((layer for layer, _ in inside if keras.name_of(layer) == name), None)


def _refuse_a_holder_of_graphs(target: Instance | Global, path: Any) -> None:
    if isinstance(target, Global) or registry.find_rule(target.cls) or is_model(target):
        return
    found = [name for name, node in members(target).items() if graphs.is_graph(node)]
    paths = [format_path([*parse_path(path), name]) for name in found]
    if paths:
        raise MismatchError(
            printable(f"{path!r} is an object, which holds graphs at ")
            + f"{listing(paths)}. Name one of those."
        )


def _holds_only_arrays(model_file: ModelFile) -> bool:
    return not any(type(node) is Instance for node in pickles.walk(model_file.root))


def _is_one_path(model_file: ModelFile, given: Any) -> bool:
    """Tell a path from several. A tuple is one path if its keys lead somewhere."""
    if isinstance(given, tuple) and given:
        with contextlib.suppress(MismatchError):
            return locate(model_file.root, given) is not None
    return not isinstance(given, list | tuple)


def _paths(model_file: ModelFile, given: Any) -> list[Any]:
    return [given] if _is_one_path(model_file, given) else list(given)


def _located(root: Inert, path: Any, outputs: list[Instance] | None) -> Inert:
    """Return the node at a path, else the variable or layer of that name, which may have no path.

    The name of an input is looked for in the graph of its `outputs` alone.
    """
    try:
        return locate(root, path)
    except MismatchError:
        found = _named(root, path) if outputs is None else graphs.named(outputs, path)
        if not found:
            raise
    if len(found) > 1:
        raise MismatchError(
            printable(f"{len(found)} things are called {path!r}. Give the path of one.")
        )
    return found[0]


def _named(root: Inert, name: Any) -> list[Instance]:
    def has_name(node: Instance) -> bool:
        is_layer = network.is_layer(node) or is_model(node)
        return (
            is_layer
            and isinstance(name, str)
            and name in (node.get("name"), node.get("layer_name"))
        )

    ends = [end for node in outermost(root, graphs.is_graph) for end in graphs.ends_of(node)[0]]
    return list(outermost(root, has_name)) or graphs.named(ends, name)
