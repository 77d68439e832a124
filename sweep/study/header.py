"""The sweep header: everything that is stored about a sweep except its trials."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from sweep.results.device_usage import DeviceUsage, PhaseSeconds
from sweep.results.objective_spec import Aggregate, ObjectiveSpec
from sweep.spec.identity import SweepIdentity
from sweep.spec.stage_config import SearchMethod

FORMAT_VERSION = 3


def _create_alias_config(**stored_keys: str) -> ConfigDict:
    """Return a model config that stores each given field under a different JSON key."""
    return ConfigDict(
        alias_generator=lambda field_name: stored_keys.get(field_name, field_name),
        validate_by_name=True,
        serialize_by_alias=True,
    )


class StageMetadata(BaseModel):
    """Data that a stage stores in the header, under `KEY`, for later runs and commands."""

    KEY: ClassVar[str]


class SearchHeader(BaseModel):
    """The stored description of one search. `SearchResult` documents the shared fields."""

    model_config = _create_alias_config(
        directions="signs", constraints="limits", reports_per_trial="reports"
    )

    stage: str
    directions: list[tuple[str, int]]
    constraints: dict[str, dict[str, float]]
    budget: int
    resources: dict[str, float]
    minutes: float | None = None
    reports_per_trial: int | None = None
    finalists: list[int] = []
    finalist_metrics: dict[int, dict[str, float]] = {}
    total_reports: int | None = None
    method: SearchMethod = "tpe"
    defaults: dict[str, Any] = {}
    covers_space: bool = False
    aggregate: Aggregate = "last"
    target: float | None = None
    conditions: list[str] = []
    run_labels: list[str] = []

    @property
    def objective_spec(self) -> ObjectiveSpec:
        return ObjectiveSpec(dict(self.directions), self.constraints, self.aggregate)


class SweepHeader(BaseModel):
    """The stored description of a sweep. Read it with `migrations.parse_header`."""

    model_config = _create_alias_config(
        prefix="folder",
        start_time="started",
        stage_summary_keys="conclusions",
        metadata="notes",
        uses_legacy_defaults="before_auto",
    )

    version: int = FORMAT_VERSION
    identity: SweepIdentity
    store: str
    """The URL of the object store."""
    prefix: str
    """The store prefix of the sweep's files."""
    spec: dict[str, Any]
    """The spec of the latest run, with its secrets masked."""
    release: str
    start_time: float
    """The Unix time at which the latest run started."""
    state: str = "running"
    searches: dict[str, SearchHeader] = {}
    stages: dict[str, str] = {}
    """The name of each stage's main search, whose best trial is the stage's result."""
    stage_summary_keys: dict[str, str] = {}
    """The store key of each stage summary, by name."""
    metadata: dict[str, dict[str, Any]] = {}
    """Serialised `StageMetadata`, by its `KEY`."""
    device_seconds: dict[str, dict[str, PhaseSeconds]] = {}
    """Device time by `GPU` or `CPU`, then by search, summed over all runs of the sweep."""
    source_sweeps: list[str] = []
    """The names of the sweeps that this sweep reads on every run."""
    stage_groups: dict[str, str | None] = {}
    """The values that `get_stage_group` returns in place of a built-in stage's name."""
    uses_legacy_defaults: bool = False
    """Whether the sweep was created in format 1 or 2, whose defaults were TPE and halving."""

    @property
    def device_usage(self) -> DeviceUsage | None:
        return DeviceUsage.from_header(self.device_seconds)

    def get_search_method(self, stage: str) -> SearchMethod | None:
        """Return the method that `auto` resolved to in `stage`, or None if it has not started."""
        methods = (search.method for search in self.searches.values() if search.stage == stage)
        return "tpe" if self.uses_legacy_defaults else next(methods, None)

    def get_stage_group(self, stage: str) -> str | None:
        """Return the name under which the results of `stage` are summarised.

        Stages that tune the same model share a name. The result is None for a stage whose trials
        only replicate those of another stage, and so are not ranked against each other.
        """
        return stage if self.is_custom_stage(stage) else self.stage_groups.get(stage, stage)

    def to_stored_identity(self, identity: SweepIdentity) -> SweepIdentity:
        """Convert `identity` to the format that this sweep's identity was stored in."""
        return identity.omit_legacy_defaults() if self.uses_legacy_defaults else identity

    def get_metadata[M: StageMetadata](self, metadata_type: type[M]) -> M | None:
        """Return the stored instance of `metadata_type`, or None if there is none."""
        fields = self.metadata.get(metadata_type.KEY)
        return None if fields is None else metadata_type.model_validate(fields)

    def is_custom_stage(self, stage: str) -> bool:
        """Return whether `stage` is user-defined. It may have an unused built-in stage's name."""
        return stage in self.spec.get("custom", {})
