"""What `verify` advises does read the sound leaves, and all of them."""

import numpy as np
import pytest

import jaxckpt
from tests.trees import assert_identical


def doomed():
    return np.full(16, 0xA7, "u1")


def advice_after_damage(path):
    """Change the bytes of each `doomed` array, and return the error of `verify`."""
    for file in path.rglob("*.data"):
        file.write_bytes(file.read_bytes().replace(doomed().tobytes(), bytes(16)))
    with pytest.raises(jaxckpt.CorruptError) as caught:
        jaxckpt.verify(path)
    return caught.value


def test_no_other_leaves_are_offered_where_none_remain(tmp_path):
    jaxckpt.save({"a": doomed(), "b": [doomed()]}, tmp_path)
    error = advice_after_damage(tmp_path)
    assert "No leaf is sound" in str(error) and "other leaves" not in str(error)
    assert not error.arguments


def test_a_leaf_that_is_tied_to_a_damaged_one_is_left_out_too(tmp_path):
    jaxckpt.save({"embed": (tied := doomed()), "head": tied, "step": 7}, tmp_path)
    assert jaxckpt.restore(tmp_path, **advice_after_damage(tmp_path).arguments) == {"step": 7}


@pytest.mark.parametrize("is_scattered", [False, True])
def test_the_advice_covers_any_number_of_damaged_leaves(tmp_path, is_scattered):
    sound = {f"s{n}": np.full(2, n) for n in range(30)}
    hurt = {f"h{n}": doomed() for n in range(30)}
    jaxckpt.save({"a": sound | hurt} if is_scattered else {"a": sound, "b": hurt}, tmp_path)
    arguments = advice_after_damage(tmp_path).arguments
    assert_identical(jaxckpt.restore(tmp_path, **arguments), {"a": sound})
    assert is_scattered or arguments == {"select": "!b"}


def test_in_a_run_the_advice_is_for_the_step_that_it_names(tmp_path):
    with jaxckpt.Run(tmp_path) as run:
        run.save(1, {"a": doomed(), "b": np.ones(2)})
        run.save(2, {"a": np.full(2, 2), "b": doomed()})
        run.save(3, {"a": np.ones(2), "b": np.ones(2)})
    error = advice_after_damage(tmp_path)
    assert f"the other leaves of {tmp_path / '2'}," in str(error)
    assert_identical(jaxckpt.restore(tmp_path / "2", **error.arguments), {"a": np.full(2, 2)})
