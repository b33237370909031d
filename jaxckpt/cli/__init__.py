"""The `jaxckpt` command. JAX is imported only once a command needs it."""

import io
import sys
import warnings
from collections.abc import Sequence

from jaxckpt.cli import failures


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = failures.show_warning
            return _run(arguments)
    except failures.FailedError as failed:
        return failures.report(failed.error)
    except (Exception, KeyboardInterrupt) as error:
        return failures.report(error)


def _run(arguments: Sequence[str] | None) -> int:
    from typer.main import get_command

    from jaxckpt.cli.commands import app

    try:
        get_command(app).main(arguments, "jaxckpt", windows_expand_args=False)
    except SystemExit as stop:
        # Typer answers a pipe that breaks under its help with 1, which here means "they differ".
        if isinstance(stop.__context__, BrokenPipeError):
            raise stop.__context__ from None
        return int(stop.code or 0)
    return 0
