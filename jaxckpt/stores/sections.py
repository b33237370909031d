"""A range of a file as a file of its own, such as a member of an archive."""

from collections.abc import Callable, Sequence

from jaxckpt.stores.base import FileReader, Range


class Section(FileReader):
    """The bytes from `start` to `stop` of a file, which stays open when the section is closed.

    It has that file's name. If `fill` is given, the bytes are read through it, and not the file.
    """

    def __init__(
        self,
        whole: FileReader,
        start: int,
        stop: int,
        fill: Callable[[Sequence[Range]], None] | None = None,
    ) -> None:
        super().__init__(whole.folder, whole.name)
        self._fill = fill or whole.read
        self._start = start
        self._size = stop - start

    @property
    def size(self) -> int:
        return self._size

    def read(self, ranges: Sequence[Range]) -> None:
        if any(offset + len(buffer) > self._size for offset, buffer in ranges):
            raise EOFError(str(self))
        if ranges:
            self._fill([(self._start + offset, buffer) for offset, buffer in ranges])
