"""Ends a run at a signal, between two frames."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stop:
    """Until there is something to `wake`, the first signal raises `KeyboardInterrupt`. Later ones are ignored."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self.wake: Callable[[], None] | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        heeded = [number for number in SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # nohup's choice holds.
        earlier = {number: signal.signal(number, self._handle) for number in heeded}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _handle(self, number: int, frame: object) -> None:
        if self.signal is None:
            self.signal = signal.Signals(number)
            if self.wake is None:
                raise KeyboardInterrupt
            # The interrupted thread may hold the locks that `wake` needs.
            threading.Thread(target=self.wake, name="yolo_dali stopping").start()
