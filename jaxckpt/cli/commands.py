"""The commands and their help. Each imports what it needs when it runs."""

import importlib.util
from collections.abc import Callable
from typing import Annotated, Any, Literal, cast

import typer
from typer import Argument, Option

import jaxckpt
from jaxckpt.cli.arguments import (
    Checkpoint,
    Checkpoints,
    Json,
    Overwrite,
    Select,
    StepChoice,
    check_output,
    only_path,
    renames,
)
from jaxckpt.cli.failures import DIFFERENT, guarded
from jaxckpt.cli.output import plain, say, say_json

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
      jaxckpt convert gpu_model.pkl converted
      jaxckpt plot runs/a --history -o curves.png

    \b
    Exit status:
      0  success        1  diff found a difference   2  a failure, or bad usage
      3  damaged data   130  interrupted             141  broken pipe
    """


@_command
def ls(
    path: Checkpoints,
    stats: Annotated[
        bool, Option("--stats", help="Read the arrays, and add min, max, mean, norm and NaNs.")
    ] = False,
    select: Select = None,
    json: Json = False,
    step: StepChoice = None,
) -> None:
    """List a checkpoint's leaves, a run's steps, or several runs.

    With --stats or --select, a run gives the leaves of its newest step. Several runs, or a folder
    of them, give a row for each. A run's local folder gives the parts that lie in it.

    \b
    Examples:
      jaxckpt ls ckpt
      jaxckpt ls model.safetensors --stats --select '*.bias'
      jaxckpt ls runs/a --step best
      jaxckpt ls runs --json
    """
    from jaxckpt.cli import listing

    paths = path if step is None else [only_path(path, step)]
    listing.show(paths, stats=stats, select=select or None, json=json)


@_command
def diff(
    a: Annotated[str, Argument(metavar="A", help="A checkpoint, run or legacy model.")],
    b: Annotated[str, Argument(metavar="B", help="Another, of any format.")],
    select: Select = None,
    rtol: Annotated[
        float | None,
        Option(metavar="X", help="Let numbers differ by this share of B's, beyond --atol."),
    ] = None,
    atol: Annotated[
        float | None, Option(metavar="X", help="Let numbers differ by this much.")
    ] = None,
    sort: Annotated[
        bool,
        Option("--sort", help="Put NaNs first, then changes of structure, then the largest."),
    ] = False,
    json: Json = False,
) -> None:
    """Compare two checkpoints, and exit with 1 if they differ.

    Leaves are compared bit for bit. With --rtol or --atol, numbers of any dtype are equal if
    |A - B| <= atol + rtol * |B|. Shardings and metadata are not compared.

    \b
    Examples:
      jaxckpt diff runs/a/100 runs/a/200
      jaxckpt diff runs/a/100 runs/a/200 --select params --sort
      jaxckpt diff runs/a/100 runs/a/200 --rtol 0.01 --atol 1e-6
      jaxckpt diff gpu_model.pkl converted && echo same
    """
    from jaxckpt.api import diff as comparison
    from jaxckpt.cli import reports

    found = comparison.diff(a, b, select=select or None, rtol=rtol, atol=atol)
    reports.show_diff(found, sort=sort, json=json)
    if found:
        raise typer.Exit(DIFFERENT)


@_command
def verify(path: Checkpoint, json: Json = False, step: StepChoice = None) -> None:
    """Check every byte, and name each damaged leaf and file.

    In a run, every step is checked, unless --step names one. In a run's local folder, each
    part that lies there is. Damage exits with 3.

    \b
    Examples:
      jaxckpt verify ckpt
      jaxckpt verify runs/a --json
    """
    from jaxckpt.cli import reports

    reports.show_verification(only_path([path], step), json=json)


@_command
def history(
    path: Checkpoints,
    select: Select = None,
    csv: Annotated[bool, Option("--csv", help="Print CSV, with every digit.")] = False,
    json: Json = False,
) -> None:
    """Print the training curves of a run or a legacy model.

    Several, or a folder of runs, are put side by side.

    \b
    Examples:
      jaxckpt history runs/a
      jaxckpt history runs/a runs/b --select loss
      jaxckpt history model.pkl --select '*objective' --csv > curves.csv
    """
    if csv and json:
        raise typer.BadParameter("choose one of --csv and --json.")
    from jaxckpt.cli import comparing, curves

    several = comparing.read(path, select)
    found = comparing.as_columns(several) if several else curves.read(path[0], select)
    if json:
        say_json(several or found)
    elif csv:
        say(curves.as_csv(found))
    else:
        say(comparing.as_tables(several) if several else curves.as_table(found))


@_command
def plot(
    path: Checkpoints,
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="The picture: .png, .svg or .pdf.")
    ],
    history: Annotated[
        bool, Option("--history", help="Draw the training curves, not the weights.")
    ] = False,
    select: Select = None,
    overwrite: Overwrite = False,
    json: Json = False,
    step: StepChoice = None,
) -> None:
    """Draw weights and their histograms, or training curves.

    Dense weights become image tiles, and convolution filters a grid. With --history, several runs,
    or a folder of them, share each panel.

    \b
    Examples:
      jaxckpt plot ckpt -o weights.png
      jaxckpt plot ckpt --select params/conv1 -o filters.png
      jaxckpt plot runs --history -o curves.png
    """
    if history and step is not None:
        raise typer.BadParameter("--history draws every step. Leave out --step.")
    paths = path if history else [only_path(path, step, "without --history, plot")]
    for source in paths:
        check_output(source, output, overwrite)
    if importlib.util.find_spec("matplotlib") is None:
        raise jaxckpt.UnsupportedError("Pictures need matplotlib: pip install 'jaxckpt[plot]'")
    from jaxckpt.cli.plot import command

    show = say_json if json else say
    show(command.plot(paths, output, history=history, select=select or None))


@_command
def devices(json: Json = False) -> None:
    """List the host and each device, with their memory.

    \b
    Examples:
      jaxckpt devices
      jaxckpt devices --json
    """
    from jaxckpt.cli import reports

    reports.show_devices(json=json)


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
        list[str] | None, Option(metavar="OLD=NEW", help="Move a leaf or subtree. May be repeated.")
    ] = None,
    mapping: Annotated[
        str | None,
        Option(metavar="FILE", help="A TOML table of our paths and the names that SRC has."),
    ] = None,
    backwards: Annotated[
        bool, Option("--backwards", help="Run --mapping the other way: SRC has our paths.")
    ] = False,
    select: Select = None,
    dtype: Annotated[
        str | None,
        Option(metavar="NAME", help="Cast the floating leaves, for example to bfloat16."),
    ] = None,
    keep_state: Annotated[
        bool,
        Option("--keep-state", help="Write a legacy model's state too, as params/ and state/."),
    ] = False,
    keep_metadata: Annotated[
        bool,
        Option("--keep-metadata", help="Carry SRC's metadata into another library's format."),
    ] = False,
    compress: Annotated[
        bool, Option("--compress", help="Compress without loss, in jaxckpt's own format.")
    ] = False,
    overwrite: Overwrite = False,
    json: Json = False,
    step: StepChoice = None,
) -> None:
    """Copy a checkpoint or legacy model into any format.

    The order of work is --at, --rename, --mapping, --select, --dtype. SRC is never changed, and a
    failure leaves DST as it was.

    \b
    Examples:
      jaxckpt convert gpu_model.pkl converted
      jaxckpt convert runs/a out.safetensors --step best --at params
      jaxckpt convert ckpt small --dtype bfloat16
      jaxckpt convert ckpt body --rename encoder=body --select '!head'
      jaxckpt convert model.safetensors params --mapping table.toml
    """
    from jaxckpt.cli.mapping_files import read_mapping

    report = jaxckpt.convert(
        only_path([src], step),
        dst,
        format=cast(Any, format),  # The call itself refuses an unknown name.
        at=at,
        rename=renames(rename) if rename else None,
        select=select or None,
        dtype=dtype,
        keep_state=keep_state,
        keep_metadata=keep_metadata,
        overwrite=overwrite,
        mapping=None if mapping is None else read_mapping(mapping),
        backwards=backwards,
        compress=compress,
    )
    if json:
        say_json(plain(report) | {"step": report._step, "other_steps": report._other_steps})
    else:
        say(report)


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
      jaxckpt rewrite cpu.pkl back.pkl --device gpu
    """
    check_output(src, dst, overwrite)
    show = say_json if json else say
    show(jaxckpt.legacy.rewrite(src, dst, device=device, overwrite=overwrite))
