"""A container's limits, and the caller's budget."""

import os
import tracemalloc

import pytest

from harness import corpus
from yolo_dali import LoadImages
from yolo_dali.pipeline.reading import default_budget
from yolo_dali.runtime import limits

MIB = 2**20
VERSION_2 = {
    "pod/cpu.max": "50000 100000", "pod/job/cpu.max": "max 100000", "pod/job/memory.max": "max",
    "pod/memory.max": 900 * MIB, "pod/memory.current": 700 * MIB,
    "pod/memory.stat": f"anon 5\ninactive_file {200 * MIB}",
}  # fmt: skip
VERSION_1 = {
    "cpu,cpuacct/cpu.cfs_quota_us": 100000, "cpu,cpuacct/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 500 * MIB, "memory/memory.usage_in_bytes": 100 * MIB, "memory/memory.stat": "",
}  # fmt: skip


@pytest.fixture
def container(tmp_path, monkeypatch):
    def enter(membership, files):
        for name, content in {"cgroup": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n" if content else "")
        monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "cgroup")
        monkeypatch.setattr(limits, "GROUPS", tmp_path)
        limits._quota_cores.cache_clear()

    yield enter
    limits._quota_cores.cache_clear()


@pytest.mark.parametrize(
    ("membership", "files"), [("0::/pod/job", VERSION_2), ("4:memory:/docker/1\n2:cpu,cpuacct:/docker/1", VERSION_1)]
)
def test_the_defaults_keep_within_a_container(container, membership, files):
    container(membership, files)
    assert (limits.usable_cores(), default_budget(None)) == (1, 100 * MIB)


def test_no_limit(container):
    container("0::/\n2:cpu:/", {"cpu.max": "max 100000", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000})
    assert limits.usable_cores() == len(os.sched_getaffinity(0))
    assert limits.available_bytes() > 500 * MIB


@pytest.mark.parametrize("codec", ["h264", "mpeg4"])
def test_the_budget_counts_the_letterboxes_of_crops(emulated, tmp_path, codec):
    path = corpus.video(tmp_path / "v.mp4", (240, 320), 20, codec)
    crops, budget = [(x, 0, x + 200, 200) for x in range(64)], 50 * MIB
    tracemalloc.start()  # The emulated card's memory is NumPy's.
    try:
        loader = LoadImages(path, 192, device="cpu", memory_budget=budget)
        assert sum(map(len, loader.batches(8, crops=crops))) == 20 * 64
        assert tracemalloc.get_traced_memory()[1] < 1.25 * budget
    finally:
        tracemalloc.stop()
