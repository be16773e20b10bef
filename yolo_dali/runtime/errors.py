"""The package's own errors. Only `NotExact` leads to a fallback; any other reaches the caller."""


class Unreadable(AssertionError):
    """A source gives no picture. YOLOv5 raises `AssertionError` for that, and its callers catch it."""


class NotExact(Exception):
    """A decoder cannot give OpenCV's bytes for this input. The message says why."""


class Damaged(NotExact):
    """The input breaks its format. Each decoder hides damage in its own way."""


class Interrupted(NotExact):
    """The stream does not go on from what came before, as after a cut, a join or a loss."""


class Retouched(NotExact):
    """The stream has FFmpeg do more to its pictures than decode them. A camera will go on doing so."""


class CardFailure(NotExact, RuntimeError):
    """The driver, an engine or DALI has failed, or memory has run out."""

    @classmethod
    def of(cls, error: Exception | str) -> "CardFailure":
        is_full = isinstance(error, MemoryError) or "out of memory" in str(error).lower().replace("_", " ")
        return cls("the GPU ran out of memory" if is_full else str(error).strip().partition("\n")[0])
