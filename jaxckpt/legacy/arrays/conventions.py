"""What `config` may say where a file cannot show which convention its library followed."""

from collections.abc import Mapping
from typing import Any

from jaxckpt.errors import UnsupportedError, warn
from jaxckpt.text import argument

CHOICES: dict[str, dict[str, tuple[str, ...]]] = {
    "pylearn2": {"flatten": ("new", "old")},
    "keras": {
        "backend": ("theano", "tensorflow"),
        "dim_ordering": ("th", "tf"),
        "masks": ("0.3.2", "0.3.1"),
        "running_std": ("deviation", "variance", "variance_1.0.7"),
    },
}


def chosen(config: Any, library: str, others: tuple[str, ...] = ()) -> dict[str, str]:
    """Return the conventions that a `config` names. It may hold some `others` too."""
    if not isinstance(config, Mapping):
        return {}
    choices = CHOICES[library]
    for name, value in config.items():
        if name not in others and value not in choices.get(name, ()):
            known = "; ".join(f"{key}: {' or '.join(values)}" for key, values in choices.items())
            raise UnsupportedError(
                f"For {library}, config does not take {name}={value!r}. It takes {known}."
            )
    return {name: value for name, value in config.items() if name in choices}


def known_or_assumed(
    known: Mapping[str, str], library: str, name: str, taken: str, doubt: str
) -> str:
    """Return a convention from those that are known, or else `taken` with a warning."""
    if name in known:
        return known[name]
    others = " or ".join(
        argument("config", {name: choice}) for choice in CHOICES[library][name] if choice != taken
    )
    warn(
        f'{doubt} "{taken}" was taken. If the results are wrong, pass {others} to legacy.load. To '
        f"end this warning, pass {argument('config', {name: taken})}."
    )
    return taken
