"""Headers that the encoders at hand never write, spelled out bit by bit."""

import av
import pytest

from harness.bitstreams import nal, se, u, ue
from yolo_dali.runtime.errors import Interrupted, NotExact
from yolo_dali.video.bitstream import framer_for


def shown_order(codec, parameters, pictures, reorder_depth=0):
    """The pictures' places in display order."""
    framer = framer_for(codec, parameters, reorder_depth)
    orders = [framer.frame(av.Packet(picture)).order for picture in pictures]
    return [sorted(orders).index(order) for order in orders]


def h264_parameters(order_fields):
    sequence = nal([0x67], u(77, 8), u(30, 16), ue(0, 0), order_fields, ue(2), "0", ue(9, 9), "1100")
    return sequence + nal([0x68], ue(0, 0), "00", ue(0, 0, 0), "000", se(0, 0, 0), "000")


def h264_idr(order="", long_term="0"):
    return nal([0x65], ue(0, 2, 0), u(0, 4), ue(0), order, "0", long_term)


def h264_p(frame_number, order="", picks="0", marks="0"):
    return nal([0x41], ue(0, 0, 0), u(frame_number, 4), order, "0", picks, marks)


def h264_b(frame_number, order=""):
    return nal([0x01], ue(0, 1, 0), u(frame_number, 4), order, "1000")


def test_h264_orders_from_a_cycle_of_offsets():
    parameters = h264_parameters(ue(1) + "1" + se(-2, 0) + ue(1) + se(4))
    pictures = [h264_idr()] + [make for n in range(1, 20) for make in (h264_p(n % 16), h264_b((n + 1) % 16))]
    assert shown_order("h264", parameters, pictures) == [0, *(k for n in range(1, 20) for k in (2 * n, 2 * n - 1))]


def test_h264_that_reorders_more_than_ffmpeg_has_learned():
    pictures = [h264_idr(u(0, 6)), h264_p(1, u(8, 6)), h264_b(2, u(4, 6)), h264_b(2, u(2, 6))]
    assert shown_order("h264", h264_parameters(ue(0, 2)), pictures, reorder_depth=2) == [0, 3, 2, 1]
    with pytest.raises(Interrupted, match="after its turn"):
        shown_order("h264", h264_parameters(ue(0, 2)), pictures)


PICK_LONG_TERM, PICK_THIRD_LAST = "1" + ue(2, 0, 3), "1" + ue(0, 2, 3)


@pytest.mark.parametrize(
    ("pictures", "refusal"),
    [
        ([h264_idr(long_term="1"), h264_p(1), h264_p(2), h264_p(3, picks=PICK_LONG_TERM)], None),
        ([h264_idr(), h264_p(1, marks="1" + ue(4, 1, 3, 0, 0, 0)), h264_p(2), h264_p(3, picks=PICK_LONG_TERM)], None),
        ([h264_idr(), h264_p(1), h264_p(2, picks=PICK_LONG_TERM)], "not there"),
        ([h264_idr(long_term="1"), h264_p(1, marks="1" + ue(2, 0, 0)), h264_p(2, picks=PICK_LONG_TERM)], "not there"),
        ([h264_idr(), h264_p(1), h264_p(2), h264_p(3, picks=PICK_THIRD_LAST)], "not there"),
        ([h264_idr(), h264_p(1), h264_p(3)], "not there"),
        ([h264_idr(), h264_p(1, marks="1" + ue(5, 0))], "rare feature"),
        ([h264_idr(), h264_p(1) + h264_p(2)], "exactly one picture"),
    ],
)
def test_h264_references(pictures, refusal):
    if refusal:
        with pytest.raises(NotExact, match=refusal):
            shown_order("h264", h264_parameters(ue(2)), pictures)
    else:
        assert shown_order("h264", h264_parameters(ue(2)), pictures) == [*range(len(pictures))]


# Its first set is {-2}. The second is predicted from that, one picture earlier: {-1, +1}.
HEVC_PARAMETERS = nal(
    [0x42, 1], u(1, 8), "1" * 96, ue(0, 1, 160, 160), "0", ue(0, 0, 0), "1", ue(3, 1, 0), ue(0, 0, 0, 0, 0, 0), "0000",
    ue(2), ue(1, 0, 1), "1", "1", "0", ue(0), "11", "1", ue(0),
) + nal([0x44, 1], ue(0, 0), "00000")  # fmt: skip


def hevc_idr(drops_unshown="0"):
    return nal([0x28, 1], "1", drops_unshown, ue(0, 2))


def hevc_picture(order, set_index, long_term=None):
    named = ue(0) if long_term is None else ue(1) + u(long_term, 4) + "10"
    return nal([0x02, 1], "1", ue(0, 0), u(order % 16, 4), "1", u(set_index, 1), named)


def test_hevc_sets_of_the_sequence_and_a_wrapping_order():
    pictures = [hevc_idr()] + [p for n in range(2, 40, 2) for p in (hevc_picture(n, 0), hevc_picture(n - 1, 1))]
    assert shown_order("hevc", HEVC_PARAMETERS, pictures) == [0, *(k for n in range(2, 40, 2) for k in (n, n - 1))]


def test_hevc_long_term_references():
    kept = [hevc_idr(), hevc_picture(2, 0), hevc_picture(4, 0, long_term=0), hevc_picture(6, 0, long_term=0)]
    assert shown_order("hevc", HEVC_PARAMETERS, kept) == [0, 1, 2, 3]
    with pytest.raises(Interrupted, match="not there"):
        shown_order("hevc", HEVC_PARAMETERS, [*kept[:2], hevc_picture(4, 0), kept[3]])


@pytest.mark.parametrize("first_byte", [0xA2, 0xB1], ids=["profile 1", "profile 3"])
def test_other_vp9_profiles_are_not_damage(first_byte):
    with pytest.raises(NotExact, match="not 4:2:0") as refusal:
        framer_for("vp9", b"", 0).frame(av.Packet(bytes([first_byte]) + b"\x49\x83\x42" + bytes(20)))
    assert refusal.type is NotExact


def test_an_hevc_key_frame_that_drops_the_pictures_before_it():
    with pytest.raises(NotExact, match="spliced"):
        shown_order("hevc", HEVC_PARAMETERS, [hevc_idr("1"), hevc_picture(2, 0), hevc_idr("1")])
