"""What a run promises its user, checked against their diary by public calls and plain files."""

import contextlib
import math
import re
import warnings

import numpy as np

import jaxckpt
from tests.run import reasons
from tests.run.states import MANIFEST, state_of
from tests.trees import assert_identical


@contextlib.contextmanager
def listening():
    """Yield a list that has, after the block, the text of each warning."""
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", jaxckpt.CheckpointWarning)
        yield said
    said.extend(str(warning.message) for warning in caught)


def attempt(call):
    """Return the result of a call or the error that it is entitled to, and its warnings."""
    with listening() as said:
        try:
            outcome = call()
        except (jaxckpt.CheckpointError, OSError) as error:
            outcome = error
    return outcome, said


def whole_state(weights):
    """The spare leaf is there to be trimmed."""
    return state_of(weights) | {"spare": 1}


def stored_state(step):
    if step.is_trimmed or step.of_orbax:
        return state_of(step.weights)
    return whole_state(step.weights)


def losses_in(run):
    with listening():
        curve = run.history.get("loss", {"step": [], "value": []})
    numbers = [int(number) for number in curve["step"]]
    assert numbers == sorted(set(numbers))
    # Sets find NaN only by identity.
    values = [math.nan if np.isnan(value) else float(value) for value in curve["value"]]
    return dict(zip(numbers, values, strict=True))


def is_anything_wrong(diary):
    """A step that was removed by hand from below the newest is nothing wrong."""
    newest = diary.newest_sound()
    harmed = [s for s in diary.harmed() if s.harm != "lost folder" or s.number > newest]
    return bool(harmed or diary.unreadable or len(diary.half_copies) > 1)


def steps_restore_to_what_was_saved(diary, folder, changed):
    for step in diary.own():
        if step.is_sound and folder / str(step.number) in changed:
            assert (folder / str(step.number) / MANIFEST).exists(), f"{step} has vanished"
            assert_identical(jaxckpt.restore(folder / str(step.number)), stored_state(step))


def deletions_were_allowed(diary, gone, given, stored):
    for step in gone:
        claims = reasons.claims(step, diary, given, stored)
        assert not claims, f"Step {step.number} was deleted, though {' and '.join(claims)}"
    left = [step for step in diary.own() if step not in gone and step.may_pass_for_sound]
    if all(step.has_diverged for step in left):
        finite = [step for step in gone if step.loss is not None and not step.has_diverged]
        assert not finite, "The last step with a finite loss was deleted"


def nothing_stays_without_a_reason(diary, given):
    for step in diary.own():
        assert reasons.excuses(step, diary, given), f"Nothing keeps {step}"


def no_debris_is_left(diary, folder, protected, debris):
    of_steps = {str(step.number) for step in diary.own()}
    files = {
        file for kind in ("*/*.data", "*/*.tmp", f"*/{MANIFEST}") for file in folder.glob(kind)
    }
    for file in files:
        name = file.relative_to(folder)
        if file.parent.name.isdigit() and name not in protected:
            assert file.parent.name in of_steps and name not in debris, f"{name} is debris"


def going_back_is_explained(diary, taken, said):
    """`taken` is the step that `resume` or `restore` gave, or -1."""
    for step in diary.harmed(above=taken):
        if not step.may_be_forgotten:
            name = rf"(?<![\w/.-]){step.number}\b|and \d+ more"
            named = any(re.search(name, text) for text in said)
            assert named, f"{step} was passed over in silence: {said}"
    if sum(number > taken for number in diary.half_copies) > 1:
        assert said, "Several steps without a manifest were passed over in silence"
    if any(number > taken for number in diary.unreadable):
        assert said, "Another library's later step was passed over in silence"
    assert is_anything_wrong(diary) or not said, f"Nothing is wrong, yet: {said}"


def refusal_has_a_cause(diary, error):
    newest = diary.newest_sound()
    if any(step.harm == "out of reach" for step in diary.harmed(above=newest)):
        assert isinstance(error, OSError | jaxckpt.CorruptError), repr(error)
    else:
        assert newest == -1 and is_anything_wrong(diary), f"Refused without a cause: {error!r}"


def resume_gives_the_newest_sound_step(diary, outcome, said):
    if isinstance(outcome, Exception):
        refusal_has_a_cause(diary, outcome)
        return
    state, start = outcome
    newest = diary.newest_sound()
    assert start == newest + 1
    assert all(step.harm != "out of reach" for step in diary.harmed(above=newest))
    if newest == -1:
        missed = [step for step in diary.harmed() if not step.may_be_forgotten]
        assert not (missed or diary.unreadable or len(diary.half_copies) > 1), "It starts afresh"
    assert_identical(state, state_of(0 if newest == -1 else diary.steps[newest].weights))
    going_back_is_explained(diary, newest, said)


def restore_gives_the_newest_sound_step(diary, folder):
    outcome, said = attempt(lambda: jaxckpt.restore(folder))
    newest = diary.newest_sound()
    if not isinstance(outcome, Exception):
        assert newest != -1
        assert_identical(outcome, stored_state(diary.steps[newest]))
        going_back_is_explained(diary, newest, said)
    elif newest != -1:
        # Unlike `resume`, it may refuse to fall back.
        assert diary.harmed(above=newest), f"Refused without a cause: {outcome!r}"


def listing_is_true(diary, run, keep_best):
    outcome, said = attempt(lambda: (run.steps, run.latest, run.best))
    if isinstance(outcome, Exception):
        refusal_has_a_cause(diary, outcome)
        return
    assert is_anything_wrong(diary) or not said, f"Nothing is wrong, yet: {said}"
    steps, latest, best = outcome
    sound = diary.where(lambda step: step.is_sound)
    present = [
        s for s in diary.where(lambda s: s.is_there) if not (s.harm or "").startswith("lost")
    ]
    doubtful = [step for step in present if step.harm and not is_known_by_name(step)]
    own = {step.number for step in sound if not step.of_orbax}
    assert own <= set(steps) <= own | {step.number for step in doubtful}
    newest = diary.newest_sound()
    later = [step.number for step in doubtful if step.number > newest]
    assert latest in [None if newest == -1 else newest, *later]
    if keep_best is None:
        assert best is None
        return
    leaders = reasons.ranking(sound, keep_best)[:1]
    leaders += [s for s in doubtful if reasons.is_among_the_best(s, sound, (*keep_best[:2], 1))]
    allowed = [step.number for step in leaders]
    if not reasons.ranking(sound, keep_best):
        allowed.append(None)
    assert best in allowed, f"The best step is {best}, and not one of {allowed}"


def is_known_by_name(step):
    """Only `resume` and `verify` are bound to look into a step's data."""
    return step.is_harm_known and step.harm in ("flip", "manifest")


def history_is_the_present_line(diary, run):
    shown = losses_in(run)
    for number in shown.keys() | diary.steps.keys():
        step = diary.steps.get(number)
        allowed = step.in_history if step else {None}
        assert shown.get(number) in allowed, f"History has {shown.get(number)} at {number}: {step}"


def verify_finds_the_harm(diary, folder):
    outcome, _ = attempt(lambda: jaxckpt.verify(folder))
    present = diary.where(lambda step: step.is_there and step.harm != "lost folder")
    top = max((step.number for step in present), default=-1)
    harmed = [s for s in diary.harmed() if s.harm != "lost folder" or s.number > top]
    if any(not step.may_be_forgotten for step in harmed) or len(diary.half_copies) > 1:
        assert isinstance(outcome, jaxckpt.CorruptError | OSError), f"{outcome!r}, but {harmed}"
    elif present and not is_anything_wrong(diary):
        assert isinstance(outcome, jaxckpt.Verification), repr(outcome)
        assert outcome.steps == tuple(step.number for step in present)
        assert all(f"Step {number} " in repr(outcome) for number in diary.half_copies)
