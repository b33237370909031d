"""Writes an inert graph as a pickle again, in the order of events in which it was read.

The order matters in a cyclic graph: a constructor or `__setstate__` must find its arguments as
complete as it first did. Each node goes into the memo and is fetched from there, so the stack
stays flat however deep the graph is.
"""

import pickle as op
import struct
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from jaxckpt.errors import UnsupportedError
from jaxckpt.pickles.nodes import (
    COMPOUND,
    Blob,
    ByteString,
    Global,
    Inert,
    Instance,
    Persistent,
    Pickle,
    walk,
)

_PIECE = 1 << 20
_COUNTED = {
    "string": (op.SHORT_BINSTRING, op.BINSTRING, None),
    "unicode": (None, op.BINUNICODE, op.BINUNICODE8),
    "bytes": (op.SHORT_BINBYTES, op.BINBYTES, op.BINBYTES8),
    "bytearray": (None, None, op.BYTEARRAY8),
}


def write(pickle: Pickle, file: IO[bytes]) -> None:
    """Write a pickle, which may have been edited. Protocols 0 and 1 become protocol 2."""
    live = {id(node) for node in walk(pickle.root)}
    setters = [call for call in pickle.setters if id(call.args[0]) in live]
    live.update(id(node) for node in walk(*setters))
    events = [node for node in pickle.events if id(node) in live]
    last = {id(node): index for index, node in enumerate(events)}
    writer = _Writer(file, max(2, pickle.protocol), set(last))
    for index, node in enumerate(events):
        writer.run([node])
        if last[id(node)] == index:
            writer.run(writer.fill(node))
    writer.run([pickle.root])
    writer.push(pickle.root)
    file.write(op.STOP)


class _Writer:
    def __init__(self, file: IO[bytes], protocol: int, scheduled: set[int]) -> None:
        self.emit = file.write
        self.protocol = protocol
        self.scheduled = scheduled
        self.memo: dict[object, int] = {}
        self.emit(op.PROTO + bytes([protocol]))

    def run(self, task: Iterable[Inert]) -> None:
        """Run a task that yields the nodes it needs, making each of them before it goes on."""
        tasks = [iter(task)]
        while tasks:
            for node in tasks[-1]:
                if type(node) in COMPOUND and id(node) not in self.memo:
                    tasks.append(self._make(node))
                    break
            else:
                tasks.pop()

    def _make(self, node: Inert) -> Iterator[Inert]:
        before, parts, after = self._recipe(node)
        yield from parts
        if id(node) in self.memo:
            return
        self._spell(before, parts, after)
        self._remember(id(node))
        self.emit(op.POP)
        # A node that was read is filled at the same point as in the original pickle. One that an
        # edit added has no such point, so it is filled now.
        if id(node) not in self.scheduled:
            yield from self.fill(node)

    def _recipe(self, node: Inert) -> tuple[bytes, Iterable[Inert], bytes]:
        """Return the opcodes and nodes that make a node, still without its contents."""
        if type(node) is list or type(node) is dict:
            return b"", (), op.EMPTY_LIST if type(node) is list else op.EMPTY_DICT
        if type(node) is tuple:
            return (op.MARK, node, op.TUPLE) if node else (b"", (), op.EMPTY_TUPLE)
        if type(node) is Persistent:
            return b"", (node.id,), op.BINPERSID
        if node.how == "set":
            return b"", (), op.EMPTY_SET
        if node.how == "frozenset":
            return op.MARK, node.elements, op.FROZENSET
        if node.how == "old-style":
            return op.MARK, (node.callable, *node.args), op.OBJ
        if node.kwargs is not None:
            return b"", (node.callable, node.args, node.kwargs), op.NEWOBJ_EX
        return b"", (node.callable, node.args), op.NEWOBJ if node.how == "new" else op.REDUCE

    def fill(self, node: Inert) -> Iterator[Inert]:
        """Put a node's items and state into it."""
        for before, parts, after in _contents(node):
            yield from parts
            self.push(node)
            self._spell(before, parts, after + op.POP)

    def _spell(self, before: bytes, parts: Iterable[Inert], after: bytes) -> None:
        self.emit(before)
        for part in parts:
            self.push(part)
        self.emit(after)

    def push(self, node: Inert) -> None:
        """Put an atom, or a node that has been made, on the stack."""
        kind = type(node)
        if node is None or kind in (bool, int, float):
            self.emit(self._number(node))
            return
        key = id(node) if kind in COMPOUND or kind is Blob else (kind, node)
        index = self.memo.get(key)
        if index is not None:
            self.emit(_numbered(op.BINGET, op.LONG_BINGET, index))
            return
        if kind is Global:
            self._global(node)
        else:
            self._string(node)
        self._remember(key)

    def _remember(self, key: object) -> None:
        self.memo[key] = index = len(self.memo)
        self.emit(_numbered(op.BINPUT, op.LONG_BINPUT, index))

    def _number(self, value: float | None) -> bytes:
        if value is None:
            return op.NONE
        if type(value) is bool:
            return op.NEWTRUE if value else op.NEWFALSE
        if isinstance(value, float):
            return op.BINFLOAT + struct.pack(">d", value)
        if -(1 << 31) <= value < 1 << 31:
            small = 0 <= value < 256
            return op.BININT1 + bytes([value]) if small else op.BININT + struct.pack("<i", value)
        if self.protocol == 2 and -(1 << 63) <= value < 1 << 63:  # Python 2's int, not its long.
            return op.INT + b"%d\n" % value
        data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
        return op.LONG4 + struct.pack("<I", len(data)) + data

    def _global(self, name: Global) -> None:
        if self.protocol >= 4:
            self._spell(b"", (name.module, name.name), op.STACK_GLOBAL)
        else:
            self.emit(op.GLOBAL + f"{name.module}\n{name.name}\n".encode())

    def _string(self, node: Inert) -> None:
        if type(node) is Blob and node.kind == "unicode":
            data = node.data
            self._count("unicode", len(data) + int(np.count_nonzero(np.asarray(data) >= 128)))
            for start in range(0, len(data), _PIECE):
                self.emit(str(data[start : start + _PIECE], "latin-1").encode())
            return
        kind: str
        if type(node) is Blob:
            kind = node.kind
            data = node.data
        elif type(node) is ByteString:
            kind = "string"
            data = memoryview(node.encode("latin-1"))
        elif type(node) is str:
            kind = "unicode"
            data = memoryview(node.encode("utf-8", "surrogatepass"))
        else:
            kind = "bytes"
            data = memoryview(node)
        self._count(kind, len(data))
        self.emit(data)

    def _count(self, kind: str, length: int) -> None:
        for code, width in zip(_COUNTED[kind], (1, 4, 8), strict=True):
            # Python 2 reads a length of four bytes as signed.
            bits = 31 if kind == "string" and width == 4 else 8 * width
            if code and length < 1 << bits:
                self.emit(code + length.to_bytes(width, "little"))
                return
        raise UnsupportedError("Python 2 cannot read a binary pickle with an array of 2 GiB.")


def _contents(node: Inert) -> Iterator[tuple[bytes, list[Inert], bytes]]:
    is_instance = type(node) is Instance
    elements = entries = how = None
    if is_instance:
        elements = node.elements
        entries = node.entries
        how = node.how
    elif type(node) is list:
        elements = node
    elif type(node) is dict:
        entries = node
    if elements and how != "frozenset":
        yield op.MARK, elements, op.ADDITEMS if how == "set" else op.APPENDS
    if entries:
        yield op.MARK, [part for entry in entries.items() for part in entry], op.SETITEMS
    if is_instance and node.state is not None:
        yield b"", [node.state], op.BUILD


def _numbered(short: bytes, long: bytes, index: int) -> bytes:
    return short + bytes([index]) if index < 256 else long + struct.pack("<I", index)
