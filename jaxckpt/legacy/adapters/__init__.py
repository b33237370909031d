"""One adapter for each library. Each says which arrays are parameters, and what they are called.

An adapter is a module with the two functions of `Adapter`. `choose` asks each in turn whether its
library wrote the file. The first that says so goes through the file's `Inventory`, claims the
arrays that it knows, and gives them the paths that a user of that library would expect. Then
`sklearn` claims the scalers of a pipeline, and `plain` sorts the rest by general rules. An adapter
that the user passes to `load` has the last word, through `custom`.
"""

from typing import Protocol

from jaxckpt.errors import UnsupportedError
from jaxckpt.legacy.adapters import (
    blocks,
    chainer,
    cudamat,
    keras,
    lasagne,
    plain,
    pylearn2,
    sknn,
    theanets,
    theano,
)
from jaxckpt.legacy.adapters.history import Curves
from jaxckpt.legacy.arrays.inventory import Inventory


class Adapter(Protocol):
    """What each module here provides."""

    def library(self, inventory: Inventory) -> str | None:
        """Return the name of the library, if it wrote the file."""

    def adapt(self, inventory: Inventory) -> Curves:
        """Claim and rename the arrays that it knows, and return the training curves.

        The `plain` adapter runs afterwards, on the arrays that are still unclaimed.
        """


# A library comes before the one that it is built on.
_ADAPTERS: tuple[Adapter, ...] = (
    blocks,
    pylearn2,
    lasagne,
    sknn,
    keras,
    theanets,
    theano,
    chainer,
    cudamat,
    plain,
)
_LIBRARIES = (
    "aesara",
    "blocks",
    "chainer",
    "cudamat",
    "gnumpy",
    "keras",
    "lasagne",
    "numpy",
    "pylearn2",
    "pytensor",
    "sknn",
    "theanets",
    "theano",
)
_OTHER_NAMES = {
    "chainer-chemistry": "chainer",
    "nolearn": "lasagne",
    "scikit-neuralnetwork": "sknn",
}


def choose(inventory: Inventory) -> tuple[Adapter, str]:
    """Return the first adapter that recognises a file, and the library's name."""
    for adapter in _ADAPTERS:
        name = adapter.library(inventory)
        if name:
            return adapter, name
    raise AssertionError("The plain adapter recognises every file.")


def is_state(library: str, inventory: Inventory) -> bool:
    """Tell whether a file is data in containers, all of which a template or a path can ask for."""
    if library in ("keras", "theanets") and not inventory.file.named:
        return not any(found.variable for found in inventory.found)
    return library == "numpy"


def could_be(expect: str, library: str, inventory: Inventory) -> bool:
    """Tell whether a file that was recognised as `library` may come from `expect`."""
    given = str(expect).lower().replace("_", "-")
    wanted = _OTHER_NAMES.get(given, given)
    if wanted not in _LIBRARIES:
        raise UnsupportedError(f"expect={expect!r} is not one of {', '.join(_LIBRARIES)}.")
    if given == "nolearn" and "nolearn" in inventory.packages:
        return True
    if wanted == "lasagne" and library in ("numpy", "theano"):
        # Lasagne's parameters are usually saved as a bare list, which names Theano at most.
        return all(f.visit.depth <= 2 and isinstance(f.visit.key, int) for f in inventory.found)
    if wanted == "chainer" and library == "numpy" and inventory.file.named:
        # The file of a single link has only bare names such as `W`, and so passes for NumPy's.
        return chainer.has_only_its_names(inventory.file.root)
    # A file of these libraries also counts as one of Theano or NumPy, which they are built on.
    is_built_on = library in ("keras", "sknn", "theanets") and wanted == (
        "theano" if "theano" in inventory.packages else "numpy"
    )
    return wanted == library or is_built_on
