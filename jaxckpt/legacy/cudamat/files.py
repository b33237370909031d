"""Parameters and momentum in cudamat's HDF5 layout."""

import numpy as np

from jaxckpt.errors import MismatchError
from jaxckpt.legacy import loading
from jaxckpt.legacy.cudamat.update import MomentumState
from jaxckpt.legacy.files.unpacking import FilePath
from jaxckpt.legacy.pbtxt.parameters import Params, flatten, nest
from jaxckpt.legacy.pbtxt.schema import Message
from jaxckpt.stores import replace_file
from jaxckpt.text import without_secrets


def load(
    path: FilePath, *, config: FilePath | Message | None = None
) -> tuple[Params, MomentumState]:
    """Read the parameters in an HDF5 file, and the state with which `optimizer` goes on.

    Args:
        path: A file that unsupervised-videos or `save` wrote.
        config: The config to check the file against. The default is the `.pbtxt` of the same name
            beside it, if there is one.

    Raises:
        MismatchError: The config names a parameter that the file lacks.

    Examples:
        >>> from jaxckpt.legacy import cudamat
        >>> params, momentum = cudamat.load("examples/data/lstm_classifier.h5")
    """
    model = loading.load(path, expect="cudamat", config=config)
    state = model.state if isinstance(model.state, dict) else {}
    if set(flatten(state.get("momentum", {}))) != set(flatten(model.params)):
        raise MismatchError(
            f"{without_secrets(path)} lacks the NAME_grad of some parameters, so training cannot "
            "go on where it stopped. Start from legacy.load(path).params and "
            "optimizer(config).init."
        )
    counts = {name: np.asarray(count, np.int32) for name, count in flatten(state["count"]).items()}
    return model.params, MomentumState(state["momentum"], nest(counts))


def save(path: FilePath, params: Params, state: MomentumState | None = None) -> None:
    """Write an HDF5 file that unsupervised-videos can resume from, replacing it in one step.

    Args:
        path: A local file.
        params: The parameters, which are stored as float32.
        state: The state of `optimizer`. Without it, the momentum and the counts are zero.

    Examples:
        >>> from jaxckpt.legacy import cudamat
        >>> params, momentum = cudamat.load("examples/data/lstm_classifier.h5")
        >>> cudamat.save("next.h5", params, momentum)
    """
    import h5py

    momentum, counts = ({}, {}) if state is None else map(flatten, state)
    with replace_file(path) as stream, h5py.File(stream, "w") as file:
        for name, value in flatten(params).items():
            weight = np.asarray(value, np.float32)
            last = np.zeros_like(weight) if state is None else momentum.get(name)
            if last is None or np.shape(last) != weight.shape:
                raise MismatchError(
                    f"The state has no momentum of shape {weight.shape} for {name}."
                )
            file[name] = weight
            file[f"{name}_grad"] = np.asarray(last, np.float32)
            file.attrs[f"{name}_t"] = np.int64(counts.get(name, 0))
