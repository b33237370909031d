"""The `jaxckpt` command.

`commands.py` declares each command and its help with Typer, and imports what a command needs only
when it runs, so that `--help` does not wait for JAX. The other modules turn what the library
returns into text, through `output.py` and `tables.py`. A command fails by raising: `main` catches
the error, and `failures.py` makes a short message and an exit status of it.
"""

import io
import sys
import warnings
from collections.abc import Sequence

from jaxckpt.cli import failures


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    typed = sys.argv[1:] if arguments is None else arguments
    try:
        with warnings.catch_warnings():
            warnings.showwarning = failures.show_warning
            return _run(typed)
    except failures.FailedError as failed:
        return failures.report(failed.error, typed)
    except (Exception, KeyboardInterrupt) as error:
        return failures.report(error, typed)


def _run(arguments: Sequence[str]) -> int:
    from typer.main import get_command

    from jaxckpt.cli.commands import app

    try:
        # Typer's own complaints quote what was typed, so it is left to us to print them.
        status = get_command(app).main(
            arguments, "jaxckpt", windows_expand_args=False, standalone_mode=False
        )
    except SystemExit as stop:
        # Typer answers a pipe that breaks under its help with 1, which here means "they differ".
        if isinstance(stop.__context__, BrokenPipeError):
            raise stop.__context__ from None
        return int(stop.code or 0)
    return int(status or 0)
