"""Writes H.264 and HEVC units bit by bit, with the standards' names for the kinds of field."""

from harness import corpus
from yolo_dali.video.tags import padded_packet


def u(value, width):
    return format(value, f"0{width}b")


def ue(*values):
    return "".join("0" * ((value + 1).bit_length() - 1) + format(value + 1, "b") for value in values)


def se(*values):
    return ue(*(2 * value - 1 if value > 0 else -2 * value for value in values))


def nal(header, *fields):
    bits = "".join(fields) + "1"
    escaped = bytearray()
    for byte in int(bits + "0" * (-len(bits) % 8), 2).to_bytes((len(bits) + 7) // 8):
        escaped += b"\3" * (escaped.endswith(b"\0\0") and byte <= 3) + bytes([byte])
    return b"\0\0\1" + bytes(header) + escaped


def grain(codec):
    lasts = ue(1) if codec == "h264" else "1"
    return "0" + "00" + "0" + "00" + u(3, 4) + "100" + u(0, 8) + u(0, 3) + u(0, 8) + u(255, 8) + se(100) + lasts


def with_message(folder, codec, kind, bits, first=0, options=None):
    """Returns a plain video, and a copy in which each picture from the `first` on begins with this SEI message."""
    bits += "1".ljust(-len(bits) % 8, "0") if len(bits) % 8 else ""
    message = nal([6] if codec == "h264" else [39 << 1, 1], u(kind, 8), u(len(bits) // 8, 8), bits)[3:]

    def is_slice(first_byte):
        return first_byte & 31 <= 5 if codec == "h264" else first_byte >> 1 < 32

    def inserted(packets):
        yield from packets[:first]
        for old in packets[first:]:
            data, at = bytes(old), 0
            while not is_slice(data[at + 4]):
                at += 4 + int.from_bytes(data[at : at + 4])
            new = padded_packet(data[:at] + len(message).to_bytes(4) + message + data[at:])
            new.pts, new.dts, new.time_base, new.is_keyframe = old.pts, old.dts, old.time_base, old.is_keyframe
            yield new

    plain = corpus.video(folder / "plain.mp4", count=50, codec=codec, options={"g": "10", "bf": "0", **(options or {})})
    return plain, corpus.remux(plain, folder / "v.mp4", inserted)
