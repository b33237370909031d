"""Batched inference."""

import functools
import inspect
import itertools
import math
import numbers
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding
from xxhash import xxh3_128_digest

from jaxckpt.context import progress
from jaxckpt.devices.layouts import find_device
from jaxckpt.errors import MismatchError, UnsupportedError
from jaxckpt.inference.batches import count_rows, in_batches, join_rows, take_rows, zero_rows
from jaxckpt.operations.slips import explains_slips
from jaxckpt.tree.dtypes import cast, on_device

# One batch computes while the next is prepared and the one before is fetched.
_AHEAD = 2


class _Result(NamedTuple):
    inputs: Any
    outputs: Any
    rows: int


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
    batches, total = in_batches(data, batch_size, collate)
    if preprocess is not None:
        batches = (_call(preprocess, batch) for batch in batches)
    outputs, inputs = [], []
    with progress("Predicting", total, unit="items") as advance:
        for result in _run_ahead(_dispatch(fn, batches, sharding)):
            output = take_rows(jax.device_get(result.outputs), 0, result.rows)
            if postprocess is not None:
                output = _call(postprocess, output)
                output = take_rows(output, 0, count_rows(output, "the result of postprocess"))
            outputs.append(output)
            if keep_inputs:
                inputs.append(result.inputs)
            advance(result.rows)
    return (join_rows(outputs), join_rows(inputs)) if keep_inputs else join_rows(outputs)


def _dispatch(
    fn: Callable[..., Any], batches: Iterator[Any], sharding: Sharding | None
) -> Iterator[_Result]:
    """Start each batch's transfer, computation and return, without waiting for any of them."""
    compiled = _compile(lambda batch: _call(fn, batch), sharding)
    for batch in batches:
        rows = count_rows(batch, "a batch")
        # The device reads this copy while `preprocess` may already be refilling its buffer.
        inputs = take_rows(batch, 0, rows)
        # Few functions take an empty batch, so zeros are used to find the shape of its output.
        size = rows or _parts(sharding)
        values = _with_exact_integers(inputs if rows else zero_rows(inputs, size))
        outputs = compiled(jax.device_put(values, _dividing(sharding, size)))
        if (returned := count_rows(outputs, "the output of fn")) != size:
            raise MismatchError(
                f"fn returned {returned} rows for a batch of {size}. Put the batch axis first."
            )
        yield _Result(inputs, jax.copy_to_host_async(outputs), rows)


def _with_exact_integers(batch: Any) -> Any:
    """Narrow a batch's integers as JAX would, but refuse those that it would wrap around."""

    def narrow(path: Any, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind not in "iu":
            return array
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return cast(array, on_device(array.dtype), f"{name} in a batch" if name else "A batch")

    return jax.tree.map_with_path(narrow, batch)


def _compile(fn: Callable[[Any], Any], sharding: Sharding | None) -> Callable[[Any], Any]:
    """Like `jax.jit`, but the weights that `fn` closes over become arguments.

    As constants they would be copied into the program and folded, which takes seconds a layer.
    """
    programs: dict[Any, Callable[[Any], Any]] = {}
    copies: dict[Any, tuple[Any, jax.Array]] = {}

    def on_devices(weight: Any) -> jax.Array:
        # All programs share one copy. The original is kept too, so that its id is not reused.
        key = _identity(weight)
        if key not in copies:
            copies[key] = weight, _beside_batches(weight, sharding)
        return copies[key][1]

    def build(batch: Any) -> Callable[[Any], Any]:
        traced, shapes = jax.make_jaxpr(fn, return_shape=True)(batch)
        weights = {
            index: on_devices(constant)
            for index, constant in enumerate(traced.consts)
            if isinstance(constant, jax.Array | np.ndarray) and constant.size > 1
        }

        def predict_batch(weights: dict[int, jax.Array], batch: Any) -> Any:
            constants = [weights.get(index, other) for index, other in enumerate(traced.consts)]
            arrays = [_split_unevenly(array, sharding) for array in jax.tree.leaves(batch)]
            outputs = jax.core.eval_jaxpr(traced.jaxpr, constants, *arrays)
            return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

        return functools.partial(jax.jit(predict_batch), weights)

    def call(batch: Any) -> Any:
        leaves, structure = jax.tree.flatten(batch)
        key = structure, *map(jax.typeof, leaves)
        if key not in programs:
            programs[key] = build(batch)
        return programs[key](batch)

    return call


def _identity(weight: Any) -> Any:
    """Return what tells weights apart. Each trace makes a new object of a NumPy array."""
    if isinstance(weight, jax.Array):
        return id(weight)
    content = np.ascontiguousarray(weight).view(np.uint8)
    return jax.typeof(weight), xxh3_128_digest(content.data)


def _beside_batches(weight: Any, sharding: Sharding | None) -> jax.Array:
    """Copy a weight to each device that gets batches, unless it is already spread over those."""
    if isinstance(sharding, NamedSharding):
        own = getattr(weight, "sharding", None)
        if isinstance(own, NamedSharding) and own.mesh == sharding.mesh:
            return weight
        sharding = NamedSharding(sharding.mesh, PartitionSpec())
    return jax.device_put(weight, sharding)


def _run_ahead(results: Iterator[_Result]) -> Iterator[_Result]:
    pending: deque[_Result] = deque()
    for result in results:
        pending.append(result)
        if len(pending) > _AHEAD:
            yield pending.popleft()
    yield from pending


def _call(fn: Callable[..., Any], batch: Any) -> Any:
    return fn(*batch) if isinstance(batch, tuple) and _takes_several(fn) else fn(batch)


def _takes_several(fn: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # Some builtins have no signature.
        return False
    positional = [p for p in parameters if p.kind <= p.VAR_POSITIONAL and p.default is p.empty]
    return len(positional) > 1 or any(p.kind is p.VAR_POSITIONAL for p in positional)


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
