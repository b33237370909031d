"""`predict`: batched inference.

Data of any kind is cut into batches of NumPy arrays, with one "row" for each example. Each batch
goes to the devices and through the compiled function while the next is prepared.
"""

import copy
import functools
import inspect
import itertools
import math
import numbers
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding
from xxhash import xxh3_128_digest

from jaxckpt.api.argument_errors import explains_slips
from jaxckpt.devices.layouts import find_device
from jaxckpt.errors import MismatchError, UnsupportedError
from jaxckpt.runtime.context import progress
from jaxckpt.tree.dtypes import cast, on_device

_AHEAD = 2
"""One batch computes while the next is prepared and the one before is fetched."""


@explains_slips
def predict(
    fn: Callable[..., Any],
    data: Any,
    *,
    batch_size: int = 256,
    to: str | jax.Device | Mesh | Sharding | None = None,
    preprocess: Callable[..., Any] | None = None,
    postprocess: Callable[..., Any] | None = None,
    keep_inputs: bool = False,
    collate: Callable[[list[Any]], Any] | None = None,
) -> Any:
    """Run `fn` over `data` in batches, and return its outputs as NumPy arrays.

    The result is that of a plain loop over the batches, also if `fn` uses a batch's statistics.
    `fn` must return arrays with one row per example. It is compiled once for each shape of batch,
    and so a second time if the last batch is smaller.

    Args:
        fn: A JAX function of one batch, which may close over its weights. A tuple is spread over
            the arguments of a function that needs several or takes `*args`. The same goes for
            `preprocess` and `postprocess`.
        data: An array (it may be memory-mapped, or an HDF5 dataset), a dict, tuple or other pytree
            of arrays, or a list, dataset or iterator of single examples.
        batch_size: The number of examples in a batch.
        to: Where to compute: a device or its name, a `Mesh`, over all of whose devices each batch
            is split, or the `Sharding` of a batch.
        preprocess: Turns each batch of NumPy arrays into the input of `fn`, on the host. It gets a
            copy, so it may work in place, and it may return the same buffer each time.
        postprocess: Turns each batch of outputs, as NumPy arrays, into what is kept.
        keep_inputs: Also return the inputs, as `fn` got them.
        collate: Makes a batch from a list of examples, for example by padding them, before
            `preprocess`. `fn` compiles once for each shape that it gives.

    Returns:
        The concatenated outputs in their own structure, or the pair `(outputs, inputs)`.

    Raises:
        MismatchError: The examples differ in shape, an array has no row per example, or an
            integer needs 64 bits while x64 is off.

    Examples:
        >>> rows = np.ones((1000, 3), "float32")
        >>> jaxckpt.predict(lambda x: x @ state["params"]["w"], rows, batch_size=64).shape
        (1000, 2)
    """
    if not isinstance(batch_size, numbers.Integral) or batch_size < 1:
        raise MismatchError(f"batch_size must be a positive integer, not {batch_size!r}.")
    sharding = _batch_sharding(to)
    batches, total = _in_batches(data, batch_size, collate)
    if preprocess is not None:
        batches = (_call(preprocess, batch) for batch in batches)
    outputs = []
    inputs = []
    with progress("Predicting", total, unit="items") as advance:
        for result in _run_ahead(_dispatch(fn, batches, sharding)):
            output = _take_rows(jax.device_get(result.outputs), 0, result.rows)
            if postprocess is not None:
                output = _call(postprocess, output)
                output = _take_rows(output, 0, _count_rows(output, "the result of postprocess"))
            outputs.append(output)
            if keep_inputs:
                inputs.append(result.inputs)
            advance(result.rows)
    return (_join_rows(outputs), _join_rows(inputs)) if keep_inputs else _join_rows(outputs)


# --- Cutting data into batches ---


def _in_batches(
    data: Any, batch_size: int, collate: Callable[[list[Any]], Any] | None = None
) -> tuple[Iterator[Any], int | None]:
    """Return the batches of `data`, and its number of examples where that is known."""
    # JAX takes a mapping of a class that it does not know for a leaf, and would not look inside.
    if isinstance(data, Mapping) and jax.tree_util.all_leaves([data]):
        data = dict(data)
    if _holds_arrays(data):
        total = _count_rows(data, "the data")
        starts = range(0, max(total, 1), batch_size)  # Data with no rows makes one empty batch.
        batches = (_take_rows(data, start, start + batch_size) for start in starts)
        if collate is None:
            return batches, total
        return _collated(map(_as_examples, batches), collate), total
    chunks = _chunks(_examples(data), batch_size, as_arrays=collate is None)
    length = len(data) if isinstance(data, Sized) else None
    if collate is None:
        return _stacked(chunks), length
    return _collated(chunks, collate), length


def _holds_arrays(data: Any) -> bool:
    """Tell whether data is an array or a pytree of arrays, and not a series of examples."""
    if isinstance(data, list):
        return False
    return hasattr(data, "shape") or not jax.tree_util.all_leaves([data])


def _examples(data: Any) -> Iterator[Any]:
    if not isinstance(data, str | bytes):
        # Many datasets never raise IndexError, so their length has to end the loop.
        if isinstance(data, Sized) and hasattr(data, "__getitem__"):
            return (data[index] for index in range(len(data)))
        if isinstance(data, Iterable):
            return iter(data)
    raise UnsupportedError(
        f"Cannot take batches from a {type(data).__name__}. Pass an array, a dict or tuple of "
        "arrays, or a list, dataset or iterator of examples."
    )


def _chunks(examples: Iterator[Any], batch_size: int, as_arrays: bool) -> Iterator[list[Any]]:
    """Yield the examples of each batch, as a list."""
    # Each example is copied as it arrives, because a generator may reuse its buffer.
    copies: Iterator[Any]
    if as_arrays:
        copies = (jax.tree.map(_copy, example, is_leaf=_is_column) for example in examples)
    else:
        copies = map(copy.deepcopy, examples)
    chunk = list(itertools.islice(copies, batch_size))
    if not chunk:
        raise MismatchError("The dataset has no examples, so the output's shape is unknown.")
    while chunk:
        yield chunk
        chunk = list(itertools.islice(copies, batch_size))


def _as_examples(batch: Any) -> list[Any]:
    rows = range(_count_rows(batch, "the data"))
    return [jax.tree.map(operator.itemgetter(row), batch) for row in rows]


def _collated(chunks: Iterator[list[Any]], collate: Callable[[list[Any]], Any]) -> Iterator[Any]:
    for chunk in chunks:
        examples = len(chunk)  # This comes first, since `collate` may change the list.
        batch = collate(chunk)
        rows = _count_rows(batch, "the result of collate")
        if rows != examples:
            raise MismatchError(
                f"collate made {rows} rows of {examples} examples. Put the batch axis first."
            )
        yield _take_rows(batch, 0, rows)


def _stacked(chunks: Iterator[list[Any]]) -> Iterator[Any]:
    start = 0
    for chunk in chunks:
        try:
            batch = jax.tree.map(lambda *leaves: np.stack(leaves), *chunk)
        except ValueError as error:
            raise MismatchError(
                f"Examples {start} to {start + len(chunk) - 1} differ in shape or structure "
                f"({error}). Pad them to one shape, as collate= can. A list counts as a list of "
                "examples: to pass several arrays, use a tuple or a dict."
            ) from None
        yield batch
        start += len(chunk)


# --- The rows of a pytree of arrays ---


def _count_rows(tree: Any, what: str) -> int:
    """Return the length that all the arrays of `tree` share. An error calls the tree `what`."""
    shapes = {
        jax.tree_util.keystr(path, simple=True, separator="/") or "the array": np.shape(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_column)
    }
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) != 1 or lengths == {()}:
        listing = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
        raise MismatchError(
            f"Every array in {what} needs one row per example, but {listing or 'there is none'}."
        )
    return lengths.pop()[0]


def _take_rows(tree: Any, start: int, stop: int) -> Any:
    """Return a copy of some rows of each array. Only those are read from an array on disk."""
    return jax.tree.map(lambda leaf: _copy(leaf[start:stop]), tree, is_leaf=_is_column)


def _copy(values: Any) -> np.ndarray:
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise UnsupportedError(
            "An array has masked values, which JAX cannot hold. Fill them first."
        )
    return np.asarray(values).copy()


def _zero_rows(tree: Any, size: int) -> Any:
    """Return a batch like `tree`, with some rows of zeros."""
    return jax.tree.map(lambda array: np.zeros((size, *array.shape[1:]), array.dtype), tree)


def _join_rows(batches: list[Any]) -> Any:
    """Concatenate batches that have one structure."""

    def join(*parts: Any) -> np.ndarray:
        shapes = list(dict.fromkeys(np.shape(part)[1:] for part in parts))
        if len(shapes) > 1:
            raise MismatchError(
                f"The rows of one batch have the shape {shapes[0]}, and those of another "
                f"{shapes[1]}, so they cannot be joined. Pad every batch to one shape, or cut the "
                "results to one in postprocess."
            )
        return np.concatenate(parts)

    return jax.tree.map(join, *batches, is_leaf=_is_column)


def _is_column(node: Any) -> bool:
    """Whether a node is a list of numbers or strings, maybe nested, which counts as one array."""
    if not isinstance(node, list) or not node:
        return False
    return isinstance(node[0], numbers.Number | str | np.generic) or _is_column(node[0])


# --- Running the function ---


class _Result(NamedTuple):
    """One batch, whose outputs may still be on their way."""

    inputs: Any
    outputs: Any
    rows: int


def _dispatch(
    fn: Callable[..., Any], batches: Iterator[Any], sharding: Sharding | None
) -> Iterator[_Result]:
    """Start each batch's transfer, computation and return, without waiting for any of them."""
    compiled = _Compiled(functools.partial(_call, fn), sharding)
    for batch in batches:
        rows = _count_rows(batch, "a batch")
        # The device reads this copy while `preprocess` may already be refilling its buffer.
        inputs = _take_rows(batch, 0, rows)
        # Few functions take an empty batch, so zeros are used to find the shape of its output.
        size = rows or _parts(sharding)
        values = _with_exact_integers(inputs if rows else _zero_rows(inputs, size))
        outputs = compiled(jax.device_put(values, _dividing(sharding, size)))
        returned = _count_rows(outputs, "the output of fn")
        if returned != size:
            raise MismatchError(
                f"fn returned {returned} rows for a batch of {size}. Put the batch axis first."
            )
        yield _Result(inputs, jax.copy_to_host_async(outputs), rows)


def _run_ahead(results: Iterator[_Result]) -> Iterator[_Result]:
    """Yield each result only once the next few batches have been started."""
    pending: deque[_Result] = deque()
    for result in results:
        pending.append(result)
        if len(pending) > _AHEAD:
            yield pending.popleft()
    yield from pending


def _call(fn: Callable[..., Any], batch: Any) -> Any:
    """Call one of the user's functions, and spread a tuple if it takes several arguments."""
    return fn(*batch) if isinstance(batch, tuple) and _takes_several(fn) else fn(batch)


def _takes_several(fn: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # Some builtins have no signature.
        return False
    required = 0
    for parameter in parameters:
        if parameter.kind is parameter.VAR_POSITIONAL:
            return True
        is_positional = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        if is_positional and parameter.default is parameter.empty:
            required += 1
    return required > 1


def _with_exact_integers(batch: Any) -> Any:
    """Narrow a batch's integers as JAX would, but refuse those that it would wrap around."""

    def narrow(path: Any, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind not in "iu":
            return array
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return cast(array, on_device(array.dtype), f"{name} in a batch" if name else "A batch")

    return jax.tree.map_with_path(narrow, batch)


class _Compiled:
    """Like `jax.jit`, but the weights that `fn` closes over become arguments.

    As constants they would be copied into the program and folded, which takes seconds a layer.
    """

    def __init__(self, fn: Callable[[Any], Any], sharding: Sharding | None) -> None:
        self._fn = fn
        self._sharding = sharding
        self._programs: dict[Any, Callable[[Any], Any]] = {}
        """By the structure of a batch and the types of its arrays."""
        self._weights: dict[Any, tuple[Any, jax.Array]] = {}
        """Each weight with its copy on the devices. Holding the first keeps its id from reuse."""

    def __call__(self, batch: Any) -> Any:
        leaves, structure = jax.tree.flatten(batch)
        key = structure, *map(jax.typeof, leaves)
        if key not in self._programs:
            self._programs[key] = self._build(batch)
        return self._programs[key](batch)

    def _build(self, batch: Any) -> Callable[[Any], Any]:
        sharding = self._sharding
        traced, shapes = jax.make_jaxpr(self._fn, return_shape=True)(batch)
        weights = {
            index: self._on_devices(constant)
            for index, constant in enumerate(traced.consts)
            if isinstance(constant, jax.Array | np.ndarray) and constant.size > 1
        }

        def predict_batch(weights: dict[int, jax.Array], batch: Any) -> Any:
            constants = [weights.get(index, other) for index, other in enumerate(traced.consts)]
            arrays = [_split_unevenly(array, sharding) for array in jax.tree.leaves(batch)]
            outputs = jax.core.eval_jaxpr(traced.jaxpr, constants, *arrays)
            return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

        return functools.partial(jax.jit(predict_batch), weights)

    def _on_devices(self, weight: Any) -> jax.Array:
        """Return the one copy of a weight that all programs share."""
        key = _identity(weight)
        if key not in self._weights:
            self._weights[key] = weight, _beside_batches(weight, self._sharding)
        return self._weights[key][1]


def _identity(weight: Any) -> Any:
    """Return what tells weights apart. Each trace makes a new object of a NumPy array."""
    if isinstance(weight, jax.Array):
        return id(weight)
    content = np.ascontiguousarray(weight).view(np.uint8)
    return jax.typeof(weight), xxh3_128_digest(content.data)


def _beside_batches(weight: Any, sharding: Sharding | None) -> jax.Array:
    """Copy a weight to each device that gets batches, unless it is already spread over those."""
    if isinstance(sharding, NamedSharding):
        current = getattr(weight, "sharding", None)
        if isinstance(current, NamedSharding) and current.mesh == sharding.mesh:
            return weight
        sharding = NamedSharding(sharding.mesh, PartitionSpec())
    return jax.device_put(weight, sharding)


# --- Spreading a batch over devices ---


def _batch_sharding(to: Any) -> Sharding | None:
    if isinstance(to, str):
        to = find_device(to)
    if isinstance(to, jax.Device):
        return jax.sharding.make_single_device_sharding(to)
    if isinstance(to, Mesh):
        return NamedSharding(to, PartitionSpec(to.axis_names))
    if to is None or isinstance(to, Sharding):
        return to
    raise UnsupportedError(
        f"predict cannot run on a {type(to).__name__}. Pass a device, its name, a Mesh or a "
        "Sharding as `to`."
    )


def _batch_axes(sharding: Sharding | None) -> dict[str, int]:
    """Return the mesh axes over which a sharding cuts the batch axis, with their sizes."""
    if not isinstance(sharding, NamedSharding) or not sharding.spec:
        return {}
    return {name: sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec[0])}


def _parts(sharding: Sharding | None) -> int:
    """Return into how many parts a sharding cuts the batch axis."""
    return math.prod(_batch_axes(sharding).values())


def _dividing(sharding: Sharding | None, rows: int) -> Sharding | None:
    """Return the sharding that cuts some rows into the most equal parts. JAX holds no others."""
    if not isinstance(sharding, NamedSharding) or rows % _parts(sharding) == 0:
        return sharding
    sizes = _batch_axes(sharding)
    parts = {
        names: math.prod(sizes[name] for name in names)
        for length in range(len(sizes))
        for names in itertools.combinations(sizes, length)
    }
    best = max((names for names in parts if rows % parts[names] == 0), key=parts.__getitem__)
    return sharding.update(spec=PartitionSpec(best or None, *sharding.spec[1:]))


def _split_unevenly(array: jax.Array, sharding: Sharding | None) -> jax.Array:
    """Spread the work on a batch that does not divide. The compiler can, on automatic axes."""
    if not isinstance(sharding, NamedSharding) or len(array) % _parts(sharding) == 0:
        return array
    if set(sharding.mesh.axis_types) != {AxisType.Auto}:
        return array
    return jax.lax.with_sharding_constraint(array, sharding)
