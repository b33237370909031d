"""The pickle machine, for protocols 0 to 5, building inert nodes in place of objects."""

import pickle as op
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any

from jaxckpt import limits
from jaxckpt.errors import CheckpointError, CorruptError, UnsupportedError
from jaxckpt.pickles import arrays
from jaxckpt.pickles.atoms import Atoms
from jaxckpt.pickles.nodes import Blob, Global, Inert, Instance, Persistent, Pickle, is_key
from jaxckpt.text import printable

_OPCODES_PER_CHECK = 1 << 14
BLANK = b" \t\r\n\0\x1a"
"""What editors and transfers add at the end of a file."""

_OPCODES_PER_PICKLE = 20
_SETS = {name: Global("builtins", name) for name in ("set", "frozenset")}


def read(file: IO[bytes], name: object = "The pickle") -> Pickle:
    """Read one pickle from the file's position, and leave the position just after it.

    Args:
        file: A buffered binary stream. One that decompresses must not be seekable, and may have a
            `count_opcodes(count)` method, which is told of the work done and may refuse more.
        name: What an error calls the file.

    Raises:
        CorruptError: It is cut short or damaged.
        UnsupportedError: It needs data from elsewhere, or is past a limit.
    """
    return _Machine(file, name).read(file.read(1))


def read_all(file: IO[bytes], name: object = "The pickle") -> Iterator[Pickle]:
    """Read pickles until the stream ends. Blank space between and after them is ignored."""
    machine = _Machine(file, name)
    while first := file.read(1):
        machine.count_opcodes(_OPCODES_PER_PICKLE)
        if first not in BLANK:
            yield machine.read(first)
            machine.whole_bytes = file.tell() if file.seekable() else 0


class _Machine:
    def __init__(self, file: IO[bytes], name: object, depth: int = 0) -> None:
        self.file = file
        self.name = name
        self.depth = depth
        self.count_opcodes = getattr(file, "count_opcodes", lambda count: None)
        self.atoms = Atoms(file)
        self.actions = self._actions()
        # The memo is kept from one pickle of a file to the next, since a pickler that dumps
        # again refers back to what it has dumped before.
        self.memo: dict[int, Inert] = {}
        self.whole_bytes = 0

    def read(self, first: bytes) -> Pickle:
        self.stack: list[Inert] = []
        self.marks: list[int] = []
        self.persistents: dict[str, Persistent] = {}
        self.pickle = Pickle(None, 0)
        try:
            self._run(first)
            self.pickle.root = self.stack.pop()
        except CheckpointError:
            raise
        except EOFError:
            raise self._corrupt("is cut short: it ends inside a pickle") from None
        except (ValueError, LookupError, OverflowError, Warning) as error:
            reason = "it refers to something missing" if isinstance(error, LookupError) else error
            raise self._corrupt(f"is a damaged pickle: {printable(reason)[:200]}") from None
        return self.pickle

    def _corrupt(self, what: str) -> CorruptError:
        cure = "Copy or download it again, as a binary file."
        if self.whole_bytes:
            cure += (
                f" A copy of its first {self.whole_bytes:,} bytes gives the pickles before that."
            )
        return CorruptError(f"{self.name} {what}. {cure}")

    def _run(self, code: bytes) -> None:
        read = self.file.read
        actions = self.actions
        stop = op.STOP
        while True:
            for done in range(_OPCODES_PER_CHECK):
                action = actions.get(code)
                if action is None:
                    if code == stop:
                        self.count_opcodes(done)
                        return
                    raise ValueError(f"{code!r} is no opcode") if code else EOFError
                action()
                code = read(1)
            self.count_opcodes(_OPCODES_PER_CHECK)

    def _actions(self) -> dict[bytes, Callable[[], Any]]:
        atoms = self.atoms
        take = self.atoms.take
        line = self.atoms.line
        marked = self._marked

        def number(layout: str) -> Callable[[], Any]:
            unpack = struct.Struct(layout).unpack
            width = struct.calcsize(layout)
            return lambda: unpack(take(width))[0]

        def push(make: Callable[[], Inert]) -> Callable[[], None]:
            return lambda: self.stack.append(make())

        def counted(make: Callable[[int], Inert], count: Callable[[], int]) -> Callable[[], None]:
            return lambda: self.stack.append(make(count()))

        def long(count: int) -> int:
            return int.from_bytes(
                take(count) if count < 256 else atoms.buffer(count), "little", signed=True
            )

        u1 = number("B")
        u4 = number("<I")
        u8 = number("<Q")
        return {
            op.PROTO: lambda: self._protocol(u1()),
            op.FRAME: u8,
            op.MARK: lambda: self.marks.append(len(self.stack)),
            op.POP: self._pop,
            op.POP_MARK: marked,
            op.DUP: push(lambda: self.stack[-1]),
            op.PUT: lambda: self._put(int(line())),
            op.BINPUT: lambda: self._put(u1()),
            op.LONG_BINPUT: lambda: self._put(u4()),
            op.MEMOIZE: lambda: self._put(len(self.memo)),
            op.GET: lambda: self._get(int(line())),
            op.BINGET: lambda: self._get(u1()),
            op.LONG_BINGET: lambda: self._get(u4()),
            op.NONE: push(lambda: None),
            op.NEWTRUE: push(lambda: True),
            op.NEWFALSE: push(lambda: False),
            op.INT: push(atoms.integer),
            op.BININT: push(number("<i")),
            op.BININT1: push(u1),
            op.BININT2: push(number("<H")),
            op.LONG: push(lambda: int(line().removesuffix(b"L"))),
            op.LONG1: counted(long, u1),
            op.LONG4: counted(long, u4),
            op.FLOAT: push(atoms.real),
            op.BINFLOAT: push(number(">d")),
            op.STRING: push(atoms.quoted_string),
            op.SHORT_BINSTRING: counted(atoms.string, u1),
            op.BINSTRING: counted(atoms.string, u4),
            op.UNICODE: push(atoms.escaped_unicode),
            op.SHORT_BINUNICODE: counted(atoms.unicode, u1),
            op.BINUNICODE: counted(atoms.unicode, u4),
            op.BINUNICODE8: counted(atoms.unicode, u8),
            op.SHORT_BINBYTES: counted(atoms.binary, u1),
            op.BINBYTES: counted(atoms.binary, u4),
            op.BINBYTES8: counted(atoms.binary, u8),
            op.BYTEARRAY8: push(lambda: Blob("bytearray", atoms.buffer(u8()))),
            op.READONLY_BUFFER: lambda: None,
            op.EMPTY_TUPLE: push(tuple),
            op.TUPLE1: push(lambda: tuple(self._top(1))),
            op.TUPLE2: push(lambda: tuple(self._top(2))),
            op.TUPLE3: push(lambda: tuple(self._top(3))),
            op.TUPLE: push(lambda: tuple(marked())),
            op.EMPTY_LIST: push(list),
            op.LIST: lambda: self._append(self._marked(then=[])),
            op.APPEND: lambda: self._append(self._top(1)),
            op.APPENDS: lambda: self._append(marked()),
            op.EMPTY_DICT: push(dict),
            op.DICT: lambda: self._assign(self._marked(then={})),
            op.SETITEM: lambda: self._assign(self._top(2)),
            op.SETITEMS: lambda: self._assign(marked()),
            op.EMPTY_SET: lambda: self._set("set", []),
            op.ADDITEMS: lambda: self._append(marked()),
            op.FROZENSET: lambda: self._set("frozenset", marked()),
            op.GLOBAL: push(self._global),
            op.STACK_GLOBAL: push(lambda: _named(*self._top(2))),
            op.REDUCE: lambda: self._call("reduce", *self._top(2)),
            op.NEWOBJ: lambda: self._call("new", *self._top(2)),
            op.NEWOBJ_EX: lambda: self._call("new", *self._top(3)),
            op.INST: lambda: self._call("old-style", self._global(), tuple(marked())),
            op.OBJ: self._old_style_call,
            op.BUILD: self._build,
            op.PERSID: lambda: self._persistent(str(line(), "latin-1")),
            op.BINPERSID: lambda: self._persistent(self.stack.pop()),
            **dict.fromkeys((op.NEXT_BUFFER, op.EXT1, op.EXT2, op.EXT4), self._incomplete),
        }

    def _protocol(self, protocol: int) -> None:
        if protocol > 5:
            raise UnsupportedError(f"{self.name} has pickle protocol {protocol}; 0 to 5 are known.")
        self.pickle.protocol = protocol
        # From protocol 4 on, entries are numbered by the size of the memo, so those of an earlier
        # pickle would shift the numbers.
        if protocol >= 4:
            self.memo = {}

    def _incomplete(self) -> None:
        raise UnsupportedError(
            f"{self.name} needs out-of-band buffers or extension codes, which only the program "
            "that wrote it has. Save it again there with a plain pickle.dump."
        )

    def _top(self, count: int) -> list[Inert]:
        items = self.stack[-count:]
        if len(items) < count:
            raise IndexError
        del self.stack[-count:]
        return items

    def _marked(self, then: Inert = None) -> list[Inert]:
        start = self.marks.pop()
        items = self.stack[start:]
        self.stack[start:] = () if then is None else (then,)
        return items

    def _pop(self) -> None:
        if self.marks and self.marks[-1] == len(self.stack):
            self.marks.pop()
            return
        call = self.stack.pop()
        has_two_arguments = type(call) is Instance and len(call.args) == 2
        if has_two_arguments and self.stack and call.args[0] is self.stack[-1]:
            self.pickle.setters.append(call)

    def _put(self, index: int) -> None:
        self.memo[index] = self.stack[-1]

    def _get(self, index: int) -> None:
        self.stack.append(self.memo[index])

    def _global(self) -> Global:
        module = self.atoms.line()
        name = self.atoms.line()
        if self.atoms.crlf and self.pickle.protocol:
            raise ValueError("it is binary, and its line ends were changed as if it were text")
        return Global(str(module, "utf-8"), str(name, "utf-8"))

    def _call(self, how: Any, maker: Inert, args: Inert, kwargs: Inert = None) -> None:
        if args is None and how == "reduce":  # Python 2 took None for no arguments.
            args = ()
        if type(args) is not tuple or not (kwargs is None or type(kwargs) is dict):
            raise ValueError("a call has no arguments")
        node = Instance(maker, args, how, kwargs=kwargs)
        self.stack.append(node)
        self.pickle.events.append(node)

    def _old_style_call(self) -> None:
        items = self._marked()
        self._call("old-style", items[0], tuple(items[1:]))

    def _set(self, kind: Any, items: list[Inert]) -> None:
        node = Instance(_SETS[kind], (), kind, elements=items)
        self.stack.append(node)
        self.pickle.events.append(node)

    def _append(self, items: list[Inert]) -> None:
        node = target = self.stack[-1]
        if type(node) is Instance:
            target = node.elements = node.elements or []
        if type(target) is not list:
            raise ValueError("it appends to something that is no list")
        target += items
        self.pickle.events.append(node)

    def _assign(self, items: list[Inert]) -> None:
        node = target = self.stack[-1]
        if type(node) is Instance:
            target = node.entries = node.entries or {}
        if type(target) is not dict:
            raise ValueError("it assigns into something that is no dict")
        for index in range(0, len(items), 2):
            key = items[index]
            if not isinstance(key, str) and not is_key(key):
                raise ValueError("a dict has an impossible key")
            target[key] = items[index + 1]
        self.pickle.events.append(node)

    def _build(self) -> None:
        state = self.stack.pop()
        node = self.stack[-1]
        if type(node) is not Instance:
            raise ValueError("it sets the state of something that is no object")
        node.state = state
        self.pickle.events.append(node)
        if type(node.callable) is Global and "NumpyArrayWrapper" in node.class_name:
            self._inline_array(node)

    def _inline_array(self, node: Instance) -> None:
        """Make an ordinary array of joblib's wrapper, whose bytes follow it in the stream."""
        shape = node["shape"]
        dtype = arrays.to_dtype(node["dtype"])
        if dtype.hasobject:
            limits.WRAPPERS.check(self.depth + 1, self.name)
            whole = _Machine(self.file, self.name, self.depth + 1).read(self.file.read(1))
            if type(whole.root) is not Instance:
                raise ValueError("an array of objects is missing")
            self.pickle.events += whole.events
            state = whole.root.state
        else:
            if node.get("numpy_array_alignment_bytes") is not None:
                self.atoms.take(self.atoms.take(1)[0])
            data = self.atoms.buffer(arrays.byte_count(shape, dtype))
            blob = Blob("bytes" if self.pickle.protocol > 2 else "string", data)
            state = (1, shape, node["dtype"], node.get("order") == "F", blob)
        arrays.become_array(node, state)
        self.pickle.events.append(node)

    def _persistent(self, key: Inert) -> None:
        node = fresh = Persistent(key)
        if isinstance(key, str):
            node = self.persistents.setdefault(key, fresh)
        if node is fresh:
            self.pickle.persistents.append(node)
        self.stack.append(node)


def _named(module: Inert, name: Inert) -> Global:
    if type(module) is not str or type(name) is not str:
        raise ValueError("a class has no name")
    return Global(module, name)
