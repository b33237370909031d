import inspect
import re
import typing
from pathlib import Path

import jaxckpt
from jaxckpt import errors
from tests.compatibility.surface import surface

HOW_TO_CHANGE = """
The public surface has changed. A name may be added, and so may an optional argument, if that is
keyword-only or comes last. Anything else breaks users' programs. To pin the new surface, run
    python -m tests.compatibility.surface > tests/compatibility/surface.txt"""


def test_public_surface_is_the_pinned_one():
    pinned = Path(__file__).with_name("surface.txt").read_text().splitlines()
    assert list(surface()) == pinned, HOW_TO_CHANGE


def public(module=jaxckpt):
    for name in module.__all__ + ["orbax"] * (module is jaxckpt):
        thing = getattr(module, name)
        yield from (
            public(thing) if inspect.ismodule(thing) else [(f"{module.__name__}.{name}", thing)]
        )


def own_classes(hint):
    if inspect.isclass(hint) and hint.__module__.startswith("jaxckpt."):
        yield hint
    for inner in typing.get_args(hint):
        yield from own_classes(inner)


def test_each_type_that_a_call_returns_is_public():
    things, returned = [thing for _, thing in public()], set()
    for thing in things:
        members = vars(thing).items() if inspect.isclass(thing) else [("call", thing)]
        calls = [getattr(one, "fget", one) for name, one in members if not name.startswith("_")]
        hints = [
            typing.get_type_hints(one).get("return") for one in calls if inspect.isfunction(one)
        ]
        fields = typing.get_type_hints(thing).items() if inspect.isclass(thing) else ()
        hints += [hint for name, hint in fields if not name.startswith("_")]
        returned.update(cls for hint in hints for cls in own_classes(hint))
    assert {jaxckpt.Change, jaxckpt.Usage, jaxckpt.legacy.Finding} <= returned <= set(things)


def test_each_error_is_public():
    classes = [one for one in vars(errors).values() if inspect.isclass(one)]
    ours = [one for one in classes if issubclass(one, Exception)]
    assert len(ours) > 5 and all(getattr(jaxckpt, one.__name__) is one for one in ours)


def test_the_api_reference_has_every_public_name(repository):
    listed = set(re.findall(r"^::: (\S+)", (repository / "docs/api.md").read_text(), re.MULTILINE))
    assert [n for n, _ in public() if listed.isdisjoint({n, n.rpartition(".")[0]})] == []


def test_a_class_that_checkpoints_name_stays_in_its_module():
    assert jaxckpt.legacy.cudamat.MomentumState.__module__ == "jaxckpt.legacy.cudamat.update"
