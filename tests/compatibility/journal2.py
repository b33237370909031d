"""A run with version 2 of the journal. Neither the committed files nor this may change.

`python -m tests.compatibility.journal2 FOLDER` wrote them.
"""

import shutil
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import numpy as np
from flax import serialization

import jaxckpt
from tests.run.states import ELSEWHERE, kill_save, save, state_of


def write_run(folder):
    """It ends with Flax's step 1, and with 2 (pinned), 10 (a trimmed milestone), 11 (best) and 13.

    Step 3 was copied in, 14 was rewound, 15 is lost, and the save of 16 was killed.
    """
    folder.mkdir(parents=True)
    (folder / "model_1").write_bytes(serialization.to_bytes(state_of(1)))
    with jaxckpt.Run(folder, keep_best=("loss", "min"), metadata={"rate": 0.5}) as run:
        run.resume(state_of(0))
        save(run, 2, loss=2)
    jaxckpt.save(state_of(3), folder / "3", metadata={"metrics": {"loss": 3}})
    with jaxckpt.Run(folder, keep_every=10, keep_best=("score", "max")) as run:
        for step, score in (10, 0.25), (11, 0.75), (12, 0.5), (13, np.nan):
            save(run, step, loss=step)
            run.report(step, {"score": score})
    with jaxckpt.Run(folder) as run:
        save(run, 14, loss=14)
        run.rewind(13)
        save(run, 15, loss=15)
        run.trim(10, "w")
    shutil.rmtree(folder / "15")
    run.delete(15)
    kill_save(folder, 16, ELSEWHERE)


def write_timed(folder):
    """Its rule came after its only step, which therefore has it in its notes."""
    save(jaxckpt.Run(folder), 0)
    save(run := jaxckpt.Run(folder, keep_every=timedelta(days=10**5)), 1)
    run.rewind(0)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        write_run(Path(sys.argv[1]).resolve() / "run")
        write_timed(Path(sys.argv[1]).resolve() / "timed")
