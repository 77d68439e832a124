"""The live page of a trial: its curves, log, settings, images and files."""

import re
from collections import Counter
from collections.abc import Iterator
from urllib.parse import quote

from dashboards.live_pages import ActionButton, Link, Toolbar, render_live_page
from dashboards.page_model import Block, Cell, ImageViewer, Page, ViewerSample
from ipd.errors import InputError
from sweep.errors import SweepFailed, format_error
from sweep.naming import escape_unprintable
from sweep.redaction import redact_text
from sweep.reporting import charts, sections
from sweep.reporting.trial_images import MAX_IMAGES, load_thumbnail
from sweep.reporting.trial_logs import may_have_unmasked_secrets, read_log_tail
from sweep.reporting.trial_outputs import TrialOutputs
from sweep.reporting.trial_table import create_table
from sweep.results.formatting import format_duration, format_scores, format_state
from sweep.stages.promotion import can_promote
from sweep.study.trial_lookup import TrialHandle, find_trial
from sweep.web.home_page import HOME_LINK
from sweep.web.promotions import PromotionStatus
from sweep.web.urls import get_sweep_path, get_trial_path

MAX_CHARTS, MAX_FILE_ROWS = 12, 5000
MAX_LOG_LENGTH = 2**16
_ANSI_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


def strip_terminal_controls(text: str) -> str:
    """Remove colour codes, and the updates of a progress bar that a later one has overwritten."""
    lines = _ANSI_SEQUENCE.sub("", text).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def _describe_trial(trial: TrialHandle, is_sweep_running: bool) -> Iterator[str]:
    result, record = trial.result, trial.record
    state = format_state(record.state, is_sweep_running=is_sweep_running).capitalize()
    if record.reports:
        state += f" at step {record.reports[-1].step}, after {format_duration(record.seconds)}"
    has_scores = result.objective_spec.directions.keys() <= record.metrics.keys()
    yield f"{state}: {format_scores(result, record)}." if has_scores else f"{state}."
    if record.error:
        yield f"Cause: {record.error}"
    if record.rerun_of is not None:
        yield f"This is a rerun of {result.format_trial_name(result.records[record.rerun_of])}."


def _build_study_blocks(trial: TrialHandle) -> Iterator[Block]:
    result, record = trial.result, trial.record
    point_counts = Counter(name for report in record.reports for name in report.metrics)
    names = dict.fromkeys([*result.objective_spec.directions, *point_counts])
    if curve_names := [name for name in names if point_counts[name] > 1]:
        curves = [charts.build_metric_chart(record, name) for name in curve_names[:MAX_CHARTS]]
        is_truncated = len(curve_names) > MAX_CHARTS
        text = f"MLflow has the curves of all {len(curve_names)} metrics." if is_truncated else ""
        yield Block("progress", "Curves", text, charts=curves)
    yield sections.build_settings_block(trial.name, result.resolve_settings(record), result)
    if metrics := record.metrics:
        table = create_table(["metric", "value"], metrics.items())
        yield Block("progress", "Latest metrics", table=table)


def _build_store_blocks(trial: TrialHandle) -> Iterator[Block]:
    samples = [
        ViewerSample(key, "", [layers], [""])
        for key in list(trial.record.images)[:MAX_IMAGES]
        if (layers := load_thumbnail(trial.sweep.store, trial.result, trial.record, key))
    ]
    if samples:
        yield Block("pictures", "Images", viewer=ImageViewer([trial.name], ["image"], samples))
    if names := list(map(escape_unprintable, TrialOutputs(trial).names)):
        rows = [[Cell(name, link=quote(name))] for name in names[:MAX_FILE_ROWS]]
        command = f"sweep show {trial.sweep.name}/{trial.name.split()[0]} --save DIR"
        text = f"`{command}` downloads all of them."
        yield Block("trials", "Files", text, table=create_table(["file"], rows))


def read_log(trial: TrialHandle, max_length: int) -> str:
    """Return the last `max_length` characters of the trial's output and traceback."""
    if may_have_unmasked_secrets(trial.sweep.header):
        return "This log is from an early release, and may have secrets. `sweep log` prints it."
    has_failed = trial.record.state == "failed"
    store = trial.sweep.store
    text = read_log_tail(store, trial.prefix, has_failed=has_failed, max_length=max_length)
    return strip_terminal_controls(text)


def is_promotable(trial: TrialHandle) -> bool:
    """Return whether `sweep promote` accepts `trial`, and can identify it by its name."""
    sweep, result = trial.sweep, trial.result
    if trial.record.state != "complete" or not can_promote(sweep.header, result.stage):
        return False
    try:
        return find_trial(sweep, trial.name).result is result
    except InputError:  # A later search has the same name, and fewer trials.
        return False


def _build_toolbar(
    trial: TrialHandle, is_sweep_running: bool, promotion: PromotionStatus | None
) -> Toolbar:
    sweep, record, path = trial.sweep, trial.record, get_trial_path(trial)
    buttons, notice = [], promotion.message if promotion else ""
    stop_requests = sweep.storage.load_trial_stop_requests(sweep.name).get(trial.result.name, {})
    if not record.has_ended and record.number in stop_requests:
        notice = "A request to stop this trial is waiting for the sweep's driver."
    elif record.state == "running" or (record.state == "paused" and is_sweep_running):
        question = f"Stop {trial.name}? It cannot be resumed, and will not be rerun."
        buttons.append(ActionButton("Stop trial", f"{path}/stop", question, is_destructive=True))
    if promotion and promotion.is_rejected:
        question = f"Make the model of {trial.name} the champion, although it was not promoted?"
        url = f"{path}/promote?force=true"
        buttons.append(ActionButton("Promote anyway", url, question, is_destructive=True))
    elif is_promotable(trial) and not (promotion and promotion.is_running):
        question = f"Register the model of {trial.name}, and promote it if it beats the champion?"
        buttons.append(ActionButton("Promote", f"{path}/promote", question))
    breadcrumbs = [HOME_LINK, Link(sweep.name, get_sweep_path(sweep.name)), Link(trial.name, path)]
    return Toolbar(breadcrumbs, [Link("MLflow", f"{path}/mlflow")], buttons, notice)


def render_trial_page(trial: TrialHandle, promotion: PromotionStatus | None) -> bytes:
    """Render the page of `trial`, with the status of its latest `promotion` if it has had one."""
    header, path = trial.sweep.header, get_trial_path(trial)
    is_sweep_running = trial.sweep.state == "running"
    blocks, log_url = list(_build_study_blocks(trial)), ""
    try:
        blocks += _build_store_blocks(trial)
        log = read_log(trial, MAX_LOG_LENGTH)
        log_url = f"{path}/log" if log else ""
    except (InputError, SweepFailed) as error:
        log = f"The sweep's store cannot be read from this machine: {format_error(error)}"
    page = Page(
        title=trial.name,
        state=trial.record.state,
        release=header.release,
        summary=tuple(_describe_trial(trial, is_sweep_running)),
        summary_style="" if trial.record.error else "untested",
        blocks=blocks,
        spec={},
        has_image_terms=False,
    )
    return render_live_page(
        "trial",
        page,
        _build_toolbar(trial, is_sweep_running, promotion),
        f"{path}/files/",
        log=log or f"The store {redact_text(header.store)} has no output of this trial.",
        log_url=log_url,
    )
