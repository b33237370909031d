"""The logger `jaxckpt`. It has no handler of ours, so it is quiet until a program adds one."""

import logging
import time

from jaxckpt.text import printable, scrubbed, size, without_secrets

LOGGER = logging.getLogger("jaxckpt")


def _hide_secrets(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (shown := scrubbed(message)) != message:
        record.msg, record.args = shown, ()
    return True


LOGGER.addFilter(_hide_secrets)


def log_done(verb: str, location: object, nbytes: int, started: float) -> None:
    """Log a save, a restore or a deletion that began at a time of `time.monotonic`."""
    if not LOGGER.isEnabledFor(logging.INFO):
        return
    where = printable(without_secrets(location))
    seconds = time.monotonic() - started
    LOGGER.info("%s %s: %s (%d bytes) in %.3f s", verb, where, size(nbytes), nbytes, seconds)
