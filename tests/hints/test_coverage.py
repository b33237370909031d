"""Every hint in the source is followed by a test, and every follower still has its hint."""

import ast
import functools
import json
import subprocess
import sys

import pytest

from jaxckpt import CheckpointWarning, MismatchError
from tests.hints import accounts
from tests.hints.collector import Message, messages_in, package_messages, spellings
from tests.hints.hint import Hint, pattern_of
from tests.hints.losses import faults_of
from tests.processes import REPOSITORY

HOW_TO_ADD = """
No test follows the hints above. For each, write one that provokes it, follows it, and checks
the values:

    from tests.hints.hint import Hint

    with Hint("some of its words, with all that is named in brackets above") as hint:
        jaxckpt.restore(path)
    assert_identical(jaxckpt.restore(path, **hint.arguments), saved)

If a test does so already, if it cannot be done here, or if the sentence is no advice, add its words
to the fitting table in tests/hints/accounts.py."""


@functools.cache
def sources_of_tests():
    files = [path for path in sorted(REPOSITORY.glob("tests/**/*.py")) if "data" not in path.parts]
    return {path: path.read_text("utf-8") for path in files if not path.samefile(__file__)}


def followed_in(source):
    """Return the words of each `Hint("...")` in a module."""
    calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    return [ast.literal_eval(c.args[0]) for c in calls if getattr(c.func, "id", "") == "Hint"]


@functools.cache
def followed():
    sources = (text for text in sources_of_tests().values() if "hints.hint import" in text)
    return [words for source in sources for words in followed_in(source)]


def accounted_for():
    listed = [*accounts.FOLLOWED_BY, *accounts.CANNOT_BE_FOLLOWED, *accounts.NO_ADVICE]
    return list(dict.fromkeys([*followed(), *listed]))


def named_by(words, messages):
    """Return the messages that have some words. One that has no others is the one that is meant."""
    found = [message for message in messages if words in message.text]
    return [message for message in found if message.text == words] or found


def unfollowed(messages, all_words):
    """Return each hint with what it spells outside the words of any follower."""
    spans = {}
    for words in all_words:
        for message in named_by(words, messages):
            start = message.text.index(words)
            spans.setdefault(message, []).append(range(start, start + len(words)))
    found = {}
    for message in messages:
        for one in spellings(message):
            if not any(
                one.start in span and one.stop - 1 in span for span in spans.get(message, ())
            ):
                found.setdefault(f"{message.place}: {one.sentence}", []).append(one.text)
    return found


def test_every_hint_has_a_follower():
    missing = unfollowed(package_messages(), accounted_for())
    if missing:
        lines = [f"{hint}  [{', '.join(spelled)}]" for hint, spelled in missing.items()]
        pytest.fail("\n".join([*lines, HOW_TO_ADD]), pytrace=False)


def test_the_words_of_every_follower_name_one_message():
    problems = []
    for words in accounted_for():
        places = [message.place for message in named_by(words, package_messages())]
        if not places:
            problems.append(f"No message has {words!r}. Copy its new words, or drop the follower.")
        elif len(places) > 1:
            problems.append(f"{words!r} is in {' and '.join(places)}. Quote more of the one.")
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)


def test_advice_that_drops_saved_data_comes_last_and_says_what_is_lost():
    messages = package_messages()
    harmless = {one for words in accounts.DROPS_NOTHING for one in named_by(words, messages)}
    faults = [
        f"{message.place}: {fault}"
        for message in messages
        if message not in harmless
        for fault in faults_of(message.text)
    ]
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


def files_with(test):
    return [path for path, text in sources_of_tests().items() if f"\ndef {test}(" in text]


def test_each_test_that_is_referred_to_exists_once():
    assert [test for test in accounts.FOLLOWED_BY.values() if len(files_with(test)) != 1] == []


@pytest.mark.system
def test_each_test_that_is_referred_to_meets_its_hint_and_passes(tmp_path):
    tests = sorted({f"{files_with(test)[0]}::{test}" for test in accounts.FOLLOWED_BY.values()})
    options = ["-q", "-p", "tests.hints.listening", f"--messages={tmp_path / 'said.json'}"]
    options += ["-m", "not (shared or old_libraries or server or download or system)"]
    command = [sys.executable, "-m", "pytest", *options, f"--basetemp={tmp_path / 'tests'}", *tests]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    said = json.loads((tmp_path / "said.json").read_text())
    faults = []
    for words, test in accounts.FOLLOWED_BY.items():
        texts = [text for text in said.get(test, []) if pattern_of(words).search(text)]
        faults += [fault for text in texts for fault in faults_of(text)]
        if not texts:
            faults.append(f"{test} never meets {words!r}")
    assert not faults, "\n".join(dict.fromkeys(faults))


@pytest.mark.parametrize(
    ("code", "spelled"),
    [
        ('raise E(f"{path} is odd. To go on, pass strict=False.")', ["strict="]),
        ('warn(f"It is odd. To skip it, use {argument(\'select\', x)}.")', ["select="]),
        ('cure = argument("at", x)\nraise E(f"To read it all, use {cure}.")', ["at="]),
        ('A = "Build it with " "jax.jit, and " f"call run.trim({n})."', ["jax.jit", "run.trim"]),
        ('raise E(f"Pass {argument(name, x)}.", arguments={name: x})', ["{}="]),
        ('say("To see it all, run jaxckpt ls --stats.")', ["jaxckpt ls", "--stats"]),
        ('raise E("To trust it, set AWS_CA_BUNDLE.")', ["AWS_CA_BUNDLE"]),
        ('raise E("It has lost its config.json. Copy it again.")', []),
        ('def f():\n    """To go on, pass strict=False."""', []),
        ('Option(help="The same as passing --json.")', []),
    ],
)  # fmt: skip
def test_the_collector_finds_what_a_message_spells(code, spelled):
    found = [one.text for message in messages_in(code, "a.py") for one in spellings(message)]
    assert found == spelled


def test_a_follower_does_not_answer_for_what_a_hint_gains():
    messages = [Message("To go on, pass force=True, or call run.wait().", "a.py:1")]
    assert list(unfollowed(messages, ["pass force=True"]).values()) == [["run.wait"]]
    assert unfollowed(messages, ["pass force=True", "call run.wait()"]) == {}


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("Use another folder. To delete the later steps, call run.rewind(3).", 0),
        ("To delete the later steps, call run.rewind(3). Or use another folder.", 1),
        ("Use another folder. To go back, call run.rewind(3).", 1),
        ("It is in the way. Remove it, or choose another path.", 2),
        ('To keep the template\'s values, leave them out: select="!a".', 1),
    ],
)
def test_the_rule_on_losses_notices_an_offence(text, number):
    assert len(faults_of(text)) == number


def test_a_hint_that_is_not_given_fails_its_follower():
    with pytest.raises(AssertionError, match="Nothing said"), Hint("pass force=True"):
        pass
    with pytest.raises(MismatchError), Hint("pass force=True"):
        raise MismatchError("Something else.")
    with Hint("pass at={}") as hint:
        raise CheckpointWarning('It is deep. To read it, pass at="a.b". That is all.')
    assert hint.arguments == {"at": "a.b"}
