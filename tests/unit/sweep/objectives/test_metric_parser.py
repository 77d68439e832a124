import math

import pytest

from sweep.errors import TrialError
from sweep.objectives.command.metric_parser import MetricParser


@pytest.mark.parametrize(
    ("line", "patterns", "expected_metrics"),
    [
        ('{"loss": 1, "val": {"acc": 0.5}, "phase": "x"}', [], {"loss": 1, "val.acc": 0.5}),
        ('{"loss": Infinity}', [], {"loss": math.inf}),
        ("{not json}", [], {}),
        ("Loss: 2.5e-3, next", [r"Loss: (\S+)"], {"loss": 0.0025}),
        ("acc 93.5% at 7.", [r"acc (?P<acc>\S+)", r"at (?P<epoch>\S+)"], {"acc": 93.5, "epoch": 7}),
        ("loss tensor(0.5, grad_fn=<Mean>)", [r"loss (\S+)"], {"loss": 0.5}),
        ("loss tensor([0.5], device='cuda:0')", [r"loss (.*)"], {"loss": 0.5}),
        ("{'loss': np.float32(-1e-3)}", [r"'loss': (\S+)"], {"loss": -0.001}),
        (
            "epoch 3/10: 1,234.5",
            [r"epoch (?P<epoch>\S+) (?P<loss>\S+)"],
            {"epoch": 3, "loss": 1234.5},
        ),
        ("loss .5", [r"loss (?P<loss>\S+)( acc (?P<acc>\S+))?"], {"loss": 0.5}),
    ],
)
def test_metrics_are_read_from_json_or_by_pattern(line, patterns, expected_metrics):
    assert MetricParser(patterns, "loss").parse_line(line) == expected_metrics


@pytest.mark.parametrize("text", ["unknown", "0,5", "1,234", "12ms", "1.2.3", "3/10", "[1,2]"])
def test_matched_text_that_is_not_one_number_is_an_error(text):
    with pytest.raises(TrialError, match="expected a number"):
        MetricParser([r"loss: (\S+)"], "loss").parse_line(f"loss: {text}")
