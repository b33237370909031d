"""Keep what a read has decompressed for the next read of the same call, and for no longer.

A compressed chunk can only be decoded whole, and the next region may well lie in the same one. But
a chunk may be as large as its array, so a source that stays open must not go on holding it.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any, TypeVar

from jaxckpt.runtime import context

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


def keep(owner: object, makers: Mapping[K, Callable[[], T]]) -> list[T]:
    """Return what each function makes, or what it has made already for the same owner and key.

    A value stays for as long as it is among the last that some thread of this call has asked of
    its owner. So threads that read neighbouring regions decode their chunk once between them.
    """
    slots = context.tally(_Slots).hold(owner, list(makers))
    return [slot.value(make) for slot, make in zip(slots, makers.values(), strict=True)]


class _Slot:
    """One value, which the first thread to want it makes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._value: Any = None

    def value(self, make: Callable[[], Any]) -> Any:
        with self._lock:
            if self._value is None:
                self._value = make()
            return self._value


class _Slots:
    """The slots of one call. Only the threads that use a slot keep it alive."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_owner: MutableMapping[
            object, tuple[weakref.WeakValueDictionary[Any, _Slot], threading.local]
        ] = weakref.WeakKeyDictionary()

    def hold(self, owner: object, keys: list[Any]) -> list[_Slot]:
        """Return some slots, and let go of the others that this thread has held of their owner."""
        with self._lock:
            if owner not in self._by_owner:
                self._by_owner[owner] = weakref.WeakValueDictionary(), threading.local()
            shared, of_this_thread = self._by_owner[owner]
            slots = [shared.setdefault(key, _Slot()) for key in keys]
        of_this_thread.slots = slots
        return slots

    def warnings(self) -> list[str]:
        return []
