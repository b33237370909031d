"""NumPy's npy file: a single array."""

from jaxckpt.containers import npy, signatures
from jaxckpt.formats.format import Format
from jaxckpt.sources.lazy import TreeSource
from jaxckpt.sources.omissions import stray_bytes
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.base import FileReader


def _recognises(file: FileReader) -> bool:
    file.stream.seek(0)
    # An npy file that holds a pickle is left to the reader of legacy files.
    return signatures.kind_of(file.head) == "npy" and not npy.holds_pickle(file.stream)


def _open(file: FileReader) -> TreeSource:
    with parsing(file):
        file.stream.seek(0)
        array = npy.lazy_array(file.stream, file.size, file.read, file)
    end = file.size if array is None else file.stream.tell() + array.spec.nbytes
    left_out = stray_bytes(file, end, file.size)
    return TreeSource("npy", file, array, stored=file.size, left_out=left_out)


FORMAT = Format(name="npy", recognises=_recognises, open_file=_open)
