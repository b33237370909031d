"""What a model keeps of its file, so that its forward pass can be rebuilt."""

from dataclasses import dataclass
from typing import Any

from jaxckpt.errors import CheckpointError
from jaxckpt.legacy.arrays.object_paths import Keys
from jaxckpt.legacy.arrays.variables import stored_array
from jaxckpt.legacy.files.inner_trees import InnerTrees
from jaxckpt.pickles import Inert


@dataclass(frozen=True, eq=False, repr=False)
class ModelFile:
    """The inert objects behind a `Model`.

    Attributes:
        library: As `Model.library`.
        root: What `legacy.objects` gives: one object, a list of several, or a dict of arrays.
            For Keras' weights with a config, it is the model that both make.
        roots: The object of each pickle in a row; else `root` alone.
        path: The file's absolute path, or its URL.
        config: The `config` argument of `legacy.load`.
        paths: The path in `.params`, by the id of the stored array.
        flags: What each switch between training and inference is in inference, by the same id.
        conventions: What the file shows, or `config` says, of its library's version and habits.
        problem: Why the config that belongs to the file is of no use, if it is not.
        inner: The trees that its models in bytes and its masked arrays stand for.
        is_state: Whether it is data in containers, as opposed to the variables of an old library.
    """

    library: str
    root: Inert
    roots: tuple[Inert, ...]
    path: str
    config: Any
    paths: dict[int, Keys]
    flags: dict[int, int]
    conventions: dict[str, str]
    problem: CheckpointError | None
    inner: InnerTrees
    is_state: bool

    def locate(self, node: Inert) -> Keys | None:
        """Return the keys in `.params` of a variable or array node, or None if it is not there."""
        return self.paths.get(id(stored_array(node)))
