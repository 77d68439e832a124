"""Custom stages: searches over a user's own function or command."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ipd.config.nested_dict import merge_dicts
from ipd.errors import InputError
from sweep.errors import SweepFailed
from sweep.naming import BUILTIN_MODEL_NAMES, check_name
from sweep.objectives.ambiguous_settings import check_distributions
from sweep.objectives.command.factory import CommandObjectiveFactory
from sweep.objectives.factory import ObjectiveFactory
from sweep.objectives.function.factory import FunctionObjectiveFactory
from sweep.objectives.function.signature import SEED_KEY
from sweep.objectives.inputs.record import InputRecord
from sweep.objectives.repetition import apply_repeat
from sweep.results.formatting import format_paths
from sweep.results.records import SearchResult, TrialRecord
from sweep.spec.code_digest import qualify_digests
from sweep.spec.custom_config import CustomStageConfig
from sweep.spec.model import RETAINED_CHECKPOINT_COUNT, Spec
from sweep.spec.typo_hints import find_typo_hints
from sweep.stages.base import Cost, Stage
from sweep.stages.devices import find_gpu_error_in_subprocess
from sweep.stages.seed_replication import get_seed_search_name, rank_finalists_by_seeds
from sweep.stages.user_models.metadata import RegistrationMetadata, get_model_name, get_summary_name
from sweep.storage.backends import open_store
from sweep.tuning.search_definition import SearchDefinition

if TYPE_CHECKING:
    from sweep.session import SweepSession
    from sweep.stages.user_models.registration import StageRegistration
    from sweep.study.header import SweepHeader
    from sweep.study.reader import StoredSweep
    from sweep.tracking.registry import ModelSubmission


def _is_name_reserved(name: str, spec: Spec) -> bool:
    """Return whether another stage of `spec` may run a search called `name`."""
    stages_with_seeds = (stage for stage, config in spec.custom.items() if config.seeds > 1)
    return (
        name in spec.get_builtin_configs()
        or name in map(get_seed_search_name, stages_with_seeds)
        or (name == "seeds" and spec.train is not None)
        or (name.startswith("illuminant-fold") and spec.illuminant is not None)
    )


def _check_config(stage_path: str, config: CustomStageConfig) -> None:
    config.check(stage_path)
    check_distributions(stage_path, config)
    if not config.create_objective_spec().directions:
        message = f"{stage_path} requires `minimize` or `maximize`, with a metric that it reports."
        raise InputError(" ".join([message, *find_typo_hints(stage_path, config)]))
    if config.register is not None:
        check_name(config.register, f"{stage_path}.register")
        if config.register in BUILTIN_MODEL_NAMES:
            raise InputError(
                f"{stage_path}.register: {config.register} is reserved for a built-in stage"
            )
    if config.seeds > 1:
        for settings in config.iter_probe_settings():
            if type(seed := settings.get(SEED_KEY, 0)) is not int:
                raise InputError(
                    f"{stage_path}.{SEED_KEY}: expected an integer, since seeds is {config.seeds}, "
                    f"got {seed!r}"
                )


def _create_factory(name: str, spec: Spec) -> ObjectiveFactory:
    """Validate the custom stage `name`, without loading its code."""
    stage_path, config = f"custom.{name}", spec.custom[name]
    check_name(name, "a custom stage's name")
    if _is_name_reserved(name, spec):
        raise InputError(f"{stage_path}: another stage of this spec uses that name")
    _check_config(stage_path, config)
    if config.repeat and spec.get_continuations(name):
        raise InputError(
            f"further: the trials of {name} cannot be continued, since it has `repeat`"
        )
    probes = list(config.iter_probe_settings())
    continuations = spec.get_continuations(name).values()
    probes += [merge_dicts(probes[0], overrides) for overrides in continuations]
    if config.is_command:
        return CommandObjectiveFactory(stage_path, config, probes)
    return FunctionObjectiveFactory(stage_path, config, probes)


class CustomStage(Stage):
    """Runs each entry of the spec's `custom` section, in order."""

    SPEC_SECTION = "custom"

    @classmethod
    def is_enabled(cls, spec: Spec) -> bool:
        return bool(spec.custom)

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.factories = {name: _create_factory(name, spec) for name in spec.custom}
        self._registrations: dict[str, StageRegistration] = {}

    def list_warnings(self) -> list[str]:
        # Every setting of a command has a placeholder, so none is a misspelled stage key.
        return [
            hint
            for name, config in self.spec.custom.items()
            for hint in find_typo_hints(f"custom.{name}", config, check_names=not config.is_command)
        ]

    def load_code(self) -> dict[str, str]:
        digests: dict[str, str] = {}
        for name, factory in self.factories.items():
            digests |= qualify_digests(factory.load_code(), name)
        return digests

    def _iter_input_records(self, header: SweepHeader) -> Iterator[tuple[InputRecord, Path]]:
        store = open_store(header.store)
        for name, factory in self.factories.items():
            for search_name in (name, get_seed_search_name(name)):
                record = InputRecord(store, f"{header.prefix}/{search_name}")
                yield record, factory.project_directory

    def find_changed_inputs(self, header: SweepHeader) -> list[str]:
        records = self._iter_input_records(header)
        return sorted(
            {name for record, directory in records for name in record.find_changed(directory)}
        )

    def accept_changed_inputs(self, header: SweepHeader) -> None:
        for record, directory in self._iter_input_records(header):
            record.accept_changes(directory)

    def estimate_costs(self) -> list[Cost]:
        costs = []
        for name, config in self.spec.custom.items():
            trial_count = config.trial_budget if config.has_trial_limit else 0
            runs = f", up to {len(config.list_runs())} runs per trial" if config.repeat else ""
            costs.append(Cost(name, trial_count, None, f"your own code{runs}"))
            if config.seeds > 1:
                trial_count = config.finalists * (config.seeds - 1)
                basis = "the finalists with more seeds"
                costs.append(Cost(get_seed_search_name(name), trial_count, None, basis))
        return costs

    @property
    def _model_names(self) -> dict[str, str]:
        configs = self.spec.custom.items()
        return {name: config.register for name, config in configs if config.register}

    def estimate_model_sizes(self) -> dict[str, int]:
        return dict.fromkeys(self._model_names.values(), 0)

    def prepare(self, sweep: SweepSession) -> None:
        if self._model_names or sweep.header.get_metadata(RegistrationMetadata):
            sweep.save_metadata(RegistrationMetadata(model_names=self._model_names))
        for name, model_name in self._model_names.items():
            from sweep.stages.user_models.registration import StageRegistration

            registration = StageRegistration(sweep, name, model_name, self.spec.promote)
            registration.warn_if_incomparable(
                self.spec.custom[name].create_objective_spec().directions
            )
            sweep.trial_listeners.append(registration.check_first_upload)
            self._registrations[name] = registration

    def _create_search(self, name: str, session: SweepSession) -> SearchDefinition:
        config, factory = self.spec.custom[name], self.factories[name]
        return SearchDefinition(
            name,
            name,
            config,
            config.create_objective_spec(),
            factory.create_objective(session),
            defaults=factory.defaults,
            can_use_gpu=factory.can_use_gpu,
            find_gpu_error=find_gpu_error_in_subprocess if factory.reads_device else None,
            is_resumable=factory.is_resumable,
            verifies_resumption=factory.is_resumable,
            finalist_count=config.finalists if config.seeds > 1 else 1,
            echo_output=not config.is_command,
            final_checkpoint_count=max(RETAINED_CHECKPOINT_COUNT, config.finalists),
            continuations=self.spec.get_continuations(name),
        )

    def run(self, sweep: SweepSession) -> None:
        for name in self.spec.custom:
            self._run_searches(name, sweep)
            if name in self._registrations:
                self._registrations[name].register_best_trial()
            else:
                sweep.remove_stage_summary(get_summary_name(name))

    @classmethod
    def registers_model(cls, header: SweepHeader, stage: str) -> bool:
        return get_model_name(header, stage) is not None

    @classmethod
    def create_submission(
        cls, sweep: StoredSweep, result: SearchResult, record: TrialRecord, run_id: str
    ) -> ModelSubmission:
        from sweep.stages.user_models.submission import create_submission
        from sweep.study.trial_lookup import TrialHandle

        model_name = str(get_model_name(sweep.header, result.stage))
        return create_submission(
            TrialHandle(sweep, result, record), run_id, model_name, "if_better"
        )

    def _run_searches(self, name: str, sweep: SweepSession) -> None:
        config = self.spec.custom[name]
        search = apply_repeat(self._create_search(name, sweep), config)
        result = sweep.run_search(search)
        if changed_paths := InputRecord(sweep.store, result.prefix).find_inconsistent():
            raise SweepFailed(
                f"{format_paths(changed_paths)} changed while {name} ran, so its scores are "
                "not comparable. Run the same command to start a new sweep, or keep these "
                f"trials with --name {sweep.name} --accept-code-change."
            )
        if config.seeds == 1:
            sweep.remove_stage_summary(get_seed_search_name(name))
            return
        if not self.factories[name].takes_seed:
            sweep.log(
                f"{name} takes no {SEED_KEY}, so its finalists are repeated with the same settings."
            )
        rank_finalists_by_seeds(sweep, search, config, result)
