"""`allow_resize`, with real processes. The programs hold the assertions."""

import pytest

from tests import processes
from tests.hosts import resizing as programs

CALL = "import sys; from tests.hosts import resizing; resizing.run(*sys.argv[1:])"


@pytest.mark.system
def test_each_host_builds_its_own_shards(tmp_path):
    chosen = [
        programs.a_host_beyond_the_corner_reads_none_of_it,
        programs.replicas_read_the_corner_once,
        programs.values_on_another_host_are_refused,
        programs.all_call_init_if_one_host_needs_it,
        programs.rows_of_a_local_step_move_to_other_hosts_as_it_grows,
    ]
    processes.run_hosts(2, CALL, tmp_path, *(one.__name__ for one in chosen), devices=2)
