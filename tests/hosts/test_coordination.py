"""The private JAX API that we rely on, and meetings on top of it, in real processes."""

import jax
import pytest

from tests import processes
from tests.hosts import meetings


def test_a_lone_process_meets_nobody():
    assert not jax.distributed.is_initialized()
    with meetings.meeting_of_all() as meeting:
        meeting.pulse()
        assert (meeting.decide(2, sum), meeting.on_first(lambda: "x")) == (2, "x")


@pytest.mark.system
@pytest.mark.parametrize(
    "program",
    [
        meetings.keys_are_replaced_listed_counted_and_deleted,
        meetings.a_long_wait_leaves_nothing_in_the_coordinator,
        meetings.a_message_may_be_large,
        meetings.an_error_is_raised_on_all_with_its_class_and_fields,
        meetings.a_busy_process_is_waited_for,
        meetings.a_late_process_is_named,
        meetings.a_process_that_has_ended_is_not_waited_for,
    ],
)
def test_in_a_meeting(program):
    """The program holds the assertions, and a process that fails one fails the test."""
    processes.run_hosts(
        2, f"from tests.hosts import meetings as m; m.run({program.__name__!r}, RANK)"
    )


REPLACED_WHILE_OPENED = """
    import os, sys
    import jaxckpt
    from jaxckpt.errors import ReplacedError
    from jaxckpt.native import manifest

    jaxckpt.save({"step": 7}, sys.argv[1])
    os.environ["JAXCKPT_HOST_TIMEOUT"] = "20"
    read = manifest.read

    def fail_once(store):
        manifest.read = read
        raise ReplacedError("The manifest changed while it was read.")

    if RANK == 0:
        manifest.read = fail_once
    assert jaxckpt.restore(sys.argv[1]) == {"step": 7}
    assert manifest.read is read
"""


@pytest.mark.system
def test_all_start_again_if_a_checkpoint_is_replaced_while_process_0_looks_for_it(tmp_path):
    processes.run_hosts(2, REPLACED_WHILE_OPENED, tmp_path)
