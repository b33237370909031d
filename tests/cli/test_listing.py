import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt.api.leaves import Leaf
from jaxckpt.cli import rows


def test_in_a_pipe_each_leaf_is_one_line_under_its_whole_path(cli, ckpt):
    assert cli("ls", ckpt).out == (
        "leaf      holds         values  size\n"
        "--------  ------------  ------  ----\n"
        "params/                     14  56 B\n"
        "params/w  float32[3,4]      12  48 B\n"
        "params/b  float32[2]         2   8 B\n"
        "step      7\n"
        "\n"
        "jaxckpt: 2 arrays, 14 values, 56 B\n"
        "metadata:\n"
        "  lr: 0.5\n"
    )


@pytest.fixture
def sharded(tmp_path):
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 4)), ("data", "model"))

    def put(shape, *spec):
        return jax.device_put(np.ones(shape, "float32"), NamedSharding(mesh, P(*spec)))

    table = put((1000, 8), ("data", "model"))
    block = {"attention": {"query": {"kernel": put((8, 8), None, "model")}}, "scale": put((8,))}
    params = {"embedding": table, "blocks": [block], "head": table}
    jaxckpt.save({"params": params, "key": jax.random.key(0), "act": jnp.tanh}, tmp_path / "big")
    return tmp_path / "big"


def test_a_terminal_gets_a_tree_with_shardings_and_a_tie_counted_once(cli, sharded):
    lines = cli("ls", sharded, "--select", "params", columns=80).out.splitlines()
    assert lines == [
        "leaf                        holds            values     size  sharding",
        "--------------------------  ---------------  ------  -------  ---------------",
        "params/                                       8,072  32.3 kB",
        "  embedding                 float32[1000,8]   8,000    32 kB  P((data,model))",
        "  blocks/0/                                      72    288 B",
        "    attention/query/kernel  float32[8,8]         64    256 B  P(None,model)",
        "    scale                   float32[8]            8     32 B  replicated",
        "  head                      float32[1000,8]   8,000    32 kB  P((data,model))",
        "",
        "jaxckpt: 3 arrays, 8,072 values, 32.3 kB",
        "mesh: data=2, model=4 (cpu)",
        "params/head is tied to params/embedding",
    ]


@pytest.mark.parametrize("columns", [64, 72, 80, 200])
def test_a_listing_fits_the_terminal_and_loses_no_number(cli, sharded, columns):
    text = cli("ls", sharded, "--stats", columns=columns).out
    assert max(map(len, text.splitlines())) <= columns
    assert all(word in text for word in ("P(None,model)", "8,000", "nans", "89.4"))


def test_flat_names_branch_on_a_terminal_and_are_selected_either_way(cli):
    names = ["h.0.bias", "h.0.weight", "h.1.bias", "norm"]
    safetensors.numpy.save_file({name: np.ones(2, "float32") for name in names}, "m.safetensors")
    lines = cli("ls", "m.safetensors", columns=80).out.splitlines()[2:8]
    assert [line[:10].rstrip() for line in lines] == [
        *("h.", "  0.", "    bias", "    weight", "  1.bias", "norm")
    ]
    for pattern in ("h.0.*", "h/0"):
        found = cli("ls", "m.safetensors", "--select", pattern, "--json").json["leaves"]
        assert [leaf["path"] for leaf in found] == names[:2]


@given(st.lists(st.text("ab.", min_size=1, max_size=5), min_size=1, unique=True))
def test_the_lines_of_a_tree_spell_each_name_once(names):
    above, spelled = [], {}
    for row in rows.indented([Leaf((name,)) for name in names], "."):
        text = row.text.lstrip(" ")
        above[(len(row.text) - len(text)) // 2 :] = [text]
        if row.leaf:
            assert spelled.setdefault("".join(above), row.leaf) is row.leaf
    assert {name: leaf.path for name, leaf in spelled.items()} == {n: (n,) for n in names}


def test_json_has_everything(cli, sharded):
    found = cli("ls", sharded, "--json").json
    assert (found["arrays"], found["values"], found["nbytes"]) == (4, 8073, 8072 * 4 + 8)
    leaves = {leaf.pop("path"): leaf for leaf in found["leaves"]}
    assert leaves["params/blocks/0/attention/query/kernel"] == {
        "shape": [8, 8],
        "dtype": "float32",
        "nbytes": 256,
        "sharding": {"platform": "cpu", "mesh": {"data": 2, "model": 4}, "spec": [None, "model"]},
        "name": None,
        "tied_to": None,
    }
    assert leaves["params/head"]["tied_to"] == "params/embedding"
    assert (leaves["key"]["dtype"], leaves["key"]["shape"]) == ("key<fry>", [])


def test_values_that_json_lacks_become_text(cli):
    values = {"nan": math.nan, "big": 1 << 20000, "bytes": b"\xff", "complex": 1j, 3: True}
    jaxckpt.save(values, "odd", metadata={"worst": -math.inf, (1, 2): np.float32(0.5)})
    found = cli("ls", "odd", "--json").json
    texts = ["nan", hex(1 << 20000), r"b'\xff'", "1j", True]
    assert [leaf["value"] for leaf in found["leaves"]] == texts
    assert found["metadata"] == {"worst": "-inf", "(1, 2)": 0.5}
    assert cli("ls", "odd").rows["big"] == ["<20,001-bit", "int>"]


@pytest.mark.parametrize("tree", [{}, None, np.ones(2), 3, {"none": np.ones((0, 3))}, [["text"]]])
@pytest.mark.parametrize("columns", [None, 80])
def test_the_smallest_trees_are_listed(cli, tree, columns):
    jaxckpt.save(tree, "small")
    arrays = sum(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(tree))
    assert f"jaxckpt: {arrays} array" in cli("ls", "small", "--stats", columns=columns).out


def test_stats_cover_the_finite_values_and_count_the_others(cli):
    tree = {
        "mixed": np.array([3, -4, np.nan, np.nan, np.inf], "float32"),
        "half": jnp.array([3, 4], jnp.bfloat16),
        "complex": np.array([3 + 4j], "complex64"),
        "exact": np.array([2**63 + 1], "uint64"),
        "huge": np.array([3e307, 4e307] * 4),
        "lost": np.array([np.nan]),
        "text": np.array(["a"]),
        "key": jax.random.key(0),
    }
    jaxckpt.save(tree, "in")
    found = {
        one["path"]: one["stats"] for one in cli("ls", "in", "--stats", "--json").json["leaves"]
    }
    assert found["mixed"] == {"min": -4, "max": 3, "mean": -0.5, "norm": 5, "nans": 2, "infs": 1}
    assert found["half"] == {"min": 3, "max": 4, "mean": 3.5, "norm": 5, "nans": 0, "infs": 0}
    assert found["complex"]["max"] == 5
    assert found["exact"]["min"] == 2**63 + 1
    assert [found["huge"]["mean"], found["huge"]["norm"]] == pytest.approx([3.5e307, 1e308])
    assert (found["lost"]["mean"], found["lost"]["nans"]) == (None, 1)
    assert found["text"] is found["key"] is None
    assert cli("ls", "in", "--stats").rows["mixed"][-6:] == ["-4", "3", "-0.5", "5", "2", "1"]


def test_stats_of_an_array_that_is_read_in_parts_match_numpy(cli):
    values = np.random.default_rng(0).random((3001, 3001), "float32")
    jaxckpt.save(values, "in")
    found = cli("ls", "in", "--stats", "--json").json["leaves"][0]["stats"]
    assert (found["min"], found["max"]) == (values.min(), values.max())
    assert found["mean"] == pytest.approx(values.mean(dtype="float64"), 1e-12)
    assert found["norm"] == pytest.approx(np.linalg.norm(values.astype("float64")), 1e-10)


def test_a_listing_reads_no_array(cli, ckpt):
    before = cli("ls", ckpt).out
    for file in ckpt.glob("*.data"):
        file.unlink()
    assert cli("ls", ckpt).out == before


@pytest.mark.parametrize("converted", [None, [], ["--keep-state"]])
def test_a_legacy_model_shows_its_names_and_the_count_that_pylearn2_gave(cli, case, converted):
    path, told = case / "model.pkl", json.loads((case / "case.json").read_text())
    if converted is not None:
        cli("convert", path, path := "out", *converted)
    found = cli("ls", path, "--json", *(["--select", "params"] if converted else [])).json
    assert {leaf["name"]: leaf["shape"] for leaf in found["leaves"]} == told["param_shapes"]
    assert found["values"] == told["param_count"]
    assert all(words in cli("ls", path).out for words in ("original name", "4 training curves"))


def test_an_npz_of_an_old_library_is_also_counted_as_its_model(cli, case):
    text = cli("ls", case.parent / "chainer-snapshot/snapshot_iter_15").out
    assert "\nnpz: " in text
    assert "\nas a chainer model: " in text


def test_a_run_lists_its_steps_and_metrics(cli, run):
    table = cli("ls", run).rows
    assert table["step"] == ["saved", "size", "loss", "accuracy"]
    assert table["0"][2:] == ["20", "B", "2"]
    assert table["10"][2:] == ["20", "B", "0.3333", "0.25"]
    steps = cli("ls", run, "--json").json["steps"]
    assert [(one["step"], one["metrics"]["loss"]) for one in steps] == [
        (0, 2),
        (10, 1 / 3),
        (20, 0.25),
    ]


def test_the_stats_of_a_run_are_those_of_its_newest_step(cli, run):
    assert cli("ls", run, "--stats", "--json").json["leaves"][0]["stats"]["mean"] == 20


def test_a_step_that_cannot_be_read_is_mentioned(cli, run):
    (run / "10/manifest.msgpack").write_bytes(b"")
    assert "Step 10 cannot be read" in cli("ls", run).out
    assert cli("ls", run, "--json").json["unreadable"] == [10]
