import pytest

from yolo_dali.video.capture import VARIABLE, capture_options, transport_options, why_opencv_must_read


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("a;1|b;2|a;3|", {"a": "3", "b": "2"}),
        (" a ; 1 2 \r\n| b;x;y", {"a": "1 2", "b": "x;y"}),
        (r"a;x\|y\ |b;' p|q\ '", {"a": "x|y ", "b": " p|q\\ "}),
        ("a;1|b;|c;3", {"a": "1"}),
        ("a;1|b=2", {"a": "1"}),
    ],
)
def test_the_syntax_is_ffmpegs(monkeypatch, text, options):
    monkeypatch.setenv(VARIABLE, text)
    assert capture_options() == options


@pytest.mark.parametrize(
    ("text", "live", "passed_on", "culprit"),
    [
        ("", True, {"rtsp_flags": "prefer_tcp"}, ""),
        ("rtsp_transport;udp|fflags;nobuffer", True, {"rtsp_transport": "udp", "fflags": "nobuffer"}, ""),
        ("rtsp_transport;udp|fflags;nobuffer", False, {"rtsp_transport": "udp"}, "fflags"),
        ("fflags;nobuffer+discardcorrupt", True, {}, "fflags"),
        ("protocol_whitelist;file,rtp,udp", True, {"protocol_whitelist": "file,rtp,udp"}, ""),
        ("protocol_whitelist;http,tcp", True, {}, "protocol_whitelist"),
        ("decryption_key;secret", False, {}, "decryption_key"),
        ("headers=Key: secret|timeout;5", True, {}, "headers"),
    ],
)
def test_only_transport_options_are_passed_on(monkeypatch, text, live, passed_on, culprit):
    monkeypatch.setenv(VARIABLE, text)
    assert transport_options(live) == passed_on
    assert why_opencv_must_read(live) == (culprit and f"{VARIABLE} sets {culprit}")
