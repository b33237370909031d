"""The manual's Python blocks run, in order, and so do the docstrings' and the quickstart."""

import contextlib
import re
import shutil

import pytest

from jaxckpt.cli import main
from tests.processes import REPOSITORY, run

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
QUICK = ("README.md",)
"""Each page takes a process of its own, so the others run with the marked tests."""
RUN_FILE = "import runpy, sys; runpy.run_path(sys.argv.pop(), run_name='__main__')"


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name in QUICK else pytest.mark.system)
        for page in PAGES
        if BLOCK.search(page.read_text("utf-8"))
    ],
)
def test_code_blocks_run(page, tmp_path):
    shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")
    (tmp_path / "page.py").write_text("\n".join(BLOCK.findall(page.read_text("utf-8"))), "utf-8")
    run(RUN_FILE, "page.py", cwd=tmp_path, devices=8)
    if page.name == "tutorial.md":
        commands = re.findall(r"^jaxckpt (.+?)(?: +#.*)?$", page.read_text("utf-8"), re.MULTILINE)
        with contextlib.chdir(tmp_path):
            assert {main(command.split()) for command in commands} == {0}


@pytest.mark.slow
def test_each_public_call_has_an_example_that_runs(tmp_path):
    output = run("from tests.docstrings import main; main()", cwd=tmp_path)
    assert re.fullmatch(r"\d\d calls\n", output), output


@pytest.mark.slow
def test_quickstart_learns_restores_and_converts(tmp_path):
    output = run(RUN_FILE, REPOSITORY / "examples" / "quickstart.py", cwd=tmp_path)
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 3
    assert "on the CPU: the same values, with 'hidden' in 1 x (8, 64)" in output
    assert "2 x 2 mesh: the same values, with 'hidden' in 4 x (4, 32)" in output
    assert "h0/W" in output
    assert not list(tmp_path.iterdir())


def test_readme_links_lead_somewhere():
    links = re.findall(r"\]\((?!http)([^)#]+)", PAGES[0].read_text("utf-8"))
    assert {f"docs/{page.name}" for page in PAGES[1:]} - {"docs/index.md"} <= set(links)
    assert [link for link in links if not (REPOSITORY / link).exists()] == []
