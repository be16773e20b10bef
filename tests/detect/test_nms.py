import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from yolo_dali.inference.nms import OF_DETECT_PY, Suppression, Thresholds

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def crowded(seed, images, anchors):
    """Overlapping boxes. With an even seed, few distinct scores, and corners that make overlaps of exactly a half."""
    random = torch.Generator().manual_seed(seed)
    predictions = torch.rand(images, anchors, 8, generator=random)
    predictions[..., :4] = 30 + 60 * predictions[..., :4]
    if seed % 2 == 0:
        predictions[..., :4], predictions[..., 4:] = (
            predictions[..., :4] // 20 * 20,
            (8 * predictions[..., 4:]).ceil() / 8,
        )
    predictions[images // 2, :, 4] *= seed % 3 > 0
    return predictions.to(DEVICE)


@settings(max_examples=120)
@given(
    shape=st.tuples(st.integers(0, 999), st.integers(1, 5), st.sampled_from([1, 12, 50, 400, 3000])),
    dtype=st.sampled_from([torch.float16, torch.float32]),
    limits=st.tuples(
        st.sampled_from([0.001, 0.25, 0.3, 1]),
        st.sampled_from([0, 0.45, 0.5, 1]),
        st.sampled_from([None, [0, 2], [7]]),
        st.booleans(),
        st.sampled_from([0, 3, 1000]),
    ),
)
def test_it_equals_yolov5s(yolov5, shape, dtype, limits):
    predictions, theirs = crowded(*shape).to(dtype), yolov5.module("utils.general").non_max_suppression
    expected = [theirs(one.clone(), *limits[:4], max_det=limits[4])[0].tolist() for one in predictions.split(1)]
    assert [rows.tolist() for rows in Suppression(theirs)(predictions, Thresholds(*limits))] == expected


def test_theirs_is_asked_only_about_close_calls(yolov5, monkeypatch):
    suppression = Suppression(yolov5.module("utils.general").non_max_suppression)
    by_theirs, asked = suppression._by_theirs, []
    monkeypatch.setattr(suppression, "_by_theirs", lambda one, limits: asked.append(one) or by_theirs(one, limits))
    halves = [[50, 50, 20, 20, 0.9, 1], [50, 45, 20, 10, 0.8, 1]]
    predictions = torch.tensor([halves, [halves[0], [50, 46, 20, 12, 0.8, 1]]], device=DEVICE)
    assert list(map(len, suppression(predictions, Thresholds(0.25, 0.5, None, True, 1000)))) == [2, 1]
    assert [one.tolist() for one in asked] == [predictions[0].tolist()]


def test_an_edit_that_a_batch_does_not_show_is_still_obeyed(yolov5, caplog):
    plain = yolov5.module("utils.general").non_max_suppression

    def without_small_boxes(*arguments, **settings):
        return [rows[rows[:, 2] - rows[:, 0] > 5] for rows in plain(*arguments, **settings)]

    suppression = Suppression(without_small_boxes)
    large, small = (torch.tensor([[[50, 50, side, side, 0.9, 1]]], device=DEVICE) for side in (20, 2))
    assert [len(suppression(predictions, OF_DETECT_PY)[0]) for predictions in (large, small)] == [1, 0]
    assert caplog.text.count("NMS runs frame by frame") == 1
