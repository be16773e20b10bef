import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nvidia.dali import Pipeline, fn

import yolo_dali
from harness import reference
from harness.compare import assert_same_bytes
from tests.support import run_cleanly
from yolo_dali.render.geometry import Fit

on_each_device = pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
sizes = st.tuples(st.integers(1, 300), st.integers(1, 300))


def build(where, layout="HWC", batch_size=4, **arguments):
    pipeline = Pipeline(batch_size, 2, 0 if where == "gpu" else None, prefetch_queue_depth=1)
    with pipeline:
        images = fn.external_source(name="images", device=where, layout=layout)
        pipeline.set_outputs(*yolo_dali.fn.letterbox(images, return_geometry=True, **arguments))
    return pipeline


def samples(batch):
    return [np.array(sample) for sample in batch.as_cpu()]


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, dtype=np.uint8)


def expected(image, *arguments):
    return reference.boxed(image, *arguments)[::-1]  # The operator keeps the channel order.


@on_each_device
def test_200_random_shapes_mixed_in_batches(where):
    pipeline = build(where)
    shapes = [*np.random.default_rng(0).integers(1, 1500, (196, 2)), (2160, 3840), (1, 1280), (640, 640), (9001, 17)]
    for start in range(0, 200, 4):
        images = [noise(*shape, 3) for shape in shapes[start : start + 4]]
        outputs = pipeline.run(images=images)[0]
        assert outputs.layout() == "CHW"
        for actual, image in zip(samples(outputs), images, strict=True):
            assert_same_bytes(actual, expected(image))


@on_each_device
@pytest.mark.parametrize("size_hw", [(1080, 1920), (481, 1920), (1920, 2), (640, 333), (3200, 1), (1, 1), (2, 1)])
def test_sizes_at_which_an_axis_needs_one_tap(where, size_hw):
    (actual,) = samples(build(where).run(images=[noise(*size_hw, 3)])[0])
    assert_same_bytes(actual, expected(noise(*size_hw, 3)))


@on_each_device
def test_sequences(where):
    clips = [noise(3, 90, 161, 3), noise(1, 333, 200, 3), noise(5, 40, 41, 3)]
    outputs = build(where, "FHWC", img_size=[160, 250]).run(images=clips)[0]
    assert outputs.layout() == "FCHW"
    for actual, clip in zip(samples(outputs), clips, strict=True):
        assert_same_bytes(actual, np.stack([expected(frame, [160, 250]) for frame in clip]))


@on_each_device
def test_one_channel(where):
    grey = noise(77, 130, 1)
    (actual,) = samples(build(where, img_size=96).run(images=[grey])[0])
    assert_same_bytes(actual, expected(grey.repeat(3, axis=2), 96)[:1])


@on_each_device
@settings(max_examples=40)
@given(st.lists(sizes, min_size=1, max_size=4), sizes, st.integers(1, 64), st.booleans())
def test_its_geometry_is_the_loaders(where, sources_hw, target_hw, stride, auto):
    images = [noise(*size_hw, 3) for size_hw in sources_hw]
    outputs = build(where, img_size=target_hw, stride=stride, auto=auto).run(images=images)
    for image, actual, scale, padding in zip(images, *map(samples, outputs), strict=True):
        geometry = Fit(target_hw, stride, auto).place(image.shape[:2])
        assert (scale, *padding) == (geometry.scale_xy[0], geometry.left, geometry.top)
        assert_same_bytes(actual, expected(image, target_hw, stride, auto))


@on_each_device
def test_it_runs_where_yolo_dali_is_never_imported(where, tmp_path):
    build(where).serialize(filename=str(tmp_path / "model.dali"))
    images = [noise(427, 640, 3), noise(901, 333, 3)]
    np.savez(tmp_path / "in.npz", *images)
    code = """
        import sys
        import numpy as np
        from nvidia.dali import Pipeline
        pipeline = Pipeline.deserialize(filename="model.dali", exec_dynamic=True)
        pipeline.feed_input("images", list(np.load("in.npz").values()), layout="HWC")
        np.savez("out.npz", *map(np.array, pipeline.run()[0].as_cpu()))
        assert "yolo_dali" not in sys.modules
    """
    run_cleanly(code, cwd=tmp_path)
    for actual, image in zip(np.load(tmp_path / "out.npz").values(), images, strict=True):
        assert_same_bytes(actual, expected(image))


@on_each_device
def test_shapes_from_the_cpu_let_the_older_executor_run_it(where):
    with Pipeline(1, 1, 0 if where == "gpu" else None) as pipeline:
        images = fn.external_source(name="images", layout="HWC")
        pipeline.set_outputs(yolo_dali.fn.letterbox(images.gpu() if where == "gpu" else images, shape=images.shape()))
    pipeline = Pipeline.deserialize(pipeline.serialize(), exec_dynamic=False)
    pipeline.feed_input("images", [noise(427, 640, 3)], layout="HWC")
    assert_same_bytes(samples(pipeline.run()[0])[0], expected(noise(427, 640, 3)))


def test_bad_arguments_are_refused_when_the_graph_is_built():
    with pytest.raises(ValueError, match="stride must be a whole number of at least 1, got 0"):
        build("cpu", stride=0)
