"""Coverage-guided fuzzing of the manifest with atheris. Each input gets a valid checksum.

python -m tests.fuzz.fuzz_manifest CORPUS_FOLDER -max_total_time=600
"""

import contextlib
import random
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import jax

jax.config.update("jax_num_cpu_devices", 8)

with atheris.instrument_imports(include=["jaxckpt"]):
    from tests.fuzz import manifest_targets as targets

    # The package imports its modules on first use, which must come within this block.
    folder = tempfile.TemporaryDirectory()
    bodies = targets.prepare(folder.name)
    for body in bodies:
        targets.open_every_way(folder.name, body)


def mutate(data, most, seed):
    """Mostly change a value, since few changes of bytes leave MessagePack behind."""
    chance = random.Random(seed)
    if chance.random() < 0.7:
        with contextlib.suppress(ValueError, TypeError, IndexError):
            return targets.mutate(data, chance)[:most]
    return atheris.Mutate(data, most)


def main():
    corpus, *options = sys.argv[1:]
    Path(corpus).mkdir(exist_ok=True)
    for index, data in enumerate(bodies):
        (Path(corpus) / f"seed{index}").write_bytes(data)
    warnings.simplefilter("error")
    atheris.Setup(
        [sys.argv[0], corpus, "-rss_limit_mb=1024", "-timeout=10", *options],
        lambda data: targets.open_every_way(folder.name, data),
        custom_mutator=mutate,
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()
