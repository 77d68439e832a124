"""Measure the time and peak memory of every command, at a typical size and at ten times that.

Usage: python -m benchmarks.scale [WORKLOAD...]
"""

import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.sweeps import create_private_env
from benchmarks.workloads import BASE_SIZES

UI_READY_MESSAGE = "Press Ctrl-C to stop the server"


def measure_command(command, directory):
    """Return the seconds, the peak resident bytes of the main process, and its output."""
    program, *arguments = command.split()
    stdout_path = directory / "stdout"
    stderr_path = directory / "stderr"
    start_time = time.perf_counter()
    peak_bytes = 0
    with stdout_path.open("w") as stdout, stderr_path.open("w") as stderr:
        process = psutil.Popen(
            [Path(sys.executable).with_name(program), *arguments],
            cwd=directory,
            env=create_private_env(directory / "home"),
            stdout=stdout,
            stderr=stderr,
        )
    while process.poll() is None:
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        if arguments[0] == "ui" and UI_READY_MESSAGE in stdout_path.read_text():
            process.terminate()
            process.wait()
        time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{command} failed:\n{stderr_path.read_text()[-3000:]}")
    return time.perf_counter() - start_time, peak_bytes, stdout_path.read_text()


def get_workload_name(workload):
    return workload.__name__.removeprefix("prepare_")


def run_workload(workload, size):
    with tempfile.TemporaryDirectory() as directory:
        commands, output = workload(Path(directory), size), None
        while True:
            try:
                command = commands.send(output)
            except StopIteration:
                return
            seconds, peak_bytes, output = measure_command(command, Path(directory))
            print(
                f"{get_workload_name(workload)} {size:g}: {seconds:.1f} s, "
                f"{peak_bytes / 1e9:.2f} GB: {command}",
                flush=True,
            )


if __name__ == "__main__":
    workloads = {get_workload_name(workload): workload for workload in BASE_SIZES}
    if unknown := set(sys.argv[1:]) - workloads.keys():
        sys.exit(f"unknown workload {unknown.pop()}; expected one of {', '.join(workloads)}")
    for name in sys.argv[1:] or workloads:
        for factor in (1, 10):
            run_workload(workloads[name], factor * BASE_SIZES[workloads[name]])
