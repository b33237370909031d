"""Many hosts, as real processes on loopback. Their programs are in `jobs`."""

import re
import signal
from collections import Counter

import pytest

import jaxckpt
from tests import processes
from tests.hosts import jobs, long_runs
from tests.trees import assert_identical

CALL = """
    import sys
    from tests.hosts import jobs

    getattr(jobs, sys.argv[1])(*sys.argv[2:])
"""
HEARTBEAT = """
import functools, jax
jax.distributed.initialize = functools.partial(
    jax.distributed.initialize, heartbeat_timeout_seconds=15
)
"""


def run(count, program, *arguments):
    return processes.run_hosts(count, CALL, program.__name__, *arguments, devices=2)


def assert_evenly_written(folder, count):
    written = Counter()
    for file in folder.glob("*.data"):
        written[file.name.split("-")[3]] += file.stat().st_size
    assert list(written.values()) == pytest.approx([3 * jobs.MATRIX.nbytes / count] * count, 0.01)


@pytest.mark.slow
def test_saved_by_1_restored_by_2_and_the_reverse(tmp_path):
    jobs.save_large(tmp_path / "1")
    run(2, jobs.resize, tmp_path / "2", tmp_path / "1")
    assert_evenly_written(tmp_path / "2", 2)
    jobs.restore_large(tmp_path / "2")


@pytest.mark.system
def test_saved_by_2_restored_by_4_and_the_reverse(tmp_path):
    run(2, jobs.resize, tmp_path / "2")
    run(4, jobs.resize, tmp_path / "4", tmp_path / "2")
    assert_evenly_written(tmp_path / "4", 4)
    run(2, jobs.resize, tmp_path / "2", tmp_path / "4")
    jobs.restore_large(tmp_path / "4")


@pytest.mark.system
def test_a_failed_write_soon_raises_on_all_and_the_previous_step_is_whole(tmp_path):
    program = jobs.a_failed_write_raises_on_all_and_the_previous_step_is_whole
    outputs = run(2, jobs.in_a_folder, tmp_path, program.__name__)
    waits = [float(seconds) for seconds in re.findall(r"raised after (\S+) s", "".join(outputs))]
    assert len(waits) == 4 and max(waits) < 10


@pytest.mark.system
@pytest.mark.parametrize(
    "program",
    [
        jobs.values_that_differ_are_an_error_unless_marked,
        jobs.pmap_state_comes_back_to_each_host,
        jobs.one_host_may_act_alone,
        jobs.a_folder_that_is_not_shared_is_diagnosed,
        jobs.a_name_that_nfs_remembers_as_absent_is_found,
        jobs.all_fall_back_when_one_finds_damage,
        jobs.the_clock_of_process_0_times_the_saves,
        jobs.a_signal_to_one_stops_all_at_the_same_step,
        jobs.long_deletions_are_not_taken_for_death,
        jobs.all_see_the_same_steps_after_waiting,
        jobs.all_refuse_to_save_below_another_job,
        jobs.dicts_keep_the_order_of_process_0,
        jobs.arrays_may_leave_a_process_out,
        jobs.processes_that_cannot_meet_are_told_how_to,
        jobs.both_open_runs_store_the_same_steps_on_all,
        jobs.a_signal_before_the_block_is_not_lost,
        jobs.jax_hears_of_a_signal_inside_the_block,
    ],
)
def test_on_two_hosts(tmp_path, program):
    """The program holds the assertions, and a process that fails one fails the test."""
    run(2, jobs.in_a_folder, tmp_path, program.__name__)


@pytest.mark.system
@pytest.mark.parametrize(
    "program",
    [
        long_runs.each_host_resumes_its_own_loader_past_a_damaged_step,
        long_runs.what_one_host_refuses_is_raised_on_all,
        long_runs.one_host_reports_and_all_trim_and_delete,
        long_runs.a_signal_to_one_makes_the_same_step_due_on_all,
    ],
)
def test_a_long_run_on_two_hosts(tmp_path, program):
    code = f"""
        import pathlib
        from tests.hosts import jobs, long_runs

        long_runs.{program.__name__}(pathlib.Path({str(tmp_path)!r}))
        jobs.together()
    """
    processes.run_hosts(2, code, devices=2)


@pytest.mark.system
def test_a_run_of_two_hosts_goes_on_with_one_if_their_own_values_may_go(tmp_path):
    run(2, jobs.ends_without_waiting, tmp_path)
    with pytest.raises(jaxckpt.MismatchError, match="2 processes saved"):
        jaxckpt.restore(tmp_path, jobs.small(7), allow_extra="position")
    options = {"allow_missing": "position", "allow_extra": "position"}
    with pytest.warns(jaxckpt.CheckpointWarning, match="2 processes saved"):
        state, start = jaxckpt.Run(tmp_path).resume(jobs.small(7), **options)
    assert (start, state["position"].value) == (2, 7)
    jobs.assert_holds(state["w"], jobs.MATRIX[:8, :8] + 1)


def test_pmap_state_on_one_host(tmp_path):
    jobs.pmap_state_comes_back_to_each_host(tmp_path)


@pytest.mark.system
def test_a_preempted_job_exits_with_143_on_every_host(tmp_path):
    hosts = processes.start_hosts(2, CALL, "preempted", tmp_path)
    results = [processes.finish(host) for host in hosts]
    assert [result.returncode for result in results] == [143, 143], results
    assert jaxckpt.verify(tmp_path).steps[-1] >= 7


@pytest.mark.system
@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_is_killed_the_other_stops_and_the_previous_step_is_whole(
    tmp_path, monkeypatch, victim
):
    start = processes.start
    with monkeypatch.context() as patch:
        patch.setattr(processes, "start", lambda code, *a, **k: start(HEARTBEAT + code, *a, **k))
        hosts = processes.start_hosts(2, CALL, "killed", tmp_path, victim)
    try:
        assert processes.finish(hosts[victim]).returncode == -signal.SIGKILL
        assert processes.finish(hosts[1 - victim], timeout=30).returncode != 0
    finally:
        hosts[1 - victim].kill()
    assert jaxckpt.verify(tmp_path).steps == (0,)
    with jaxckpt.Run(tmp_path, keep_last=1) as alone:
        assert_identical(jaxckpt.restore(tmp_path, at="w", to="numpy"), jobs.MATRIX[:8, :8])
        alone.save(2, None)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".history", "2"]


@pytest.mark.system
@pytest.mark.parametrize("program", [jobs.ends_without_waiting, jobs.shuts_jax_down_itself])
def test_a_run_outside_a_block_lets_the_job_end(tmp_path, program):
    run(2, program, tmp_path)
    assert jaxckpt.verify(tmp_path).steps == (0, 1)
