"""Pooling over the last axes of an array."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.legacy.forward.primitives import Array, per_axis

MODES = ("max", "sum", "average_inc_pad", "average_exc_pad")


@dataclass(frozen=True)
class Pooling:
    """How windows move over an image, and what is taken from each."""

    size: tuple[int, ...]
    stride: Any
    pad: Any = 0
    mode: str = "max"
    """One of `MODES`. An average counts the padding, or leaves it out."""
    partial: Literal["drop", "inside", "cover"] = "drop"
    """What to do with a last window that hangs over the edge: drop it, keep it if it starts
    inside the image, or always keep it."""

    def __call__(self, x: Array) -> Array:
        """Pool a batch."""
        x = jnp.asarray(x)
        lead = (1,) * (x.ndim - len(self.size))
        window = lead + self.size
        strides = lead + self._strides
        padding = self._padding(x.shape)
        if self.mode == "max":
            lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
            initial = np.array(lowest, x.dtype)
            return jax.lax.reduce_window(x, initial, jax.lax.max, window, strides, padding)
        zero = np.zeros((), x.dtype)
        total = jax.lax.reduce_window(x, zero, jax.lax.add, window, strides, padding)
        return total if self.mode == "sum" else total / self._areas(x.shape).astype(x.dtype)

    def spread(self, x: Array, gradient: Array) -> Array:
        """Send values back to the image, as Theano's gradient does: to every maximum of a tie."""
        if self.mode != "max":
            return jax.vjp(self, x)[1](gradient.astype(x.dtype))[0]
        best = self(x)
        winners = [values == best for values in self._by_offset(x, np.nan)]

        def gather(image: Array) -> Any:
            pairs = zip(winners, self._by_offset(image, 0), strict=True)
            return sum(jnp.where(won, values, 0) for won, values in pairs)

        return jax.vjp(gather, x)[1](gradient.astype(x.dtype))[0]

    @property
    def _strides(self) -> tuple[int, ...]:
        return per_axis(self.stride, len(self.size))

    def _axes(self, shape: tuple[int, ...]) -> list[tuple[int, int, int, np.ndarray]]:
        """Return each axis's length, window and padding, and where its windows start."""
        axes = []
        pads = per_axis(self.pad, len(self.size))
        lengths = shape[-len(self.size) :]
        for length, size, step, pad in zip(lengths, self.size, self._strides, pads, strict=True):
            last = length + pad - size + (0 if self.partial == "drop" else step - 1)
            if self.partial == "inside":
                last = min(max(last, 0), length - 1)
            if last < -pad:
                raise ValueError(f"a pool of {self.size} does not fit into {lengths}")
            axes.append((length, size, pad, np.arange(-pad, last + 1, step)))
        return axes

    def _padding(self, shape: tuple[int, ...]) -> list[tuple[int, int]]:
        return [(0, 0)] * (len(shape) - len(self.size)) + [
            (pad, max(0, int(starts[-1]) + size - length))
            for length, size, pad, starts in self._axes(shape)
        ]

    def _areas(self, shape: tuple[int, ...]) -> np.ndarray:
        widths = []
        for length, size, pad, starts in self._axes(shape):
            margin = pad if self.mode == "average_inc_pad" else 0
            widths.append(np.minimum(starts + size, length + margin) - np.maximum(starts, -margin))
        return functools.reduce(np.multiply.outer, widths)

    def _by_offset(self, x: Array, fill: float) -> list[Array]:
        """Return, for each position in a window, the values that all windows have there."""
        padded = jnp.pad(x, self._padding(x.shape), constant_values=fill)
        slices = [
            [slice(offset, offset + len(starts) * step, step) for offset in range(size)]
            for (_, size, _, starts), step in zip(self._axes(x.shape), self._strides, strict=True)
        ]
        return [padded[..., *index] for index in itertools.product(*slices)]
