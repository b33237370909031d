"""The rules of docs/architecture.md that import-linter cannot hold."""

import ast
import functools
import graphlib
import re
import typing

import pytest

import jaxckpt
from benchmarks import call_paths
from jaxckpt import cli
from jaxckpt.api import registry
from jaxckpt.runtime import context
from tests.processes import REPOSITORY

MODULES = {
    ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__"): tree
    for path in sorted(REPOSITORY.glob("jaxckpt/**/*.py"))
    if (tree := ast.parse(path.read_text("utf-8")))
}
CLASSES = [n for tree in MODULES.values() for n in tree.body if isinstance(n, ast.ClassDef)]


def names_in(node):
    return {getattr(one, "id", None) or getattr(one, "attr", None) for one in ast.walk(node)}


@functools.cache
def subclasses(*bases):
    found = {one.name for one in CLASSES if any(names_in(b) & set(bases) for b in one.bases)}
    return found | subclasses(*found) if found else found


def asks_for_a_class(node):
    if isinstance(node, ast.Call):
        return getattr(node.func, "id", "") in ("isinstance", "issubclass") and bool(
            names_in(node.args[1]) & subclasses("Store", "Source", "FileReader")
        )
    compares_types = isinstance(node, ast.Compare) and {"type", "__class__"} & names_in(node)
    return bool(compares_types or isinstance(node, ast.MatchClass)) and bool(
        names_in(node) & subclasses("Store", "Source", "FileReader")
    )


def compares_a_format(node):
    """The name of a format is `source.format`, `format.name`, or a parameter `format`."""
    if not isinstance(node, ast.Compare):
        return False
    sides = [ast.unparse(side) for side in (node.left, *node.comparators)]
    is_named = any(side.lower().endswith((".format", "format.name", "own.name")) for side in sides)
    texts = {one.value for one in ast.walk(node) if isinstance(one, ast.Constant)}
    return is_named or ("format" in sides and bool(texts & {f.name for f in registry.formats()}))


def offenders(rule, allowed):
    return [
        f"{name}:{node.lineno}"
        for name, tree in MODULES.items()
        if not name.startswith(allowed)
        for node in ast.walk(tree)
        if rule(node)
    ]


def test_only_stores_and_sources_ask_for_their_classes():
    assert offenders(asks_for_a_class, ("jaxckpt.stores", "jaxckpt.sources")) == []


def test_only_the_registry_compares_the_names_of_formats():
    assert offenders(compares_a_format, "jaxckpt.api.registry") == []


@pytest.mark.parametrize(
    ("rule", "code"),
    [
        (asks_for_a_class, "isinstance(store, local.LocalStore)"),
        (asks_for_a_class, "type(source) is NativeSource"),
        (compares_a_format, "source.format in ('npz', 'hdf5')"),
        (compares_a_format, "format == 'orbax'"),
        (compares_a_format, "name != format.name"),
    ],
)
def test_the_rules_notice_an_offence(rule, code):
    assert any(map(rule, ast.walk(ast.parse(code))))


def test_no_file_leads_back_to_itself_by_imports():
    graph = {name: set() for name in MODULES}
    for name, tree in MODULES.items():
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)):
            whole = (f"{node.module}.{alias.name}" for alias in node.names)
            graph[name] |= {one if one in MODULES else node.module for one in whole}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(MODULES)


def test_no_lower_layer_runs_a_closure_of_a_higher_one_in_a_save_or_a_restore(tmp_path):
    for title, found in call_paths.plain_calls(tmp_path).items():
        assert found.files, title
        assert found.callbacks == set(), title


def test_the_trace_notices_a_closure_that_is_run_from_below():
    of_the_top_layer = eval(compile("lambda: None", cli.__file__, "eval"))
    assert call_paths.trace(lambda: context.ALONE.on_first(of_the_top_layer)).callbacks


def test_every_file_that_the_docs_and_docstrings_name_exists():
    files = ["/" + path.as_posix() for path in REPOSITORY.glob("[jtb]*/**/*.py")]
    texts = {"architecture.md": (REPOSITORY / "docs/architecture.md").read_text("utf-8")}
    texts |= {name: ast.unparse(tree) for name, tree in MODULES.items()}
    pattern = re.compile(r"`([\w/]+\.py)`")
    named = [(where, name) for where, text in texts.items() for name in pattern.findall(text)]
    assert len(named) > 50
    missing = [
        f"{where}: {name}"
        for where, name in named
        if not any(file.endswith(f"/{name}") for file in files)
    ]
    assert not missing, "\n".join(missing)


def test_every_list_of_the_writable_formats_has_them_all(capsys):
    writable = [one.name for one in registry.formats() if one is registry.OWN or one.write]
    assert cli.main(["convert", "--help"]) == 0
    lists = {
        "FormatName in api/registry.py": typing.get_args(registry.FormatName),
        "the docstring of save": re.findall(r'`"(\w+)"`', jaxckpt.save.__doc__),
        "the help of convert in cli/commands.py": re.findall(r"\w+", capsys.readouterr().out),
    }
    for where, names in lists.items():
        assert set(writable) <= set(names), f"Add the new format to {where}."
