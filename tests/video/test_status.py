"""What NVDEC's verdict on a picture leads to."""

from types import SimpleNamespace

import pytest

from yolo_dali.render.pictures import Damaged, NotExact
from yolo_dali.video import cuvid, nvdec


def checked(monkeypatch, statuses):
    decoder = nvdec.Nvdec(SimpleNamespace(handle=0), None, live=False)
    decoder._unchecked = [3]
    monkeypatch.setattr(cuvid, "call", lambda *arguments, brief: setattr(decoder._report, "status", statuses.pop(0)))
    decoder._check_through(3)


def test_a_picture_in_progress_is_waited_for(monkeypatch):
    checked(monkeypatch, statuses := [1, 1, 2])
    assert not statuses


@pytest.mark.parametrize(("statuses", "error"), [([0], NotExact), ([1, 8], Damaged), ([9], Damaged)])
def test_only_success_passes(monkeypatch, statuses, error):
    with pytest.raises(error):
        checked(monkeypatch, statuses)
