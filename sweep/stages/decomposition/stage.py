"""The stage that validates and runs a spec's `train` and `refine` sections.

Modules that load torch are imported inside methods, so that an invalid spec is rejected quickly.
"""

from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from ipd.config.nested_dict import NestedDict, flatten_dict, merge_dicts
from ipd.errors import InputError
from ipd.inference.settings import Inference
from ipd.training.settings import Recipe
from ipd.usercode.plugins import Plugins
from sweep.redaction import mask_secrets
from sweep.results.records import SearchResult, TrialRecord
from sweep.spec.code_digest import compute_code_digests
from sweep.spec.model import BUNDLED_DATASETS, Spec, TrainStageConfig
from sweep.spec.stage_config import StageConfig
from sweep.stages.base import Cost, Stage, StoredHeaders, check_single_gpu
from sweep.stages.decomposition.settings import REPORTED_METRICS, Refinement

if TYPE_CHECKING:
    from sweep.session import SweepSession
    from sweep.study.reader import StoredSweep
    from sweep.tracking.registry import ModelSubmission

CONTINUATION_SETTINGS = ("images", "optimiser.rate", "optimiser.decay")
"""The settings that may change when training continues from a checkpoint."""
_SECTIONS_BY_DATA_KEY = {
    **dict.fromkeys(("photos", "renders", "textures", "furniture", "skies"), ("train",)),
    **dict.fromkeys(("benchmark", "metric", "stacks"), ("train", "refine")),
}
"""The spec sections that use each top-level data key."""


def _check_train_config(train: TrainStageConfig, has_refine: bool) -> None:
    train.check("train", Recipe.from_dict, ("loss", *REPORTED_METRICS))
    try:
        Inference.from_dict(train.scoring)
    except ValueError as error:
        raise InputError(f"train.scoring.{error}") from error
    if train.seeds > 1 and not has_refine:
        raise InputError(
            f"train.seeds is {train.seeds}, but there is no refine section to use the extra seeds"
        )
    if train.compare_baselines and len(train.baselines) < 2:
        raise InputError(
            f"train.compare_baselines needs at least 2 baselines, got {len(train.baselines)}"
        )


def _check_total_budget(train: TrainStageConfig, recipes: list[Recipe]) -> None:
    """Raise InputError if a total budget is too small for one complete trial."""
    max_images = max(recipe.images for recipe in recipes)
    if (train.total_images or max_images) < max_images:
        raise InputError(
            f"train.total_images: expected at least train.images ({max_images:,}), "
            f"got {train.total_images:,}"
        )
    if (train.total_reports or train.reports) < train.reports:
        raise InputError(
            f"train.total_reports: expected at least train.reports ({train.reports}), "
            f"got {train.total_reports}"
        )


class DecompositionStage(Stage):
    """Trains decomposers, searches their inference settings and registers the best one."""

    SPEC_SECTION = "train"
    PROMOTABLE_STAGES = ("train", "seeds", "refine")
    SETTINGS_TYPES: ClassVar = {"train": Recipe, "refine": Refinement}
    STAGE_GROUPS: ClassVar = {"train": "the decomposer", "refine": "the decomposer", "seeds": None}

    @classmethod
    def is_enabled(cls, spec: Spec) -> bool:
        return bool(spec.train or spec.refine)

    @classmethod
    def check_unused_keys(cls, spec: Spec) -> list[str]:
        """Warn about unused data if the user disabled `train`. Reject it if there never was one."""
        warnings = []
        for key, sections in _SECTIONS_BY_DATA_KEY.items():
            is_set = getattr(spec, key) not in (None, *BUNDLED_DATASETS.get(key, ())[:1])
            if is_set and not any(getattr(spec, section) for section in sections):
                message = f"{key} is set, but is used only by {' and '.join(sections)}."
                if "train" not in spec.model_fields_set:
                    raise InputError(f"{message} Remove it, or run a spec that has `train`.")
                warnings.append(message)
        return warnings

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        train, refine = spec.train, spec.refine
        is_rescoring = refine is not None and refine.finalists_from is not None
        if is_rescoring == (train is not None):
            raise InputError(
                "refine needs either a train section or refine.finalists_from, not both"
            )
        sections = {"train": train, "refine": refine}
        self._configs: dict[str, StageConfig] = {
            name: config for name, config in sections.items() if config
        }
        for name, config in self._configs.items():
            check_single_gpu(name, config)
        self.plugins = Plugins()
        self.recipes: list[Recipe] = []
        if train:
            _check_train_config(train, has_refine=refine is not None)
            self.recipes = [Recipe.from_dict(settings) for settings in train.iter_probe_settings()]
            _check_total_budget(train, self.recipes)
        self._check_plugin_arguments()
        if refine:
            refine.check("refine", self._check_weights_are_tracked, REPORTED_METRICS)

    def _check_plugin_arguments(self) -> None:
        for recipe in self.recipes:
            for component in (recipe.network, recipe.loss, recipe.paradigm):
                if mask_secrets(component.arguments) != component.arguments:
                    raise InputError(
                        f"train: the arguments of {component.custom} contain a secret, which would "
                        "be saved in every model file. Read it from an environment variable."
                    )

    def _check_weights_are_tracked(self, settings: NestedDict) -> None:
        weights = Refinement.from_dict(settings).weights
        for recipe in self.recipes:
            tracked = recipe.averaging.list_weight_names()
            if weights not in tracked:
                raise InputError(
                    f"weights is {weights}, but train.averaging tracks only {', '.join(tracked)}"
                )

    def list_source_sweeps(self) -> list[str]:
        refine = self.spec.refine
        return [refine.finalists_from] if refine and refine.finalists_from else []

    def load_code(self) -> dict[str, str]:
        entries = {
            component.custom
            for recipe in self.recipes
            for component in (recipe.network, recipe.loss, recipe.paradigm)
            if component.custom
        }
        code_directory = Path(self.spec.code)
        try:
            bundles = [self.plugins.get_bundle(entry, code_directory) for entry in sorted(entries)]
        except InputError as error:
            raise InputError(f"train: {error}") from error
        return {
            f"{module} in the stage train": digest  # a stored key of the sweep's identity
            for bundle in bundles
            for module, digest in compute_code_digests(bundle).items()
        }

    def check_continuation(self, stage: str, settings: NestedDict, changes: NestedDict) -> None:
        if stage != "train" or not self.spec.train:
            return
        if invalid_keys := sorted(flatten_dict(changes).keys() - CONTINUATION_SETTINGS):
            raise InputError(
                f"further: a train trial can change only {', '.join(CONTINUATION_SETTINGS)}; "
                f"got {', '.join(invalid_keys)}"
            )
        original = Recipe.from_dict(settings)
        continued = Recipe.from_dict(merge_dicts(settings, changes))
        if continued.step_count <= original.step_count:
            raise InputError(
                f"further: images is the new total, and must be above {original.images} by at "
                f"least one batch; got {continued.images}"
            )

    def load_data(self, stored_headers: StoredHeaders) -> dict[str, str]:
        from sweep.stages.decomposition.inputs import DecomposerInputs

        self.inputs = DecomposerInputs(self.spec, stored_headers, self.plugins)
        for name, config in self._configs.items():
            config.check(name, stage_metric=self.inputs.objective)
        return self.inputs.get_digests()

    def estimate_costs(self) -> list[Cost]:
        from sweep.stages.decomposition.cost_estimate import estimate_costs

        return estimate_costs(self.spec, self.inputs)

    def estimate_model_sizes(self) -> dict[str, int]:
        from sweep.stages.decomposition.promotion import MODEL_NAME, estimate_model_bytes

        return {MODEL_NAME: estimate_model_bytes(self.inputs.recipes, self.plugins)}

    def prepare(self, sweep: SweepSession) -> None:
        self.inputs.check_cluster(sweep)
        self.data = self.inputs.upload(sweep)

    def run(self, sweep: SweepSession) -> None:
        from sweep.stages.decomposition.searches import run_searches

        run_searches(sweep, self.spec, self.inputs, self.data)

    @classmethod
    def create_submission(
        cls, sweep: StoredSweep, result: SearchResult, record: TrialRecord, run_id: str
    ) -> ModelSubmission:
        from sweep.stages.decomposition.promotion import create_trial_submission

        return create_trial_submission(sweep, result, record, run_id)
