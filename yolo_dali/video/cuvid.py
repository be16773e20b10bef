"""The part of the driver's NVDECODE interface (nvcuvid.h, cuviddec.h) that we call.

Structures that the driver owns are declared only as far as we read them.
"""

from __future__ import annotations

import ctypes
import functools
from ctypes import POINTER, Structure, c_int, c_longlong, c_short, c_ubyte, c_uint, c_ulong, c_ushort, c_void_p

from yolo_dali.render.pictures import NotExact

LIBRARY = "libnvcuvid.so.1"
CODECS = {"h264": 4, "hevc": 8, "vp8": 9, "vp9": 10}
CHROMA_420 = 1
PREFER_HARDWARE = 4
END_OF_STREAM, END_OF_PICTURE = 1, 8
STATUS_IN_PROGRESS, STATUS_SUCCESS, STATUS_ERROR, STATUS_CONCEALED = 1, 2, 8, 9


class Capabilities(Structure):
    _fields_ = (
        ("codec", c_int), ("chroma", c_int), ("extra_bits", c_uint), ("_1", c_uint * 3),
        ("supported", c_ubyte), ("engines", c_ubyte), ("output_formats", c_ushort),
        ("max_width", c_uint), ("max_height", c_uint), ("max_macroblocks", c_uint),
        ("min_width", c_ushort), ("min_height", c_ushort), ("_2", c_uint * 11),
    )  # fmt: skip


class SequenceInfo(Structure):
    _fields_ = (
        ("codec", c_int), ("frame_rate", c_uint * 2), ("progressive", c_ubyte),
        ("extra_luma_bits", c_ubyte), ("extra_chroma_bits", c_ubyte), ("min_surfaces", c_ubyte),
        ("coded_width", c_uint), ("coded_height", c_uint), ("shown_ltrb", c_int * 4),
        ("chroma", c_int),
    )  # fmt: skip


class PictureInfo(Structure):
    _fields_ = (("width_in_blocks", c_int), ("height_in_blocks", c_int), ("surface", c_int))


class DisplayInfo(Structure):
    _fields_ = (("surface", c_int),)


OnSequence = ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(SequenceInfo))
OnDecode = ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(PictureInfo))
OnDisplay = ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(DisplayInfo))


class ParserSettings(Structure):
    _fields_ = (
        ("codec", c_int), ("surfaces", c_uint), ("clock_rate", c_uint), ("error_threshold", c_uint),
        ("display_delay", c_uint), ("_1", c_uint * 5), ("user_data", c_void_p),
        ("on_sequence", OnSequence), ("on_decode", OnDecode), ("on_display", OnDisplay),
        ("_2", c_void_p * 8),
    )  # fmt: skip


class DecoderSettings(Structure):
    _fields_ = (
        ("coded_width", c_ulong), ("coded_height", c_ulong), ("surfaces", c_ulong),
        ("codec", c_int), ("chroma", c_int), ("flags", c_ulong), ("_1", c_ulong * 5),
        ("shown_ltrb", c_short * 4), ("output_format", c_int), ("deinterlace", c_int),
        ("output_width", c_ulong), ("output_height", c_ulong), ("output_surfaces", c_ulong),
        ("_2", c_ulong * 7),
    )  # fmt: skip


class Packet(Structure):
    _fields_ = (("flags", c_ulong), ("size", c_ulong), ("data", ctypes.c_char_p), ("timestamp", c_longlong))


class MapSettings(Structure):
    _fields_ = (("progressive", c_int), ("_1", c_uint * 13), ("stream", c_void_p), ("_2", c_uint * 50))


class DecodeStatus(Structure):
    _fields_ = (("status", c_int), ("_1", c_uint * 31), ("_2", c_void_p * 8))


@functools.cache
def _library(brief: bool) -> ctypes.CDLL:
    try:
        return (ctypes.PyDLL if brief else ctypes.CDLL)(LIBRARY)
    except OSError:
        raise NotExact(
            f"the driver's video library, {LIBRARY}, is missing; in a container, "
            "set NVIDIA_DRIVER_CAPABILITIES=compute,utility,video"
        ) from None


def call(name: str, *arguments: object, brief: bool = False) -> None:
    """A `brief` call keeps the interpreter lock: handing it over would take longer than the call."""
    if status := getattr(_library(brief), name)(*arguments):
        raise NotExact(f"NVDEC failed: {name} returned CUDA error {status}")
