import pytest

from yolo_dali.live.address import without_secrets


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
    ],
)
def test_without_secrets(source, shown):
    assert without_secrets(source) == shown
