import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.compare import assert_same_bytes
from yolo_dali import letterbox

sizes = st.tuples(st.integers(1, 700), st.integers(1, 700))


def noise(size_hw):
    return np.random.default_rng(0).integers(0, 256, (*size_hw, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("source_hw", "size", "output_hw", "half_pads"),
    [
        ((1080, 1920), 640, (384, 640), (0, 12)),
        ((427, 640), 640, (448, 640), (0, 10.5)),
        ((100, 200), 250, (154, 250), (0, 14.5)),
        ((1, 1280), 640, (32, 640), (0, 15.5)),
    ],
)
def test_known_shapes(source_hw, size, output_hw, half_pads):
    image, _, pads = letterbox(noise(source_hw), size)
    assert (image.shape[:2], pads) == (output_hw, half_pads)


def test_a_cpu_tensor_stays_one():
    image = letterbox(torch.from_numpy(noise((30, 50))), 64)[0]
    assert isinstance(image, torch.Tensor)
    assert_same_bytes(image, letterbox(noise((30, 50)), 64)[0])


@pytest.mark.gpu
@given(sizes, sizes, st.sampled_from([(1, 2, 3), (300, -4, 7.5), (9,)]), st.booleans(), st.booleans(), st.booleans())
def test_a_gpu_tensor_gives_the_same(source_hw, new_shape, color, auto, stretch, upscale):
    arguments = (new_shape, color, auto, stretch, upscale)
    strided = torch.from_numpy(noise(source_hw)).cuda().permute(2, 0, 1).contiguous().permute(1, 2, 0)
    actual, expected = letterbox(strided, *arguments), letterbox(noise(source_hw), *arguments)
    assert actual[0].is_cuda
    assert_same_bytes(actual[0], expected[0])
    assert actual[1:] == expected[1:]


@pytest.mark.gpu
def test_a_gpu_tensor_of_another_kind_is_refused():
    with pytest.raises(ValueError, match=r"got torch.float32 \(3, 8, 8\)"):
        letterbox(torch.zeros(3, 8, 8, device="cuda"))


def test_an_empty_image_is_refused():
    with pytest.raises(ValueError, match=r"got shape \(0, 5, 3\)"):
        letterbox(noise((0, 5)))
