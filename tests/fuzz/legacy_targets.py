"""What is fuzzed in the pickle reader and the legacy layer. Only our own errors may come out."""

import contextlib
import gzip
import io
import pickle
import random
import tarfile
import zipfile
from pathlib import Path

import numpy as np

from jaxckpt import CheckpointError, legacy, pickles
from jaxckpt.api.detection import format_of
from jaxckpt.stores import open_file

DATA = Path(__file__).parents[1] / "legacy" / "data"


def plain_pickles():
    """Return small pickles that use every protocol and every kind of array."""
    cycle = [{"set": {1}, "frozen": frozenset("a"), (1, 2.5): bytearray(b"ab"), "big": 1 << 70}]
    cycle.append(cycle)
    dtypes = ["f4", ">i2", "U2", "M8[s]", object, [("a", "f4", (2,))]]
    tree = [cycle, np.float32(1), np.ones((2, 3), order="F"), *(np.zeros(2, d) for d in dtypes)]
    return [pickle.dumps(tree, protocol) for protocol in range(6)]


def files(largest):
    """Return the content of each test file up to a size, and of some more wrappers."""
    paths = sorted(path for path in DATA.rglob("*") if path.is_file())
    skipped = (".json", ".py", ".md", ".pbtxt")
    found = [p.read_bytes() for p in paths if p.suffix not in skipped and "expected" not in p.name]
    inner = plain_pickles()[2]
    found += [*plain_pickles(), gzip.compress(inner, mtime=0), zipped(inner), tarred(inner)]
    found.append(pickle.dumps([inner, gzip.compress(inner, mtime=0), np.ma.array([1], mask=True)]))
    return [data for data in found if len(data) <= largest]


def zipped(data, name="pkl"):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def tarred(data, name="_pkl"):
    file, info = io.BytesIO(), tarfile.TarInfo(name)
    info.size = len(data)
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def read_pickle(data):
    """Read, decode and write pickles, and return whether they were accepted.

    What was written must read again.
    """
    written = io.BytesIO()
    try:
        for one in pickles.read_all(io.BytesIO(data)):
            for node in pickles.walk(one.root):
                for view in (pickles.as_dict, pickles.as_list, pickles.as_text, pickles.to_scalar):
                    view(node)
            pickles.write(one, written)
    except CheckpointError:
        return False
    list(pickles.read_all(io.BytesIO(written.getvalue())))
    return True


def load_file(data, folder):
    """Open a file in every way. Return whether it gave a model."""
    path = Path(folder) / "model"
    path.write_bytes(data)
    with contextlib.suppress(CheckpointError), open_file(path) as file:
        format_of(file)
    for device in ("cpu", "gpu"):
        with contextlib.suppress(CheckpointError):
            legacy.rewrite(path, path.with_name("rewritten"), device=device)
    try:
        model = legacy.load(path)
    except CheckpointError:
        return False
    return bool(repr(model) and model._repr_html_())


def damaged(data, seed):
    """Return bytes with a few of them flipped, removed, repeated or cut off."""
    chance, data = random.Random(seed), bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at, length = chance.randrange(len(data) or 1), chance.choice([1, 1, 1, 2, 8, 64])
        piece = data[at : at + length]
        data[at : at + length] = chance.choice([b"", piece * 2, chance.randbytes(len(piece))])
    return bytes(data[: chance.randrange(len(data) + 1)] if chance.random() < 0.1 else data)


def miswired(data, seed):
    """Return a sound pickle in which some references lead to the wrong object.

    Damaged bytes seldom get past the reader, so this is what reaches the adapters.
    """
    chance, one = random.Random(seed), pickles.read(io.BytesIO(data))
    nodes = list(pickles.walk(one.root))
    holders = [node for node in nodes if type(node) in (list, dict) and node]
    if not holders:
        return data
    atoms = [None, True, -1, 1 << 70, float("nan"), "", "\ud800", b"x", (), [], {}, [[]], (None,)]
    for holder in chance.choices(holders, k=1 + len(holders) // chance.choice([3, 30, 300])):
        key = chance.choice(list(holder) if type(holder) is dict else range(len(holder)))
        holder[key] = chance.choice(chance.choice([nodes, atoms]))
    file = io.BytesIO()
    pickles.write(one, file)
    return file.getvalue()
