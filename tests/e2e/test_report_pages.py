"""The HTML report's tables and charts in a browser, for searches with literal results."""

import math

import numpy as np
import pytest
from playwright.sync_api import expect

from sweep.reporting.page_builder import render_html_report
from sweep.results.records import Bounds
from tests.helpers.browser import (
    A4_VIEWPORT,
    DESKTOP_VIEWPORT,
    assert_fits_mobile_and_print,
    find_block,
    open_browser_page,
    open_report,
    read_table_rows,
)
from tests.helpers.synthetic_results import (
    create_random_trials,
    create_search_result,
    create_sweep_summary,
    create_trial,
)

FIND_BROKEN_WORDS = """() => [...document.querySelectorAll("td")].flatMap(cell => {
    const text = document.createNodeIterator(cell, NodeFilter.SHOW_TEXT).nextNode();
    return [...(text?.data ?? "").matchAll(/[\\w.-]+/g)].filter(word => {
        const range = new Range();
        range.setStart(text, word.index);
        range.setEnd(text, word.index + word[0].length);
        return range.getClientRects().length > 1;
    }).map(word => word[0]);
})"""
FIND_OVERLAPPING_TICKS = """() => [...document.querySelectorAll("[class$=axislayer-above]")]
    .flatMap(axis => [...axis.querySelectorAll("text")].filter((tick, index, ticks) => {
        if (!index) return false;
        const [a, b] = [tick, ticks[index - 1]].map(text => text.getBoundingClientRect());
        return a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    })).map(tick => tick.textContent)"""
TRIALS_TITLE = "Trials of f"


def open_search_report(page, directory, result):
    path = directory / "report.html"
    path.write_text(render_html_report(create_sweep_summary(result)))
    open_report(page, path)


@pytest.fixture(scope="module")
def page():
    with open_browser_page() as page:
        yield page


@pytest.fixture
def search_page(page, tmp_path):
    """Return the report of 9 complete trials with losses 0.05 to 0.45, and 4 incomplete ones."""
    widths, rates = [128, 16, 64], np.geomspace(1.1e-4, 0.09, 13).tolist()
    params = [{"width": widths[index % 3], "rate": rate} for index, rate in enumerate(rates)]
    trials = [create_trial(params[index], 2.0, (index + 1) / 20) for index in range(9)]
    trials += [
        create_trial(params[9], 2.125, state="paused"),
        create_trial(params[10], 1.0, state="paused"),
        create_trial(params[11], 3.0, state="stopped", error="stopped by user ada"),
        create_trial(params[12], 2.5, state="running"),
    ]
    result = create_search_result(trials, bounds={"rate": Bounds(1e-4, 0.1, log=True)})
    page.set_viewport_size(DESKTOP_VIEWPORT)
    open_search_report(page, tmp_path, result)
    return page


def find_param_chart(page, name):
    charts = find_block(page, "Parameters of f").locator(".chart")
    return charts.filter(has=page.locator(".xtitle", has_text=name))


def test_filter_compares_columns_and_explains_an_empty_result(search_page):
    block = find_block(search_page, TRIALS_TITLE)
    for query, expected_numbers in {
        "loss<=0.1": [0, 1],
        "loss<0.1": [0],
        "LOSS >= 2.5": [12, 11],
        "width=128": [0, 3, 6, 12, 9],
        "width == 16, state!=complete": [10],
        "loss=0.10 and width=16": [1],
        "rate=1.1e-4": [0],
        "trial=f-1": [1],
        "paused loss≤1": [10],
    }.items():
        block.locator("input").fill(query)
        names = [row["trial"] for row in read_table_rows(search_page, TRIALS_TITLE)]
        assert names == [f"f-{number}" for number in expected_numbers], query
    for query, expected_message in {
        "depth=3": "There is no column depth",
        "loss<low": "Expected a number after loss<, got low",
        "width=7": "No row matches",
    }.items():
        block.locator("input").fill(query)
        expect(block.get_by_role("status")).to_contain_text(expected_message)


def test_table_tells_a_trial_stopped_by_a_user_from_an_unfinished_one(search_page):
    rows = {row["trial"]: row for row in read_table_rows(search_page, TRIALS_TITLE)}
    assert (rows["f-11"]["state"], rows["f-11"]["note"]) == ("stopped", "stopped by user ada")
    assert rows["f-12"]["state"] == "unfinished"
    legend = find_block(search_page, "learning curves").locator(".legendtext").all_text_contents()
    assert legend == ["stopped", "paused", "unfinished", "complete", "best"]


def test_paused_trial_is_drawn_at_its_measured_score_and_its_projection_is_labelled(search_page):
    chart = find_param_chart(search_page, "rate")
    traces = {trace["name"]: trace for trace in chart.evaluate("chart => chart.data")}
    assert traces["paused"]["y"] == [2.125, 1.0]
    # The complete trials' median change is -1.75, which would give f-10 a negative loss.
    assert traces["paused"]["hovertext"][1] == "f-10: loss 1 at step 1"
    markers = chart.locator(".scatterlayer .trace").nth(list(traces).index("paused"))
    markers.locator(".point").first.hover(force=True)
    expect(chart.locator(".hovertext tspan.line")).to_have_text(
        ["f-9: loss 2.125 at step 1", "projected final loss: 0.375"]
    )


def test_numeric_choices_are_sorted_and_log_ticks_are_legible(search_page):
    spaces = {
        row["setting"]: row["search space"] for row in read_table_rows(search_page, "Settings of")
    }
    assert spaces == {"width": "16, 64, 128", "rate": "0.0001 to 0.1, log scale"}
    for name, expected_ticks in {
        "width": ["16", "64", "128"],
        "rate": ["1e-4", "0.001", "0.01", "0.1"],
    }.items():
        ticks = find_param_chart(search_page, name).locator(".xtick text")
        assert ticks.all_text_contents() == expected_ticks
    assert search_page.evaluate(FIND_OVERLAPPING_TICKS) == []


def test_table_of_5000_trials_sorts_filters_and_prints(page, tmp_path):
    names = [f"a_setting_with_a_long_name_{number}" for number in range(9)]
    trials = create_random_trials(lambda a, *_: 10 ** (-8 * a), 5000, names)
    trials[7] = create_trial(trials[7].params, math.nan, state="failed", error="x" * 300)
    trials[8] = create_trial(trials[8].params, 1e-20, state="pruned")
    open_search_report(page, tmp_path, create_search_result(trials))
    block = find_block(page, TRIALS_TITLE)
    losses = np.array([trial.metrics["loss"] for trial in trials])
    assert read_table_rows(page, TRIALS_TITLE)[0]["trial"] == f"f-{np.argsort(losses)[1]}"
    for expected_number in (np.nanargmin(losses), np.nanargmax(losses)):
        block.get_by_role("button", name="loss").click()
        assert read_table_rows(page, TRIALS_TITLE)[0]["trial"] == f"f-{expected_number}"
    block.locator("input").fill("loss < 1e-7 Complete time (s)>1")
    expect(block).to_contain_text(f"16 of {(losses < 1e-7).sum() - 1} rows")
    block.locator("input").fill("failed")
    assert [row["trial"] for row in read_table_rows(page, TRIALS_TITLE)] == ["f-7"]
    assert page.evaluate(FIND_OVERLAPPING_TICKS) == []
    block.locator("input").fill("")
    page.emulate_media(media="print")
    page.set_viewport_size(A4_VIEWPORT)
    assert page.evaluate(FIND_BROKEN_WORDS) == []
    assert_fits_mobile_and_print(page)
    assert page.errors == []
