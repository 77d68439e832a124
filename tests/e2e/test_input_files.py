"""A sweep is not resumed after a change to a file that its trials have read."""

import os
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from sweep.objectives.inputs.record import FileVersion, InputRecord
from sweep.storage.backends import DirectoryStore

FUNCTION = """
import pathlib, warnings

def fit(x):
    warnings.warn("this reads the source file")
    results = pathlib.Path("results.txt")
    results.write_text(results.read_text() + "one more trial")
    return x + float(pathlib.Path(__file__).with_name("function.txt").read_text())
"""
SCRIPT = """
import json, pathlib, sys
offset = float(pathlib.Path("conf", "config" + ".yaml").read_text())
offset += float(pathlib.Path("../data/shared.txt").read_text())
pathlib.Path("model.txt").write_text(str(offset))
print(json.dumps({"loss": float(sys.argv[1]) + float(pathlib.Path("model.txt").read_text())}))
"""
STAGES = {
    "function": {"function": "function.py:fit"},
    "script": {"command": ["bash", "-c", "python train.py {x}"]},
    "shell": {"command": ["bash", "-c", 'printf "%s\\n" "loss $(cat she*.txt)" # {x}']},
}
INPUTS = ("function.txt", "conf/config.yaml", "shell.txt", "../data/shared.txt")


@pytest.mark.long
def test_an_edited_input_starts_a_new_sweep_and_edited_notes_or_outputs_do_not(users):
    user = users()
    project = user.directory / "project"
    for name in (*INPUTS, "notes.md", "model.txt", "../results.txt"):
        (project / name).resolve().parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("1")
    (project / "function.py").write_text(FUNCTION)
    (project / "train.py").write_text(SCRIPT)
    common = {"minimize": "loss", "x": {"choice": [0]}}
    stages = {name: stage | common for name, stage in STAGES.items()}
    stages["shell"]["pattern"] = r"loss (\S+)"
    (project / "spec.yaml").write_text(yaml.safe_dump({"custom": stages}))

    def run_sweep(*arguments):
        job = user.start_sweep("run", "project/spec.yaml", "--json", *arguments).wait_for_exit()
        losses = [stage["best"]["metrics"]["loss"] for stage in job.json["stages"].values()]
        return job.json["name"], losses, job.log

    def get_name():
        return (
            user.start_sweep("run", "project/spec.yaml", "--json", "--dry-run")
            .wait_for_exit()
            .json["name"]
        )

    name, losses, _ = run_sweep()
    assert losses == [1, 2, 1]
    for unrelated_name in ("notes.md", "model.txt", "../results.txt"):
        (project / unrelated_name).write_text("edited")
    os.utime(project / "function.txt")
    assert get_name() == name

    for input_name in INPUTS:
        (project / input_name).write_text("5")
    error_log = user.start_sweep("run", "project/spec.yaml", "--name", name).wait_for_exit(2).log
    new_name, losses, log = run_sweep()
    assert (new_name, losses) == (f"{name}-2", [5, 10, 5])
    for message in (error_log, re.search(r".*is a new sweep.*", log)[0]):
        assert all(input_name.removeprefix("..") in message for input_name in INPUTS)

    for input_name in INPUTS:
        (project / input_name).write_text("1")
    assert get_name() == name
    assert run_sweep("--name", new_name, "--accept-code-change")[:2] == (new_name, [5, 10, 5])


@given(st.binary(max_size=4), st.binary(max_size=4), st.booleans())
def test_a_file_has_changed_exactly_if_its_content_has(tmp_path_factory, before, after, is_output):
    directory = tmp_path_factory.mktemp("inputs")
    record, path = InputRecord(DirectoryStore(str(directory)), "sweep/f"), directory / "data"
    for index, content in enumerate((before, after)):
        assert record.find_inconsistent() == []
        path.write_bytes(content)
        os.utime(path, ns=(0, 0))
        expected = ["data"] if index and before != after and not is_output else []
        assert record.find_changed(directory) == expected
        record.add_entries({"data": FileVersion.read(path, should_hash=True)}, ["data"] * is_output)
    assert record.find_inconsistent() == expected
    record.accept_changes(directory)
    assert record.find_changed(directory) == record.find_inconsistent() == []
