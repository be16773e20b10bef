"""A loader's cameras, as they come and go."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Literal

from yolo_dali.live.address import Address, Kind
from yolo_dali.live.camera import Camera
from yolo_dali.live.mailbox import Mailbox, Slot, View
from yolo_dali.render.placement import Placement
from yolo_dali.runtime.logs import log
from yolo_dali.runtime.threads import Stopped
from yolo_dali.sources.redaction import without_secrets

UNFIT_FOR_FILE_NAMES = re.compile("[|@#!¡·$€%&()=?¿^*;:,¨´><+]")  # noqa: RUF001
CLOSED = "this LoadStreams is closed, so its cameras cannot change; make a new one"

OnError = Literal["raise", "retry", "skip"]
Vet = Callable[[Slot], None]  # Looks at a camera that has started, and may raise.


class Fleet:
    """Any thread may add and remove cameras. Only one thread at a time may collect their frames."""

    def __init__(self, mailbox: Mailbox, placement: Placement, vid_stride: int, timeout: float, on_error: OnError):
        self.mailbox, self.group = mailbox, mailbox.group
        self._settings, self._on_error = (placement, vid_stride, timeout), on_error
        self._named: set[Slot] = set()  # This includes the cameras that are still opening.
        self._was_empty = False

    @property
    def slots(self) -> list[Slot]:
        return self.mailbox.slots

    def add(self, addresses: Sequence[Address], vet: Vet, patience_seconds: float = 0) -> list[str]:
        """Adds all the cameras or none, and returns their names. A camera that may start late gets the patience."""
        cameras = [self._camera(address) for address in addresses]
        slots = [camera.slot for camera in cameras]
        try:
            for camera in cameras:
                camera.slot.group.serve(f"camera {camera.slot.name}", camera.run)
            self.mailbox.wait_for_first_try([camera.slot for camera in cameras if not camera.may_start_late])
            self.mailbox.wait_for_first_try(slots, patience_seconds)
            _check(slots, vet)
            self.mailbox.admit(slots)
        except BaseException as error:
            for slot in slots:
                self._dismiss(slot)
            if isinstance(error, Stopped):
                self.group.raise_failure()
                raise RuntimeError(CLOSED) from None
            raise
        return [slot.name for slot in slots]

    def remove(self, name: str) -> None:
        with self.group.lock:  # Of two threads that remove one name, one is told that it is gone.
            if self.group.stopped:
                raise RuntimeError(CLOSED)
            if not (slot := next((slot for slot in self.slots if slot.name == name), None)):
                shown = repr(without_secrets(name)) if isinstance(name, str) else f"by a {type(name).__name__}"
                raise ValueError(f"no camera is named {shown}; use a name from add() or from `sources`")
            self._dismiss(slot)

    def collect(self, patience_seconds: float, vet: Vet) -> list[View]:
        """Returns each camera's frame, or nothing if no new one came in time. Raises `Stopped` at the end."""
        if (is_empty := not self.slots) and not self._was_empty and not self.group.stopped:
            log.warning("LoadStreams has no cameras; waiting for another thread to add() one, or to close()")
        self._was_empty = is_empty
        views = self.mailbox.collect(patience_seconds)
        is_over = not views and self.mailbox.is_over()  # Asked first, so that no failure passes for an end.
        _check(self.slots, vet)
        if is_over:
            raise Stopped
        return views

    def _camera(self, address: Address) -> Camera:
        with self.group.lock:
            name = _free_name(address, {slot.name for slot in self._named})
            self._named.add(slot := Slot(self.mailbox, name, address.shown))
        may_start_late = self._on_error == "skip" or (self._on_error == "retry" and address.kind is not Kind.FILE)
        return Camera(address, slot, *self._settings, may_start_late)

    def _dismiss(self, slot: Slot) -> None:
        self.mailbox.dismiss(slot)
        with self.group.lock:
            self._named.remove(slot)


def _free_name(address: Address, taken: set[str]) -> str:
    """Numbers a repeated address ahead of any suffix: detect.py names its files after the stem."""
    if address.name in taken:
        raise ValueError(f"a camera is already named {address.name!r}; remove() it first, or choose another name")
    name, copy = address.name or UNFIT_FOR_FILE_NAMES.sub("_", address.shown), 1
    stem, suffix = os.path.splitext(name)
    while name in taken:
        copy += 1
        name = f"{stem}_{copy}{suffix}"
    return name


def _check(slots: Sequence[Slot], vet: Vet) -> None:
    for slot in slots:
        if slot.failure:
            raise slot.failure
    for slot in slots:
        if slot.has_started:
            vet(slot)
