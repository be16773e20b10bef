"""Loops shaped like edited copies of detect.py give the same with `work_ahead` as with YOLOv5's own loader."""

import contextlib
import copy
import gc
import time
import weakref

import cv2
import numpy as np
import pytest
import torch

from harness import corpus
from yolo_dali import LoadImages, LoadStreams, work_ahead
from yolo_dali.ahead import lookahead
from yolo_dali.ahead.lookahead import Window

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZE, FRAMES, MIDWAY = 128, 26, 13
non_max_suppression = None  # As a script's import binds it.


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return str(corpus.video(tmp_path_factory.mktemp("forks") / "clip.mp4", (180, 320), FRAMES))


@pytest.fixture(scope="module")
def network(yolov5):
    return yolov5.module("models.experimental").attempt_load(str(yolov5.weights()), DEVICE)


@pytest.fixture(autouse=True)
def imports(yolov5, monkeypatch):
    monkeypatch.setitem(globals(), "non_max_suppression", yolov5.module("utils.general").non_max_suppression)
    monkeypatch.setattr(lookahead, "MAX_FRAMES", 8)


class Fork:
    """detect.py's loop. Each subclass is one edit of it."""

    least_ahead = 8

    def __init__(self, model):
        self.model, self.conf, self.seen, self.number = model, 0.01, [], 0

    @torch.inference_mode()
    def run(self, dataset):
        for self.number, (_, im, im0s, cap, _) in enumerate(dataset):
            if (im := self.before(im, im0s, cap)) is not None:
                weight = next(self.model.parameters())
                image = torch.from_numpy(im).to(DEVICE).to(weight.dtype)
                image /= 255
                outputs = self.predict(image[None])
                (det,) = non_max_suppression(outputs, self.conf, 0.45, None, False, max_det=1000)
                self.note(outputs[0], *outputs[1], det)
                det[:, :4] *= 2
        return self.seen

    def note(self, *tensors):
        self.seen += [
            (self.number, each.dtype, each.device, each.shape, each.cpu().numpy().tobytes()) for each in tensors
        ]

    def before(self, im, im0s, cap):
        if self.number == MIDWAY:
            self.midway(cap)
        return im

    def midway(self, cap):
        pass

    def predict(self, image):
        return self.model(image, augment=False, visualize=False)


class TracksAndDrawsOnTheOriginal(Fork):
    def before(self, im, im0s, cap):
        grey, last = cv2.cvtColor(im0s, cv2.COLOR_BGR2GRAY).astype(np.float32), getattr(self, "last", None)
        self.seen.append(last is not None and cv2.phaseCorrelate(last, grey))
        self.last, im0s[:] = grey, 0
        return im


class HasASecondModel(Fork):
    least_ahead = 30

    def __init__(self, model):
        super().__init__(model)
        self.second = copy.deepcopy(model)
        next(self.second.parameters()).data.mul_(1.01)

    def predict(self, image):
        first, second = self.model(image), self.second(image)
        self.note(*non_max_suppression(second, self.conf), self.second(image[..., :64, :64])[0])
        return first


class CallsItsModelTwice(Fork):
    def predict(self, image):
        self.model(image)[0].zero_()
        return self.model(image)


class EditsItsArray(Fork):
    def before(self, im, im0s, cap):
        im[0, 40, 40] ^= self.number % 5 == 3
        return im


class EditsItsTensor(Fork):
    def predict(self, image):
        image.data[0, 0, 40, 40] += (self.number % 5 == 3) / 255
        return self.model(image)


class EditsThePredictions(Fork):
    def predict(self, image):
        outputs = self.model(image)
        outputs[0][..., 4] *= 1 - (self.number % 3 == 0) / 4
        return outputs


class LagsByAFrame(Fork):
    least_ahead = 0

    def before(self, im, im0s, cap):
        last, self.last = getattr(self, "last", im), im
        return last


class SkipsFrames(Fork):
    def before(self, im, im0s, cap):
        return None if self.number % 3 == 1 else im


class Seeks(Fork):
    def midway(self, cap):
        cap.set(cv2.CAP_PROP_POS_FRAMES, 3)


class ChangesItsThreshold(Fork):
    def before(self, im, im0s, cap):
        self.conf = 0.01 * 1.15**self.number
        return im


class HooksItsModel(Fork):
    def midway(self, cap):
        self.model.model[4].register_forward_hook(lambda layer, given, features: self.note(features) or features * 1.01)


class WrapsALayer(Fork):
    def midway(self, cap):
        forward = self.model.model[4].forward
        self.model.model[4].forward = lambda features: self.note(features) or forward(features)


class EditsAWeight(Fork):
    def midway(self, cap):
        self.model.model[-1].m[0].bias.data[4] += 0.5


class ReplacesALayer(Fork):
    def midway(self, cap):
        self.model.model[2].cv1.act = torch.nn.ReLU()


class Afterimage(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.earlier = []

    def forward(self, features):
        self.earlier[:] = [*self.earlier[-1:], features]
        return (3 * features + self.earlier[0]) / 4


class RemembersTheLastFrame(Fork):
    least_ahead = 0

    def __init__(self, model):
        super().__init__(model)
        model.model[2].cv1.act = torch.nn.Sequential(torch.nn.SiLU(), Afterimage())


class ChangesPrecision(Fork):
    def midway(self, cap):
        self.model.half()


class Augments(Fork):
    def predict(self, image):
        return (self.model(image, augment=True)[0], []) if self.number == MIDWAY else self.model(image)


@pytest.mark.parametrize("fork", [Fork, *Fork.__subclasses__()])
def test_the_results_are_the_plain_loops(fork, yolov5, network, clip, ahead):
    expected = fork(copy.deepcopy(network)).run(yolov5.module("utils.dataloaders").LoadImages(clip, SIZE))
    with work_ahead():
        seen = fork(copy.deepcopy(network)).run(LoadImages(clip, SIZE))
    assert [index for index, pair in enumerate(zip(seen, expected, strict=True)) if pair[0] != pair[1]] == []
    assert sum(ahead) >= fork.least_ahead
    assert sum(each[3][0] for each in expected if isinstance(each, tuple) and len(each) == 5 and len(each[3]) == 2) > 20


def test_the_next_run_is_begun_before_the_loop_reaches_it(yolov5, network, clip, card, ahead, monkeypatch):
    expected = Fork(network).run(yolov5.module("utils.dataloaders").LoadImages(clip, SIZE))
    monkeypatch.setattr("yolo_dali.pipeline.videos.MAX_RUN_FRAMES", 8)
    fork, start, take, begun, used = Fork(network), Window.__init__, Window.take, {}, {}
    monkeypatch.setattr(Window, "__init__", lambda own, *given: begun.update({own: fork.number}) or start(own, *given))
    monkeypatch.setattr(Window, "take", lambda own, *given: (used.setdefault(own, fork.number), take(own, *given))[1])
    with work_ahead(), LoadImages(clip, SIZE) as loader:
        items = iter(loader)
        time.sleep(1)  # The later runs are then ready.
        assert fork.run(items) == expected
    assert any(window.rows.start == 0 and begun[window] < used[window] for window in used)


@pytest.mark.gpu
def test_timers_do_not_wait_for_other_streams(yolov5, clip):
    timer, side = yolov5.module("utils.general").Profile(), torch.cuda.Stream()
    with work_ahead():
        next(LoadImages(clip, SIZE))
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**9)
        with timer:
            torch.cuda._sleep(10**7)
        assert torch.cuda.current_stream().query()
        assert not side.query()
    with timer:
        assert side.query()


def test_nms_is_done_ahead_too(network, clip, ahead, monkeypatch):
    kept, suppressed = [], Window.suppressed
    monkeypatch.setattr(Window, "suppressed", lambda *given: kept.append(suppressed(*given)) or kept[-1])
    with work_ahead():
        Fork(network).run(LoadImages(clip, SIZE))
    assert sum(each is not None for each in kept) == sum(ahead) >= FRAMES - 4


def test_an_error_comes_at_its_own_frame(network, clip, ahead, monkeypatch):
    fork, model = Fork(network), type(network)
    bad = torch.from_numpy([im for _, im, *_ in LoadImages(clip, SIZE)][MIDWAY]).to(DEVICE).float().div_(255)
    once = model._forward_once

    def failing(own, image, *more):
        if torch.equal(image[0], bad):
            raise ArithmeticError("this frame")
        return once(own, image, *more)

    monkeypatch.setattr(model, "_forward_once", failing)
    with work_ahead(), pytest.raises(ArithmeticError, match="this frame"):
        fork.run(LoadImages(clip, SIZE))
    assert (fork.number, fork.seen[-1][0]) == (MIDWAY, MIDWAY - 1)


def test_a_break_frees_the_work_ahead(network, clip, ahead, monkeypatch):
    windows, start = weakref.WeakSet(), Window.__init__
    monkeypatch.setattr(Window, "__init__", lambda own, *given: windows.add(own) or start(own, *given))
    with work_ahead(), torch.inference_mode():
        for _, im, *_ in LoadImages(clip, SIZE):
            network(torch.from_numpy(im).to(DEVICE).float().div_(255)[None])
            if any(ahead):
                assert windows
                break
        gc.collect()
        assert any(ahead)
        assert not windows


@pytest.mark.parametrize("cameras", [1, 3])
def test_cameras_keep_the_bits_of_their_batch(network, clip, ahead, cameras):
    def results(changes):
        with changes, torch.inference_mode(), LoadStreams([clip] * cameras, SIZE, buffer=True, vid_stride=4) as loader:
            return [network(torch.from_numpy(im).to(DEVICE).float().div_(255))[0].tolist() for _, im, *_ in loader]

    assert results(work_ahead()) == results(contextlib.nullcontext())
    assert ahead == [False] * 7
