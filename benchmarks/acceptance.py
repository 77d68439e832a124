"""The acceptance run of a GPU machine: python -m benchmarks.acceptance DIRECTORY

It runs the GPU tests, the device benchmark, `sweep doctor`, and the `gpu` preset as a Ray job at a
reduced budget. After each step it rewrites DIRECTORY/acceptance.json, and it continues after a
failure. Each step's output is in DIRECTORY/STEP.log. Without a GPU it runs at a smaller size.
"""

import argparse
import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from infra.stack import LocalStack
from ipd.files import write_atomically
from sweep.execution.processes import install_sigterm_handler, kill_session
from sweep.stages.devices import find_gpu_error_in_subprocess

ROOT = Path(__file__).parent.parent
POLL_S = 0.2
STEP_TIMEOUT_S = 1200
SWEEP_NAME = "acceptance"
SWEEP_SETTINGS = {
    "train.cases.recipe.scenes": "null",  # it has no discriminator, and needs a renderer
    "train.concurrency": 2,
    "train.seeds": 1,
    "illuminant": "null",
}
GPU_SETTINGS = {
    **{"train.gpus": 0.5, "train.trials": 6, "train.images": 128_000, "train.scored_images": 16},
    **{"train.paradigm.dictionary_size": 4000, "refine.gpus": 0.5, "refine.trials": 6},
    "refine.flips": "none",
}
CPU_SETTINGS = {
    **{"train.gpus": 0, "train.trials": 5, "train.images": 1536, "train.scored_images": 8},
    **{"train.batch": 16, "train.network.size": "tiny", "train.paradigm.dictionary_size": 128},
    **{"train.averaging.every_images": 160, "refine.gpus": 0, "refine.trials": 3},
    **{"refine.flips": "none", "refine.tiles": "{choice: [2, 3]}", "refine.scales": 1},
}
SERVER_VARIABLES = ("SWEEP_STORE", "SWEEP_STUDY_DB", "MLFLOW_TRACKING_URI", "RAY_ADDRESS")
StepResult = dict[str, Any]
"""`checks` maps the name of each check to whether it passed. Other keys are measurements."""


class WorkerKiller:
    """Watches the trial actors of one Ray head, and kills one of them after the first pause."""

    def __init__(self, ray_head: psutil.Process) -> None:
        self._ray_head = ray_head
        self.max_concurrent_trials = 0
        self.killed_pid: int | None = None

    def poll(self, log: str) -> None:
        if self.killed_pid is not None:
            return
        workers = []
        for process in self._ray_head.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if " ".join(process.cmdline()).startswith("ray::TrialActor.train"):
                    workers.append(process)
        self.max_concurrent_trials = max(self.max_concurrent_trials, len(workers))
        if len(workers) > 1 and " paused: " in log:
            oldest = min(workers, key=psutil.Process.create_time)
            oldest.kill()
            self.killed_pid = oldest.pid


@dataclass(frozen=True)
class AcceptanceRun:
    directory: Path
    home: Path
    """A temporary SWEEP_HOME, so that no earlier run's shards or compiled code are used."""
    photos: Path | None
    has_gpu: bool

    def _run_python(
        self,
        step: str,
        arguments: list[Any],
        variables: Mapping[str, str] | None = None,
        on_poll: Callable[[str], None] = lambda log: None,
    ) -> tuple[bool, str]:
        """Run Python with `arguments`. Return whether it exited with status 0, and its output."""
        log_path = self.directory / f"{step}.log"
        with log_path.open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-u", *map(str, arguments)],
                cwd=ROOT,
                env={**os.environ, **(variables or {})},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            deadline = time.monotonic() + STEP_TIMEOUT_S
            while process.poll() is None:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{step} exceeded its timeout of {STEP_TIMEOUT_S} s")
                time.sleep(POLL_S)
                on_poll(log_path.read_text(errors="replace"))
        finally:
            kill_session(process.pid)
        return process.returncode == 0, log_path.read_text(errors="replace")

    def run_tests(self) -> StepResult:
        arguments = [
            "-m",
            "pytest",
            "--confcutdir=tests/integration/ipd",
            "tests/integration/ipd/test_gpu.py",
        ]
        arguments += ["--numprocesses=auto", "--maxprocesses=8", "--durations=8"]
        passed, log = self._run_python("tests", arguments)
        return {"checks": {"exit_status": passed}, "summary": log.splitlines()[-1].strip("= ")}

    def run_device_benchmark(self) -> StepResult:
        passed, _ = self._run_python("device", ["-m", "benchmarks.device", self.directory])
        figures = json.loads((self.directory / "device.json").read_text())
        return {"checks": {"exit_status": passed}, **figures}

    def run_doctor(self) -> StepResult:
        arguments = ["-c", "from sweep.cli import main; main()", "doctor", "--json"]
        passed, log = self._run_python("doctor", arguments)
        places = _find_json(log)["places"]
        statuses = {check["check"]: check["status"] for p in places for check in p["checks"]}
        expected = "ok" if self.has_gpu else "skipped"
        checks = {name: statuses[name] == expected for name in ("GPU", "compiler")}
        return {"checks": {"exit_status": passed, **checks}}

    def run_sweep(self) -> StepResult:
        settings = SWEEP_SETTINGS | (GPU_SETTINGS if self.has_gpu else CPU_SETTINGS)
        job = ["python", "-m", "sweep.run", "gpu", "--json", f"--name={SWEEP_NAME}"]
        job += [f"--set={key}={value}" for key, value in settings.items()]
        job += [f"--photos={self.photos}"] if self.photos else []
        stack = LocalStack(self.home, use_default_ports=False)
        stack.start_services(["ray"])
        try:
            killer = WorkerKiller(stack.get_process("ray"))
            submit = ["-m", "ray.scripts.scripts", "job", "submit", "--", *job]
            passed, log = self._run_python("sweep", submit, stack.get_env_vars(), killer.poll)
        finally:
            stack.stop_services()
        for report in self.home.glob("reports/*.html"):
            shutil.copy(report, self.directory / "report.html")
        result = _find_json(log)
        stages, usage = result["stages"], result["device_usage"]
        checks = {
            "exit_status": passed,
            "ran_on_expected_device": usage["device"] == ("GPU" if self.has_gpu else "CPU"),
            "no_fallback": "runs without it" not in log and "Using the CPU" not in log,
            "two_concurrent_trials": killer.max_concurrent_trials == 2,
            "trial_paused": " paused: " in log,
            "killed_trial_resumed": killer.killed_pid is not None and "lost its process" in log,
            "no_trial_failed": not any(stage["trials"]["failed"] for stage in stages.values()),
            "discriminator_trained": "loss/discriminator" in stages["train"]["best"]["metrics"],
        }
        return {"checks": checks, "stages": stages, "device_usage": usage}


STEPS = {
    "tests": AcceptanceRun.run_tests,
    "device": AcceptanceRun.run_device_benchmark,
    "doctor": AcceptanceRun.run_doctor,
    "sweep": AcceptanceRun.run_sweep,
}


def _find_json(log: str) -> dict[str, Any]:
    for line in reversed(log.splitlines()):
        if line.startswith('{"'):
            return json.loads(line)
    raise ValueError("the command printed no JSON result")


def run_steps(steps: Mapping[str, Callable[[], StepResult]], results_path: Path) -> bool:
    """Run every step, rewriting `results_path` after each. Return whether all passed."""
    results: dict[str, StepResult] = {}
    for name, step in steps.items():
        start_time = time.monotonic()
        try:
            result = step()
            problem = ", ".join(check for check, passed in result["checks"].items() if not passed)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            result = {"error": problem}
        seconds = round(time.monotonic() - start_time, 1)
        results[name] = {"passed": not problem, "seconds": seconds, **result}
        write_atomically(results_path, json.dumps(results, indent=1).encode())
        outcome = f"FAILED ({problem}); see {name}.log" if problem else "passed"
        print(f"{name}: {outcome} ({seconds:.0f} s)", flush=True)
    return all(result["passed"] for result in results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--photos", type=Path, help="real photos; by default, scikit-image's")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS, help="steps to run")
    arguments = parser.parse_args()
    directory, photos = arguments.directory.resolve(), arguments.photos
    if photos and not photos.is_dir():
        parser.error(f"--photos: {photos} is not a directory")
    if (directory / "acceptance.json").exists():
        parser.error(f"{directory} has the results of an earlier run; give another directory")
    directory.mkdir(parents=True, exist_ok=True)
    install_sigterm_handler()
    gpu_error = find_gpu_error_in_subprocess()
    print(f"Running on the CPU: {gpu_error}." if gpu_error else "Running on the GPU.", flush=True)
    with tempfile.TemporaryDirectory(prefix="acceptance-", ignore_cleanup_errors=True) as home:
        for name in SERVER_VARIABLES:  # the user's servers and registry stay untouched
            os.environ.pop(name, None)
        os.environ.update(SWEEP_HOME=home, TORCHINDUCTOR_CACHE_DIR=f"{home}/inductor")
        run = AcceptanceRun(directory, Path(home), photos and photos.resolve(), not gpu_error)
        steps = {
            name: functools.partial(step, run)
            for name, step in STEPS.items()
            if name in arguments.only
        }
        sys.exit(0 if run_steps(steps, directory / "acceptance.json") else 1)


if __name__ == "__main__":
    main()
