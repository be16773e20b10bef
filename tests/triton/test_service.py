"""The model's answers, without a server."""

import os
import shutil

import cv2
import psutil
import pytest

from harness import corpus, reference
from harness.compare import assert_same_bytes
from tests.support import eventually, our_threads
from tests.triton.files import CLIP, CUT_OFF, FORBIDDEN, PHOTO, UNREADABLE, assert_frames, joined, spelled
from yolo_dali.triton import service
from yolo_dali.triton.repository import Settings
from yolo_dali.triton.service import NO_SUCH_FILE, Refusal


@pytest.fixture
def serve(root):
    services = []

    def serve(device="cpu", **settings):
        services.append(
            service.Service(Settings([128, 128], **{"max_frames": 4, "root": str(root)} | settings), device)
        )
        return services[-1]

    yield serve
    for each in services:
        each.close()


@pytest.fixture
def opened(monkeypatch):
    loaders, make = [], service.open_loader
    monkeypatch.setattr(
        service, "open_loader", lambda *given, **named: loaders.append(make(*given, **named)) or loaders[-1]
    )
    return loaders


def replies(model, content=None, **parameters):
    while parameters.get("first_frame") != -1:
        reply = {name: tensor.cpu().numpy() for name, tensor in model.answer(parameters, content).items()}
        parameters["first_frame"] = int(reply["next_frame"][0])
        yield reply


@pytest.mark.parametrize("span", [{}, {"interval": 0.1}, {"interval": 0.25, "start": 0.3, "end": 1.5}], ids=str)
def test_replies_join_up_to_the_whole_pass(serve, root, device, opened, span):
    model = serve(device)
    by_path = list(replies(model, path=CLIP, **span))
    assert (len(opened), {len(reply["images"]) for reply in by_path[:-1]}) == (1, {4} if len(by_path) > 1 else set())
    assert_frames(by_path, root / CLIP, 128, **span)
    assert_frames(replies(model, (root / CLIP).read_bytes(), **span), root / CLIP, 128, **span)
    assert not our_threads()


@pytest.mark.parametrize("kind", ["gif", "mjpeg", "joined"])
def test_every_decoder_goes_on_at_the_frame_that_is_asked_for(serve, card, tmp_path, kind):
    """OpenCV takes a join over in mid-file."""
    if kind == "joined":
        whole = corpus.video(tmp_path / "whole.mp4", count=24, options={"g": "8", "bf": "0"})
        video = corpus.remux(whole, tmp_path / "v.mp4", lambda packets: packets[:11] + packets[13:])
    else:
        formats = {"gif": ("v.gif", "rgb8"), "mjpeg": ("v.avi", "yuvj420p")}
        video = corpus.video(tmp_path / formats[kind][0], count=10, codec=kind, pix_fmt=formats[kind][1])
    assert_frames(replies(serve(None), video.read_bytes()), video, 128)


def test_a_photo_with_its_geometry(serve, root):
    (reply,) = replies(serve(auto=False), path=PHOTO, interval="0.5")
    assert_same_bytes(reply["images"][0], reference.boxed(cv2.imread(str(root / PHOTO)), 128, auto=False))
    figures = {name: array.tolist() for name, array in reply.items() if name != "images"}
    assert figures == {
        "frame_numbers": [0], "timestamps": [0], "source_hw": [[97, 131]], "resized_hw": [[95, 128]],
        "padding_xy": [[0, 16]], "next_frame": [-1], "damage": [],
    }  # fmt: skip


@pytest.mark.parametrize("past_the_end", [{"start": 60}, {"first_frame": 50}])
def test_a_span_with_no_frames(serve, past_the_end):
    (reply,) = replies(serve(), path=CLIP, **past_the_end)
    assert (reply["images"].shape, reply["source_hw"].shape) == ((0, 3, 128, 128), (0, 2))


@pytest.mark.parametrize("path", ["inside", f"./{CLIP}", f"{{root}}/{CLIP}"])
def test_other_names_for_a_file_under_the_root(serve, root, path):
    assert_frames(replies(serve(), path=spelled(path, root), interval=1), root / CLIP, 128, interval=1)


@pytest.mark.parametrize("path", [*FORBIDDEN, "photo.jpg\0", "\ud800"], ids=lambda path: ascii(path[:40]))
def test_a_forbidden_file_looks_like_a_missing_one(serve, root, path):
    with pytest.raises(Refusal) as caught:
        serve().answer({"path": spelled(path, root)})
    assert str(caught.value) == NO_SUCH_FILE


@pytest.mark.parametrize("name", UNREADABLE)
def test_unreadable_files_name_their_cause(serve, root, name):
    for request in [({"path": name},), ({}, (root / name).read_bytes())]:
        with pytest.raises(Refusal, match=f"^the file gives no frames: {UNREADABLE[name]}[^/]*$"):
            serve().answer(*request)


@pytest.mark.parametrize("name", CUT_OFF)
def test_a_cut_off_file_gives_its_frames_and_says_so(serve, root, name):
    for given in (replies(serve(), path=name), replies(serve(), (root / name).read_bytes())):
        *_, last = given = list(given)
        assert "cut off" in last["damage"].tobytes().decode()
        assert len(joined(given)["images"]) == len(list(reference.steps([root / name])))


@pytest.mark.parametrize(
    ("parameters", "content", "message"),
    [
        ({}, None, "give either"),
        ({"path": PHOTO}, b"bytes", "give either"),
        ({"path": 7}, None, "path must be a string"),
        ({"path": PHOTO, "interval": 0}, None, "interval must be a positive number"),
        ({"path": PHOTO, "interval": "0,5"}, None, "interval must be a positive number of seconds, got '0,5'"),
        ({"path": PHOTO, "start": 2, "end": 1}, None, "cannot lie before start"),
        ({"path": PHOTO, "first_frame": -1}, None, "first_frame must be a whole number"),
        ({"path": PHOTO, "Intervall": 1}, None, "did you mean 'interval'"),
    ],
)
def test_bad_requests(serve, parameters, content, message):
    with pytest.raises(Refusal, match=message):
        serve().answer(parameters, content)


def test_without_a_root_only_bytes_are_taken(serve, root, monkeypatch):
    monkeypatch.chdir(root)
    for path in (PHOTO, str(root / PHOTO)):
        with pytest.raises(Refusal, match="takes no `path`"):
            serve(root="").answer({"path": path})


def test_a_file_is_not_read_into_memory(serve, root, tmp_path):
    """Most of it is a hole, and it is larger than any machine's memory."""
    with open(shutil.copy(root / CLIP, tmp_path / "huge.mp4"), "ab") as file:
        file.write(b"\0\0\0\0free")
        file.truncate(2**42)
    assert_frames(replies(serve(root=str(tmp_path)), path="huge.mp4", interval=1), root / CLIP, 128, interval=1)


def test_a_file_that_is_replaced_between_replies_is_read_anew(serve, root, tmp_path):
    model, other = serve(root=str(tmp_path)), corpus.video(tmp_path / "other.mp4", seed=2)
    shutil.copy(root / CLIP, tmp_path / "a.mp4")
    assert model.answer({"path": "a.mp4"})["next_frame"] == 4
    os.replace(other, tmp_path / "a.mp4")
    assert_frames(replies(model, path="a.mp4", first_frame=4), tmp_path / "a.mp4", 128, start=0.13)


def test_clients_that_leave_hold_little_and_not_for_long(serve, root, opened, monkeypatch):
    def are_open():
        return sum(not loader._pass.is_over for loader in opened)

    model = serve()
    clients = [replies(model, path=CLIP) for _ in range(service.MAX_WAITING + 3)]
    firsts = [next(client) for client in clients]
    assert are_open() == service.MAX_WAITING
    model.close()
    assert (are_open(), our_threads()) == (0, [])

    monkeypatch.setattr(service, "PATIENCE_SECONDS", 0.05)
    second = next(clients[0])
    eventually(lambda: not are_open())
    assert_frames([firsts[0], second, *clients[0]], root / CLIP, 128)
    opened.clear()
    eventually(lambda: not any(file.path.startswith(str(root)) for file in psutil.Process().open_files()))
