"""What a user can know of a run from the log of test_kills.py, and since when.

A call takes effect at some moment between its two lines, and one that was killed may have had no
effect. So each fact has a time from which it is certain, and one from which it is in doubt.
"""

from collections import defaultdict
from dataclasses import dataclass

from tests.run.kill_log import NEVER, Entry


@dataclass(eq=False)
class Save:
    """One call of `run.save`, with the lines of the log at which its fate changed.

    Attributes:
        options: Those of its `Run`.
        ended: When it was announced, or its trainer was dead. Until then it may delete steps.
        durable: When it was announced, or a trainer resumed from it.
        doubted: When the trainer began to save its step again, or to rewind past it.
        gone: When it had certainly been replaced or rewound, or had failed.
    """

    step: int
    weights: int
    life: int
    options: dict
    began: int
    ended: float = NEVER
    durable: float = NEVER
    doubted: float = NEVER
    gone: float = NEVER
    is_announced: bool = False

    def stands(self, start, end):
        """Tell whether it was durable and beyond doubt for a whole span."""
        return self.durable < start and end < self.doubted

    def may_stand(self, start, end):
        return self.began < end and start < self.gone


@dataclass(eq=False)
class Report:
    """One call of `run.report`.

    Attributes:
        asked: When the evaluator asked `follow` for the step.
        is_clear: Whether the step can have had no other weights from then until its end.
    """

    call: Entry
    save: Save
    asked: int
    is_clear: bool

    @property
    def score(self):
        return self.call["score"]

    def stands(self, start, end):
        """Tell whether it was acknowledged and beyond doubt for a whole span."""
        is_acknowledged = self.call.has_returned and self.call.ended < start
        return is_acknowledged and self.is_clear and end < self.save.doubted

    def may_stand(self, start, end):
        return self.call.began < end and start < self.save.gone


class Story:
    def __init__(self, entries):
        self.entries, self.saves, self.reports = entries, {}, []
        self.rewinds = [call for call in self.named("rewind") if not call.error]
        self.asked = {}
        """For each call of the evaluator, when it had last asked `follow` for a step."""
        self._by_step, self._newest = defaultdict(list), []
        self._read_trainers()
        self._read_evaluators()

    def named(self, *names):
        return [entry for entry in self.entries if entry.name in names]

    def answers(self, *names):
        return [entry for entry in self.named(*names) if entry.has_returned]

    def possible(self, step, start, end):
        """Return the saves that may have been a step at some moment of a span."""
        return [save for save in self._by_step[step] if save.may_stand(start, end)]

    def may_be_rewound(self, step, start, end):
        return any(one["step"] < step and one.overlaps(start, end) for one in self.rewinds)

    def newest(self, call):
        """Return the newest step that was announced before a call, and not rewound. Or -1."""
        before = [step for line, step in self._newest if line < call.began]
        targets = [one["step"] for one in self.rewinds if one.overlaps(call.began, call.ended)]
        return min([before[-1] if before else -1, *targets])

    def _read_trainers(self):
        options = {}
        for entry in (entry for entry in self.entries if entry.role == "trainer"):
            if entry.name == "started":
                options = entry["options"]
            elif entry.name == "save":
                self._begin(Save(entry["step"], entry["weights"], entry.life, options, entry.began))
            elif entry.name == "announced":
                save = self.saves[entry["weights"]]
                save.ended, save.is_announced = entry.ended, True
                earlier = [one for one in self._by_step[save.step] if one.began < save.began]
                self._confirm(save, entry.ended, in_place_of=earlier)
            elif entry.name == "resume" and entry.result and entry.result["weights"] in self.saves:
                save = self.saves[entry.result["weights"]]
                others = [one for one in self._above(save.step - 1) if one is not save]
                self._confirm(save, entry.ended, in_place_of=others)
            elif entry.name == "rewind" and not entry.error:
                self._rewind(entry)
            elif entry.name == "killed":
                for save in self.saves.values():
                    save.ended = min(save.ended, entry.ended)

    def _above(self, step):
        return [save for save in self.saves.values() if save.step > step]

    def _begin(self, save):
        for earlier in self._by_step[save.step]:
            earlier.doubted = min(earlier.doubted, save.began)
        self._by_step[save.step].append(save)
        self.saves[save.weights] = save

    def _confirm(self, save, line, in_place_of):
        save.durable = min(save.durable, line)
        self._newest.append((line, save.step))
        for other in in_place_of:
            other.gone = min(other.gone, line)

    def _rewind(self, call):
        self._newest.append((call.began, call["step"]))
        for save in self._above(call["step"]):
            save.doubted = min(save.doubted, call.began)
            if call.has_returned:
                save.gone = min(save.gone, call.ended)

    def _read_evaluators(self):
        asked = 0
        for entry in (entry for entry in self.entries if entry.role == "evaluator"):
            if entry.name == "follow":
                asked = entry.began
            self.asked[entry] = asked
            if entry.name == "report" and (save := self.saves.get(entry["weights"])):
                is_clear = self.possible(save.step, asked, entry.ended) == [save]
                self.reports.append(Report(entry, save, asked, is_clear))
