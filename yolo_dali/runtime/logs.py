"""The package's two loggers. A file name in a message cannot break a line or steer a terminal."""

import logging

log, fallback_log = logging.getLogger("yolo_dali"), logging.getLogger("yolo_dali.fallback")


def printable(text: str) -> str:
    """Spells control characters, and bytes that are not text, as Python's escapes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _escape_arguments(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(value if str(value).isprintable() else printable(str(value)) for value in record.args)
    return True


log.addFilter(_escape_arguments)
fallback_log.addFilter(_escape_arguments)  # A logger's filter does not see its children's records.
