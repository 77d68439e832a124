"""The live pages on a real study and store: access control, content and updates in place."""

import contextlib
import random
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect
from werkzeug.test import Client

from sweep.storage.logs import LogWriter
from sweep.study.reader import StoredSweep
from sweep.web.optuna_dashboard import create_optuna_app
from sweep.web.sweep_cache import compute_version
from sweep.web.trial_page import strip_terminal_controls
from tests.helpers.browser import find_block, read_chart_traces, read_table_rows
from tests.helpers.driver import use_sweep_home
from tests.helpers.harness import wait_until
from tests.helpers.live_pages import (
    MARKUP_TEXT,
    SweepWriter,
    assert_fits_mobile,
    create_guarded_app,
    serve_app,
)


@pytest.fixture
def writer(home):
    """Yield the writer of a running sweep that has no trials yet."""
    writer = SweepWriter()
    with writer.lock.hold():
        yield writer


@contextlib.contextmanager
def open_live_page(page, writer, path):
    app = create_guarded_app(writer.storage)
    with serve_app(app) as url:
        page.goto(f"{url}{path}?token={app.token}")
        yield
        assert page.errors == [] and page.external_requests == []
        page.goto("about:blank")


def test_every_route_needs_the_token_and_a_local_host_and_origin(writer):
    writer.add_trial(1.0)
    app = create_guarded_app(writer.storage)
    client, query = Client(app, use_cookies=False), {"token": app.token}
    sweep_path = f"/sweeps/{writer.name}"
    trial_path = f"{sweep_path}/trials/f/0"
    get_paths = ["/", "/scripts/page.js", sweep_path, trial_path, f"{trial_path}/log"]
    post_paths = [f"{sweep_path}/stop", f"{trial_path}/stop", f"{trial_path}/promote"]
    foreign_headers = [
        {"Host": "rebound.invalid:5000"},
        {"Host": "127.0.0.1.invalid"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "script"},
    ]
    for path in get_paths + post_paths:
        method = "GET" if path in get_paths else "POST"
        for invalid_query in ({}, {"token": ""}, {"token": "é"}, {"token": app.token[:-1]}):
            assert client.open(path, method=method, query_string=invalid_query).status_code == 401
        for headers in foreign_headers:
            response = client.open(path, method=method, query_string=query, headers=headers)
            assert response.status_code == 403
    assert not writer.storage.load_trial_stop_requests(writer.name)
    assert not writer.storage.is_stop_requested(writer.name, writer.header)

    tunnel_headers = {"Host": "localhost:9999", "Origin": "http://localhost:9999"}
    for path in get_paths:
        assert client.get(path, query_string=query, headers=tunnel_headers).status_code == 200
    for path in post_paths:
        assert client.get(path, query_string=query).status_code == 405
    for path in ("/sweeps/missing", f"{sweep_path}/trials/f/1", f"{trial_path}/files/../../log"):
        assert client.get(path, query_string=query).status_code == 404


def test_single_use_token_is_exchanged_for_a_cookie(writer):
    app = create_guarded_app(writer.storage)
    client, query = Client(app), {"token": app.create_single_use_token()}
    assert "HttpOnly" in client.get("/", query_string=query).headers["Set-Cookie"]
    assert client.get("/").status_code == 200
    assert Client(app).get("/", query_string=query).status_code == 401


def test_optuna_dashboard_cannot_complete_a_trial_or_delete_a_study(writer):
    writer.add_trial(1.0)
    client, study_id = Client(create_optuna_app(writer.storage)), writer.study.id
    trial_id = writer.storage.optuna.get_trial_id_from_study_id_trial_number(study_id, 0)
    responses = [
        client.post(f"/api/trials/{trial_id}/tell", json={"state": "Complete", "values": [0]}),
        client.post(f"/api/trials/{trial_id}/user-attrs", json={"user_attrs": {"label": "x"}}),
        client.post(f"/api/studies/{study_id}/rename", json={"study_name": "other"}),
        client.delete(f"/api/studies/{study_id}"),
    ]
    assert [response.status_code for response in responses] == [409] * 4
    assert StoredSweep.open(writer.name).stages["f"].records == writer.records


def test_reloaded_snapshot_equals_a_full_read_and_has_a_new_version(writer):
    rng, sweep = random.Random(0), StoredSweep.open(writer.name)
    for _ in range(30):
        version = compute_version(sweep, "running")
        assert compute_version(sweep.reload(), "running") == version
        unfinished = [record for record in writer.records if not record.has_ended]
        action = rng.choice(["add", "report", "finish"]) if unfinished else "add"
        if action == "add":
            writer.add_trial(rng.random(), state=rng.choice(["running", "running", "complete"]))
        elif action == "report":
            writer.add_report(rng.choice(unfinished), rng.random())
        else:
            writer.finish_trial(rng.choice(unfinished), rng.choice(["complete", "stopped"]))
        sweep = sweep.reload()
        assert sweep.stages["f"].records == writer.records
        assert compute_version(sweep, "running") != version
    assert sweep.searches == StoredSweep.open(writer.name).searches


def test_log_shows_what_a_terminal_would():
    text = "\x1b[1;32mstart\x1b[0m\r\n 10%\r 50%\r100%\nlast 1%\rlast 2%\r"
    assert strip_terminal_controls(text) == "start\n100%\nlast 2%"


@given(st.text(st.characters(exclude_characters="\r\x1b")))
def test_log_without_control_characters_is_unchanged(text):
    assert strip_terminal_controls(text) == text


def test_update_retains_the_filter_its_focus_the_sort_order_and_the_zoom(writer, page):
    with open_live_page(page, writer, f"/sweeps/{writer.name}"):
        for number in range(20):
            writer.add_trial(50.0, 1.0 + number, state="complete")
        block, curves = find_block(page, "Trials of f"), find_block(page, "learning curves")
        expect(block).to_contain_text("16 of 20 rows")
        block.get_by_role("button", name="loss").dblclick()
        chart = curves.locator(".chart")
        chart.scroll_into_view_if_needed()
        box = chart.bounding_box()
        page.mouse.move(box["x"] + 200, box["y"] + 100)
        page.mouse.down()
        page.mouse.move(box["x"] + 400, box["y"] + 200, steps=3)
        page.mouse.up()
        wait_until(lambda: chart.evaluate("chart => !chart.layout.xaxis.autorange"), 10)
        zoomed_range = chart.evaluate("chart => chart.layout.xaxis.range")
        assert 1 < zoomed_range[0] < zoomed_range[1] < 2
        block.locator("input").fill("loss<3.5")

        writer.add_trial(50.0, 2.5, state="complete")
        writer.add_trial(50.0)  # This inserts a section above the table.
        expect(page.locator("#running")).to_contain_text("f-21")
        trial_names = [row["trial"] for row in read_table_rows(page, "Trials of f")]
        assert trial_names == ["f-2", "f-20", "f-1", "f-0"]
        expect(block.locator("input")).to_be_focused(timeout=100)
        assert any(2.5 in trace["y"] for trace in read_chart_traces(page, "learning curves"))
        assert chart.evaluate("chart => chart.layout.xaxis.range") == zoomed_range

        writer.lock.release()
        expect(page.locator("main")).to_contain_text("Stopped: its driver died")
        expect(page.locator("#running, #toolbar button")).to_have_count(0)


def test_log_follows_unless_it_is_scrolled_up_and_text_stays_text(writer, page):
    writer.add_trial(1.0, **{MARKUP_TEXT: MARKUP_TEXT})
    log_writer = LogWriter(writer.store, f"{writer.header.prefix}/f/0")
    log_writer.write(b"".join(b"line %d\n" % number for number in range(10_000)))
    with open_live_page(page, writer, f"/sweeps/{writer.name}/trials/f/0"):
        log = page.locator(".live-log")
        log_writer.write(f"{MARKUP_TEXT} postgresql://me:hunter2secret@db \xe9\n".encode())
        expect(log).to_contain_text(f"{MARKUP_TEXT} postgresql://me:***@db é")
        assert log.evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight") < 2
        assert read_table_rows(page, "Settings")[-1]["value"] == MARKUP_TEXT
        assert page.locator("img").count() == 0

        log.evaluate("log => log.scrollTop = 0")
        log_writer.write(b"newest line\n")
        writer.add_report(writer.records[0], 0.5)
        expect(page.locator(".summary")).to_contain_text("loss 0.5")
        assert "newest line" not in log.text_content()
        log.evaluate("log => log.scrollTop = log.scrollHeight")
        expect(log).to_contain_text("newest line")
        assert "line 0\n" not in log.text_content()
        assert page.request.get(f"{page.url}/log").text().startswith("line 0\nline 1\n")


def test_sweep_whose_store_is_unreadable_still_has_its_trials_and_buttons(writer):
    writer.add_trial(2.0, 1.0, state="complete")
    writer.add_trial(2.0)
    writer.header.store = "other://bucket"
    writer.storage.save_header(writer.name, writer.header)
    app = create_guarded_app(writer.storage)
    for path, button in {"": "Stop sweep", "/trials/f/1": "Stop trial"}.items():
        html = Client(app).get(f"/sweeps/{writer.name}{path}?token={app.token}").text
        assert "store cannot be read" in html and button in html and "f-1" in html


@pytest.mark.long
def test_page_of_5000_trials_shows_a_report_within_2_seconds(page, tmp_path):
    with use_sweep_home(tmp_path):
        writer, rng = SweepWriter(budget=6000), random.Random(0)
        running_record = writer.add_trial(9.0)
        for _ in range(5000):
            writer.add_trial(2.0, rng.random(), state="complete")
        with writer.lock.hold(), open_live_page(page, writer, f"/sweeps/{writer.name}"):
            page.wait_for_selector("body[data-drawn]")
            delays_s = []
            for loss in (8.25, 7.25, 6.25, 5.25, 4.25):
                time.sleep(rng.random())
                writer.add_report(running_record, loss)
                cell = page.locator("#running").get_by_text(str(loss))
                wait_until(cell.count)
                delays_s.append(time.time() - running_record.reports[-1].time)
            print("update delays:", delays_s)
            assert sorted(delays_s)[2] < 2
            find_block(page, "Trials of f").locator("input").fill("f-4999")
            assert [row["trial"] for row in read_table_rows(page, "Trials of f")] == ["f-4999"]
            assert_fits_mobile(page)
