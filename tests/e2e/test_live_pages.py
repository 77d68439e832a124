"""Watching and steering a real sweep from the pages of `sweep ui`, in a browser."""

import getpass
import re
import time
from urllib.parse import urlsplit

import psutil
import pytest
import yaml
from playwright.sync_api import expect

from sweep.study.reader import StoredSweep
from sweep.tracking.client import connect_to_mlflow
from tests.helpers.browser import TIMEOUT_MS, find_block, read_chart_traces, read_table_rows
from tests.helpers.harness import find_free_port, is_alive, run_stack, wait_until
from tests.helpers.live_pages import MARKUP_TEXT, assert_fits_mobile, serve_other_origin

STOP_REASON = f"stopped by user {getpass.getuser()}"
OBJECTIVE_SOURCE = f"""
import io, os, pathlib, subprocess, time
from PIL import Image
from sweep import Report

def fit(trial, x, directory):
    '''Every trial but the first blocks before epoch 3 and epoch 4, until a file exists.'''
    directory = pathlib.Path(directory)
    child = subprocess.Popen(["sleep", "300"])
    with open(directory / f"pids-{{x}}", "a") as file:
        print(os.getpid(), child.pid, file=file)
    image = io.BytesIO()
    Image.new("RGB", (40, 30), "red").save(image, "PNG")
    for epoch in range(1, 5):
        while x and epoch > 2 and not (directory / f"allow-{{epoch}}").exists():
            time.sleep(0.05)
        print("epoch", epoch, {MARKUP_TEXT!r}, flush=True)
        yield Report(
            {{"loss": x + 1 / epoch}},
            checkpoint=b"weights",
            artifacts={{"a page.html": {MARKUP_TEXT!r}.encode()}},
            images={{"swatch": image.getvalue()}},
        )
    child.kill()
"""


class SteeredSweep:
    """The running sweep `demo`. The trials of its stage `f` have x = 0, 1, 2, …"""

    def __init__(self, user, trial_count, concurrency=1):
        self.user, self.signal_directory = user, user.directory.with_name("signals")
        self.signal_directory.mkdir()
        stage = {
            "function": "objective.py:fit",
            "minimize": "loss",
            "sampler": "grid",
            "pruner": "none",
            "concurrency": concurrency,
            "register": "demo-model",
            "x": {"choice": list(range(trial_count))},
            "directory": str(self.signal_directory),
        }
        (user.directory / "objective.py").write_text(OBJECTIVE_SOURCE)
        spec = {"name": "demo", "custom": {"f": stage}}
        (user.directory / "spec.yaml").write_text(yaml.safe_dump(spec))
        self.start()

    def start(self):
        self.job = self.user.start_sweep("run", "spec.yaml")

    def allow_epoch(self, epoch):
        (self.signal_directory / f"allow-{epoch}").touch()

    def read_pids(self, number):
        path = self.signal_directory / f"pids-{number}"
        return list(map(int, path.read_text().split())) if path.exists() else []

    def wait_for_processes(self, number):
        """Wait until trial `number` has started, and return its process and its child."""
        return list(map(psutil.Process, self.job.wait_for(lambda: self.read_pids(number))))

    def load_record(self, number):
        with self.user.activate_env():
            return StoredSweep.open("demo").stages["f"].records[number]

    def assert_stopped(self, number, processes):
        wait_until(lambda: not any(map(is_alive, processes)), 20)
        wait_until(lambda: self.load_record(number).has_ended, 5)
        record = self.load_record(number)
        assert (record.state, record.error) == ("stopped", STOP_REASON)


def wait_for_url(job, name):
    """Return the URL that `sweep ui` prints after `name`."""
    return job.wait_for(lambda: re.search(rf"^{name}: (\S+)\n", job.log, re.MULTILINE))[1]


def open_second_tab(page):
    """Return a page that has the cookies of `page`."""
    tab = page.context.browser.new_page(storage_state=page.context.storage_state())
    tab.set_default_timeout(TIMEOUT_MS)
    return tab


def start_ui(user):
    ports = ("--port", find_free_port(), "--live-port", find_free_port())
    return user.start_sweep("ui", *ports, "--no-browser")


def assert_trial_page_follows_a_report(page, sweep, max_delay_s):
    """Let the blocked trial 1 report, and check its curve and its log without a reload."""
    expect(page.locator(".summary")).to_contain_text("Running at step 2")
    page.wait_for_selector("body[data-drawn]")
    page.evaluate("window.wasReloaded = false")
    sweep.allow_epoch(3)
    wait_until(lambda: page.locator(".chart").evaluate("chart => chart.data?.[0].y.length") == 3)
    delay_s = time.time() - sweep.load_record(1).reports[-1].time
    print(f"update delay: {delay_s:.2f} s")
    assert delay_s < max_delay_s
    assert read_chart_traces(page, "Curves")[0]["y"] == [2, 1.5, 1 + 1 / 3]
    expect(page.locator(".live-log")).to_contain_text(f"epoch 3 {MARKUP_TEXT}")
    assert page.evaluate("window.wasReloaded") is False
    assert page.title() == "f-1 · ipd-sweep"
    assert {"setting": "x", "value": "1"}.items() <= read_table_rows(page, "Settings")[0].items()
    expect(find_block(page, "Images").locator(".layers img")).to_be_visible()
    for name, content in {"a page.html": MARKUP_TEXT, "checkpoint": "weights"}.items():
        with page.expect_download() as download:
            page.get_by_role("link", name=name).click()
        assert download.value.path().read_text() == content


def assert_other_origins_cannot_stop_the_trial(page, sweep):
    """The browser has the cookie, and sends it with the requests of another port's page."""
    trial_url = page.url
    with serve_other_origin() as other_url:
        other_page = open_second_tab(page)
        other_page.goto(other_url)
        submit_form = """action => document.body
            .appendChild(Object.assign(document.createElement("form"), {action, method: "post"}))
            .submit()"""
        with other_page.expect_response(f"{trial_url}/stop") as response:
            other_page.evaluate(submit_form, f"{trial_url}/stop")
        assert response.value.status == 403
        other_page.close()
    anonymous_context = page.context.browser.new_context()
    anonymous_context.set_default_timeout(TIMEOUT_MS)
    assert anonymous_context.request.post(f"{trial_url}/stop").status == 401
    assert anonymous_context.new_page().goto(trial_url).status == 401
    anonymous_context.close()
    with sweep.user.activate_env():
        assert StoredSweep.open("demo").storage.load_trial_stop_requests("demo") == {}


def assert_promotion_is_evaluated_and_can_be_forced(page, user):
    def get_champion_run_name():
        with user.activate_env():
            client = connect_to_mlflow()
            version = client.get_model_version_by_alias("demo-model", "champion")
            return client.get_run(version.run_id).info.run_name

    page.get_by_role("button", name="Promote", exact=True).click()
    expect(page.locator("#notice")).to_contain_text("is not the champion")
    assert get_champion_run_name() == "f-0"
    page.get_by_role("button", name="Promote anyway").click()
    expect(page.locator("#notice")).to_contain_text("of demo-model is the champion")
    assert get_champion_run_name() == "f-5"


def test_sweep_is_watched_stopped_resumed_and_promoted_in_the_browser(users, page):
    user = users()
    sweep = SteeredSweep(user, trial_count=6)
    processes = sweep.wait_for_processes(1)
    ui_job = start_ui(user)
    optuna_job = user.start_sweep("ui", "--optuna", "--port", find_free_port(), "--no-browser")
    wait_for_url(ui_job, "f charts")
    optuna_url = wait_for_url(optuna_job, "f")
    page.on("dialog", lambda dialog: dialog.accept())

    page.goto(wait_for_url(ui_job, "All sweeps"))
    expect(page).to_have_url(re.compile(r"\d/$"))
    expect(page.locator("tbody tr")).to_contain_text(re.compile(r"demorunning\d+ (s|min)f: 1 of 6"))
    page.get_by_role("link", name="demo").click()
    sweep_url = page.url
    page.locator("#running").get_by_role("link", name="f-1").click()
    assert_trial_page_follows_a_report(page, sweep, max_delay_s=10)  # Other tests share the CPUs.
    assert_fits_mobile(page)
    assert_other_origins_cannot_stop_the_trial(page, sweep)

    # Stop one trial on its page, one with the command, and one in optuna-dashboard.
    page.get_by_role("button", name="Stop trial").click()
    expect(page.locator(".summary")).to_contain_text(STOP_REASON)
    expect(page.get_by_role("button", name="Stop trial")).to_have_count(0)
    sweep.assert_stopped(1, processes)
    page.goto(sweep_url)
    processes = sweep.wait_for_processes(2)
    assert "f-2 has stopped" in user.run_cli("stop", "f-2")
    sweep.assert_stopped(2, processes)
    assert "already ended as complete" in user.run_cli("stop", "demo", "0", status=2)
    processes = sweep.wait_for_processes(3)
    optuna_page = open_second_tab(page)
    optuna_page.goto(optuna_url.replace("?", "/trials?numbers=3&"))
    optuna_page.get_by_role("button", name="Fail Trial").click()
    sweep.assert_stopped(3, processes)
    optuna_page.close()

    processes = sweep.wait_for_processes(4)
    expect(page.locator("#running")).to_contain_text("f-4")
    page.get_by_role("button", name="Stop sweep").click()
    sweep.job.wait_for_exit(130)
    expect(page.locator("#action-result")).to_contain_text("The sweep demo has stopped")
    expect(page.locator("main")).to_contain_text("Stopped: it was interrupted")
    wait_until(lambda: not any(map(is_alive, processes)), 20)

    # The next run applies a request that was made in between, and reruns no stopped trial.
    assert "is stored" in user.run_cli("stop", "demo/f-4")
    sweep.allow_epoch(4)
    sweep.start()
    sweep.job.wait_for_exit()
    expected_states = ["complete", *["stopped"] * 4, "complete"]
    records = user.audit_sweep("demo").stages["f"].records
    assert [record.state for record in records] == expected_states
    assert [len(sweep.read_pids(number)) for number in range(6)] == [2] * 6
    errors = {run.info.run_name: run.data.tags.get("error") for run in user.list_runs("demo")}
    assert errors["f-4"] == STOP_REASON
    expect(page.locator("main")).to_contain_text("Finished")
    rows = sorted(read_table_rows(page, "Trials of f"), key=lambda row: row["trial"])
    assert [row["state"] for row in rows] == expected_states
    assert_fits_mobile(page)
    mlflow_response = page.request.get(f"{sweep_url}/mlflow", max_redirects=0)
    assert mlflow_response.headers["location"] == wait_for_url(ui_job, "f charts")

    find_block(page, "Trials of f").get_by_role("link", name="f-5").click()
    run_id = next(run.info.run_id for run in user.list_runs("demo") if run.info.run_name == "f-5")
    assert run_id in page.request.get(f"{page.url}/mlflow", max_redirects=0).headers["location"]
    assert_promotion_is_evaluated_and_can_be_forced(page, user)
    assert page.errors == [] and page.external_requests == []
    ui_job.process.terminate()
    ui_job.wait_for_exit()
    expect(page.locator("#connection-error")).to_contain_text("The server does not respond")


@pytest.mark.long
def test_sweep_is_steered_from_a_home_that_shares_only_the_servers(users, page, tmp_path):
    with run_stack(tmp_path / "stack", ["s3", "postgres", "mlflow"]) as stack:
        sweep = SteeredSweep(users(stack), trial_count=3)
        processes = sweep.wait_for_processes(1)
        ui_job = start_ui(users(stack))
        mlflow_url = wait_for_url(ui_job, "f charts")
        assert (
            urlsplit(mlflow_url).port == urlsplit(stack.get_env_vars()["MLFLOW_TRACKING_URI"]).port
        )
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(wait_for_url(ui_job, "Sweep demo"))
        page.locator("#running").get_by_role("link", name="f-1").click()
        assert_trial_page_follows_a_report(page, sweep, max_delay_s=2)
        page.get_by_role("button", name="Stop trial").click()
        sweep.assert_stopped(1, processes)
        page.get_by_role("link", name="demo").click()
        page.get_by_role("button", name="Stop sweep").click()
        sweep.job.wait_for_exit(130)


@pytest.mark.long
def test_trial_that_waits_for_a_cpu_is_stopped_without_running(users):
    user = users()
    user.env_vars["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 1}'
    sweep = SteeredSweep(user, trial_count=4, concurrency=4)
    sweep.job.wait_for(lambda: any(map(sweep.read_pids, (1, 2, 3))))
    number = next(number for number in (1, 2, 3) if not sweep.read_pids(number))
    assert "has stopped" in user.run_cli("stop", "demo", number)
    sweep.allow_epoch(3)
    sweep.allow_epoch(4)
    sweep.job.wait_for_exit()
    counts = user.audit_sweep("demo").stages["f"].count_states()
    assert (counts["complete"], counts["stopped"]) == (3, 1) and not sweep.read_pids(number)
