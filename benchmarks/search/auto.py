"""The default search in a `Simulation`: the real `TrialRunner`, without storage or Ray."""

from sweep.execution.messages import TrialReported, TrialResumed, TrialReturned
from sweep.execution.runner import TrialRunner
from sweep.results.records import ReportRecord
from sweep.spec.stage_config import StageConfig
from sweep.tuning.search_definition import SearchDefinition


class _NullObject:
    """A null study, store and observer: every method accepts anything and stores nothing."""

    def __getattr__(self, name):
        return lambda *arguments: 0 if name.endswith("seconds") else {}


def run_auto(simulation, seed):
    """Run as for a user's function: the length is unknown, and resumption is verified."""
    slots, _, has_checkpoints = simulation.conditions
    config = StageConfig(
        minimize="loss", total_reports=simulation.total_steps, **simulation.task.space
    )
    search = SearchDefinition(
        "f", "f", config, config.create_objective_spec(), objective=None, verifies_resumption=True
    )
    runner = TrialRunner(search, _NullObject(), _NullObject(), "", _NullObject(), seed=seed)
    trials = {}
    while runner.has_work:
        runner.enqueue_trials(slots)
        while assignment := runner.assign_next_trial(slots):
            number = assignment.number
            if number not in trials:
                trials[number] = simulation.start_trial(assignment.settings)
            elif assignment.may_resume:
                reports = runner.result.records[number].reports
                runner.on_message(number, TrialResumed(tuple(reports)))
            else:
                trials[number].restart()
        for number in list(runner.active_trials):
            trial = trials[number]
            is_complete = simulation.advance_trial(trial)
            report = ReportRecord(trial.step, trial.step, 0, 0, {"loss": trial.loss})
            if runner.on_message(number, TrialReported((report,), has_checkpoints)) and is_complete:
                runner.on_message(number, TrialReturned(()))
