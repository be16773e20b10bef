"""Starting or ending a video decoder waits for the whole card, which ruins a CUDA graph that is being captured."""

import contextlib
import functools
import gc
import time
from collections.abc import Iterator
from typing import Any

import torch
from cuda.bindings import driver as cuda

from yolo_dali.runtime import core
from yolo_dali.runtime.forks import WhileNeeded

POLL_SECONDS = 0.005

_hold, _let_go = core.function("hold_sessions", None, waits=True), core.function("let_sessions_go", None)


@contextlib.contextmanager
def no_decoder_starts_or_ends() -> Iterator[None]:
    """Holds back every decoder's start and end. The garbage collector pauses too, since it may end a decoder."""
    with _collector_off():
        _hold()
        try:
            yield
        finally:
            _let_go()


@WhileNeeded
def _collector_off() -> Iterator[None]:
    collects = gc.isenabled()
    gc.disable()
    yield
    if collects:
        gc.enable()


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Holds decoders back during the program's own captures too, for as long as a loader may start any."""
    with _guarded():
        stream = torch.cuda.graph.default_capture_stream  # Another thread may have begun one already.
        while stream is not None and cuda.cuStreamIsCapturing(stream.cuda_stream)[1]:
            time.sleep(POLL_SECONDS)
        yield


@WhileNeeded
def _guarded() -> Iterator[None]:
    """Wraps torch's `capture_begin`, since neither torch nor CUDA announces a capture."""
    graphs: Any = torch.cuda.CUDAGraph
    begin = graphs.capture_begin

    @functools.wraps(begin)
    def begin_guarded(graph: Any, *arguments: Any, **settings: Any) -> None:
        with contextlib.ExitStack() as guard:
            guard.enter_context(no_decoder_starts_or_ends())
            begin(graph, *arguments, **settings)
            graph.capture_end = functools.partial(_end, graph, guard.pop_all())

    graphs.capture_begin = begin_guarded
    yield
    if graphs.capture_begin is begin_guarded:
        graphs.capture_begin = begin


def _end(graph: Any, guard: contextlib.ExitStack) -> None:
    del graph.capture_end
    with guard:
        graph.capture_end()
