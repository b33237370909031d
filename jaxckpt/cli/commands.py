"""The commands, their arguments and their help. Each imports what it needs when it runs."""

import os
import re
from collections.abc import Callable
from typing import Annotated, Literal

import typer
from typer import Argument, Option

import jaxckpt
from jaxckpt.cli.failures import guarded
from jaxckpt.cli.output import say, say_json
from jaxckpt.errors import ExistsError

# Paths are text, because pathlib would fold the slashes of a URL.
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Select = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="Only what matches: * and ** are wild, ! leaves out. Repeats."),
]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _command(function: Callable[..., None]) -> None:
    app.command()(guarded(function))


def _show_version(asked: bool) -> None:
    if asked:
        say(f"jaxckpt {jaxckpt.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Look inside, compare, check and convert checkpoints of any format.

    \b
    Examples:
      jaxckpt ls ckpt --stats
      jaxckpt diff runs/a/100 runs/a/200
      jaxckpt convert gpu_model.pkl ckpt
      jaxckpt plot runs/a --history -o curves.png

    \b
    Exit status:
      0  success        1  diff found a difference   2  a failure, or bad usage
      3  damaged data   130  interrupted             141  broken pipe
    """


@_command
def convert(
    src: Annotated[str, Argument(metavar="SRC", help="A checkpoint, run or legacy model.")],
    dst: Annotated[str, Argument(metavar="DST", help="Where to write.")],
    format: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="jaxckpt, orbax, safetensors, flax or npz. Left out, it follows a suffix "
            ".safetensors, .msgpack or .npz, and is otherwise jaxckpt.",
        ),
    ] = None,
    at: Annotated[str | None, Option(metavar="PATH", help="Take this subtree as the root.")] = None,
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Move a leaf or subtree. Repeats.")
    ] = None,
    select: Select = None,
    dtype: Annotated[
        str | None, Option(metavar="NAME", help="Cast the floating leaves, as to bfloat16.")
    ] = None,
    keep_state: Annotated[
        bool,
        Option("--keep-state", help="Write a legacy model's state too, as params/ and state/."),
    ] = False,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Copy a checkpoint or legacy model into any format.

    The order of work is --at, --rename, --select, --dtype. SRC is never changed, and a failure
    leaves DST as it was.

    \b
    Examples:
      jaxckpt convert gpu_model.pkl ckpt
      jaxckpt convert runs/a model.safetensors --at params --dtype bfloat16
      jaxckpt convert ckpt body --rename encoder=body --select '!head'
    """
    report = jaxckpt.convert(
        src,
        dst,
        format=format,
        at=at,
        rename=_renames(rename) if rename else None,
        select=select or None,
        dtype=dtype,
        keep_state=keep_state,
        overwrite=overwrite,
    )
    (say_json if json else say)(report)


def _renames(pairs: list[str]) -> dict[str, str]:
    renames: dict[str, str] = {}
    for pair in pairs:
        parts = re.fullmatch(r"((?:\\.|[^\\=])*)=(.*)", pair, re.DOTALL)
        if parts is None or parts[1] in renames:
            problem = "is not OLD=NEW" if parts is None else "renames a path a second time"
            raise typer.BadParameter(f"{pair!r} {problem}.", param_hint="--rename")
        renames[parts[1]] = parts[2]
    return renames


@_command
def rewrite(
    src: Annotated[str, Argument(metavar="SRC", help="A legacy pickle.")],
    dst: Annotated[str, Argument(metavar="DST", help="The new pickle.")],
    device: Annotated[
        Literal["cpu", "gpu"],
        Option(help="Where it is to load. What gpu writes has not been run on a real GPU."),
    ] = "cpu",
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Make a GPU pickle load in its own library on a CPU.

    Neither that library nor a GPU is needed.

    \b
    Examples:
      jaxckpt rewrite gpu.pkl cpu.pkl
      jaxckpt rewrite cpu.pkl gpu.pkl --device gpu
    """
    _check_output(src, dst, overwrite)
    (say_json if json else say)(jaxckpt.legacy.rewrite(src, dst, device=device))


def _check_output(src: str, dst: str, overwrite: bool) -> None:
    """Refuse to write a local file where something must be kept."""
    origin, target = map(os.path.expanduser, (src, dst))
    if "://" in dst:
        raise jaxckpt.UnsupportedError(f"{dst} is a URL. Write a local file, then upload it.")
    if os.path.isdir(target):
        raise ExistsError(f"{dst} is a folder. Give the name of a file.")
    if os.path.exists(origin) and os.path.exists(target) and os.path.samefile(origin, target):
        raise ExistsError(f"{dst} is both the input and the output. Give the output another name.")
    if os.path.exists(target) and not os.path.isfile(target):
        raise ExistsError(f"{dst} is not a regular file. Give the output another name.")
    if os.path.lexists(target) and not overwrite:
        raise ExistsError(f"{dst} exists. To replace it, pass --overwrite.")
