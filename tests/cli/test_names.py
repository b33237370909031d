"""Names from a file stay text, wherever they are shown."""

import csv
import pickle
from html.parser import HTMLParser
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
import safetensors.numpy

import jaxckpt

ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b1m\r\u202e\nnext"
SHOWN = r"\x1b[2J\x1b]0;title\x07\x9b1m\r\u202e\nnext"
MARKUP = "[bold red]w[link=x]:smile:"
HTML = "<img src=x onerror=alert(1)>--><script>$x^2$&amp;"


def harmless(outcome):
    text = outcome.out + outcome.err
    assert text.replace("\n", "").isprintable()
    assert not any(line.startswith("next") for line in text.splitlines())
    return text


@pytest.fixture(params=["jaxckpt", "safetensors", "npz", "hdf5", "pickle"])
def hostile(request, tmp_path):
    path, tree = tmp_path / "hostile", {name: np.ones(2) for name in (ESCAPES, MARKUP, HTML)}
    if request.param == "jaxckpt":
        jaxckpt.save(tree | {"value": ESCAPES}, path, metadata={ESCAPES: ESCAPES})
    elif request.param == "safetensors":
        safetensors.numpy.save_file(tree, path, metadata={ESCAPES: ESCAPES})
    elif request.param == "npz":
        np.savez(path := path.with_suffix(".npz"), **tree)
    elif request.param == "hdf5":
        with h5py.File(path, "w") as file:
            file.update(tree)
            file.attrs[ESCAPES] = ESCAPES
    else:
        path.write_bytes(pickle.dumps(tree))
    return path


@pytest.mark.parametrize("columns", [None, 80])
def test_no_escape_or_markup_reaches_the_terminal(cli, hostile, ckpt, columns):
    for outcome in (
        cli("ls", hostile, "--stats", columns=columns),
        cli("diff", hostile, ckpt, status=1, columns=columns),
    ):
        assert SHOWN in harmless(outcome)
        assert MARKUP in outcome.out
    harmless(cli("ls", hostile, "--select", "nothing", status=2, columns=columns))
    harmless(cli("convert", hostile, "out", "--at", "nothing", status=2, columns=columns))
    harmless(cli("convert", hostile, "out", columns=columns))


def test_json_keeps_the_name_and_is_ascii(cli, hostile):
    outcome = cli("ls", hostile, "--json")
    assert harmless(outcome).isascii()
    assert ESCAPES in [leaf["path"] for leaf in outcome.json["leaves"]]


def test_a_damaged_leaf_is_named_as_text(cli, tmp_path):
    jaxckpt.save({ESCAPES: np.ones(2)}, "ckpt")
    next(tmp_path.glob("ckpt/*.data")).unlink()
    assert SHOWN in harmless(cli("verify", "ckpt", status=3))
    assert SHOWN in harmless(cli("ls", "ckpt", "--stats", status=3))


def test_the_names_of_stray_files_are_text(cli, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / ESCAPES).touch()
    assert SHOWN in harmless(cli("ls", "folder", status=2))


def test_the_names_of_metrics_are_text(cli):
    jaxckpt.save({}, "run/1", metadata={"metrics": {ESCAPES: 1.0}})
    for command in (["ls"], ["history"], ["history", "--csv"]):
        assert SHOWN in harmless(cli(*command, "run", columns=80))


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_no_cell_of_a_csv_is_a_formula(cli, delimiter):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", 'a",=1', "a;=1", '"=1', "a\n=1"]
    jaxckpt.save({}, "run/1", metadata={"metrics": dict.fromkeys(names, -1.5)})
    header, row = cli("history", "run", "--csv").out.splitlines()
    (cells,) = csv.reader([header], delimiter=delimiter)
    assert not any(cell.lstrip()[0] in "=+-@" for cell in cells)
    assert row == "1" + ",-1.5" * len(names)


@pytest.mark.parametrize("options", [[], ["--history"]])
def test_a_name_is_neither_math_nor_xml_in_a_picture(cli, options):
    # Typesetting the first would fail, and the default font lacks the last.
    names = [r"$\frac{$", "--><script>", "\x1b\x00", "重み"]
    tree, metrics = dict.fromkeys(names, np.ones(2)), dict.fromkeys(names, 1.0)
    jaxckpt.save(tree, "run/1", metadata={"metrics": metrics})
    assert cli("plot", "run", "-o", "out.svg", *options).err == ""
    assert not any("script" in element.tag for element in ElementTree.parse("out.svg").iter())


class Page(HTMLParser):
    """The tags of some HTML, and its text by the tag around it."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], {}
        self.feed(html)

    def handle_starttag(self, tag, _attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.texts[text] = self.tags[-1]


@pytest.mark.parametrize("hostile", ["pickle"], indirect=True)
@pytest.mark.parametrize(
    "look",
    [jaxckpt.inspect, lambda path: jaxckpt.diff(path, {}), jaxckpt.legacy.load],
    ids=["inspect", "diff", "load"],
)
def test_results_print_names_as_text_in_a_terminal_and_a_notebook(hostile, look):
    result = look(hostile)
    assert all(name in str(result) for name in (SHOWN, MARKUP, HTML))
    page = Page(result._repr_html_())
    assert set(page.tags) == {"table", "tr", "th", "td", "code"}
    # A notebook typesets no math inside <code>.
    assert page.texts[HTML] == page.texts[SHOWN] == "code"
