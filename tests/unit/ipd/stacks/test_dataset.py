import itertools
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipd.errors import InputError
from ipd.stacks.dataset import SPLITS, Scene, check_splittable, filter_by_split


def create_group(group, scene_count):
    ids = [f"{group}/{index}" for index in range(scene_count)]
    return [Scene(id, group, (Path(id, "0.png"),)) for id in ids]


@given(st.lists(st.integers(4, 40), min_size=1, max_size=4))
def test_each_scene_is_in_one_split_and_each_group_is_in_all_splits(group_sizes):
    scenes = [
        scene for index, size in enumerate(group_sizes) for scene in create_group(str(index), size)
    ]
    check_splittable(scenes)
    splits = [filter_by_split(scenes, split) for split in SPLITS]
    assert Counter(itertools.chain(*splits)) == Counter(scenes)
    assert all(len({scene.group for scene in split}) == len(group_sizes) for split in splits)
    with pytest.raises(InputError, match=r"at least 4 scenes per group.* got 3"):
        check_splittable([*scenes, *create_group("x", 3)])
