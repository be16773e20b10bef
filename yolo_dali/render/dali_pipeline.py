"""The DALI pipeline that makes `im`."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from nvidia.dali import Pipeline, fn

from yolo_dali.device.card import Card
from yolo_dali.runtime.errors import CardFailure
from yolo_dali.runtime.forks import leak, leak_at_fork

MAX_CAUSE_CHARACTERS = 600

# Takes and returns a DLPack capsule.
Operator = Callable[[Any], Any]

_pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()

# DALI runs one Python operator at a time, so more pipelines would gain nothing. A fork must not come during one.
_operating = threading.Lock()


class Stage:
    """Threads take turns at it, each with one flat sample: DALI spends as long on a small one as on a whole run.

    Its pipeline is built when it is needed, since an error ruins one.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pipeline: Pipeline | None = None
        self._operators: list[Operator] = []
        self._errors: list[BaseException] = []
        self._turn = threading.Lock()

    @contextlib.contextmanager
    def running(self, sample: Any, operator: Operator, stream: int | None = None) -> Iterator[Any]:
        """Gives DALI's own buffers, to be copied within the block."""
        with self._turn:
            pipeline, self._pipeline = self._pipeline, None
            self._operators[:] = [operator]
            try:
                pipeline = pipeline or self._build()
                pipeline.feed_input("pictures", [sample], cuda_stream=stream)
                with _operating:
                    (outputs,) = pipeline.run()
            except RuntimeError as error:
                cause = " ".join(str(error).split())[:MAX_CAUSE_CHARACTERS]
                raise (self._errors.pop() if self._errors else CardFailure.of(f"DALI failed: {cause}")) from None
            yield outputs
            self._pipeline = pipeline

    def release(self) -> None:
        """A pipeline that is in use stays: its loader will release it."""
        self._pipeline = None

    def _build(self) -> Pipeline:
        operators, errors, on_gpu = self._operators, self._errors, self._device.type == "cuda"

        def operate(samples: list[Any]) -> list[Any]:
            """It must not refer to its pipeline, or neither is ever freed."""
            try:
                return [operators.pop()(*samples)]
            except BaseException as error:
                errors.append(error)  # DALI would pass on only its text, even that of a Ctrl-C.
                raise

        # Our threads already run ahead of the consumer, and this executor costs half as much as the others.
        pipeline = Pipeline(
            batch_size=1, num_threads=1, device_id=self._device.index if on_gpu else None,
            prefetch_queue_depth=1, exec_async=False, exec_pipelined=False, exec_dynamic=False,
        )  # fmt: skip
        with pipeline:
            pictures = fn.external_source(name="pictures", device="gpu" if on_gpu else "cpu", no_copy=True)
            settings = {"batch_processing": True, "synchronize_stream": False}
            pipeline.set_outputs(fn.dl_tensor_python_function(pictures, function=operate, **settings))
        pipeline.build()
        _pipelines.add(pipeline)
        leak_at_fork(pipeline)
        return pipeline


class CardStage(Stage):
    """Get it with `card.keep`."""

    def __init__(self, card: Card) -> None:
        super().__init__(card.device)
        self.stream = card.new_stream()
        self.peak_bytes = 0  # DALI keeps its last input, and a buffer for its largest output.

    def release(self, above_bytes: int = -1) -> None:
        if self.peak_bytes > above_bytes:
            self.peak_bytes = 0
            super().release()


def _disown_pipelines() -> None:
    """At a forked child's exit, DALI would wait for threads that were not copied."""
    _operating.release()
    for pipeline in _pipelines:
        leak(pipeline._pipe)
        pipeline._pipe = None


os.register_at_fork(before=_operating.acquire, after_in_parent=_operating.release, after_in_child=_disown_pipelines)
