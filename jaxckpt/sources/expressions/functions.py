"""Expressions that call a user's function: on a region at a time, or once on whole arrays."""

import contextlib
import dataclasses
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt.devices.transfers import moving_bytes
from jaxckpt.errors import MismatchError
from jaxckpt.mapping.via import are_close
from jaxckpt.sources.expressions.base import Expression, Part, inputs_first
from jaxckpt.sources.lazy import new_array
from jaxckpt.text import printable
from jaxckpt.tree.dtypes import DType, cast, is_floating, is_numeric, native
from jaxckpt.tree.float_casts import counted_cast
from jaxckpt.tree.outline import ArraySpec, Grid, Region, Shape, extent, slices
from jaxckpt.tree.paths import KeyPath, format_path, label

_TILE_ELEMENTS = 1 << 17
"""What an elementwise function gets at a time, so that its temporaries stay in the CPU's cache."""
_PROBED_AXES = 6
_TO_WIDEN = "Give defer a like= with a dtype that holds them."


@dataclasses.dataclass(frozen=True)
class Function:
    """A user's function, with a gap in its arguments for each array.

    Attributes:
        code: The function.
        structure: That of the tuple of its arguments, which may be pytrees.
        leaves: Their leaves, with None in each gap.
        has_64_bits: Whether JAX must keep 64-bit values while it runs.
    """

    code: Callable[..., Any]
    structure: Any
    leaves: tuple[Any, ...]
    has_64_bits: bool

    def __call__(self, *arrays: Any) -> Any:
        remaining = iter(arrays)
        leaves = [next(remaining) if leaf is None else leaf for leaf in self.leaves]
        return self.code(*self.structure.unflatten(leaves))

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """Give a block the same settings of JAX on every thread, and at every time."""
        with moving_bytes(), jax.enable_x64(self.has_64_bits), np.errstate(all="ignore"):
            yield

    def recipe(self) -> Any:
        """Return what can be compared of it between processes, which is little."""
        name = getattr(self.code, "__name__", "")
        return [name, [repr(leaf) for leaf in self.leaves if np.isscalar(leaf)]]


def widened(dtype: DType) -> DType:
    """Return the dtype in which an elementwise function gets values."""
    return np.dtype(np.float32) if is_floating(dtype) and dtype.itemsize < 4 else native(dtype)


# --- A region at a time ---


class Elementwise(Expression):
    """The result of a function that makes each element from those at the same place.

    Args:
        dtypes: The dtype in which the function gets each input.
    """

    def __init__(
        self,
        spec: ArraySpec,
        inputs: Sequence[Expression],
        function: Function,
        dtypes: Sequence[DType],
    ) -> None:
        super().__init__(spec, inputs)
        self._dtypes = tuple(dtypes)
        self._function = function
        self._has_passed_probe = math.prod(spec.shape) <= 1

    def needs(self, region: Region) -> list[Part]:
        # An input without axes is a constant, such as the weight of one checkpoint in an average.
        return [(one, region if one.spec.shape else ()) for one in self.inputs]

    def make(self, region: Region, values: list[np.ndarray], path: KeyPath) -> np.ndarray:
        result = new_array(extent(region), self.spec.dtype)
        with self._function.settings():
            for tile in Grid.of_slabs(result.shape, 1, _TILE_ELEMENTS):
                parts = [one[slices(tile)] if one.ndim else one.copy() for one in values]
                result[slices(tile)] = self._tile(parts, extent(tile), path)
        return result

    def _tile(self, values: list[np.ndarray], shape: Shape, path: KeyPath) -> np.ndarray:
        arguments = list(map(_own, map(cast, values, self._dtypes)))
        places = [] if self._has_passed_probe else _places_to_probe(self.spec.shape, shape)
        # The function may change its arguments, so the samples are taken first.
        samples = [[_sample(one, flat) for one in arguments] for flat in places]
        result = self._call(arguments, shape, path)
        for flat, sample in zip(places, samples, strict=True):
            self._probe(sample, result.flat[flat], is_alone=result.size == 1, path=path)
        return _in_dtype(result, self.spec.dtype, path)

    def recipe(self) -> Any:
        return self._function.recipe()

    def _call(self, arguments: Sequence[np.ndarray], shape: Shape, path: KeyPath) -> np.ndarray:
        hint = "With elementwise=True, the function gets NumPy arrays with any region of it."
        with _naming(path, hint):
            result = self._function(*arguments)
        values = _as_array(result, path)
        if values.shape != shape:
            raise not_elementwise(path, f"turns the shape {shape} into {values.shape}")
        return values

    def _probe(
        self, sample: list[np.ndarray], expected: np.ndarray, *, is_alone: bool, path: KeyPath
    ) -> None:
        """Refuse a function whose results change when some real values get other neighbours."""
        arrays = [one for one in sample if one.ndim]
        if not all(is_numeric(one.dtype) for one in (expected, *arrays)):
            return
        compared = slice(None)
        if is_alone:  # A region of one value has no other, so a neighbour is made up.
            compared = slice(-1)
            for one in arrays:
                one.flat[-1] = one.flat[0] == 0
        found = self._call([one.copy() for one in sample], expected.shape, path)
        if are_close(found.flat[compared], expected.flat[compared]):
            # Values that are all equal have shown little, and the next tile is probed too.
            if any(one.tobytes() != np.roll(one, 1).tobytes() for one in arrays):
                self._has_passed_probe = True
        # A function that adds noise never gives the same result twice, and cannot be judged.
        elif self._call(sample, expected.shape, path).tobytes() == found.tobytes():
            raise not_elementwise(path, "gives a value another result beside other values")


def _places_to_probe(array: Shape, tile: Shape) -> list[np.ndarray]:
    """Return two small arrays of flat positions, one for each half of a tile.

    Each has a length of two along the array's long axes, even where the tile has only one row.
    """
    long_axes = [axis for axis, length in enumerate(array) if length > 1][:_PROBED_AXES]
    shape = [2 if axis in long_axes else 1 for axis in range(len(array))]
    positions = np.linspace(0, math.prod(tile) - 1, 2 * math.prod(shape)).round().astype(np.int64)
    return list(positions.reshape(2, *shape))


def _sample(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.array(values.flat[places] if values.ndim else values)


def not_elementwise(path: KeyPath, finding: str) -> MismatchError:
    """Return the error for a function that was wrongly said to be elementwise."""
    return MismatchError(
        f"The function for {printable(label(path))} is not elementwise: it {finding}. Leave out "
        "elementwise=True, and it gets whole arrays.",
        leaves=(format_path(path),),
    )


# --- All at once ---


class Whole(Expression):
    """An array that can only be made all at once. Its regions are then cut from that."""

    def needs(self, region: Region) -> list[Part]:
        return []

    def make(self, region: Region, values: list[np.ndarray], path: KeyPath) -> np.ndarray:
        raise AssertionError("a whole array is made before any region of it is wanted")

    @abstractmethod
    def make_whole(self, values: list[np.ndarray], path: KeyPath) -> np.ndarray:
        """Return the array from its whole inputs. The result may be memory of the user's."""


class Computed(Whole):
    """The result of any function.

    One that JAX has traced gets JAX arrays, so that it means what it did then: the mean of
    bfloat16 values, for one, is summed in float32 by JAX and not by NumPy. Others get NumPy arrays.
    """

    def __init__(
        self, spec: ArraySpec, inputs: Sequence[Expression], function: Function, is_traced: bool
    ) -> None:
        super().__init__(spec, inputs)
        self._function = function
        self._is_traced = is_traced

    def make_whole(self, values: list[np.ndarray], path: KeyPath) -> np.ndarray:
        arguments: list[Any] = [cast(one, native(one.dtype)) for one in values]
        hint = "" if self._is_traced else "With like=, the function gets NumPy arrays."
        with self._function.settings(), _naming(path, hint):
            arguments = list(map(jax.device_put if self._is_traced else _own, arguments))
            result = _as_array(self._function(*arguments), path)
        if result.shape != self.spec.shape:
            raise MismatchError(
                f"The function for {printable(label(path))} has returned the shape {result.shape}, "
                f"and defer was promised {self.spec.shape}. Correct the function, or its like=.",
                leaves=(format_path(path),),
            )
        return _in_dtype(result, self.spec.dtype, path)

    def recipe(self) -> Any:
        return self._function.recipe()


class Reordered(Whole):
    """An array with its rows along one axis in another order."""

    def __init__(self, base: Expression, axis: int, order: np.ndarray) -> None:
        shape = (*base.spec.shape[:axis], len(order), *base.spec.shape[axis + 1 :])
        super().__init__(dataclasses.replace(base.spec, shape=shape), [base])
        self._axis = axis
        self._order = order

    def make_whole(self, values: list[np.ndarray], path: KeyPath) -> np.ndarray:
        return values[0].take(self._order, self._axis)

    def recipe(self) -> Any:
        return [self._axis, self._order.tobytes()]


class Cutting(Whole):
    """A small array that is cut from large whole ones. Once it is made, those need not be kept."""

    def __init__(self, base: Expression) -> None:
        super().__init__(base.spec, [base])

    def make_whole(self, values: list[np.ndarray], path: KeyPath) -> np.ndarray:
        return values[0]

    def recipe(self) -> Any:
        return None


def wholes_in(expressions: Sequence[Expression]) -> tuple[Whole, ...]:
    """Return the whole arrays that must be known before regions of some expressions are made."""
    above = inputs_first(expressions, lambda one: () if isinstance(one, Whole) else one.inputs)
    return tuple(one for one in above if isinstance(one, Whole))


def cut_early(argument: Expression) -> Expression:
    """Return an argument of a whole function in the form that holds least until the call."""
    held = sum(one.spec.nbytes for one in wholes_in([argument]))
    return Cutting(argument) if held > argument.spec.nbytes else argument


# --- What both kinds share ---


def _own(values: np.ndarray) -> np.ndarray:
    """Return values that a function may change."""
    return values if values.flags.writeable else values.copy()


@contextlib.contextmanager
def _naming(path: KeyPath, hint: str) -> Iterator[None]:
    """Let an error of the user's own code say which leaf it was for."""
    try:
        yield
    except Exception as error:
        error.add_note(f"jaxckpt was computing {printable(label(path))}. {hint}".strip())
        raise


def _as_array(result: Any, path: KeyPath) -> np.ndarray:
    if isinstance(result, int | float | complex) or hasattr(result, "__array__"):
        return np.asarray(result)
    raise MismatchError(
        f"The function for {printable(label(path))} has returned a {type(result).__name__}. Let it "
        "return one array, and call defer once for each.",
        leaves=(format_path(path),),
    )


def _in_dtype(result: np.ndarray, dtype: DType, path: KeyPath) -> np.ndarray:
    """Round a result to the dtype that was promised, unless more than digits would be lost."""
    if result.dtype == dtype:
        return result
    are_numbers = is_numeric(result.dtype) and is_numeric(dtype)
    if not are_numbers or (result.dtype.kind == "c" and dtype.kind != "c"):
        raise MismatchError(
            f"The function for {printable(label(path))} has returned {result.dtype}, and defer was "
            f"promised {dtype}. {_TO_WIDEN}",
            leaves=(format_path(path),),
        )
    return counted_cast(result, dtype, path, _TO_WIDEN, range_cure=_TO_WIDEN)
