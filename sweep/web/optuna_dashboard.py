"""optuna-dashboard as a WSGI application whose writes cannot conflict with the driver's."""

import contextlib
import json
import re
from http import HTTPStatus
from wsgiref.types import WSGIApplication

from werkzeug import Request, Response

from ipd.errors import InputError
from sweep.stopping import stop_trial
from sweep.study.masked_storage import MaskedStorage
from sweep.study.reader import StoredSweep
from sweep.study.storage import StudyStorage
from sweep.study.trial_lookup import TrialHandle

_TELL_PATTERN = re.compile(r"/api/trials/([0-9]+)/tell")
_NOTE_PATTERN = re.compile(r"/api/studies/[0-9/]+/note")


def _find_trial_by_id(storage: StudyStorage, trial_id: int) -> TrialHandle:
    """Return the trial whose Optuna id is `trial_id`, or raise InputError if no sweep has it."""
    for study in storage.optuna.get_all_studies():
        sweep_name, _, search_name = study.study_name.partition("/")
        with contextlib.suppress(KeyError):
            number = storage.optuna.get_trial_number_from_id(trial_id)
            study_id = storage.get_study_id(study.study_name)
            if storage.optuna.get_trial_id_from_study_id_trial_number(study_id, number) == trial_id:
                sweep = StoredSweep.open(sweep_name, storage)
                result = sweep.searches[search_name]
                return TrialHandle(sweep, result, result.records[number])
    raise InputError(f"no sweep has a trial with the Optuna id {trial_id}")


def _apply_write_request(storage: StudyStorage, request: Request) -> None:
    """Stop the trial if `request` is from "Fail Trial", and raise InputError otherwise."""
    match = _TELL_PATTERN.fullmatch(request.path)
    body = request.get_json(silent=True)
    if not (match and isinstance(body, dict) and body.get("state") == "Fail"):
        raise InputError("Only the sweep's driver may change a study. You can stop a trial.")
    stop_trial(_find_trial_by_id(storage, int(match[1])))


def create_optuna_app(storage: StudyStorage) -> WSGIApplication:
    """Return the dashboard, with secrets masked and no writes but notes and trial stops.

    Raises:
        InputError: optuna-dashboard is not installed.
    """
    try:
        import optuna_dashboard
    except ImportError as error:
        raise InputError(
            "optuna-dashboard is not installed. Install this package's `dashboard` extra."
        ) from error

    dashboard = optuna_dashboard.wsgi(MaskedStorage(storage.optuna))

    @Request.application
    def handle_request(request: Request) -> WSGIApplication:
        if request.method in ("GET", "HEAD") or _NOTE_PATTERN.fullmatch(request.path):
            return dashboard
        try:
            _apply_write_request(storage, request)
        except InputError as error:
            body = json.dumps({"reason": str(error)})
            return Response(body, HTTPStatus.CONFLICT, mimetype="application/json")
        return Response(status=HTTPStatus.NO_CONTENT)

    return handle_request
