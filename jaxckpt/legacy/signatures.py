"""What a model can compute, and from which inputs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxckpt.errors import CheckpointError, CorruptError
from jaxckpt.text import printable


@dataclass(frozen=True)
class Input:
    """One array that a model takes.

    Attributes:
        name: Its name in the file, or `input_0` and so on.
        dtype: Its dtype.
        shape: Its shape, with None for each length that the file leaves open, such as the batch's.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        lengths = ",".join("?" if length is None else str(length) for length in self.shape)
        return f"{printable(self.name)}: {self.dtype}[{lengths}]"


class Output:
    """Something that a model can compute: `model.function(output.path)(params, *inputs)`.

    Attributes:
        path: What `Model.function` takes.
        name: The name of its variable or layer, or else its class.
    """

    def __init__(
        self,
        path: str,
        name: str,
        inputs: Callable[[], tuple[Input, ...]],
        missing: Callable[[], tuple[str, ...]],
    ) -> None:
        self.path = path
        self.name = name
        self._inputs = inputs
        self._missing = missing

    @functools.cached_property
    def inputs(self) -> tuple[Input, ...]:
        """What the function takes after `params`, as far as the file tells."""
        with reading_structure():
            return self._inputs()

    @property
    def missing(self) -> tuple[str, ...]:
        """The names of the ops, layers and wrappers that stand in its way. Empty if it runs."""
        with reading_structure():
            return self._missing()

    def __repr__(self) -> str:
        missing = self.missing
        lacking = f", missing {', '.join(missing)}" if missing else ""
        return printable(
            f"<Output {self.path!r} ({self.name}) of ({', '.join(map(str, self.inputs))}){lacking}>"
        )


@contextmanager
def reading_structure() -> Iterator[None]:
    """A file's objects may lack any attribute, or hold anything in it."""
    try:
        yield
    except CheckpointError:
        raise
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        reason = printable(repr(error)[:200])
        raise CorruptError(
            f"The model's structure is damaged, or of an unknown version: {reason}"
        ) from error
