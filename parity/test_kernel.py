"""The shipped kernel source and the DALI pipeline against OpenCV, with no decoder in between."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from harness import corpus, emulator, reference
from harness.compare import assert_same_bytes
from yolo_dali.device import kernel
from yolo_dali.render.dali_pipeline import MAX_SAMPLES
from yolo_dali.render.geometry import Fit
from yolo_dali.render.pictures import Layout, Orientation, Pictures, PixelFormat
from yolo_dali.render.renderer import Renderer

sizes = st.tuples(st.integers(1, 900), st.integers(1, 900))


def noise(size_hw):
    return np.random.default_rng(size_hw).integers(0, 256, (*size_hw, 3), dtype=np.uint8)


def letterboxed(card, image, fit, orientation=Orientation.UPRIGHT):
    pixels = PixelFormat(Layout.BGR, image.shape[:2], orientation)
    run = Pictures(pixels, torch.from_numpy(image).to(card.device).view(1, -1)), fit.place(pixels.shown_hw)
    return Renderer(card).letterboxes([run], uploads=False)[run][0]


@settings(max_examples=300)
@given(source_hw=sizes, target_hw=sizes, stride=st.sampled_from([1, 8, 32, 64]), auto=st.booleans())
@example(source_hw=(2160, 3840), target_hw=(640, 640), stride=32, auto=True)
@example(source_hw=(720, 1280), target_hw=(640, 640), stride=32, auto=True)
@example(source_hw=(1, 1280), target_hw=(640, 640), stride=32, auto=True)
@example(source_hw=(31, 16001), target_hw=(1280, 4001), stride=32, auto=True)
def test_letterbox_at_any_size(best_card, source_hw, target_hw, stride, auto):
    image = noise(source_hw)
    actual = letterboxed(best_card, image, Fit(target_hw, stride, auto))
    assert_same_bytes(actual, reference.boxed(image, target_hw, stride, auto))


def test_more_frames_of_one_shape_than_dali_takes_at_once(best_card):
    images, fit = noise(((2 * MAX_SAMPLES + 3) * 5, 16)).reshape(-1, 5, 16, 3), Fit((16, 16), 16)
    planes = torch.from_numpy(images).to(best_card.device).flatten(1)
    run = Pictures(PixelFormat(Layout.BGR, (5, 16)), planes), fit.place((5, 16))
    made = Renderer(best_card).letterboxes([run], uploads=False)[run]
    assert_same_bytes(made, np.stack([reference.boxed(image, 16, 16) for image in images]))


def test_many_shapes_at_once_on_the_card_and_the_host(best_card):
    fit, sizes_hw = Fit((96, 96), 8), [(40 + n % 90, 128 - n % 97) for n in range(MAX_SAMPLES + 30)]
    images = [noise(size_hw) for size_hw in (*sizes_hw, *sizes_hw[:3], (80, 256))]
    runs = {}
    for image in images:
        on_host = Pictures.from_bgr(image, image[::-1].copy())
        on_card = Pictures(on_host.format, torch.from_numpy(np.stack(on_host.arrays)).to(best_card.device).flatten(1))
        expected = np.stack([reference.boxed(each, 96, 8) for each in on_host.arrays])
        runs |= {(pictures, fit.place(image.shape[:2])): expected for pictures in (on_host, on_card)}
    made = Renderer(best_card).letterboxes(list(runs), uploads=False)
    for run, expected in runs.items():
        assert_same_bytes(made[run], expected)


@given(source_hw=sizes, orientation=st.integers(0, 7).map(Orientation))
def test_turning_comes_before_resizing(best_card, source_hw, orientation):
    shown = image = noise(source_hw)
    shown = shown[:, ::-1] if orientation & Orientation.FLIP_X else shown
    shown = shown[::-1] if orientation & Orientation.FLIP_Y else shown
    shown = shown.swapaxes(0, 1) if orientation & Orientation.TRANSPOSE else shown
    assert_same_bytes(letterboxed(best_card, image, Fit((250, 250)), orientation), reference.boxed(shown.copy(), 250))


@pytest.mark.parametrize("capability", [75, 86, 90])
@pytest.mark.parametrize("source", [kernel.RENDER, kernel.CUT_OUT, kernel.JPEG], ids=lambda source: source.name)
def test_nvrtc_compiles_it(source, capability):
    assert kernel.compile_for(source, capability).startswith(b"\x7fELF")


@pytest.mark.parametrize(("capability", "target"), [(990, b".target sm_1"), (81, b".target sm_80")])
def test_a_card_that_nvrtc_does_not_know_gets_ptx_for_an_older_one(capability, target):
    module = kernel.compile_for(kernel.RENDER, capability)
    assert b".entry draw" in module
    assert target in module


def test_torchs_nvrtc_is_loaded_though_a_newer_one_is_installed(tmp_path, monkeypatch):
    old, new = tmp_path / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12", tmp_path / "nvidia/cu13/lib/libnvrtc.so.13"
    for library in (old, new):
        library.parent.mkdir(parents=True)
        library.touch()
    kernel.nvrtc_version()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    with pytest.raises(OSError, match=f"{old}: file too short"):
        kernel.nvrtc_version.__wrapped__()


@pytest.mark.parametrize(
    ("capability", "driver_cuda", "reason"),
    [(30, (99, 0), "the GPU (compute capability 3.0) is too old"), (90, (11, 8), "a driver for CUDA 11 cannot load")],
)
def test_a_card_or_driver_too_old_for_nvrtc_falls_back(
    best_card, check, tmp_path, monkeypatch, capability, driver_cuda, reason
):
    old = emulator.EmulatedCard()
    old.launch = lambda launches: kernel.compile_for(next(launches).source, capability)
    monkeypatch.setattr("yolo_dali.device.driver.cuda_version", lambda: driver_cuda)
    monkeypatch.setattr("yolo_dali.loaders.base.card_of", lambda device: old)
    (used,) = check(corpus.video(tmp_path / "v.mp4"), "opencv", device="cpu").decoders.values()
    assert reason in used.reason
    assert "yolo-dali doctor" in used.reason


def test_one_wrong_rounding_constant_is_caught(best_card, tmp_path, monkeypatch):
    monkeypatch.setattr("harness.compare.PICTURES", tmp_path)
    source = kernel.RENDER.read_text()
    assert source.count(">> 16) + 2) >> 2") == 1
    (tmp_path / "wrong.cu").write_text(source.replace(">> 16) + 2) >> 2", ">> 16) + 1) >> 2"))
    image = noise((211, 301))
    actual = letterboxed(emulator.EmulatedCard(tmp_path / "wrong.cu"), image, Fit((160, 160)))
    with pytest.raises(AssertionError, match=r"\d+ of 61440 bytes differ, by up to 1; the first is at \(0, \d+, \d+\)"):
        assert_same_bytes(actual, reference.boxed(image, 160))
    (picture,) = tmp_path.glob("*.png")
    assert cv2.imread(str(picture)).shape == (128, 3 * 160, 3)
