"""The pipeline that outlives its loader."""

import pytest

from parity import corpus
from yolo_dali.pipeline import renderer
from yolo_dali.pipeline import stage as graph


@pytest.fixture
def builds(monkeypatch):
    made, build = [], graph._build
    monkeypatch.setattr(graph, "_build", lambda *arguments: made.append(1) or build(*arguments))
    monkeypatch.setattr(renderer, "_spares", {})
    return made


@pytest.mark.parametrize(("limit_bytes", "expected_builds"), [(renderer.MAX_SPARE_BYTES, 1), (1000, 3)])
def test_only_a_small_pipeline_serves_the_next_loader(
    check, tmp_path, builds, monkeypatch, limit_bytes, expected_builds
):
    monkeypatch.setattr(renderer, "MAX_SPARE_BYTES", limit_bytes)
    check(corpus.image(tmp_path / "a.jpg"), "nvjpeg", img_size=64)
    check(corpus.video(tmp_path / "b.mp4"), "nvdec", img_size=160, output="torch")
    check(corpus.image(tmp_path / "c.jpg", (300, 200)), "nvjpeg", img_size=96)
    assert len(builds) == expected_builds
