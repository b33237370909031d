"""An open checkpoint is a value: whatever has been restored from it, the next restore is right."""

import dataclasses
import functools
import importlib
import pickle
import pkgutil
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors
import safetensors.numpy
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt import From
from jaxckpt.api.opening import open_source
from jaxckpt.api.restore import RestoreOptions, restore_from
from jaxckpt.sources.base import Source, SourceView
from jaxckpt.sources.live import LiveSource, Snapshot
from jaxckpt.sources.read_once import ReadOnceSource
from jaxckpt.sources.views import TransformedSource, fit_source
from jaxckpt.tree.outline import walk
from jaxckpt.tree.wanted import TreeChanges
from tests.formats import writers


def weights():
    """Return new arrays each time, so that no restore can have changed what is expected."""
    return {"b": np.arange(8, dtype="f4") + 1, "w": np.arange(64, dtype="f4").reshape(8, 8) + 1}


class Ask(NamedTuple):
    """One restore, and what it must give. None means that it must fail."""

    expected: Any
    like: Any = None
    changes: TreeChanges = TreeChanges()


def blank(tree):
    return jax.tree.map(lambda x: np.zeros_like(x) if isinstance(x, np.ndarray) else x, tree)


def into_template(tree, **changes):
    return Ask(tree, blank(tree), TreeChanges(**changes))


def asks_of_weights(at=None):
    """Return restores of every kind from a checkpoint that has `weights()` at a path."""
    w, b = weights()["w"], weights()["b"]
    halves = {name: array.astype("f2") for name, array in weights().items()}
    table = {
        "kernel": From("w", "a b -> b a"),
        "bias": "b",
        "twice": From("w", via=(lambda x: 2 * x, lambda x: x / 2)),
    }
    return [
        Ask(weights(), None, TreeChanges(at=at)),
        into_template(weights(), at=at),
        Ask({"w": w}, None, TreeChanges(at=at, select="w")),
        into_template({"b": b}, at=at, allow_extra="w"),
        Ask(None, {"w": np.zeros(3, "f4"), "x": b, "y": b}, TreeChanges(at=at)),
        into_template(halves, at=at, dtype="float16"),
        Ask({"kernel": w.T, "bias": b, "twice": 2 * w}, None, TreeChanges(at=at, mapping=table)),
    ]


def overwrite(tree):
    """Write into every part of a result that can be written to."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, np.ndarray):
            leaf[...] = 0
        elif isinstance(leaf, jax.Array) and not leaf.is_deleted():
            zero_in_place(leaf).block_until_ready()
    if isinstance(tree, dict):
        tree.clear()


@functools.partial(jax.jit, donate_argnums=0)
def zero_in_place(array):
    return array - array


def shard_matrices(path, leaf):
    mesh = Mesh(np.array(jax.devices()[:2]), ("x",))
    is_even = len(leaf.shape) == 2 and leaf.shape[1] % 2 == 0
    return NamedSharding(mesh, PartitionSpec(None, "x") if is_even else PartitionSpec())


def all_that_shows(source):
    shape = [(path, getattr(child, "kind", child)) for path, child in walk(source.outline.root)]
    facts = {
        field.name: getattr(source.facts, field.name) for field in dataclasses.fields(source.facts)
    }
    facts["details"] = id(facts["details"])
    return repr((shape, source.outline.arrays, facts, source.omissions()))


def restore_in_turn(path, asks):
    with open_source(path) as source:
        before = all_that_shows(source)
        for to in ("numpy", jax.devices()[0], shard_matrices, "numpy"):
            for ask in asks:
                options = RestoreOptions(to, ask.changes, donation=None, read_once=False)
                if ask.expected is None:
                    with pytest.raises(jaxckpt.MismatchError):
                        restore_from(source, ask.like, options)
                    continue
                result = restore_from(source, ask.like, options)
                assert jax.tree.structure(result) == jax.tree.structure(ask.expected)
                pairs = zip(jax.tree.leaves(result), jax.tree.leaves(ask.expected), strict=True)
                for leaf, expected in pairs:
                    np.testing.assert_array_equal(leaf, expected, strict=hasattr(expected, "dtype"))
                overwrite(result)
            overwrite(source.facts.metadata)
        assert all_that_shows(source) == before


@pytest.mark.parametrize(
    "write", [write for write in writers.FILES + writers.FOLDERS if write is not writers.equinox]
)
def test_each_format(tmp_path, write):
    restore_in_turn(write(weights(), tmp_path / "a"), asks_of_weights())


@pytest.mark.parametrize("is_converted", [False, True])
def test_a_row_of_arrays_takes_the_names_of_each_template(tmp_path, is_converted):
    w, b = weights()["w"], weights()["b"]
    path = writers.equinox(weights(), tmp_path / "a")
    if is_converted:
        path = jaxckpt.convert(path, tmp_path / "copy").dst
    asks = [
        into_template(weights()),
        Ask([b, w]),
        into_template({"first": b, "second": {"kernel": w}}),
        Ask(None, {"w": w}),
        Ask(w, None, TreeChanges(at="1")),
        Ask([b.astype("f2"), w.astype("f2")], None, TreeChanges(dtype="float16")),
        Ask(
            {"b": b, "w": w.T}, None, TreeChanges(mapping={"b": "0", "w": From("1", "a b -> b a")})
        ),
    ]
    restore_in_turn(path, asks)


@pytest.mark.parametrize("format", ["jaxckpt", "safetensors", "npz", "flax", "orbax"])
def test_our_exports_with_their_outlines_and_ties(tmp_path, format):
    def state():
        params = weights()
        return {"params": params, "tied": (params["w"],), "step": 3}

    jaxckpt.save(state(), tmp_path / "a", format=format, metadata={"losses": [1.0, 0.5]})
    asks = [Ask(state()), into_template(state()), *asks_of_weights("params")]
    restore_in_turn(tmp_path / "a", asks)


def test_an_export_in_which_another_tool_has_changed_a_tied_copy(tmp_path):
    w = weights()["w"]
    jaxckpt.save({"a": w, "b": w}, tmp_path / "ours.safetensors")
    with safetensors.safe_open(tmp_path / "ours.safetensors", "np") as file:
        safetensors.numpy.save_file({"a": w, "b": -w}, tmp_path / "theirs", file.metadata())
    asks = [
        Ask({"a": w, "b": -w}),
        Ask(-w, None, TreeChanges(at="b")),
        into_template({"a": w, "b": -w}),
    ]
    restore_in_turn(tmp_path / "theirs", asks)


def test_the_names_that_safetensors_has_dropped_from_a_tie(tmp_path):
    safetensors.numpy.save_file(weights(), tmp_path / "a", {"head": "w"})
    with_alias = into_template(weights() | {"head": weights()["w"]})
    restore_in_turn(tmp_path / "a", [with_alias, *asks_of_weights()])


@pytest.mark.parametrize("is_converted", [False, True])
def test_an_orbax_step_with_several_items(tmp_path, is_converted):
    trees = {"params": weights(), "average": {"w": -weights()["w"]}}
    items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
    path = tmp_path / "a"
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        checkpointer.save(path, ocp.args.Composite(**items, data=ocp.args.JsonSave({"epoch": 2})))
    if is_converted:
        path = jaxckpt.convert(path, tmp_path / "copy").dst
    asks = [
        into_template(trees | {"data": {"epoch": 2}}),
        Ask(trees),
        Ask({"epoch": 2}, None, TreeChanges(at="data")),
        *asks_of_weights("params"),
    ]
    restore_in_turn(path, asks)


@pytest.mark.parametrize("is_converted", [False, True])
def test_a_pickled_training_state(tmp_path, is_converted):
    def state():
        moments = optax.ScaleByAdamState(np.array(7, "i4"), weights(), weights())
        return {"params": weights(), "opt": moments, "step": 7, "name": "mlp"}

    path = tmp_path / "state.pkl"
    path.write_bytes(pickle.dumps(state()))
    if is_converted:
        path = jaxckpt.convert(path, tmp_path / "copy").dst
    asks = [
        into_template(state()),
        Ask("mlp", None, TreeChanges(at="name")),
        *asks_of_weights("params"),
    ]
    restore_in_turn(path, asks)


def test_a_legacy_model(repository):
    path = repository / "examples/data/pylearn2_mlp_gpu.pkl"
    params = jaxckpt.legacy.load(path).params
    first = params["h0"]
    asks = [
        Ask(params),
        into_template(params),
        Ask(first, None, TreeChanges(at="h0")),
        Ask(None, {"h0": {"W": np.zeros(1, "f4")}}),
        Ask(first["W"].astype("f2"), None, TreeChanges(at="h0/W", dtype="float16")),
        Ask(
            {"W": first["W"].T, "b": first["b"]},
            None,
            TreeChanges(at="h0", mapping={"W": From("W", "a b -> b a"), "b": "b"}),
        ),
    ]
    restore_in_turn(path, asks)


@pytest.mark.parametrize("write", writers.FILES + writers.FOLDERS)
def test_writing_into_what_read_has_given_changes_no_other_result(tmp_path, write):
    with open_source(write(weights(), tmp_path / "a")) as source:
        number = [spec.shape for spec in source.outline.arrays].index((8, 8))
        for _ in range(2):
            requests = [(number, None), (number, ((0, 4), (0, 8))), (number, None)]
            for values in source.read(requests):
                np.testing.assert_array_equal(values, weights()["w"][: len(values)])
                if values.flags.writeable:
                    values[...] = 0


def test_a_restore_from_a_pickle_gives_tied_leaves_memory_of_their_own(tmp_path):
    w = weights()["w"]
    path = writers.pickled({"a": w, "b": w}, tmp_path / "a")
    for to in (["numpy", jax.devices()[0]], [jax.devices()[0], "numpy"], ["numpy", "numpy"]):
        targets = dict(zip("ab", to, strict=True))
        result = jaxckpt.restore(path, blank({"a": w, "b": w}), to=targets)
        on_host, other = ("a", "b") if to[0] == "numpy" else ("b", "a")
        result[on_host][...] = 0
        np.testing.assert_array_equal(result[other], w)


def test_closing_a_second_reading_leaves_its_source_open(tmp_path):
    with open_source(writers.equinox(weights(), tmp_path / "a")) as source:
        source.second_reading(weights(), TreeChanges()).close()
        np.testing.assert_array_equal(source.read([(0, None)])[0], weights()["b"])


def test_each_reader_of_the_metadata_gets_its_own_copy():
    def metadata():
        return {"losses": [1.0], "config": {"sizes": ([2], {3})}}

    source = LiveSource({}, metadata())
    mine = source.facts.metadata
    mine["losses"].append(0.5)
    mine["config"]["sizes"][0].clear()
    mine["config"]["sizes"][1].clear()
    assert source.facts.metadata == metadata()


def kinds_of(cls):
    return {kind for child in cls.__subclasses__() for kind in (child, *kinds_of(child))}


def test_every_kind_of_source_refuses_to_be_changed(tmp_path):
    for package in ("sources", "formats"):
        found = importlib.import_module(f"jaxckpt.{package}")
        for module in pkgutil.walk_packages(found.__path__, f"{found.__name__}."):
            importlib.import_module(module.name)
    kinds = {kind for kind in kinds_of(Source) if kind.__module__.startswith("jaxckpt.")}
    assert SourceView in kinds
    for kind in kinds:
        assert type(kind) is type(Source)
        assert (kind.__setattr__, kind.__delattr__) == (Source.__setattr__, Source.__delattr__)

    live = LiveSource(weights())
    sources = [
        live,
        live.with_facts(format="another"),
        Snapshot(live, [(0, None)]),
        SourceView(live),
        ReadOnceSource(live),
        TransformedSource(live, TreeChanges(dtype="float16")),
        fit_source(live, None, TreeChanges(mapping={"a": "b", "c": "w"}), None).source,
        open_source(writers.own(weights(), tmp_path / "own")),
        open_source(writers.npz(weights(), tmp_path / "npz")),
    ]
    for source in sources:
        with source:
            for name in [*vars(source), "new"]:
                with pytest.raises(dataclasses.FrozenInstanceError):
                    setattr(source, name, None)
                with pytest.raises(dataclasses.FrozenInstanceError):
                    delattr(source, name)
            with pytest.raises(dataclasses.FrozenInstanceError):
                source.facts.format = "another"
            assert type(source.facts.left_out) is type(source.outline.arrays) is tuple
