"""A run takes over the folder of a real Orbax manager."""

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import jaxckpt
from tests.training.states import content
from tests.trees import assert_identical


def state_of(step):
    params = {"layers": [{"w": jnp.full((2, 3), step, jnp.float32)}]}
    return {"params": params, "opt": optax.adam(0.1).init(params), "key": jax.random.key(step)}


def manage(folder, steps, arguments=ocp.args.StandardSave, **options):
    with ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(**options)) as manager:
        for step in steps:
            manager.save(step, args=arguments(state_of(step)))


def assert_resumes(run, step):
    state, start = run.resume(state_of(0))
    assert_identical(jax.tree.leaves(state), jax.tree.leaves(state_of(step)))
    assert (jax.tree.structure(state), start) == (jax.tree.structure(state_of(0)), step + 1)


def with_json(state):
    return ocp.args.Composite(state=ocp.args.StandardSave(state), data=ocp.args.JsonSave({"n": 1}))


@pytest.mark.parametrize(
    "options",
    [{}, {"step_prefix": "checkpoint"}, {"step_format_fixed_length": 6}, {"arguments": with_json}],
    ids=["plain", "prefix", "zeros", "items"],
)
def test_it_goes_on_from_orbaxs_newest_step_and_leaves_those_untouched(tmp_path, options):
    manage(tmp_path, [9, 10], **options)
    (tmp_path / "11.orbax-checkpoint-tmp/default").mkdir(parents=True)
    before = content(tmp_path)
    with jaxckpt.Run(tmp_path, keep_last=1, incremental=True) as run:
        assert_resumes(run, 10)
        for step in (11, 12):
            run.save(step, state_of(step))
    assert run.steps == [12]
    assert_resumes(jaxckpt.Run(tmp_path), 12)
    run.rewind(10)
    assert content(tmp_path) == before
    assert_resumes(run, 10)


def test_orbaxs_steps_are_never_replaced_or_rewound(tmp_path):
    manage(tmp_path, [3])
    before, run = content(tmp_path), jaxckpt.Run(tmp_path)
    with pytest.raises(jaxckpt.MismatchError, match="already has step 3"):
        run.save(0, state_of(0))
    with pytest.raises(jaxckpt.MismatchError, match="is Orbax's"):
        run.rewind(-1)
    with pytest.raises(FileExistsError, match="holds other things"), run:
        run.save(3, state_of(3))
    assert content(tmp_path) == before


def test_a_step_of_orbaxs_that_lost_its_data_is_passed_over(tmp_path):
    manage(tmp_path, [1, 2])
    for file in (tmp_path / "2").rglob("d/*"):
        file.write_bytes(b"")
    with pytest.warns(UserWarning, match="Step 2 is damaged"):
        assert_resumes(jaxckpt.Run(tmp_path), 1)
