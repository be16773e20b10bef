"""Finds out whether the kernels give the installed OpenCV's pixels for a kind of MJPEG."""

from __future__ import annotations

import io
from fractions import Fraction

import av
import cv2
import numpy as np

from yolo_dali.decoders import mjpeg_batches
from yolo_dali.decoders.probes import COPIES, conversions, shown_by_opencv
from yolo_dali.device.card import Card
from yolo_dali.render.draw import draws_the_same
from yolo_dali.render.pictures import Conversion, Layout, PixelFormat
from yolo_dali.video.tags import ColourTags, padded_packet

SAMPLING_FACTORS = {Layout.YUV_422: 0x211111, Layout.YUV_420: 0x221111}
TRIAL_HW = (70, 76)


def conversion_for(card: Card, layout: Layout, tags: ColourTags) -> Conversion | None:
    """The one with which decoding and drawing equal OpenCV, if any does. Ask through `card.keep`."""
    file = _trial_file(layout)
    try:
        clip = _clip_of(file, tags)
        with av.open(io.BytesIO(clip), "r") as container:
            if ColourTags.of(tags.codec, next(container.decode(video=0))) != tags:
                return None
    except av.FFmpegError:
        return None
    planes = card.empty(PixelFormat(layout, TRIAL_HW).nbytes)
    mjpeg_batches.decode(card, [run := mjpeg_batches.CodedFrames([file], planes.data_ptr(), planes.nbytes)])
    if run.error or (shown := shown_by_opencv(clip)) is None:
        return None
    for _, conversion in conversions(tags.siting):
        if draws_the_same(card, planes, PixelFormat(layout, TRIAL_HW, conversion=conversion), shown):
            return conversion
    return None


def _trial_file(layout: Layout) -> bytes:
    noise = np.random.default_rng(0).integers(0, 256, (*TRIAL_HW, 3), dtype=np.uint8)
    noise[:, 32:] = noise[:, 32::8].repeat(8, axis=1)[:, : TRIAL_HW[1] - 32]  # FFmpeg has a shortcut for flat rows.
    return cv2.imencode(".jpg", noise, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, SAMPLING_FACTORS[layout]])[1].tobytes()


def _clip_of(file: bytes, tags: ColourTags) -> bytes:
    clip = io.BytesIO()
    with av.open(clip, "w", format="matroska") as container:
        stream = container.add_stream("mjpeg", 30)
        context = stream.codec_context
        assert isinstance(context, av.VideoCodecContext)
        context.height, context.width = TRIAL_HW
        context.pix_fmt, context.thread_count = tags.pixel_format, 1
        context.colorspace, context.color_range, context.color_primaries, context.color_trc = tags[2:6]
        for number in range(COPIES):
            packet = padded_packet(file)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 30), True
            packet.pts = packet.dts = number
            container.mux(packet)
    return clip.getvalue()
