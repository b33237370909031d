"""An incremental save holds no byte of a leaf that it lacks, however long its chain."""

import msgpack
import numpy as np
import pytest
from xxhash import xxh3_128_digest

import jaxckpt
from tests.trees import assert_identical

BODY = np.arange(10_000, dtype="f4")
SECRET = np.frombuffer(b"SECRET!!" * 4, "u1")


def holds_secret(folder):
    return any(b"SECRET" in file.read_bytes() for file in folder.iterdir())


def is_linked(folder):
    return any(file.stat().st_nlink > 1 for file in folder.iterdir())


def save_chain(folder, *states):
    """Save each state on the one before, and return the last one's folder."""
    for step, state in enumerate(states):
        jaxckpt.save(
            state, path := folder / str(step), base=folder / str(step - 1) if step else None
        )
    assert_identical(jaxckpt.restore(path), state)
    return path


@pytest.mark.parametrize("changes", range(3))
@pytest.mark.parametrize("rest", [{}, {"head": SECRET[:2]}], ids=["dropped", "cut short"])
def test_a_leaf_that_is_dropped_leaves_no_value_that_it_ever_had(tmp_path, changes, rest):
    states = [{"body": BODY, "head": SECRET + step} for step in range(1 + changes)]
    assert not holds_secret(save_chain(tmp_path, *states, {"body": BODY} | rest))


def test_files_go_on_being_linked_while_their_leaves_only_change(tmp_path):
    states = [{"body": BODY, "head": SECRET + step} for step in range(4)]
    states[1]["passing"], states[2]["other"] = np.ones(3), np.zeros(4)
    last = save_chain(tmp_path, *states)
    assert max(file.stat().st_nlink for file in last.iterdir()) == 4


def test_values_of_a_process_count_as_leaves_too(tmp_path):
    states = [{"body": BODY, "own": jaxckpt.PerProcess(SECRET + step)} for step in range(2)]
    for step, state in enumerate([*states, {"body": BODY}]):
        jaxckpt.save(state, tmp_path / str(step), base=tmp_path / str(step - 1) if step else None)
    assert is_linked(tmp_path / "1") and not holds_secret(tmp_path / "2")


def test_a_linked_file_of_which_the_base_tells_nothing_is_written_anew(tmp_path):
    base = save_chain(tmp_path, *({"body": BODY, "head": SECRET + step} for step in range(2)))
    envelope = msgpack.unpackb((base / "manifest.msgpack").read_bytes())
    fields = msgpack.unpackb(envelope["body"])
    fields.pop("leftovers", None)
    body = msgpack.packb(fields)
    envelope |= {"body": body, "checksum": xxh3_128_digest(body, seed=1)}
    (base / "manifest.msgpack").write_bytes(msgpack.packb(envelope))
    jaxckpt.save({"body": BODY}, tmp_path / "part", base=base)
    assert holds_secret(base) and not holds_secret(tmp_path / "part")


def test_what_trim_had_to_keep_is_not_passed_on(tmp_path):
    with jaxckpt.Run(tmp_path / "run", incremental=True) as run:
        for step in range(2):
            run.save(step, {"body": BODY, "head": SECRET})
        with pytest.warns(jaxckpt.CheckpointWarning, match="remain in files"):
            run.trim(0, "body")
    jaxckpt.save({"body": BODY}, tmp_path / "part", base=run.path(0))
    assert not holds_secret(tmp_path / "part")
