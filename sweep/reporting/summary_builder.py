"""Assembly of a `SweepSummary` from a stored sweep."""

from sweep.reporting.trial_images import build_trial_gallery
from sweep.reporting.trial_logs import load_log_tails
from sweep.results.gallery import Gallery
from sweep.results.ranking import SearchSnapshot
from sweep.results.records import SearchResult
from sweep.results.stage_summary import BestTrialDetails, StageSummary, select_stage_summaries
from sweep.results.sweep_summary import SearchGroup, SweepSummary
from sweep.study.reader import StoredSweep


def get_compared_stages(sweep: StoredSweep) -> dict[str, SearchResult]:
    """Return the stages whose trials are ranked, which excludes the finalists' extra seeds."""
    return {
        stage: result
        for stage, result in sweep.stages.items()
        if sweep.header.get_stage_group(stage) is not None
    }


def _load_stage_summaries(sweep: StoredSweep, state: str) -> dict[str, StageSummary]:
    """Ignore the summaries of an unfinished sweep, which may date from a smaller budget."""
    return sweep.load_stage_summaries() if state == "finished" else {}


def get_scored_split(sweep: StoredSweep, stage: str) -> str:
    """Return the data on which a built-in stage scores its trials, or "" for a custom stage."""
    if sweep.header.is_custom_stage(stage):
        return ""
    return "training" if stage == "illuminant" else "select"


def _group_searches(
    sweep: StoredSweep, state: str, stage_summaries: dict[str, StageSummary]
) -> list[SearchGroup]:
    searches_by_group: dict[str, list[SearchResult]] = {}
    for stage, result in sweep.stages.items():
        if group_name := sweep.header.get_stage_group(stage):
            searches_by_group.setdefault(group_name, []).append(SearchSnapshot.from_result(result))
    groups = []
    for name, searches in searches_by_group.items():
        summaries = select_stage_summaries(stage_summaries, searches[-1].stage)
        details = next(filter(None, (summary.best_trial for summary in summaries)), None)
        comparison = next(filter(None, (summary.comparison for summary in summaries)), None)
        split = get_scored_split(sweep, searches[-1].stage)
        groups.append(SearchGroup(name, searches, details or BestTrialDetails(), comparison, split))
    return groups if state == "finished" else groups[-1:] + groups[:-1]


def build_search_groups(sweep: StoredSweep, state: str) -> list[SearchGroup]:
    """Group the searches in run order. Unless `state` is `finished`, the latest comes first."""
    return _group_searches(sweep, state, _load_stage_summaries(sweep, state))


def build_sweep_summary(
    sweep: StoredSweep, state: str, *, include_logs: bool = True
) -> SweepSummary:
    """Load everything that the HTML report shows of `sweep` in the state `state`."""
    stage_summaries = _load_stage_summaries(sweep, state)
    groups = _group_searches(sweep, state, stage_summaries)
    galleries: list[Gallery] = []
    for group in groups:
        summaries = select_stage_summaries(stage_summaries, group.result.stage)
        galleries += [summary.gallery for summary in summaries if summary.gallery]
        trial_galleries = (build_trial_gallery(sweep.store, result) for result in group.searches)
        galleries += filter(None, trial_galleries)
    compared_searches = [result for group in groups for result in group.searches]
    return SweepSummary(
        name=sweep.name,
        state=state,
        release=sweep.header.release,
        spec=sweep.header.spec,
        search_groups=groups,
        searches=list(sweep.searches.values()),
        sections=[section for summary in stage_summaries.values() for section in summary.sections],
        galleries=galleries,
        has_builtin_stages=any(group.split for group in groups),
        device_usage=sweep.header.device_usage,
        logs=load_log_tails(sweep, compared_searches) if include_logs else {},
    )
