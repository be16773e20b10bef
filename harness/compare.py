"""The one comparison. It has no tolerance."""

import itertools
import os
import re
from pathlib import Path

import numpy as np
import torch

from yolo_dali.cli import comparison

PICTURES = Path("parity-report")


def as_array(image):
    return image.cpu().numpy() if isinstance(image, torch.Tensor) else np.asarray(image)


def assert_same_bytes(actual, expected, what="the picture"):
    actual = as_array(actual)
    assert actual.dtype == expected.dtype, f"{what} is {actual.dtype}, and should be {expected.dtype}"
    if actual.ndim == 4:
        assert actual.shape == expected.shape, what
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same_bytes(*pair, f"{what} at {index}")
    elif comparison.differing_bytes(actual, expected):
        name = re.sub(r"\W+", "_", os.environ.get("PYTEST_CURRENT_TEST", "difference"))[-150:]
        picture = comparison.write_picture(PICTURES / f"{name}.png", actual, expected)
        raise AssertionError(f"{what}: {comparison.describe(actual, expected)}. See {picture}")


def assert_same_steps(actual_steps, expected_steps):
    """Compares two runs yield by yield. Returns the number of yields."""
    count = 0
    for count, (actual, expected) in enumerate(itertools.zip_longest(actual_steps, expected_steps), 1):
        assert expected, f"yield {count} is one too many: {actual.label}"
        assert actual, f"yield {count} is missing: {expected.label}"
        assert (actual.path, actual.label) == (expected.path, expected.label)
        assert actual.attributes == expected.attributes, expected.label
        assert actual.capture == expected.capture, expected.label
        assert_same_bytes(actual.im0, expected.im0, f"im0 of {expected.label}")
        assert_same_bytes(actual.im, expected.im, f"im of {expected.label}")
    return count
