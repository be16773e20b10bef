"""What needs an X display."""

import re
import shutil

import cv2
import pytest

from tests.live.servers import HttpCamera
from tests.support import run_cleanly
from yolo_dali import LoadScreenshots, LoadStreams


@pytest.fixture
def windows(display):
    if re.search(r"GUI:\s+NONE", cv2.getBuildInformation()) or not shutil.which("xdotool"):
        pytest.skip("needs xdotool, and an OpenCV with windows")
    return display


def test_imshow_works_and_q_quits(windows, keep, wide):
    code = """
        import yolo_dali
        import subprocess, sys, cv2
        loader = yolo_dali.LoadStreams(sys.argv[1])
        for _, _, im0s, _, _ in loader:
            cv2.imshow("camera", im0s[0])
            if loader.count % 10 == 9:
                subprocess.run("xdotool search --name ^camera$ windowfocus key q".split())
            assert loader.count < 300
        print(loader.count)
    """
    assert int(run_cleanly(code, keep(HttpCamera(wide)).url, DISPLAY=windows)) >= 9


def test_a_headless_opencv(wide, monkeypatch):
    def refuse(delay):
        raise cv2.error("The function is not implemented")

    monkeypatch.setattr(cv2, "waitKey", refuse)
    assert len(list(LoadStreams(wide.path, 64, buffer=True))) == 90


def test_screenshots(windows):
    code = """
        import cv2, numpy as np, yolo_dali
        from PIL import ImageGrab
        from harness import reference
        from harness.compare import assert_same_bytes
        from tests.support import eventually
        picture = np.random.default_rng(0).integers(0, 256, (480, 640, 3), dtype=np.uint8)

        def shows_in_a_new_window():  # Qt sometimes opens a window and never paints it.
            cv2.destroyAllWindows()
            cv2.namedWindow("noise", cv2.WINDOW_AUTOSIZE | cv2.WINDOW_GUI_NORMAL)
            cv2.imshow("noise", picture)
            cv2.moveWindow("noise", 0, 0)
            cv2.waitKey(500)
            return np.array_equal(np.array(ImageGrab.grab())[20:121, 10:310, ::-1], picture[20:121, 10:310])

        eventually(shows_in_a_new_window)
        for output in ("numpy", "torch"):
            with yolo_dali.LoadScreenshots("screen 0 10 20 300 101", 128, output=output) as loader:
                name, im, im0, cap, s = next(iter(loader))
            assert_same_bytes(im0, picture[20:121, 10:310])
            assert_same_bytes(im, reference.boxed(picture[20:121, 10:310], 128))
        print(name, cap, loader.mode, loader.frame, next(yolo_dali.LoadScreenshots("screen"))[2].shape, s)
    """
    assert run_cleanly(code, DISPLAY=windows) == "0 None stream 1 (480, 640, 3) screen 0 (LTWH): 10,20,300,101: \n"


@pytest.mark.parametrize("source", ["screen one", "screen 1 2"])
def test_a_bad_screen_source(source):
    with pytest.raises(ValueError, match=f"got '{source}'"):
        LoadScreenshots(source)
