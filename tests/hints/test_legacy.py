"""The hints about old models. The expected values are those that their own libraries gave."""

import ast
import pickle
import shutil
import types

import h5py
import jax
import numpy as np
import pytest

import jaxckpt
from jaxckpt import legacy, pickles
from jaxckpt.legacy import cudamat
from tests.hints.hint import Hint
from tests.legacy.corpus import DATA, expected_parameters, fingerprints
from tests.legacy.forward.comparing import arrays_in, assert_close, assert_outputs

pytestmark = pytest.mark.system

CASES = DATA / "cases"
W = np.arange(6, dtype="f4").reshape(2, 3)


@pytest.fixture
def library_case(trained, tmp_path):
    """Return a copy of a case's folder, with its inputs and outputs."""

    def copy(name):
        folder = shutil.copytree(trained / "libraries" / name, tmp_path / name)
        return folder, *arrays_in(folder / "expected.npz")

    return copy


def with_root(source, path, choose):
    """Write a pickle whose top is what `choose` makes of that of another."""
    with source.open("rb") as file:
        stored = pickles.read(file)
    stored.root = choose(stored.root)
    with path.open("wb") as file:
        pickles.write(stored, file)
    return legacy.load(path)


def test_objects_shows_a_file_without_arrays(path):
    path.write_bytes(pickle.dumps({"epoch": 3}))
    with Hint("To see what it does hold, use jaxckpt.legacy.objects"):
        legacy.load(path)
    assert legacy.objects(path) == {"epoch": 3}


def test_objects_gives_an_array_of_text(path):
    path.write_bytes(pickle.dumps({"w": W, "classes": np.array(["cat", "dog"], object)}))
    (left_out,) = (one for one in legacy.load(path).report if one.path == "classes")
    Hint("such as text, which legacy.objects gives").read(left_out.reason)
    assert legacy.objects(path)["classes"].state[-1] == ["cat", "dog"]


def test_an_adapter_gets_what_objects_returns(path):
    path.write_bytes(pickle.dumps({"w": W, "b": -W}))
    with Hint("adapter must be a function of what legacy.objects returns"):
        legacy.load(path, adapter="w")
    assert_close(legacy.objects(path)["b"], -W)
    assert_close(legacy.load(path, adapter=lambda top: {"v": top["b"]}).params["v"], -W)


def test_load_and_keep_state_tell_the_parameters_from_the_rest(path, cli):
    source = CASES / "chainer-chain/model.npz"
    report = jaxckpt.convert(source, path)
    Hint("jaxckpt.legacy.load, or --keep-state, tells").read(str(report))
    cli("convert", source, "apart", "--keep-state")
    model, apart = legacy.load(source), jaxckpt.restore("apart")
    assert set(model.params["bn"]) == set(apart["params"]["bn"]) - {"N"}
    assert fingerprints(apart["params"]) == fingerprints(model.params)
    assert fingerprints(model.params) == fingerprints(expected_parameters(source.parent))


def test_load_gives_lasagnes_arrays_in_their_order(path, tmp_path):
    np.savez(source := tmp_path / "params.npz", *(W + n for n in range(12)))
    Hint("jaxckpt.legacy.load gives its arrays as a list").read(str(jaxckpt.convert(source, path)))
    assert_close(legacy.load(source).params, [W + n for n in range(12)])


def test_keep_state_keeps_what_ls_and_convert_call_state(cli):
    source = CASES / "chainer-chain/model.pkl"
    listed = Hint("of state, which convert --keep-state keeps").read(cli("ls", source).out)
    Hint("not written (--keep-state keeps them)").read(cli("convert", source, "some").out)
    cli("convert", source, "all", "--keep-state")
    kept = jaxckpt.restore("all")
    assert f"{len(jax.tree.leaves(kept['state']))} arrays of state" in listed.text
    assert fingerprints(kept["state"]) == fingerprints(legacy.load(source).state)
    assert fingerprints(kept["params"]) == fingerprints(jaxckpt.restore("some"))


def test_naming_one_of_two_configs_runs_the_model(library_case):
    folder, inputs, outputs = library_case("keras033-mlp")
    config = folder / "model.json"
    (folder / "other.json").write_text(config.read_text().replace("softmax", "tanh"))
    model = legacy.load(folder / "weights.h5")
    with Hint("Name one: legacy.load(path, config=...)"):
        model.apply(model.params, *inputs)
    model = legacy.load(folder / "weights.h5", config=config)
    assert_outputs(model.apply(model.params, *inputs), outputs)


def test_naming_the_right_config_passes_over_the_one_beside_the_weights(library_case, path):
    (folder, inputs, outputs), (other, _, _) = map(library_case, ["keras108-lstm", "keras108-conv"])
    (folder / "model.json").rename(path)
    shutil.copy(other / "model.json", folder)
    model = legacy.load(folder / "weights.h5")
    with Hint("Name the config that was saved with them: legacy.load(path, config=...)"):
        model.apply(model.params, *inputs)
    model = legacy.load(folder / "weights.h5", config=path)
    assert_outputs(model.apply(model.params, *inputs), outputs)


def test_confirming_a_convention_ends_its_warning(library_case):
    folder, inputs, outputs = library_case("keras122-conv-tf")
    model = legacy.load(folder / "model.h5")
    with Hint("To end this warning, pass config={}") as hint:
        model.apply(model.params, *inputs)
    model = legacy.load(folder / "model.h5", **hint.arguments)
    assert_outputs(model.apply(model.params, *inputs), outputs)


def test_a_function_runs_a_network_without_the_warning_of_its_neighbours(library_case, path):
    folder, (x,), (y,) = library_case("wrapped-class")
    model = with_root(folder / "model.pkl", path, lambda root: root.state)
    with Hint("model.function(PATH) runs the model without this warning"):
        model.apply(model.params, x)
    assert_close(model.function("net")(model.params, x - model.state["mean"]), y)


def test_a_function_chooses_one_of_several_networks(path):
    def read(name):
        with (CASES / name / "model.pkl").open("rb") as file:
            return pickles.read(file).root

    dense = CASES / "lasagne-dense-gpu"
    other = read("lasagne-conv-gpu")
    model = with_root(dense / "model.pkl", path, lambda root: {"dense": root, "conv": other})
    with np.load(dense / "expected.npz") as results:
        with Hint("which end at {}. Choose with model.function(PATH)") as hint:
            model.apply(model.params, results["x"])
        first, _ = ast.literal_eval(hint.blanks[0])
        assert_close(model.function(first)(model.params, results["x"]), results["y"])


def test_a_function_chooses_the_forward_pass_among_graphs(case):
    model, results = case("theano-tutorial-gpu")
    with Hint("Choose with model.function(PATH), from {}") as hint:
        model.apply(model.params, results["x"])
    assert "'output'" in hint.blanks[0]
    assert_close(model.function("output")(model.params, results["x"]), results["y"])


def test_outputs_and_the_summary_list_what_can_be_a_function(case):
    model, results = case("theano-tutorial-gpu")
    with Hint("model.outputs lists them"):
        model.function(["output", "params"])
    Hint("Outputs for model.function(PATH)").read(str(model))
    assert "output" in [one.path for one in model.outputs] and "output" in str(model)
    assert_close(model.function("output")(model.params, results["x"]), results["y"])


def test_the_first_argument_is_the_models_params(case):
    model, results = case("theano-tutorial-gpu")
    with Hint("The first argument is a tree like model.params"):
        model.function("output")({}, results["x"])
    assert_close(model.function("output")(model.params, results["x"]), results["y"])


def chainers_net(model, x, **settings):
    """The forward pass in `chainer-chain/model_def.py`, composed from its links."""
    conv, norm, first, last = map(model.function, ["conv", "bn", "fc", "out"])
    x = jax.nn.relu(norm(model.params, conv(model.params, x, **settings)))
    # Chainer's pooling covers an odd edge too.
    x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "SAME")
    return last(model.params, jax.nn.relu(first(model.params, x)))


def test_the_links_of_an_unknown_class_compose_to_its_output(case):
    model, results = case("chainer-chain")
    with Hint("is also a function to compose: model.function(PATH)"):
        model.apply(model.params, results["x"])
    assert_close(chainers_net(model, results["x"]), results["y"])


def test_the_links_of_a_weights_file_compose_once_they_have_their_settings(case):
    model, results = case("chainer-chain", "model.npz")
    with Hint(", or compose it from model.function(LINK)"):
        model.apply(model.params, results["x"])
    with Hint("does not hold the stride= and pad= of {}: pass both"):
        chainers_net(model, results["x"])
    assert_close(chainers_net(model, results["x"], stride=1, pad=1), results["y"])


def chainer_file(path, **arrays):
    """Write weights as Chainer's `save_npz` does, beside a link that shows whose they are."""
    with np.load(CASES / "chainer-chain/model.npz") as file, path.open("wb") as out:
        norm = {name: file[name] for name in file if name.startswith("bn/")}
        np.savez(out, **norm, **{name.replace("_", "/"): one for name, one in arrays.items()})
    return legacy.load(path)


def test_link_names_the_class_of_a_lone_matrix(path):
    model = chainer_file(path, embed_W=W)
    with Hint('as in fn(params, x, link="EmbedID")') as hint:
        model.function("embed")(model.params, np.int32([1, 0]))
    assert_close(model.function("embed")(model.params, np.int32([1, 0]), **hint.arguments), W[::-1])


def test_a_recurrent_link_takes_and_returns_its_state(path):
    upward, lateral = np.float32([[1], [2], [3], [4]]) / 4, np.float32([[4], [3], [2], [1]]) / 4
    arrays = {"upward_W": upward, "upward_b": np.zeros(4, "f4"), "lateral_W": lateral}
    model = chainer_file(path, **{f"lstm_{name}": one for name, one in arrays.items()})
    x = np.ones((1, 1), "f4")
    with Hint("with model.function(PATH), and call it as fn(params, {}), with None") as hint:
        model.function("lstm")(model.params, x)
    assert hint.blanks == ("c, h, x",)
    state, cell, hidden = (None, None), 0, 0
    for _ in range(2):
        state = model.function("lstm")(model.params, *state, x)
        candidate, *gates = (upward + lateral * hidden).ravel()
        admit, forget, emit = 1 / (1 + np.exp(-np.array(gates)))
        cell = admit * np.tanh(candidate) + forget * cell
        hidden = emit * np.tanh(cell)
        assert_close(state, [[[cell]], [[hidden]]])


def test_bare_weights_run_in_a_forward_pass_of_ones_own(path):
    path.write_bytes(pickle.dumps([W, W[0]]))
    model, x = legacy.load(path), np.ones((1, 2), "f4")
    with Hint("the user's own Python. Write it in JAX over model.params"):
        model.apply(model.params, x)
    assert_close(x @ model.params[0] + model.params[1], [[3, 6, 9]])


def test_an_architecture_without_a_jax_version_has_its_parameters(path):
    data = pickle.dumps(types.SimpleNamespace(w=W, b=W[0]), protocol=2)
    path.write_bytes(data.replace(b"types\nSimpleNamespace", b"neon.models\nModel"))
    model, x = legacy.load(path), np.ones((1, 2), "f4")
    with Hint("{}, which has no JAX version. Write it in JAX over model.params"):
        model.apply(model.params, x)
    assert_close(x @ model.params["w"] + model.params["b"], [[3, 6, 9]])


def test_load_gives_the_parameters_of_a_file_that_cannot_be_rewritten(path, tmp_path):
    case = CASES / "theano-tutorial-gpu"
    path.write_bytes((case / "model.pkl").read_bytes().replace(b"HostFromGpu", b"GpuFlatten"))
    with Hint("Its parameters still open with jaxckpt.legacy.load"):
        legacy.rewrite(path, tmp_path / "cpu.pkl")
    assert fingerprints(legacy.load(path).params) == fingerprints(expected_parameters(case))


def test_rewrite_takes_a_tree_like_the_files_own(path):
    source = CASES / "lasagne-dense-gpu/model.pkl"
    with Hint("Pass a tree like legacy.load(src).params"):
        legacy.rewrite(source, path, params={"w": W})
    legacy.rewrite(source, path, params=jax.tree.map(lambda x: x + 1, legacy.load(source).params))
    wanted = [one + 1 for one in expected_parameters(source.parent)]
    assert fingerprints(legacy.load(path).params) == fingerprints(wanted)


def test_cudamat_save_writes_parameters_back(weights, path):
    params, state = cudamat.load(weights)
    params = jax.tree.map(lambda x: x + 1, params)
    with Hint("For cudamat, use legacy.cudamat.save"):
        legacy.rewrite(weights, path, params=params)
    legacy.cudamat.save(path, params, state)
    with h5py.File(weights) as old, h5py.File(path) as new:
        assert_close(new["lstm_1:b"][...], old["lstm_1:b"][...] + 1)
        assert_close(new["lstm_1:b_grad"][...], old["lstm_1:b_grad"][...])


def test_training_starts_at_rest_from_a_file_without_its_momentum(weights, pbtxt, expected):
    with h5py.File(weights, "r+") as file:
        del file["lstm_1:b_grad"]
    with Hint("Start from legacy.load(path).params and optimizer(config).init"):
        cudamat.load(weights)
    config, params = cudamat.read_model(pbtxt), legacy.load(weights).params
    rule = cudamat.optimizer(config)
    grads, state = jax.tree.map(np.ones_like, params), rule.init(params)
    with Hint("call update(grads, state, params)"):
        rule.update(grads, state)
    updates, _ = rule.update(grads, state, params)
    # The config gives this weight a rate of 0.2 and a decay of 0.01.
    assert_close(updates["lstm_1"]["w_diag"], -0.2 * (1 + 0.01 * params["lstm_1"]["w_diag"]))
    assert_close(cudamat.apply(config, params, expected["x"]), expected["y"])


def test_the_config_is_a_path_or_what_read_model_returns(weights, pbtxt, expected):
    with Hint("or what cudamat.read_model returns"):
        legacy.load(weights, config={"name": "model"})
    for config in (pbtxt, cudamat.read_model(pbtxt)):
        model = legacy.load(weights, config=config)
        assert_close(model.apply(model.params, expected["x"]), expected["y"])


def test_naming_the_config_of_the_weights_passes_over_another(weights, pbtxt, path, expected):
    path.write_text(pbtxt.read_text())
    pbtxt.write_text(path.read_text().replace("num_hid: ", "num_hid: 1"))
    with Hint("Pass the config that these weights were trained with, as config="):
        model = legacy.load(weights)
        model.apply(model.params, expected["x"])
    model = legacy.load(weights, config=path)
    assert_close(model.apply(model.params, expected["x"]), expected["y"])


def test_the_option_of_a_fork_is_written_around_apply(weights, pbtxt, expected):
    lines = [*pbtxt.read_text().splitlines(), "output_scale: 2"]
    pbtxt.write_text("\n".join(lines))
    with Hint(
        "delete the line, and write that option's effect in JAX around cudamat.apply"
    ) as hint:
        cudamat.read_model(pbtxt)
    assert f"line {len(lines)}" in hint.text
    pbtxt.write_text("\n".join(lines[:-1]))
    y = cudamat.apply(cudamat.read_model(pbtxt), legacy.load(weights).params, expected["x"])
    assert_close(y, expected["y"])


def test_the_older_dict_of_theanets_has_its_parameters(path):
    data = pickle.dumps({"klass": dict, "kwargs": {"layers": (2, 3)}, "out-values": [W, W[0]]}, 2)
    path.write_bytes(data.replace(b"__builtin__\ndict", b"theanets.feedforward\nRegressor"))
    model, x = legacy.load(path), np.ones((1, 2), "f4")
    with Hint("theanets network, which has no JAX version. Write it in JAX over model.params"):
        model.apply(model.params, x)
    weights, bias = model.params["out-values"]
    assert_close(x @ weights + bias, [[3, 6, 9]])


def test_a_pickle_of_keras_2_runs_in_a_forward_pass_of_ones_own():
    model = legacy.load(DATA / "keras_pickles/keras231.pkl")
    expected = dict(np.load(DATA / "keras_pickles/expected.npz"))
    with Hint("to 1.2 are run. Write it in JAX over model.params"):
        model.apply(model.params, x := expected["keras231.x0"])
    for name, activation in [("dense_1", jax.nn.relu), ("dense_2", jax.nn.softmax)]:
        layer = model.params["model_weights"][name][name]
        x = activation(x @ layer["kernel:0"] + layer["bias:0"])
    assert_close(x, expected["keras231.y"])


def test_save_keeps_the_parameters_that_cannot_be_written_into_bytes(path, tmp_path):
    path.write_bytes(pickle.dumps({"state": pickle.dumps({"w": W})}))
    params = jax.tree.map(np.negative, legacy.load(path).params)
    with Hint("no parameters are written back. Save them with jaxckpt.save"):
        legacy.rewrite(path, tmp_path / "new", params)
    jaxckpt.save(params, tmp_path / "new")
    assert jaxckpt.restore(tmp_path / "new")["state"]["w"].tolist() == (-W).tolist()


def test_objects_gives_bytes_of_no_known_kind(path):
    packed = np.arange(600, dtype="f4").tobytes()
    data = pickle.dumps(types.SimpleNamespace(w=W, packed=packed), protocol=3)
    path.write_bytes(data.replace(b"types\nSimpleNamespace", b"pylearn2.models.model\nModel"))
    (left_out,) = jaxckpt.inspect(path).left_out
    Hint("bytes of no known kind, which jaxckpt.legacy.objects gives").read(left_out.reason)
    assert bytes(legacy.objects(path).state[left_out.name].data) == packed
