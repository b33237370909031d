"""Let all the hosts say which local steps they hold, and open one of those together."""

import dataclasses
from typing import Any

from jaxckpt.localtier.folder import HeldStep, RunFolder, Site, StepName, read_step, site_of
from jaxckpt.localtier.peers import OwnPieces, PeerSource
from jaxckpt.localtier.recovery import FoundStep, Holders, StepReport, find_steps
from jaxckpt.localtier.writing import HeldPieces
from jaxckpt.native import many_hosts
from jaxckpt.native.parts import Description
from jaxckpt.runtime import context


class Inventory:
    """The local steps of one run. Every process makes one, in the same call.

    Attributes:
        found: What all hosts together hold of each step. Only process 0 knows.
        unreadable: Why each folder that could not be read could not. Only process 0 knows.
    """

    def __init__(self, folder: RunFolder) -> None:
        meeting = context.meeting()
        self._folder = folder
        self._held: dict[StepName, HeldStep] = {}
        problem = None
        try:
            for name in folder.step_names():
                self._held[name] = read_step(folder.step(name), name)
        except OSError as error:
            problem = f"{folder.local} cannot be read: {error.strerror or error}."
        reports = [StepReport.of(step) for step in self._held.values()]
        messages = meeting.gather([site_of(folder.local, meeting.index), reports, problem])
        self.found: list[FoundStep] = []
        self.unreadable: list[str] = []
        if messages is not None:
            sites = [Site(*site) for site, _, _ in messages]
            by_process = [list(map(StepReport.from_fields, steps)) for _, steps, _ in messages]
            self.found = find_steps(sites, by_process)
            self.unreadable = list(dict.fromkeys(text for _, _, text in messages if text))
        meeting.broadcast(None)

    def open(self, name: StepName) -> PeerSource:
        """Open a step that is whole. Every process makes this call."""
        meeting = context.meeting()
        found = next((step for step in self.found if step.name == name), None)
        describer = meeting.on_first(lambda: found and found.describer)
        parts = self._held[name].parts if name in self._held else []
        own_values = {}
        for part in parts:
            if part.facts.has_own_values and part.facts.processes > 1:
                own = part.description
                own_values[part.owner] = many_hosts.own_values(own.table, own.shared, own.root)
        described = None
        if meeting.index == describer:
            described = min(parts, key=lambda part: part.owner).description.encode()

        messages = meeting.gather([described, list(own_values.items())])
        verdict = None
        if messages is not None:
            assert found is not None and found.holders is not None
            whole, shifts = _whole_description(messages, describer)
            verdict = [whole.encode(), shifts, found.holders.encode()]
        encoded, shifts, holders = meeting.broadcast(verdict)

        placements = []
        for part in parts:
            shared = int(part.description.table.first_piece[part.description.shared])
            shift = shifts[part.owner] if shifts else 0
            pieces = many_hosts.in_whole(part.placed.pieces, shared, shift)
            placements.append(dataclasses.replace(part.placed, pieces=pieces))
        own_pieces = OwnPieces(self._folder.step(name), Description.decode(encoded), placements)
        return PeerSource(own_pieces, Holders.decode(holders))


def sound_share(folder: RunFolder, name: StepName) -> HeldPieces | None:
    """Check every copy of a step, and return this process's share in uploading the sound ones.

    Every process makes this call, and gets None if some piece has no sound copy. It runs no
    collective, so any thread may make it.
    """
    inventory = Inventory(folder)
    whole = [step.name for step in inventory.found if step.holders is not None]
    if not context.meeting().on_first(lambda: name in whole):
        return None
    source = inventory.open(name)
    source.drop_damaged()
    return source.for_upload()


def _whole_description(messages: list[Any], describer: int) -> tuple[Description, list[int]]:
    """Return the state with every process's values, and how far each one's pieces move up."""
    one = Description.decode(messages[describer][0])
    by_owner = {owner: values for _, pairs in messages for owner, values in pairs}
    if not by_owner:
        return one, []
    values = [by_owner[owner] for owner in sorted(by_owner)]
    table, tree, shifts = many_hosts.joined(values, one.table, one.shared, one.root)
    return Description(tree, one.metadata, table, one.shared), shifts
