import pytest
import torch

from yolo_dali.runtime import arguments


@pytest.fixture
def resolve(monkeypatch):
    """On a machine with four GPUs, of which CUDA_VISIBLE_DEVICES may hide some."""

    def resolve(value, visible=None):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: visible != "-1")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(visible.split(",")) if visible else 4)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        return str(arguments.device(value))

    return resolve


@pytest.mark.parametrize("value", [None, "", " ", "none", "None"])
def test_a_gpu_if_there_is_one(resolve, value):
    assert (resolve(value), resolve(value, "-1")) == ("cuda:0", "cpu")


@pytest.mark.parametrize(
    ("value", "visible", "expected"),
    [
        ("0", None, "cuda:0"), ("2", None, "cuda:2"), ("1, 3", None, "cuda:1"), ("CUDA:3", None, "cuda:3"),
        (" CPU", None, "cpu"), ("cpu", "-1", "cpu"),
        # As select_device leaves things: its model is on cuda:0.
        ("2", "2", "cuda:0"), ("1,0", "1,0", "cuda:0"), ("cuda:2", "2", "cuda:0"), ("cuda:1,cuda:0", "1,0", "cuda:0"),
        # As a scheduler or a shell does.
        ("3", "2,3", "cuda:1"), ("0", "2,3", "cuda:0"), ("1", "GPU-5a,GPU-7c", "cuda:1"),
        # torch's spellings keep torch's meaning.
        ("cuda:1", "1,0", "cuda:1"), (1, "1,0", "cuda:1"), (torch.device("cuda", 1), "1,0", "cuda:1"),
    ],
)  # fmt: skip
def test_yolov5s_spellings(resolve, value, visible, expected):
    assert resolve(value, visible) == expected


@pytest.mark.parametrize(
    ("value", "visible"),
    [("4", None), ("256", None), ("200", None), ("0", "-1"), ("3", "2"), ("0,", None), ("-1", None)],
)
def test_a_gpu_that_is_not_there(resolve, value, visible):
    with pytest.raises(ValueError, match=f"device.*'{value}'"):
        resolve(value, visible)
