"""Small files that ask for a great deal."""

import bz2
import gzip
import io
import lzma
import pickle
import struct
import subprocess
import sys

import h5py
import numpy as np
import pytest

from jaxckpt import CheckpointError, UnsupportedError, legacy
from tests.fuzz.legacy_targets import zipped

ARRAY = pickle.dumps(np.ones(2), 2)[2:-1]
HUGE = b"\x80\x04\x8e" + struct.pack("<Q", 1 << 40)


def inflating(start, filler, compress=gzip.compress):
    """Return a stream of 4 GB, made of members that are each compressed once."""
    return compress(start) + compress(filler * ((1 << 20) // len(filler))) * 4096


def npy_header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


def unwritten_dataset():
    file = io.BytesIO()
    with h5py.File(file, "w") as root:
        root.create_dataset("w", (1 << 33,), "f4", chunks=(1024,))
    return file.getvalue()


def nested_wrappers():
    data = pickle.dumps(np.ones(2))
    for _ in range(100):
        data = gzip.compress(data)
    return data


def nested_dtype():
    start = b"cnumpy\ndtype\nU\x02V8\x85R(K\x03U\x01|"
    dtype = start * 5000 + b"N" + b"K\x01\x85\x86NNK\x08K\x01K\x00tb" * 5000
    return b"\x80\x02cnumpy.core.numeric\n_frombuffer\n(U\x00" + dtype + b")U\x01CtR."


def arrays_over_one_buffer():
    data = b"T" + struct.pack("<I", 1 << 20) + bytes(1 << 20)
    dtype = pickle.dumps(np.dtype(">f4"), 2)[2:-1]
    call = (
        b"cnumpy.core.numeric\n_frombuffer\nq\xf0("
        + data
        + dtype
        + b"J\x00\x00\x04\x00\x85U\x01Ctq\xf1R"
    )
    return b"\x80\x02(" + call + b"h\xf0h\xf1R" * 10_000 + b"l."


def objects_over_one_state():
    state = pickle.dumps({str(i): [] for i in range(10_000)}, 1)[:-1] + b"r\xff\xff\xff\x000"
    return (
        b"\x80\x02" + state + b"cm\nC\nq\x000(" + b"h\x00)\x81j\xff\xff\xff\x00b" * 10_000 + b"l."
    )


GREEDY_FILES = {
    "string of a terabyte": (lambda: HUGE, "cut short"),
    "npy of a petabyte": (lambda: npy_header((1 << 48,)), "JAXCKPT_MAX_DECLARED_BYTES"),
    "npz of 100 GB": (lambda: zipped(npy_header((25 << 30,)), "w.npy"), "cut short"),
    "unwritten dataset": (unwritten_dataset, "JAXCKPT_MAX_EXPANDED_BYTES"),
    "zeros in gzip": (lambda: inflating(HUGE, b"\0"), "JAXCKPT_MAX_EXPANDED_BYTES"),
    "zeros in bz2": (lambda: inflating(HUGE, b"\0", bz2.compress), "JAXCKPT_MAX_EXPANDED_BYTES"),
    "zeros in xz": (lambda: inflating(HUGE, b"\0", lzma.compress), "JAXCKPT_MAX_EXPANDED_BYTES"),
    "compressed line": (lambda: inflating(b"(lp0\nV", b"a"), "JAXCKPT_MAX_EXPANDED_BYTES"),
    "compressed opcodes": (lambda: inflating(b"\x80\x02", b"]"), "JAXCKPT_MAX_EXPANDED_OPCODES"),
    "compressed sets": (lambda: inflating(b"\x80\x04", b"\x8f"), "JAXCKPT_MAX_EXPANDED_OPCODES"),
    "compressed pickles": (lambda: inflating(b"\x80\x02", b"N."), "JAXCKPT_MAX_EXPANDED_OPCODES"),
    "nested wrappers": (nested_wrappers, "JAXCKPT_MAX_WRAPPERS"),
    "nested dtype": (nested_dtype, "JAXCKPT_MAX_NESTING"),
    "doubling key": (lambda: b"\x80\x02})" + b"2\x86" * 100 + b"Ns.", "impossible key"),
    "arrays over one buffer": (arrays_over_one_buffer, "JAXCKPT_MAX_EXPANDED_BYTES"),
    "objects over one state": (objects_over_one_state, "JAXCKPT_MAX_NODES"),
}

CAPPED = """
import resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
from jaxckpt import CheckpointError, legacy
for path in sys.argv[1:]:
    start = time.process_time()
    try:
        legacy.load(path)
    except CheckpointError as error:
        print(f"{time.process_time() - start:.2f} s", error)
"""


@pytest.mark.parametrize("name", GREEDY_FILES)
@pytest.mark.sampled(4)
def test_greedy_file_is_refused(written, monkeypatch, name):
    monkeypatch.setenv("JAXCKPT_MAX_EXPANDED_BYTES", "1e7")
    monkeypatch.setenv("JAXCKPT_MAX_EXPANDED_OPCODES", "1000")
    make, message = GREEDY_FILES[name]
    with pytest.raises(CheckpointError, match=message):
        legacy.load(written(make()))


@pytest.mark.system
def test_default_limits_refuse_within_a_gigabyte_of_memory(written, monkeypatch):
    """With `pytest -s`, this prints the processor time of each refusal."""
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    files = [written(make(), name) for name, (make, _) in GREEDY_FILES.items()]
    result = subprocess.run([sys.executable, "-c", CAPPED, *files], capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    for line, (_, message) in zip(result.stdout.splitlines(), GREEDY_FILES.values(), strict=True):
        assert message in line


def test_list_that_doubles_a_hundred_times_holds_one_array(written):
    model = legacy.load(written(b"\x80\x02" + ARRAY + b"2\x86" * 100 + b"."))
    assert len(model.report) == 1


def test_limit_can_be_raised_and_must_be_a_number(written, monkeypatch):
    file = written(gzip.compress(pickle.dumps(np.zeros(1_000_000))))
    monkeypatch.setenv("JAXCKPT_MAX_EXPANDED_BYTES", "1000")
    with pytest.raises(UnsupportedError, match="JAXCKPT_MAX_EXPANDED_BYTES"):
        legacy.load(file)
    monkeypatch.setenv("JAXCKPT_MAX_EXPANDED_BYTES", "1e7")
    assert legacy.load(file).params.shape == (1_000_000,)
    monkeypatch.setenv("JAXCKPT_MAX_EXPANDED_BYTES", "plenty")
    with pytest.raises(UnsupportedError, match="must be a number"):
        legacy.load(file)
