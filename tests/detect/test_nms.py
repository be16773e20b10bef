import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from yolo_dali.detect.nms import Suppression

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def crowded(seed, images, anchors):
    """Overlapping boxes, with few distinct scores."""
    random = torch.Generator().manual_seed(seed)
    predictions = torch.randint(1, 9, (images, anchors, 8), generator=random) / 8
    predictions[..., :4] = 30 + 60 * torch.rand(images, anchors, 4, generator=random)
    predictions[images // 2, :, 4] *= seed % 2
    return predictions.to(DEVICE)


@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(0, 999), st.integers(1, 5), st.sampled_from([1, 12, 50, 400, 9000])),
    dtype=st.sampled_from([torch.float16, torch.float32]),
    limits=st.tuples(
        st.sampled_from([0.001, 0.25, 0.3, 1]),
        st.sampled_from([0, 0.45, 0.7]),
        st.sampled_from([None, [0, 2], [7]]),
        st.booleans(),
        st.sampled_from([0, 3, 1000]),
    ),
)
def test_it_equals_yolov5s(yolov5, shape, dtype, limits):
    predictions, theirs = crowded(*shape).to(dtype), yolov5.module("utils.general").non_max_suppression
    rows, counts = Suppression(theirs, *limits).batched(predictions)
    expected = [theirs(one.clone(), *limits[:4], max_det=limits[4])[0] for one in predictions.split(1)]
    assert counts == list(map(len, expected))
    assert torch.equal(rows, torch.cat(expected))


@pytest.mark.parametrize("is_edited", [False, True])
def test_an_edited_nms_is_used_as_it_is(yolov5, is_edited, caplog):
    calls, plain = [], yolov5.module("utils.general").non_max_suppression

    def theirs(*arguments, **settings):
        calls.append(plain(*arguments, **settings, multi_label=is_edited)[0])
        return calls[-1:]

    suppression, predictions = Suppression(theirs, 0.25, 0.45, None, False, 1000), crowded(1, 2, 50)
    assert not len(suppression(predictions * 0)[0])
    for _ in range(2):
        assert torch.equal(suppression(predictions)[0], torch.cat(calls[-2:]))
    assert len(calls) == (6 if is_edited else 4)
    assert ("NMS runs frame by frame" in caplog.text) == is_edited
