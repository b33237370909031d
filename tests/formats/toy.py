"""A whole format in one module: a signature, a line of JSON, and then each array's bytes."""

import json

import numpy as np

from jaxckpt.formats.format import Format
from jaxckpt.sources.lazy import TreeSource
from jaxckpt.sources.parser_errors import declared, parsing
from jaxckpt.sources.strided import stored_array
from jaxckpt.tree.paths import format_path

SIGNATURE = b"TOY FORMAT\n"


def open_file(file):
    tree = {}
    with parsing(file):
        file.stream.seek(len(SIGNATURE))
        listed, offset = json.loads(file.stream.readline()), file.stream.tell()
        for name, dtype, shape in listed:
            tree[name] = stored_array(declared(shape, np.dtype(dtype), file), file.read, offset)
            offset += tree[name].spec.nbytes
    return TreeSource("toy", file, tree, stored=file.size, separator="/")


def write(source, destination):
    paths, specs = sorted(source.outline.array_paths().items()), source.outline.arrays
    listed = [[format_path(path), specs[n].dtype.str, specs[n].shape] for n, path in paths]
    with destination.replace() as file:
        file.write(SIGNATURE + json.dumps(listed).encode() + b"\n")
        for parts in source.stream_each(n for n, _ in paths):
            file.writelines(part.tobytes() for part in parts)


FORMAT = Format(
    name="toy",
    recognises=lambda file: file.head.startswith(SIGNATURE),
    open_file=open_file,
    write=write,
    suffix=".toy",
)
