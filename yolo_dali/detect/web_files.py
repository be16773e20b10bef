"""Fetches a file's URL into a temporary folder of its own."""

import contextlib
import os
import shutil
import tempfile
import urllib.request
import weakref
from urllib.parse import unquote, urlsplit

from yolo_dali.live.login import Login
from yolo_dali.live.web import WebClient, body_of, is_web
from yolo_dali.sources.finding import IMG_FORMATS, VID_FORMATS, suffix_of
from yolo_dali.sources.redaction import without_secrets
from yolo_dali.video.capture import capture_options

TIMEOUT_SECONDS = 30
MAX_NAME_BYTES = 255
MAY_BE_LIVE = ("asf", "mpeg", "mpg", "ts")  # Cameras serve these too, without a length.


class Downloaded:
    """A temporary file, which is removed when this object is dropped."""

    def __init__(self, shown: str, name: str) -> None:
        folder = tempfile.mkdtemp(prefix="yolo_dali-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.shown, self.path = shown, os.path.join(folder, os.fsdecode(os.fsencode(name)[-MAX_NAME_BYTES:]))


def download(url: str) -> Downloaded | None:
    """Returns None unless the URL names an image or a video file on the web."""
    name = ""
    with contextlib.suppress(ValueError):
        name = os.path.basename(unquote(urlsplit(url).path)) if is_web(url) else ""
    if suffix_of(name) not in IMG_FORMATS + VID_FORMATS or "." not in name:
        return None
    shown = f"{without_secrets(url).partition('?')[0].partition('#')[0].rpartition('/')[0]}/{name}"
    try:
        client = WebClient(url, _proxy_of_downloads(url) | capture_options(), TIMEOUT_SECONDS, Login())
        with contextlib.closing(client), client.get(url) as reply:
            if suffix_of(name) in MAY_BE_LIVE and "Content-Length" not in reply.headers:
                return None
            downloaded = Downloaded(shown, name)
            with open(downloaded.path, "wb") as file:
                file.writelines(body_of(reply))
    except ConnectionError as error:
        raise ConnectionError(f"{without_secrets(url)} cannot be downloaded: {error}") from None
    return downloaded


def _proxy_of_downloads(url: str) -> dict[str, str]:
    """Chooses the proxy as YOLOv5's downloads do: by Python's variables, such as HTTPS_PROXY, and not FFmpeg's."""
    parts = urlsplit(url)
    is_bypassed = urllib.request.proxy_bypass(parts.hostname or "")
    proxy = "" if is_bypassed else urllib.request.getproxies().get(parts.scheme, "")
    return {"http_proxy": proxy if "://" in proxy or not proxy else f"http://{proxy}"}
