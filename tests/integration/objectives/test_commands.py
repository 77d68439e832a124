"""`command:` stages, with real processes."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from ipd.errors import InputError
from sweep.objectives import directory_snapshot
from tests.helpers.harness import ROOT, is_alive, wait_until

UNIT_RANGE = {"uniform": [0, 1]}


def test_an_unparsable_metric_fails_the_trial_instead_of_leaving_an_earlier_score(project):
    project.write_files({"t.sh": "echo loss 1; echo loss n/a"})
    (record,) = project.run_search(command="sh t.sh", pattern=r"loss (\S+)")
    assert record.state == "failed" and "got 'n/a'" in record.error


def test_metrics_are_read_from_a_progress_bar_on_standard_output(project):
    script = (
        "import sys, tqdm\n"
        "with tqdm.tqdm(total=1, file=sys.stdout, dynamic_ncols=True) as bar:\n"
        "    bar.set_postfix({**{f'metric_{i}': 0.5 for i in range(12)}, 'loss': 0.125})"
    )
    project.write_files({"t.py": script})
    (record,) = project.run_search(command="python t.py", pattern=r"loss=(\S+)", pruner="none")
    assert record.metrics == {"loss": 0.125}


@pytest.mark.parametrize(
    ("stage", "expected_message"),
    [
        ({"command": "sh t.sh {x} | tee log"}, "without a shell, so |"),
        ({"command": "sh t.sh {x} $HOME"}, "without a shell, so $HOME"),
        ({"command": "sh t.sh {xx}"}, "{xx} is not a setting. Did you mean x?"),
        ({"command": "sh t.sh"}, "no placeholder for the setting x"),
        ({"command": "sh t.sh {x}", "trails": 3}, "Did you mean trials?"),
        ({"command": "sh 't.sh {x}"}, "cannot parse the command: no closing quotation"),
        ({"command": "A=1 sh t.sh {x}"}, "begin with `env`"),
        ({"command": "./t.sh {x}"}, "./t.sh is not an executable program"),
        ({"command": "python missing.py {x}"}, "no such file"),
        ({"command": "sh t.sh {x}", "pattern": "loss=.*"}, "requires a group"),
        ({"command": "sh t.sh {x}", "pattern": "("}, "not a valid regular expression"),
        ({"command": "sh t.sh {x}", "shared": ".."}, "expected a relative path"),
        ({"command": "sh t.sh {x}", "gpus": 1.5}, "must be an integer"),
        ({}, "custom.f requires a `function` or a `command`"),
    ],
)
def test_an_invalid_command_is_rejected_before_the_sweep_starts(project, stage, expected_message):
    project.write_files({"t.sh": ""})
    with pytest.raises(InputError) as error:
        project.create_pipeline(x=UNIT_RANGE, **stage)
    assert expected_message in str(error.value)


def test_trials_read_the_project_and_its_siblings_and_write_only_to_their_copy(project):
    script = """
        cat model.txt ../beside.txt data/big .env > read.txt
        printf %s "$1" > model.txt; echo '{"loss": 1}'; sleep 0.5
        printf '{"loss": 0, "is_intact": %s}' "$([ "$(cat model.txt)" = "$1" ] && echo 1 || echo 0)"
    """
    files = {"t.sh": script, "model.txt": "a", "../beside.txt": "b", "data/big": "c", ".env": "d"}
    project.write_files(files)
    values = ["$(touch hacked); `x`", "two words"]
    records = project.run_search(
        2, command="sh t.sh {x}", x={"choice": values}, trials=2, pruner="none", shared="data"
    )
    assert [record.metrics["is_intact"] for record in records] == [1, 1]
    for record in records:
        expected = record.settings["x"].encode()
        assert project.export_files(record) == {"model.txt": expected, "read.txt": b"abcd"}
    assert (project.directory / "model.txt").read_text() == "a"
    assert not (project.directory / "read.txt").exists()


def test_a_directory_over_the_size_limit_is_rejected_until_its_data_is_shared(project, monkeypatch):
    monkeypatch.setattr(directory_snapshot, "MAX_BYTES", 1000)
    project.write_files({"t.sh": "", "images/1": "x" * 1001})
    with pytest.raises(InputError, match=r"`shared: \[images\]`"):
        project.create_pipeline(command="sh t.sh")
    project.create_pipeline(command="sh t.sh", shared=["images"])


def test_the_identity_covers_only_the_files_that_the_command_refers_to(project):
    def get_code_digests(command):
        project.create_pipeline(command=command)
        return project.identity.code

    files = {"t.py": "import helper", "helper.py": "", "c.json": "", "kit/__main__.py": "import t"}
    project.write_files(files)
    project.write_files(
        {"Makefile": "all:\n\tsh bin/run.sh", "bin/run.sh": "python t.py <./c.json"}
    )
    commands = ["python t.py --config=c.json", "python -m kit c.json", "make"]
    for name, is_covered in {"notes.txt": False, "helper.py": True, "c.json": True}.items():
        before = list(map(get_code_digests, commands))
        project.write_files({name: "edited = 1"})
        after = list(map(get_code_digests, commands))
        assert [new != old for new, old in zip(after, before, strict=True)] == [is_covered] * 3


@pytest.mark.parametrize("is_activated", [False, True])
def test_python_resolves_to_the_activated_environment_or_else_the_sweeps(project, is_activated):
    project.write_files(
        {"bin/python": "#!/bin/sh\necho '{\"loss\": 1}'", "t.py": "print('{\"loss\": 0}')"}
    )
    (project.directory / "bin/python").chmod(0o755)
    os.environ.update(
        PATH=str(project.directory / "bin"), CONDA_PREFIX=""
    )  # `project` restores them
    os.environ["VIRTUAL_ENV"] = str(project.directory) if is_activated else ""
    assert project.run_search(command="python t.py")[0].metrics == {"loss": is_activated}


def test_an_exit_error_has_the_last_output_lines_and_no_secret(project):
    project.write_files(
        {"t.sh": 'echo \'{"loss": 1}\'; seq 100; sleep .1; echo "no $1" >&2; exit 3'}
    )
    (record,) = project.run_search(command="sh t.sh {api_key}", api_key="hunter2andmore")
    assert record.state == "failed"
    assert record.error == "the command exited with status 3: 99 | 100 | no ***"


def test_output_is_read_unbuffered_and_the_thread_count_matches_the_cpus(project):
    script = (
        "import os, sys, time\n"
        "sys.stderr.write('a bar with no newline'); sys.stderr.flush()\n"
        "print('\\x1b[32mloss\\x1b[0m', os.environ['OMP_NUM_THREADS']); time.sleep(60)"
    )
    project.write_files({"t.py": script})
    driver = project.start_search(command=f"{sys.executable} -E t.py", pattern=r"^loss (\S+)")
    driver.begin_trial()
    start_time = time.monotonic()
    driver.step(0)
    assert time.monotonic() - start_time < 30 and driver.result.records[0].metrics == {"loss": 1}
    driver.attempts[0].close()


IGNORES_SIGTERM = """
    (trap '' TERM; exec setsid sh -c 'sleep 600 & echo $! >> "$0"' "$1")
    sleep 600 & echo $! >> "$1"; echo $$ >> "$1"; pwd > "$1.cwd"
    echo '{"loss": 1}'; sleep "$2"
"""


def read_processes(file):
    return [psutil.Process(int(pid)) for pid in file.read_text().split()]


def test_pruning_terminates_every_child_even_a_detached_one_that_ignores_sigterm(project, tmp_path):
    project.write_files({"t.sh": IGNORES_SIGTERM})
    driver = project.start_search(command=f"sh t.sh {tmp_path}/pids 600")
    driver.begin_trial()
    driver.step(0)
    processes = read_processes(tmp_path / "pids")
    assert len(processes) == 3 and all(map(is_alive, processes))
    driver.attempts[0].close()
    assert not any(map(is_alive, processes))


def test_a_killed_worker_leaves_no_process_and_no_workspace(project, tmp_path):
    project.write_files({"t.sh": IGNORES_SIGTERM})
    worker_script = f"""
import sweep
from sweep.storage.backends import open_store
from sweep.spec.custom_config import CustomStageConfig
from sweep.objectives.command.factory import CommandObjectiveFactory
command = "sh t.sh {tmp_path}/pids 600"
config = CustomStageConfig(command=command, minimize="loss", folder="{project.directory}")
factory = CommandObjectiveFactory("f", config, [{{}}])
factory.load_code()
store = open_store("{tmp_path}/store")
trial = sweep.Trial(0, {{}}, None, 0, 1, "cpu", store, prefix="trial")
reports = factory.create_objective(None)(trial)
next(reports)
print("reported", flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": ROOT}
    with subprocess.Popen([sys.executable, "-c", worker_script], **pipes) as process:
        next(line for line in process.stdout if line == b"reported\n")
        processes = read_processes(tmp_path / "pids")
        process.kill()
    wait_until(lambda: not any(map(is_alive, processes)), 30)
    workspace = tmp_path / (tmp_path / "pids.cwd").read_text().strip()
    wait_until(lambda: not workspace.exists(), 30)


COUNTS_EPOCHS = """
    n=$(cat "$SWEEP_CHECKPOINTS/n" 2>/dev/null || echo 0); first=$n
    while [ $n -lt $1 ]; do
        n=$((n + 1)); echo "{\\"loss\\": -$n, \\"epoch\\": $n, \\"first\\": $first}"
        if [ $n = 2 ] && [ $first = 0 ]; then
            (printf ' '; sleep 1; echo $n) > "$SWEEP_CHECKPOINTS/n"; sleep 600
        fi
        echo $n > "$SWEEP_CHECKPOINTS/n"
    done
"""


RESUMABLE = {"command": "sh t.sh {epochs}", "epochs": 3, "resumable": True}


def test_a_restart_gets_a_complete_checkpoint_and_a_continuation_gets_the_final_one(project):
    project.write_files({"t.sh": COUNTS_EPOCHS})
    driver = project.start_search(**RESUMABLE)
    driver.begin_trial()
    driver.step(0), driver.step(0)
    driver.attempts[0].close()
    driver.lose_worker(0)
    (record,) = driver.finish().records
    assert [(report.step, report.metrics["first"]) for report in record.reports] == [
        (1, 0),
        (2, 0),
        (3, 2),
    ]
    assert json.loads(project.export_files(record)["checkpoints/n"]) == 3

    _, continuation = project.run_search(**RESUMABLE, further={0: {"epochs": 5}})
    assert [report.step for report in continuation.reports] == [1, 2, 3, 4, 5]
    assert (continuation.continued_from, continuation.state, continuation.metrics["first"]) == (
        0,
        "complete",
        3,
    )
    assert len(project.run_search(**RESUMABLE, further={0: {"epochs": 5}})) == 2


@pytest.mark.parametrize("stage", [{}, {"resumable": True}, {"sampler": "grid"}], ids=str)
def test_a_command_that_prints_every_epoch_and_exits_slowly_is_complete(project, stage):
    script = 'for epoch in 1 2 3 4 5 6; do echo "{\\"loss\\": $1.$((7 - epoch))}"; done; sleep 0.7'
    project.write_files({"t.sh": script})
    records = project.run_search(2, command="sh t.sh {x}", x={"int": [1, 4]}, trials=4, **stage)
    assert [record.state for record in records] == ["complete"] * 4
