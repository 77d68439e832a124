"""The files that a command keeps with `aggregate: best`."""

import pytest

SCRIPT = """
import json, pathlib, sys, time
model = pathlib.Path(sys.argv[1], "model")
for epoch, loss in enumerate([3, 1, 2, 4, 5, 6]):
    model.write_text(f"epoch {epoch}")
    print(json.dumps({"loss": loss}), flush=True)
    time.sleep(0.7)
pathlib.Path("summary.txt").write_text("done")
"""


@pytest.mark.parametrize("resumable", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_command_keeps_the_files_of_its_best_step(project, resumable):
    project.write_files({"train.py": SCRIPT})
    command = "python train.py {checkpoints}"
    (record,) = project.run_search(command=command, aggregate="best", resumable=resumable)
    assert record.metrics == {"loss": 1}
    assert project.export_files(record) == {"checkpoints/model": b"epoch 1", "summary.txt": b"done"}
    assert len(project.driver.store.list_sizes(f"{project.driver.result.prefix}/0/chunks")) == 2
