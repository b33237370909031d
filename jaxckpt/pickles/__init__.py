"""Pickles as inert graphs. Nothing that a file names is imported or called.

`reader.py` follows a pickle's opcodes as Python's unpickler does. But where that would import a
class or call a function, it makes a node that only records the name, the arguments and the state.
`nodes.py` defines these nodes, and `arrays.py` decodes the ones that describe NumPy arrays.
`writer.py` turns a graph, perhaps edited, back into a pickle that the original library can load.
"""

from jaxckpt.pickles.arrays import is_array, object_items, to_array, to_dtype, to_scalar, unwrap
from jaxckpt.pickles.nodes import (
    Absent,
    Blob,
    ByteString,
    Global,
    Inert,
    Instance,
    Persistent,
    Pickle,
    as_bytes,
    as_dict,
    as_list,
    as_text,
    children,
    walk,
)
from jaxckpt.pickles.reader import read, read_all
from jaxckpt.pickles.writer import write
