"""How still images are batched, regrouped and uploaded."""

import cv2
import numpy as np
import pytest

from harness import corpus, reference
from harness.compare import assert_same_bytes
from yolo_dali import LoadImages
from yolo_dali.decoders import jpeg_decoder, opencv_image
from yolo_dali.loaders.base import FallbackError
from yolo_dali.pipeline import finish
from yolo_dali.render import placement, renderer
from yolo_dali.runtime.errors import CardFailure

SIZES = [(16, 32), (32, 16), (15, 31)]  # The first and the last share a letterbox's shape.
PROGRESSIVE, JUNK = 9, 17


def calls_of(monkeypatch, owner, name):
    calls, works = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(given) or works(*given, **named))
    return calls


def loader_of(sources, **settings):
    return LoadImages(sources, 32, stride=8, **settings)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, kinds = tmp_path_factory.mktemp("photos"), np.random.default_rng(0).integers(3, size=24)
    settings = {PROGRESSIVE: (cv2.IMWRITE_JPEG_PROGRESSIVE, 1)}
    paths = [
        corpus.image(folder / f"{n:02}.jpg", SIZES[kind], seed=n, settings=settings.get(n, ()))
        for n, kind in enumerate(kinds)
    ]
    paths[JUNK].write_bytes(b"\xff\xd8\xff junk")
    return paths


def test_eight_uploaded_jpegs_are_one_batch(card, photos, monkeypatch):
    card.keep(jpeg_decoder.require_exact_jpeg)  # The probe decodes too.
    decoded = calls_of(monkeypatch, jpeg_decoder, "decode")
    assert len(list(loader_of([path.read_bytes() for path in photos[:8]]))) == 8
    assert [len(staged.files) for _, staged, *_ in decoded] == [8]


def test_photos_of_one_format_become_one_run(card, photos, monkeypatch):
    drawn = calls_of(monkeypatch, renderer.CardRenderer, "letterboxes")
    assert sum(map(len, loader_of(photos[:PROGRESSIVE]).batches(4, in_order=False))) == PROGRESSIVE
    assert len(drawn) == 1
    assert sorted(pictures.format.shown_hw for group in drawn[0][1] for pictures, _ in group) == sorted(SIZES)


@pytest.mark.parametrize("crops", [None, lambda hw: [(0, 0, 8, 8), (0, 0, 12, 4)][: 1 + hw[0] // 32]])
def test_indices_are_those_of_an_ordered_pass(card, photos, tmp_path, crops):
    video = corpus.video(tmp_path / "v.avi", (32, 32), 3, codec="mpeg4")
    loader = loader_of([*photos[:5], video.read_bytes(), *photos[5:], photos[JUNK], *photos[:6]], on_error="skip")

    def frames(in_order):
        return sorted(
            (index, path, image.tolist(), np.asarray(original).tolist())
            for batch in loader.batches(4, crops=crops, in_order=in_order)
            for index, path, image, original in zip(
                batch.indices, batch.paths, batch.images, batch.originals, strict=True
            )
        )

    unordered, decoders = frames(False), dict(loader.decoders)
    assert [index for index, *_ in unordered] == [*range(len(unordered))]
    assert (list(loader.skipped), loader.count) == ([str(photos[JUNK])], len(loader))
    assert [decoders[str(path)].is_fallback for path in photos[:JUNK]] == [n == PROGRESSIVE for n in range(JUNK)]
    assert unordered == frames(True)


@pytest.mark.parametrize(
    ("settings", "error", "place"), [({}, AssertionError, JUNK), ({"fallback": False}, FallbackError, PROGRESSIVE)]
)
def test_no_photo_passes_an_error(card, photos, settings, error, place):
    batches = []
    with pytest.raises(error, match=photos[place].name):
        batches.extend(loader_of(photos, **settings).batches(4, in_order=False))
    seen = sorted(pair for batch in batches for pair in zip(batch.indices, batch.paths, strict=True))
    assert seen == list(enumerate(map(str, photos[:place])))


@pytest.mark.parametrize("is_full", [False, True])
def test_opencvs_pictures_take_the_kernel_if_there_is_room(card, tmp_path, monkeypatch, is_full):
    def refuse(*arguments):
        raise CardFailure("no room")

    monkeypatch.setattr(placement, "STAGING_BYTES", 1000)  # Less than a picture.
    if is_full:
        monkeypatch.setattr(finish, "upload", refuse)
    on_host = calls_of(monkeypatch, renderer, "resized_on_host")
    paths = [str(corpus.image(tmp_path / f"{n}.png", (21, 40 + n), seed=n)) for n in range(3)]
    (batch,) = LoadImages(paths, 64, auto=False).batches(4)
    assert len(on_host) == 3 * is_full
    for path, image, original in zip(paths, batch.images, batch.originals, strict=True):
        assert_same_bytes(image, reference.boxed(cv2.imread(path), 64, auto=False))
        assert_same_bytes(np.asarray(original), cv2.imread(path))


def test_an_error_in_opencvs_batch_waits_for_its_turn(photos, monkeypatch):
    monkeypatch.setattr(opencv_image, "read_image", lambda path: cv2.imread(path) if "00.jpg" in path else 1 / 0)
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(item[0] for item in loader_of(photos[:PROGRESSIVE], device="cpu"))
    assert seen == [str(photos[0])]


@pytest.mark.parametrize("failures", [0, 1])
def test_large_pictures_share_a_run_and_outlast_its_failure(card, tmp_path, monkeypatch, failures):
    drawn, works = [], renderer.CardRenderer.letterboxes

    def letterboxes(own, groups):
        drawn.append(sum(map(len, groups)))
        if len(drawn) <= failures:
            raise CardFailure("no room")
        return works(own, groups)

    monkeypatch.setattr(renderer.CardRenderer, "letterboxes", letterboxes)
    monkeypatch.setattr("yolo_dali.pipeline.images.MAX_WAITING_BYTES", 1000)
    monkeypatch.setattr("yolo_dali.pipeline.images.usable_cores", lambda: 1)
    paths = [str(corpus.image(tmp_path / f"{n:02}.png", (21, 40), seed=n)) for n in range(12)]
    (batch,) = LoadImages(paths, 64).batches(12)
    assert max(drawn) > 1
    assert_same_bytes(batch.images, np.stack([reference.boxed(cv2.imread(path), 64) for path in paths]))
