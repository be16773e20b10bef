"""What `doctor` says on machines that we do not have."""

import re

import pytest
import torch

from yolo_dali.cli import doctor, torch_build
from yolo_dali.cli.main import main


@pytest.fixture
def diagnose(tmp_path, monkeypatch, capsys):
    """Returns the rows for a machine on which torch sees no GPU."""

    def diagnose(torch_cuda, driver_cuda, listing, *arguments):
        if listing:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'")
            (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(torch_build, "cuda_version", lambda: driver_cuda)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        assert main(["doctor", *arguments]) == 1
        return dict(re.findall(r"^(.+?)  +(.+)$", capsys.readouterr().out, re.MULTILINE))

    return diagnose


@pytest.mark.parametrize(
    ("torch_cuda", "driver_cuda", "listing", "cause", "remedy"),
    [
        ("13.0", (12, 2), "535.183.01, 8.6", "the driver is too old", "/whl/cu126"),
        ("13.0", (12, 9), "575.57.08, 12.0", "the driver is too old", "/whl/cu128"),
        ("13.0", (13, 0), "580.65.06, 8.6\n580.65.06, 6.1", "the card is too old", "/whl/cu126"),
        ("12.6", (11, 8), "520.61.05, 8.6", "the driver is too old", "update the driver to release 580 or newer"),
        (None, (13, 0), "580.65.06, 9.0", "a CPU build", "/whl/cu130"),
    ],
)
def test_a_torch_that_does_not_fit_gets_the_remedy(diagnose, torch_cuda, driver_cuda, listing, cause, remedy):
    rows = diagnose(torch_cuda, driver_cuda, listing)
    assert rows["Driver"] == "{}, for CUDA up to {}.{}".format(listing.partition(",")[0], *driver_cuda)
    assert cause in rows["GPU"]
    assert rows["Remedy"].endswith(remedy)


def test_the_remedy_needs_no_nvidia_smi_and_survives_a_named_device(diagnose):
    remedy = diagnose("13.0", (12, 4), None, "--device", "0")["Remedy"]
    assert re.fullmatch(r"pip install --force-reinstall torch( torchvision)? --index-url https://\S+/cu126", remedy)


@pytest.mark.parametrize(
    ("driver_cuda", "cause"), [((12, 2), "CUDA_VISIBLE_DEVICES"), (None, "install NVIDIA's driver")]
)
def test_torch_is_not_blamed_where_it_fits(diagnose, driver_cuda, cause):
    rows = diagnose("12.8", driver_cuda, "535.183.01, 8.6")
    assert cause in rows["GPU"]
    assert "Remedy" not in rows


def test_a_usable_card(best_card, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "card_of", lambda device: best_card)
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert re.search(rf"^NVRTC +{torch.version.cuda.partition('.')[0]}\.\d+$", report, re.MULTILINE)
    driver = r"\d+\.[\d.]+, for CUDA up to 1\d\.\d" if torch.cuda.is_available() else ".+"
    assert re.search(f"^Driver +{driver}$", report, re.MULTILINE)
    assert "Remedy" not in report
