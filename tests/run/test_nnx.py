"""`resume` and `loop` update the template's own NNX objects. `restore` does not."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import config, nnx
from flax.training import checkpoints

import jaxckpt
from jaxckpt import Opaque, PerProcess, Run, Stateful
from tests.run.states import Counter, damage, write_orbax

MUTABLE = [{"ref": True}, {"hijax": True}, {"ref": True, "hijax": True}]


class Layer(nnx.Module):
    def __init__(self, value):
        self.w = value if isinstance(value, nnx.Variable) else nnx.Param(jnp.full(64, value))


class Holder(nnx.Module):
    def __init__(self, **parts):
        for name, part in parts.items():
            setattr(self, name, nnx.data(part))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Box:
    inside: object


def save(folder, *states):
    with Run(folder) as run:
        for step, state in enumerate(states):
            run.save(step, state)


def resume(folder, like, **options):
    return Run(folder).resume(like, **options)[0]


def value(layer):
    return float(layer.w[0])


class Training:
    """A script that goes on with its own objects, whatever `resume` returns."""

    def __init__(self):
        self.rngs = nnx.Rngs(0)
        self.model = nnx.Sequential(
            nnx.Linear(2, 4, rngs=self.rngs),
            nnx.BatchNorm(4, rngs=self.rngs),
            nnx.Dropout(0.5, rngs=self.rngs),
        )
        self.optimizer = nnx.Optimizer(self.model, optax.adam(0.1), wrt=nnx.Param)
        self.metrics = nnx.MultiMetric(loss=nnx.metrics.Average())
        self.seen = nnx.Variable(0)
        self.state = [self.model, self.optimizer, self.rngs, self.metrics, self.seen]

    def step(self, _state, _step):
        batch = self.rngs.normal((8, 2))
        loss, gradients = nnx.value_and_grad(lambda model: (model(batch) ** 2).mean())(self.model)
        self.optimizer.update(self.model, gradients)
        self.metrics.update(values=loss)
        self.seen.set_value(self.seen.get_value() + 8)
        return self.state, {}

    def bits(self):
        leaves = jax.tree.leaves(self.state)
        keys = [isinstance(x, jax.Array) and x.dtype == jax.random.key(0).dtype for x in leaves]
        pairs = zip(leaves, keys, strict=True)
        return [np.asarray(jax.random.key_data(x) if key else x).tobytes() for x, key in pairs]


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.slow
def test_a_loop_over_the_scripts_own_objects_ends_where_an_unbroken_one_does(tmp_path, donate):
    unbroken = Training()
    for step in range(4):
        unbroken.step(None, step)
    for steps in (2, 4, 4):
        script = Training()
        got = Run(tmp_path, keep_last=1).loop(script.step, script.state, steps, donate=donate)
        assert all(a is b for a, b in zip(got, script.state, strict=True))
    assert script.bits() == unbroken.bits()
    assert (script.optimizer.step[...], script.seen.get_value()) == (4, 32)


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: x, lambda x: x),
        (lambda x: {"a": [(x,)]}, lambda x: x["a"][0][0]),
        (Box, lambda x: x.inside),
        (PerProcess, lambda x: x.value),
        (lambda x: Holder(a=x), lambda x: x.a),
        (lambda x: Holder(a={"b": [Box(x)]}), lambda x: x.a["b"][0].inside),
        (lambda x: Holder(a=PerProcess(x)), lambda x: x.a.value),
        (lambda x: nnx.List([nnx.Dict(a=x)]), lambda x: x[0]["a"]),
    ],
)
def test_a_module_and_its_variables_are_updated_wherever_they_lie(tmp_path, wrap, unwrap):
    save(tmp_path, wrap(Layer(7.0)))
    variable = (layer := Layer(0.0)).w
    assert value(unwrap(jaxckpt.restore(tmp_path, wrap(layer)))) == 7 and value(layer) == 0
    assert unwrap(resume(tmp_path, wrap(layer))) is layer
    assert layer.w is variable and value(layer) == 7


def test_the_state_of_a_module_updates_the_module_and_no_plain_container(tmp_path):
    save(tmp_path, {"params": nnx.state(Layer(7.0)), "epoch": 3})
    like = {"params": nnx.state(layer := Layer(0.0)), "epoch": 0}
    assert (resume(tmp_path, like)["epoch"], like["epoch"], value(layer)) == (3, 0, 7)


def test_what_a_module_holds_beside_variables_is_updated_and_the_rest_stays(tmp_path):
    def make(n):
        return Holder(
            stats={"z": jnp.full(1, n), "a": n},
            layers=[Layer(float(n)), nnx.Dropout(0.5)],
            mixed=(n, nnx.Dropout(0.5)),
            log=Opaque([n] * n),
            data=Stateful(Counter(n)),
        )

    save(tmp_path, make(2))
    model = make(0)
    layers, dropout, counter = model.layers, model.mixed[1], model.data.obj
    resume(tmp_path, model)
    assert list(model.stats.items()) == [("z", 2), ("a", 2)]
    assert model.layers is layers and value(layers[0]) == 2
    assert model.mixed[0] == 2 and model.mixed[1] is dropout
    assert (model.log.value, counter.state["log"]) == ([2, 2], [2])


@pytest.mark.parametrize("pytree", [True, False])
def test_a_circle_stays_closed(tmp_path, pytree):
    class Tree(nnx.Module, pytree=pytree):
        def __init__(self, value):
            self.child, self.scale = Layer(value), jnp.full(1, value)
            self.child.parent = self

    save(tmp_path, Tree(7.0))
    child = (tree := Tree(0.0)).child
    assert resume(tmp_path, tree) is tree and tree.child is child and child.parent is tree
    assert (value(child), tree.scale[0]) == (7, 7)


def test_the_hooks_of_a_variable_do_not_run_again(tmp_path):
    class Doubling(nnx.Variable):
        def set_value(self, value, **options):
            super().set_value(2 * value, **options)

    save(tmp_path, Doubling(jnp.full(1, 7.0)))
    resume(tmp_path, variable := Doubling(jnp.zeros(1), note="mine"))
    assert (variable[0], variable.note) == (7, "mine")


def test_modules_that_share_a_variable_still_do_or_part_as_they_were_saved(tmp_path):
    def sharing(value):
        return [first := Layer(value), Layer(first.w)]

    save(tmp_path / "one", sharing(7.0))
    save(tmp_path / "two", [Layer(7.0), Layer(8.0)])
    for name, expected in ("one", [7, 7]), ("two", [7, 8]):
        first, second = like = sharing(0.0)
        variable, got = first.w, resume(tmp_path / name, like)
        assert got[0] is first and got[1] is second and first.w is variable
        assert ([value(first), value(second)], second.w is variable) == (expected, name == "one")


@pytest.mark.parametrize("form", [{}, *MUTABLE])
@pytest.mark.parametrize("order", [["ema", "model"], ["model", "ema"]])
@pytest.mark.parametrize("has_ema", [True, False])
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.sampled(12)
def test_a_variable_that_was_saved_apart_stays_with_the_module(
    tmp_path, form, order, has_ema, donate
):
    saved = {"model": Layer(7.0)}
    if has_ema:
        saved["ema"] = {"w": Layer(8.0).w}
    save(tmp_path, saved)
    model = Layer(variable := nnx.Param(jnp.ones(64), **form))
    parts = {"model": model, "ema": {"w": variable}}
    got = resume(tmp_path, {key: parts[key] for key in order}, allow_missing="ema", donate=donate)
    assert got["model"] is model and model.w is variable
    assert (value(model), got["ema"]["w"][0]) == (7, 8 if has_ema else 1)


def test_a_module_that_was_saved_apart_stays_at_its_outermost_path(tmp_path):
    def deep(value):
        return Holder(layer=Layer(value), drop=nnx.Dropout(0.5))

    save(tmp_path, {"ema": Holder(of=deep(8.0)), "model": deep(7.0)})
    model = deep(0.0)
    layer, variable, ema = model.layer, model.layer.w, Holder(of=model)
    got = resume(tmp_path, {"ema": ema, "model": model})
    assert got["model"] is model and model.layer is layer and layer.w is variable
    assert got["ema"] is ema and ema.of.drop is not model.drop
    assert (value(layer), value(ema.of.layer)) == (7, 8)


def test_a_part_that_comes_apart_from_a_shared_module_is_copied_once(tmp_path):
    def make(head, inner):
        model = Holder(head=inner)
        return {"head": head, "model": model, "again": model, "other": Holder(head=inner)}

    save(tmp_path, make(Layer(8.0), Layer(7.0)))
    like = make(head := Layer(0.0), head)
    got = resume(tmp_path, like)
    assert all(got[key] is like[key] for key in like) and got["model"].head is got["other"].head
    assert (value(head), value(got["model"].head)) == (8, 7)


def test_a_module_at_a_new_path_too_gets_its_saved_values(tmp_path):
    save(tmp_path, {"model": Layer(7.0)})
    model = Layer(1.0)
    got = resume(tmp_path, {"best": model, "model": model}, allow_missing="best")
    assert got["model"] is model and (value(model), value(got["best"])) == (7, 1)


@pytest.mark.parametrize("abstract", [nnx.eval_shape, jax.eval_shape])
def test_an_abstract_module_becomes_a_real_one(tmp_path, abstract):
    save(tmp_path, Layer(7.0))
    model = abstract(lambda: Layer(0.0))
    assert resume(tmp_path, model) is model
    nnx.jit(lambda layer: layer.w.set_value(layer.w[...] + 1))(model)
    assert value(model) == 8


def test_the_arguments_apply_to_the_module_itself(tmp_path):
    save(tmp_path, Holder(body=Layer(7.0), old=Layer(8.0)))
    model = Holder(body=Layer(nnx.Param(jnp.zeros(64, jnp.bfloat16))), new=Layer(1.0))
    before, device = model.body.w[...], jax.devices("cpu")[1]
    resume(
        tmp_path,
        model,
        to=device,
        dtype="like",
        allow_missing="new",
        allow_extra="old",
        donate=True,
    )
    assert (value(model.body), value(model.new), before.is_deleted()) == (7, 1, True)
    assert (model.body.w[...].dtype, model.body.w[...].devices()) == (jnp.bfloat16, {device})


@pytest.mark.parametrize("form", MUTABLE)
def test_a_mutable_variable_follows_to_and_stays_mutable(tmp_path, form):
    save(tmp_path, Layer(7.0))
    model, device = Layer(nnx.Param(jnp.zeros(64), **form)), jax.devices("cpu")[1]
    kind = type(model.w.get_raw_value())
    assert resume(tmp_path, model, to=device) is model
    assert (value(model), model.w[...].devices()) == (7, {device})
    assert type(model.w.get_raw_value()) is kind


def test_a_function_that_was_compiled_over_a_reference_sees_the_saved_values(tmp_path):
    save(tmp_path, {"w": jnp.full(2, 7.0), "key": jax.random.key(7)})
    w, key = jax.new_ref(jnp.zeros(2)), jax.new_ref(jax.random.key(0))
    total = jax.jit(lambda: w[...].sum())
    assert total() == 0
    assert resume(tmp_path, {"w": w, "key": key})["w"] is w
    assert (total(), key[...]) == (14, jax.random.key(7))


def test_a_sharded_reference_is_written_where_it_lies(tmp_path):
    save(tmp_path, jnp.arange(4.0))
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:2]), "x"), jax.P("x"))
    ref = jax.new_ref(jax.device_put(jnp.zeros(4), rows))
    assert resume(tmp_path, ref) is ref
    assert (ref[...].tolist(), ref[...].sharding) == ([0, 1, 2, 3], rows)


@pytest.mark.parametrize("donate", [False, True])
def test_nothing_of_a_damaged_step_reaches_the_module(tmp_path, donate):
    save(tmp_path, Holder(a=Layer(7.0)), Holder(a=Layer(8.0), b=Layer(8.0)))
    damage(tmp_path / "1")
    model = Holder(a=Layer(0.0), b=Layer(1.0))
    with pytest.warns(jaxckpt.CheckpointWarning, match="Step 1 is damaged"):
        assert resume(tmp_path, model, allow_missing="b", donate=donate) is model
    assert (value(model.a), value(model.b)) == (7, 1)


@pytest.mark.parametrize("problem", ["damage", "mismatch", "refused state"])
def test_a_resume_that_fails_leaves_the_module_untouched(tmp_path, problem):
    count = -1 if problem == "refused state" else 1
    save(tmp_path, {"model": Layer(7.0), "data": Stateful(Counter(count))})
    like = {"model": Layer(0.0), "data": Stateful(Counter())}
    if problem == "damage":
        damage(tmp_path / "0")
    if problem == "mismatch":
        like["more"] = 1
    before = like["model"].w.get_raw_value()
    with pytest.raises(jaxckpt.CheckpointError):
        resume(tmp_path, like)
    assert like["model"].w.get_raw_value() is before


@pytest.mark.parametrize("writer", ["orbax", "flax"])
def test_a_step_of_orbax_or_flax_updates_the_module(tmp_path, writer):
    state = nnx.state(Holder(layers=nnx.List([Layer(7.0), Layer(8.0)])))
    if writer == "orbax":
        write_orbax(tmp_path / "5", state)
    else:
        with config.temp_flip_flag("use_orbax_checkpointing", False):
            checkpoints.save_checkpoint(tmp_path, nnx.to_pure_dict(state), 5)
    model = Holder(layers=nnx.List([Layer(0.0), Layer(0.0)]))
    got, start = Run(tmp_path).resume(model)
    assert got is model and (start, list(map(value, model.layers))) == (6, [7, 8])
