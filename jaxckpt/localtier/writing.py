"""The local save of one step, as a queue's worker runs it.

Every process writes its own part, and then the copies that it has received. Each part is committed
as a checkpoint is: its data is made durable, and then the file that lists it appears in one step.
The step is whole once all have said so. If one has failed, all remove it, and nothing is raised:
the durable tier carries on.
"""

import contextlib
import errno
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from jaxckpt.localtier.copies import Copy
from jaxckpt.localtier.folder import (
    PART,
    WHOLE,
    HeldOpenStore,
    KeptSteps,
    Part,
    PrivateStore,
    RunFolder,
    StepFacts,
    StepName,
)
from jaxckpt.native import many_hosts
from jaxckpt.native.manifest import block_count, ranges
from jaxckpt.native.parts import Description, PartSource
from jaxckpt.native.plan import PIECE, SavePlan
from jaxckpt.native.write import FileNames, PieceLocations, write_pieces
from jaxckpt.runtime import context
from jaxckpt.runtime.context import log_done
from jaxckpt.sources.base import Source
from jaxckpt.sources.fingerprints import require_same
from jaxckpt.stores import Store, names
from jaxckpt.text import printable, without_secrets
from jaxckpt.tree.encoding import pack

_ANY_SIZE = 2**48
"""A process's own part goes into as few files as keep the disk busy, since all are held open."""


class HeldPieces(NamedTuple):
    """This process's share of a local step, from which it can take its part in an upload."""

    plan: SavePlan
    store: Store
    placed: PieceLocations

    def open(self) -> Source:
        """Return a source of the pieces in the plan. Each block is checked as it is read."""
        return PartSource(self.store, Description.of(self.plan), self.placed)

    def digest(self) -> int:
        """Return this process's term of a sum that stands for the step's arrays.

        The sum does not depend on which process has which pieces. Without arrays, it stands for
        the tree, as it does when a durable step is saved again.
        """
        plan = self.plan
        table = plan.table
        if not len(table.types):
            return xxh3_64_intdigest(pack(plan.tree.as_fields()))
        own = self.placed.only(np.isin(self.placed.pieces, plan.pieces), table)
        blocks = ranges(table.first_block[own.pieces], block_count(table.sizes_of(own.pieces)))
        # Inside a `PerProcess`, a block has another number in its part than in the whole.
        is_shared = blocks < table.first_block[table.first_piece[plan.shared]]
        factors = np.where(is_shared, 2 * blocks + 1, 1).astype(np.uint64)
        return int((np.frombuffer(own.checksums, "<u8")[::2] * factors).sum())


@dataclass(frozen=True)
class LocalOutcome:
    """How a local save has ended. The texts are the same on every host.

    Attributes:
        held: What this process has written, if the step is whole.
        failure: Why it is not, if it is not.
        wiped: What has been found missing of the step before it.
        is_unchanged: Whether it has the arrays of the earlier save that it replaces.
    """

    held: HeldPieces | None
    failure: str | None
    wiped: str | None
    is_unchanged: bool = False


@dataclass(frozen=True)
class LocalSave:
    """One step that is to be written to every host's own folder.

    Attributes:
        before: The step that this process has written last, which should still be there.
        replaces: An earlier local save of the same step, which is not durable.
        run: The run's own folder, which is only named.
        plan: Which pieces of the state this process would write to the durable tier.
        sent: Those of them that it has sent to a partner.
        replicas: The pieces that it writes besides, because it holds a replica.
        snapshot: Its copy of all those. It stays open only if the upload will need it.
        copies: What it has received from others. This list is emptied as they are written.
    """

    folder: RunFolder
    kept: KeptSteps
    name: StepName
    before: StepName | None
    replaces: HeldPieces | None
    run: Store
    time: float
    is_for_upload: bool
    plan: SavePlan
    sent: np.ndarray
    replicas: np.ndarray
    snapshot: Source
    copies: list[Copy]

    def finish(self) -> LocalOutcome:
        """Write and commit. Every process calls this."""
        started = time.monotonic()
        meeting = context.meeting()
        with contextlib.ExitStack() as closing:
            closing.enter_context(self.snapshot)
            facts = self._agree_on_facts()
            wiped = self._find_wiped()
            self.kept.make_room_for(self.name)
            held = None
            failure = None
            digests: dict[int, bytes] = {}
            # The writes get a context of their own, in which no other host's error can be raised.
            # So whatever fails here is this host's own disk.
            with meeting.keeping_alive(), context.using(context.Context()):
                try:
                    held = self._write_parts(facts, meeting.index, digests)
                except OSError as error:
                    failure = f"{self.folder.local} cannot be written: {error.strerror or error}"
            change = None
            if held is not None and self.replaces is not None:
                change = (held.digest() - self.replaces.digest()) % 2**64
            message = _Message(failure, wiped, list(digests.items()), change)
            failure, wiped, is_unchanged = meeting.decide(message, _judge)
            if failure is not None:
                self.kept.give_up(self.name)
                if self.is_for_upload:
                    closing.pop_all()
                return LocalOutcome(None, failure, wiped)
        store = self.folder.step(self.name)
        with contextlib.suppress(OSError):  # Another process with this folder may have been first.
            store.touch(WHOLE)
        log_done("Saved locally", store, self.plan.nbytes, started)
        return LocalOutcome(held, None, wiped, is_unchanged)

    def _agree_on_facts(self) -> StepFacts:
        """Check that all hosts save the same state, and take the time from process 0."""
        meeting = context.meeting()
        saved_at = self.time
        if meeting.count > 1:
            saved_at = require_same(self.plan.fingerprints, told=saved_at)
        return StepFacts(
            run=printable(without_secrets(self.run)),
            time=saved_at,
            is_for_upload=self.is_for_upload,
            processes=meeting.count,
            has_own_values=many_hosts.has_own_values(self.snapshot.outline.root),
        )

    def _find_wiped(self) -> str | None:
        if self.before is not None:
            with contextlib.suppress(OSError):  # The write will meet that too.
                if not any(name.endswith(PART) for name in self.folder.step(self.before).names()):
                    return f"{self.folder.local} has lost step {self.before.step}"
        return None

    def _write_parts(self, facts: StepFacts, index: int, digests: dict[int, bytes]) -> HeldPieces:
        """Write all parts. `digests` gets a hash of each owner's pieces that have travelled."""
        store = self.folder.step(self.name)
        store.prepare()
        description = Description.of(self.plan)
        unsent = self.plan.pieces[~np.isin(self.plan.pieces, self.sent)]
        save = names.new_name()
        writer = _PartWriter(store, FileNames(save, index), description, self.snapshot)
        sent = writer.write(self.sent, _ANY_SIZE)
        others = writer.write(np.concatenate([unsent, self.replicas]), _ANY_SIZE)
        placed = PieceLocations.joined([sent, others], description.table)
        held = HeldOpenStore(store, [file.name for file in placed.files])
        _commit(store, save, Part(facts, index, len(self.plan.pieces), description, placed))
        digests[index] = xxh3_128_digest(sent.checksums)

        while self.copies:
            copy = self.copies.pop()
            description, pieces, source = copy.open()
            save = names.new_name()
            # A piece that has come in two rounds is joined, so a thread takes few at a time.
            received = _PartWriter(store, FileNames(save, index), description, source).write(
                pieces, PIECE
            )
            _commit(store, save, Part(facts, copy.owner, 0, description, received, is_copy=True))
            digests[copy.owner] = xxh3_128_digest(received.checksums)
        return HeldPieces(self.plan, held, placed)


class _PartWriter(NamedTuple):
    store: PrivateStore
    file_names: FileNames
    description: Description
    source: Source

    def write(self, pieces: np.ndarray, file_bytes: int) -> PieceLocations:
        table = self.description.table
        written = write_pieces(
            self.source, table, pieces, self.store, self.file_names, file_bytes=file_bytes
        )
        return PieceLocations.joined(written, table)


def _commit(store: PrivateStore, save: str, part: Part) -> None:
    """Publish the file that lists a part, if all its data is still there."""
    store.sync()
    scratch = names.scratch_file(save, "part")
    store.publish(f"{save}{PART}", part.encode(), replace=True, scratch=scratch)
    entries = store.entries(file.name for file in part.placed.files)
    for file in part.placed.files:
        if file.name not in entries or entries[file.name].size != file.size:
            raise OSError(errno.ENOENT, "Something else has removed the files as they were written")


class _Message(NamedTuple):
    """What one process says once it has written, or has failed to. It is plain data.

    Attributes:
        digests: A hash of each owner's pieces that it has sent or received.
        change: How its `HeldPieces.digest` differs from that of the save that it replaces.
    """

    failure: str | None
    wiped: str | None
    digests: list[tuple[int, bytes]]
    change: int | None


def _judge(received: list[Any]) -> list[Any]:
    """Return the last three fields of a `LocalOutcome`, given each process's `_Message`."""
    messages = [_Message(*fields) for fields in received]
    failures = _by_process([message.failure for message in messages])
    first_digests: dict[int, bytes] = {}
    for message in messages:
        for owner, digest in message.digests:
            if first_digests.setdefault(owner, digest) != digest:
                failures.append(f"the copy of process {owner} was changed on its way")
    wiped = _by_process([message.wiped for message in messages])
    changes = [message.change for message in messages if message.change is not None]
    is_unchanged = len(changes) == len(messages) and sum(changes) % 2**64 == 0
    return [_first_and_count(failures), _first_and_count(wiped), is_unchanged]


def _by_process(texts: list[str | None]) -> list[str]:
    if len(texts) == 1:
        return [text for text in texts if text is not None]
    return [f"on process {index}, {text}" for index, text in enumerate(texts) if text is not None]


def _first_and_count(texts: list[str]) -> str | None:
    if len(texts) > 1:
        return f"{texts[0]} (and {len(texts) - 1} more like it)"
    return texts[0] if texts else None
