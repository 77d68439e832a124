"""The main loops of `sweep ui`. They serve on loopback until they are interrupted."""

import contextlib
import logging
import os
import sys
import threading
import webbrowser
from collections.abc import Iterator
from wsgiref.types import WSGIApplication

from werkzeug.serving import WSGIRequestHandler, make_server

from ipd.errors import InputError
from sweep.errors import SweepFailed, format_error
from sweep.execution.processes import install_sigterm_handler
from sweep.reporting.ui_servers import HOST, MlflowUi, choose_port
from sweep.study.reader import StoredSweep, require_header
from sweep.study.storage import StudyStorage
from sweep.web.access import TOKEN_PARAMETER, AccessGuard
from sweep.web.app import create_app
from sweep.web.optuna_dashboard import create_optuna_app
from sweep.web.urls import get_sweep_path

logger = logging.getLogger(__name__)

RETRY_TIMEOUT_S = 5
"""A page reports an unavailable service after this time, and its next poll tries again."""


class _SilentRequestHandler(WSGIRequestHandler):
    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        pass


@contextlib.contextmanager
def _serve_in_background(
    app: WSGIApplication, port: int, paths: dict[str, str], open_browser: bool
) -> Iterator[None]:
    """Serve `app` behind an `AccessGuard` until the block ends or is interrupted.

    The URL of each of `paths` is printed, and the first is opened if `open_browser` is set.
    """
    install_sigterm_handler()
    guard = AccessGuard(app, port)
    server = make_server(HOST, port, guard, threaded=True, request_handler=_SilentRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True, name="server").start()
    urls = {name: f"http://{HOST}:{port}{path}?{TOKEN_PARAMETER}=" for name, path in paths.items()}
    try:
        for name, url in urls.items():
            # `sys.stdout` redacts tokens.
            print(f"{name}: {url}{guard.token}", file=sys.__stdout__, flush=True)
        if open_browser:
            webbrowser.open(next(iter(urls.values())) + guard.create_single_use_token())
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        server.shutdown()


def _wait_for_interrupt() -> None:
    print("Press Ctrl-C to stop the server.", flush=True)
    threading.Event().wait()


def _print_mlflow_urls(mlflow_ui: MlflowUi, storage: StudyStorage, name: str | None) -> None:
    try:
        sweep = StoredSweep.open(name, storage) if name else None
        urls = mlflow_ui.save_views(sweep) if sweep else {"MLflow": mlflow_ui.wait_for_url()}
    except (InputError, SweepFailed) as error:
        logger.warning("MLflow's views are unavailable: %s", format_error(error))
        return
    for view_name, url in urls.items():
        print(f"{view_name}: {url}", flush=True)


def serve_live_pages(
    name: str | None, port: int | None, mlflow_port: int | None, open_browser: bool
) -> None:
    """Serve the live pages and MLflow's UI.

    Args:
        name: The sweep whose page comes first. The default is the most recent one, if any.
        port: The port of the live pages. The default is a free one.
        mlflow_port: The port of MLflow, unless the tracking URI is a server. Default: a free one.
        open_browser: Whether to open the first page.

    Raises:
        InputError: There is no sweep `name`, or a port is in use.
    """
    storage = StudyStorage()
    if name:
        require_header(storage, name)
    name = name or next(reversed(storage.list_sweep_names()), None)
    mlflow_ui = MlflowUi(mlflow_port, reserved_port=port)
    port = choose_port(port, "--live-port", reserved_port=mlflow_ui.local_port)
    app = create_app(storage, mlflow_ui)  # Its promotions use the environment as it is now.
    os.environ.setdefault("SWEEP_PATIENCE_S", str(RETRY_TIMEOUT_S))
    paths = ({f"Sweep {name}": get_sweep_path(name)} if name else {}) | {"All sweeps": "/"}
    with contextlib.closing(mlflow_ui), _serve_in_background(app, port, paths, open_browser):
        mlflow_ui.start(storage)
        _print_mlflow_urls(mlflow_ui, storage, name)
        _wait_for_interrupt()


def serve_optuna_dashboard(sweep: StoredSweep, port: int | None, open_browser: bool) -> None:
    """Serve optuna-dashboard, starting with the studies of `sweep`.

    Raises:
        InputError: optuna-dashboard is not installed, or `port` is in use.
    """
    app, port = create_optuna_app(sweep.storage), choose_port(port)
    paths = {
        search: f"/dashboard/studies/{sweep.storage.get_study_id(f'{sweep.name}/{search}')}"
        for search in sweep.searches
    }
    with _serve_in_background(app, port, paths or {"Optuna": "/dashboard"}, open_browser):
        _wait_for_interrupt()
