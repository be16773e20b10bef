import ctypes
from unittest import mock

import av
import pytest

from harness import corpus
from yolo_dali.video.tags import decode_alone

PADDING_BYTES = 64  # FFmpeg's AV_INPUT_BUFFER_PADDING_SIZE


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_ffmpeg_gets_the_room_that_it_reads_after_a_packet(tmp_path, codec):
    with av.open(str(corpus.video(tmp_path / "v.mp4", codec=codec))) as container:
        real = container.streams.video[0].codec_context
        context = mock.Mock(wraps=real, is_open=True, extradata=real.extradata, codec=real.codec)
        assert decode_alone(mock.Mock(codec_context=context), next(container.demux())).height == corpus.SIZE_HW[0]
    (packet,) = context.decode.call_args_list[0].args
    assert ctypes.string_at(packet.buffer_ptr + packet.size, PADDING_BYTES) == bytes(PADDING_BYTES)
