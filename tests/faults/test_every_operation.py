"""Fail each operation of the store in turn."""

import itertools

import pytest

import jaxckpt
from jaxckpt.stores.local import LocalStore
from tests.faults.failing import FAULTS, Crash, FailingStore, Fault
from tests.faults.scenarios import SCENARIOS
from tests.stores.kinds import in_memory

pytestmark = pytest.mark.usefixtures("small_files")
TRIALS = [
    pytest.param(name, kind, marks=() if kind in ("crash", "ENOSPC") else pytest.mark.system)
    for name in SCENARIOS
    for kind in FAULTS
    if name != "delete" or "short" not in kind
]


@pytest.mark.parametrize(("name", "kind"), TRIALS)
@pytest.mark.parametrize("where", ["memory", pytest.param("local", marks=pytest.mark.system)])
@pytest.mark.system
def test_old_or_new_is_whole_and_the_next_save_clears_up(
    tmp_path, record_property, where, name, kind
):
    scenario, struck, outcomes = SCENARIOS[name], [], set()
    for number in itertools.count():
        root = in_memory() if where == "memory" else LocalStore(tmp_path / str(number))
        scenario.set_up(root)
        fault, succeeded = Fault(kind, number), False
        try:
            scenario.act(FailingStore(root, fault))
            succeeded = True
        except (Crash, KeyboardInterrupt, OSError):
            assert fault.struck
        except jaxckpt.CheckpointError as error:
            assert kind == "unreported short write" and "nothing was committed" in str(error)
        assert not (succeeded and fault.struck and kind == "Ctrl-C"), "Ctrl-C was swallowed"
        outcomes.add(scenario.check(root, succeeded))
        scenario.recover(root)
        if not fault.struck:
            break
        struck.append(fault.struck)
    assert scenario.calls <= set(struck) and len(outcomes) > 1
    record_property("trials", len(struck))
