import random
import string
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from yolo_dali.sources.redaction import without_secrets


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("rtsp://host:554/live/main", "rtsp://host:554/live/main"),
        ("rtsp://admin:secret@host/cam?channel=1&subtype=0", "rtsp://host/cam?channel=1&subtype=0"),
        ("rtsp://admin:se/c@r#et@host/cam", "rtsp://host/cam"),
        ("rtsp://secret@host/cam", "rtsp://host/cam"),
        ("http://host/video.cgi?user=me&pwd=secret", "http://host/video.cgi?user=***&pwd=***"),
        ("http://host:80/video?pwd=sec@ret", "http://***"),
        ("http://host/video?secret", "http://host/video?***"),
        ("rtsp://host/user=me&password=secret&channel=1", "rtsp://host/user=***&password=***&channel=1"),
        ("rtsp://host/channel=1_password=secret", "rtsp://host/channel=***"),
        ("https://host/@name/live", "https://host/@name/live"),
        ("admin:secret@host/cam", "host/cam"),
        ("rtsp://host:554/user=a&password=x@secret&channel=1", "rtsp://***"),
        (
            "rtsp://10.0.0.2:554/user=a&password=x@secret&channel=1",
            "rtsp://10.0.0.2:554/user=***&password=***&channel=1",
        ),
        ("rtsp://host/cam/password=x@secret&y=z", "rtsp://host/cam/password=***&***"),
        ("rtmp://host/live/secret", "rtmp://host/live/***"),
        ("RTMPS://host:443/app/instance/secret?channel=1", "RTMPS://host:443/app/***"),
        ("rtmp://host:1935/live/x@secret", "rtmp://***"),
        ("rtmp://me:secret@host/live/secret live=1", "rtmp://host/live/***"),
        ("rtsps://10.0.0.2:7441/5nPr7RCmueGTKMP7?enableSrtp", "rtsps://10.0.0.2:7441/***?***"),
        ("https://host/hls/9f86d081884c7d65/index.m3u8", "https://host/hls/***/index.m3u8"),
        ("https://host/eyJhbGciOiJIUzI1NiJ9.e30.ZRrHA1JJJW8.m3u8", "https://host/***.m3u8"),
        ("http://host/play?stream=9f86d081884c7d65", "http://host/play?stream=***"),
        ("http://host/token/secret/cam", "http://host/token/***/cam"),
        ("#rtmp://host/live/secret", "#rtmp://host/live/***"),
        ("rtmp:/host/live/secret", "rtmp://host/live/***"),
        ("rtmp://[::1]:1935/live/x@secret", "rtmp://***"),
        ("host:7441/5nPr7RCmueGTKMP7", "host:7441/***"),
        ("http://host/cam#secret", "http://host/cam#***"),
        ("http://host/cam?channel=1#secret", "http://host/cam?channel=1#***"),
        ("http://host:80/cam#x@secret", "http://***"),
        ("http://host:80/proxy/rtsp%3A%2F%2Fadmin%3Asecret%40cam%2Flive", "http://host:80/proxy/***"),
        ("http://host/proxy/admin%253asec/ret%2540cam/live", "http://host/proxy/***/live"),
        ("http://host/proxy/cam%3Fpwd%3Dsec/ret", "http://host/proxy/***"),
        ("rtsp://admin%3Asecret%40host/cam", "rtsp://host/cam"),
        ("/data/9f86d081884c7d65/take#2.mp4", "/data/9f86d081884c7d65/take#2.mp4"),
    ],
)
def test_without_secrets(source, shown):
    assert without_secrets(source) == shown


PLAIN_PATHS = """
    stream1 Streaming/Channels/101 ISAPI/Streaming/tracks/101 h264Preview_01_main axis-media/media.amp live1s1.sdp
    axis-cgi/mjpg/video.cgi MediaInput/h264/stream_1 onvif-media/media.amp nphMotionJpeg h264_ulaw.sdp ch01_0.264
    LiveMedia/ch1/Media1 defaultPrimary rtsp_tunnel videoMain live/0/SUB front-door-substream parking_lot_northwest_02
    BigBuckBunny_115k.mp4 2024-05-01_12-30-00.mp4 hls/camera12_1920x1080/index.m3u8 WarehouseEntranceCam2 Front%20Door
    watch?v=dQw4w9WgXcQ cam/realmonitor?channel=1&subtype=0 av0_0 profile2/media.smp
"""


@pytest.mark.parametrize("path", PLAIN_PATHS.split())
def test_plain_names_stay(path):
    assert without_secrets(f"rtsp://host:554/{path}") == f"rtsp://host:554/{path}"


def test_random_keys_are_hidden():
    rng, mixed = random.Random(0), string.ascii_letters + string.digits
    shapes = [(mixed, 16), (mixed + "-_", 22), ("0123456789abcdef", 32), (string.ascii_lowercase, 20)]
    keys = ["".join(rng.choices(alphabet, k=length)) for alphabet, length in shapes for _ in range(500)]
    keys += [uuid.UUID(int=rng.getrandbits(128)) for _ in range(500)]
    assert [key for key in keys if without_secrets(f"rtsps://host/{key}") != "rtsps://host/***"] == []


PLACES = [
    "rtsp://admin:{password}@{host}/cam",
    "rtsp://me@example.com:{password}@{host}/cam?channel=1",
    "admin:{password}@{host}",
    "rtsp://{host}/user=a&password={password}&channel=1&stream=0.sdp?real_stream",
    "rtsp://{host}/user=a_password={password}_channel=1",
    "rtsp://{host}/channel=1_password={password}",
    "rtsp://{host}/cam;password={password}",
    "http://{host}/video.cgi?pwd={password}",
    "http://{host}?channel=1&pwd={password}&user=a",
    "http://admin:{password}@{host}/video?token={password}",
    "http://{host}/relay?src=rtsp://admin:{password}@camera/live",
    "rtmp://{host}/live/{password}",
    "http://{host}/cam#{password}",
    "rtmp://{host}/live/cam pubPasswd={password}",
]


@settings(max_examples=1000)
@given(
    st.sampled_from(PLACES),
    st.sampled_from(["host", "host:554", "10.0.0.2", "10.0.0.2:554", "[::1]:554"]),
    st.lists(st.sampled_from(["Z", "Z", "Z", "7", "É", "://", *"@:/?&=;#%[] "]), min_size=1, max_size=8).map("".join),
)
def test_no_part_of_a_password_is_shown(place, host, password):
    assert not set("Z7É") & set(without_secrets(place.format(host=host, password=password)))
