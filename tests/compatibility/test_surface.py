from pathlib import Path

from tests.compatibility.surface import surface


def test_public_surface_is_the_pinned_one():
    """A line of surface.txt may be added, or gain an optional argument at its end. No more."""
    pinned = Path(__file__).with_name("surface.txt").read_text().splitlines()
    assert list(surface()) == pinned
