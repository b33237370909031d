"""Rewrites a pickle for the library that wrote it, from a GPU to the CPU or back.

`rewrite` reads each pickle of a file as an inert graph, and changes its nodes through an `Editor`
(`edits.py`). `parameters.py` puts in new values, if any are given, and `to_cpu.py` or `to_gpu.py`
replaces the classes that belong to the other device. The graph is then pickled again, inside the
same compression and archives as before.
"""

import os
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from jaxckpt import pickles, text
from jaxckpt.errors import CheckpointError, ExistsError, UnsupportedError
from jaxckpt.legacy.arrays.inventory import instances_of
from jaxckpt.legacy.files import unpacking
from jaxckpt.legacy.files.parts import Archive, Datasets, Part, pickles_within, within
from jaxckpt.legacy.files.unpacking import FilePath
from jaxckpt.legacy.files.writing import write_part
from jaxckpt.legacy.rewriting import parameters
from jaxckpt.legacy.rewriting.edits import Editor
from jaxckpt.legacy.rewriting.to_cpu import gpu_names, to_cpu
from jaxckpt.legacy.rewriting.to_gpu import to_gpu
from jaxckpt.stores import replace_file


@dataclass(frozen=True, repr=False)
class Rewritten:
    """What `rewrite` did.

    Attributes:
        path: The new file.
        device: `cpu` or `gpu`.
        changes: How many objects of each class were changed, and how many parameters.
    """

    path: str
    device: str
    changes: dict[str, int]

    def __repr__(self) -> str:
        title = f"Wrote {text.printable(self.path)} for the {self.device.upper()}"
        if not self.changes:
            return f"{title}. Nothing in it had to change."
        rows = [(f"{count:,}", name) for name, count in self.changes.items()]
        return f"{title}, with these changed:\n{text.text_table(rows)}"


def rewrite(
    src: FilePath,
    dst: FilePath,
    params: Any = None,
    *,
    device: Literal["cpu", "gpu"] = "cpu",
    overwrite: bool | None = None,
) -> Rewritten:
    """Rewrite a pickle so that its own library loads it on another device, or with other weights.

    Neither that library nor a GPU is needed. Classes, names, cycles and wrappers stay as they are,
    and a compiled function compiles again when it is loaded.

    Args:
        src: The pickle, which is never changed.
        dst: The new file. It appears whole or not at all.
        params: A tree like `legacy.load(src).params`, whose values take the place of the file's.
            Each keeps the file's dtype. With it, `src` may be an npz file too.
        device: `"cpu"`, or `"gpu"` for Theano's `CudaNdarray` backend (0.9 and older). The result
            of `"gpu"` has not been run on a real GPU.
        overwrite: What may be replaced at `dst`. Left out, only what could be an earlier result: a
            pickle, or an npz file of the same names. With `True` any file, and with `False` none.

    Raises:
        UnsupportedError: It has an op or a class with no counterpart on that device.
        MismatchError: `params` has other paths or shapes than the file.
        ExistsError: `dst` is something that `overwrite` protects.

    Examples:
        >>> source = "examples/data/pylearn2_mlp_gpu.pkl"
        >>> jaxckpt.legacy.rewrite(source, "cpu_model.pkl").device
        'cpu'
    """
    if device not in ("cpu", "gpu"):
        raise UnsupportedError(f"device must be 'cpu' or 'gpu', not {device!r}.")
    contents = unpacking.read_and_warn(src)
    name = contents.budget.name
    target = os.path.expanduser(os.fsdecode(dst))
    both_exist = os.path.exists(contents.path) and os.path.exists(target)
    if both_exist and os.path.samefile(contents.path, target):
        raise ExistsError(f"{name} is both the input and the output. Give the output another name.")
    found = pickles_within(contents.part)
    if params is not None and any(isinstance(part, Datasets) for part in within(contents.part)):
        raise UnsupportedError(
            f"{name} is an HDF5 file, into which no parameters are written back. For cudamat, use "
            "legacy.cudamat.save."
        )
    if not found and params is None:
        raise UnsupportedError(f"{name} holds no pickle, so it loads on any device as it is.")
    instances_of(contents)
    changes: Counter[str] = Counter()
    with unpacking.naming(src):
        changed = {} if params is None else parameters.changed_arrays(contents, params)
        parameters.put_into_archive(contents, changed)
        for pickle in found:
            editor = Editor(pickle, changes)
            parameters.put_into_pickle(editor, changed)
            if device == "cpu":
                to_cpu(editor)
            else:
                to_gpu(editor)
            editor.finish(contents.part)
    _check(found, device, changes, name)
    if changed:
        changes["parameter"] += len(changed)
    with replace_file(target) as file:
        write_part(contents.part, file)
        _check_replacing(target, contents.part, overwrite)
    return Rewritten(os.fsdecode(dst), device, dict(changes.most_common()))


def _check_replacing(target: str, new: Part, overwrite: bool | None) -> None:
    """The old library must find nothing new in the file, so no mark can tell that it is ours."""
    if not os.path.exists(target):
        return
    if not os.path.isfile(target):
        raise ExistsError(f"{target} is not a regular file. Give the output another name.")
    if overwrite or (overwrite is None and _is_of_the_same_sort(target, new)):
        return
    what = "already exists" if overwrite is not None else "is another sort of file than the output"
    raise ExistsError(
        f"{target} {what}. Give the output another name. Or, to replace it and lose what it holds, "
        "pass overwrite=True.",
        arguments={"overwrite": True},
    )


def _is_of_the_same_sort(target: str, new: Part) -> bool:
    if not os.path.getsize(target):
        return True
    try:
        old = unpacking.read(target).part
    except CheckpointError:
        return False
    if pickles_within(new):
        return bool(pickles_within(old))
    return _member_names(old) == _member_names(new)


def _member_names(part: Part) -> list[object]:
    return [
        sorted(inner.members) if isinstance(inner, Archive) else type(inner)
        for inner in within(part)
    ]


def _check(found: list[pickles.Pickle], device: str, changes: Counter[str], name: object) -> None:
    left = sorted({gpu_name for pickle in found for gpu_name in gpu_names(pickle.root)})
    if device == "cpu" and left:
        raise UnsupportedError(
            f"{name} cannot be rewritten for the CPU, which has no counterpart of "
            f"{text.printable(', '.join(left[:12]))}. Its parameters still open with "
            "jaxckpt.legacy.load, and can be set in a model that you build again on the CPU."
        )
    if device == "gpu" and not changes and not left:
        raise UnsupportedError(
            f"{name} has no float32 Theano shared variable, which is all that device='gpu' moves. "
            "For Chainer, load the model and call its to_gpu()."
        )
