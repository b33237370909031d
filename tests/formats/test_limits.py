"""A small file that asks for much is refused before it gets it."""

import io
import itertools
import json
import pickle
import zipfile

import h5py
import numpy as np
import pytest

import jaxckpt
from tests import processes


def npy_header(shape):
    buffer = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer, fields)
    return buffer.getvalue()


def huge_npy(path):
    path.write_bytes(npy_header((1 << 50,)))


def npz_of_zeros(path, declared=200 << 20):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("w.npy", "w") as member,
    ):
        member.write(npy_header((declared,)))
        member.writelines([bytes(1 << 20)] * 300)


def npz_with_a_long_tail(path):
    npz_of_zeros(path, declared=1)


def wide_safetensors(path):
    header = b'{"w":[' + b"[]," * 5_000_000 + b"[]]}"
    path.write_bytes(len(header).to_bytes(8, "little") + header)


def long_index(path):
    path.mkdir()
    with open(path / "model.safetensors.index.json", "wb") as file:
        file.truncate(1 << 31)


def deep_flax(path):
    path.write_bytes(b"\x81\xa1a" * 100_000 + b"\xc0")


def wide_flax(path):
    path.write_bytes(b"\x81\xa1a\xdd" + (1 << 24).to_bytes(4, "big") + b"\x80" * (1 << 24))


def unwritten_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("w", (1 << 36,), "u1", chunks=(1 << 20,))


def unwritten_hdf5_strings(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("w", (1 << 30,), h5py.string_dtype(), chunks=(1 << 10,))


def doubling_hdf5(path):
    with h5py.File(path, "w") as file:
        groups = [file.create_group(str(level)) for level in range(60)]
        for group, below in itertools.pairwise(groups):
            group.update(left=below, right=below)


def torch_file(path, data):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/data.pkl", data)
        archive.writestr("model/version", "3\n")


def doubling_torch(path):
    tree = []
    for _ in range(60):
        tree = [tree, tree]
    torch_file(path, pickle.dumps(tree, 2))


def repeated_torch_key(path):
    key = tuple(range(1000))
    torch_file(path, pickle.dumps([{key: n} for n in range(1100)], 2))


def long_torch(path):
    torch_file(path, b"\x80\x02" + b"N" * 50_000_000 + b".")


def huge_orbax(path):
    (path / "w").mkdir(parents=True)
    leaf = {
        "key_metadata": [{"key": "w", "key_type": 2}],
        "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
    }
    (path / "_METADATA").write_text(json.dumps({"tree_metadata": {"('w',)": leaf}}))
    array = {"shape": [1 << 36], "chunks": [1 << 20], "dtype": "|u1", "order": "C"}
    array |= {"zarr_format": 2, "compressor": None, "fill_value": 0, "filters": None}
    (path / "w/.zarray").write_text(json.dumps(array))


GREEDY = {
    huge_npy: "DECLARED_BYTES",
    npz_of_zeros: "EXPANDED_BYTES",
    npz_with_a_long_tail: "EXPANDED_BYTES",
    wide_safetensors: "LISTING_ITEMS",
    long_index: "LISTING_BYTES",
    deep_flax: "NESTING",
    wide_flax: "NODES",
    unwritten_hdf5: "EXPANDED_BYTES",
    unwritten_hdf5_strings: "EXPANDED_BYTES",
    doubling_hdf5: "NODES",
    doubling_torch: "NODES",
    repeated_torch_key: "NODES",
    long_torch: "EXPANDED_OPCODES",
    huge_orbax: "EXPANDED_BYTES",
}

CAPPED = """
    import json, resource, sys, time
    import jaxckpt, orbax.checkpoint

    with open("/proc/self/status") as status:
        used = next(int(line.split()[1]) for line in status if line.startswith("VmData"))
    resource.setrlimit(resource.RLIMIT_DATA, (used * 1024 + 10**9,) * 2)
    for path in sys.argv[1:]:
        started = time.process_time()
        try:
            jaxckpt.restore(path, to="numpy")
        except jaxckpt.UnsupportedError as error:
            print(json.dumps([time.process_time() - started, str(error)]))
"""


@pytest.mark.system
def test_each_refusal_names_its_limit_and_comes_under_a_memory_cap(tmp_path):
    for write in GREEDY:
        write(tmp_path / write.__name__)
    printed = processes.run(CAPPED, *(tmp_path / write.__name__ for write in GREEDY))
    for (write, limit), line in zip(GREEDY.items(), printed.splitlines(), strict=True):
        seconds, message = json.loads(line)
        print(f"{write.__name__}: refused after {seconds:.2f} s")
        assert f"JAXCKPT_MAX_{limit} higher" in message


def test_a_limit_can_be_changed_and_a_file_past_it_can_still_be_listed(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "zeros.npz", w=np.zeros(1 << 20))
    monkeypatch.setenv("JAXCKPT_MAX_EXPANDED_BYTES", "1000")
    assert jaxckpt.inspect(tmp_path / "zeros.npz").nbytes == 8 << 20
    with pytest.raises(jaxckpt.UnsupportedError, match="JAXCKPT_MAX_EXPANDED_BYTES"):
        jaxckpt.restore(tmp_path / "zeros.npz")
    monkeypatch.setenv("JAXCKPT_MAX_EXPANDED_BYTES", "1e7")
    assert jaxckpt.restore(tmp_path / "zeros.npz")["w"].shape == (1 << 20,)
