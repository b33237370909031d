"""Following the hint of an error cures it."""

import ast
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import MismatchError, restore

SAVED = {"p": {"a": np.ones(2, "f4"), "b": np.ones(2, "f4"), "c": np.ones(2, "f4")}, "n": 1}
LONGER, HALF, ABSTRACT = np.zeros(3, "f4"), np.zeros(2, "f2"), jax.ShapeDtypeStruct((3, 1), "f4")


def advised(error):
    """Return the arguments that a message spells out."""
    found = re.findall(
        r'\b(select|dtype|to|at|allow_\w+|rename)=("[^"]*"|\[[^]]*\]|{[^}]*})', str(error)
    )
    return {name: ast.literal_eval(value) for name, value in found}


def changed(**leaves):
    return SAVED | {"p": {k: v for k, v in (SAVED["p"] | leaves).items() if v is not None}}


@pytest.mark.parametrize(
    ("like", "given"),
    [
        (changed(a=LONGER, b=LONGER), {}),
        (changed(a=LONGER, b=LONGER), {"select": "!p/a"}),
        (changed(a=LONGER) | {"n": "text"}, {}),
        (changed(a=None, d=LONGER), {"select": "p"}),
        (changed(a=HALF, b=LONGER), {}),
        (changed(a=HALF, b=LONGER), {"dtype": "like"}),
        (changed(a=LONGER)["p"], {"at": "p"}),
    ],
)
def test_the_advised_arguments_cure_a_mismatch_and_spare_what_fits(tmp_path, like, given):
    jaxckpt.save(jax.tree.map(lambda x: 2 * x, SAVED), tmp_path)
    with pytest.raises(MismatchError) as caught:
        restore(tmp_path, like, **given)
    advice = advised(caught.value)
    assert advice and not any(given.get(name) == value for name, value in advice.items())
    got = restore(tmp_path, like, **given | advice)
    assert got.get("p", got)["c"].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("saved", "like", "given"),
    [
        (SAVED, changed(a=ABSTRACT), {}),
        (SAVED, changed(a=ABSTRACT), {"select": "!p/a"}),
        (np.ones(2, "c8"), np.ones(2, "f4"), {"dtype": "like"}),
        (jax.random.key(0), jnp.zeros(()), {}),
        (np.array([300]), np.zeros(1, "i1"), {"dtype": "like", "to": "numpy"}),
    ],
)
def test_no_argument_is_advised_that_would_lead_to_another_error(tmp_path, saved, like, given):
    jaxckpt.save(saved, tmp_path)
    with pytest.raises(MismatchError, match="template") as caught:
        restore(tmp_path, like, **given)
    assert not advised(caught.value)


def test_the_hint_for_unreadable_leaves_has_them_all_under_the_paths_in_use(tmp_path):
    import h5py

    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["top/w"] = np.ones(2)
        file["top/x"] = file["top/y"] = h5py.ExternalLink("other.h5", "/")
    with pytest.raises(jaxckpt.UnsupportedError) as caught:
        restore(path, at="top")
    assert list(restore(path, at="top", **advised(caught.value))) == ["w"]


def test_resume_names_the_call_that_takes_its_hint(tmp_path):
    jaxckpt.save(SAVED, tmp_path / "7")
    with pytest.raises(MismatchError, match="go on from step 8") as caught:
        jaxckpt.Run(tmp_path).resume(like := changed(a=LONGER))
    path = ast.literal_eval(re.search(r"jaxckpt.restore\((.*?), state", str(caught.value))[1])
    assert restore(path, like, **advised(caught.value))["p"]["a"] is LONGER
