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
