"""A whole format in one module: a signature, a line of JSON, and then each array's bytes."""

import json

import numpy as np

from jaxckpt.formats.exports import embedded_outline
from jaxckpt.formats.exports.leaf_names import NamingRules, bytes_of, name_leaves, spec_of, texts
from jaxckpt.formats.format import Format
from jaxckpt.sources.lazy import TreeSource
from jaxckpt.sources.omissions import stray_bytes
from jaxckpt.sources.parser_errors import declared, parsing
from jaxckpt.sources.strided import stored_array
from jaxckpt.tree.dtypes import little_endian

SIGNATURE = b"TOY FORMAT\n"


def read_header(file):
    file.stream.seek(len(SIGNATURE))
    return json.loads(file.stream.readline())


def open_file(file):
    tree = {}
    with parsing(file):  # It turns whatever bad bytes make this block raise into a CorruptError.
        header = read_header(file)
        offset = file.stream.tell()
        for name, dtype, shape in header["arrays"]:
            # The spec has the file's own dtype and byte order. A restore converts where it must.
            spec = declared(shape, np.dtype(dtype), file)
            tree[name] = stored_array(spec, file.read, offset)
            offset += spec.nbytes
        if offset > file.size:
            raise EOFError
        outline = header.get("note", "").encode()
    left_out = stray_bytes(file, offset, file.size)
    source = TreeSource("toy", file, tree, stored=file.size, separator="/", left_out=left_out)
    return embedded_outline.applied(source, outline)


def objection(name, spec):
    if spec is not None and spec.dtype.kind not in "biuf":
        return f"is of dtype {spec.dtype}"
    return None


RULES = NamingRules("toy", lambda path: ("/".join(texts(path)),), (bool, int, float), objection)


def write(source, destination):
    entries = name_leaves(source.outline, RULES)  # It refuses what the format cannot hold.
    arrays = []
    for entry in entries:
        spec = spec_of(source, entry)
        arrays.append([entry.name[0], little_endian(spec.dtype).str, spec.shape])
    # The tree's classes, keys and metadata go where the format has room for free text.
    header = {"arrays": arrays, "note": embedded_outline.encode(source, entries).decode()}
    with destination.replace() as file:
        file.write(SIGNATURE + json.dumps(header).encode() + b"\n")
        for parts in bytes_of(source, entries, little_endian):
            file.writelines(parts)


def author_of(file):
    if not file.head.startswith(SIGNATURE):
        return None
    with parsing(file):
        header = read_header(file)
        names = [name for name, _, _ in header["arrays"]]
        is_ours = embedded_outline.lists(header.get("note", "").encode(), names)
    return "jaxckpt" if is_ours else "another"


FORMAT = Format(
    name="toy",
    recognises=lambda file: file.head.startswith(SIGNATURE),
    open_file=open_file,
    write=write,
    check_leaves=lambda outline: name_leaves(outline, RULES),
    author_of=author_of,
    suffix=".toy",
)
