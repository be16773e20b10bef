"""The program's own CUDA graphs, captured while loaders run."""

import threading
import time

import pytest
import torch

from harness import corpus
from tests.support import eventually
from yolo_dali import LoadImages, LoadStreams, release


@pytest.mark.parametrize("kind", [LoadImages, LoadStreams])
def test_torch_is_left_as_it_was(card, long_clip, kind):
    begin = torch.cuda.CUDAGraph.capture_begin
    with kind(long_clip, 64) as loader:
        next(loader)
        assert torch.cuda.CUDAGraph.capture_begin.__wrapped__ is begin
    eventually(lambda: torch.cuda.CUDAGraph.capture_begin is begin)


@pytest.mark.gpu
@pytest.mark.parametrize("is_own_thread", [True, False])
def test_captures_succeed_and_the_loader_stays_on_the_card(tmp_path, is_own_thread):
    for seed in range(12):
        corpus.video(tmp_path / f"{seed}.mp4", (200 + 32 * seed, 400), 8, ["h264", "hevc"][seed % 2], seed=seed)
        corpus.image(tmp_path / f"{seed}.jpg", (200 + 32 * seed, 400), seed=seed)
    values, routes = torch.rand(99, device="cuda"), []

    def capture():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = values.sin()
            time.sleep(0.02)
        graph.replay()
        assert torch.equal(result, values.sin())

    def load(between=lambda: None):
        with LoadImages(tmp_path, memory_budget=2**27) as loader:
            for index, (path, *_) in enumerate(loader):
                routes.append(loader.decoders[path].name)
                if index % 8 == 0:
                    between()

    release()
    if is_own_thread:
        load(capture)
    else:
        (thread := threading.Thread(target=load)).start()
        while thread.is_alive():
            capture()
    assert routes == ["nvjpeg"] * 12 + ["nvdec"] * 96
