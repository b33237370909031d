"""What a run promises its users, checked against a `Story`. Each function yields the breaches."""

import re

from tests.run.kill_programs import score_of

_EXPECTED_WARNINGS = re.compile(
    r"keep_best ranks by 'score', and \d+ steps have no such score yet"
    r"|keep_(best|every)=.* replaces the stored"
    r"|Step \d+ is trimmed, but the bytes of moments remain in files that it shares"
    r"|The last job of this run saved local steps, and no host has any"
)


def nothing_warns_or_raises(story):
    for entry in story.entries:
        if entry.name == "crashed" or (entry.error and not _may_raise(story, entry)):
            yield str(entry)
        if entry.name == "warning":
            is_expected = entry.role != "reader" and _EXPECTED_WARNINGS.match(entry["text"])
            # Some trainers have a local tier, and the others' resumes are told of it.
            is_of_local_tier = "may have newer steps in a local tier" in entry["text"]
            if not (is_expected or is_of_local_tier):
                yield str(entry)


def _may_raise(story, call):
    kind = call.error.partition(":")[0]
    if call.name == "trim":
        return kind in ("ReplacedError", "NotFoundError")
    if call.name == "rewind":
        trims = [one for one in story.named("trim") if one.began < call.ended]
        return kind == "MismatchError" and call["step"] in [one["step"] for one in trims]
    if call.name == "load" and call.role == "evaluator":
        # Nothing else may take away a step that `follow` has yielded.
        is_rewound = story.may_be_rewound(call["step"], story.asked[call], call.ended)
        return kind == "NotFoundError" and is_rewound
    is_new_run = story.newest(call) == -1
    return call.name in ("restore", "verify") and kind == "NotFoundError" and is_new_run


def no_read_goes_back(story):
    for call in story.answers("resume", "restore", "latest", "steps", "verify"):
        if _newest_in(story, call) < story.newest(call):
            yield f"step {story.newest(call)} had been announced: {call}"


def _newest_in(story, call):
    if call.result is None:
        return -1
    if call.name == "latest":
        return call.result
    if call.name in ("steps", "verify"):
        return max(call.result, default=-1)
    save = story.saves.get(call.result["weights"])
    return save.step if save else -1


def a_step_has_the_weights_of_its_last_save(story):
    """So a trim has not undone a newer save, and a rewound step has not come back."""
    for call in story.answers("resume", "restore", "load"):
        if call.result is None:
            continue
        save = story.saves.get(call.result["weights"])
        step = (call.facts | call.result).get("step")
        if not save or step not in (None, save.step) or not save.may_stand(call.began, call.ended):
            yield f"these are not the step's weights: {call}"


def a_step_is_trimmed_if_that_was_asked(story):
    all_trims = story.named("trim")
    for call in story.answers("resume", "restore", "load"):
        save = call.result and story.saves.get(call.result["weights"])
        if not save:
            continue
        trims = [one for one in all_trims if one["step"] == save.step]
        if call.result["is_trimmed"]:
            if not any(one.overlaps(save.began, call.ended) for one in trims):
                yield f"nobody has trimmed these weights: {call}"
        elif any(
            one.has_returned and save.durable < one.began and one.ended < call.began
            for one in trims
        ):
            yield f"a trim had been acknowledged: {call}"


def a_step_goes_only_if_the_rules_let_it(story):
    saves = list(story.saves.values())
    for note in story.named("announced"):
        by = story.saves[note["weights"]]
        for save in saves:
            if save.step in note["deleted"] and save.stands(note.began, note.ended):
                reason = _reason_to_keep(story, save, by)
                if reason:
                    yield f"step {save.step} was deleted, though {reason}: {note}"
    listings = story.answers("steps")
    for save in saves:
        due = (call for call in listings if save.stands(call.began, call.ended))
        call = next((call for call in due if save.step not in call.result), None)
        if call is not None:
            later = (by for by in saves if save.began < by.began < call.ended)
            reasons = {_reason_to_keep(story, save, by) for by in later}
            if None not in reasons:
                yield f"step {save.step} has vanished, though {sorted(reasons)}: {call}"


def _reason_to_keep(story, save, by):
    """Say why the later save `by` must not delete a step, if anything forbids that for certain."""
    options, span = by.options, (by.began, by.ended)
    if not options.keys() & {"keep_last", "keep_every", "keep_best"}:
        return "no rule was given"
    so_far = (one for one in story.saves.values() if one.began <= by.began)
    later = {one.step for one in so_far if one.step > save.step and one.may_stand(*span)}
    if len(later) < options.get("keep_last", 1):
        return "it is among the newest"
    if _is_milestone(story, save):
        return "it is a milestone"
    reports = [one for one in story.reports if one.may_stand(*span)]
    own = [one for one in reports if one.save is save]
    if any(one.stands(by.ended, by.ended) for one in own):
        better = {one.save.step for one in reports if one.score > own[0].score}
        if len(better) < options.get("keep_best", (0, 0, 1))[2]:
            return "it is among the best"
    later_scored = {one.save.step for one in reports if one.save.step > save.step}
    if "keep_best" in options and not own and len(later_scored) < 2:
        return "it waits for its score"
    return None


def _is_milestone(story, save):
    """Tell whether it was the first at or past a multiple of `keep_every`, when it was saved."""

    def is_first(every):
        multiple = save.step - save.step % every
        earlier = range(multiple, save.step)
        is_past_multiple = multiple > 0 or save.step == 0
        return is_past_multiple and not any(
            story.possible(n, save.began, save.ended) for n in earlier
        )

    # A trainer that was killed in its first save may have stored its rule, or not.
    in_force = {None}
    for one in story.saves.values():
        if one.began <= save.began and (every := one.options.get("keep_every")):
            in_force = {every} if one.is_announced else in_force | {every}
    return all(every and is_first(every) for every in in_force)


def the_best_score_wins(story):
    for call in story.answers("best"):
        span = call.began, call.ended
        reports = [one for one in story.reports if one.call.began < call.ended]
        # A step may have made way for a better one, which the trainer then replaced or rewound.
        shaken = [one for one in reports if one.save.doubted < call.ended]
        owed = [
            one.score
            for one in reports
            if one.stands(*span)
            if not any(other.score > one.score and other.save.gone > one.asked for other in shaken)
        ]
        given = [
            one.score for one in reports if one.save.step == call.result and one.may_stand(*span)
        ]
        if call.result is not None and not given:
            yield f"that step has no score: {call}"
        elif owed and (not given or max(given) < max(owed)):
            yield f"a score of {max(owed)} had been acknowledged: {call}"


def the_history_is_whole_and_true(story):
    for call in story.answers("history"):
        span = call.began, call.ended
        weights, scores = (dict(call.result.get(name, [])) for name in ("weights", "score"))
        for save in story.saves.values():
            if save.stands(*span) and save.step not in weights:
                yield f"step {save.step} is missing: {call}"
        for report in story.reports:
            if report.stands(*span) and scores.get(report.save.step) != report.score:
                yield f"the score of step {report.save.step} is missing: {call}"
        for step, value in weights.items():
            if value not in [save.weights for save in story.possible(step, *span)]:
                yield f"step {step} has the metrics of weights that are gone: {call}"
        for step, score in scores.items():
            if step not in weights or score != score_of(step, int(weights[step])):
                yield f"step {step} has the score of other weights: {call}"


PROMISES = (
    nothing_warns_or_raises,
    no_read_goes_back,
    a_step_has_the_weights_of_its_last_save,
    a_step_is_trimmed_if_that_was_asked,
    a_step_goes_only_if_the_rules_let_it,
    the_best_score_wins,
    the_history_is_whole_and_true,
)
