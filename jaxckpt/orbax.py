"""Arguments with which Orbax's own `CheckpointManager` stores an item in jaxckpt's format."""

import asyncio
import dataclasses
from concurrent.futures import Future
from typing import Any

import orbax.checkpoint as ocp

from jaxckpt.api.inspect import inspect
from jaxckpt.api.registry import OWN
from jaxckpt.api.restore import restore
from jaxckpt.api.save import PreparedSave
from jaxckpt.errors import CorruptError, NotFoundError
from jaxckpt.formats.orbax import handlers
from jaxckpt.hosts.meeting import meet
from jaxckpt.runtime import context
from jaxckpt.runtime.save_queue import SaveFuture
from jaxckpt.sources.live import SnapshotMemory, state_to_save
from jaxckpt.stores import open_store
from jaxckpt.stores.destination import Destination

__all__ = ["Restore", "Save"]


@dataclasses.dataclass
class Save(ocp.args.CheckpointArgs):  # type: ignore[misc]
    """Use it in place of `ocp.args.StandardSave`, alone or in a `Composite`.

    The manager's `save` returns once the state is copied, and the rest runs in the background.

    Args:
        state: Any pytree, as for `jaxckpt.save`.

    Examples:
        >>> import orbax.checkpoint as ocp
        >>> with ocp.CheckpointManager(os.path.abspath("managed")) as manager:
        ...     manager.save(0, args=jaxckpt.orbax.Save(state))
        True
    """

    state: Any


class Restore(ocp.args.CheckpointArgs):  # type: ignore[misc]
    """Use it in place of `ocp.args.StandardRestore`. It also reads the steps that Orbax wrote.

    Args:
        like: A template, as for `jaxckpt.restore`.
        **options: The keyword arguments of `jaxckpt.restore`.

    Examples:
        >>> import orbax.checkpoint as ocp
        >>> with ocp.CheckpointManager(os.path.abspath("managed")) as manager:
        ...     _ = manager.save(0, args=jaxckpt.orbax.Save(state))
        ...     manager.wait_until_finished()
        ...     manager.restore(0, args=jaxckpt.orbax.Restore(state, to="numpy"))["params"]["b"]
        array([0., 0.], dtype=float32)
    """

    def __init__(self, like: Any = None, **options: Any) -> None:
        self.like, self.options = like, options


class _Handler(ocp.AsyncCheckpointHandler):  # type: ignore[misc]
    """A manager makes one for each item. It keeps the memory of the state's copy between saves."""

    def __init__(self) -> None:
        self._memory = SnapshotMemory()
        self._last: SaveFuture | None = None

    @classmethod
    def typestr(cls) -> str:
        return handlers.OURS

    async def async_save(self, directory: Any, args: Save) -> list[Future[Any]]:
        return self._start(directory, args)

    def save(self, directory: Any, args: Save) -> None:
        for future in self._start(directory, args):
            future.result()

    def _start(self, directory: Any, args: Save) -> list[Future[Any]]:
        # Orbax empties and makes the folder on another thread, and this future ends after that.
        created = ocp.future.CommitFutureAwaitingContractedSignals(asyncio.sleep(0))
        if self._last is not None:
            self._last.join()  # A manager does not wait for a save that it has given up.
        destination = Destination(open_store(str(directory)), beside_others=True)
        with context.Call(meet("save")) as call:
            live = state_to_save(args.state, None)
            save = PreparedSave(live, OWN, destination)
            self._last = save.start(live, call, self._memory, folder_made=created)
        # The manager reports a failure, unless it has cancelled the save and removed the folder.
        self._last.add_done_callback(SaveFuture.exception)  # type: ignore[arg-type]
        return [created, self._last]

    def restore(self, directory: Any, args: Restore) -> Any:
        try:
            return restore(str(directory), args.like, **args.options)
        except NotFoundError:
            self.metadata(directory)  # This raises if it is the item that is absent.
            raise

    def metadata(self, directory: Any) -> Any:
        try:
            return inspect(str(directory)).tree
        except NotFoundError as error:
            # The step is committed. A script would take `FileNotFoundError` for a new run.
            raise CorruptError(f"An item of this step is damaged. {error}") from None

    def close(self) -> None:
        self._memory.free()


ocp.args.register_with_handler(_Handler, for_save=True)(Save)
ocp.args.register_with_handler(_Handler, for_restore=True)(Restore)
