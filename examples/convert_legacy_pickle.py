"""A one-off converter for an old model. Copy it, and change `adapter` to fit your own classes.

    python examples/convert_legacy_pickle.py [MODEL [CHECKPOINT]]

`jaxckpt convert MODEL CHECKPOINT` needs no script. Write one when your JAX code wants other names,
another structure or other axes than the file has.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxckpt

EXAMPLE = Path(__file__).parent / "data" / "pylearn2_mlp_gpu.pkl"


def adapter(mlp: Any) -> dict[str, Any]:
    """Turn a pylearn2 MLP into the tree of a Flax module with one `Dense` for each layer.

    The argument is inert: `node["name"]` reads an attribute, `print(node)` lists them, and
    `np.asarray(node)` gives the value of a shared variable, whether it was on a GPU or not.
    """
    params = {}
    for index, layer in enumerate(mlp["layers"]):
        kernel = layer["W"] if "W" in layer else layer["transformer"]["_W"]
        params[f"Dense_{index}"] = {"kernel": kernel, "bias": layer["b"]}
    return {"params": params}


def convert(source: str | Path, target: str | Path) -> None:
    print(f"What jaxckpt finds by itself:\n{jaxckpt.legacy.load(source)}\n")
    model = jaxckpt.legacy.load(source, adapter=adapter)
    print(f"With the adapter:\n{model}\n")

    metadata = {"names": model.names, "history": model.history}
    jaxckpt.save(model.params, target, metadata=metadata, overwrite=False)
    restored = jaxckpt.restore(target, to="cpu")
    jax.tree.map(np.testing.assert_array_equal, restored, model.params)
    print(f"Saved {target}, and restored the same values from it.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=EXAMPLE, help="the old file")
    parser.add_argument("checkpoint", nargs="?", help="a new folder; by default a temporary one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            convert(arguments.model, arguments.checkpoint or Path(folder) / "checkpoint")
        except jaxckpt.CheckpointError as error:
            raise SystemExit(error) from None


if __name__ == "__main__":
    main()
