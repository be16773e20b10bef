import copy
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_flatten

from harness import corpus
from yolo_dali import LoadImages, Replay, release
from yolo_dali.inference import replay

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, pytest.param(torch.float16, marks=pytest.mark.gpu)]


def model_of(yolov5, dtype=torch.float32, task="detect"):
    backend = yolov5.module("models.common").DetectMultiBackend
    return backend(str(yolov5.weights(task)), DEVICE, fp16=dtype == torch.float16)


def images(count, size_hw=(64, 96), dtype=torch.float32):
    return torch.rand(count, 3, *size_hw).to(DEVICE, dtype)


@torch.no_grad()
def assert_as_alone(results, model, batch, **options):
    tensors, structure = tree_flatten(results)
    for index, image in enumerate(batch):
        expected, expected_structure = tree_flatten(model(image[None].clone(), **options))
        assert structure == expected_structure
        for actual, alone in zip(tensors, expected, strict=True):
            assert actual is alone is None or (len(actual) == len(batch) and torch.equal(actual[index], alone[0]))


class Counted(torch.nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work, self.calls = work, 0

    def forward(self, image):
        self.calls += 1
        return self.work(image)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("task", ["detect", "segment", "classify"])
def test_each_image_gets_its_own_bits(yolov5, dtype, task):
    model = model_of(yolov5, dtype, task)
    replayed = Replay(model)
    batches = [images(n, size_hw, dtype) for n in (1, 11, 2, 8) for size_hw in [(64, 96), (128, 64)]]
    with torch.inference_mode():
        results = list(map(replayed, batches[:4]))
    for result, batch in zip([*results, *map(replayed, batches[4:])], batches, strict=True):
        assert_as_alone(result, model, batch)
    assert replayed.reason == ("" if DEVICE.type == "cuda" else "the images are not on a GPU")
    assert replayed.names is model.names


def test_options_go_to_the_model(yolov5, caplog):
    model, batch = model_of(yolov5), images(2)
    replayed = copy.deepcopy(Replay(model))
    for _ in range(2):
        assert_as_alone(replayed(batch, augment=True), model, batch, augment=True)
    assert caplog.text.count("called frame by frame") == 1


def test_bad_arguments():
    with pytest.raises(TypeError, match="got str"):
        Replay("yolov5s.pt")
    for batch in (images(1)[0], images(0)):
        with pytest.raises(ValueError, match=r"\(N, 3, H, W\)"):
            Replay(torch.nn.Identity())(batch)


@pytest.mark.gpu
def test_graphs_replace_calls_and_are_bounded(monkeypatch):
    monkeypatch.setattr(replay, "MAX_GRAPHS", 2)
    replayed = Replay(model := Counted(torch.sin))

    def calls(width):
        model.calls, batch = 0, images(20, (8, width))
        assert torch.equal(replayed(batch), batch.sin())
        return model.calls

    assert [bool(calls(width)) for width in (8, 8, 16, 8, 16)] == [True, False, True, False, False]
    assert [bool(calls(24)) for _ in range(4)] == [True, True, True, False]
    assert (calls(16), calls(8)) == (0, 20)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize(
    "work",
    [
        lambda image: image * image.sum().item(),
        lambda image: image if image.sum() > 0 else -image,
        lambda image: image.cpu().sin().cuda(),
        lambda image: image + torch.ones(96).cuda(),
        lambda image: image[image >= 0].view_as(image),
    ],
)
def test_a_model_that_cannot_be_captured(work, mode, caplog):
    replayed = Replay(model := Counted(work))
    with mode():
        for batch in images(16).split(4):
            assert_as_alone(replayed(batch), model, batch)
    assert caplog.text.count("because it cannot be captured") == 1
    torch.cuda.empty_cache()
    assert torch.rand(1, device=DEVICE) < 1


@pytest.mark.gpu
def test_a_capture_that_another_thread_breaks_is_tried_again():
    def work(image):
        if torch.cuda.is_current_stream_capturing() and not waits:
            with ThreadPoolExecutor(1) as pool:
                waits.append(pool.submit(torch.cuda.synchronize))
        return image.sin()

    replayed, waits = Replay(model := Counted(work)), []
    for batch in images(12).split(4):
        model.calls = 0
        assert torch.equal(replayed(batch), batch.sin())
    assert waits[0].exception()
    assert (model.calls, replayed.reason) == (0, "")


@pytest.mark.gpu
def test_a_graph_that_differs_is_not_used():
    replayed, batch = Replay(Counted(lambda image: image + torch.cuda.is_current_stream_capturing())), images(4)
    assert all(torch.equal(replayed(batch), batch) for _ in range(2))
    assert replayed.reason == "a CUDA graph of it gives other results"


@pytest.mark.gpu
def test_it_captures_while_loaders_start_run_and_close(yolov5, tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "MAX_FAILURES", 1)
    for seed in range(6):
        corpus.video(tmp_path / f"{seed}.mp4", (200 + 32 * seed, 400), 8, ["h264", "hevc"][seed % 2], seed=seed)
        corpus.image(tmp_path / f"{seed}.jpg", (200 + 32 * seed, 400), seed=seed)
    routes, done = [], threading.Event()

    def load():
        while not done.is_set():
            with LoadImages(tmp_path) as loader:
                routes.append([loader.decoders[path].name for path, *_ in loader])
            release()

    model, thread = model_of(yolov5), threading.Thread(target=load)
    thread.start()
    try:
        for height in itertools.cycle(range(32, 256, 32)):
            replayed, batch = Replay(model), images(8, (height, 64))
            assert_as_alone([replayed(batch), replayed(batch)][1], model, batch)
            assert not replayed.reason
            assert thread.is_alive()
            if len(routes) > 2:
                break
    finally:
        done.set()
        thread.join()
    assert all(names == ["nvjpeg"] * 6 + ["nvdec"] * 48 for names in routes)
