"""The Flask application of the live pages. `access.AccessGuard` must wrap it."""

import sys
from http import HTTPStatus

import flask
from flask import Response, request
from werkzeug.exceptions import HTTPException
from werkzeug.wrappers import Response as BaseResponse

from dashboards.live_pages import CONTENT_SECURITY_POLICY, get_scripts
from ipd.errors import InputError
from sweep import stopping
from sweep.errors import SweepFailed, format_error
from sweep.naming import escape_unprintable
from sweep.reporting.trial_outputs import TrialOutputs
from sweep.reporting.ui_servers import MlflowUi
from sweep.study.storage import StudyStorage
from sweep.study.trial_lookup import TrialHandle
from sweep.web import trial_page
from sweep.web.home_page import HomePage
from sweep.web.promotions import PromotionQueue
from sweep.web.sweep_cache import SweepCache, compute_version
from sweep.web.sweep_page import render_sweep_page

_SWEEP_RULE = "/sweeps/<name>"
_TRIAL_RULE = f"{_SWEEP_RULE}/trials/<search>/<int:number>"


def _create_text_response(text: str, status: int = HTTPStatus.OK) -> Response:
    return Response(text.encode(errors="backslashreplace"), status, mimetype="text/plain")


def _create_cacheable_response(body: bytes | str, mimetype: str = "text/html") -> BaseResponse:
    """Return `body`, or the status 304 if the client already has it."""
    response = Response(body, mimetype=mimetype)
    response.add_etag()
    return response.make_conditional(request)


def _handle_error(error: Exception) -> Response:
    """Respond with one line of plain text, which live.js shows to the reader."""
    if isinstance(error, HTTPException):
        return _create_text_response(str(error), error.code or HTTPStatus.BAD_REQUEST)
    status = HTTPStatus.SERVICE_UNAVAILABLE
    if isinstance(error, InputError):
        status = HTTPStatus.CONFLICT if request.method == "POST" else HTTPStatus.NOT_FOUND
    return _create_text_response(format_error(error), status)


def _add_headers(response: Response) -> Response:
    response.headers["Content-Security-Policy"] = CONTENT_SECURITY_POLICY
    response.headers["Cache-Control"] = "private, no-cache"
    return response


class _Views:
    """The request handlers. Their parameters are the variables of their URL rules."""

    def __init__(self, storage: StudyStorage, mlflow_ui: MlflowUi) -> None:
        self._storage, self._mlflow_ui = storage, mlflow_ui
        self._cache = SweepCache(storage)
        self._home_page = HomePage(self._cache)
        self._promotions = PromotionQueue()

    def _load_trial(self, name: str, search: str, number: int) -> TrialHandle:
        sweep = self._cache.load(name)
        result = sweep.searches.get(search)
        if result is None or number >= len(result.records):
            raise InputError(f"the sweep {name} has no trial {search}-{number}")
        return TrialHandle(sweep, result, result.records[number])

    def get_script(self, file_name: str) -> BaseResponse:
        source = get_scripts().get(file_name) or flask.abort(HTTPStatus.NOT_FOUND)
        return _create_cacheable_response(source, "text/javascript")

    def show_home(self) -> BaseResponse:
        return _create_cacheable_response(self._home_page.render())

    def show_sweep(self, name: str) -> Response:
        sweep = self._cache.load(name)
        state = sweep.state
        version = compute_version(sweep, state)
        is_unchanged = version in request.if_none_match
        response = (
            Response(status=HTTPStatus.NOT_MODIFIED)
            if is_unchanged
            else Response(render_sweep_page(sweep, state))
        )
        response.set_etag(version)
        return response

    def show_trial(self, name: str, search: str, number: int) -> BaseResponse:
        trial = self._load_trial(name, search, number)
        html = trial_page.render_trial_page(trial, self._promotions.get_status(trial))
        return _create_cacheable_response(html)

    def show_log(self, name: str, search: str, number: int) -> Response:
        trial = self._load_trial(name, search, number)
        return _create_text_response(trial_page.read_log(trial, sys.maxsize))

    def download_file(self, name: str, search: str, number: int, path: str) -> Response:
        trial = self._load_trial(name, search, number)
        outputs = TrialOutputs(trial)
        file_name = next((item for item in outputs.names if escape_unprintable(item) == path), None)
        if file_name is None:
            raise InputError(f"{trial.name} has no file {path}")
        if (chunks := outputs.read_file(file_name)) is None:
            raise InputError(f"{path} is a symbolic link or a directory. Use `sweep show --save`.")
        # A trial's HTML or SVG file must never be rendered with this origin's privileges.
        headers = {"Content-Disposition": "attachment"}
        return Response(chunks, mimetype="application/octet-stream", headers=headers)

    def open_mlflow(self) -> BaseResponse:
        return flask.redirect(self._mlflow_ui.wait_for_url())

    def open_mlflow_view(self, name: str) -> BaseResponse:
        view_urls = self._mlflow_ui.save_views(self._cache.load(name))
        return flask.redirect(next(iter(view_urls.values())))

    def open_mlflow_run(self, name: str, search: str, number: int) -> BaseResponse:
        return flask.redirect(self._mlflow_ui.find_run_url(self._load_trial(name, search, number)))

    def stop_sweep(self, name: str) -> Response:
        return _create_text_response(stopping.stop_sweep(self._storage, name))

    def stop_trial(self, name: str, search: str, number: int) -> Response:
        return _create_text_response(stopping.stop_trial(self._load_trial(name, search, number)))

    def promote_trial(self, name: str, search: str, number: int) -> Response:
        trial = self._load_trial(name, search, number)
        if not trial_page.is_promotable(trial):
            raise InputError(f"{trial.name} has no model that can be promoted")
        self._promotions.submit(trial, force=request.args.get("force") == "true")
        return _create_text_response("", HTTPStatus.ACCEPTED)


def create_app(storage: StudyStorage, mlflow_ui: MlflowUi) -> flask.Flask:
    """Return the application that serves the sweeps in `storage`, with links to `mlflow_ui`."""
    app, views = flask.Flask(__name__, static_folder=None), _Views(storage, mlflow_ui)
    app.get("/")(views.show_home)
    app.get("/mlflow")(views.open_mlflow)
    app.get("/scripts/<file_name>")(views.get_script)
    app.get(_SWEEP_RULE)(views.show_sweep)
    app.get(f"{_SWEEP_RULE}/mlflow")(views.open_mlflow_view)
    app.post(f"{_SWEEP_RULE}/stop")(views.stop_sweep)
    app.get(_TRIAL_RULE)(views.show_trial)
    app.get(f"{_TRIAL_RULE}/log")(views.show_log)
    app.get(f"{_TRIAL_RULE}/files/<path:path>")(views.download_file)
    app.get(f"{_TRIAL_RULE}/mlflow")(views.open_mlflow_run)
    app.post(f"{_TRIAL_RULE}/stop")(views.stop_trial)
    app.post(f"{_TRIAL_RULE}/promote")(views.promote_trial)
    for error_type in (HTTPException, InputError, SweepFailed):
        app.register_error_handler(error_type, _handle_error)
    app.after_request(_add_headers)
    return app
