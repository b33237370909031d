"""What each of two processes runs in `test_coordination`."""

import contextlib
import errno
import os
import time

import psutil
import pytest

import jaxckpt
from jaxckpt.hosts import meeting as hosts
from jaxckpt.hosts.coordination import Board
from jaxckpt.runtime import context


@contextlib.contextmanager
def meeting_of_all():
    with context.Call(hosts.meet("test")):
        yield context.meeting()


def run(name, rank):
    hosts._POLL = 0.05
    globals()[name](rank)


def line_up(rank, topic):
    """Wait for the other process, and leave no trace of a meeting."""
    Board().put(f"{topic}/{rank}", b"here")
    assert Board().get(f"{topic}/{1 - rank}", wait=120)


def keys_are_replaced_listed_counted_and_deleted(rank):
    board = Board()
    board.put(f"own/{rank}", b"old")
    board.put(f"own/{rank}", bytes([0, 255, rank]))
    count = board.increment("count")
    with meeting_of_all() as meeting:
        meeting.barrier()
        assert board.under("own") == {"0": b"\0\xff\0", "1": b"\0\xff\1"}
        assert meeting.decide(count, sorted) == [1, 2]
        meeting.on_first(lambda: board.delete("own"))
    assert (board.get("own/0"), board.get("own/1", wait=0.01)) == (None, None)


def a_long_wait_leaves_nothing_in_the_coordinator(rank):
    board, memory = Board(), psutil.Process().memory_info
    line_up(rank, "before")
    before = memory().rss
    for _ in range(2000 * rank):
        assert board.get("verdict", 0.001) is None
    line_up(rank, "after")
    assert memory().rss - before < 8 << 20  # Each wait that stayed would take 13 kB.
    line_up(rank, "measured")
    if rank == 0:
        time.sleep(0.1)
        board.put("verdict", b"late")
    assert board.get("verdict", 60) == b"late"


def a_message_may_be_large(rank):
    with meeting_of_all() as meeting:
        assert meeting.decide(bytes(20_000_000), lambda all: sum(map(len, all))) == 40_000_000


def an_error_is_raised_on_all_with_its_class_and_fields(rank):
    def raised(error):
        with pytest.raises(Exception) as caught, meeting_of_all() as meeting:
            if rank == 1:
                raise error
            meeting.barrier()
        assert str(caught.value).count("On process 1: ") == 1 - rank
        return caught.value

    assert type(raised(PermissionError(errno.EACCES, "Denied"))) is PermissionError
    assert type(raised(KeyError("bug"))) is (KeyError if rank else jaxckpt.CheckpointError)
    fields = {"leaves": ("a/w",), "limit": "LIMIT", "arguments": {"select": ["!a", "!b"]}}
    found = raised(jaxckpt.CorruptError("bad", **fields))
    assert (type(found), vars(found)) == (jaxckpt.CorruptError, fields)
    line_up(rank, "done")
    assert Board().under("jaxckpt/test") == {}


def a_busy_process_is_waited_for(rank):
    with meeting_of_all() as meeting:
        meeting.barrier()
        os.environ["JAXCKPT_HOST_TIMEOUT"] = "2"
        for _ in range(30 * rank):
            time.sleep(0.1)
            meeting.pulse()
        assert meeting.decide(rank, sum) == 1


def a_late_process_is_named(rank):
    os.environ["JAXCKPT_HOST_TIMEOUT"] = "2"
    words = r"Process 1 did not come to this test within 2 s.*collective=False"
    with pytest.raises(TimeoutError, match=words), meeting_of_all() as meeting:
        if rank == 1:
            Board().get("gave up", wait=120)
        meeting.barrier()
    Board().put("gave up", b"yes")
    line_up(rank, "done")
    assert Board().under("jaxckpt/test") == {}


def a_process_that_has_ended_is_not_waited_for(rank):
    with meeting_of_all() as meeting:
        meeting.barrier()
    if rank == 0:
        with pytest.raises(TimeoutError, match="Process 1 has ended"), meeting_of_all() as meeting:
            meeting.barrier()
