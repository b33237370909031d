"""How many requests a bucket gets, how many of them wait for one another, and under load."""

import itertools
import random
import threading

import jax
import numpy as np
import pytest

import jaxckpt
from benchmarks.distant_server import DistantServer, Link, settings
from jaxckpt.cli import main as command
from jaxckpt.stores import open_store, remote, window
from jaxckpt.stores.window import Window
from tests.stores import servers
from tests.stores.kinds import use_variables
from tests.trees import assert_identical

RUN, STEPS = "s3://bucket/run", 30
STATE = {"w": np.ones(4)}


@pytest.fixture
def server(monkeypatch):
    with DistantServer(Link(0, 1e12, 1e12)) as server:
        port = server.server_port
        use_variables(monkeypatch, settings(port) | servers.google_variables(port))
        yield server


@pytest.fixture
def run(server):
    with jaxckpt.Run(RUN, keep_best=("loss", "min", STEPS)) as run:
        for step in range(STEPS):
            run.save(step, STATE, metrics={"loss": abs(step - 7)})
        run.wait()
        server.log.clear()
        yield run


def most_at_once(server, verb, wanted):
    """Hold each request of a kind until `wanted` are under way. Return what tells if they were."""
    came, met, answer = itertools.count(1), threading.Event(), server.answer

    def held(kind, key, *rest):
        if kind == verb and key and "/.history/" not in key:
            if next(came) == wanted and not gave_up:
                met.set()
            if not gave_up and not met.wait(20):
                gave_up.append(True)
        return answer(kind, key, *rest)

    gave_up, server.answer = [], held
    return met.is_set


def test_ls_makes_one_request_for_each_step_and_all_at_once(server, run, capsys):
    were_together = most_at_once(server, "GET", STEPS)
    command(["ls", RUN])
    assert were_together() and len(server.log) <= STEPS + 5
    assert "29" in capsys.readouterr().out


def test_a_step_that_has_been_read_is_not_read_again_until_it_changes(server, run):
    assert run.best == 7
    server.log.clear()
    assert run.best == 7 and len(server.log) == 3  # Two list the steps, and one the journal.
    jaxckpt.save(STATE, f"{RUN}/3", metadata={"metrics": {"loss": -1}})
    assert run.best == 3
    server.answer("PUT", "run/3/manifest.msgpack", {}, Blank(), b"damaged")
    assert run.best == 7 and 3 not in run.steps


class Blank(dict):
    def __missing__(self, key):
        return None


def test_rewinding_looks_only_at_the_last_steps(server, run):
    def note(verb, key, *rest):
        keys.append(key or "")
        return answer(verb, key, *rest)

    keys, answer, server.answer = [], server.answer, note
    run.rewind(STEPS - 2)
    assert {key.split("/")[1] for key in keys if key} == {".history", "28", "29"}
    assert len(server.log) < 35 and run.steps == list(range(STEPS - 1))


@pytest.mark.parametrize("limit", [3, 4, 100])
def test_a_listing_of_many_folders_has_only_whole_ones(server, monkeypatch, limit):
    monkeypatch.setattr(remote, "_LISTED_AHEAD", limit)
    for key in ("a/1", "a/deep/2", "b/1", "b/2", "b/3", "file"):
        server.answer("PUT", f"run/{key}", {}, Blank(), b"x")
    store = open_store(RUN)
    expected = {name: store.child(name).list() for name in "ab"[: 1 + (limit == 100)]}
    assert store.list_subfolders() == expected


def test_gcs_deletes_in_parallel_also_after_a_refusal(server):
    names = [str(n) for n in range(40)]
    for name in names:
        server.answer("PUT", f"run/{name}", {}, Blank(), b"x")
    refusals = iter([429])
    server.refuse = lambda *_: next(refusals, None)
    were_together = most_at_once(server, "DELETE", 30)
    open_store("gs://bucket/run").delete(names)
    assert were_together() and not server.objects


@pytest.mark.parametrize("name", ["own", "flat.safetensors"])
@pytest.mark.system
def test_one_large_array_moves_in_many_requests_at_once(server, name):
    state = {"w": np.random.default_rng(0).integers(256, size=96 << 20, dtype="u1")}
    were_together = most_at_once(server, "PUT", 10)
    jaxckpt.save(state, f"s3://bucket/{name}")
    assert were_together()
    server.link, server.log = Link(0.2, 1e12, 1e12), []
    assert_identical(jaxckpt.restore(f"s3://bucket/{name}", to="numpy"), state)
    assert len(server.log) > 40 and server.in_series() < len(server.log) / 2


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.system
def test_a_bucket_that_turns_load_away_gets_less_and_loses_nothing(server, status):
    rng = np.random.default_rng(status)
    old, new = ([jax.device_put(rng.random(1 << 20, "f4")) for _ in range(12)] for _ in range(2))
    chance, refused = random.Random(0), []

    def refuse(verb, others):
        if others >= 6 or chance.random() < 0.05:
            refused.append(verb)
            return status
        return None

    server.link, server.refuse = Link(0.02, 1e12, 1e12), refuse
    for state in (old, new):
        jaxckpt.save(state, "s3://bucket/a")
        assert_identical(jaxckpt.restore("s3://bucket/a"), state)
    assert {"PUT", "GET"} <= set(refused)
    assert open_store("s3://bucket/a")._bucket.downloads.size < 64 << 20
    assert len({key.split("-")[2] for key in server.objects if key.endswith(".data")}) == 1


def test_a_window_widens_to_its_limit_and_halves_once_for_one_crowd():
    link = Window(64 << 20, 256 << 20)
    for _ in range(9):
        with link.hold(8 << 20):
            pass
    assert link.size == 256 << 20
    with pytest.raises(ConnectionError), link.hold(1), link.hold(1):
        raise ConnectionError
    assert link.size == 128 << 20
    with link.hold(8 << 20):
        pass
    assert 128 << 20 < link.size < 130 << 20


def test_a_window_halves_after_a_slow_transfer(monkeypatch):
    monkeypatch.setattr(window, "_SLOW", -1)
    with (link := Window(64 << 20, 256 << 20)).hold(1):
        pass
    assert link.size == 32 << 20


def test_a_full_window_keeps_a_transfer_waiting():
    link, entered = Window(10, 10), threading.Event()

    def third():
        with link.hold(5):
            entered.set()

    with link.hold(5), link.hold(5):
        (thread := threading.Thread(target=third)).start()
        assert not entered.wait(0.1)
    thread.join()
    assert entered.is_set()
