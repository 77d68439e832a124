"""Measure the time to write and to open the HTML report of a large search.

Usage: python -m benchmarks.report [TRIAL_COUNT...]

This needs the `dev` extra and Chromium. The trials are synthetic: one in five is complete with 20
reports, and the others are pruned after 4.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from sweep.reporting.page_builder import render_html_report
from tests.helpers.browser import open_browser_page, open_report
from tests.helpers.synthetic_results import (
    create_random_trials,
    create_search_result,
    create_sweep_summary,
    create_trial,
)

ROUNDS = 5
TIMINGS_SCRIPT = """() => ({
    "first paint": performance.getEntriesByName("first-contentful-paint")[0].startTime,
    "usable": performance.getEntriesByType("navigation")[0].domInteractive,
    "every chart": Number(document.body.dataset.drawn),
})"""


def create_search(count):
    trials = []
    for index, sample in enumerate(
        create_random_trials(lambda *values: sum(values), count, "abcdef")
    ):
        reports, state = (4, "pruned") if index % 5 else (20, "complete")
        losses = [sample.metrics["loss"] * (1 + 1 / step) for step in range(1, reports + 1)]
        trials.append(create_trial(sample.params, *losses, state=state))
    return create_search_result(trials)


def measure_report(count, path):
    summary, start_time = create_sweep_summary(create_search(count)), time.perf_counter()
    path.write_text(render_html_report(summary), "utf-8")
    timings, rounds = {"written": time.perf_counter() - start_time}, []
    for _ in range(ROUNDS):
        with open_browser_page() as page:
            open_report(page, path)
            rounds.append(page.evaluate(TIMINGS_SCRIPT))
    timings |= {
        name: statistics.median(sample[name] for sample in rounds) / 1000 for name in rounds[0]
    }
    times = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in timings.items())
    print(f"{count:,} trials, {path.stat().st_size / 1e6:.1f} MB: {times}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        for count in map(int, sys.argv[1:] or (50, 5000, 100_000)):
            measure_report(count, Path(directory, "report.html"))
