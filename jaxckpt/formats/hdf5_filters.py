"""Which HDF5 datasets can be read without loading code."""

from typing import Any

_BUILT_IN = frozenset({1, 2, 3, 4, 5, 6, 32000})


def needs_plugin(settings: Any) -> bool:
    """Tell, from a dataset's creation properties, whether it has a filter that is not built in.

    For such a filter, HDF5 would search its plugin folders and load what it finds.
    """
    return any(settings.get_filter(n)[0] not in _BUILT_IN for n in range(settings.get_nfilters()))
