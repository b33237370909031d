"""Watching what is read from local files."""

from jaxckpt.stores.local import LocalReader


def record_reads(patch):
    """Return a list that gains the length of every range that is read, while the patch lasts."""
    lengths, read = [], LocalReader.read

    def spy(file, ranges):
        lengths.extend(len(buffer) for _, buffer in ranges)
        read(file, ranges)

    patch.setattr(LocalReader, "read", spy)
    return lengths
