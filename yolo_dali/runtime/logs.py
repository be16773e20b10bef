"""Keeps a file name from breaking a line or steering a terminal, in our logs and on the command line."""

from __future__ import annotations

import logging

LOGGERS = ("yolo_dali", "yolo_dali.fallback")  # A logger's filter does not see its children's records.


def printable(text: str) -> str:
    """Spells control characters, and bytes that are not text, as Python's escapes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def escape_logs() -> None:
    for name in LOGGERS:
        logging.getLogger(name).addFilter(_escape_arguments)


def _escape_arguments(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(value if str(value).isprintable() else printable(str(value)) for value in record.args)
    return True
