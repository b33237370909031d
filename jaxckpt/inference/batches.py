"""Data of any kind, cut into batches of NumPy arrays."""

import copy
import itertools
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import numpy as np

from jaxckpt.errors import MismatchError, UnsupportedError


def in_batches(
    data: Any, batch_size: int, collate: Callable[[list[Any]], Any] | None = None
) -> tuple[Iterator[Any], int | None]:
    """Return the batches of `data`, and its number of examples where that is known."""
    if isinstance(data, Mapping) and jax.tree_util.all_leaves([data]):
        data = dict(data)
    if _holds_arrays(data):
        total = count_rows(data, "the data")
        starts = range(0, max(total, 1), batch_size)
        batches = (take_rows(data, start, start + batch_size) for start in starts)
        return batches if collate is None else _collated(map(_as_examples, batches), collate), total
    chunks = _chunks(_examples(data), batch_size, collate is None)
    length = len(data) if isinstance(data, Sized) else None
    return _stacked(chunks) if collate is None else _collated(chunks, collate), length


def count_rows(tree: Any, what: str) -> int:
    """Return the length that all the arrays of `tree` share."""
    shapes = {
        jax.tree_util.keystr(path, simple=True, separator="/") or "the array": np.shape(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_column)
    }
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) != 1 or lengths == {()}:
        found = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
        raise MismatchError(
            f"Every array in {what} needs one row per example, but {found or 'there is none'}."
        )
    return lengths.pop()[0]


def take_rows(tree: Any, start: int, stop: int) -> Any:
    """Return a copy of some rows of each array. Only those are read from an array on disk."""
    return jax.tree.map(lambda leaf: _copy(leaf[start:stop]), tree, is_leaf=_is_column)


def _copy(values: Any) -> np.ndarray:
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise UnsupportedError(
            "An array has masked values, which JAX cannot hold. Fill them first."
        )
    return np.asarray(values).copy()


def zero_rows(tree: Any, size: int) -> Any:
    """Return a batch like `tree`, with some rows of zeros."""
    return jax.tree.map(lambda array: np.zeros((size, *array.shape[1:]), array.dtype), tree)


def join_rows(batches: list[Any]) -> Any:
    """Concatenate batches that have one structure."""

    def join(*parts: Any) -> np.ndarray:
        if len(shapes := list(dict.fromkeys(np.shape(part)[1:] for part in parts))) > 1:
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


def _holds_arrays(data: Any) -> bool:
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
    # Each example is copied as it arrives, because a generator may reuse its buffer.
    copies: Iterator[Any]
    if as_arrays:
        copies = (jax.tree.map(_copy, example, is_leaf=_is_column) for example in examples)
    else:
        copies = map(copy.deepcopy, examples)
    if not (chunk := list(itertools.islice(copies, batch_size))):
        raise MismatchError("The dataset has no examples, so the output's shape is unknown.")
    while chunk:
        yield chunk
        chunk = list(itertools.islice(copies, batch_size))


def _as_examples(batch: Any) -> list[Any]:
    rows = range(count_rows(batch, "the data"))
    return [jax.tree.map(operator.itemgetter(row), batch) for row in rows]


def _collated(chunks: Iterator[list[Any]], collate: Callable[[list[Any]], Any]) -> Iterator[Any]:
    for chunk in chunks:
        examples, batch = len(chunk), collate(chunk)
        if (rows := count_rows(batch, "the result of collate")) != examples:
            raise MismatchError(
                f"collate made {rows} rows of {examples} examples. Put the batch axis first."
            )
        yield take_rows(batch, 0, rows)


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
