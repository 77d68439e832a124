"""The description of a search that a stage passes to the platform."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ipd.config.nested_dict import NestedDict
from sweep.results.device_usage import Phase
from sweep.results.objective_spec import ObjectiveSpec
from sweep.spec.stage_config import SearchMethod, SettingsValidator, StageConfig
from sweep.storage.shards import ShardRequest
from sweep.trial import GpuProbe, Objective


@dataclass(frozen=True)
class SearchDefinition:
    """An objective, its search space and budgets, and the options for running its trials."""

    name: str
    """Unique in the sweep. A suffix after `@` distinguishes studies, and run names omit it."""
    stage: str
    config: StageConfig
    objective_spec: ObjectiveSpec
    objective: Objective
    """Must be picklable, because it is sent to the workers."""
    validate: SettingsValidator = lambda settings: None
    """Two trials are duplicates if its results for them have equal reprs and are not None."""
    get_shard_requests: Callable[[NestedDict], list[ShardRequest]] = lambda settings: []
    """Returns the shards that must exist before a trial with these settings starts."""
    defaults: NestedDict = field(default_factory=dict)
    """The objective's values for settings that a trial omits. Used only for display."""
    can_use_gpu: bool = False
    find_gpu_error: GpuProbe | None = None
    """A worker with a GPU calls this first. If it returns an error, `Trial.device` is `cpu`."""
    uses_only_torch: bool = False
    """If True, a GPU that fails `find_gpu_error` is not reserved for the trials."""
    phase: Phase = "training"
    """The device usage phase of the objective's time outside `Trial.timer` blocks."""
    is_resumable: bool = True
    """False if the objective is not known to load its checkpoints. Its trials are then never
    paused, and restart from scratch after a crash."""
    verifies_resumption: bool = False
    """Whether each resumed attempt is verified, as is required for user code."""
    is_main: bool = True
    """Whether the best trial of this search is the result of the stage."""
    is_required: bool = True
    """Whether the sweep fails if this search has no complete, feasible trial."""
    expected_report_count: int | None = None
    """The number of reports that a complete trial makes, if known."""
    run_labels: tuple[str, ...] = ()
    """The name of each run of a trial, if the objective repeats it over seeds or folds."""
    finalist_count: int = 1
    """The number of complete trials to end with. Paused trials are resumed to reach it."""
    method: SearchMethod | None = None
    """The method that `auto` resolved to when the search started, if it is being resumed."""
    echo_output: bool = True
    """Whether the driver prints the trials' output. The trial logs store it in either case."""
    final_checkpoint_count: int = 0
    """The number of best trials that retain their final checkpoint, for continued training."""
    continuations: dict[int, NestedDict] = field(default_factory=dict)
    """The settings overrides for each complete trial to continue training, by trial number."""

    @property
    def best_step_objectives(self) -> ObjectiveSpec | None:
        """`objective_spec` if a trial is scored by its best step, and otherwise None."""
        return self.objective_spec if self.objective_spec.aggregate == "best" else None
