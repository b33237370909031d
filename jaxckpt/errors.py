"""The errors that jaxckpt raises. Each also inherits the builtin that fits it."""


class CheckpointError(Exception):
    """The base of every jaxckpt error. A failure of the disk or network stays an `OSError`."""


class NotFoundError(CheckpointError, FileNotFoundError):
    """There is no checkpoint, side file or device where one was asked for."""


class CorruptError(CheckpointError, ValueError):
    """A file is damaged or cut short."""


class MismatchError(CheckpointError, ValueError):
    """A checkpoint does not fit the template, pattern or placement that was given."""


class UnsupportedError(CheckpointError, TypeError, ValueError):
    """A value cannot be stored, or a file is of a kind or version that cannot be read."""


class ExistsError(CheckpointError, FileExistsError):
    """Writing would replace something that must be kept."""
