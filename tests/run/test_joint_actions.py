"""One host's side of a run's standing agreement, while the others lead, leave or fail."""

import threading

import pytest

from jaxckpt.hosts.meeting import LeftError
from jaxckpt.run import joint_actions
from jaxckpt.run.schedule import Action

NONE, SAVE, STOP = Action.NONE, Action.SAVE, Action.STOP


class Others:
    """Stands in for the meeting with one other host, which has made three calls."""

    count = 2

    def __init__(self):
        self.failure, self.is_down, self.meetings = None, False, 0
        self.told, self.has_left = None, threading.Event()

    def summon(self):
        pass

    def is_summoned(self):
        if self.is_down:
            raise ConnectionError("Process 0 is gone.")
        return False

    def decide(self, report, decide):
        self.meetings += 1
        if failure := self.failure:
            self.failure = None
            raise failure
        return decide([report, [3, 0]])

    def leave(self, reason):
        self.told = reason
        self.has_left.set()


@pytest.fixture
def job(monkeypatch):
    others = Others()
    monkeypatch.setattr(joint_actions, "JobMeeting", lambda _: others)
    own = joint_actions.JointActions()
    yield own, others
    own.leave(None)


def test_wishes_fall_due_together_at_the_first_call_that_no_host_has_made(job):
    own, others = job
    due = [own.call(actions) for actions in (SAVE, SAVE, STOP, NONE, NONE)]
    assert due == [NONE, NONE, NONE, SAVE | STOP, NONE]
    assert others.meetings == 2


@pytest.mark.parametrize("where", ["in a call", "between calls"])
def test_once_the_hosts_cannot_agree_no_call_passes_for_one_that_need_not_save(job, where):
    own, others = job
    if where == "in a call":
        others.failure = ConnectionError("Process 0 is gone.")
        with pytest.raises(ConnectionError):
            own.call(STOP)
    else:
        others.is_down = True
    assert others.has_left.wait(10) and isinstance(others.told, ConnectionError)
    with pytest.raises(ConnectionError):
        own.call(NONE)


def test_nothing_more_is_agreed_once_another_host_has_made_its_last_call(job):
    own, others = job
    others.failure = LeftError("It left the run.")
    assert [own.call(SAVE) for _ in range(5)] == [NONE] * 5


@pytest.mark.parametrize("error", [None, ValueError("The loss is NaN.")])
def test_a_host_that_leaves_tells_the_others_why(job, error):
    own, others = job
    own.leave(error)
    assert isinstance(others.told, LeftError) if error is None else others.told is error
