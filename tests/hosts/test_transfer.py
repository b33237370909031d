"""`transfer` on two real processes."""

import pytest

from tests.processes import run_hosts


@pytest.mark.slow
def test_arrays_cross_between_processes_and_errors_reach_both():
    code = """
        import faulthandler

        from tests.hosts import transferring

        faulthandler.dump_traceback_later(200, exit=True)  # A collective has no time limit.
        transferring.between_meshes()
        transferring.other_leaves()
        transferring.refusals()
    """
    run_hosts(2, code, devices=2, env={"JAXCKPT_HOST_TIMEOUT": "30"})
