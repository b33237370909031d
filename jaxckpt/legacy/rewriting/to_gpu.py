"""Moves Theano's float32 shared variables to the `CudaNdarray` backend."""

from jaxckpt import pickles
from jaxckpt.legacy.arrays.variables import as_variable, attribute
from jaxckpt.legacy.rewriting.edits import Editor, drop_compiled_graphs, named, new
from jaxckpt.pickles import ByteString, Global, Inert, Instance, Persistent

_CUDA = "theano.sandbox.cuda"


def to_gpu(editor: Editor) -> None:
    """Edit a pickle for a GPU. Expressions stay on the host: Theano moves them as it compiles."""
    if not any(map(_is_movable, editor.instances())):
        return
    drop_compiled_graphs(editor)
    nodes = editor.instances()
    host_types = {id(node): node["type"] for node in nodes if _is_movable(node)}
    moved = [node for node in nodes if id(node) in host_types]
    stored = [node["container"]["storage"][0] for node in moved]
    arrays = {id(array): array for array in stored}
    wrapped = {key: _on_gpu(editor, array) for key, array in arrays.items()}
    for node in moved:
        cls = f"{_CUDA}.var.CudaNdarraySharedVariable"
        editor.change(node, cls, type=_gpu_type(node), get_value_return_ndarray=True)
    transfer = _Transfers(nodes)
    on_host = {id(node): transfer.to_host(node, host_types[id(node)]) for node in moved}
    for node in nodes:
        _move_storage(node, wrapped)
        inputs = node.get("inputs")
        if node.class_name == "Apply" and type(inputs) is list:
            inputs[:] = [on_host.get(id(variable), variable) for variable in inputs]
        for field, target in (("default_update", node), ("update", node.get("variable"))):
            value = node.get(field)
            if id(target) in on_host and type(value) is Instance:
                node.attrs[field] = transfer.to_gpu(on_host.get(id(value), value), target["type"])


def _is_movable(node: Instance) -> bool:
    is_tensor = node.class_name == "TensorSharedVariable" and node.module.startswith("theano.")
    variable = as_variable(node) if is_tensor else None
    is_float32 = pickles.as_text(attribute(node, "type", "dtype")) == "float32"
    return variable is not None and is_float32 and pickles.is_array(variable.data)


def _gpu_type(holder: Instance) -> Instance:
    pattern = attribute(holder, "type", "broadcastable")
    return new(f"{_CUDA}.type.CudaNdarrayType", broadcastable=pattern, name=None)


def _on_gpu(editor: Editor, array: Inert) -> Inert:
    if type(array) is Persistent:
        editor.retag(array, on_gpu=True)
        return array
    return Instance(named(f"{_CUDA}.type.CudaNdarray_unpickler"), (array,))


def _move_storage(node: Instance, wrapped: dict[int, Inert]) -> None:
    """Put the GPU's arrays in a container, or in a function's copy of its inputs."""
    values = node.args[2] if node.class_name == "_constructor_Function" and node.args[2:] else None
    storage = node.get("storage")
    if type(storage) is list and storage and "type" in node:
        values = storage
        # Containers share their storage, so another one may have moved it already.
        if id(pickles.unwrap(storage[0])) in wrapped:
            node.attrs["type"] = _gpu_type(node)
    if type(values) is list:
        values[:] = [wrapped.get(id(value), value) for value in values]


class _Transfers:
    """Builds the ops that carry a value between the host and the GPU."""

    def __init__(self, nodes: list[Instance]) -> None:
        self._known = {
            node.class_name: node.cls for node in nodes if node.module.startswith("theano")
        }
        # Each op of Theano 0.8 remembers whether there was a compiler. New ones follow the rest.
        field = "_op_use_c_code"
        self._compiler = next(({field: node[field]} for node in nodes if field in node), {})
        self._count = 0

    def to_host(self, variable: Instance, kind: Inert) -> Instance:
        cls = self._known.get("TensorVariable", "theano.tensor.var.TensorVariable")
        return self._apply("HostFromGpu", variable, cls, kind)

    def to_gpu(self, expression: Instance, kind: Inert) -> Instance:
        return self._apply("GpuFromHost", expression, f"{_CUDA}.var.CudaNdarrayVariable", kind)

    def _apply(self, op: str, operand: Instance, cls: str | Global, kind: Inert) -> Instance:
        self._count += 1
        name = ByteString(f"auto_transfer_{self._count}")
        result = new(cls, type=kind, owner=None, index=0, name=None, auto_name=name, tag=_tag())
        transfer = new(f"{_CUDA}.basic_ops.{op}", **self._compiler)
        result.attrs["owner"] = new(
            "theano.gof.graph.Apply", op=transfer, inputs=[operand], outputs=[result], tag=_tag()
        )
        return result


def _tag() -> Instance:
    # It is an old-style class under Python 2, which only a plain call can make in both Pythons.
    return Instance(named("theano.gof.utils.scratchpad"))
