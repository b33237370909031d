"""Why a step stays, in the words of the manual.

A step with a *claim* must stay, and one without an *excuse* must go. The two differ where the
manual leaves a run free: above all, it may or may not count a step whose harm it has not yet seen.
"""

import math


def ranking(steps, keep_best):
    scored = [step for step in steps if step.loss is not None and not math.isnan(step.loss)]
    sign = 1 if keep_best[1] == "min" else -1
    return sorted(scored, key=lambda step: (sign * step.loss, step.number))


def is_among_the_best(step, rivals, keep_best):
    if keep_best is None:
        return False
    others = [rival for rival in rivals if rival is not step]
    return step in ranking([step, *others], keep_best)[: keep_best[2]]


def is_among_the_last(step, rivals, keep_last):
    return sum(rival.number > step.number for rival in rivals) < (keep_last or 1)


def is_milestone(step, rivals, keep_every):
    if keep_every is None:
        return False
    multiple = step.number - step.number % keep_every
    if multiple == 0:
        return step.number == 0
    return not any(multiple <= rival.number < step.number for rival in rivals)


def awaits_its_score(step, scored):
    return step.loss is None and sum(other.number > step.number for other in scored) < 2


def claims(step, diary, given, stored):
    """Return the reasons for which a save must not delete a step."""
    rivals = [other for other in diary.own() if other.may_pass_for_sound]
    ever_saved = diary.where(lambda other: other.weights is not None)
    scored = [other for other in ever_saved if other.was_ever_scored]
    is_evaluated = any(other.was_reported and not other.is_given_up for other in ever_saved)
    scores_come_later = given.keep_best and (is_evaluated or not diary.has_saved_a_loss)
    reasons = {
        "no rule was given": not (given.keep_last or given.keep_every or given.keep_best),
        "it is damaged": step.is_harm_known,
        "it is among the last": is_among_the_last(step, rivals, given.keep_last),
        "it is among the best": is_among_the_best(step, rivals, stored.keep_best),
        "it is a milestone": is_milestone(step, ever_saved, stored.keep_every),
        "it awaits its score": scores_come_later and awaits_its_score(step, scored),
        "an earlier rule kept it": step.is_pinned,
        "an evaluator holds it": step is diary.held,
    }
    return [reason for reason, holds in reasons.items() if holds]


def excuses(step, diary, given):
    """Return the reasons that the user could name for a step that a save has left."""
    stored = diary.stored
    rivals = [other for other in diary.own() if other.is_sound and not other.is_given_up]
    remembered = diary.where(
        lambda other: other.weights is not None and not other.harm and None not in other.in_history
    )
    scored = [other for other in remembered if other.loss is not None and not other.of_orbax]
    comes_with_saves = any(not other.was_reported for other in scored)
    scores_come_later = given.keep_best and (diary.has_reported_a_loss or not comes_with_saves)
    later = [other for other in diary.own() if other.number > step.number]
    finite = [other for other in rivals if other.loss is not None and not other.has_diverged]
    reasons = {
        "it is damaged": step.harm,
        "it is among the last": is_among_the_last(step, rivals, given.keep_last),
        "it is among the best": is_among_the_best(step, rivals, stored.keep_best),
        "it is a milestone": is_milestone(step, rivals, stored.keep_every),
        "it awaits its score": scores_come_later and awaits_its_score(step, scored),
        "an earlier rule kept it": step.may_be_pinned,
        "training has diverged since": not step.has_diverged
        and any(other.has_diverged for other in later)
        and is_among_the_last(step, finite, 1),
    }
    return claims(step, diary, given, stored) + [why for why, holds in reasons.items() if holds]


def pin(diary, old, new, just_saved):
    """A rule that is replaced goes on keeping the steps that it kept."""
    earlier = [step for step in diary.own() if step is not just_saved]
    sound = [step for step in earlier if step.is_sound and not step.is_given_up]
    plausible = [step for step in diary.own() if step.may_pass_for_sound]
    ever_saved = diary.where(lambda step: step.weights is not None)
    for step in diary.own():
        is_sure = step in sound
        if old.keep_best != new.keep_best:
            step.is_pinned |= is_sure and is_among_the_best(step, plausible, old.keep_best)
            step.may_be_pinned |= is_among_the_best(step, sound, old.keep_best)
        if old.keep_every != new.keep_every:
            step.is_pinned |= is_sure and is_milestone(step, ever_saved, old.keep_every)
            step.may_be_pinned |= is_milestone(step, sound, old.keep_every)
