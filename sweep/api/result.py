"""The classes that `sweep.search` returns."""

import html
import os
from collections.abc import Iterable
from dataclasses import InitVar, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweep.results.formatting import format_count, format_paths, format_value

if TYPE_CHECKING:
    import pandas

INTERRUPT_MESSAGE = "The search was stopped. The same call resumes it."


def _format_html_row(tag: str, cells: Iterable[Any]) -> str:
    texts = (html.escape(format_value(cell)) for cell in cells)
    elements = "".join(f'<{tag} style="text-align: left">{text}</{tag}>' for text in texts)
    return f"<tr>{elements}</tr>"


def format_html_table(rows: list[dict[str, Any]]) -> str:
    """Format `rows` as a table whose headings are the keys of the first row."""
    header = _format_html_row("th", rows[0]) if rows else ""
    body = "".join(_format_html_row("td", row.values()) for row in rows)
    return f"<table>{header}{body}</table>"


def _format_items(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={format_value(value)}" for name, value in values.items())


def create_trial_frame(rows: list[dict[str, Any]]) -> pandas.DataFrame:
    """Return `rows` as a table. A setting with both 1 and 1.0 as values has the dtype `object`."""
    import pandas  # slow to import, so the sweep starts first

    frame = pandas.DataFrame(rows)
    for column in frame.select_dtypes(float).filter(regex=r"^params\."):
        values = [row.get(column) for row in rows]
        if len({(type(value), value) for value in values}) > len(set(values)):
            frame[column] = pandas.Series(values, dtype=object)
    return frame


def _download_trial(sweep_name: str, number: int, directory: str | os.PathLike[str]) -> Path:
    from sweep.stages.user_models.downloads import download_trial
    from sweep.study.reader import StoredSweep
    from sweep.study.trial_lookup import find_trial

    sweep, path = StoredSweep.open(sweep_name), Path(directory).expanduser()
    download_trial(find_trial(sweep, f"{next(iter(sweep.stages))}-{number}"), path)
    return path


@dataclass(frozen=True)
class BestTrial:
    """The best completed trial that satisfies the constraints, or a trial on the Pareto front.

    Its fields are the keys of `best` in the output of `sweep run --json`.
    """

    number: int
    """The trial's number in its search, starting at 0."""
    params: dict[str, Any]
    """All its settings, fixed and sampled, nested as in the space. `function(**best.params)`
    repeats the trial."""
    metrics: dict[str, float]
    """Its final metrics. With `seeds`, they include statistics such as `loss/mean` and
    `loss/sd`."""
    run_id: str | None
    """The ID of its MLflow run, or None if it has no run."""
    sweep_name: InitVar[str | None] = None

    def __post_init__(self, sweep_name: str | None) -> None:
        vars(self)["_sweep_name"] = sweep_name  # not a field, so that `asdict` matches the JSON

    def download(self, directory: str | os.PathLike[str]) -> Path:
        """Write the trial's files and its final `checkpoint` to a new or empty directory.

        Returns:
            The directory.

        Raises:
            BadInput: The trial has no stored files, or `directory` is not empty.
        """
        return _download_trial(vars(self)["_sweep_name"], self.number, directory)


@dataclass(frozen=True, repr=False, eq=False)
class SearchOutcome:
    """The result of `sweep.search`. It prints as a summary, and renders as a table in notebooks."""

    name: str
    """The sweep's name, for `sweep.trials` and for commands such as `sweep ui NAME`."""
    best: BestTrial
    """The best trial. With several objectives, use `pareto_front`: this is only the trial that is
    best on the first one."""
    trials: pandas.DataFrame
    """One row per trial, with columns such as `state`, `params.rate` and `metrics.loss`."""
    report: Path
    """The path of the HTML report."""
    headline: tuple[str, str, str]
    """The report's three summary sentences: the best trial, its improvement, and the recommended
    next step."""
    trial_counts: str
    """The number of trials in each state, formatted for display."""
    top_trials: list[dict[str, Any]]
    """Up to five of the best trials, as table rows formatted for display."""
    pareto_front: list[BestTrial] = field(default_factory=list)
    """With several objectives, the trials that no other trial beats on all of them. It is empty
    with one objective."""

    def download(self, number: int, directory: str | os.PathLike[str]) -> Path:
        """Do what `BestTrial.download` does for the trial `number`, which may be any trial."""
        return _download_trial(self.name, number, directory)

    def _format_winner_lines(self) -> list[str]:
        if self.pareto_front:
            numbers = [str(trial.number) for trial in self.pareto_front]
            return [
                f"Pareto front: {format_count(len(numbers), 'trial')} ({format_paths(numbers)})"
            ]
        return [
            f"Best: trial {self.best.number}, with {_format_items(self.best.params)}",
            f"Metrics: {_format_items(self.best.metrics)}",
        ]

    def _format_lines(self) -> list[str]:
        return [
            self.trial_counts,
            *self._format_winner_lines(),
            " ".join(self.headline),
            f"Compare the trials with `sweep ui {self.name}`, or in {self.report}",
        ]

    def __repr__(self) -> str:
        return "\n".join(self._format_lines())

    def _repr_html_(self) -> str:
        counts, best, *metrics, summary, links = map(html.escape, self._format_lines())
        heading = "<br>".join([f"<b>{best}</b>", *metrics, counts])
        table = format_html_table(self.top_trials)
        return f"<p>{heading}</p>{table}<p>{summary}<br>{links}</p>"
