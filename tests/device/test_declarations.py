"""The core's own declarations of the driver's interface."""

import re
import subprocess
from pathlib import Path

import pytest

from yolo_dali.device import driver

HEADER = Path(driver.__file__).with_suffix(".h")


def compiles_with(folder):
    command = ["cc", "-fsyntax-only", "-Wall", "-Werror", "-I", folder, Path(__file__).with_name("layout.c")]
    return subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.skipif(not Path("/usr/include/ffnvcodec").is_dir(), reason="needs NVIDIA's headers")
def test_the_layout_is_nvidias(tmp_path):
    assert compiles_with(HEADER.parent) == ""
    (tmp_path / "driver.h").write_text(HEADER.read_text().replace("_1[13]", "_1[11]"))
    assert "static assertion failed" in compiles_with(tmp_path)


def test_python_fills_the_table_in_the_cores_order():
    assert tuple(re.findall(r"int \(\*(cu\w+)\)", HEADER.read_text())) == driver.FUNCTION_NAMES
