"""cudamat's four ways to initialise a parameter."""

import os

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.errors import MismatchError, NotFoundError
from jaxckpt.legacy.loading import objects
from jaxckpt.legacy.pbtxt.parameters import Parameter, Params, nest, parameters_of
from jaxckpt.legacy.pbtxt.schema import Message


def init(config: Message, key: jax.Array) -> Params:
    """Return new float32 parameters, each made as its `init_type` says.

    Args:
        config: A model's config. A `PRETRAINED` parameter is read from the HDF5 file that it
            names, relative to the working directory.
        key: The JAX random key for `GAUSSIAN` and `UNIFORM` parameters.

    Examples:
        >>> from jaxckpt.legacy import cudamat
        >>> config = cudamat.read_model("examples/data/lstm_classifier.pbtxt")
        >>> params = cudamat.init(config, jax.random.key(0))
    """
    return nest(
        {
            name: _initial_value(name, parameter, jax.random.fold_in(key, index))
            for index, (name, parameter) in enumerate(parameters_of(config).items())
        }
    )


def _initial_value(name: str, parameter: Parameter, key: jax.Array) -> jax.Array:
    shape, settings = parameter
    if settings.init_type == settings.CONSTANT:
        return jnp.full(shape, settings.scale, jnp.float32)
    if settings.init_type == settings.GAUSSIAN:
        return settings.scale * jax.random.normal(key, shape, jnp.float32)
    if settings.init_type == settings.UNIFORM:
        return settings.scale * jax.random.uniform(key, shape, jnp.float32, -1, 1)
    where = f"{name} is to be read from {settings.dataset_name!r} in {settings.file_name!r}"
    if not os.path.isfile(settings.file_name):
        raise NotFoundError(f"{where}, which does not exist. Set file_name in the config.")
    datasets = objects(settings.file_name)
    if not isinstance(datasets, dict) or settings.dataset_name.lstrip("/") not in datasets:
        raise MismatchError(f"{where}, which has no such dataset.")
    value = np.atleast_2d(datasets[settings.dataset_name.lstrip("/")])
    if value.shape != shape:
        raise MismatchError(f"{where}, whose shape is {value.shape} and not {shape}.")
    return jnp.asarray(value, jnp.float32)
