"""Manifests whose checksum is right and whose content is not."""

import os
import random
import sys

import jax
import msgpack
import numpy as np
import pytest

import jaxckpt
from tests import processes
from tests.fuzz import manifest_targets as targets


@pytest.mark.parametrize("trials", [80, pytest.param(600, marks=pytest.mark.slow)])
def test_a_changed_manifest_is_opened_or_refused(tmp_path, trials):
    """A quick, seeded round of what `fuzz_manifest.py` does at length."""
    bodies = targets.prepare(tmp_path)
    assert {targets.open_every_way(tmp_path, body) for body in bodies} == {4}
    changed = [targets.mutate(bodies[n % len(bodies)], random.Random(n)) for n in range(trials)]
    assert {targets.open_every_way(tmp_path, body) for body in changed} >= {0, 4}


def test_key_data_of_the_wrong_length_is_damage(tmp_path):
    jaxckpt.save(jax.random.key(0, impl="rbg"), tmp_path)
    changed = with_type(targets.fields_of(tmp_path), prng="threefry2x32")
    targets.plant(tmp_path, msgpack.packb(changed))
    with pytest.raises(jaxckpt.CorruptError, match="PRNG key"):
        jaxckpt.restore(tmp_path)


@pytest.fixture
def fields(tmp_path):
    """The manifest of one array of 8 bytes, whose data file is in `tmp_path / "c"`."""
    jaxckpt.save(np.ones(8, np.uint8), tmp_path / "c")
    return targets.fields_of(tmp_path / "c")


@pytest.mark.parametrize("name", ["../{}", "{root}/{}", "{}/../../{}", "other.bin", "{}\n"])
def test_a_manifest_cannot_have_another_file_read_linked_or_deleted(tmp_path, fields, name):
    folder, own = tmp_path / "c", fields["files"][0][0]
    others = [tmp_path / own, folder / "other.bin"]
    for other in others:
        other.write_bytes((folder / own).read_bytes())
    fields["files"][0][0] = name.format(own, own, root=tmp_path)
    targets.plant(folder, msgpack.packb(fields))
    with pytest.raises(jaxckpt.CorruptError, match="a file's name"):
        jaxckpt.restore(folder)
    with pytest.warns(UserWarning, match="damaged"):
        jaxckpt.save(np.ones(8, np.uint8), folder, base=folder)
    assert [other.stat().st_nlink for other in others] == [1, 1]


def test_the_name_of_a_save_cannot_lead_outside_a_run(tmp_path, fields):
    (step := tmp_path / "run" / "0").mkdir(parents=True)
    (step / ".damaged-").mkdir()
    targets.plant(step, msgpack.packb(fields | {"save": "/../../../escaped", "files": []}))
    with jaxckpt.Run(tmp_path / "run") as run:
        with pytest.raises(jaxckpt.CorruptError):
            run.resume(np.ones(8, np.uint8))
        run.save(1, 1)
    assert sorted(os.listdir(tmp_path)) == ["c", "run"]


@pytest.mark.parametrize("name", ["planted:Thing", "tests.fuzz.test_manifest:Tripwire", "os:mkdir"])
def test_a_manifest_cannot_have_anything_imported_or_called(tmp_path, monkeypatch, fields, name):
    (tmp_path / "planted.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    values = [
        ["class", name],
        ["function", name],
        ["enum", name, "A"],
        ["registered", name, "made"],
    ]
    values.append(["namedtuple", name, ["a"], "made"])
    trees = [[["value", value]] for value in values]
    for kind in ("custom", "nnx", "namedtuple", "registered", "defaultdict"):
        for static in (["class", name], ["tuple", None, ["tuple"]]):
            trees.append([["value", "made"], [kind, ["value"], [-1], name, msgpack.packb(static)]])
    for tree in trees:
        targets.plant(tmp_path / "c", msgpack.packb(fields | {"tree": tree}))
        assert not isinstance(jaxckpt.restore(tmp_path / "c"), Tripwire | dict)
    assert "planted" not in sys.modules and not os.path.exists("made")


class Tripwire:
    def __new__(cls, *_):
        pytest.fail("A manifest had a class called")


def with_array(fields, length, cuts=None, blocks=1):
    (kind,), ((name, *_),) = fields["types"], fields["files"]
    shape = length if type(length) is list else [length]
    kind = kind | {"shape": shape, "cuts": cuts or [[0, n] for n in shape]}
    files = [[name, max(shape), False]]
    return fields | {"types": [kind], "files": files, "checksums": bytes(16 * blocks)}


def with_type(fields, **changes):
    return fields | {"types": [fields["types"][0] | changes]}


def nested(levels, start, wrap):
    for _ in range(levels):
        start = wrap(start)
    return start


def chain(length, children):
    nodes = [["list", None, children(number), "", None] for number in range(1, length)]
    return [["array", 0], *nodes]


LISTS_THAT_NEVER_COME = (b"\xdd" + (10**6).to_bytes(4)) * 1000 + bytes(10**6)
LONG_KEY = ["dict", ["k" * 200_000], [-1], "", None]
GREEDY = {
    "a petabyte": (lambda f: with_array(f, 1 << 50), "number of checksums"),
    "3 GB in a file of 8 bytes": (lambda f: with_array(f, 3 << 30, blocks=3 << 12), "cut short"),
    "a trillion pieces": (
        lambda f: with_array(f, [1000] * 4, [list(range(1001))] * 4),
        "number of pieces",
    ),
    "a petabyte of metadata": (
        lambda f: f | {"metadata": ["array", "|u1", [1 << 50], b""]},
        "malformed",
    ),
    "a petabyte as a bytearray": (lambda f: f | {"metadata": ["bytearray", 1 << 50]}, "malformed"),
    "lists that never come": (lambda f: LISTS_THAT_NEVER_COME, "malformed"),
    "static data that never comes": (
        lambda f: f | {"tree": [["custom", [], [], "", LISTS_THAT_NEVER_COME]]},
        "malformed",
    ),
    "deep MessagePack": (lambda f: b"\x91" * 10**6, "malformed"),
    "deep metadata": (lambda f: f | {"metadata": nested(400, 0, lambda v: ["list", v])}, "deeply"),
    "a tree that doubles": (lambda f: f | {"tree": chain(100, lambda n: [-n, -n])}, "malformed"),
    "a deep tree": (
        lambda f: f | {"tree": chain(20_000, lambda n: [-n])},
        "JAXCKPT_MAX_PATH_KEYS",
    ),
    "one long key over many leaves": (
        lambda f: f | {"tree": [["list", None, [0] * 20_000, "", None], LONG_KEY]},
        "JAXCKPT_MAX_PATH_KEYS",
    ),
    "a value of 200,000 axes": (
        lambda f: f | {"metadata": ["array", "|u1", [2**63] * 200_000, b""]},
        "malformed",
    ),
    "a dtype of many copies": (
        lambda f: with_type(f, dtype=nested(20, "|u1", lambda d: [d, [1000]])),
        "malformed",
    ),
}


def plant_greedy(folder, fields, name):
    made = GREEDY[name][0](fields)
    targets.plant(folder, made if type(made) is bytes else msgpack.packb(made))


@pytest.mark.parametrize("name", GREEDY)
def test_a_greedy_manifest_is_refused(tmp_path, fields, name):
    plant_greedy(tmp_path / "c", fields, name)
    with pytest.raises(jaxckpt.CheckpointError, match=GREEDY[name][1]):
        jaxckpt.restore(tmp_path / "c", to="numpy")


@pytest.mark.system
def test_each_refusal_comes_within_a_gigabyte_of_memory(tmp_path, fields):
    """With `pytest -s`, this prints the processor time of each."""
    code = """
        import resource, sys, time
        resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
        from jaxckpt import CheckpointError, restore
        for path in sys.argv[1:]:
            start = time.process_time()
            try:
                restore(path, to="numpy")
            except CheckpointError as error:
                print(f"{time.process_time() - start:.2f} s", error)
    """
    (data,) = (tmp_path / "c").glob("*.data")
    for name in GREEDY:
        (tmp_path / name).mkdir()
        os.link(data, tmp_path / name / data.name)
        plant_greedy(tmp_path / name, fields, name)
    printed = processes.run(code, *GREEDY, cwd=tmp_path, env={"OPENBLAS_NUM_THREADS": "1"})
    print(printed)
    for line, (_, words) in zip(printed.splitlines(), GREEDY.values(), strict=True):
        assert words in line


def test_the_limit_on_paths_can_be_changed(tmp_path, monkeypatch):
    jaxckpt.save(nested(100, 1, lambda inner: [inner]), tmp_path)
    monkeypatch.setenv("JAXCKPT_MAX_PATH_KEYS", "0")
    with pytest.raises(jaxckpt.UnsupportedError, match="JAXCKPT_MAX_PATH_KEYS"):
        jaxckpt.restore(tmp_path)
