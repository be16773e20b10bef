"""Pictures whose bytes an int cannot number."""

import cv2
import numpy as np
import torch

from harness import corpus, reference
from harness.compare import assert_same_bytes
from yolo_dali import LoadImages, letterbox
from yolo_dali.render.draw import draw
from yolo_dali.render.geometry import Fit
from yolo_dali.render.pictures import Layout, PixelFormat


def test_a_panorama(tmp_path, device):
    path = tmp_path / "wide.jpg"
    cv2.imwrite(str(path), cv2.resize(next(corpus.noisy((90, 180)))[..., 0], (23_400, 11_700)))
    (batch,) = LoadImages(path, device=device).batches(1, originals=False)
    assert_same_bytes(batch.images[0], reference.boxed(cv2.imread(str(path))))


def test_the_kernel_reaches_past_2_gib(best_card):
    image = np.zeros((27_000, 27_000, 3), np.uint8)  # Pages that are never written take no memory.
    image[-300:] = np.random.default_rng(0).integers(0, 256, (300, 27_000, 3), np.uint8)
    source, expected = torch.from_numpy(image).to(best_card.device), letterbox(image, 320)[0]
    if source.is_cuda:
        assert_same_bytes(letterbox(source, 320)[0], expected)
        assert torch.equal(draw(best_card, source, PixelFormat(Layout.BGR, image.shape[:2])), source)
    else:
        geometry = Fit((320, 320)).place(image.shape[:2])
        assert_same_bytes(
            draw(best_card, source, PixelFormat(Layout.BGR, image.shape[:2]), geometry), expected
        )  # No padding.
    assert expected[-2:].any()
