import ast
import functools
import inspect
import runpy
import types

import pytest

from yolo_dali.inference.nms import digest, is_stock_nms


@pytest.fixture
def general(yolov5):
    module = yolov5.module("utils.general")
    if inspect.getsource(module.non_max_suppression).count("max_nms") > 2:
        pytest.skip("needs a YOLOv5 from 2023 or later")
    return module


@pytest.fixture
def rewritten(general, tmp_path):
    """Their NMS from a file of its own, without its comments and layout, and with one piece of text replaced."""

    def rewrite(old="", new=""):
        text = ast.unparse(ast.parse(inspect.getsource(general.non_max_suppression)))
        assert old in text
        (tmp_path / "general.py").write_text(text.replace(old, new, 1), encoding="utf-8")
        return within(runpy.run_path(str(tmp_path / "general.py"))["non_max_suppression"], vars(general))

    return rewrite


def within(function, scope):
    return types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)


def test_theirs_is_stock(general):
    assert is_stock_nms(general.non_max_suppression)


def test_it_is_stock_with_the_corners_of_ultralytics(general):
    corners = pytest.importorskip("ultralytics.utils.ops").xywh2xyxy
    assert is_stock_nms(within(general.non_max_suppression, {**vars(general), "xywh2xyxy": corners}))
    edited = within(corners, {**corners.__globals__, "empty_like": lambda boxes: boxes})
    assert not is_stock_nms(within(general.non_max_suppression, {**vars(general), "xywh2xyxy": edited}))


@pytest.mark.parametrize("words", ["", "Invalid IoU", "exceeded", "Suppression"])
def test_words_and_layout_do_not_count(rewritten, words):
    assert is_stock_nms(rewritten(words, words.upper()))


@pytest.mark.parametrize(
    "edit",
    [
        ("> conf_thres", "> conf_thres + (prediction[..., 2] < 8)"),
        ("7680", "4096"),
        ("30000", "3000"),
        ("descending=True", "descending=True, stable=True"),
        ("multi_label=False", "multi_label=True"),
        ("ops.nms", "ops.soft_nms"),
    ],
)
def test_edits_count(rewritten, edit):
    assert not is_stock_nms(rewritten(*edit))


def test_the_running_code_counts_and_not_its_file(rewritten):
    edited = rewritten("7680", "4096")
    assert is_stock_nms(rewritten())
    assert not is_stock_nms(edited)


@pytest.mark.parametrize("name", ["xywh2xyxy", "torchvision"])
def test_what_it_calls_counts(general, name):
    assert not is_stock_nms(within(general.non_max_suppression, {**vars(general), name: lambda boxes: boxes}))


def test_changed_defaults_count(rewritten):
    function = rewritten()
    function.__defaults__ = tuple(True if value is False else value for value in function.__defaults__)
    assert not is_stock_nms(function)


def test_wrappers_are_not_stock(general):
    theirs = general.non_max_suppression
    assert not is_stock_nms(functools.wraps(theirs)(lambda *arguments: theirs(*arguments)))
    assert not is_stock_nms(functools.partial(theirs, multi_label=True))


def test_code_without_a_file_has_no_digest():
    assert digest(eval("lambda: None")) is None
