"""The pinned memory through which results come, and the ordinary arrays in which they end."""

import numpy as np
import pytest
import torch

from harness import reference
from harness.compare import assert_same_bytes
from yolo_dali import LoadImages, LoadStreams
from yolo_dali.device.card import RECENT_REQUESTS, PinnedBlocks
from yolo_dali.pipeline import finish


def is_pinned(array):
    return not array.flags.owndata


@pytest.mark.parametrize("part_bytes", [1, 2**18, finish.PART_BYTES])
def test_no_result_lies_in_pinned_memory(long_clip, card, monkeypatch, part_bytes):
    blocks, pin = [], card.pinned_array
    monkeypatch.setattr(card, "pinned_array", lambda nbytes: blocks.append(pin(nbytes)) or blocks[-1])
    monkeypatch.setattr(finish, "PinnedBlocks", lambda card: PinnedBlocks(card))
    monkeypatch.setattr(finish, "PART_BYTES", part_bytes)
    with LoadImages(long_clip, 64) as loader, LoadStreams(long_clip, 64) as cameras:
        kept, (_, im, im0s, *_) = [item[1:3] for item in loader], next(cameras)
    assert blocks
    assert not any(
        np.may_share_memory(array, block) for pair in (*kept, (im, *im0s)) for array in pair for block in blocks
    )
    for (im, im0), frame in zip(kept, reference.frames(long_clip), strict=True):
        assert_same_bytes(im0, frame)
        assert_same_bytes(im, reference.boxed(frame, 64))


def test_pinned_memory_passes_to_a_new_size_of_picture(card, monkeypatch):
    monkeypatch.setattr("yolo_dali.device.card.MAX_PINNED_BYTES", 2**22)
    blocks = PinnedBlocks(card)
    with card.working():
        kept, *dropped = (blocks.array(2**20) for _ in range(4))
        kept[:] = 5
        del dropped
        assert not is_pinned(blocks.array(2**21))
        attempts = (blocks.array(2**21) for _ in range(RECENT_REQUESTS))
        larger = next(filter(is_pinned, attempts))
    larger[:] = 6
    assert blocks.total_bytes == 2**22
    assert (kept == 5).all()


@pytest.mark.gpu
@pytest.mark.parametrize("is_side_stream", [False, True])
def test_an_array_may_be_changed_and_dropped_during_its_upload(long_clip, is_side_stream):
    expected = np.stack([reference.boxed(frame, 64) for frame in reference.frames(long_clip)])
    uploads = torch.empty(expected.shape, dtype=torch.uint8, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream() if is_side_stream else None):
        for upload, (_, im, im0, *_) in zip(uploads, LoadImages(long_clip, 64), strict=True):
            torch.cuda._sleep(5_000_000)  # The stream lags, so memory that it has yet to read would show.
            upload.copy_(torch.from_numpy(im), non_blocking=True)
            im[:] = 0
            assert not torch.from_numpy(im0).is_pinned()
        assert_same_bytes(uploads.cpu().numpy(), expected)
