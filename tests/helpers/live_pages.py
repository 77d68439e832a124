"""Helpers that serve the live pages in this process, and store sweeps for them without Ray."""

import contextlib
import random
import threading
import time

from optuna.distributions import FloatDistribution
from werkzeug import Response
from werkzeug.serving import make_server

from sweep.reporting.ui_servers import MlflowUi
from sweep.results.records import ReportRecord, TrialRecord
from sweep.study.header import SearchHeader
from sweep.study.trial_codec import StoredTrial
from sweep.web.access import AccessGuard
from sweep.web.app import create_app
from tests.helpers.browser import DESKTOP_VIEWPORT, MOBILE_VIEWPORT
from tests.helpers.driver import Driver
from tests.helpers.harness import wait_until

MARKUP_TEXT = '</pre></script><img src=x onerror="document.title=1"><a href="//a.invalid">x</a>'


@contextlib.contextmanager
def serve_app(app):
    """Serve the WSGI application `app` on a free loopback port, and yield its URL."""
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()


def serve_other_origin():
    return serve_app(Response("<p>Another origin</p>", mimetype="text/html"))


def create_guarded_app(storage):
    return AccessGuard(create_app(storage, MlflowUi(None)), port=0)


def assert_fits_mobile(page):
    """Assert that the page needs no horizontal scrolling at 400 px, once charts have resized."""
    page.set_viewport_size(MOBILE_VIEWPORT)
    wait_until(lambda: page.evaluate("document.documentElement.scrollWidth === innerWidth"), 10)
    page.set_viewport_size(DESKTOP_VIEWPORT)


class SweepWriter:
    """Writes the trials of a sweep with one stage `f` to the study, as a driver would."""

    def __init__(self, budget=10):
        driver = Driver()
        self.name, self.storage, self.store = driver.name, driver.storage, driver.store
        self.header, self.records = driver.header, []
        self.header.spec, self.header.stages = {"custom": {"f": {}}}, {"f": "f"}
        self.header.searches["f"] = search_header = SearchHeader(
            stage="f",
            directions=[("loss", 1)],
            constraints={},
            budget=budget,
            resources={"cpus": 1, "gpus": 0},
        )
        self.study = self.storage.open_study(self.name, "f", search_header.objective_spec)
        self.storage.save_header(self.name, self.header)
        self.lock = self.storage.create_sweep_lock(self.name)
        self._rng = random.Random(0)

    def add_trial(self, *losses, state="running", **settings):
        """Add a trial with random `x` and `y` that has reported `losses`, and return its record."""
        params = {"x": self._rng.random(), "y": self._rng.random()}
        distribution = FloatDistribution(0, 1)
        record = TrialRecord(len(self.records), params | settings, params)
        self.records.append(record)
        self.study.add_trial(StoredTrial(record, params, dict.fromkeys(params, distribution)))
        for loss in losses:
            self.add_report(record, loss)
        if state != "running":
            self.finish_trial(record, state)
        return record

    def add_report(self, record, loss):
        index = len(record.reports) + 1
        record.reports.append(ReportRecord(index, index, time.time(), 1.0, {"loss": loss}))
        self.study.add_report(record.number, record.reports[-1])

    def finish_trial(self, record, state):
        record.state = state
        self.study.finish_trial(record)
