"""Weight mappings on real processes. The programs hold the assertions."""

import pytest

from tests import processes
from tests.hosts import mappings as programs

CALL = "import sys; from tests.hosts import mappings; mappings.run(*sys.argv[1:])"


@pytest.mark.system
def test_two_hosts_read_their_own_halves_and_export_together(tmp_path):
    chosen = (
        programs.each_host_reads_only_its_own_rows,
        programs.all_hosts_export_in_every_format,
        programs.flipped_copies_on_different_hosts_are_read_and_written_once,
        programs.a_cast_keeps_shards_and_values_by_process,
        programs.what_does_not_fit_stops_all,
    )
    print(processes.run_hosts(2, CALL, tmp_path, *(one.__name__ for one in chosen), devices=2)[0])
