"""What a run with a local tier promises, in terms of the saves that its user has made.

It knows nothing of attempts, lines or journals. The run's history is a list of saves, and a resume
must give the last of those that is durable, or whole on the host that asks.
"""

import enum
from dataclasses import dataclass, field
from pathlib import Path


class Counts(enum.Enum):
    """Whether a local copy may be used. It is open if a kill has cut what would have voided it."""

    YES = enum.auto()
    MAYBE = enum.auto()
    NO = enum.auto()


@dataclass(eq=False)
class Save:
    """One call that has saved. No two have the same weights.

    Attributes:
        host: The local folder of its job, if that had one.
        is_due: Whether it was due in the durable tier.
        files: The bytes of its local copy, if that was ever whole.
    """

    step: int
    weights: int
    host: Path | None
    is_due: bool
    files: dict[Path, bytes] = field(default_factory=dict, repr=False)
    counts: Counts = Counts.YES
    is_harmed: bool = False

    def is_whole(self):
        """Tell whether its local copy is as it was written."""
        same = [file.exists() and file.read_bytes() == data for file, data in self.files.items()]
        return bool(same) and all(same)

    def is_usable_on(self, host):
        return self.host == host and self.counts is not Counts.NO and self.is_whole()


@dataclass
class Diary:
    """The saves that lead up to the run's present state, oldest first, and the durable ones."""

    keep_last: int | None
    history: list[Save] = field(default_factory=list)
    durable: dict[int, Save] = field(default_factory=dict)

    def is_durable(self, save):
        return self.durable.get(save.step) is save

    def newest_durable(self):
        return self.durable[max(self.durable)] if self.durable else None

    def after(self, save):
        """Return the saves that came after one, or all for None."""
        return self.history[0 if save is None else self.history.index(save) + 1 :]

    def right_resumes(self, host):
        """Return each save that a resume on a host may give. None is a fresh start."""
        right = []
        for save in reversed(self.history):
            is_usable = save.is_usable_on(host)
            if self.is_durable(save) or (is_usable and save.counts is Counts.YES):
                return [*right, save]
            if is_usable:
                right.append(save)
        return [*right, None]

    def cut_uploads(self, host, start):
        """Return the saves up to `start` that were due, are newer than all durable, and count."""
        later = self.after(start)
        return [
            save
            for save in self.after(self.newest_durable())
            if save.is_due and save.host == host and save.counts is not Counts.NO
            if save not in later
        ]

    def kept_after(self, uploads):
        """Return the durable steps as they are once some saves have been uploaded."""
        steps = self.durable | {save.step: save for save in uploads}
        if not uploads or self.keep_last is None:
            return steps
        return {step: steps[step] for step in sorted(steps)[-self.keep_last :]}

    def void(self, saves, *, surely=True):
        for save in saves:
            if surely:
                save.counts = Counts.NO
            elif save.counts is Counts.YES:
                save.counts = Counts.MAYBE
