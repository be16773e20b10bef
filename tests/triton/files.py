"""What lies under the `root` fixture, and what each file must get."""

import numpy as np

from harness import reference
from harness.compare import assert_same_bytes

CLIP, PHOTO = "Küche/門 *1.mp4", "photo.jpg"
FORBIDDEN = [
    "missing.mp4", '../vidéos "a" too/clip.ts', "{secret}/clip.ts", '{root}/../vidéos "a" too/clip.ts', "link.ts",
    "folder link/clip.ts", 'folder link/../vidéos "a"/photo.jpg', "loop", "device.mp4", "pipe.mp4", "Küche", "", ".",
    "*.jpg", "**", "file:{secret}/clip.ts", "concat:link.ts", "a" * 5000,
]  # fmt: skip
NOT_MEDIA = "it is neither an image nor a self-contained video"
UNREADABLE = {
    "list.txt": NOT_MEDIA,
    "concat.mp4": NOT_MEDIA,
    "playlist.m3u8": NOT_MEDIA,
    "junk.mp4": NOT_MEDIA,
    "empty.mp4": "it is empty",
    "sound.mp4": "it is an MP4 or MOV file with no video in it",
    "cut.mp4": "it is an MP4 or MOV file that is cut off, damaged or still being written",
    "cut.png": "it is damaged",
}
CUT_OFF = ["cut.jpg", "cut.mkv"]


def spelled(path, root):
    return path.format(root=root, secret=f"{root} too")


def joined(replies):
    replies = list(replies)
    return {name: np.concatenate([reply[name] for reply in replies]) for name in replies[0]}


def assert_frames(replies, video, img_size, auto=True, interval=None, start=0, end=99):
    whole = joined(replies)
    samples = [sample for sample in reference.sampled(video, interval=interval) if start <= sample.seconds < end]
    assert whole["frame_numbers"].tolist() == [sample.number for sample in samples]
    assert whole["timestamps"].tolist() == [sample.seconds for sample in samples]
    assert_same_bytes(whole["images"], np.stack([reference.boxed(s.image, img_size, auto=auto) for s in samples]))
    return whole
