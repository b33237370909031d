"""The layouts of `torch.save`: a zip file, before 1.6 five pickles and the data, or a tar."""

import io
import re
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxckpt import limits, pickles
from jaxckpt.containers import zips
from jaxckpt.errors import UnsupportedError
from jaxckpt.formats.format import Format
from jaxckpt.formats.torch import tar
from jaxckpt.formats.torch.objects import Storage, TorchConverter, storage_dtype
from jaxckpt.sources.lazy import Lazy, SecondReading, Spare, TreeSource
from jaxckpt.sources.omissions import Omission, stray_bytes
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.base import FileReader
from jaxckpt.stores.sections import Section
from jaxckpt.text import printable
from jaxckpt.tree.encoding import require
from jaxckpt.tree.outline import Value
from jaxckpt.tree.record import Record, origin_of

# The number that PyTorch pickles first. Protocols 0 and 1 write it as text.
_FIRST_PICKLE = (
    rb"(?s)\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
    rb"|L119547037146038801333356L?\n"
)
_OWN_MEMBERS = re.compile(
    r"data\.pkl|constants\.pkl|byteorder|version|\..*|(data|constants|code)/.*"
)
_CONSTANTS = "CONSTANTS"


class OneSave(NamedTuple):
    """One call of `torch.save`. `start` and `end` say which bytes of the file it takes."""

    tree: Any
    has_checksums: bool
    left_out: list[Omission]
    start: int
    end: int


def _recognises(file: FileReader) -> bool:
    archive = zips.open_archive(file)
    if archive is None:
        return re.match(_FIRST_PICKLE, file.head) is not None or tar.recognises(file)
    return _is_saved(archive)


def _is_saved(archive: zipfile.ZipFile) -> bool:
    members = archive.namelist()
    folder = _folder_of(archive)
    has_version = any(folder + name in members for name in ("version", ".data/version"))
    return has_version and folder + "data.pkl" in members


def _folder_of(archive: zipfile.ZipFile) -> str:
    """Return the folder, with its slash, under which PyTorch puts all members of an archive."""
    names = archive.namelist()
    return names[0].partition("/")[0] + "/" if names else ""


def _open(file: FileReader) -> TreeSource:
    if file.name.endswith(".distcp"):
        raise UnsupportedError(
            f"{printable(file)} is one rank's file of a torch.distributed.checkpoint, and has no "
            f"names. Give its folder, {printable(file.folder)}."
        )
    with parsing(file):
        saves = _saves(file)
        tree = saves[0].tree if len(saves) == 1 else [save.tree for save in saves]
        return TreeSource(
            "torch",
            file,
            tree,
            stored=file.size,
            second=_as_state_dict(tree),
            separator=".",
            has_checksums=all(save.has_checksums for save in saves),
            outputs_first=True,
            left_out=[
                *stray_bytes(file, 0, saves[0].start, "come before its content"),
                *(omission for save in saves for omission in save.left_out),
                *stray_bytes(file, saves[-1].end, file.size),
            ],
        )


def _saves(file: FileReader) -> list[OneSave]:
    """Return each save in a file. Zip files are found from the end, and pickles from the start."""
    if tar.recognises(file):
        converter, root, end = tar.read(file)
        return [OneSave(converter.convert(root), False, converter.omissions(()), 0, end)]
    if zips.open_archive(file) is None:
        saves = [_read_pickles(file, 0)]
        while re.match(_FIRST_PICKLE, file.read_bytes(saves[-1].end, saves[-1].end + 32)):
            saves.append(_read_pickles(file, saves[-1].end))
        return saves
    saves = [read_zip(file)]
    while saves[0].start:
        rest = Section(file, 0, saves[0].start)
        if not zipfile.is_zipfile(rest.stream) or not _is_saved(zipfile.ZipFile(rest.stream)):
            break
        earlier = read_zip(rest)
        between = stray_bytes(file, earlier.end, saves[0].start, "lie between two saves")
        saves.insert(0, earlier._replace(left_out=earlier.left_out + between))
    return saves


def _as_state_dict(tree: Any) -> SecondReading | None:
    """Let a template lack what a TorchScript module holds beside its state dict."""
    if not (isinstance(tree, Record) and origin_of(tree).name.startswith("__torch__")):
        return None
    constants = tree.get(_CONSTANTS)
    tensors = constants.values() if isinstance(constants, Mapping) else ()
    spare: Spare = {Value, *(tensor for tensor in tensors if isinstance(tensor, Lazy))}

    def with_spare(source: TreeSource, like: Any, _: object) -> TreeSource | None:
        return None if like is None else source.with_root(source.outline.root, spare)

    return SecondReading(with_spare, lambda source: source.as_second_tree(tree, spare))


def read_zip(file: FileReader) -> OneSave:
    """Read the zip layout that ends a file. Call it while `parsing`."""
    archive = zipfile.ZipFile(file.stream)
    name = printable(file)
    folder = _folder_of(archive)
    infos = {info.filename.removeprefix(folder): info for info in archive.infolist()}
    # With `set_crc32_options(False)`, PyTorch gives every member the same stand-in.
    checked = len({info.CRC for info in infos.values() if info.file_size}) > 1

    def member(name: str) -> zips.Member:
        return zips.Member(archive, file, infos[name], checked)

    def read(part: str) -> tuple[Any, list[Omission]]:
        def stored(key: str) -> Storage:
            found = member(f"{part}/{key}")
            return Storage(found.fill, 0, found.size)

        converter = TorchConverter(stored, big_endian, name)
        stream = _Counted(member(f"{part}.pkl").read(), infos[f"{part}.pkl"].compress_size, name)
        content = pickles.read(stream, name)
        _refuse_protocol_0(content.persistents, name)
        tree = converter.convert(content.root)
        keys = [key.removeprefix(f"{part}/") for key in infos if key.startswith(f"{part}/")]
        return tree, converter.omissions(filter(None, keys))

    big_endian = "byteorder" in infos and member("byteorder").read() == b"big"
    tree, left_out = read("data")
    if "constants.pkl" in infos and isinstance(tree, Record):
        constants, more = read("constants")
        left_out += [
            *more,
            Omission("code", "the module's TorchScript, which is never run", "aside"),
        ]
        if constants:  # The code of a frozen or traced module calls them CONSTANTS.c0 and so on.
            named = {f"c{number}": constant for number, constant in enumerate(constants)}
            tree = Record(origin_of(tree), [*tree.items(), (_CONSTANTS, named)])
    own = [info.filename for key, info in infos.items() if _OWN_MEMBERS.fullmatch(key)]
    left_out += zips.unread_members(archive, own)
    start, end = zips.extent(archive, file.stream)
    return OneSave(tree, checked, left_out, start, end)


def _refuse_protocol_0(references: Iterable[pickles.Persistent], name: str) -> None:
    """Refuse pickle protocol 0, which turns each reference to a storage into a tuple's text."""
    if any(
        isinstance(reference.id, str) and reference.id.startswith("('") for reference in references
    ):
        raise UnsupportedError(
            f"{name} was saved with pickle_protocol=0, which PyTorch itself cannot load. Save it "
            "again without that argument."
        )


class _Counted(io.BytesIO):
    """A pickle whose opcodes count against a limit, since a small zip may inflate to very many."""

    def __init__(self, data: bytes, stored: int, name: str) -> None:
        super().__init__(data)
        self._opcodes = 0
        self._stored = stored
        self._name = name

    def count_opcodes(self, count: int) -> None:
        self._opcodes += count
        limits.EXPANDED_OPCODES.check(self._opcodes, self._name, allowance=self._stored)


def _read_pickles(file: FileReader, first: int) -> OneSave:
    """Read the layout from before zip files. Its data is little-endian on every machine."""
    stream = file.stream
    name = printable(file)
    storages = {}
    stream.seek(first)
    # The five are a magic number, a version, facts about the machine, the content, and the keys of
    # the storages in the order in which their data follows.
    *_, content, keys = (pickles.read(stream, name) for _ in range(5))
    _refuse_protocol_0(content.persistents, name)
    ids = (reference.id for reference in content.persistents)
    widths = {str(id[2]): storage_dtype(id[1]).itemsize for id in ids if id[0] == "storage"}
    for key in keys.root:
        require(isinstance(key, str), "the name of a storage")
        start = stream.tell() + 8
        nbytes = int.from_bytes(stream.read(8), "little") * widths[key]
        if start + nbytes > file.size:
            raise EOFError
        storages[key] = Storage(file.read, start, nbytes)
        stream.seek(start + nbytes)
    converter = TorchConverter(storages.__getitem__, False, name)
    tree = converter.convert(content.root)
    return OneSave(tree, False, converter.omissions(storages), first, stream.tell())


FORMAT = Format(name="torch", recognises=_recognises, open_file=_open, hub_file="pytorch_model.bin")
