"""The storage format of stage summaries."""

import json

from sweep.results.gallery import Gallery, GallerySample
from sweep.results.stage_summary import (
    BestTrialDetails,
    ComparisonResult,
    Improvement,
    ReportSection,
    StageSummary,
)

SUMMARY = StageSummary(
    sections=[ReportSection("evidence", "Scores", "text", [{"a": 1}], b"\xff", in_summary=True)],
    metrics={"test/loss": 0.5},
    stage="refine",
    comparison=ComparisonResult(True, "text", "loss", "test", {"m": {"won": True}}, "3 scenes"),
    best_trial=BestTrialDetails(
        Improvement(1, "m", 2, "on 3 scenes", [-2, 0], 0.9, "reason", reference_is_baseline=True),
        export_command="sweep export",
        warning="Check the data.",
        training_trial="train-1",
        training_settings={"a.b": [1]},
    ),
    gallery=Gallery("t", "", ["m"], ["l"], [GallerySample("e", [[b"\xff\x00"]], ["c"], "worst")]),
)
STORED = {
    "findings": [
        {
            "section": "evidence",
            "title": "Scores",
            "text": "text",
            "table": [{"a": 1}],
            "image": "/w==",
            "headline": True,
        }
    ],
    "metrics": {"test/loss": 0.5},
    "stage": "refine",
    "verdict": {
        "improved": True,
        "text": "text",
        "metric": "loss",
        "split": "test",
        "against": {"m": {"won": True}},
        "where": "3 scenes",
    },
    "winner": {
        "gain": {
            "score": 1,
            "start": "m",
            "start_score": 2,
            "basis": "on 3 scenes",
            "interval": [-2, 0],
            "level": 0.9,
            "objection": "reason",
            "reference_is_baseline": True,
        },
        "command": "sweep export",
        "caution": "Check the data.",
        "training": "train-1",
        "training_settings": {"a.b": [1]},
    },
    "gallery": {
        "title": "t",
        "text": "",
        "models": ["m"],
        "layers": ["l"],
        "exhibits": [{"name": "e", "images": [["/wA="]], "captions": ["c"], "note": "worst"}],
    },
}


def test_summary_round_trips_through_its_stored_keys():
    assert json.loads(SUMMARY.to_bytes()) == STORED
    assert StageSummary.from_json(STORED) == SUMMARY


def test_summary_without_the_optional_keys_is_readable():
    stored = {"findings": [], "metrics": {}, "stage": None}
    assert StageSummary.from_json(stored) == StageSummary([])
