"""Coverage-guided fuzzing with atheris, from the tests' own files.

python -m tests.fuzz.fuzz_legacy pickles|files CORPUS_FOLDER -max_total_time=600
"""

import os
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["jaxckpt"]):
    from tests.fuzz import legacy_targets as targets


def main():
    kind, corpus, *options = sys.argv[1:]
    Path(corpus).mkdir(exist_ok=True)
    for index, data in enumerate(targets.files(largest=16_000)):
        (Path(corpus) / f"seed{index}").write_bytes(data)
    warnings.simplefilter("error")
    os.fsync = lambda descriptor: None
    with tempfile.TemporaryDirectory() as folder:
        target = {"pickles": targets.read_pickle, "files": lambda d: targets.load_file(d, folder)}
        atheris.Setup([sys.argv[0], corpus, "-rss_limit_mb=1024", *options], target[kind])
        atheris.Fuzz()


if __name__ == "__main__":
    main()
