"""The pinned memory behind NumPy results."""

import numpy as np
import pytest
import torch

from parity import emulator, reference
from parity.compare import assert_same_bytes
from yolo_dali import LoadImages
from yolo_dali.device import pinned
from yolo_dali.pipeline.download import Download


def is_pinned(array):
    return not array.flags.owndata


def test_keeping_frames_does_not_exhaust_pinned_memory(long_clip, card, monkeypatch):
    monkeypatch.setattr(pinned, "MAX_PINNED_BYTES", 2**23)
    blocks = pinned.PinnedBlocks(card)
    monkeypatch.setattr("yolo_dali.pipeline.download.PinnedBlocks", lambda card: blocks)
    with LoadImages(long_clip, 64) as loader:
        kept = [item[2][::2] for item in loader]  # A view must keep its block too.
    assert 2**22 < blocks.total_bytes <= 2**23
    assert_same_bytes(np.stack(kept), np.stack(reference.frames(long_clip))[:, ::2])
    del kept
    with card.working():
        blocks.reclaim()
        assert is_pinned(blocks.array(3 * 160 * 208))


def test_pinned_memory_passes_to_a_new_size_of_picture(card, monkeypatch):
    monkeypatch.setattr(pinned, "MAX_PINNED_BYTES", 2**22)
    blocks = pinned.PinnedBlocks(card)
    with card.working():
        kept, *dropped = (blocks.array(2**20) for _ in range(4))
        kept[:] = 5
        del dropped
        blocks.reclaim()
        assert not is_pinned(blocks.array(2**21))
        attempts = (blocks.array(2**21) for _ in range(pinned.RECENT_REQUESTS))
        larger = next(filter(is_pinned, attempts))
    larger[:] = 6
    assert blocks.total_bytes == 2**22
    assert (kept == 5).all()


def test_a_dropped_block_waits_for_the_callers_stream(card, monkeypatch):
    finished = []
    monkeypatch.setattr(card, "mark_default_stream", lambda: lambda: bool(finished))
    monkeypatch.setattr(pinned, "MAX_PINNED_BYTES", 2**10)
    blocks = pinned.PinnedBlocks(card)
    with card.working():
        address = blocks.array(2**10).ctypes.data
        blocks.reclaim()
        assert not is_pinned(blocks.array(2**10))
        finished.append(True)
        blocks.reclaim()
        assert blocks.array(2**10).ctypes.data == address


def test_an_idle_card_does_not_reuse_what_a_busy_card_may_be_reading(best_card):
    def address_of_a_dropped_result(card):
        (array,) = Download(card).images([torch.zeros((1, 64), dtype=torch.uint8)])
        return array.ctypes.data

    busy, idle = emulator.EmulatedCard(), emulator.EmulatedCard()
    busy.mark_default_stream = lambda: lambda: False
    in_use, first, second, other = map(address_of_a_dropped_result, (busy, idle, idle, busy))
    assert first == second != in_use != other


@pytest.mark.gpu
def test_a_non_blocking_upload_may_outlive_its_array(long_clip):
    expected = np.stack([reference.boxed(frame, 64) for frame in reference.frames(long_clip)])
    uploads = torch.empty(expected.shape, dtype=torch.uint8, device="cuda")
    for upload, (_, im, *_) in zip(uploads, LoadImages(long_clip, 64), strict=True):
        torch.cuda._sleep(10_000_000)  # The stream lags, so memory that is reused too soon would show.
        upload.copy_(torch.from_numpy(im), non_blocking=True)
    assert_same_bytes(uploads.cpu().numpy(), expected)
