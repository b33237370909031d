"""An exchange between real processes, in which long routes have turns and short ones share one."""

import pytest

from tests.processes import run_hosts

pytestmark = pytest.mark.slow


def test_each_route_arrives_once_and_whole():
    code = """
        import numpy as np
        from jaxckpt.hosts.exchange import RoundBuffer, Turn, exchange

        def sent(sender, receiver):
            nbytes = 5000 if (sender, receiver) in [(0, 1), (1, 2)] else 70 + sender
            return np.random.default_rng([sender, receiver]).integers(0, 256, nbytes, np.uint8)

        others = [process for process in range(3) if process != RANK]
        outgoing = {other: np.array_split(sent(RANK, other), 3) for other in others}
        incoming = {other: len(sent(other, RANK)) for other in others}
        turns = [Turn([1, 2, -1], 5000), Turn(None, 72)]
        received = exchange(turns, outgoing, incoming, RoundBuffer())
        for other in others:
            assert len(received[other].rounds) == 1
            assert np.array_equal(received[other].between(0, incoming[other]), sent(other, RANK))
    """
    run_hosts(3, code, devices=2)
