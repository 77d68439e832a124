"""A search's history: its best result as a function of compute time, and its failures."""

import re
from collections import defaultdict
from typing import NamedTuple

from sweep.results.records import SearchResult, TrialRecord

_VARIABLE_TEXT = re.compile(r"""(?<![\w.])/[^\s'"]*/|\b0x[\da-f]+|-?\d[\d.]*(e[+-]?\d+)?""")
"""The directory of an absolute path, which may be a trial's temporary one, or a number."""


class TrialCompletion(NamedTuple):
    """A complete trial and the point in the search at which it finished."""

    record: TrialRecord
    cumulative_s: float
    """The running time of all the search's trials when this trial completed."""


def list_completions(result: SearchResult) -> tuple[list[TrialCompletion], float]:
    """Return the complete trials in order of completion, and the search's total running time.

    The reports that a continued trial inherits are counted only once.
    """
    timeline = []
    for record in result.records:
        parent_number = record.continued_from
        inherited = [] if parent_number is None else result.records[parent_number].reports
        start_time = inherited[-1].time if inherited else 0
        timeline += [(report, record) for report in record.reports if report.time > start_time]
    completions, cumulative_s = [], 0.0
    for report, record in sorted(timeline, key=lambda entry: entry[0].time):
        cumulative_s += report.seconds
        if record.state == "complete" and report is record.reports[-1]:
            completions.append(TrialCompletion(record, cumulative_s))
    return completions, cumulative_s


def select_best_so_far(
    result: SearchResult, completions: list[TrialCompletion]
) -> list[TrialCompletion]:
    """Return the feasible `completions` that improved on every earlier feasible one."""
    best: list[TrialCompletion] = []
    for completion in completions:
        costs = result.compute_costs(completion.record)
        is_better = not best or costs < result.compute_costs(best[-1].record)
        if is_better and result.objective_spec.is_feasible(completion.record.metrics):
            best.append(completion)
    return best


def group_failures(result: SearchResult) -> list[list[TrialRecord]]:
    """Group the unresolved failures by error message, largest group first.

    Messages that differ only in their numbers and directories belong to one group.
    """
    groups = defaultdict(list)
    for record in result.get_unresolved_failures():
        groups[_VARIABLE_TEXT.sub("0", record.error or "")].append(record)
    return sorted(groups.values(), key=len, reverse=True)
