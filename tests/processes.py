"""Run Python in new processes: alone, or as the hosts of one job on loopback."""

import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent


def start(code, *arguments, devices=1, cwd=None, env=None):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment["PYTHONPATH"] = str(REPOSITORY)
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env=environment | (env or {}),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, timeout=300):
    try:
        out, err = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.kill()
        process.communicate()
        raise
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(code, *arguments, **options):
    """Run code to its end, require success, and return what it printed."""
    result = finish(start(code, *arguments, **options))
    assert result.returncode == 0, result.stderr
    return result.stdout


def start_hosts(count, code, *arguments, **options):
    """Start `count` processes under jax.distributed. In `code`, `RANK` is the process's index."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    opening = (
        "import jax\nRANK = {}\n"
        f"jax.distributed.initialize({address!r}, {count}, RANK, "
        f"cluster_detection_method='deactivate', coordinator_bind_address={address!r})\n"
    )
    body = textwrap.dedent(code)
    return [start(opening.format(rank) + body, *arguments, **options) for rank in range(count)]


def run_hosts(count, code, *arguments, **options):
    """Run a job to its end, require success, and return what each process printed."""
    processes = start_hosts(count, code, *arguments, **options)
    try:
        results = [finish(process) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all(r.returncode == 0 for r in results), "\n".join(r.stderr for r in results)
    return [result.stdout for result in results]
