"""What `doctor` says on machines that we do not have."""

import re
from types import SimpleNamespace

import pytest
import torch

from tests.support import run_cleanly
from yolo_dali.cli import doctor, plain_opencv, torch_build
from yolo_dali.cli.main import main


def driver_library(capabilities):
    """Stands in for libcuda, which shows only the visible cards."""

    def answer(pointer, value):
        pointer._obj.value = value
        return 0

    return SimpleNamespace(
        cuInit=lambda flags: 0 if capabilities else 100,
        cuDeviceGetCount=lambda count: answer(count, len(capabilities)),
        cuDeviceGet=answer,
        cuDeviceGetAttribute=lambda value, attribute, device: answer(
            value, divmod(round(10 * capabilities[device.value]), 10)[attribute - 75]
        ),
    )


@pytest.fixture
def report(capsys):
    def report(status, *arguments):
        assert main(["doctor", *arguments]) == status
        text = capsys.readouterr().out
        return dict(re.findall(r"^(.+?)  +(.+)$", text, re.MULTILINE), verdict=text.splitlines()[-1])

    return report


@pytest.fixture
def diagnose(tmp_path, monkeypatch, report):
    """Returns the rows for a machine on which torch can use no GPU."""

    def diagnose(torch_cuda, driver_cuda, capabilities, *arguments, release="535.183.01"):
        if release:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{release}'")
            (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(torch_build, "cuda_version", lambda: driver_cuda)
        library = SimpleNamespace(**vars(torch_build.ctypes) | {"CDLL": lambda name: driver_library(capabilities)})
        monkeypatch.setattr(torch_build, "ctypes", library)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        return report(1, *arguments)

    return diagnose


@pytest.fixture
def on_card(card, monkeypatch):
    monkeypatch.setattr(doctor, "card_of", lambda device: card)


@pytest.mark.parametrize(
    ("torch_cuda", "driver_cuda", "capabilities", "cause", "remedy"),
    [
        ("13.0", (12, 2), [8.6], "the driver is too old", "/whl/cu126"),
        ("13.0", (12, 9), [8.6, 12.0], "the driver is too old", "/whl/cu128"),
        ("13.0", (13, 0), [8.6, 6.1], "the GPU is too old", "/whl/cu126"),
        ("12.6", (12, 9), [12.0], "no kernels for a GPU as new", "/whl/cu128"),
        ("12.6", (13, 0), [10.0, 6.1], "no kernels for a GPU as new", "/whl/cu130"),
        ("12.6", (11, 8), [8.6], "the driver is too old", "update the driver to release 580 or newer"),
        (None, (13, 0), [7.5], "a CPU build", "/whl/cu130"),
    ],
)
def test_a_torch_that_does_not_fit_gets_the_remedy(diagnose, torch_cuda, driver_cuda, capabilities, cause, remedy):
    rows = diagnose(torch_cuda, driver_cuda, capabilities)
    assert rows["Driver"] == "535.183.01, for CUDA up to {}.{}".format(*driver_cuda)
    assert cause in rows["GPU"]
    assert rows["Remedy"].endswith(remedy)


def test_the_remedy_needs_no_nvidia_smi_and_survives_a_named_device(diagnose):
    remedy = diagnose("13.0", (12, 4), [], "--device", "0", release=None)["Remedy"]
    assert re.fullmatch(r"pip install --force-reinstall torch( torchvision)? --index-url https://\S+/cu126", remedy)


@pytest.mark.parametrize(
    ("visible", "device", "build"), [("0,1", "cuda:0", "cu128"), ("0,1", "cuda:1", "cu126"), ("5,3", "3", "cu126")]
)
def test_a_named_card_alone_decides(diagnose, monkeypatch, visible, device, build):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert diagnose("13.0", (12, 9), [12.0, 6.1], "--device", device)["Remedy"].endswith(build)


@pytest.mark.gpu
def test_only_visible_cards_count():
    code = "from yolo_dali.cli import torch_build; print(torch_build.installed_driver().capabilities)"
    card = torch.cuda.get_device_properties(0)
    assert torch_build.visible_capabilities()[0] == card.major + card.minor / 10
    assert run_cleanly(code, CUDA_VISIBLE_DEVICES=f"GPU-{card.uuid}") == f"[{card.major}.{card.minor}]\n"
    assert run_cleanly(code, CUDA_VISIBLE_DEVICES="-1") == "[]\n"


@pytest.mark.parametrize(
    ("driver_cuda", "cause"), [((12, 2), "CUDA_VISIBLE_DEVICES"), (None, "install NVIDIA's driver")]
)
def test_torch_is_not_blamed_where_it_fits(diagnose, driver_cuda, cause):
    rows = diagnose("12.8", driver_cuda, [])
    assert cause in rows["GPU"]
    assert "Remedy" not in rows


def test_a_usable_card(on_card, report):
    rows = report(0)
    assert re.fullmatch(rf"{torch.version.cuda.partition('.')[0]}\.\d+", rows["NVRTC"])
    assert re.fullmatch(r"\d+\.[\d.]+, for CUDA up to 1\d\.\d" if torch.cuda.is_available() else ".+", rows["Driver"])
    assert rows["Trial clip"] == "8 frames of h264 from NVDEC, equal to OpenCV's"
    assert rows["verdict"] == "Video is decoded on the GPU."
    assert "Remedy" not in rows


def test_blackwell_gets_the_remedy_even_where_our_kernels_work(on_card, report, monkeypatch):
    monkeypatch.setattr(torch_build, "installed_driver", lambda index: torch_build.Driver((12, 9), "575.57", [12.0]))
    monkeypatch.setattr(torch_build, "misfit", lambda _, driver, misfit=torch_build.misfit: misfit("12.6", driver))
    assert report(0)["Remedy"].endswith("/whl/cu128")


def test_a_clip_that_falls_back_is_not_called_decoded(on_card, report, monkeypatch):
    monkeypatch.setenv("OPENCV_FFMPEG_CAPTURE_OPTIONS", "probesize;5000000")
    rows = report(1)
    assert rows["Trial clip"] == "not decoded on the GPU, because OPENCV_FFMPEG_CAPTURE_OPTIONS sets probesize"
    assert rows["verdict"].startswith("The CPU decodes")


def test_a_clip_that_differs_is_not_called_exact(on_card, report, monkeypatch):
    model_input = plain_opencv.model_input
    monkeypatch.setattr(plain_opencv, "model_input", lambda *arguments: model_input(*arguments) ^ 1)
    rows = report(1)
    assert rows["Trial clip"].startswith("differs from OpenCV: frame 0")
    assert 'device="cpu"' in rows["verdict"]
