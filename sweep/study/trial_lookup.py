"""Resolution of the trial references that users type, such as `train-3` or `best`."""

import re
from dataclasses import dataclass

from ipd.errors import InputError
from sweep.results.records import SearchResult, TrialRecord
from sweep.study.reader import StoredSweep

_REFERENCE_PATTERN = re.compile(r"(?:(?P<search>\S+)-)?(?P<trial>[0-9]+|best)(?: .*)?")


@dataclass(frozen=True)
class TrialHandle:
    """A trial, with the search and the sweep that it belongs to."""

    sweep: StoredSweep
    result: SearchResult
    record: TrialRecord

    @property
    def name(self) -> str:
        return self.result.format_trial_name(self.record)

    @property
    def prefix(self) -> str:
        return self.result.get_trial_prefix(self.record)


def _find_searches(sweep: StoredSweep, short_name: str | None) -> list[SearchResult]:
    """Return the search named `short_name`, or every main search if it is None."""
    if short_name is None:
        return list(sweep.stages.values())
    # A stage can have several searches with one short name. Prefer the current main search.
    searches = [*sweep.searches.values(), *sweep.stages.values()]
    return [result for result in searches if result.short_name == short_name][-1:]


def _list_matches(sweep: StoredSweep, reference: str) -> list[TrialHandle]:
    match = _REFERENCE_PATTERN.fullmatch(reference.strip())
    if match is None:
        return []
    handles = []
    for result in _find_searches(sweep, match["search"]):
        is_best = match["trial"] == "best"
        records = result.rank_trials() if is_best else result.records[int(match["trial"]) :]
        if records:
            handles.append(TrialHandle(sweep, result, records[0]))
    return handles


def find_trial(sweep: StoredSweep, reference: str) -> TrialHandle:
    """Return the trial of `sweep` that `reference` identifies.

    Args:
        sweep: The sweep to search.
        reference: A trial's name, such as `train-3`, optionally followed by its label; a trial
            number; `best`; or a stage's best trial, such as `train-best`.

    Raises:
        InputError: `reference` matches no trial, or several.
    """
    handles = _list_matches(sweep, reference)
    if len(handles) == 1:
        return handles[0]
    if handles:
        names = (f"{handle.result.short_name}-{handle.record.number}" for handle in handles)
        raise InputError(
            f"the trial reference {reference} is ambiguous in the sweep {sweep.name}: "
            f"use {' or '.join(names)}"
        )
    ranges = ", ".join(
        f"{result.short_name}-0 to {result.short_name}-{len(result.records) - 1}"
        for result in sweep.searches.values()
        if result.records
    )
    raise InputError(f"the sweep {sweep.name} has no trial {reference}. It has {ranges or 'none'}.")
