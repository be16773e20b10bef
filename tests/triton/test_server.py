"""The written models in a real server, asked by the real clients."""

import json
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from harness import corpus, reference, triton_server
from tests.support import detect_py_boxes
from tests.test_manual import blocks
from tests.triton.files import CLIP, CUT_OFF, FORBIDDEN, PHOTO, UNREADABLE, assert_frames, joined, spelled
from yolo_dali.cli.main import main
from yolo_dali.triton.service import NO_SUCH_FILE

pytestmark = pytest.mark.skipif(not triton_server.find(), reason="needs a Triton server")
PROTOCOLS = ("http", "grpc")


@pytest.fixture(scope="module")
def server(root, yolov5, tmp_path_factory):
    models = (scratch := tmp_path_factory.mktemp("triton")) / "models"
    weights = shutil.copy(yolov5.weights(), scratch / "modèle.pt")
    common = ["triton", str(models), "--root", str(root), "--img-size", "320", "--max-frames", "7"]
    assert main(common) == main([*common, "--name", "boxes", "--weights", str(weights), "--conf-thres", "0.1"]) == 0
    assert main(["triton", str(models), "--name", "defaults"]) == 0
    shutil.copytree(Path(__file__).with_name("model-1"), models / "model-1")
    triton_server.write_ensemble(models)
    with triton_server.Server(models, scratch, shared_memory="64m") as server:  # As in Docker.
        yield server
    assert server.process.returncode == 0, server.said()


def refusal(replies):
    from tritonclient.utils import InferenceServerException

    with pytest.raises(InferenceServerException) as caught:
        next(replies)
    return caught.value.message()


def test_frames_and_boxes_by_path_and_by_bytes(server, root, yolov5):
    span = {"interval": 0.1, "start": 0.2, "end": 1.45}
    numbers = [sample.number for sample in reference.sampled(root / CLIP, interval=0.1) if 0.2 <= sample.seconds < 1.45]
    boxes = [boxes for number, boxes in enumerate(detect_py_boxes(yolov5, root / CLIP, 320, 0.1)) if number in numbers]
    assert sum(map(len, boxes)) > 20
    for protocol in PROTOCOLS:
        for given in ({"path": CLIP}, {"content": (root / CLIP).read_bytes()}):
            replies = list(server.replies(protocol, "yolo_dali", **given, **span))
            assert [len(reply["images"]) for reply in replies] == [7, 6]
            assert_frames(replies, root / CLIP, 320, **span)

            found = joined(server.replies(protocol, "boxes", **given, **span))
            assert (found["frame_numbers"].tolist(), found["box_counts"].tolist()) == (numbers, list(map(len, boxes)))
            assert found["boxes"].tolist() == [box for frame in boxes for box in frame]
            for model in ("yolo_dali", "boxes"):
                (nothing,) = server.replies(protocol, model, **given, start=60)
                assert nothing["frame_numbers"].shape == (0,)
    assert server.said().count(f"boxes runs on {'cuda:0' if torch.cuda.is_available() else 'cpu'}") == 1
    assert not re.search(r"Traceback|Error|^[EW]\d{4} .*python_be", server.said(), re.MULTILINE), server.said()


def test_escapes_and_bad_files_fail_alone(server, root):
    for protocol, model in zip(PROTOCOLS, ("yolo_dali", "boxes"), strict=True):
        for path in FORBIDDEN:
            assert refusal(server.replies(protocol, model, path=spelled(path, root))) == NO_SUCH_FILE
        for name, cause in UNREADABLE.items():
            for given in ({"path": name}, {"content": (root / name).read_bytes()}):
                message = refusal(server.replies(protocol, model, **given))
                assert message.startswith(f"the file gives no frames: {cause}")
                assert "/" not in message
        for name in CUT_OFF:
            assert b"cut off" in joined(server.replies(protocol, model, path=name))["damage"].tobytes()
        assert joined(server.replies(protocol, model, path=PHOTO))["source_hw"].tolist() == [[97, 131]]


def test_a_model_that_the_first_release_wrote(server, root):
    replies = list(server.replies("grpc", "model-1", (root / CLIP).read_bytes(), interval=0.25))
    assert [len(reply["images"]) for reply in replies] == [3, 3, 1]
    assert_frames(replies, root / CLIP, (96, 128), auto=False, interval=0.25)
    assert "takes no `path`" in refusal(server.replies("grpc", "model-1", path=CLIP))


def test_the_largest_default_replies_fit_a_containers_shared_memory(server, tmp_path):
    path = corpus.video(tmp_path / "square.mp4", (160, 160), count=40)
    for protocol in PROTOCOLS:
        replies = list(server.replies(protocol, "defaults", path.read_bytes() + bytes(30 * 2**20)))
        assert [len(reply["images"]) for reply in replies] == [16, 16, 8]
        assert_frames(replies, path, 640)


def test_eight_clients_beside_one_that_stalls(server, root):
    def client(number):
        span = {"interval": 0.04 * (1 + number % 3), "start": 0.1 * (number % 4)}
        assert_frames(server.replies(PROTOCOLS[number % 2], "yolo_dali", path=CLIP, **span), root / CLIP, 320, **span)

    body = json.dumps({"inputs": [], "parameters": {"path": CLIP, "binary_data_output": True}})
    with socket.create_connection(("127.0.0.1", server.ports["http"])) as stalled, ThreadPoolExecutor(8) as clients:
        stalled.sendall(
            f"POST /v2/models/yolo_dali/infer HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        list(clients.map(client, range(8)))
        assert stalled.recv(12) == b"HTTP/1.1 200"


def assert_ensemble_adds_up(server, root, img_size):
    whole = joined(server.replies("grpc", "ensemble", path=CLIP))
    expected = [reference.boxed(frame, img_size).sum() for frame in reference.frames(root / CLIP)]
    assert whole["results"][:, 0].tolist() == expected
    return whole["results"][:, 1].astype(bool)


def test_an_ensemble(server, root):
    assert not assert_ensemble_adds_up(server, root, 320).any()


@pytest.mark.gpu
def test_images_stay_on_the_gpu_while_the_pool_has_room(root, tmp_path):
    """The first reply is larger than the pool."""
    models = tmp_path / "models"
    assert main(["triton", str(models), "--root", str(root), "--max-frames", "40"]) == 0
    triton_server.write_ensemble(models)
    pools = "--pinned-memory-pool-byte-size=0", f"--cuda-memory-pool-byte-size=0:{2**25}"
    with triton_server.Server(models, tmp_path, *pools) as server:
        assert np.array_equal(assert_ensemble_adds_up(server, root, 640), [False] * 40 + [True] * 10)


def test_the_example_in_the_manual(server, root, capsys):
    (_, command), (_, client) = blocks("docs/serving.md")
    assert command == "yolo-dali triton models --root yolo-dali-demo\n"  # As the fixture does, but for the sizes.
    shutil.copy(root / CLIP, root / "square.mp4")
    exec(client.replace("localhost:8001", f"127.0.0.1:{server.ports['grpc']}"), {})
    assert capsys.readouterr().out == "[0.0, 0.5, 1.0, 1.5] (4, 3, 256, 320)\n"
