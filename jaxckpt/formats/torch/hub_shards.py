"""The safetensors files that the ranks of `torch.distributed.checkpoint` write for Hugging Face.

A file's header gives the offset of each of its tensors within the whole one. Nothing gives the
shape of the whole, or the number of ranks. So a file by itself looks like a smaller model.
"""

import contextlib
import itertools
import re

from jaxckpt.containers.folders import unread_entries
from jaxckpt.containers.json_files import parse_json
from jaxckpt.errors import CorruptError, UnsupportedError
from jaxckpt.formats import safetensors
from jaxckpt.formats.conventions import weight_index
from jaxckpt.formats.conventions.hub_folders import known_as, model_of
from jaxckpt.formats.torch import four_bits, shards
from jaxckpt.sources.lazy import Lazy, TreeSource, unreadable
from jaxckpt.sources.omissions import Omission
from jaxckpt.sources.parser_errors import declared, parsing
from jaxckpt.stores.base import FileReader, Store
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable, size
from jaxckpt.tree.encoding import naturals, require
from jaxckpt.tree.outline import Region

_OF_A_RANK = re.compile(
    r"shard-(?P<rank>\d{5})-model-(?P<part>\d{5})-of-(?P<parts>\d{5})\.safetensors"
)
_MODEL = "model.safetensors"
_MOST_ABSENT = 1000


def open_file(file: FileReader) -> TreeSource:
    """Open a safetensors file, or such a section of a `.distcp` file."""
    assert safetensors.FORMAT.open_file is not None
    return safetensors.FORMAT.open_file(file)


def _has_offsets(source: TreeSource) -> bool:
    # A tree that jaxckpt has joined and exported may carry its origin's metadata along.
    if source.facts.records_ties:
        return False
    metadata = source.facts.metadata
    return isinstance(metadata, dict) and isinstance(metadata.get(safetensors.RANK_OFFSETS), str)


def shards_in(source: TreeSource) -> dict[str, tuple[Region, Lazy]]:
    """Return each tensor of one file, with its place in the whole. Call it while `parsing`."""
    offsets = parse_json(
        source.facts.metadata[safetensors.RANK_OFFSETS].encode(), source.facts.locations[0]
    )
    tensors = {}
    for number, path in sorted(source.outline.array_paths().items()):
        name = str(path[0])
        array = source.arrays[number]
        corner = (0,) * len(array.spec.shape)
        if name in offsets:
            corner = naturals(offsets[name]["saved_offsets"])
        if name in offsets and array.spec.dtype == four_bits.DTYPE:
            corner = (*corner[:-1], 2 * corner[-1])
        tensors[name] = shards.region_at(corner, array.spec.shape), array
    return tensors


def open_folder(folder: Folder) -> TreeSource | None:
    """Open the files of all ranks as one flat dict, unless they have been consolidated."""
    names = sorted(filter(_OF_A_RANK.fullmatch, folder.entries))
    weights = (name for name in folder.entries if name.endswith(".safetensors"))
    if not names or _MODEL in map(model_of, weights):
        return None
    with parsing(folder), contextlib.ExitStack() as stack:
        parts: dict[str, TreeSource] = {}
        for name in names:
            parts[name] = TreeSource.holding(folder.store.open(name), open_file)
            stack.push(parts[name])
        if not any(map(_has_offsets, parts.values())):
            return None
        if len({name.partition("-model")[0] for name in names}) == 1:
            raise _only_one_rank(folder, names[0])
        by_name: dict[str, list[tuple[Region, Lazy]]] = {}
        last_files: dict[str, str] = {}
        for file_name, part in parts.items():
            for name, shard in shards_in(part).items():
                by_name.setdefault(name, []).append(shard)
                last_files[name] = file_name
        tree = {
            name: _tensor(f"{name} in {folder}", its_shards) for name, its_shards in by_name.items()
        }
        absent = _absent_files(names)
        most_shards = max(map(len, by_name.values()), default=0)
        for name, its_shards in by_name.items():
            # A lost shard at a tensor's end leaves no gap, and only makes the tensor shorter.
            lost = _later_file(last_files[name], absent) if len(its_shards) < most_shards else None
            if lost is not None and tree[name].problem is None:
                tree[name] = unreadable(f"may lack a shard, since {lost} is not there")
        metadata = parts[names[0]].facts.metadata
        reason = "a file that is not there: its rank had nothing for it, or it is lost"
        left_out = [Omission(name, reason) for name in absent]
        left_out += unread_entries(folder, names, known_as=lambda name: known_as(name, [_MODEL]))
        source = TreeSource(
            "safetensors",
            folder,
            tree,
            stored=sum(part.stored or 0 for part in parts.values()),
            metadata={
                key: value for key, value in metadata.items() if key != safetensors.RANK_OFFSETS
            },
            left_out=left_out,
            separator=".",
            is_unordered=True,
            outputs_first=True,
        )
        locations = [str(folder), *(part.facts.locations[0] for part in parts.values())]
        files = [file for part in parts.values() for file in part.files]
        return source.with_facts(locations=locations).owning(stack, files)


def _tensor(subject: str, its_shards: list[tuple[Region, Lazy]]) -> Lazy:
    problem = next((array.problem for _, array in its_shards if array.problem), None)
    if problem:
        return unreadable(problem)
    dtype = its_shards[0][1].spec.dtype
    require(all(array.spec.dtype == dtype for _, array in its_shards), "a shard's dtype")
    axes = zip(*(region for region, _ in its_shards), strict=True)
    spec = declared([max(stop for _, stop in spans) for spans in axes], dtype, subject)
    regions = [region for region, array in its_shards if array.spec.nbytes]
    arrays = dict(its_shards)
    return shards.joined(spec, regions, lambda wanted: [arrays[region] for region in wanted])


def _absent_files(names: list[str]) -> list[str]:
    """Return the gaps among the files. A rank that has no tensor for a file does not write it."""
    matches = [match for match in map(_OF_A_RANK.fullmatch, names) if match]
    ranks, parts = (max(int(match[key]) for match in matches) for key in ("rank", "parts"))
    expected = (
        f"shard-{rank:05}-model-{part:05}-of-{parts:05}.safetensors"
        for rank, part in itertools.product(range(1, ranks + 1), range(1, parts + 1))
    )
    absent = itertools.filterfalse(set(names).__contains__, expected)
    return list(itertools.islice(absent, _MOST_ABSENT))


def _later_file(name: str, others: list[str]) -> str | None:
    """Return the first of some files that is a later rank's, for the same part of the model."""
    part = name.partition("-model")[2]
    return next((other for other in others if other > name and other.endswith(part)), None)


def _only_one_rank(folder: Folder, name: str) -> UnsupportedError:
    prefix = name.partition("model")[0]
    return UnsupportedError(
        f"{printable(folder)} has the files of only one rank of a torch.distributed.checkpoint, "
        "so any tensor may be only a part of itself. Copy the files of the other ranks too. If "
        f"one process has saved it all, take {prefix!r} off a file's name, and give that file."
    )


def refuse_part(source: TreeSource, file: FileReader) -> None:
    """Refuse a file that is opened by itself, if it is known to hold only parts of tensors."""
    if not _has_offsets(source):
        return
    if _OF_A_RANK.fullmatch(file.name):
        raise UnsupportedError(
            f"{printable(file)} is one rank's file of a torch.distributed.checkpoint, and may hold "
            f"only a part of each tensor. Give its folder, {printable(file.folder)}."
        )
    with parsing(file):
        found = shards_in(source)
    cut = [name for name, (region, _) in found.items() if any(start for start, _ in region)]
    if cut:
        raise UnsupportedError(
            f"{printable(file)} holds only one rank's part of {printable(cut[0])}. Give the folder "
            "that has the files of all ranks, under the names that PyTorch gave them. If it wrote "
            "no others, the ranks have overwritten each other: save with save_distributed=True."
        )


def holds_shards(folder: Folder, name: str) -> bool:
    """Tell whether an entry is the folder from which PyTorch has consolidated the model."""
    files = folder.child(name).entries if name == "sharded" else {}
    return bool(files) and all(map(_OF_A_RANK.fullmatch, files))


def index_beside(source: TreeSource, file: FileReader) -> Store | None:
    """Return the index of the model of which a file with offsets is a part, if there is one."""
    if not _has_offsets(source) or model_of(file.name) != _MODEL or file.name == _MODEL:
        return None
    index = file.folder.child(_MODEL + weight_index.SUFFIX)
    return index if index.kind() == "file" else None


def refuse_overwritten(source: TreeSource, index: Store) -> None:
    """Refuse the model of an index if its files hold less than all ranks together have written.

    Without `save_distributed=True`, each rank writes its shards under the same names as the others.
    """
    if not _has_offsets(source):
        return
    total = weight_index.read_index(index)[1].get("total_size")
    if type(total) is int and source.outline.nbytes < total:
        raise CorruptError(
            f"{printable(index)} lists {size(total)} of tensors, and its files hold "
            f"{size(source.outline.nbytes)}: the ranks of a torch.distributed.checkpoint have "
            "overwritten each other's shards. Save it again with save_distributed=True. If you "
            'have made the files smaller yourself, correct "total_size" in the index.'
        )
