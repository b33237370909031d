"""`LazyArray`, which is all that a user sees of an expression."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Self

import jax
import numpy as np

from jaxckpt.errors import UnsupportedError
from jaxckpt.runtime import context
from jaxckpt.sources.expressions.base import Cast, Expression, Stored
from jaxckpt.sources.expressions.evaluation import ExpressionSource
from jaxckpt.sources.expressions.indexing import indexed
from jaxckpt.text import printable, size, titled_html
from jaxckpt.tree.dtypes import is_numeric, named_dtype, native
from jaxckpt.tree.outline import signature
from jaxckpt.tree.paths import KeyPath, format_path
from jaxckpt.tree.record import Unread

_TO_READ = "jaxckpt.to_device reads a tree of them, and np.asarray reads one"
_TO_COMPUTE = (
    "To compute when it is read, write jaxckpt.defer(lambda x: ..., leaf). To compute now, read "
    "it first, with jaxckpt.to_device or np.asarray."
)


class LazyArray(Unread):
    """An array that has not been read yet. `lazy` and `defer` make these.

    Indexing with ints, slices, `...`, `None` or one list of rows gives another, as in NumPy, and so
    does `astype`. `np.asarray` reads one into memory of your own. `save`, `to_device`, `to_host`
    and `diff` take trees of them. For anything else, arithmetic included, there is `defer`.

    Examples:
        >>> jaxckpt.save(state, "ckpt")
        >>> w = jaxckpt.lazy("ckpt")["params"]["w"]
        >>> np.asarray(w[0].astype("float16"))
        array([1., 1.], dtype=float16)
    """

    __slots__ = ("__weakref__", "_expression")

    def __init__(self, expression: Expression) -> None:
        if not isinstance(expression, Expression):
            raise UnsupportedError("A LazyArray comes from jaxckpt.lazy or jaxckpt.defer.")
        self._expression = expression

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._expression.spec.leaf_shape

    @property
    def dtype(self) -> Any:
        """A NumPy dtype, or for PRNG keys one of JAX's."""
        spec = self._expression.spec
        return spec.dtype if spec.prng is None else spec.abstract().dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that it takes once it is read."""
        return self._expression.spec.nbytes

    # --- Other lazy arrays ---

    def __getitem__(self, index: Any) -> "LazyArray":
        return LazyArray(indexed(self._expression, index))

    def __len__(self) -> int:
        if not self.shape:
            raise self._refusal("has no axes, and so no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["LazyArray"]:
        return map(self.__getitem__, range(len(self)))

    def astype(self, dtype: Any) -> "LazyArray":
        """Return it in another dtype, as NumPy casts. A value out of range is an error when read.

        Examples:
            >>> jaxckpt.save(state, "ckpt")
            >>> jaxckpt.lazy("ckpt")["params"]["w"].astype("bfloat16").dtype
            dtype(bfloat16)
        """
        spec = self._expression.spec
        if dtype is not None and self.dtype == dtype:
            return self
        try:
            wanted = np.dtype(object if dtype is None else dtype)
        except (TypeError, ValueError):
            wanted = np.dtype(object)
        stored = named_dtype(spec.dtype, wanted) if spec.kind == "any" else spec.dtype
        are_numbers = spec.prng is None and is_numeric(stored) and is_numeric(wanted)
        if not are_numbers or (native(stored).kind == "c" and wanted.kind not in "cb"):
            raise self._refusal(
                f"is {self.dtype}, which astype cannot make {dtype!r:.40}. It casts numbers, and "
                "keeps imaginary parts. To cast only the floats of a tree, pass dtype= to lazy"
            )
        return LazyArray(Cast(self._expression, wanted, is_astype=True))

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _memo: Any) -> Self:
        return self

    # --- Reading ---

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self._expression.spec.prng is not None:
            raise self._refusal("is a PRNG key, which NumPy cannot hold. Use jaxckpt.to_device")
        if copy is False:
            raise self._refusal("cannot be read without a copy. Leave out copy=False")
        with context.Call():
            (values,) = source_of([self], [self._expression.path or ()]).read([(0, None)])
        return np.array(values, dtype, copy=None if values.flags.writeable else True)

    def __bool__(self) -> bool:
        return bool(self._only_element())

    def __int__(self) -> int:
        return int(self._only_element())

    def __float__(self) -> float:
        return float(self._only_element())

    def _only_element(self) -> Any:
        if self.size != 1:
            raise self._refusal(f"is {signature(self)}, and not one number. Index it first")
        return np.asarray(self).item()

    # --- Showing it ---

    def __repr__(self) -> str:
        return f"LazyArray({signature(self)}, {size(self.nbytes)}, {self._whence()})"

    def __str__(self) -> str:
        # JAX quotes this text when it refuses an argument, and offers no other way to advise.
        return f"{self!r}, which has not been read: {_TO_READ}"

    def _repr_html_(self) -> str:
        row = (signature(self), size(self.nbytes), self._whence())
        return titled_html("LazyArray, not read yet", ("array", "size", "values"), [row])

    def _whence(self) -> str:
        expression = self._expression
        if expression.path is None:
            return "computed"
        where = f"{expression.name} in {printable(expression.location)}"
        return where if isinstance(expression, Stored) else f"made from {where}"

    # --- What it refuses ---

    def _refusal(self, problem: str) -> UnsupportedError:
        path = self._expression.path
        leaves = () if path is None else (format_path(path),)
        return UnsupportedError(f"{self._expression.name} {problem}.", leaves=leaves)

    def _refuse_arithmetic(self, *_: Any, **__: Any) -> NoReturn:
        raise self._refusal(
            f"is a LazyArray, which does no arithmetic. {_TO_COMPUTE} Inside a deferred function, "
            "take it as one more argument"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse_arithmetic
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _refuse_arithmetic
    __mod__ = __rmod__ = __divmod__ = __rdivmod__ = __pow__ = __rpow__ = _refuse_arithmetic
    __matmul__ = __rmatmul__ = __neg__ = __pos__ = __abs__ = __round__ = _refuse_arithmetic
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __invert__ = _refuse_arithmetic
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refuse_arithmetic
    __lt__ = __le__ = __gt__ = __ge__ = __array_ufunc__ = _refuse_arithmetic

    def __eq__(self, other: object) -> bool:
        # Left to Python, a comparison of values would quietly be False.
        if isinstance(other, int | float | complex | np.generic | np.ndarray | jax.Array | Unread):
            self._refuse_arithmetic()
        return NotImplemented

    __hash__ = object.__hash__

    def __setitem__(self, _index: Any, _value: Any) -> NoReturn:
        raise self._refusal(f"is a LazyArray, which cannot be changed. {_TO_COMPUTE[:-1]}")

    def __reduce__(self) -> NoReturn:
        raise self._refusal(f"is a LazyArray, which cannot be pickled. {_TO_READ}")

    def __getattr__(self, name: str) -> NoReturn:
        is_of_arrays = not name.startswith("_") and (hasattr(np.ndarray, name) or name == "at")
        raise AttributeError(f"A LazyArray has no {name}. {_TO_COMPUTE if is_of_arrays else ''}")


def expression_of(array: Unread) -> Expression:
    """Return what a lazy array stands for."""
    assert isinstance(array, LazyArray)
    return array._expression


def source_of(arrays: Sequence[Unread], paths: Sequence[KeyPath]) -> ExpressionSource:
    """Return a source of some lazy arrays, whose errors name the leaf of each."""
    return ExpressionSource([expression_of(array) for array in arrays], paths)
