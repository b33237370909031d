"""Pickles as inert graphs. Nothing that a file names is imported or called."""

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
