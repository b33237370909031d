"""Our own format, as the registry lists it. `operations/opening.py` opens it before any other."""

from jaxckpt.formats.format import Format
from jaxckpt.formats.native.commit import check_destination
from jaxckpt.formats.native.reader import NativeSource
from jaxckpt.formats.native.saving import NativeSave

FORMAT = Format(
    name=NativeSource.format,
    plan_save=NativeSave,
    check_destination=check_destination,
    takes_base_and_compress=True,
)
