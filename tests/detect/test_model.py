import copy
import functools
import json
import os
import sys
from types import SimpleNamespace

import pytest
import torch

from yolo_dali import Detector
from yolo_dali.detect import yolov5 as installed
from yolo_dali.detect.model import ULTRALYTICS, Model, ModelError, load_model, objection_to_outputs
from yolo_dali.inference.replay import Replay

CPU = torch.device("cpu")
SIZE_HW = (64, 96)
IMAGES = torch.rand(3, 3, *SIZE_HW, generator=torch.Generator().manual_seed(0))
REFUSALS = [("segment", "yolo-dali run segment/predict.py"), ("classify", "yolo-dali run classify/predict.py")]
PREDICTOR = r"yolo_dali\.ultralytics\.predictor"

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def load(yolov5):
    yolov5.module("models.common")  # Takes it off the network.
    defaults = {"device": CPU, "img_size": SIZE_HW, "half": False, "dnn": False, "data": None, "augment": False}
    return lambda weights, **options: load_model(weights, **{**defaults, "yolov5": yolov5.root, **options})


@pytest.fixture(scope="module")
def theirs(yolov5):
    return lambda path, **options: yolov5.module("models.common").DetectMultiBackend(str(path), CPU, **options)


@pytest.fixture(scope="module")
def exported(yolov5, theirs):
    """As export.py leaves it, but for the metadata."""

    def export(task="detect", batch=1):
        path = yolov5.scratch / f"{task}-batch{batch}.onnx"
        if not path.exists():
            network = theirs(yolov5.weights(task)).model
            network.model[-1].export = True
            write_onnx(network, path, batch)
        return path

    return export


class Constant(torch.nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.shape = shape

    def forward(self, images):
        return images.mean() + torch.zeros(self.shape)


def write_onnx(network, path, batch=1, **options):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    network(IMAGES[:batch])  # Makes the grids, which then are constants.
    torch.onnx.export(network, (IMAGES[:batch],), path, input_names=["x"], opset_version=12, dynamo=False, **options)
    return path


@torch.no_grad()
def singly(backend, copies=1, **options):
    outputs = [backend(image.repeat(copies, 1, 1, 1), **options) for image in IMAGES.split(1)]
    return torch.cat([(output if torch.is_tensor(output) else output[0])[:1] for output in outputs])


@pytest.mark.parametrize("augment", [False, True])
def test_weights_give_detect_pys_bits(yolov5, load, theirs, augment):
    model = load(yolov5.weights(), img_size=(50, 96), augment=augment)
    expected = singly(theirs(yolov5.weights()), augment=augment)
    assert torch.equal(model.predict(IMAGES), expected)
    assert (model.size_hw, model.stride, model.auto) == (SIZE_HW, 32, True)
    assert (model.device, model.dtype, model.names[79]) == (CPU, torch.float32, "class79")
    if augment:
        assert model.network is None
    else:
        assert torch.equal(Replay(model.network)(IMAGES), expected)
        assert "Detect" in {type(module).__name__ for module in model.network.modules()}


def test_weights_get_no_trial_pass(yolov5, load):
    head = load(yolov5.weights()).network.backend.model.model[-1]
    assert not any(grid.ndim == 5 for grid in head.grid)


def test_a_list_is_an_ensemble(yolov5, load, tmp_path):
    saved = torch.load(yolov5.weights(), weights_only=False)
    saved["model"].nc = 80  # Training sets it, and an ensemble needs it.
    torch.save(saved, tmp_path / "trained.pt")
    one = load(yolov5.weights()).predict(IMAGES)
    assert torch.equal(load([tmp_path / "trained.pt"] * 2).predict(IMAGES), torch.cat([one, one], dim=1))


@pytest.mark.parametrize("kind", ["backend", "hub", "bare", "replay"])
def test_loaded_models(yolov5, theirs, kind):
    backend = theirs(yolov5.weights())
    expected = singly(backend)
    wrap = {"hub": yolov5.module("models.common").AutoShape, "replay": Replay, "bare": lambda backend: backend.model}
    loaded = wrap.get(kind, lambda backend: backend)(backend)
    before = copy.deepcopy(loaded.state_dict())
    model = Detector(loaded, SIZE_HW).model
    assert torch.equal(model.predict(IMAGES), expected)
    assert (model.device, model.stride, len(model.names)) == (CPU, 32, 80)
    assert all(torch.equal(value, before[key]) for key, value in loaded.state_dict().items())
    assert installed.home_of(model.network.backend) == yolov5.root


def test_a_loaded_model_is_not_bent_to_the_job(yolov5, load, theirs):
    network = theirs(yolov5.weights()).model
    with pytest.raises(ModelError, match="is on cpu, not cuda:1"):
        load(network, device=torch.device("cuda:1"))
    with pytest.raises(ModelError, match="not in half precision"):
        load(network, half=True)
    assert load(network.half()).dtype == torch.float16
    with pytest.raises(ModelError, match="training mode"):
        load(network.train())
    with pytest.raises(ModelError, match="not a YOLOv5 detector"):
        load(torch.nn.Conv2d(3, 3, 1))


@pytest.mark.parametrize("dnn", [False, True])
@pytest.mark.parametrize("batch", [1, 2])
def test_onnx_has_its_own_size_and_batch(load, theirs, exported, caplog, batch, dnn):
    model = load(exported(batch=batch), img_size=(640, 640), dnn=dnn)
    assert (model.size_hw, model.auto, model.network, model.names[0]) == (SIZE_HW, False, None, "person")
    assert sum("64x96, not 640x640" in line for line in caplog.messages) == 1
    assert torch.equal(model.predict(IMAGES), singly(theirs(exported(batch=batch), dnn=dnn), copies=batch))


def test_a_dynamic_export_takes_the_users_size(load, tmp_path):
    path = write_onnx(Constant(1, 63, 85), tmp_path / "free.onnx", dynamic_axes={"x": {0: "n", 2: "h", 3: "w"}})
    model = load(path, img_size=(100, 32))
    assert model.size_hw == (128, 32)
    assert model.predict(torch.ones(2, 3, 128, 32)).equal(torch.ones(2, 63, 85))


def test_torchscript_has_its_own_size(yolov5, load, theirs, tmp_path):
    network, path = theirs(yolov5.weights()).model, tmp_path / "model.torchscript"
    network.model[-1].export = True
    network(IMAGES[:2])
    files = {"config.txt": json.dumps({"shape": [2, 3, *SIZE_HW], "stride": 32, "names": ["thing"] * 80})}
    torch.jit.trace(network, IMAGES[:2], strict=False, check_trace=False).save(path, _extra_files=files)
    model = load(path, img_size=(640, 640))
    assert (model.size_hw, model.names[79]) == (SIZE_HW, "thing")
    assert torch.equal(model.predict(IMAGES), singly(theirs(path)))


@pytest.mark.parametrize(("task", "command"), REFUSALS)
def test_other_heads_are_refused(yolov5, load, theirs, exported, task, command):
    for weights, dnn in [
        (yolov5.weights(task), False),
        (theirs(yolov5.weights(task)), False),
        (exported(task), False),
        (exported(task), True),
    ]:
        with pytest.raises(ModelError, match=command):
            load(weights, dnn=dnn)


def test_ultralytics_exports_are_refused(load, tmp_path):
    bare = write_onnx(Constant(1, 84, 126), tmp_path / "bare.onnx")
    tagged = write_onnx(Constant(1, 100, 6), tmp_path / "tagged.onnx")
    onnx = sys.modules["onnx"]
    graph = onnx.load(tagged)
    graph.metadata_props.add(key="task", value="detect")
    onnx.save(graph, tagged)
    for weights in (bare, tagged):
        with pytest.raises(ModelError, match=PREDICTOR):
            load(weights)


@pytest.mark.parametrize(
    ("shapes", "size_hw", "objection"),
    [
        ([(1, 25200, 6)], (640, 640), None),
        ([(1, 252, 84)], (64, 64), None),  # As many columns as cells, by chance.
        ([(1, 25200, 85), *[(1, 3, side, side, 85) for side in (80, 40, 20)]], (640, 640), None),
        ([(1, 300, 6)], (640, 640), ULTRALYTICS),
        ([(1, 116, 8400), (1, 32, 160, 160)], (640, 640), ULTRALYTICS),
    ],
)
def test_outputs_are_told_apart(shapes, size_hw, objection):
    assert objection_to_outputs(shapes, size_hw) == objection


def test_an_export_needs_a_name_for_each_class(load, tmp_path):
    path = write_onnx(Constant(1, 378, 5 + 81), tmp_path / "many.onnx")
    with pytest.raises(ModelError, match=r"81 classes but 80 names.*--data"):
        load(path)
    (tmp_path / "data.yaml").write_text(f"names: {[f'kind{index}' for index in range(81)]}")
    assert load(path, data=tmp_path / "data.yaml").names[80] == "kind80"


@pytest.mark.parametrize("name", ["broken.pt", "broken.onnx", "broken.txt"])
def test_a_bad_file_is_one_line(load, tmp_path, name):
    (tmp_path / name).write_bytes(b"not a model")
    with pytest.raises(ModelError, match=rf"\AYOLOv5 cannot load \S+{name}: .+\Z"):
        load(tmp_path / name)


def test_a_backends_error_is_one_line(load, exported):
    model = load(exported())
    with pytest.raises(ModelError, match=r"\A\S+onnx failed: .+\Z"):
        model.predict(torch.zeros(1, 3, 32, 32))
    with pytest.raises(ModelError, match=r"failed: no http://localhost/a\.pt$"), model.blamed():
        raise OSError("no\nhttp://me:secret@localhost/a.pt")
    with pytest.raises(torch.cuda.OutOfMemoryError), model.blamed():
        raise torch.cuda.OutOfMemoryError


def test_default_paths_follow_the_current_folder(yolov5, load, tmp_path, monkeypatch):
    first = installed.load(yolov5.root)
    monkeypatch.chdir(tmp_path)
    second = installed.load(yolov5.root)
    assert second.DetectMultiBackend is first.DetectMultiBackend
    assert os.path.isfile(second.default("data"))


def test_a_second_checkout_is_not_mistaken_for_the_first(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/common.py").touch()
    (tmp_path / "detect.py").touch()
    monkeypatch.setitem(sys.modules, "models", SimpleNamespace(__file__="/first/models/__init__.py"))
    with pytest.raises(ValueError, match=r"has the `models` of /first$"):
        installed.load(tmp_path)


@pytest.mark.parametrize(("is_dynamic", "batches"), [(True, [1, 1, 1]), (False, [8, 8])])
def test_a_tensorrt_engine_has_a_fixed_size_even_if_it_is_dynamic(is_dynamic, batches):
    seen = []

    class Engine:
        pt = jit = dnn = onnx = fp16 = False
        engine, dynamic, names, stride, device = True, is_dynamic, ("dog",), 32, CPU

        def __init__(self):
            self.bindings = {"images": SimpleNamespace(shape=(8, 3, 96, 128))}

        def __call__(self, images):
            assert images.shape[1:] == (3, 96, 128)
            seen.append(len(images))
            return torch.zeros(len(images), 756, 6)

    model = Model(Engine(), "the engine", SimpleNamespace(non_max_suppression=None), (640, 640), augment=False)
    assert model.predict(torch.zeros(2, 3, *model.size_hw)).shape == (2, 756, 6)
    assert seen == batches


def test_weights_that_torch_distrusts_get_the_remedy(yolov5, monkeypatch):
    weights = yolov5.weights()
    monkeypatch.setattr(torch, "load", functools.partial(torch.load, weights_only=True))
    with pytest.raises(ValueError, match=r"^YOLOv5 cannot load \S+: a \.pt file .*TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1$"):
        Detector(weights, yolov5=yolov5.root)
