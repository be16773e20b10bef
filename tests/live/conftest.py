import contextlib
import shutil

import pytest

from tests.live import servers
from tests.support import eventually
from yolo_dali import LoadStreams


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    return servers.Footage(tmp_path_factory.mktemp("footage") / "wide.mp4", (180, 320))


@pytest.fixture(scope="session")
def tall(tmp_path_factory):
    return servers.Footage(tmp_path_factory.mktemp("footage") / "tall.mp4", (280, 192))


@pytest.fixture
def keep():
    """Closes what it is given when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def streams(device, keep):
    return lambda sources, **arguments: keep(LoadStreams(sources, device=device, **{"img_size": 128, **arguments}))


@pytest.fixture
def rtsp(tmp_path, keep):
    if not shutil.which("mediamtx"):
        pytest.skip("needs the RTSP server MediaMTX")
    return keep(servers.RtspServer(tmp_path))


@pytest.fixture
def publish(rtsp, keep):
    def publish(footage, name):
        process = keep(servers.publisher(footage, rtsp.url(name)))
        eventually(lambda: rtsp.is_publishing(name))
        return process

    return publish
