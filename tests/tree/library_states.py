"""States of other libraries, each with what it means. It runs where those are installed.

    python -m tests.tree.library_states save|restore FOLDER

A state is built from a number, and its meaning is what the library itself computes from it.
"""

import json
import pickle
import sys
import warnings
from pathlib import Path

import blackjax
import diffrax
import e3nn_jax as e3nn
import flashbax
import haiku as hk
import jax
import jax.numpy as jnp
import jraph
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from penzai import pz

import jaxckpt

X = np.array([0.5, 1.5], "f4")
KEY = jax.random.key(0)


def ramp(n, *shape):
    return jnp.asarray(n * np.arange(1, np.prod(shape) + 1, dtype="f4").reshape(shape))


def distributions(n):
    normal = dist.Normal(ramp(5 * n, 2), ramp(n, 2))
    return [
        normal,
        dist.StudentT(ramp(3 * n, 2), ramp(2 * n, 2), ramp(n, 2)),
        dist.Exponential(ramp(n, 2)),
        dist.Uniform(-n, 9.0 * n),
        dist.MultivariateNormal(ramp(n, 2), scale_tril=jnp.asarray(n * np.tri(2, dtype="f4"))),
        normal.to_event(1),
        normal.mask(np.array([n > 1, True])),
        normal.mask(False),
        dist.TransformedDistribution(normal, dist.transforms.AffineTransform(n, 2 * n)),
    ]


def densities(state):
    return [[one.log_prob(X), *one.batch_shape, -1, *one.event_shape] for one in state]


ADAM = numpyro.optim.Adam(0.1)


def svi(n, first="loc"):
    params = {first: ramp(5 * n, 2), "scale": ramp(n, 2)}
    return numpyro.infer.svi.SVIState(ADAM.init(params), None, jax.random.key(int(n)))


def named_array(n, axes=("in", "out")):
    return pz.nx.wrap(ramp(n, 2, 2)).tag(*axes)


def named_view(n, axes=("in", "out")):
    return pz.nx.wrap(ramp(n, 2, 2, 2)).tag(*axes, "batch").untag(axes[0])


def penzai_layer(n):
    def constant(key, *, input_axes, output_axes, **_):
        return pz.nx.wrap(ramp(n, 2, 2)).tag(*input_axes, *output_axes)

    axes = {"input_axes": {"in": 2}, "output_axes": {"out": 2}}
    layer = pz.nn.Linear.from_config("layer", KEY, initializer=constant, **axes)
    return pz.freeze_variables(layer)


def penzai_parameters(n, labels=("query", "key")):
    return tuple(pz.ParameterValue(one, ramp(n + i, 2)) for i, one in enumerate(labels))


NETWORK = hk.without_apply_rng(hk.transform(lambda x: hk.Linear(2, name="net")(x)))


def haiku_params(n):
    return hk.data_structures.to_immutable_dict({"net": {"w": ramp(n, 2, 2), "b": ramp(n, 2)}})


def solution(n):
    term = diffrax.ODETerm(lambda t, y, _: -y)
    saveat = diffrax.SaveAt(t1=True, dense=True)
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.5, ramp(n, 2), saveat=saveat)


def log_density(position):
    return -(position["a"] ** 2).sum() - (position["b"] ** 4).sum()


SAMPLER = blackjax.mala(log_density, 0.01)
BUFFER = flashbax.make_item_buffer(max_length=4, min_length=1, sample_batch_size=3)


def replay(n):
    state = BUFFER.init({"obs": ramp(0, 2), "next": ramp(0, 2)})
    return BUFFER.add(state, {"obs": ramp(n, 2), "next": ramp(2 * n, 2)})


def graph(n):
    senders, receivers = np.array([0, int(n) % 2]), np.array([1, 0])
    counts = {"n_node": np.array([2]), "n_edge": np.array([2]), "globals": None}
    return jraph.GraphsTuple(ramp(n, 2, 1), ramp(3 * n, 2, 1), receivers, senders, **counts)


def irreps_array(n, irreps="0e + 1o"):
    return e3nn.IrrepsArray(irreps, ramp(n, 4))


PARAMS = {"w": ramp(1, 2, 2), "b": ramp(1, 2)}
OPTIMIZERS = [
    optax.contrib.muon(0.1),
    optax.contrib.prodigy(),
    optax.contrib.schedule_free_adamw(0.1),
]


@jax.jit
def update(states, n):
    gradients = jax.tree.map(lambda leaf: leaf**n, PARAMS)
    return [tx.update(gradients, one, PARAMS) for tx, one in zip(OPTIMIZERS, states, strict=True)]


def optimizer_states(n):
    return [state for _, state in update([tx.init(PARAMS) for tx in OPTIMIZERS], n)]


STATES = {
    "numpyro distributions": (distributions, densities),
    "numpyro SVI": (svi, lambda state: ADAM.get_params(state.optim_state)),
    "penzai array": (named_array, lambda array: array.unwrap("out", "in")),
    "penzai view": (named_view, lambda view: view.tag("in").unwrap("out", "in", "batch")),
    "penzai layer": (penzai_layer, lambda layer: layer(pz.nx.wrap(X).tag("in")).unwrap("out")),
    "penzai parameters": (penzai_parameters, lambda state: {p.label: p.value for p in state}),
    "haiku": (haiku_params, lambda params: NETWORK.apply(params, X)),
    "diffrax": (solution, lambda s: [s.evaluate(0.25), s.result == diffrax.RESULTS.successful]),
    "blackjax": (
        lambda n: SAMPLER.init({"a": ramp(n, 2), "b": ramp(n / 4, 2)}),
        jax.jit(lambda state: SAMPLER.step(KEY, state)[0].position),
    ),
    "flashbax": (replay, jax.jit(lambda state: BUFFER.sample(state, KEY).experience)),
    "jraph": (graph, lambda g: jraph.segment_sum(g.edges * g.nodes[g.senders], g.receivers, 2)),
    "e3nn": (irreps_array, lambda array: array.filter(keep="1o").array),
    "optax.contrib": (optimizer_states, lambda states: [one for one, _ in update(states, 3.0)]),
}
OTHER_MEANINGS = {
    "numpyro SVI": lambda: svi(1.0, first="theta"),
    "penzai array": lambda: named_array(1.0, ("out", "in")),
    "penzai view": lambda: named_view(1.0, ("out", "in")),
    "penzai parameters": lambda: penzai_parameters(1.0, ("key", "query")),
    "haiku": lambda: hk.data_structures.to_immutable_dict(
        {"net": {"a": ramp(1, 2), "b": ramp(1, 2, 2)}}
    ),
    "e3nn": lambda: irreps_array(1.0, "1o + 0e"),
}
"""Templates with the saved shapes, in which the saved arrays would mean something else."""


def as_lists(meaning):
    return jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), meaning)


def has_record(tree):
    def is_record(node):
        return isinstance(node, jaxckpt.Record)

    return any(map(is_record, jax.tree.leaves(tree, is_leaf=is_record)))


def save(folder):
    found = {}
    for name, (make, meaning) in STATES.items():
        state = make(2.0)
        jaxckpt.save(state, folder / name)
        found[name] = {"saved": as_lists(meaning(state))}
    jaxckpt.convert(folder / "numpyro distributions", folder / "distributions.npz")
    plain = dist.Normal(5 * X, X)
    (folder / "normal.pkl").write_bytes(pickle.dumps(plain))
    found["numpyro distributions"]["to pickle"] = as_lists(densities([plain]))
    return found


def restore(folder):
    found = {}
    for name, (make, meaning) in STATES.items():
        like, alone = make(1.0), jaxckpt.restore(folder / name)
        found[name] = {
            "template": as_lists(meaning(like)),
            "with a template": as_lists(meaning(jaxckpt.restore(folder / name, like))),
            "without": "Record" if has_record(alone) else as_lists(meaning(alone)),
        }
    for name, make in OTHER_MEANINGS.items():
        try:
            jaxckpt.restore(folder / name, make())
        except jaxckpt.MismatchError as error:
            found[name]["refusal"] = str(error)
    exported = jaxckpt.restore(folder / "distributions.npz", distributions(1.0))
    pickled = jaxckpt.restore(folder / "normal.pkl", dist.Normal(X + 1, X + 2))
    found["numpyro distributions"] |= {
        "exported": as_lists(densities(exported)),
        "from pickle": as_lists(densities([pickled])),
    }
    return found


if __name__ == "__main__":
    warnings.simplefilter("error", jaxckpt.CheckpointWarning)
    results = {"save": save, "restore": restore}[sys.argv[1]](Path(sys.argv[2]))
    print(json.dumps({"order": dist.Normal.gather_pytree_data_fields(), "states": results}))
