"""Which local steps belong to a run, and which one a resume takes, against seeded histories."""

from collections import Counter

import numpy as np

from jaxckpt.localtier.folder import StepFacts, StepName
from jaxckpt.localtier.recovery import FoundStep, Holders
from jaxckpt.run.local_resuming import choose, on_line
from jaxckpt.runfolder.attempts import OPEN_ENDED, Attempt, Line
from jaxckpt.runfolder.journal import Event, Journal
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.stores import open_store

HOLDERS = Holders(np.zeros((1, 1), np.int32), np.zeros(1, np.int64))


def found(name, time=0.0, *, is_whole=True, for_upload=False):
    facts = StepFacts("run", time, for_upload, 1, False)
    return FoundStep(name, facts, True, HOLDERS if is_whole else None)


def test_the_steps_on_the_line_are_the_ancestors_of_the_newest_save(tmp_path):
    journal = Journal(open_store(tmp_path))
    passed_over = 0
    for rng in map(np.random.default_rng, range(200)):
        line = Line("run")
        everything = []
        ancestors = []
        for job in range(rng.integers(1, 6)):
            # Each job goes on from any save of its line, or from none.
            ancestors = ancestors[: rng.integers(0, len(ancestors) + 1)]
            earlier = ()
            step = 0
            if ancestors:
                step, attempt, number = ancestors[-1]
                earlier = line.up_to(line.rank(attempt, number))
            attempt = f"{rng.integers(2**32):015x}{job}"
            line = Line("run", attempt, (*earlier, Attempt(attempt, 0, OPEN_ENDED, 1)))
            for number in range(1, rng.integers(1, 5)):
                step += int(rng.integers(0, 3))  # A step may be saved twice.
                ancestors.append(StepName(step, attempt, number))
                everything.append(ancestors[-1])
        steps = [found(everything[position]) for position in rng.permutation(len(everything))]
        assert [step.name for step in on_line(steps, line, journal)] == ancestors
        passed_over += len(everything) - len(ancestors)
    assert passed_over > 100


def test_a_step_whose_durable_form_was_deleted_since_its_attempt_began_is_off_the_line(tmp_path):
    events = [
        *(Event(1, "save", step, "a") for step in range(1, 7)),
        Event(2, "delete", 1, "a"),
        Event(3, "delete", 2, "a"),
        Event(4, "lost", 3, "a"),
        Event(4, "delete", 4, "a"),
        Event(5, "save", 4, "b"),
        Event(6, "report", 5, "a", {"loss": 1.0}),
    ]
    journal = Journal(open_store(tmp_path)).with_events(events)
    line = Line("run", "job", (Attempt("job", 0, OPEN_ENDED, turn=3),))
    steps = [found(StepName(step, "job", step)) for step in range(1, 8)]
    assert [step.name.step for step in on_line(steps, line, journal)] == [1, 4, 5, 6, 7]


def test_the_newest_whole_step_is_chosen_unless_a_durable_one_is_newer(tmp_path):
    store = open_store(tmp_path)
    outcomes = Counter()
    for rng in map(np.random.default_rng, range(500)):
        numbers = np.cumsum(rng.integers(0, 3, rng.integers(0, 6))).tolist()
        steps = [
            found(
                StepName(number, "job", position),
                time=10.0 * position,
                is_whole=rng.random() < 0.7,
                for_upload=rng.random() < 0.5,
            )
            for position, number in enumerate(numbers)
        ]
        # Saves are ordered by step and then by time. The durable one may be one of the local ones.
        saves = [(step.name.step, step.facts.time) for step in steps]
        choices = [*saves, (int(rng.integers(0, 6)), 10.0 * rng.integers(0, 6) - 5), (-1, 0.0)]
        number, time = choices[rng.integers(len(choices))]
        durable = None if number < 0 else Step(number, str(number), Kind.OWN, store, time=time)

        whole = [pair for pair in zip(saves, steps, strict=True) if pair[1].holders is not None]
        choice = choose(steps, durable)
        if not whole or whole[-1][0] < (number, time):
            assert choice is None
            outcomes["none"] += 1
            continue
        _, newest = whole[-1]
        newer = [step for save, step in whole if save > (number, time)]
        owed = [step for step in newer if step.facts.is_for_upload or step is newest]
        assert choice.name == newest.name
        assert choice.not_durable == [(s.name, s.facts.time, s.facts.is_for_upload) for s in owed]
        outcomes["newer" if newer else "the same"] += 1
    assert min(outcomes[key] for key in ("none", "newer", "the same")) > 25


def test_a_durable_step_without_a_time_wins_over_a_local_one_of_its_number(tmp_path):
    durable = Step(5, "5", Kind.ORBAX, open_store(tmp_path))
    assert choose([found(StepName(5, "job", 1), time=9.0)], durable) is None
