"""A command's files: isolation, checkpoints, storage and export."""

import hashlib
import io
import os
import sys
import tarfile
import time
import tracemalloc
from dataclasses import replace

import pytest

from ipd.errors import InputError
from sweep import Trial
from sweep.cli.trial import show_trial
from sweep.errors import TrialError
from sweep.objectives.command import workspace_template
from sweep.storage import snapshots
from sweep.storage.backends import open_store
from sweep.storage.exports import TrialExport
from sweep.storage.snapshots import Snapshot, delete_checkpoint_chunks
from sweep.study.header import SearchHeader

REPORT = """echo '{"loss": 1}'"""


@pytest.fixture
def trial(tmp_path):
    return Trial(0, {}, None, 0, 1, "cpu", open_store(str(tmp_path / "store")), prefix="trial")


def create_objective(project, script, **stage):
    project.write_files({"t.sh": script})
    return (
        project.create_pipeline(command="sh t.sh", **stage)
        .stages[0]
        .factories["f"]
        .create_objective(None)
    )


def run_to_end(objective, trial):
    """Return the yielded reports, followed by the returned one."""
    reports, generator = [], objective(trial)
    while True:
        try:
            reports.append(next(generator))
        except StopIteration as stop:
            return [*reports, stop.value]


def export_files(trial, directory):
    export = TrialExport(trial.store, trial.prefix)
    export.write_to(directory)
    return {name: (directory / name).read_text() for name in export.names}


def read_checkpoint_file(trial, checkpoint, path):
    (chunk,) = Snapshot.from_bytes(checkpoint).entries[path].chunks
    return trial.store.get(f"{trial.prefix}/chunks/{chunk}").decode()


def test_names_links_modes_and_empty_directories_are_exported_exactly(project, trial, tmp_path):
    names = ["logs/epoch=3-step=40.ckpt", "a.partial", "é (1)\n", os.fsdecode(b"\xff"), "x" * 255]
    script = "mkdir logs empty checkpoints\n" + "".join(
        f"printf a > '{number}'\n" for number in names[:3]
    )
    script += f"""
        printf a > "$(printf '\\377')"; printf a > {names[4]}; chmod 750 a.partial
        printf local > checkpoints/w; printf remote > "$SWEEP_CHECKPOINTS/w"
        ln -s "$SWEEP_CHECKPOINTS/w" latest; {REPORT}
    """
    run_to_end(create_objective(project, script), trial)
    expected = {"checkpoints/w": "local", "checkpoints-2/w": "remote", "latest": "remote"}
    assert export_files(trial, tmp_path / "out") == dict.fromkeys(names, "a") | expected
    assert (tmp_path / "out/empty").is_dir() and (tmp_path / "out/latest").is_symlink()
    assert (tmp_path / "out/a.partial").stat().st_mode & 0o777 == 0o750


def test_writes_to_siblings_and_hidden_files_belong_to_the_trial(project, trial, tmp_path):
    originals = {"../old/r.txt": "a", "../run_7/r.txt": "b", ".state": "c", ".cache/x": "d"}
    project.write_files(originals | {"model": "e"})
    (project.directory / "alias").symlink_to("model")
    script = f"""
        mkdir ../results; printf new > ../results/r.txt
        for file in ../old/r.txt ../run_$((7))/r.txt .state .cache/x alias
        do printf + >> $file; done
        {REPORT}
    """
    run_to_end(create_objective(project, script), trial)
    assert export_files(trial, tmp_path / "out") == {
        "_parent/results/r.txt": "new",
        "_parent/old/r.txt": "a+",
        "_parent/run_7/r.txt": "b+",
        ".state": "c+",
        ".cache/x": "d+",
        "model": "e+",
    }
    originals["model"] = "e"
    assert {name: (project.directory / name).read_text() for name in originals} == originals


def test_shared_siblings_are_the_originals(project, trial, tmp_path):
    project.write_files({"../data/other": "a"})
    script = f"cat ../data/other > ../results/r; printf b > ../data/cache/x; {REPORT}"
    run_to_end(create_objective(project, script, shared=["../results", "../data/cache"]), trial)
    assert [(tmp_path / name).read_text() for name in ("results/r", "data/cache/x")] == ["a", "b"]
    assert not TrialExport(trial.store, trial.prefix).names


def test_a_sibling_that_is_too_large_to_copy_is_readable_but_not_writable(
    project, trial, tmp_path, monkeypatch
):
    monkeypatch.setattr(workspace_template, "MAX_BYTES", 5)
    project.write_files(
        {"../data/large": "0123456789", "../data/medium": "01234", "../out/small": "a"}
    )
    script = f"cp ../data/large ../data/copy; printf b >> ../out/small; {REPORT}"
    run_to_end(create_objective(project, script), trial)
    expected = {"_parent/data/copy": "0123456789", "_parent/out/small": "ab"}
    assert export_files(trial, tmp_path / "saved") == expected
    with pytest.raises(TrialError, match=r"data/large .* `shared`"):
        run_to_end(create_objective(project, f"echo > ../data/large; {REPORT}"), trial)
    assert sys.platform != "linux" or (tmp_path / "data/large").read_text() == "0123456789"


RESUMING_SCRIPT = """
    n=0; [ -e "$SWEEP_CHECKPOINTS/last" ] && n=$(cat "$(cat "$SWEEP_CHECKPOINTS/last")")
    [ $n = 0 ] && rm input.txt && mkdir ../results
    while [ $n -lt 3 ]; do
        n=$((n + 1)); printf $n > model-$n.txt; printf $n >> ../results/log
        printf "$PWD/model-$n.txt" > "$SWEEP_CHECKPOINTS/last"; ls > listing
        echo "{\\"loss\\": $n}"; [ $n = 3 ] || sleep 0.7
    done
"""


def test_a_resumed_trial_has_the_paths_and_files_of_an_uninterrupted_one(project, trial, tmp_path):
    project.write_files({"input.txt": "deleted by the first attempt"})
    objective = create_objective(project, RESUMING_SCRIPT, resumable=True)
    run_to_end(objective, trial)
    expected = export_files(trial, tmp_path / "expected")
    assert expected["_parent/results/log"] == "123" and "input.txt" not in expected["listing"]
    for report_count in (1, 2):
        generator = objective(trial)
        trial = replace(trial, checkpoint=next(generator).checkpoint, reports=report_count)
        generator.close()
    (final,) = run_to_end(objective, trial)
    assert (final.step, final.metrics) == (3, {"loss": 3})
    assert export_files(trial, tmp_path / "resumed") == expected
    stored_chunks = {key.rpartition("/")[2] for key in trial.store.list_sizes("trial/chunks")}
    assert stored_chunks == {
        hashlib.sha256(text.encode()).hexdigest() for text in expected.values()
    }

    continuation = replace(trial, prefix="further", checkpoint=final.checkpoint)
    run_to_end(objective, continuation)
    trial.store.delete_prefix("trial")
    assert export_files(continuation, tmp_path / "further") == expected


SAVE, PRINT = 'printf $n > "$SWEEP_CHECKPOINTS/n"', 'echo "{\\"loss\\": $n}"'


@pytest.mark.parametrize(
    ("step", "has_checkpoints"),
    [
        (f"sleep 0.7; {PRINT}; {SAVE}", True),
        (f"sleep 0.7; {SAVE}; sleep 0.3; {PRINT}", True),
        (f"echo $n >&3; sleep 0.7; {SAVE}; {PRINT}", True),
        (f"{SAVE}; sleep 0.7; {PRINT}", False),
        (f"{PRINT}; sleep 0.7; {SAVE}", False),
    ],
)
def test_a_checkpoint_has_the_state_of_its_step_or_is_omitted(
    project, trial, step, has_checkpoints
):
    script = f"exec 3> open.log; for n in 1 2 3; do {step}; done"
    reports = run_to_end(create_objective(project, script, resumable=True), trial)
    digests = {
        report.step: Snapshot.from_bytes(report.checkpoint).entries["checkpoints/n"].chunks
        for report in reports
        if report.checkpoint and report.metrics
    }
    assert digests == {number: [hashlib.sha256(b"%d" % number).hexdigest()] for number in digests}
    assert not has_checkpoints or digests.keys() & {1, 2}


def test_a_command_that_is_not_resumable_has_only_a_final_checkpoint(project, trial):
    script = f"for n in 1 2; do sleep 0.5; {SAVE}; {PRINT}; done"
    *intermediate, final = run_to_end(create_objective(project, script), trial)
    assert intermediate and not any(report.checkpoint for report in intermediate)
    assert read_checkpoint_file(trial, final.checkpoint, "checkpoints/n") == "2"


def test_reports_that_are_queued_after_a_successful_exit_are_draining(project, trial):
    generator = create_objective(project, f"for n in 1 2 3 4; do {PRINT}; done")(trial)
    next(generator)
    time.sleep(1)
    assert [report.is_draining for report in generator] == [True, True]


def test_a_tar_checkpoint_of_an_earlier_release_is_restored(project, trial):
    buffer, member = io.BytesIO(), tarfile.TarInfo("n")
    member.size = 1
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(member, io.BytesIO(b"7"))
    objective = create_objective(project, f'n=$(cat "$SWEEP_CHECKPOINTS/n"); {PRINT}')
    final = run_to_end(objective, replace(trial, checkpoint=buffer.getvalue()))[-1]
    assert read_checkpoint_file(trial, final.checkpoint, "checkpoints/n") == "7"


def test_a_checkpoint_whose_chunks_are_deleted_fails_to_restore(project, trial):
    objective = create_objective(project, f"n=1; {SAVE}; {PRINT}; sleep 60", resumable=True)
    generator = objective(trial)
    checkpoint = next(generator).checkpoint
    generator.close()
    delete_checkpoint_chunks(trial.store, trial.prefix)
    with pytest.raises(TrialError, match="cannot restore the checkpoint"):
        next(objective(replace(trial, checkpoint=checkpoint)))


def test_memory_use_does_not_depend_on_file_size(project, trial, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "CHUNK_BYTES", 2**18)
    script = f"head -c 30000001 /dev/urandom | tee {tmp_path}/expected > large; {REPORT}"
    objective = create_objective(project, script)
    tracemalloc.start()
    try:
        run_to_end(objective, trial)
        TrialExport(trial.store, trial.prefix).write_to(tmp_path / "out")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10**7
    assert (tmp_path / "out/large").read_bytes() == (tmp_path / "expected").read_bytes()


def test_show_saves_a_functions_checkpoint_and_fails_if_nothing_is_stored(project, tmp_path):
    source = (
        "import sweep\n"
        "def fit(trial):\n"
        "    checkpoint = b'weights' if trial.settings['x'] == 0 else None\n"
        "    yield sweep.Report({'loss': trial.settings['x']}, checkpoint=checkpoint)"
    )
    project.write_files({"f.py": source})
    project.run_search(function="f.py:fit", x={"choice": [0, 1]}, trials=2, sampler="grid")
    driver = project.driver
    driver.header.spec = {"custom": {"f": {"function": "f.py:fit"}}}
    driver.header.stages["f"] = "f"
    driver.header.searches["f"] = SearchHeader(
        stage="f", directions=[("loss", 1)], constraints={}, budget=2, resources={}
    )
    driver.storage.save_header(driver.name, driver.header)
    show_trial(f"{driver.name}/best", save=tmp_path / "out")
    assert (tmp_path / "out/checkpoint").read_bytes() == b"weights"
    with pytest.raises(InputError, match="has no stored files"):
        show_trial(f"{driver.name}/1", save=tmp_path / "empty")
