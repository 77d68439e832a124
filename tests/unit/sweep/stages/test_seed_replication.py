"""Tests of the relation between finalists and their replicas with extra seeds."""

from types import SimpleNamespace

import pytest

from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.records import SearchResult, TrialRecord
from sweep.stages.seed_replication import ReplicaMetadata, find_complete_replicas


def create_result(name, labels, failed_numbers=()):
    records = [
        TrialRecord(
            number, {}, {}, label, state="failed" if number in failed_numbers else "complete"
        )
        for number, label in enumerate(labels)
    ]
    return SearchResult(name, name, ObjectiveSpec({"loss": 1}), records, name, len(records))


@pytest.mark.parametrize(
    ("labels", "metadata"),
    [
        (
            ["a", "train-1 seed 1", "b", "c"],
            ReplicaMetadata(
                finalist_numbers={"seeds": {"a": 1, "train-1 seed 1": 10, "b": 1, "c": 1}}
            ),
        ),
        (["train-1 seed 1", "train-10 seed 1", "train-1 seed 2", "train-1 seed 3"], None),
    ],
    ids=["stored finalist numbers", "labels of an older sweep"],
)
def test_only_the_complete_replicas_of_a_finalist_are_found(labels, metadata):
    header = SimpleNamespace(get_metadata=lambda metadata_type: metadata)
    result = create_result("train", [None] * 11)
    seed_result = create_result("seeds", labels, failed_numbers=[2])
    replicas = find_complete_replicas(header, result, result.records[1], seed_result)
    assert [record.number for record in replicas] == [0, 3]
