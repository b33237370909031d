"""Reading, finding and writing `.pbtxt` configs."""

import copy
import os
import re
from collections.abc import Mapping
from pathlib import Path

from jaxckpt.errors import CorruptError, NotFoundError, UnsupportedError
from jaxckpt.legacy.files.unpacking import FilePath
from jaxckpt.legacy.pbtxt.parameters import check_shapes, parameters_of
from jaxckpt.legacy.pbtxt.schema import Message, new_message
from jaxckpt.stores import open_store, replace_file
from jaxckpt.text import typed_lines, without_secrets


def read_model(path: FilePath) -> Message:
    """Read a model's `.pbtxt` config into a protobuf message, which may be edited.

    Raises:
        CorruptError: The text is not a model's config. The message gives the line.
        UnsupportedError: It has a field that unsupervised-videos does not know.

    Examples:
        >>> from jaxckpt.legacy import cudamat
        >>> config = cudamat.read_model("examples/data/lstm_classifier.pbtxt")
        >>> config.lstm[0].num_hid > 0
        True
    """
    config = _read(path, "Model")
    try:
        parameters_of(config)
    except CorruptError as error:
        raise CorruptError(f"{without_secrets(path)}: {error}") from None
    return config


def read_data(path: FilePath) -> Message:
    """Read a dataset's `.pbtxt` config into a protobuf message, which may be edited.

    Examples:
        >>> from jaxckpt.legacy import cudamat
        >>> with open("data.pbtxt", "w") as file:
        ...     print("num_frames: 20", file=file)
        >>> cudamat.read_data("data.pbtxt").num_frames
        20
    """
    return _read(path, "Data")


def write_config(config: Message, path: FilePath) -> None:
    """Write a model's or a dataset's config as text, replacing the file in one step.

    Examples:
        >>> from jaxckpt.legacy import cudamat
        >>> config = cudamat.read_model("examples/data/lstm_classifier.pbtxt")
        >>> config.name = "longer"
        >>> cudamat.write_config(config, "longer.pbtxt")
    """
    from google.protobuf import text_format

    with replace_file(path) as file:
        file.write(text_format.MessageToString(config, as_utf8=False).encode())


def find_config(weights: FilePath, given: FilePath | Message | None) -> Message | None:
    """Return the config that was given, else the one beside an HDF5 file, if there is one."""
    if given is not None:
        return read_model(given) if isinstance(given, str | os.PathLike) else given
    folder, name = open_store(weights).split()
    # The classifier saves its best weights as NAME_best.h5, under the config NAME.pbtxt.
    for stem in (Path(name).stem, Path(name).stem.removesuffix("_best")):
        beside = folder.child(f"{stem}.pbtxt")
        if beside.kind() == "file":
            return read_model(beside.location)
    return None


def check_file(
    weights: FilePath, given: FilePath | Message | None, shapes: Mapping[str, tuple[int, ...]]
) -> FilePath | Message | None:
    """Raise if an HDF5 file, whose datasets have these shapes, lacks what its config names.

    Returns:
        The config as it is now, so that the model outlives changes to its files.
    """
    if not (given is None or isinstance(given, str | os.PathLike) or hasattr(given, "lstm")):
        raise UnsupportedError(
            f"config cannot be a {type(given).__name__}. Pass the path of a .pbtxt file, or what "
            "cudamat.read_model returns."
        )
    try:
        config = find_config(weights, given)
    except UnsupportedError:
        # An unknown option stops the forward pass, which reports it, but the weights still load.
        return given
    if config is not None:
        check_shapes(config, shapes, str(weights))
    return copy.deepcopy(config)


def _read(path: FilePath, kind: str) -> Message:
    from google.protobuf import text_format

    folder, name = open_store(path).split()
    path = without_secrets(path)
    try:
        data = folder.get(name)
    except FileNotFoundError:
        raise NotFoundError(f"There is no config file at {path}.") from None
    lines = typed_lines(data)
    if lines is None:
        raise CorruptError(f"{path} is not text, or is cut short. A config is a .pbtxt file.")
    try:
        config = text_format.MergeLines(lines, new_message(kind))
    except text_format.ParseError as error:
        raise _explain(error, path, lines) from None
    if not config.ListFields():
        raise CorruptError(f"{path} is empty, or holds only comments.")
    return config


def _explain(error: Exception, path: FilePath, lines: list[str]) -> Exception:
    reason = str(error)[:200].rstrip(".")
    if re.search(r'has no (field|value) named "?[^\W\d]', reason):
        return UnsupportedError(
            f"{path}, line {reason}. If that is not a slip, or a config of the other kind (model "
            "or data), it comes from a fork: delete the line, and write that option's effect in "
            "JAX around cudamat.apply."
        )
    position = re.match(r"(\d+):", reason)
    line = lines[int(position[1]) - 1] if position and int(position[1]) <= len(lines) else ""
    code = line.partition("#")[0]
    hint = ""
    odd = next((char for char in code if not char.isascii()), None)
    number = re.search(r"\d+,\d+", code)
    if odd:
        hint = f" That line has the character {odd!r}: type it in plain ASCII."
    elif number:
        hint = f" Write {number[0]} with a decimal point, and no separator of thousands."
    return CorruptError(f"{path} is not a valid config, at line {reason}.{hint}")
