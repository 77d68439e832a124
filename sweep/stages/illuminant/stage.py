"""The illuminant stage's entry point. Heavy modules are imported late, as `Stage` requires."""

from typing import TYPE_CHECKING, ClassVar

from ipd.errors import InputError
from sweep.results.records import SearchResult, TrialRecord
from sweep.stages.base import Cost, Stage, StoredHeaders
from sweep.stages.illuminant.settings import STAGE, IlluminantSettings, read_setup

if TYPE_CHECKING:
    from sweep.session import SweepSession
    from sweep.spec.model import Spec
    from sweep.study.reader import StoredSweep
    from sweep.tracking.registry import ModelSubmission


class IlluminantStage(Stage):
    """Runs one search per outer fold and one on all scenes, then submits the best prior."""

    SPEC_SECTION = STAGE
    PROMOTABLE_STAGES = (STAGE,)
    SETTINGS_TYPES: ClassVar = {STAGE: IlluminantSettings}

    @classmethod
    def is_enabled(cls, spec: Spec) -> bool:
        return spec.illuminant is not None or spec.scenes is not None

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        if spec.illuminant is None:
            raise InputError(
                f"scenes is set to {spec.scenes}, but the spec has no illuminant section. "
                "Add one, or run the preset `illuminant`."
            )
        self.config, self.setup = spec.illuminant, read_setup(spec.illuminant)

    def load_data(self, stored: StoredHeaders) -> dict[str, str]:
        from sweep.stages.illuminant.inputs import IlluminantInputs

        self.inputs = IlluminantInputs(self.spec.scenes, self.config, self.setup)
        return self.inputs.compute_digests()

    def estimate_costs(self) -> list[Cost]:
        return self.inputs.estimate_costs()

    def estimate_model_sizes(self) -> dict[str, int]:
        from ipd.illuminant.scenes import IlluminantScenes
        from sweep.stages.illuminant.promotion import MODEL_NAMES

        data = self.inputs.data
        return {MODEL_NAMES[data.kind]: 0} if isinstance(data, IlluminantScenes) else {}

    def run(self, sweep: SweepSession) -> None:
        from threadpoolctl import threadpool_limits

        from sweep.stages.illuminant.searches import run_stage

        with threadpool_limits(1):  # The cores are reserved for the trials.
            run_stage(sweep, self.inputs, self.spec.promote)

    @classmethod
    def create_submission(
        cls, sweep: StoredSweep, result: SearchResult, record: TrialRecord, run_id: str
    ) -> ModelSubmission:
        from sweep.stages.illuminant.promotion import create_trial_submission

        return create_trial_submission(sweep, result, record, run_id)
