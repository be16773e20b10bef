"""One file, cut into pieces and spread over several decoders."""

import pytest

from harness import corpus

COUNT = 150
STRUCTURES = {
    "closed GOPs": ("v.mp4", "h264", {"g": "12", "bf": "3", "b_strategy": "0"}),
    "no B-frames": ("v.mkv", "h264", {"g": "25", "bf": "0"}),
    "all intra": ("v.mp4", "h264", {"g": "1"}),
    "one key frame": ("v.mp4", "h264", {"g": "999", "sc_threshold": "0"}),
    "sixteen B-frames": ("v.mp4", "h264", {"g": "50", "bf": "16", "b_strategy": "0", "refs": "8"}),
    "recovery points": ("v.mp4", "h264", {"x264-params": "keyint=20:open-gop=1:b-adapt=0"}),
    "intra refresh": ("v.mp4", "h264", {"x264-params": "keyint=20:intra-refresh=1"}),
    "transport stream": ("v.ts", "h264", {"g": "12"}),
    "HEVC open GOPs": ("v.mp4", "hevc", {"x265-params": "keyint=18:open-gop=1:bframes=3:b-adapt=0"}),
    "HEVC open GOPs in a transport stream": ("v.ts", "hevc", {"x265-params": "keyint=18:open-gop=1"}),
    "HEVC leading pictures": ("v.mkv", "hevc", {"x265-params": "keyint=18:min-keyint=18:open-gop=0:radl=2"}),
    "VP8 hidden frames": ("v.mkv", "vp8", {"g": "30", "auto-alt-ref": "1", "lag-in-frames": "16", "deadline": "good"}),
    "VP9 hidden frames": ("v.mkv", "vp9", {"g": "30", "auto-alt-ref": "1", "lag-in-frames": "16", "deadline": "good"}),
}


@pytest.fixture(scope="module", params=STRUCTURES)
def clip(request, tmp_path_factory):
    name, codec, options = STRUCTURES[request.param]
    return corpus.video(tmp_path_factory.mktemp("cutting") / name, count=COUNT, codec=codec, options=options)


@pytest.mark.parametrize("vid_stride", [1, 7, 53])
def test_every_structure(check, clip, vid_stride):
    check([clip, clip], "nvdec", img_size=64, vid_stride=vid_stride)


def test_a_budget_of_one_byte(check, clip):
    check(clip, "nvdec", img_size=64, memory_budget=1)


@pytest.mark.parametrize("vid_stride", [1, 7])
@pytest.mark.parametrize("codec", ["h264", "hevc"])
@pytest.mark.parametrize("hidden_frames", [5, 70])
def test_an_edit_list_that_hides_the_start(check, tmp_path, codec, hidden_frames, vid_stride):
    whole = corpus.video(tmp_path / "w.mp4", count=COUNT, codec=codec, options={"g": "30"})

    def start_early(packets):
        shift = hidden_frames * packets[0].duration
        for packet in packets:
            packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
        return packets

    loader = check(corpus.remux(whole, tmp_path / "v.mp4", start_early), "nvdec", img_size=64, vid_stride=vid_stride)
    assert loader.frame == (COUNT - hidden_frames) // vid_stride


@pytest.mark.parametrize("vid_stride", [1, 53])
@pytest.mark.parametrize("structure", ["HEVC open GOPs", "recovery points", "closed GOPs"])
@pytest.mark.parametrize("past_key_frame", [0, 3])
def test_a_file_cut_out_of_a_longer_one(check, tmp_path, structure, past_key_frame, vid_stride):
    _, codec, options = STRUCTURES[structure]
    whole = corpus.video(tmp_path / "w.ts", count=COUNT, codec=codec, options=options)

    def from_second_key_frame(packets):
        return packets[[index for index, p in enumerate(packets) if p.is_keyframe][1] + past_key_frame :]

    check(corpus.remux(whole, tmp_path / "v.ts", from_second_key_frame), img_size=64, vid_stride=vid_stride)


@pytest.mark.parametrize("vid_stride", [1, 2, 50])
@pytest.mark.parametrize("suffix", ["mp4", "avi"])
def test_timestamps_that_hide_the_reordering(check, tmp_path, suffix, vid_stride):
    whole = corpus.video(tmp_path / "w.ts", count=COUNT, options=STRUCTURES["closed GOPs"][2])

    def in_decode_order(packets):
        for index, packet in enumerate(packets):
            packet.pts = packet.dts = index * packet.duration
        return packets

    check(corpus.remux(whole, tmp_path / f"v.{suffix}", in_decode_order), img_size=64, vid_stride=vid_stride)
