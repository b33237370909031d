"""Real weights, at their real size."""

import json
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from huggingface_hub import hf_hub_download
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file
from xxhash import xxh3_64_hexdigest

import jaxckpt
from tests.devices.meshes import counting_compilations, make_mesh, put
from tests.legacy.corpus import fingerprints
from tests.processes import run
from tests.trees import assert_identical


def parameters(model):
    """The file also holds each layer's causal mask, which is no parameter."""
    tensors = load_file(hf_hub_download(model, "model.safetensors"))
    return {name: array for name, array in tensors.items() if not name.endswith(".attn.bias")}


RESTORE_GPT2 = """
    import json, sys, jax, jaxckpt, numpy as np, optax, xxhash

    def initial():
        params = {k: jax.numpy.zeros(shape) for k, shape in json.loads(sys.argv[2]).items()}
        return params, optax.adam(1e-3).init(params)

    for like in (None, jax.eval_shape(initial)):
        state = jaxckpt.restore(sys.argv[1], like)
        assert jax.tree.structure(state) == jax.tree.structure(jax.eval_shape(initial))
        assert len(state[0]["wte.weight"].devices()) == (8 if jax.device_count() == 8 else 1)
        print(*(xxhash.xxh3_64_hexdigest(np.asarray(a).tobytes()) for a in jax.tree.leaves(state)))
"""


@pytest.mark.download
def test_gpt2_with_adam_goes_from_a_mesh_to_any_number_of_devices(tmp_path):
    mesh, optimizer = make_mesh(x=2, y=4), optax.adam(1e-3)
    params = {
        name: put(array, mesh, *["x" if len(array) % 2 == 0 else None, "y"][-array.ndim :])
        for name, array in parameters("openai-community/gpt2").items()
    }

    def update(state):
        updates, moments = optimizer.update(state[0], state[1])
        return optax.apply_updates(state[0], updates), moments

    step = jax.jit(update, donate_argnums=0)
    state = step(step((params, optimizer.init(params))))
    jaxckpt.save(state, tmp_path)
    digests = [xxh3_64_hexdigest(np.asarray(a + 0).tobytes()) for a in jax.tree.leaves(state)]
    shapes = json.dumps({name: array.shape for name, array in state[0].items()})
    assert len(digests) == 3 * 148 + 1
    for devices in (1, 4, 8):
        lines = run(RESTORE_GPT2, tmp_path, shapes, devices=devices).splitlines()
        assert [line.split() for line in lines] == [digests, digests]
    restored = jaxckpt.restore(tmp_path)
    with counting_compilations() as compilations:
        got = step(restored)
    assert not compilations
    assert_identical(got, step(state))


@pytest.mark.download
@pytest.mark.parametrize(("dtype", "most"), [(np.float32, 0.85), (jnp.bfloat16, 0.70)])
def test_distilgpt2_compresses(dtype, most, tmp_path):
    state = {k: v.astype(dtype) for k, v in parameters("distilbert/distilgpt2").items()}
    jaxckpt.save(state, tmp_path, compress=True)
    ratio = sum(f.stat().st_size for f in tmp_path.iterdir()) / sum(
        v.nbytes for v in state.values()
    )
    print(f"compressed to {ratio:.3f}")
    assert ratio <= most
    assert_identical(jaxckpt.restore(tmp_path), state)


@pytest.mark.shared
@pytest.mark.parametrize(
    ("name", "count"), [("pylearn2-gpu-dae.pkl", 4), ("theano-gpu-logreg-tutorial.pkl", 2)]
)
def test_real_gpu_pickle_converts_and_restores_onto_a_mesh(name, count, shared, tmp_path):
    folder, mesh = shared / "legacy" / "public", make_mesh(x=2, y=4)
    run("from jaxckpt.cli import main; exit(main())", "convert", folder / name, tmp_path / "out")
    leaves = jax.tree.leaves(jaxckpt.restore(tmp_path / "out", to=mesh))
    assert [leaf.sharding for leaf in leaves] == [NamedSharding(mesh, P())] * count
    (entry,) = [e for e in json.loads((folder / "expected.json").read_text()) if e["name"] == name]
    named = [v for v in entry["variables"] if v["name"]]  # The others are random state.
    assert fingerprints(leaves) == Counter(
        (tuple(v["shape"]), v["dtype"], v["sha256"]) for v in named
    )
