import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from yolo_dali.redaction import without_secrets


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
    ],
)
def test_without_secrets(source, shown):
    assert without_secrets(source) == shown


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
