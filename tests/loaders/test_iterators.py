"""Each iterator owns its pass."""

import copy
import itertools
import pickle

import pytest

from yolo_dali import LoadImages

STARTS = {"tuples": iter, "batches": lambda loader: loader.batches(7)}


@pytest.mark.parametrize("taken", [0, 1])
@pytest.mark.parametrize(("old_kind", "new_kind"), list(itertools.product(STARTS, repeat=2)))
def test_a_superseded_iterator_takes_nothing(long_clip, device, old_kind, new_kind, taken):
    loader = LoadImages(long_clip, 32, device=device, vid_stride=3)
    list(itertools.islice(old := STARTS[old_kind](loader), taken))
    new = STARTS[new_kind](loader)
    with pytest.raises(RuntimeError, match="has restarted its loader"):
        next(old)
    assert sum(len(item) if new_kind == "batches" else 1 for item in new) == 100


def test_next_on_the_loader_supersedes_its_batches(long_clip):
    loader = LoadImages(long_clip, 32)
    next(batches := loader.batches(7))
    assert "(1/300)" in next(loader)[4]
    with pytest.raises(RuntimeError, match="has restarted its loader"):
        next(batches)
    assert "(2/300)" in next(loader)[4]


def test_a_closed_iterator_stays_ended(long_clip):
    loader = LoadImages(long_clip, 32)
    next(old := iter(loader))
    loader.close()
    new = iter(loader)
    assert next(old, None) is None
    assert "(1/300)" in next(new)[4]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_starts_afresh_and_leaves_the_original_alone(long_clip, device, duplicate):
    loader = LoadImages(long_clip, 32, device=device, vid_stride=10)
    cap = next(items := iter(loader))[3]
    assert len(list(duplicate(loader))) == 30
    assert cap.isOpened()
    assert len(list(items)) == 29


def test_a_subclass_sees_every_item(long_clip):
    class Labels(LoadImages):
        def __next__(self):
            return super().__next__()[4]

    assert [label.split()[2] for label in Labels(long_clip, 32, vid_stride=150)] == ["(1/2)", "(2/2)"]
