"""The HTML report and the web UIs of custom stages, in a browser."""

import contextlib
import re
import signal
import time

import pytest
import yaml
from playwright.sync_api import expect

import sweep
from sweep.reporting.mlflow_export import save_views
from sweep.study.reader import StoredSweep
from tests.helpers.browser import (
    assert_fits_mobile_and_print,
    capture_pixels,
    find_block,
    open_report,
    read_chart_traces,
    read_table_rows,
)
from tests.helpers.harness import User, find_free_port

MARKUP_TEXT = '</script><img src=x onerror="document.title=1"><a href="https://a.invalid">$x$</a>'
OBJECTIVES_SOURCE = f"""
import io, math, pathlib, sys, time
from PIL import Image
from sweep import Report

def fail_unless_default(x=0.5, depth=3, api_key="hunter2hunter2"):
    if x != 0.5:
        raise ValueError({MARKUP_TEXT!r} + str(x))
    return 1.0

def score_with_seed(x=2, seed=0, depth=3):
    # x=1 has the best single run, and x=2 the best mean.
    return {{1: [0.1, 0.9], 2: [0.3, 0.2], 3: [0.5, 0.5]}}[x][seed]

def score_two_objectives(x):
    return {{"loss": (x - 3) ** 2, "size": x}}

def overfit(width, heads, flag):
    # The widest network has the lowest loss at step 2, and the highest at step 3.
    yield from (9.0, 1 / width, width / 100)

def score_fold(x, fold):
    return x + fold / 10

def fit(trial, rate, unused):
    print("fitting trial", trial.number, {MARKUP_TEXT!r}, file=sys.stderr)
    blocked_number = trial.settings.get("blocked_number", 9)
    while trial.number == blocked_number and not pathlib.Path("unblock").exists():
        time.sleep(0.1)
    for epoch in range(int(trial.checkpoint or 0) + 1, 7):
        loss = (1 + (math.log10(rate) + 4.5) ** 2) * (1 + 1 / epoch)
        buffer = io.BytesIO()
        Image.new("RGB", (40, 30), (10 * trial.number, 0, 0)).save(buffer, "PNG")
        images = {{"swatch": buffer.getvalue(), "invalid": b"not an image"}}
        yield Report(
            {{"loss": loss}},
            checkpoint=str(epoch).encode(),
            images=images if epoch == 6 else {{}},
            distributions={{"error": [loss * n for n in range(101)] + [math.nan]}},
        )
"""
FAILING_STAGE = {
    "function": "objectives.py:fail_unless_default",
    "minimize": "loss",
    "concurrency": 1,
    "trials": 5,
    "failures_in_a_row": 9,
    "x": {"uniform": [0.6, 1]},
    "baselines": {"default": {}},
}
FIT_STAGE = {
    "function": "objectives.py:fit",
    "minimize": "loss",
    "concurrency": 1,
    "trials": 18,
    "rate": {"log": [1e-6, 1e-2]},
    "unused": {"choice": ["a", MARKUP_TEXT]},
}
GRID_OPTIONS = {"minimize": "loss", "concurrency": 1, "sampler": "grid", "pruner": "none"}
FEATURE_STAGES = {
    "seeded": GRID_OPTIONS
    | {
        "function": "objectives.py:score_with_seed",
        "trials": 3,
        "seeds": 2,
        "finalists": 2,
        "x": {"choice": [1, 3]},
        "baselines": {"default": {}},
    },
    "tradeoff": GRID_OPTIONS
    | {
        "function": "objectives.py:score_two_objectives",
        "minimize": ["loss", "size"],
        "trials": 5,
        "x": {"int": [1, 5]},
    },
    "overfit": GRID_OPTIONS
    | {
        "function": "objectives.py:overfit",
        "aggregate": "best",
        "conditions": ["width % heads == 0"],
        "target": 0.001,
        "trials": 6,
        "width": {"int": [32, 96], "step": 32},
        "heads": {"choice": [32, 5]},
        "flag": {"choice": [1, True]},
    },
    "folds": GRID_OPTIONS
    | {
        "function": "objectives.py:score_fold",
        "repeat": {"fold": 3},
        "target": 1.5,
        "trials": 5,
        "x": {"choice": [1, 2]},
        "baselines": {"large": {"x": 4}},
    },
}


def start_custom_sweep(user, **stages):
    """Start the sweep `demo`, and set `user.job` and `user.report_path`."""
    (user.directory / "objectives.py").write_text(OBJECTIVES_SOURCE)
    spec = yaml.safe_dump({"name": "demo", "custom": stages}, sort_keys=False)
    (user.directory / "spec.yaml").write_text(spec)
    user.job = user.start_sweep("run", "spec.yaml")
    user.report_path = user.directory / "home/reports/demo.html"


@contextlib.contextmanager
def serve_ui(user, *options):
    """Run `sweep ui`, and yield the URLs that it prints, by name."""
    job = user.start_sweep("ui", "demo", *options, "--port", find_free_port(), "--no-browser")
    try:
        job.wait_for("Ctrl-C")
        yield dict(re.findall(r"^(.+): (http\S+)$", job.stdout_path.read_text(), re.MULTILINE))
    finally:
        job.stop()


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    """Yield a user with a finished sweep of `failing`, `fit` and the `FEATURE_STAGES`."""
    with contextlib.closing(User(tmp_path_factory.mktemp("report"))) as user:
        (user.directory / "unblock").touch()
        start_custom_sweep(user, failing=FAILING_STAGE, fit=FIT_STAGE, **FEATURE_STAGES)
        user.job.wait_for_exit()
        yield user


@pytest.fixture(scope="module")
def fit_result(user):
    return user.audit_sweep("demo").stages["fit"]


@pytest.fixture(scope="module")
def view_urls(user):
    with serve_ui(user) as urls:
        yield urls


def read_leaderboard(page, url, column):
    """Return the run names and the values of `column` in a saved view, from top to bottom."""
    page.goto(url)
    cells = page.locator(f".ag-center-cols-container .ag-row [col-id*='{column}']")
    expect(cells.first).to_be_visible()
    rows = [page.locator(f".ag-row[row-index='{index}']") for index in range(cells.count())]
    return [
        (
            row.get_by_role("link").first.inner_text(),
            row.locator(f"[col-id*='{column}']").inner_text(),
        )
        for row in rows
    ]


@pytest.mark.long
def test_open_report_of_a_running_sweep_reloads_until_the_sweep_finishes(users, page):
    user = users()
    start_custom_sweep(user, failing=FAILING_STAGE, fit=FIT_STAGE)
    path = user.report_path
    user.job.wait_for(lambda: path.exists() and "of 10 trials" in path.read_text())
    page.clock.install()
    page.goto(path.as_uri())
    expect(page.locator(".summary")).to_contain_text("Wait: the sweep is still running")
    states = {row["trial"]: row["state"] for row in read_table_rows(page, "Trials of fit")}
    assert states["fit-9"] == "running"
    (user.directory / "unblock").touch()
    user.job.wait_for_exit()
    page.clock.fast_forward(20_000)
    expect(page.locator("header")).to_contain_text("Finished")


def test_report_leads_with_a_majority_of_failures_and_escapes_user_text(user, page):
    open_report(page, user.report_path)
    best_trial, _, recommendation = sentences = page.locator(".summary p").all_inner_texts()
    terminal_output = user.job.stdout_path.read_text()
    assert terminal_output.splitlines()[-4:-1] == sentences
    assert terminal_output.endswith(" report demo --open\n")
    assert best_trial == "The best of 5 trials is failing-0 default, with x=0.5."
    assert recommendation.startswith("Fix the error")
    assert "4 of 5 trials" in recommendation and MARKUP_TEXT in recommendation
    (failure,) = read_table_rows(page, "Failures in failing")
    assert failure["trials"] == "4" and MARKUP_TEXT in failure["error"]
    rows = read_table_rows(page, "Settings of failing-0 default")
    settings = {row["setting"]: row["value"] for row in rows}
    assert (settings["x"], settings["depth"]) == ("0.5", "3")
    assert "hunter2" not in user.report_path.read_text()
    assert page.title() == "demo · ipd-sweep" and page.locator("a:not([href^='#'])").count() == 0
    assert page.errors == page.external_requests == []


def test_charts_and_images_match_the_study(user, fit_result, page):
    open_report(page, user.report_path)
    best = fit_result.get_best_trial()
    best_so_far = read_chart_traces(page, "fit: best score")[0]["y"]
    assert best_so_far[-1] == best.metrics["loss"]
    assert best_so_far == sorted(best_so_far, reverse=True)
    traces = read_chart_traces(page, "fit: learning curves")
    markers = {trace["name"]: trace for trace in traces if "marker" in trace}
    paused_losses = [record.metrics["loss"] for record in fit_result.filter_by_state("paused")]
    assert paused_losses and markers["paused"]["y"] == paused_losses
    assert len({trace["marker"]["symbol"] for trace in markers.values()}) == len(markers)
    (boxes,) = read_chart_traces(page, "fit: distribution of error")
    assert boxes["median"][0] == pytest.approx(50 * best.metrics["loss"])

    rate_row, unused_row = (
        find_block(page, "Parameters of fit").locator("tbody tr").all_inner_texts()
    )
    assert float(re.search(r"best near (\S+)", rate_row)[1]) == pytest.approx(3.2e-5, rel=0.7)
    assert int(re.search(r"(\d+)%", rate_row)[1]) > 90
    assert "little effect" in unused_row
    assert page.locator(".samples button").all_inner_texts() == ["swatch"]
    centre_pixel = capture_pixels(page.locator(".panes .layers").first)[12, 16]
    assert centre_pixel == pytest.approx([10 * best.number, 0, 0], abs=4)
    terms = page.locator("dt").all_inner_texts()
    assert len(terms) == len(set(terms)) and "paused" in terms and "albedo" not in terms
    assert_fits_mobile_and_print(page)


def test_trial_links_to_its_log(user, fit_result, page):
    open_report(page, user.report_path)
    number, dialog = fit_result.get_best_trial().number, page.get_by_role("dialog")
    find_block(page, "Trials of fit").get_by_role("link", name=f"fit-{number}", exact=True).click()
    expect(dialog.locator("pre")).to_contain_text(f"fitting trial {number} {MARKUP_TEXT}")
    _, *arguments = dialog.locator("code").inner_text().split()
    assert f"fitting trial {number}" in user.run_cli(*arguments)
    dialog.get_by_role("button", name="Close").click()
    find_block(page, "Failures in failing").get_by_role("link").click()
    expect(dialog.locator("pre")).to_contain_text(re.compile("Traceback.*ValueError", re.DOTALL))
    assert page.errors == page.external_requests == []


def test_image_viewer_compares_any_three_trials(user, fit_result, page):
    open_report(page, user.report_path)
    numbers = [record.number for record in fit_result.records if record.images]
    panes = page.locator(".panes figure").all()
    assert len(panes) == 3 and panes[0].locator("option").count() == len(numbers) > 3
    for pane, number in zip(panes, numbers[-3:], strict=True):
        pane.locator("select").select_option(label=f"fit-{number}")
        centre_pixel = capture_pixels(pane.locator(".layers"))[12, 16]
        assert centre_pixel == pytest.approx([10 * number, 0, 0], abs=4)


def test_report_terminal_and_mlflow_rank_finalists_by_their_mean(user, view_urls, page):
    open_report(page, user.report_path)
    outcome = find_block(page, "Result of seeded").inner_text()
    assert "the best of 3 trials is seeded-0 default" in outcome and "Keep the baseline" in outcome
    rows = read_table_rows(page, "Trials of seeded")
    assert [(row["rank"], row["x"], row["loss/mean"], row["loss"]) for row in rows] == [
        ("1", "2", "0.25", "0.3"),
        ("2", "1", "0.5", "0.1"),
        ("3", "3", "", "0.5"),
    ]
    assert "Best: seeded-0 default, mean loss 0.25" in user.job.log
    leaderboard = read_leaderboard(page, view_urls["seeded leaderboard"], "loss/mean")
    assert leaderboard == [(row["trial"], row["loss/mean"] or "-") for row in rows]


def test_mlflow_run_of_a_baseline_has_its_default_settings(user):
    params = {run.info.run_name: run.data.params for run in user.list_runs("demo")}
    assert params["seeded-0 default"] == {"x": "2", "seed": "0", "depth": "3"}
    assert params["failing-0 default"] == {"x": "0.5", "depth": "3", "api_key": "***"}


def test_pareto_front_is_marked_everywhere_and_no_winner_is_announced(user, view_urls, page):
    open_report(page, user.report_path)
    outcome = find_block(page, "Result of tradeoff").inner_text()
    assert "No single trial is best: 3 of 5 trials are on the Pareto front" in outcome
    assert find_block(page, "Settings of tradeoff").count() == 0
    rows = read_table_rows(page, "Trials of tradeoff")
    assert [row["x"] for row in rows if row["Pareto front"]] == ["3", "2", "1"]
    names = [row["trial"] for row in rows[:3]]
    traces = read_chart_traces(page, "tradeoff: Pareto front")
    assert {trace["name"] for trace in traces} == {"Pareto front", "complete"}

    assert "Best: tradeoff" not in user.job.log
    for output in (user.job.log, user.run_cli("status", "demo")):
        assert re.findall(r"(tradeoff-\d) +complete +yes", output) == names
    stage = user.start_sweep("status", "demo", "--json").wait_for_exit().json["stages"]["tradeoff"]
    assert [trial["params"]["x"] for trial in stage["pareto_front"]] == [3, 2, 1]
    with user.activate_env():
        trials = sweep.trials("demo")
    assert sorted(trials[trials["pareto_front"]]["params.x"]) == [1, 2, 3]
    front = read_leaderboard(page, view_urls["tradeoff Pareto front"], "pareto_front")
    assert front == [(name, "yes") for name in names]


@pytest.mark.long
def test_best_step_scores_a_trial_in_the_report_and_in_mlflow(user, view_urls, page):
    open_report(page, user.report_path)
    outcome = find_block(page, "Result of overfit").inner_text()
    assert "Its loss is 0.01042, at the best step" in outcome
    assert "the target, 0.001, was not reached" in outcome
    assert "width % heads == 0" in find_block(page, "Trials of overfit").inner_text()
    rows = read_table_rows(page, "Trials of overfit")
    assert [row["width"] for row in rows] == ["96", "96", "64", "64", "32", "32"]
    assert {(row["step"], row["best step"]) for row in rows} == {("3", "2")}
    assert len({row["flag"] for row in rows}) == 2
    settings = read_table_rows(page, "Settings of overfit")
    assert {row["setting"]: row["search space"] for row in settings}[
        "width"
    ] == "32 to 96, in steps of 32"
    widths = read_leaderboard(page, view_urls["overfit leaderboard"], "width")
    assert [width for _, width in widths] == [row["width"] for row in rows]


def test_report_shows_each_fold_and_the_reached_target(user, page):
    open_report(page, user.report_path)
    outcome = find_block(page, "Result of folds").inner_text()
    assert "1.1, versus 4.1 for the baseline (folds-0 large), averaged over 3 runs" in outcome
    assert "reached the target" in outcome and "raise the budget" not in outcome
    best = read_table_rows(page, "Trials of folds")[0]
    assert [best[f"loss/fold_{fold}"] for fold in range(3)] == ["1", "1.1", "1.2"]
    assert (best["loss"], best["runs"]) == ("1.1", "3")


def test_mlflow_leaderboard_has_only_complete_trials_and_untruncated_floats(
    view_urls, fit_result, page
):
    rate_text = repr(fit_result.get_best_trial().params["rate"])
    is_truncated = """cell => [cell, ...cell.querySelectorAll("*")]
        .some(element => element.clientWidth && element.scrollWidth > element.clientWidth + 1)"""
    page.goto(view_urls["fit leaderboard"])
    expect(page.get_by_text(f"{len(fit_result.rank_trials())} matching run")).to_be_visible()
    cell = page.locator("[row-index='0'] [col-id*='rate']")
    expect(cell).to_have_text(rate_text)
    assert "e-05" in rate_text and not cell.evaluate(is_truncated)


@pytest.mark.long
def test_optuna_dashboard_plots_the_best_trial(user, fit_result, page):
    has_point = """loss => [...document.querySelectorAll(".js-plotly-plot")]
        .some(chart => chart.data?.some(trace => trace.y?.includes?.(loss)))"""
    with serve_ui(user, "--optuna") as urls:
        page.goto(urls["fit"])
        expect(page.get_by_text("demo/fit").first).to_be_visible()
        page.wait_for_function(has_point, arg=fit_result.get_best_trial().metrics["loss"])


@pytest.mark.long
def test_missing_import_is_the_one_cause_in_the_headline_of_a_stopped_sweep(users, page):
    user = users()
    (user.directory / "train.py").write_text("import missing_package\n")
    stage = {"command": "python train.py {x}", "minimize": "loss", "x": {"uniform": [0, 1]}}
    start_custom_sweep(user, f=stage | {"trials": 3})
    user.job.wait_for_exit(1)
    open_report(page, user.report_path)
    exception = "ModuleNotFoundError: No module named 'missing_package'"
    assert page.locator("#sweep-state").inner_text().startswith("Stopped: ")
    best_trial, _, recommendation = page.locator(".summary p").all_inner_texts()
    assert best_trial == "No trial has completed, and 3 failed."
    assert recommendation.endswith(f"failed, with “the command exited with status 1: {exception}”.")
    (failure,) = read_table_rows(page, "Failures in f")
    assert failure["trials"] == "3" and failure["error"].endswith(exception)


@pytest.mark.long
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_trial_of_an_ended_driver_is_not_shown_as_running(users, page, signal_number):
    user = users()
    start_custom_sweep(user, fit=FIT_STAGE | {"blocked_number": 0})
    path = user.report_path
    user.job.wait_for(lambda: path.exists() and "<td>running</td>" in path.read_text())
    with user.activate_env():
        assert next(iter(save_views(StoredSweep.open("demo")))) == "fit charts"
    user.job.process.send_signal(signal_number)
    user.job.process.wait()

    def assert_report_shows_stop():
        open_report(page, path)
        assert page.locator("#sweep-state").inner_text().startswith("Stopped")
        assert "Wait" not in page.locator(".summary").inner_text()
        assert [row["state"] for row in read_table_rows(page, "Trials of fit")] == ["unfinished"]

    if signal_number == signal.SIGKILL:
        page.clock.set_system_time(time.time() + 300)
    assert_report_shows_stop()
    user.run_cli("report", "demo")
    assert_report_shows_stop()
    with user.activate_env():
        save_views(StoredSweep.open("demo"))
    assert [run.data.tags["outcome"] for run in user.list_runs("demo")] == ["interrupted"]
