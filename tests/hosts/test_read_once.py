"""`read_once`, with real processes and collectives. The programs hold the assertions."""

import numpy as np
import pytest

import jaxckpt
from tests import processes
from tests.hosts import reading_once as programs
from tests.trees import assert_identical

CALL = "import sys; from tests.hosts import reading_once; reading_once.run(*sys.argv[1:])"


def run(count, folder, *chosen):
    return processes.run_hosts(count, CALL, folder, *(one.__name__ for one in chosen), devices=2)


@pytest.mark.parametrize("count", [2, pytest.param(4, marks=pytest.mark.system)])
@pytest.mark.system
def test_values_come_back_and_each_byte_is_read_once(tmp_path, count):
    outputs = run(
        count,
        tmp_path,
        programs.replicas_read_equal_shares,
        programs.every_kind_of_leaf_keeps_its_bits,
        programs.each_layout_gets_its_own_values,
        programs.hosts_may_want_different_leaves,
    )
    print(outputs[0])


@pytest.mark.system
def test_hosts_fail_and_start_again_together(tmp_path):
    run(
        2,
        tmp_path,
        programs.damage_in_one_share_stops_all_and_a_run_falls_back,
        programs.a_checkpoint_that_is_replaced_meanwhile_is_read_anew,
        programs.all_must_ask_for_it,
    )


def test_on_one_host_it_changes_nothing(tmp_path):
    jaxckpt.save(np.arange(3), tmp_path)
    assert_identical(jaxckpt.restore(tmp_path, read_once=True), np.arange(3))
