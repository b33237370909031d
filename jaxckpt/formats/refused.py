"""The formats that jaxckpt knows and does not read. Each is named, with a way out."""

import re
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from jaxckpt.containers.signatures import kind_of
from jaxckpt.containers.zips import open_archive
from jaxckpt.errors import UnsupportedError
from jaxckpt.formats.format import Format
from jaxckpt.stores.base import FileReader
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable


class Refused(NamedTuple):
    """What a file is, and how to get at its weights."""

    what: str
    cure: str

    def error(self, subject: object, verb: str = "is") -> UnsupportedError:
        """Return the error for a file, or for what holds one."""
        return UnsupportedError(
            f"{printable(subject)} {verb} {self.what}, which jaxckpt does not read. {self.cure}"
        )


_TENSORFLOW = Refused(
    "a TensorFlow checkpoint or SavedModel",
    "Read its variables with tf.train.load_checkpoint, and give them to jaxckpt.save as a dict.",
)
_GRAPH = Refused(
    "a TensorFlow graph",
    "The weights of a frozen graph are its Const nodes, which tf.make_ndarray decodes. Those of "
    "any other are in the checkpoint that was saved with it, for tf.train.load_checkpoint. Give "
    "the arrays to jaxckpt.save as a dict.",
)
_ONNX = Refused(
    "an ONNX model",
    "Take onnx.load(path).graph.initializer through onnx.numpy_helper.to_array, and give the "
    "arrays to jaxckpt.save as a dict.",
)
_GGUF = Refused(
    "a GGUF or GGML model, as llama.cpp runs",
    "Use the safetensors weights that it was made from, or dequantise it with the gguf package.",
)
_LITE = Refused("a TensorFlow Lite model", "Use the checkpoint that it was exported from.")
_EXPORT = Refused(
    "a torch.export archive (.pt2)",
    "Save torch.export.load(path).state_dict with torch.save, and restore that.",
)
_CAFFE = Refused(
    "a file of a Caffe model",
    "In Caffe, write the weights with caffe.Net(prototxt, caffemodel, caffe.TEST).save_hdf5(path), "
    "and restore that.",
)
_MXNET = Refused(
    "a file of an MXNet model",
    "In MXNet, take each array of mxnet.nd.load on the .params file through asnumpy(), write them "
    "with numpy.savez, and restore that.",
)
_TORCH7 = Refused(
    "a file of Torch7, the Lua library",
    "Read it with torchfile.load, from the package of that name, and give the arrays to "
    "jaxckpt.save as a dict.",
)
_MATLAB = Refused(
    "a MATLAB file", "Read it with scipy.io.loadmat, and give the arrays to jaxckpt.save as a dict."
)

# Each value has its type and, unless it is a number or a text, its place among the objects.
_TORCH7_CLASS = rb"\x04\0\0\0\x01\0\0\0(\x03\0\0\0V \d)?.\0\0\0[A-Za-z]"
_TORCH7_TABLE = rb"\x03\0\0\0\x01\0\0\0...\0([\x01\x05]|[\x02-\x04]\0\0\0.)\0\0\0"
_TORCH7_FUNCTION = rb"[\x06-\x08]\0\0\0(.{4}){1,2}\x1bL"
_TORCH7_TEXT = rb"4\n1\n3\nV \d\n\d+\n\w+\.\w+|3\n1\n\d+\n(1\n[-\d.]+|2\n\d+\n\w+)\n[0-6]\n"
_BY_START = {
    rb"GGUF|lmgg|fmgg|tjgg": _GGUF,
    rb".{4}TFL3": _LITE,
    rb"model_checkpoint_path:|\x08\x01\x12.{1,5}\x0a.{1,5}\x12": _TENSORFLOW,
    rb"\x08[\x03-\x14](\x12.[ -~]{2}|\x12\x00|\x3a|\x42)": _ONNX,
    rb"\x12\x01\0{14}": _MXNET,
    rb'\s*\{\s*"nodes":\s*\[\s*\{\s*"op":': _MXNET,
    b"|".join([_TORCH7_CLASS, _TORCH7_TABLE, _TORCH7_FUNCTION, _TORCH7_TEXT]): _TORCH7,
    rb"MATLAB 5\.0 MAT-file": _MATLAB,
    rb"node \{\s+name:": _GRAPH,
}
_CAFFE_TEXT = re.compile(rb"^layers?:? ?\{[^{}]{0,300}\b(bottom|top) ?:", re.MULTILINE)
_TENSORFLOW_NAME = re.compile(r".*\.data-\d{5}-of-\d{5}|saved_model\.pb(txt)?")
_BY_NAME = {
    _TENSORFLOW_NAME.pattern: _TENSORFLOW,
    r".*\.onnx": _ONNX,
    r".*\.gguf": _GGUF,
    r".*\.tflite": _LITE,
    r".*\.pt2": _EXPORT,
    r".*\.(caffemodel|solverstate)": _CAFFE,
}
_CAFFE_NAME = re.compile(r".*\.(caffemodel|solverstate|binaryproto|prototxt)")
_SHARED_SUFFIXES = ".t7", ".th", ".net", ".params", ".pb", ".meta"
"""Other libraries use these too, so only the content tells."""
_MOST_LOOKS = 5
_INDEX_END = bytes.fromhex("57fb808b247547db")


def by_start(head: bytes) -> Refused | None:
    """Return the format that a file's first bytes show."""
    for start, refused in _BY_START.items():
        if re.match(start, head, re.DOTALL):
            return refused
    if kind_of(head) is not None:
        return None
    if _is_graph(head):
        return _GRAPH
    return _CAFFE if _CAFFE_TEXT.search(head) or _is_caffe(head) else None


def by_content(name: str, head: bytes, end: bytes) -> Refused | None:
    """Return the format of a file that is no archive, from its first and last bytes."""
    refused = by_start(head)
    if refused:
        return refused
    name = name.rpartition("/")[2]
    # The data of a TensorFlow checkpoint is bare numbers, which only its name can tell.
    if end.endswith(_INDEX_END) or _TENSORFLOW_NAME.fullmatch(name):
        return _TENSORFLOW
    # A solver's state, a mean image and a solver's settings have no signature.
    is_message = head[:1] in (b"\x08", b"\x3a") or b"base_lr" in head
    return _CAFFE if is_message and _CAFFE_NAME.fullmatch(name) else None


def is_description(name: str) -> bool:
    """Tell whether a file of these formats is text about a model, and so has no weights."""
    return name.endswith((".prototxt", ".pbtxt", ".json"))


def of_file(file: FileReader) -> Refused | None:
    """Return the format of a file, if it is one of these."""
    archive = open_archive(file)
    if archive is not None:
        marks = "/archive_format", "serialized_exported_program.json"
        return _EXPORT if any(name.endswith(marks) for name in archive.namelist()) else None
    end = file.read_bytes(max(0, file.size - len(_INDEX_END)), file.size)
    return by_content(file.name, file.head, end)


def _varint(message: bytes, position: int) -> tuple[int, int]:
    """Return a protocol buffer's integer and the position after it, or -1 if it is cut short."""
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    return -1, position


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the number and bytes of each field of a protocol buffer, as far as they are at hand."""
    position = 0
    while True:
        tag, position = _varint(message, position)
        wire_type = tag & 7  # 0 is an integer, and 2 a length that so many bytes follow.
        if tag <= 0 or wire_type not in (0, 2):
            return
        value, position = _varint(message, position)
        if value < 0:
            return
        length = value if wire_type == 2 else 0
        yield tag >> 3, message[position : position + length]
        position += length


def _names(message: bytes) -> set[int]:
    """Return the numbers of the fields that hold a name."""
    return {field for field, data in _fields(message) if re.fullmatch(rb"[ -~]+", data)}


def _is_caffe(head: bytes) -> bool:
    """A net has its name and inputs, and then layers: in field 100, or before 2015 in field 2."""
    for field, data in _fields(head):
        if field == 100:
            return {1, 2} <= _names(data)
        if field == 2:
            has_type = any(inner == 5 for inner, _ in _fields(data))
            return (has_type and 4 in _names(data)) or {1, 2} <= _names(_first(data))
        if field > 8:
            break
    return False


def _is_graph(head: bytes) -> bool:
    """A graph begins with a node's name and op, and a meta graph with a list of its ops."""
    first = _first(head)
    ops = next((data for field, data in _fields(first) if field == 2), b"")
    return {1, 2} <= _names(first) or 1 in _names(_first(ops))


def _first(message: bytes) -> bytes:
    """Return the bytes of field 1, if a message begins with it."""
    field, data = next(_fields(message), (0, b""))
    return data if field == 1 else b""


def _refuse(file: FileReader) -> NoReturn:
    refused = of_file(file)
    assert refused is not None
    raise refused.error(file)


def refuse_known(folder: Folder, prefix: str = "") -> None:
    """Refuse a folder in which a file, whose name has some prefix, is in one of these formats."""
    names = sorted(name for name in folder.entries if name.startswith(prefix))
    for name in names:
        for pattern, refused in _BY_NAME.items():
            if re.fullmatch(pattern, name):
                raise refused.error(folder, f"holds {printable(name)},")
    doubtful = [] if prefix else [name for name in names if name.endswith(_SHARED_SUFFIXES)]
    for name in doubtful[:_MOST_LOOKS]:
        found = by_start(folder.head(name))
        if found:
            raise found.error(folder, f"holds {printable(name)},")


FORMAT = Format(
    name="refused", recognises=lambda file: of_file(file) is not None, open_file=_refuse
)
