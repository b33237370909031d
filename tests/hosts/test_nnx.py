"""No host updates its NNX objects before all have accepted the step."""

import pytest

from tests import processes

PROGRAM = """
    import sys, pytest, jaxckpt
    from flax import nnx
    from jaxckpt import PerProcess, Stateful
    from tests.hosts.jobs import MATRIX, P, assert_holds, spread
    from tests.run.states import Counter

    def make(value, count):
        rows = MATRIX[:8, :8] + value
        model = nnx.Dict(
            w=nnx.Param(spread(rows, P("x"))), ref=nnx.Param(spread(rows, P("x")), ref=True)
        )
        own = {"rngs": nnx.Rngs(value + RANK), "data": Stateful(Counter(count))}
        return {"model": model, "own": PerProcess(own)}

    def check(state, value):
        for variable in (state["model"].w, state["model"].ref):
            assert_holds(variable[...], MATRIX[:8, :8] + value)
        assert state["own"].value["rngs"].default.key[...] == jax.random.key(value + RANK)

    like = make(0, 0)
    with jaxckpt.Run(sys.argv[1]) as run:
        run.save(1, make(10, 1))
        run.save(2, make(20, -RANK))  # Only process 1 refuses this.
        with pytest.raises(jaxckpt.MismatchError, match="refuses its saved state"):
            run.resume(like)
        check(like, 0)
        run.rewind(1)
        assert run.resume(like, donate=True)[0]["model"] is like["model"]
        check(like, 10)
"""


@pytest.mark.system
def test_what_one_host_refuses_changes_no_module_on_any(tmp_path):
    processes.run_hosts(2, PROGRAM, tmp_path, devices=2)
