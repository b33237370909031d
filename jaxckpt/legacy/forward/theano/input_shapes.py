"""What a graph shows of the shapes of its inputs, such as a width that must fit a matrix.

Each axis of each variable gets a `Length`, and an op joins those that it needs to be equal.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jaxckpt import pickles
from jaxckpt.legacy.arrays.graphs import owner_of
from jaxckpt.legacy.arrays.variables import attribute, value_of
from jaxckpt.legacy.forward.theano import image_sizes
from jaxckpt.legacy.forward.theano.graph import Graph, declared_shape
from jaxckpt.legacy.forward.theano.inner_graphs import inner_variables, scan_form
from jaxckpt.legacy.forward.theano.lengths import Length, Lengths, join
from jaxckpt.legacy.forward.theano.stabilize import op_name
from jaxckpt.pickles import Instance

_UNCHANGED = """Softmax LogSoftmax SoftmaxWithBias HostFromGpu GpuFromHost GpuToGpu GpuContiguous
    CpuContiguous Rebroadcast Unbroadcast SpecifyShape Assert ViewOp DeepCopyOp IncSubtensor
    AdvancedIncSubtensor1 AdvancedIncSubtensor CumsumOp CumOp GradClip ZeroGrad DisconnectedGrad
    Print SortOp MultinomialFromUniform""".split()  # noqa: SIM905


def input_shapes(
    outputs: Sequence[Instance], inputs: Sequence[Instance]
) -> list[tuple[int | None, ...]]:
    """Return the shape of each input, with None for each length that the graph leaves open."""
    solver = _Solver(set(inputs))
    solver.follow(Graph(outputs, inputs))
    solver.size_images()
    return [tuple(length.find().value for length in solver.shape(variable)) for variable in inputs]


class _Solver:
    def __init__(self, inputs: set[Instance]) -> None:
        self._inputs = inputs
        self._shapes: dict[Instance, Lengths] = {}
        self._numbers: dict[Instance, Lengths] = {}
        """The values of the integer scalars and vectors that are made of lengths."""
        self._flattened: list[tuple[Instance, Length]] = []

    def shape(self, variable: Instance) -> Lengths:
        if variable not in self._shapes:
            stored = (
                value_of(variable)
                if "container" in variable
                else pickles.to_array(variable.get("data"))
            )
            known = (
                declared_shape(variable)
                if stored is None or variable in self._inputs
                else stored.shape
            )
            self._shapes[variable] = list(map(Length, known))
        return self._shapes[variable]

    def follow(self, graph: Graph) -> None:
        for node in graph.applications:
            name = op_name(node)
            name = node["op"]["core_op"].class_name if name == "Blockwise" else name
            self._follow_numbers(name, node)
            rule = (
                self._elementwise
                if "scalar_op" in node["op"] and "Elemwise" in node["op"].class_name
                else self._rule(name)
            )
            if rule is not None:
                rule(node, *map(self.shape, (node["outputs"][0], *node["inputs"])))

    def _numbers_in(self, variable: Instance) -> Lengths:
        if variable in self._numbers:
            return self._numbers[variable]
        numbers = _constant(variable)
        if numbers is not None:
            return [Length(number if number >= 0 else None) for number in numbers]
        return [Length() for _ in range(not declared_shape(variable))]

    def _follow_numbers(self, name: str, node: Instance) -> None:
        out, *_ = node["outputs"]
        inputs = node["inputs"]
        if name == "Shape":
            self._numbers[out] = self.shape(inputs[0])
        elif name == "Shape_i":
            self._numbers[out] = [self.shape(inputs[0])[pickles.to_scalar(node["op"]["i"])]]
        elif name == "MakeVector" or (name == "Cast" and inputs[0] in self._numbers):
            self._numbers[out] = [
                length for variable in inputs for length in self._numbers_in(variable)
            ]
        elif name == "Mul":
            # `tensordot` multiplies lengths together, starting from 1.
            factors = [x for x in inputs if _constant(x) != [1]]
            if len(factors) == 1:
                self._numbers[out] = self._numbers_in(factors[0])
        elif name == "Subtensor" and inputs[0] in self._numbers and not declared_shape(out):
            index = (
                _constant(inputs[1])
                if inputs[1:]
                else list(map(pickles.to_scalar, node["op"]["idx_list"]))
            )
            lengths = self._numbers[inputs[0]]
            if index and type(index[0]) is int and -len(lengths) <= index[0] < len(lengths):
                self._numbers[out] = [lengths[index[0]]]

    def _from_numbers(self, node: Instance, out: Lengths, *_: Lengths) -> None:
        skipped = op_name(node).removeprefix("Gpu") == "Alloc"
        join(
            out,
            [
                length
                for variable in node["inputs"][skipped:]
                for length in self._numbers_in(variable)
            ],
        )

    def _reshape(self, node: Instance, out: Lengths, x: Lengths, _: Lengths) -> None:
        join(out, self._numbers_in(node["inputs"][1]))
        sizes = [length.find().value for length in out[1:]]
        # Rows of a matrix that become images have as many elements as those.
        if len(x) == 2 and len(out) > 2 and None not in sizes:
            join(x, [out[0], Length(math.prod(filter(None, sizes)))])

    def _flatten(self, node: Instance, out: Lengths, x: Lengths) -> None:
        join(out if len(out) == len(x) else out[:-1], x)
        if (len(x), len(out)) == (4, 2):
            self._flattened.append((node["inputs"][0], out[1]))

    def size_images(self) -> None:
        for images, width in self._flattened:
            total = width.find().value
            channels = self.shape(images)[1].find().value
            if not (total and channels):
                continue
            area = total // channels
            found = image_sizes.side_of_input(images, area, self._inputs, self.shape)
            if found:
                join(self.shape(found[0])[2:], [Length(found[1]), Length(found[1])])

    def _rule(self, name: str) -> Callable[..., Any] | None:
        if name not in _UNCHANGED:
            name = name.removeprefix("Gpu")
        if name in _UNCHANGED:
            return lambda _, out, x, *__: join(out, x)
        if name in (*image_sizes.CONVOLUTIONS, "AbstractConv3d", "DnnConv", "Conv"):
            return _convolution
        if name in (*image_sizes.POOLS, "DnnPool"):
            return lambda _, out, x, *__: join(out[:-2], x)
        rules: dict[str, Callable[..., Any]] = {
            "Dot": _dot,
            "Dot22": _dot,
            "Matmul": _dot,
            "Gemm": lambda node, out, z, a, x, y, b: _dot(node, out, x, y),
            "DimShuffle": _dimshuffle,
            "Subtensor": _subtensor,
            "AdvancedSubtensor1": lambda _, out, x, index: join(out, index + x[1:]),
            "Flatten": self._flatten,
            "Sum": _reduction,
            "Join": _concatenation,
            "Reshape": self._reshape,
            **dict.fromkeys(("Alloc", "AllocEmpty", "Eye"), self._from_numbers),
            **dict.fromkeys(("MatrixInverse", "Cholesky"), lambda _, out, x: join(out, x, x[::-1])),
            "Solve": _solve,
            "CrossentropyCategorical1Hot": lambda _, out, p, labels: join(out, p, labels),
            "Scan": self._scan,
        }
        return rules.get(name)

    def _elementwise(self, node: Instance, out: Lengths, *inputs: Lengths) -> None:
        for variable, shape in zip(node["inputs"], inputs, strict=True):
            for own, length, declared in zip(out, shape, declared_shape(variable), strict=False):
                if declared != 1:
                    join([own], [length])

    def _scan(self, node: Instance, _: Lengths, __: Lengths, *outer: Lengths) -> None:
        form = scan_form(node["op"])
        inputs, outputs = inner_variables(node["op"])
        counts = [1] * form.sequences + list(map(len, form.reads + form.taps))
        rows = [
            shape[1:] for shape, count in zip(outer, counts, strict=False) for _ in range(count)
        ]
        rest = outer[len(counts) :]
        for variable, shape in zip(
            inputs, [*rows, *rest[: form.shared], *rest[form.shared + form.plain :]], strict=True
        ):
            join(self.shape(variable), shape)
        self.follow(Graph(outputs, inputs))
        new = outputs[sum(map(len, form.writes)) :][: len(form.taps) + form.plain]
        for whole, row in zip(node["outputs"][len(form.reads) :], new, strict=False):
            join(self.shape(whole)[1:], self.shape(row))


def _dot(_: Instance, out: Lengths, x: Lengths, y: Lengths) -> None:
    join(x[-1:], y[-2:][:1])
    join(out, x[:-1] + y[:-2] + y[1:][-1:])


def _solve(_: Instance, out: Lengths, a: Lengths, b: Lengths) -> None:
    join(out, b)
    join(a[:1], a[1:], out[:1])


def _dimshuffle(node: Instance, out: Lengths, x: Lengths) -> None:
    for length, axis in zip(out, map(pickles.to_scalar, node["op"]["new_order"]), strict=True):
        if type(axis) is int:
            join([length], [x[axis]])


def _subtensor(node: Instance, out: Lengths, x: Lengths, *_: Lengths) -> None:
    index = list(node["op"]["idx_list"])
    slices = [
        entry if type(entry) is Instance and entry.class_name == "slice" else None
        for entry in index
    ]
    kept = [
        length
        if entry is None or (entry.args[:2] == (None, None) and entry.args[2] is None)
        else Length()
        for length, entry, n in zip(x, slices + [None] * len(x), range(len(x)), strict=False)
        if n >= len(index) or entry is not None
    ]
    join(out, kept)


def _reduction(node: Instance, out: Lengths, x: Lengths) -> None:
    axes = pickles.as_list(node["op"].get("axis"))
    if axes is not None:
        gone = {pickles.to_scalar(axis) % len(x) for axis in axes}
        join(out, [length for axis, length in enumerate(x) if axis not in gone])


def _concatenation(node: Instance, out: Lengths, _: Lengths, *parts: Lengths) -> None:
    axis = _constant(node["inputs"][0])
    if axis is not None:
        for other in set(range(len(out))) - {axis[0] % len(out)}:
            join(*([shape[other]] for shape in (out, *parts)))


def _convolution(node: Instance, out: Lengths, x: Lengths, kernel: Lengths, *_: Lengths) -> None:
    join(out, [x[0], kernel[0]])
    if node["op"].get("num_groups", 1) == 1:
        join(x[1:2], kernel[1:2])
    stated = map(
        pickles.to_scalar, (pickles.as_list(node["op"].get("imshp")) or ())[::-1][: len(x) - 1]
    )
    join(x[::-1], [Length(length if type(length) is int else None) for length in stated])


def _constant(variable: Instance) -> list[int] | None:
    maker = owner_of(variable)
    if maker is not None and op_name(maker) in ("Cast", "ScalarFromTensor"):
        variable = maker["inputs"][0]
    data = attribute(variable, "data")
    number = pickles.to_scalar(data)
    if type(number) is int:
        return [number]
    array = pickles.to_array(data)
    return None if array is None or array.dtype.kind not in "iu" else array.ravel().tolist()
