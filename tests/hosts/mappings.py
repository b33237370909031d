"""What the processes of a job run in `test_mappings`. Each function is one host's program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt import From, PerProcess
from tests.hosts.jobs import MATRIX, assert_holds, mesh, rank, run_programs, spread
from tests.hosts.reading_once import BITS, counting, write
from tests.mapping.tables import assert_same

THEIRS = {f"layers.{n}.up": MATRIX[:, :512] + n for n in range(3)}
TABLE = {"up": From("layers.{l}.up", "l (h k) d -> l d h k", h=8)}
OURS = np.stack([weights.T for weights in THEIRS.values()]).reshape(3, 512, 8, 256)
HEADS = P(None, None, "x")


def run(folder, *names):
    run_programs([globals()[name] for name in names], folder)


def each_host_reads_only_its_own_rows(folder, patch):
    for path in (folder / "own", folder / "flat.safetensors"):
        write(THEIRS, path)
        for spec, read_once in (HEADS, False), (P(), True):
            with counting(patch) as read:
                to = NamedSharding(mesh(), spec)
                restored = jaxckpt.restore(path, mapping=TABLE, to=to, read_once=read_once)
            assert_holds(restored["up"], OURS)
            shares = [nbytes / OURS.nbytes for nbytes in read]
            print(path.name, f"read_once={read_once}", shares)
            assert read_once or shares == pytest.approx([0.5, 0.5], abs=0.01)


def all_hosts_export_in_every_format(folder, _):
    state = {"up": spread(OURS, HEADS), "bits": spread(BITS, P("x")), "host": np.arange(3)}
    expected = THEIRS | {"bits": BITS, "host": state["host"]}
    for name, format in ("own", None), ("a.safetensors", None), ("orbax", "orbax"):
        save = jaxckpt.save_async if format is None else jaxckpt.save
        save(state, folder / name, format=format, mapping=TABLE)
        assert_same(jaxckpt.restore(folder / name, to="numpy"), expected)


def flipped_copies_on_different_hosts_are_read_and_written_once(folder, _):
    theirs = {"w": MATRIX[:4, :6]}
    table = {"w": From("w", "a b -> g b a", g=8, flip="b")}
    write(theirs, folder / "in")
    state = jaxckpt.restore(folder / "in", mapping=table, to=NamedSharding(mesh(), P("x")))
    assert_holds(state["w"], np.stack([theirs["w"].T[::-1]] * 8))
    jaxckpt.save(state, folder / "out", mapping=table)
    assert_same(jaxckpt.restore(folder / "out", to="numpy"), theirs)


def a_cast_keeps_shards_and_values_by_process(folder, _):
    state = {"own": PerProcess(np.float32([rank()])), "up": spread(OURS % 100, HEADS)}
    halves = (OURS % 100).astype(jnp.bfloat16)
    for name, save in ("now", jaxckpt.save), ("later", jaxckpt.save_async):
        save(state, folder / name, dtype=jnp.bfloat16)
        restored = jaxckpt.restore(folder / name)
        assert restored["up"].sharding == state["up"].sharding
        assert_holds(restored["up"], halves)
        assert_same({"own": restored["own"].value}, {"own": np.array([rank()], jnp.bfloat16)})
    for name, format in ("a.safetensors", None), ("orbax", "orbax"):
        jaxckpt.save({"up": state["up"]}, folder / name, format=format, dtype=jnp.bfloat16)
        assert_same(jaxckpt.restore(folder / name, to="numpy"), {"up": halves})


def what_does_not_fit_stops_all(folder, _):
    head = MATRIX[:8, :8].T.copy()
    head[-1, -1] += 1
    state = {"embed": spread(MATRIX[:8, :8], P("x")), "head": spread(head, P("x"))}
    for text, table in (
        ("other values than embed", {"embed": "w", "head": From("w", "v d -> d v")}),
        ("copies along g differ in head", {"head": From("w", "d -> g d", g=8)}),
        ("matches nothing", {"nowhere": "w"}),
    ):
        with pytest.raises(jaxckpt.MismatchError, match=text):
            jaxckpt.save(state, folder / "out", mapping=table)
    with pytest.raises(jaxckpt.UnsupportedError, match=r"own +is a PerProcess"):
        jaxckpt.save({"own": PerProcess(1), "w": jax.numpy.ones(2)}, folder, mapping={"w": "v"})
    assert not folder.exists()
