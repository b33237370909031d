"""Run the accelerator tests and benchmarks on this machine's default JAX backend.

    python -m benchmarks.accelerator [--size tiny] [--folder DIR] [--out DIR]

It runs from a plain checkout, with no install and no network, and needs neither zstandard nor
obstore. The figures of "raw I/O" are those of a bare transfer, and of one copy on the host.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

_DESCRIBE = "import jax; print('JAX', jax.__version__, [d.device_kind for d in jax.devices()])"
_TESTS = [
    "-q",
    "-p",
    "no:cacheprovider",
    "-m",
    "slow or not slow",
    "tests/devices/test_transfers.py",
]
_CASES = ["transfers", "background", "--rounds", "3", "--peers", "jaxckpt", "orbax", "orbax-plain"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=["full", "tiny"], default="full")
    parser.add_argument("--folder", help="a folder on the disk to measure")
    parser.add_argument("--out", default="build/accelerator", help="for the results")
    options, started = vars(parser.parse_args()), time.monotonic()
    given = [f"--{name}={value}" for name, value in options.items() if value is not None]
    # The tests start processes of their own, which need some of the device's memory too.
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | dict(os.environ)
    failed = [
        name
        for name, arguments in {
            "JAX": ["-c", _DESCRIBE],
            "the tests": ["-m", "pytest", *_TESTS],
            "the benchmarks": ["-m", "benchmarks", *_CASES, *given],
        }.items()
        if subprocess.call(
            [sys.executable, *arguments], cwd=Path(__file__).parent.parent, env=environment
        )
    ]
    print(f"This took {time.monotonic() - started:.0f} s.")
    sys.exit(f"These failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
