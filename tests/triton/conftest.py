import os

import av
import pytest

from harness import corpus
from tests.triton.files import CLIP, PHOTO


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Good files, bad ones, and each way out to `secret`, which lies beside the root."""
    around = tmp_path_factory.mktemp("server")
    root, secret = around / 'vidéos "a"', around / 'vidéos "a" too'
    (root / CLIP).parent.mkdir(parents=True)
    secret.mkdir()
    corpus.video(root / CLIP, count=50, options={"g": "10"})
    corpus.image(root / PHOTO)
    hidden = corpus.video(secret / "clip.ts", seed=1)

    (root / "inside").symlink_to(CLIP)
    (root / "link.ts").symlink_to(hidden)
    (root / "folder link").symlink_to(secret)
    (root / "loop").symlink_to("loop")
    (root / "device.mp4").symlink_to("/dev/null")
    os.mkfifo(root / "pipe.mp4")
    (root / "list.txt").write_text(f"{hidden}\n")
    (root / "concat.mp4").write_text("ffconcat version 1.0\nfile link.ts\n")
    (root / "playlist.m3u8").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{hidden}\n#EXT-X-ENDLIST\n")

    (root / "junk.mp4").write_bytes(bytes(range(256)) * 40)
    (root / "empty.mp4").touch()
    with av.open(str(root / "sound.mp4"), "w") as container:
        container.mux(corpus.silence(8)(container)())
    wholes = [root / CLIP, root / PHOTO, corpus.image(around / "a.png"), corpus.video(around / "a.mkv", count=30)]
    for whole in wholes:
        (root / f"cut{whole.suffix}").write_bytes(whole.read_bytes()[: whole.stat().st_size * 2 // 3])
    return root
