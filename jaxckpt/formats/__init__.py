"""File formats. Each is read as a `Source`."""
