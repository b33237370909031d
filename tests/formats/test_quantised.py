"""The codes and scales of a quantised model stay together, and keep their dtypes."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import MismatchError
from jaxckpt.cli import listing

FP8 = jnp.float8_e4m3fn
LAYOUTS = {
    "fp8": {"weight": FP8, "weight_scale_inv": "f4"},
    "compressed-tensors": {"weight_packed": "i4", "weight_scale": "f4", "weight_shape": "i4"},
    "int8": {"weight": "i1", "weight_scale": "f4"},
    "modelopt": {"weight": "u1", "weight_scale": FP8, "weight_scale_2": "f4"},
    "mxfp4": {"down_blocks": "u1", "down_scales": "u1", "weight": FP8, "weight_scale": "f4"},
    "gptq": {"qweight": "i4", "qzeros": "i4", "scales": "f2", "g_idx": "i4"},
    "awq": {"qweight": "i4", "qzeros": "i4", "scales": "f2"},
    "bitsandbytes": {"weight": "u1", "weight.absmax": "f4", "weight.quant_map": "f4"},
}


def write(folder, layout, config=None):
    stored = {f"model.up.{name}": np.full((2, 2), 3, dtype) for name, dtype in layout.items()}
    stored["model.norm.weight"] = np.float32([1, 2])
    jaxckpt.save(stored, f"{folder}/", format="safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return stored


@pytest.mark.parametrize("scheme", LAYOUTS)
def test_no_route_casts_codes_or_scales(tmp_path, scheme):
    stored = write(model := tmp_path / "m", LAYOUTS[scheme])
    jaxckpt.convert(model, tmp_path / "own")
    like = {name: jnp.zeros(array.shape, "bfloat16") for name, array in stored.items()}
    for call in (
        lambda: jaxckpt.restore(model, dtype="bfloat16"),
        lambda: jaxckpt.restore(model, at="model/up", dtype="bfloat16"),
        lambda: jaxckpt.restore(model, like, dtype="like"),
        lambda: jaxckpt.restore(tmp_path / "own", dtype="bfloat16"),
        lambda: jaxckpt.convert(model, tmp_path / "b", dtype="bfloat16"),
        lambda: jaxckpt.save(stored, tmp_path / "b", dtype="bfloat16"),
    ):
        with pytest.raises(MismatchError, match=rf"quantised \(.*{scheme}.*Leave out dtype"):
            call()
    assert not (tmp_path / "b").exists()
    assert not jaxckpt.diff(jaxckpt.restore(model), stored)
    assert jaxckpt.restore(model, at="model/norm", dtype="bfloat16")["weight"].tolist() == [1, 2]


@pytest.mark.parametrize(
    "entry", ["model.up.weight", jaxckpt.From("model.up.weight", "o i -> i o")]
)
def test_no_advice_leads_a_plain_template_to_bare_codes(tmp_path, entry):
    stored = write(tmp_path, LAYOUTS["fp8"])
    table = {"up": entry, "norm": "model.norm.weight"}
    like = {"up": jax.ShapeDtypeStruct((2, 2), "bfloat16"), "norm": jnp.zeros(2)}
    with pytest.raises(MismatchError, match=r"quantised \(fp8\)") as caught:
        jaxckpt.restore(tmp_path, like, mapping=table)
    assert not caught.value.arguments and "allow_extra" not in str(caught.value)
    with pytest.raises(MismatchError, match="would cast codes or scales: up"):
        jaxckpt.restore(tmp_path, like, mapping=table, dtype="like", allow_extra="**")
    with pytest.raises(MismatchError, match="would cast codes or scales: up"):
        jaxckpt.restore(tmp_path, mapping=table, dtype="bfloat16", select="up")
    assert not jaxckpt.diff(jaxckpt.restore(tmp_path, jaxckpt.inspect(tmp_path).tree), stored)


def test_a_nested_template_without_the_scale_is_not_told_to_drop_it(tmp_path):
    write(tmp_path, LAYOUTS["fp8"])
    like = {"model": {"up": {"weight": jnp.zeros((2, 2), FP8)}, "norm": {"weight": jnp.zeros(2)}}}
    with pytest.raises(MismatchError, match="Give the template both") as caught:
        jaxckpt.restore(tmp_path, like)
    assert not caught.value.arguments


@pytest.mark.parametrize(
    "tree",
    [
        {"image": np.ones((2, 2), "u1"), "image_scale": np.float32([2])},
        {"tokens": np.ones((2, 2), "i4"), "scale": np.float32([2])},
        {"kernel": np.ones((2, 2), "f4"), "scale": np.float32([2])},
        {"num_blocks": np.ones((2, 2), "i4"), "loss_scale": np.float32([2])},
        {"w": np.ones((2, 2), FP8), "ln_scale": np.float32([2])},
        {"w": np.ones((2, 2), FP8), "scale": np.ones(1, FP8)},
        {"weight": np.ones((2, 2), FP8), "norm": {"scale": np.float32([2])}},
    ],
)
def test_a_tree_that_is_not_quantised_is_cast(tmp_path, tree):
    jaxckpt.save(tree, tmp_path)
    got = jax.tree.leaves(jaxckpt.restore(tmp_path, dtype="float16"))
    assert {x.dtype for x in got if x.dtype.kind not in "iu"} == {np.dtype("f2")}


def test_paths_reach_names_that_go_on_below_a_leaf(tmp_path):
    write(tmp_path, LAYOUTS["bitsandbytes"])

    def names(**options):
        found = jax.tree.leaves_with_path(jaxckpt.restore(tmp_path, **options))
        return {jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in found}

    assert names(at="model/norm") == {"weight"}
    assert names(select="model/norm") == {"model.norm.weight"}
    assert names(at="model/up") == {"weight", "weight.absmax", "weight.quant_map"}
    assert names(select="model/up/weight/absmax") == {"model.up.weight.absmax"}
    assert names(rename={"model/up": "up"}, select="up") == {
        f"up.{n}" for n in names(at="model/up")
    }
    assert jaxckpt.restore(tmp_path, at="model/up/weight").dtype == np.uint8
    assert jaxckpt.restore(tmp_path, at="model/up/weight/absmax").dtype == np.float32


def test_the_config_names_the_scheme_in_errors_and_listings(tmp_path, capsys):
    config = {"text_config": {"quantization_config": {"quant_method": "fbgemm_fp8"}}}
    write(tmp_path, LAYOUTS["fp8"], config)
    for path in tmp_path, tmp_path / "model.safetensors":
        with pytest.raises(MismatchError, match=r"quantised \(fbgemm_fp8\)"):
            jaxckpt.restore(path, dtype="float32")
        assert "quantised (fbgemm_fp8)" in repr(jaxckpt.inspect(path))
        listing.show([str(path)], stats=False, select=None, json=False)
        assert "quantised: fbgemm_fp8; 1 array holds codes" in capsys.readouterr().out


def test_a_model_whose_config_is_damaged_is_known_by_its_names(tmp_path):
    write(tmp_path, LAYOUTS["gptq"])
    (tmp_path / "config.json").write_text("{")
    assert "quantised (gptq)" in repr(jaxckpt.inspect(tmp_path / "model.safetensors"))


def test_scales_in_a_list_are_scales(tmp_path):
    state = {"q": {"qvalue": np.ones((2, 2), "i1"), "scale": [np.float32([0.1235])]}}
    with pytest.raises(MismatchError, match=r"quantised \(int8\)"):
        jaxckpt.save(state, tmp_path, dtype="bfloat16")


def test_a_table_that_runs_backwards_casts_no_codes(tmp_path):
    ours = {"k": np.ones((2, 2), FP8), "s": np.float32([[0.1235]])}
    table = {"k": jaxckpt.From("l.weight", "o i -> i o"), "s": "l.weight_scale_inv"}
    with pytest.raises(MismatchError, match=r"quantised \(fp8\)"):
        jaxckpt.save(ours, tmp_path / "a.safetensors", mapping=table, dtype="bfloat16")


def test_advice_that_keeps_codes_and_scales_together_stays(tmp_path):
    write(tmp_path, LAYOUTS["fp8"])
    tree = jaxckpt.restore(tmp_path, at="model")
    for like, advice in (tree, "rename"), ({"model": {"norm": tree["norm"]}}, "allow_extra"):
        jaxckpt.save({"model": tree}, tmp_path / "own")
        with pytest.raises(MismatchError, match=advice) as caught:
            jaxckpt.restore(tmp_path / "own", like)
        got = jaxckpt.restore(tmp_path / "own", like, **caught.value.arguments)
        assert not jaxckpt.diff(got, like)
