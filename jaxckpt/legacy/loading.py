"""From a file to a `Model`: read it, find its arrays, let an adapter sort them, and build trees."""

import functools
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_128_digest

from jaxckpt.errors import CheckpointError, MismatchError, UnsupportedError, warn
from jaxckpt.legacy import adapters
from jaxckpt.legacy.adapters import custom, plain, sklearn
from jaxckpt.legacy.adapters.history import Curves
from jaxckpt.legacy.arrays.inventory import Found, Inventory
from jaxckpt.legacy.arrays.model_file import ModelFile
from jaxckpt.legacy.arrays.object_paths import Keys, clean
from jaxckpt.legacy.arrays.roles import Finding
from jaxckpt.legacy.arrays.tree_builder import TreeBuilder
from jaxckpt.legacy.arrays.variables import stored_array, value_of
from jaxckpt.legacy.files import unpacking
from jaxckpt.legacy.model import Model
from jaxckpt.pickles import Absent, Blob, ByteString, Global, Instance, Persistent
from jaxckpt.sources.lazy import unreadable
from jaxckpt.sources.omissions import Omission, warning_of
from jaxckpt.stores import Location
from jaxckpt.text import printable, some
from jaxckpt.tree.paths import format_path, label

__all__ = ["Absent", "Blob", "ByteString", "Global", "Instance", "Persistent", "load", "objects"]


def load(
    path: Location,
    *,
    expect: str | None = None,
    adapter: Callable[[Any], Any] | None = None,
    config: Any = None,
) -> Model:
    """Open a model that an old library saved. No GPU is needed, and no code from the file runs.

    Args:
        path: A file or its URL, which is recognised by its content.
        expect: Refuse the file unless this library wrote it, such as `"chainer"`.
        adapter: A function that chooses the parameters. It is given what `objects` returns, and
            returns nested dicts and lists of its variables or arrays. The rest becomes state.
        config: The `.pbtxt` of a cudamat model, or the JSON or YAML of Keras' weights. The default
            is the one beside the file. Or a dict that says which convention the library followed,
            such as `{"backend": "tensorflow"}`, with Keras' config under `"architecture"`.

    Raises:
        NotFoundError: The file, or a side file of it, is missing.
        CorruptError: It is cut short or damaged, or a web page or Git LFS pointer.
        UnsupportedError: It is of no known kind, holds no arrays, or is past a limit.
        MismatchError: It is not from the library that `expect` names.

    Examples:
        >>> model = jaxckpt.legacy.load("examples/data/pylearn2_mlp_gpu.pkl")
        >>> model.library, model.names["h0/W"]
        ('pylearn2', 'h0_W')
    """
    with unpacking.naming(path):
        inventory = Inventory(unpacking.read(path), config, as_stored=adapter is not None)
        model = _interpret(inventory, expect, adapter)
    left_out = inventory.file.left_out + _left_out_of_bytes(inventory)
    warn(
        *warning_of(
            inventory.file.path, [omission for omission in left_out if omission.kind == "weights"]
        )
    )
    return model


def interpreted(file: unpacking.UnpackedFile) -> tuple[Model, Inventory]:
    """Return the model of a file that has been read, and where its arrays lie."""
    inventory = Inventory(file)
    model = _interpret(inventory, None, None)
    trees = set(map(id, inventory.inner.trees.values()))
    for found, visit in inventory.under(lambda visit: id(visit.node) in trees):
        if found.role == "parameter":
            raise UnsupportedError(
                f"{file.budget.name} holds {printable(label(visit.keys))} as bytes or as a masked "
                "array, into which no parameters are written back. Save them with jaxckpt.save."
            )
    return model, inventory


def load_as_tree(path: Location, *, as_model: bool) -> tuple[Model, list[Omission]]:
    """Load a file for `restore`, and name what it leaves out. See `plain.keep_small_arrays`."""
    with unpacking.naming(path):
        inventory = Inventory(unpacking.read(path))
        model = _interpret(inventory, None, None, for_restore=not as_model)
    # A file of plain data is restored with its `bytes` as Python values, so none is left out.
    unknown = [] if model._file.is_state and not as_model else _unknown_bytes(inventory)
    return model, inventory.file.left_out + _left_out_of_bytes(inventory) + unknown


def _left_out_of_bytes(inventory: Inventory) -> list[Omission]:
    """Name what the models that a file has as bytes hold beside their trees."""
    return [
        omission._replace(name=f"{omission.name}, in {label(visit.keys)}")
        if visit.keys
        else omission
        for visit in inventory.visits
        for omission in inventory.inner.left_out.get(id(visit.node), ())
    ]


def _unknown_bytes(inventory: Inventory) -> list[Omission]:
    """Name the long strings that are no text. A class may have packed its weights into one."""
    return [
        Omission(
            label(visit.keys),
            "bytes of no known kind, which jaxckpt.legacy.objects gives",
            "aside",
            functools.partial(xxh3_128_digest, visit.node.data),
        )
        for visit in inventory.visits
        if type(visit.node) is Blob
        if visit.node.kind in ("bytes", "bytearray") or 0 in bytes(visit.node.data[:1024])
    ]


def _blocks(found: Found) -> bool:
    return isinstance(found.visit.node, Absent) and found.visit.node.blocks


def _refuse_without_weights(inventory: Inventory, for_restore: bool) -> None:
    """Refuse a file whose weights cannot be read. `restore` can still select its other arrays."""
    name = inventory.file.budget.name
    has_arrays = any(found.array is not None for found in inventory.found)
    for found in filter(_blocks, inventory.found):
        if not (has_arrays and for_restore):
            place = f"{printable(label(found.visit.keys))} in {name}" if found.visit.keys else name
            others = " jaxckpt.restore can select the file's other arrays." if has_arrays else ""
            raise UnsupportedError(f"{place} {found.reason}.{others}")
    if not has_arrays and inventory.file.refusals:
        raise inventory.file.refusals[0]
    if not inventory.found:
        unknown = [omission.name for omission in _unknown_bytes(inventory)]
        beside = f", but bytes of no known kind at {some(unknown)}" if unknown else ""
        raise UnsupportedError(
            f"{name} holds no arrays{beside}. To see what it does hold, use jaxckpt.legacy.objects."
        )


def _interpret(
    inventory: Inventory,
    expect: str | None,
    adapter: Callable[[Any], Any] | None,
    for_restore: bool = False,
) -> Model:
    name = inventory.file.budget.name
    chosen, library = adapters.choose(inventory)
    if adapter is None:
        _refuse_without_weights(inventory, for_restore)
    if expect is not None and not adapters.could_be(expect, library, inventory):
        raise MismatchError(f"{name} was written by {library}, not by {expect}.")
    choice = None if adapter is None else custom.choose(adapter, _with_values(inventory))
    plain.claim_random_state(inventory)
    plain.claim_flags(inventory)
    history = chosen.adapt(inventory)
    sklearn.adapt(inventory)
    plain.adapt(inventory)
    if for_restore and chosen is plain:
        plain.keep_small_arrays(inventory)
    if choice is not None:
        custom.impose(choice, inventory)
    return _build(inventory, library, history)


def objects(path: Location) -> Any:
    """Return what a file holds as an inert graph, for a script of your own.

    Lists, tuples, dicts, numbers and text are themselves. Any other object is a node that was never
    built: `node["W"]` is an attribute, `node.attrs` all of them, `node.full_name` its class, and
    `numpy.asarray(node)` the value of an array or a variable. Several pickles in a row give a list,
    and an npz or HDF5 file a dict.

    Examples:
        >>> mlp = jaxckpt.legacy.objects("examples/data/pylearn2_mlp_gpu.pkl")
        >>> mlp["layers"][0].class_name
        'RectifiedLinear'
    """
    with unpacking.naming(path):
        return _with_values(Inventory(unpacking.read_and_warn(path), as_stored=True))


def _with_values(inventory: Inventory) -> Any:
    for node in inventory.instances:
        if node.value is None:
            node.value = value_of(node)
    return inventory.file.root


def _build(inventory: Inventory, library: str, history: Curves) -> Model:
    def having(role: str) -> list[Found]:
        return [found for found in inventory.found if found.role == role]

    def leaf(found: Found) -> Any:
        return unreadable(found.reason) if _blocks(found) else found.array

    # `load` has already refused weights that cannot be read. For `restore`, they stay in the tree
    # as leaves that give the reason.
    wanted = [found for found in inventory.found if found.role == "parameter" or _blocks(found)]
    params = TreeBuilder((found.visit.keys, found) for found in wanted)
    places = {found: keys for keys, found in params.paths() if not _blocks(found)}
    state = TreeBuilder((_state_keys(found, inventory, places), found) for found in having("state"))
    left_out = [(found.visit.keys, found) for found in having("left out") if not _blocks(found)]
    parameters = [(keys, found) for found, keys in places.items()]
    report = tuple(_finding(*entry) for entry in (*parameters, *state.paths(), *left_out))
    names = {finding.path: finding.name for finding in report if finding.role == "parameter"}
    names |= {
        o.path: o.name for o in report if o.role == "state" and o.name and o.path not in names
    }
    file = inventory.file
    architecture = inventory.architecture
    model_file = ModelFile(
        library,
        architecture if isinstance(architecture, Instance) else file.root,
        tuple(file.root) if file.several else (file.root,),
        file.path,
        inventory.config,
        {id(stored_array(found.visit.node)): keys for found, keys in places.items()},
        inventory.flags,
        inventory.conventions,
        architecture if isinstance(architecture, CheckpointError) else None,
        inventory.inner,
        adapters.is_state(library, inventory),
    )
    return Model(
        params.build(leaf),
        params.build(lambda found: found.trainable and found.array.dtype.kind in "fcV"),
        state.build(lambda found: found.array),
        names,
        history,
        library,
        report,
        _file=model_file,
    )


def _state_keys(found: Found, inventory: Inventory, places: dict[Found, Keys]) -> Keys:
    """Return a state's path. An optimiser's slot takes the path of the parameter that keys it."""
    visit = found.visit
    owner = inventory.find(visit.keyed_by) if visit.keyed_by is not None else None
    if owner is not None and owner in places and visit.parent is not None:
        return (*visit.parent.keys, *places[owner])
    return visit.keys


def _finding(keys: Keys, found: Found) -> Finding:
    array = found.array
    shape, dtype = ((), "none") if array is None else (array.shape, array.dtype.name)
    name = found.name and clean(found.name)
    return Finding(found.role or "left out", format_path(keys), name, shape, dtype, found.reason)
