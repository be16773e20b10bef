"""The driver's functions that the core calls, with FFmpeg for an engine.

It is as awkward as the real one may be: surfaces are reused at once, frames are shown late, rows are padded, a status
is "in progress" when it is first asked for, and a copy lands only when it is waited for.
"""

import ctypes
import itertools
import traceback
from collections import defaultdict, deque
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_uint, c_uint64, c_ulong, c_void_p
from dataclasses import dataclass, field

import av
import numpy as np

from yolo_dali.decoders.probes import as_from_nvdec
from yolo_dali.device.driver import FUNCTION_NAMES
from yolo_dali.video.tags import padded_packet

CODECS = {4: "h264", 8: "hevc", 9: "vp8", 10: "vp9"}
MIN_SIZE_HW = {"h264": (16, 48), "hevc": (144, 144), "vp8": (16, 48), "vp9": (128, 128)}
ENGINES, ROW_PADDING = 3, 48
INVALID_VALUE, OUT_OF_MEMORY, UNKNOWN_ERROR = 1, 2, 999
INVALID, IN_PROGRESS, SUCCESS, ERROR, CONCEALED = 0, 1, 2, 8, 9
END_OF_STREAM = 1

Callback = CFUNCTYPE(c_int, c_void_p, c_void_p)


def pointer_to(*fields):
    return POINTER(type("Fields", (ctypes.Structure,), {"_fields_": fields}))


def ints(kind, names):
    return [(name, kind) for name in names.split()]


def rectangle(side):
    return ints(c_size_t, " ".join(f"{side}_{name}" for name in "x y memory host address array pitch".split()))  # noqa: SIM905


Capabilities = pointer_to(
    *ints(c_uint, "codec chroma bits _1 _2 _3"), *ints(ctypes.c_ubyte, "supported engines _4 _5"),
    *ints(c_uint, "max_width max_height _6"), *ints(ctypes.c_ushort, "min_width min_height"),
)  # fmt: skip
ParserSettings = pointer_to(
    *ints(c_uint, "codec surfaces clock_rate error_threshold delay"), ("_", c_uint * 5), ("user", c_void_p),
    *ints(Callback, "on_sequence on_decode on_display"),
)  # fmt: skip
Sequence = pointer_to(
    ("codec", c_int), ("rate", c_uint * 2), *ints(ctypes.c_ubyte, "progressive luma_bits chroma_bits min_surfaces"),
    *ints(c_int, "width height left top right bottom chroma"),
)._type_  # fmt: skip
SessionSettings = pointer_to(
    *ints(c_ulong, "width height surfaces _1 flags bits"), ("_", c_ulong * 5), ("output_format", c_int)
)
Packet = pointer_to(*ints(c_ulong, "flags size"), ("data", c_void_p))
MapSettings = pointer_to(("_", c_uint * 14), ("stream", c_void_p))
RowCopy = pointer_to(*rectangle("source"), *rectangle("target"), *ints(c_size_t, "width height"))

PARAMETERS = {
    "cuMemcpy2DAsync_v2": (RowCopy, c_void_p),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventSynchronize": (c_void_p,),
    "cuvidGetDecoderCaps": (Capabilities,),
    "cuvidCreateVideoParser": (POINTER(c_void_p), ParserSettings),
    "cuvidParseVideoData": (c_void_p, Packet),
    "cuvidDestroyVideoParser": (c_void_p,),
    "cuvidCreateDecoder": (POINTER(c_void_p), SessionSettings),
    "cuvidDestroyDecoder": (c_void_p,),
    "cuvidDecodePicture": (c_void_p, POINTER(c_int * 4)),
    "cuvidGetDecodeStatus": (c_void_p, c_int, POINTER(c_int)),
    "cuvidMapVideoFrame64": (c_void_p, c_int, POINTER(c_uint64), POINTER(c_uint), MapSettings),
    "cuvidUnmapVideoFrame64": (c_void_p, c_uint64),
}


@dataclass
class Picture:
    status: int = SUCCESS
    is_in_progress: bool = True
    surface: int = 0
    frame: av.VideoFrame | None = None


@dataclass
class Session:
    surfaces: list
    bits: int
    mapped: np.ndarray | None = None


@dataclass
class Parser:
    settings: ctypes.Structure
    context: av.CodecContext
    sequence: bytes = b""
    surfaces: int = 0
    numbers: itertools.count = field(default_factory=itertools.count)
    unshown: dict = field(default_factory=dict)
    delayed: deque = field(default_factory=deque)


class StandInDriver:
    """`table` is for the core. Tests may patch any function, or `status_of`."""

    def __init__(self):
        self.parsers, self.sessions = {}, {}
        self._handles, self._decoding, self._recorded, self._copies = itertools.count(1), {}, {}, defaultdict(list)
        self._callbacks = [CFUNCTYPE(c_int, *PARAMETERS[name])(self._guarded(name)) for name in FUNCTION_NAMES]
        self.table = (c_void_p * len(self._callbacks))(*(ctypes.cast(each, c_void_p) for each in self._callbacks))

    def _guarded(self, name):
        def call(*arguments):
            try:
                return getattr(self, name)(*arguments) or 0
            except Exception:
                traceback.print_exc()
                return UNKNOWN_ERROR

        return call

    def status_of(self, picture):
        was_in_progress, picture.is_in_progress = picture.is_in_progress, False
        return IN_PROGRESS if was_in_progress else picture.status

    def cuvidGetDecoderCaps(self, asked):
        caps = asked.contents
        caps.supported, caps.engines, caps.max_width, caps.max_height = 1, ENGINES, 4096, 4096
        caps.min_height, caps.min_width = MIN_SIZE_HW[CODECS[caps.codec]]

    def cuvidCreateVideoParser(self, handle, settings):
        context = av.CodecContext.create(CODECS[settings[0].codec], "r")
        context.thread_count, context.options = 1, {"err_detect": "explode", "export_side_data": "film_grain"}
        handle[0] = next(self._handles)
        self.parsers[handle[0]] = Parser(settings._type_.from_buffer_copy(settings[0]), context)

    def cuvidDestroyVideoParser(self, handle):
        del self.parsers[handle]

    def cuvidParseVideoData(self, handle, given):
        parser, is_end = self.parsers[handle], given[0].flags & END_OF_STREAM
        packet, picture = None, Picture()
        if not is_end:
            packet = padded_packet(ctypes.string_at(given[0].data, given[0].size))
            packet.pts = next(parser.numbers)
        try:
            frames = parser.context.decode(packet)
        except av.FFmpegError:
            frames, picture.status = [], ERROR
        if not is_end:
            if not self._decode(handle, parser, picture):
                return UNKNOWN_ERROR
            if frames or parser.context.name in ("h264", "hevc"):  # Or else it is hidden.
                parser.unshown[packet.pts] = picture
        for frame in frames:
            shown = parser.unshown.pop(frame.pts)
            shown.frame, shown.status = frame, CONCEALED if frame.is_corrupt else shown.status
            parser.delayed.append(shown)
        while len(parser.delayed) > (0 if is_end else parser.settings.delay):
            if not parser.settings.on_display(
                parser.settings.user, ctypes.byref(c_int(parser.delayed.popleft().surface))
            ):
                return UNKNOWN_ERROR

    def _decode(self, handle, parser, picture):
        settings, context = parser.settings, parser.context
        name = context.format.name if context.format else "yuv420p"
        is_420, bits = "420p" in name, 2 * ("p10" in name)
        sequence = Sequence(
            settings.codec, progressive=1, min_surfaces=context.reorder_depth + 3, chroma=1 if is_420 else 3,
            width=-(-context.width // 16) * 16, height=-(-context.height // 16) * 16,
            right=context.width, bottom=context.height, luma_bits=bits, chroma_bits=bits,
        )  # fmt: skip
        if bytes(sequence)[16:] != parser.sequence:
            parser.sequence, parser.surfaces = (
                bytes(sequence)[16:],
                settings.on_sequence(settings.user, ctypes.byref(sequence)),
            )
        busy = {held.surface for held in (*parser.unshown.values(), *parser.delayed)}
        if not (free := sorted(set(range(parser.surfaces)) - busy)):
            return False
        picture.surface, self._decoding[handle] = free[0], picture
        # What the core does not read of this tells `cuvidDecodePicture` which parser it is from.
        is_taken = settings.on_decode(settings.user, (c_int * 4)(0, 0, picture.surface, handle))
        del self._decoding[handle]
        return is_taken

    def cuvidCreateDecoder(self, handle, settings):
        if settings[0].output_format != bool(settings[0].bits):
            return INVALID_VALUE
        handle[0] = next(self._handles)
        self.sessions[handle[0]] = Session([None] * settings[0].surfaces, settings[0].bits)

    def cuvidDestroyDecoder(self, handle):
        del self.sessions[handle]

    def cuvidDecodePicture(self, handle, info):
        _, _, surface, parser = info[0]
        self.sessions[handle].surfaces[surface] = self._decoding[parser]

    def cuvidGetDecodeStatus(self, handle, surface, status):
        picture = self.sessions[handle].surfaces[surface]
        status[0] = self.status_of(picture) if picture else INVALID

    def cuvidMapVideoFrame64(self, handle, surface, address, pitch, settings):
        session = self.sessions[handle]
        if session.mapped is not None:
            return INVALID_VALUE
        picture = session.surfaces[surface]
        frame, picture.is_in_progress = picture.frame, False
        if session.bits != frame.format.components[0].bits - 8:
            return INVALID_VALUE
        session.mapped = np.pad(as_from_nvdec(frame), [(0, 0), (0, ROW_PADDING)], constant_values=77)
        address[0], pitch[0] = session.mapped.ctypes.data, session.mapped.shape[1]

    def cuvidUnmapVideoFrame64(self, handle, address):
        self.sessions[handle].mapped = None

    def cuMemcpy2DAsync_v2(self, asked, stream):
        copy = asked[0]
        if copy.target_pitch != copy.width:
            return INVALID_VALUE
        rows = np.frombuffer(ctypes.string_at(copy.source_address, copy.source_pitch * copy.height), np.uint8)
        self._copies[stream].append((copy.target_address, rows.reshape(copy.height, -1)[:, : copy.width].tobytes()))

    def cuEventRecord(self, event, stream):
        self._recorded[event] = self._copies.pop(stream, [])

    def cuEventSynchronize(self, event):
        for address, data in self._recorded.pop(event):
            ctypes.memmove(address, data, len(data))
