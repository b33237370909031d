"""The length of an axis while a graph is read: perhaps known, and perhaps equal to others."""

from collections.abc import Sequence


class Length:
    """One length. Those that are known to be equal lead to the same one."""

    def __init__(self, value: int | None = None) -> None:
        self.value = value
        self.same = self

    def find(self) -> "Length":
        """Return the length that represents all those known to be equal to this one."""
        length = self
        while length.same is not length:
            # Each link is pointed past its successor, which shortens the chain for the next call.
            following = length.same
            length.same = following.same
            length = following
        return length


Lengths = list[Length]


def join(*shapes: Sequence[Length]) -> None:
    """Note that some shapes are equal, as far as the shortest goes."""
    for lengths in zip(*shapes, strict=False):
        first, *others = sorted(
            (length.find() for length in lengths), key=lambda length: length.value is None
        )
        for other in others:
            if other.value is None:
                other.same = first
