"""Run one case in this process. `python -m benchmarks` starts it."""

import json
import sys
from pathlib import Path

import jax

from benchmarks import bucket, cases, manager
from benchmarks.method import Setup, keep_the_heap


def main(job: dict) -> None:
    if job["heap"]:
        keep_the_heap(job["heap"])
    if job["processes"] > 1:
        jax.distributed.initialize(
            job["address"],
            job["processes"],
            job["rank"],
            cluster_detection_method="deactivate",
            coordinator_bind_address=job["address"],
        )
    elsewhere = {"s3": bucket.s3, "manager": manager.manager}
    case = elsewhere.get(job["case"]) or getattr(cases, job["case"])
    case(Setup(job["size"], Path(job["folder"]), job["rounds"], job["peers"]))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
