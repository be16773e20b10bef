import re

from tests.support import REPOSITORY, run_python

SKIPPING = """
import pytest

@pytest.mark.parametrize("times", range(2))
def test_a(times):
    pytest.skip("needs YOLOv5")

def test_b():
    pytest.importorskip("absent.module")
"""


def test_the_run_ends_with_one_line_about_skipped_tests(tmp_path):
    (tmp_path / "test_skipping.py").write_text(SKIPPING)
    output = run_python("-m", "pytest", "-c", REPOSITORY / "pyproject.toml", tmp_path, PYTEST_ADDOPTS="").stdout
    assert output.splitlines()[-1] == (
        "3 tests were left out, for want of YOLOv5 (2), absent (1). "
        "`.ci/install` adds the missing programs and packages."
    )
    assert len(re.findall("YOLOv5", output)) == 1
