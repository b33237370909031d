"""How much of the package a newcomer must read to follow one call: python -m benchmarks.call_paths.

It traces a plain `Run.save` and a `restore` with `sys.setprofile`, on every thread. It counts the
source files that each enters, and lists the calls in which a lower layer runs a higher one's
closure.
"""

import argparse
import inspect
import sys
import tempfile
import threading
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

import jax.numpy as jnp

import jaxckpt

_PACKAGE = Path(jaxckpt.__file__).parent
_LOOPS = ("run_all", "_Pool", "fold", "batches")
"""These only apply a function to each of some items, as `map` does, and decide nothing.

`_Pool` holds the loop of `run_all`.
"""


@dataclass
class Trace:
    """What one call has entered.

    Attributes:
        files: The source files, relative to the package.
        callbacks: Each call from a lower layer into a closure of a higher one.
    """

    files: set[str] = field(default_factory=set)
    callbacks: set[str] = field(default_factory=set)


def _layer_depths() -> dict[str, int]:
    """Return how far below the top each layer lies, as import-linter is told."""
    project = tomllib.loads((_PACKAGE.parent / "pyproject.toml").read_text("utf-8"))
    rows = project["tool"]["importlinter"]["contracts"][0]["layers"]
    return {name.strip(): depth for depth, row in enumerate(rows) for name in row.split("|")}


def _file_of(frame: FrameType) -> Path | None:
    path = Path(frame.f_code.co_filename)
    return path.relative_to(_PACKAGE) if path.is_relative_to(_PACKAGE) else None


def trace(call: Callable[[], object]) -> Trace:
    """Make a call, and return what it has entered."""
    found = Trace()
    depths = _layer_depths()

    def depth_of(file: Path) -> int:
        return depths.get(file.parts[0].removesuffix(".py"), 0)

    def on_event(frame: FrameType, event: str, _argument: object) -> None:
        file = _file_of(frame) if event == "call" else None
        if file is None:
            return
        found.files.add(file.as_posix())
        name = frame.f_code.co_qualname
        is_closure = "<locals>" in name or "<lambda>" in name
        if not is_closure or frame.f_code.co_flags & inspect.CO_GENERATOR:
            return
        caller = frame.f_back
        while caller is not None and _file_of(caller) is None:
            caller = caller.f_back
        if caller is None or caller.f_code.co_qualname.startswith(_LOOPS):
            return
        callers_file = _file_of(caller)
        if callers_file is not None and depth_of(callers_file) > depth_of(file):
            found.callbacks.add(f"{callers_file}: {caller.f_code.co_qualname} -> {file}: {name}")

    threading.setprofile(on_event)
    sys.setprofile(on_event)
    try:
        call()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return found


def plain_calls(folder: Path) -> dict[str, Trace]:
    """Trace a run's first and later save, and a restore without and with a template."""
    state = {"params": {"w": jnp.ones((512, 1024)), "b": jnp.zeros(1024)}, "step": 3}
    # Imports and caches are settled first, since they enter files that no later call does.
    with jaxckpt.Run(folder / "before") as before:
        before.save(0, state)
    jaxckpt.restore(folder / "before", state)

    run = jaxckpt.Run(folder / "run", keep_last=1)

    def save(step: int) -> None:
        run.save(step, state)
        run.wait()

    return {
        "A run's first save": trace(lambda: save(0)),
        "A later save, which deletes a step": trace(lambda: save(1)),
        "restore": trace(lambda: jaxckpt.restore(folder / "run" / "1")),
        "restore, with a template": trace(lambda: jaxckpt.restore(folder / "run" / "1", state)),
    }


def main() -> None:
    """Print the counts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", action="store_true", help="Also name the files.")
    names_files = parser.parse_args().files
    with tempfile.TemporaryDirectory() as folder:
        for title, found in plain_calls(Path(folder)).items():
            print(f"{title}: {len(found.files)} files, {len(found.callbacks)} callbacks")
            for line in sorted(found.callbacks | found.files if names_files else found.callbacks):
                print(f"    {line}")


if __name__ == "__main__":
    main()
