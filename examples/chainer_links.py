"""Rebuild a Chainer model whose forward pass was its author's own Python.

    python examples/chainer_links.py

A pickle holds a chain's links, but not its code. This one was:

    def __call__(self, x):
        h = F.max_pooling_2d(F.relu(self.bn(self.conv(x))), 2)
        return self.out(F.relu(self.fc(h)))
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxckpt

DATA = Path(__file__).parent / "data"


def max_pooling_2d(x: jax.Array, size: int) -> Any:
    """Chainer keeps the partial windows at the far edges, so those are padded."""
    window, padding = (1, 1, size, size), [(0, 0), (0, 0), (0, size - 1), (0, size - 1)]
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, padding)


def compose(model: jaxckpt.legacy.Model) -> Callable[..., Any]:
    """Each link is a function of `(params, x)`, with the stride and padding that the file holds."""
    conv, bn, fc, out = (model.function(name) for name in ("conv", "bn", "fc", "out"))

    def forward(params: Any, x: jax.Array) -> Any:
        h = max_pooling_2d(jax.nn.relu(bn(params, conv(params, x))), 2)
        return out(params, jax.nn.relu(fc(params, h)))

    return forward


def conv_net(chain: Any, x: jax.Array) -> Any:
    """The same, nearly as it was written. Once it is registered, `model.apply` calls it."""
    h = max_pooling_2d(jax.nn.relu(chain.bn(chain.conv(x))), 2)
    return chain.out(jax.nn.relu(chain.fc(h)))


def main() -> None:
    model = jaxckpt.legacy.load(DATA / "chainer_chain_gpu.pkl", expect="chainer")
    print(model)
    jaxckpt.legacy.register_layer("ConvNet", conv_net)
    with np.load(DATA / "chainer_chain_io.npz") as chainer:
        for name, forward in [("Composed", compose(model)), ("Registered", model.apply)]:
            error = np.abs(jax.jit(forward)(model.params, chainer["x"]) - chainer["y"]).max()
            print(f"{name}: the output differs from Chainer's by {error:.1e}")


if __name__ == "__main__":
    main()
