"""Run the example of each public call. Some register types, so this needs a process of its own."""

import contextlib
import doctest
import inspect
import re
import shutil
from pathlib import Path

from tests.compatibility.surface import MADE_BY_USERS
from tests.compatibility.test_surface import public
from tests.processes import REPOSITORY


def calls():
    for name, thing in public():
        if inspect.isfunction(thing) or thing in MADE_BY_USERS:
            yield name, thing
        for member, method in vars(thing).items() if inspect.isclass(thing) else ():
            if inspect.isfunction(method) and not member.startswith("_"):
                yield f"{name}.{member}", method


def main():
    """Print what fails, and then how many calls there are."""
    page = (REPOSITORY / "docs/api.md").read_text("utf-8")
    opening, found = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], list(calls())
    for name, call in found:
        shutil.copytree(REPOSITORY / "examples/data", Path(name, "examples/data"))
        exec(opening, variables := {})
        test = doctest.DocTestParser().get_doctest(call.__doc__, variables, name, None, None)
        with contextlib.chdir(name):
            if not doctest.DocTestRunner().run(test).attempted:
                print(name, "has no example.")
    print(len(found), "calls")
