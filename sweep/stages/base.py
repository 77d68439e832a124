"""The interface between the pipeline and a stage."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from ipd.config.nested_dict import NestedDict
from ipd.errors import InputError
from sweep.results.records import SearchResult, TrialRecord
from sweep.spec.model import Spec
from sweep.spec.stage_config import StageConfig

if TYPE_CHECKING:
    from sweep.session import SweepSession
    from sweep.study.header import SweepHeader
    from sweep.study.reader import StoredSweep
    from sweep.tracking.registry import ModelSubmission

SUMMARY_SPEC_KEYS = ("promote", "score_test")
"""The top-level spec keys that affect stage summaries but not trials."""
StoredHeaders = Callable[[], Iterable["SweepHeader"]]
"""Returns the headers of the sweeps that this one resumes if their data matches, newest first."""


@dataclass(frozen=True)
class Cost:
    """One row of the `--dry-run` plan. The field names are public JSON keys."""

    search: str
    trials: int
    core_seconds: float | None
    """The approximate single-core time of all trials without pruning, or None if not estimated."""
    basis: str
    """A description of the workload."""


def check_single_gpu(stage: str, config: StageConfig) -> None:
    """Raise InputError if `config` requests more than one GPU per trial."""
    if config.gpus != "auto" and config.gpus > 1:
        raise InputError(
            f"{stage}.gpus: expected at most 1, got {config.gpus:g}. "
            "Only a custom stage can use several GPUs."
        )


class Stage(ABC):
    """A part of the pipeline that validates its spec sections and runs their searches.

    A subclass's module must import quickly, so that an invalid spec is rejected before torch, Ray
    or MLflow is loaded.
    """

    SPEC_SECTION: ClassVar[str]
    """The main spec section that enables the stage."""
    PROMOTABLE_STAGES: ClassVar[tuple[str, ...]] = ()
    """The values of `SearchDefinition.stage` whose trials `create_submission` accepts."""
    SETTINGS_TYPES: ClassVar[dict[str, type]] = {}
    """The settings dataclass of each of the stage's spec sections, for the JSON Schema."""
    STAGE_GROUPS: ClassVar[dict[str, str | None]] = {}
    """The group under which each `SearchDefinition.stage` is summarised, if not under its name.
    None excludes it from the summary."""

    def __init__(self, spec: Spec) -> None:
        """Validate the stage's sections of `spec`, without loading code or data."""
        self.spec = spec

    @classmethod
    @abstractmethod
    def is_enabled(cls, spec: Spec) -> bool:
        """Return True if `spec` has a section for this stage."""

    @classmethod
    def check_unused_keys(cls, spec: Spec) -> list[str]:
        """Return warnings about top-level keys that only a disabled section would use.

        It is called even if the stage is not enabled, and may raise InputError instead.
        """
        return []

    def list_warnings(self) -> list[str]:
        """Return warnings about settings that are valid but probably unintended."""
        return []

    def list_source_sweeps(self) -> list[str]:
        """Return the names of the other sweeps that the stage reads whenever it runs."""
        return []

    def load_code(self) -> dict[str, str]:
        """Load the user's code, and return its files' digests for the sweep's identity."""
        return {}

    def load_data(self, stored_headers: StoredHeaders) -> dict[str, str]:
        """Load and validate the stage's data.

        Args:
            stored_headers: Lists the sweeps that this one may resume. A mutable reference, such as
                a registry alias, must resolve to what such a sweep has stored.

        Returns:
            The digest of each dataset, for the sweep's identity.
        """
        return {}

    def find_changed_inputs(self, header: SweepHeader) -> list[str]:
        """Return the local files that have changed since the stored sweep's trials read them."""
        return []

    def accept_changed_inputs(self, header: SweepHeader) -> None:  # noqa: B027
        """Record the current files as the reference for `find_changed_inputs`."""

    def check_continuation(self, stage: str, settings: NestedDict, changes: NestedDict) -> None:  # noqa: B027
        """Raise InputError if a trial of `stage` with `settings` cannot continue with `changes`."""

    @abstractmethod
    def estimate_costs(self) -> list[Cost]:
        """Return the stage's rows of the `--dry-run` plan. It is called after `load_data`."""

    def estimate_model_sizes(self) -> dict[str, int]:
        """Return the models that the stage will register, with their largest file's size in bytes.

        The size is 0 if it is small or unknown. It is called after `load_data`.
        """
        return {}

    def prepare(self, sweep: SweepSession) -> None:  # noqa: B027
        """Check the cluster's resources and upload the data, before any stage runs."""

    @abstractmethod
    def run(self, sweep: SweepSession) -> None:
        """Run the stage with `sweep.run_search` and `sweep.save_stage_summary`.

        A resumed sweep calls it again from the beginning, so it must be idempotent.
        """

    @classmethod
    def registers_model(cls, header: SweepHeader, stage: str) -> bool:
        """Return whether `create_submission` accepts the trials of a stored sweep's `stage`."""
        return stage in cls.PROMOTABLE_STAGES and not header.is_custom_stage(stage)

    @classmethod
    def create_submission(
        cls, sweep: StoredSweep, result: SearchResult, record: TrialRecord, run_id: str
    ) -> ModelSubmission:
        """Return the registry submission of a complete trial's model, for `sweep promote`."""
        raise NotImplementedError
