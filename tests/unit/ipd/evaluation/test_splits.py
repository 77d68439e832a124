"""Split assignment, which stays stable as samples are added, and the file that pins splits."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipd.errors import InputError
from ipd.evaluation.benchmark import ROOMS_DIRECTORY, Benchmark, split_ids
from ipd.evaluation.splits import CYCLES, SPLITS_FILE, assign_splits
from ipd.stacks.dataset import filter_by_split, find_scenes
from tests.helpers.stacks import write_stacks


def test_splits_partition_iiw_and_include_its_standard_test_split(shared_data):
    ids, test_ids = (
        (shared_data / "iiw-ids" / name).read_text().split()
        for name in ("all_ids.txt", "test_ids.txt")
    )
    splits = split_ids(ids)
    assert set(splits["test"]) == set(test_ids)
    assert sorted(splits["test"] + splits["gate"] + splits["select"]) == sorted(ids)
    assert len(splits["gate"]) == (5230 - 1046) // 4


@given(st.sampled_from(list(CYCLES)), st.lists(st.sets(st.text("abc", min_size=1)), max_size=6))
def test_adding_ids_preserves_existing_splits_and_the_proportions(kind, batches):
    splits = {}
    for batch in batches:
        groups = {id: id[-1] for id in splits.keys() | batch}
        extended_splits = assign_splits(kind, groups, splits)
        assert splits.items() <= extended_splits.items()
        splits = extended_splits
        for group in set(groups.values()):
            actual = [split for id, split in splits.items() if groups[id] == group]
            assert sorted(actual) == sorted((CYCLES[kind] * len(actual))[: len(actual)])


def test_splits_file_pins_scenes_and_the_others_fill_the_remaining_splits(tmp_path):
    write_stacks(tmp_path, a=4)
    (tmp_path / SPLITS_FILE).write_text("id,split\na/00,train\na/03,test\n")
    scenes = find_scenes(tmp_path)
    splits = ("train", "select", "gate", "test")
    assert [filter_by_split(scenes, split) for split in splits] == [[scene] for scene in scenes]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("001,test", "expected the header"),
        ("id,split\n001,train", "line 2: expected an id and one of gate, select, test"),
        ("id,split\n1,test", "'1' is not in this directory"),
        ("id,split\n001,test\n001,gate", "line 3: the id '001' is repeated"),
    ],
)
def test_invalid_splits_file_is_rejected_with_the_cause(tmp_path, content, message):
    for path in ROOMS_DIRECTORY.glob("001.*"):
        shutil.copy(path, tmp_path)
    (tmp_path / SPLITS_FILE).write_text(content)
    with pytest.raises(InputError, match=f"{SPLITS_FILE}: .*{message}"):
        Benchmark.open(tmp_path)
