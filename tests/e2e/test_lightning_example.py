"""The Lightning example, from an installed wheel: swept, paused, resumed, registered and served."""

import json
import shutil
import urllib.request

import pytest
import torch
from sklearn.datasets import load_digits

from sweep.execution.resumption import STATE_FILE
from tests.helpers.harness import ROOT, serve_model

TRAINING_COUNT = 1400


def request_logits(port, images):
    body = json.dumps({"inputs": images.tolist()}).encode()
    url, headers = f"http://127.0.0.1:{port}/invocations", {"Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, body, headers)) as response:
        return torch.tensor(json.load(response)["predictions"])


@pytest.mark.long
def test_served_champion_has_the_loss_of_the_best_trial(users, wheel_env_vars):
    user = users()
    user.env_vars |= wheel_env_vars
    shutil.copytree(ROOT / "examples/lightning", user.directory / "lightning")
    # With one trial at a time, every run of this test makes the same decisions.
    options = ["--name=digits", "--set=custom.digits.concurrency=1"]
    job = user.start_sweep("run", "lightning/digits.yaml", *options).wait_for_exit()
    assert " paused: " in job.log
    assert "Restored all states from the checkpoint" in job.log

    sweep = user.audit_sweep("digits")
    search = sweep.searches["digits"]
    verification = json.loads(sweep.store.get(f"{search.prefix}/{STATE_FILE}"))
    assert verification["is_probed"] and verification["fault"] is None
    best = search.rank_trials()[0]
    assert [report.metrics["epoch"] for report in best.reports] == list(range(12))

    pixels, labels = (
        torch.tensor(array[TRAINING_COUNT:]) for array in load_digits(return_X_y=True)
    )
    with serve_model(user, "models:/digits@champion") as port:
        logits = request_logits(port, pixels / 16)
    served_loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert served_loss == pytest.approx(best.metrics["val_loss"], rel=1e-4)
    assert (logits.argmax(1) == labels).float().mean() > 0.85

    user.run_cli("clean", "--yes")
    user.run_cli("show", f"digits/digits-{best.number}", "--save", "best")
    checkpoint = torch.load(user.directory / "best/checkpoint")
    assert (checkpoint["epoch"], checkpoint["hyper_parameters"]["lr"]) == (11, best.settings["lr"])
