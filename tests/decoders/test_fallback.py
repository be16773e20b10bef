"""Who goes on after a refusal, and which reason users are told."""

import pytest

from yolo_dali.decoders.events import Decoder
from yolo_dali.decoders.fallback import FIRST_CHOICE, Situation, successor
from yolo_dali.runtime.errors import CardFailure, Damaged, NotExact, Retouched


@pytest.mark.parametrize(
    ("situation", "refusal", "expected"),
    [
        (Situation.STILL_IMAGE, CardFailure, "opencv"),
        (Situation.KEY_FRAME, NotExact, "ffmpeg"),
        (Situation.MID_FILE, CardFailure, "ffmpeg"),
        (Situation.MID_FILE, Retouched, "ffmpeg"),
        (Situation.MID_FILE, Damaged, "opencv"),
        (Situation.MID_RECORDING, CardFailure, "opencv"),
    ],
)
def test_who_follows_the_gpu(situation, refusal, expected):
    assert successor(FIRST_CHOICE, refusal("why"), situation, 7) == Decoder(expected, "why", 7)


@pytest.mark.parametrize("situation", Situation)
@pytest.mark.parametrize(("next_frame", "reason"), [(7, "first"), (8, "second")])
def test_opencv_follows_ffmpeg_with_the_first_reason_unless_it_gave_a_frame(situation, next_frame, reason):
    route = successor(Decoder("ffmpeg", "first", 7), CardFailure("second"), situation, next_frame)
    assert route == Decoder("opencv", reason, next_frame)
