"""The top level of a spec, and the keys of the `train` and `refine` stages."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator
from pydantic_core import PydanticCustomError

from ipd.config.nested_dict import NestedDict
from sweep.spec.custom_config import CustomStageConfig
from sweep.spec.stage_config import SpecModel, StageConfig

DEFAULT_SCORING_SETTINGS = {"working_px": 256, "tiles": 3, "scales": 1, "flips": "none"}
DEFAULT_BENCHMARK_MARGIN = 0.1
RETAINED_CHECKPOINT_COUNT = 5
"""This many of a stage's best trials keep their final checkpoint, so that they can be continued."""
BUNDLED_DATASETS = {"benchmark": ("rooms", "iiw"), "stacks": ("pools",)}
"""The values of these keys that are dataset names, not paths."""


class TrainStageConfig(StageConfig):
    """The search over training settings."""

    reports: int = Field(default=8, ge=1, le=1000)
    """The number of times that each trial is scored and checkpointed."""
    total_images: int | None = Field(default=None, ge=1)
    """The maximum number of training images, summed over all trials. If it is set, `trials` is
    unlimited by default."""
    scored_images: int = Field(default=128, ge=1)
    """The maximum number of `select` images scored at each report. With stacks, it is also the
    maximum number of scenes per group."""
    scoring: dict[str, Any] = DEFAULT_SCORING_SETTINGS
    """The low-cost inference settings used to score and prune trials. Omitted settings come from
    the initial model."""
    start_from: str | None = None
    """The initial model: `shipped`, a model file, or a URI such as models:/ipd-decomposer@champion.

    It supplies the weights, the network and the inference settings. A resumed sweep keeps the model
    that it started with.
    """
    trust_code: bool = False
    """Allows running the custom network code in a `start_from` file. A registered model's code
    always runs."""
    finalists: int = Field(default=2, ge=1, le=100)
    """The number of best trials that advance to `refine`."""
    seeds: int = Field(default=1, ge=1, le=20)
    """The number of seeds per finalist. `refine` scores a finalist by the mean over its seeds."""
    compare_baselines: bool = False
    """Compares the baselines as the paper does, with box plots, treatment effects and a table."""

    @property
    def has_total_budget(self) -> bool:
        return super().has_total_budget or self.total_images is not None

    def get_identity_settings(self) -> NestedDict:
        settings = super().get_identity_settings()
        settings.pop("total_images", None)
        return settings

    def convert_image_budget(self, max_trial_images: int) -> Self:
        """Return a copy whose `total_reports` also enforces `total_images`.

        Args:
            max_trial_images: The largest number of images that one trial trains on.
        """
        if self.total_images is None:
            return self
        report_count = max(1, self.total_images * self.reports // max_trial_images)
        return self.model_copy(
            update={"total_reports": min(report_count, self.total_reports or report_count)}
        )


class RefineStageConfig(StageConfig):
    """The search over weight averages and inference settings."""

    finalists_from: str | None = None
    """An earlier sweep whose finalists are rescored, instead of training new ones."""


class OptunaSource(SpecModel):
    """An Optuna study that another program wrote."""

    model_config = ConfigDict(extra="forbid")

    storage: str
    """The study's storage URL, such as sqlite:///optuna.db, or the path of a journal file."""
    study: str
    """The study's name."""


class Spec(SpecModel):
    """The validated description of a sweep."""

    model_config = ConfigDict(extra="forbid")

    extends: str | None = None
    """A preset or another spec file, whose settings this spec inherits and overrides."""
    name: str | None = None
    """The sweep's name. By default, the spec's name and a hash of its settings, data and code."""
    seed: int = Field(default=0, ge=0)
    """The random seed of the samplers."""
    photos: str | None = None
    """A directory or s3:// URL of photos, for real tiles and the palette."""
    benchmark: str = "rooms"
    """`rooms` (bundled, rendered), `iiw`, or a directory, zip archive or s3:// URL."""
    metric: (
        Literal["whdr_ratio", "whdr_difference", "lmse", "albedo_error", "albedo_colour_error"]
        | None
    ) = None
    """The metric that scores the decomposer. By default, the benchmark's standard metric."""
    renders: str | None = None
    """A directory or s3:// URL of renders with ground-truth albedo, for
    `paradigm.mixture.renders`."""
    textures: str | None = None
    """A directory or s3:// URL of albedo textures, for the paradigms' `surfaces.photographed`."""
    furniture: str | None = None
    """A directory or s3:// URL of Sweet Home 3D libraries, for `views.tracing.furniture`."""
    skies: str | None = None
    """A directory or s3:// URL of equirectangular environment maps, for `views.tracing.skies`."""
    stacks: str | None = None
    """A directory or s3:// URL of scenes under several lights. If it is set, the objective is the
    stack error.

    `pools` is a bundled, rendered dataset, which is ignored if the spec sets `benchmark` or
    `metric`.
    """
    benchmark_margin: float = Field(default=DEFAULT_BENCHMARK_MARGIN, ge=0)
    """With stacks, a trial cannot be the best one if its benchmark score is worse than the initial
    model's by more than this fraction."""
    scenes: str | None = None
    """A directory or s3:// URL of scenes for the illuminant stage. By default, simulated scenes."""
    code: str = "."
    """The directory of the files that `train` names as a custom network, loss or paradigm. By
    default, the spec's directory."""
    store: str | None = None
    """The object store: a directory or an s3:// URL. By default, SWEEP_STORE, or else a directory
    in SWEEP_HOME."""
    learn_from: OptunaSource | str | None = None
    """An earlier sweep, or an Optuna study as {storage: URL, study: NAME}, which is only read. Its
    best settings are tried first, and its trials warm-start the samplers."""
    promote: Literal["if_better", "if_first", "never"] = "if_better"
    """When the best model becomes the champion. `if_first` never replaces an existing champion."""
    score_test: bool = True
    """If false, the `test` split is not scored, and the best model is reported on `select`. Use it
    while you explore."""
    train: TrainStageConfig | None = None
    """The search over training settings."""
    refine: RefineStageConfig | None = None
    """The search over the finalists' weight averages and inference settings."""
    illuminant: StageConfig | None = None
    """The search for the illuminant prior."""
    custom: dict[str, CustomStageConfig] = {}
    """Searches over your own functions and commands, by stage name."""
    further: dict[str, dict[str, Any]] = {}
    """Completed trials to continue, each with the settings that change, such as
    {train-3: {images: 200000}}."""

    @field_validator("learn_from")
    @classmethod
    def _reject_bare_url(cls, source: OptunaSource | str | None) -> OptunaSource | str | None:
        if isinstance(source, str) and "://" in source:
            raise PydanticCustomError("url", "a sweep's name, or {storage: URL, study: NAME}")
        return source

    def get_continuations(self, stage: str) -> dict[int, NestedDict]:
        """Return the overrides that `further` gives for the trials of `stage`, by trial number."""
        continuations = {}
        for trial_name, overrides in self.further.items():
            trial_stage, _, number = trial_name.rpartition("-")
            if trial_stage == stage and number.isdecimal():
                continuations[int(number)] = overrides
        return continuations

    def get_builtin_configs(self) -> dict[str, StageConfig]:
        """Return the config of each enabled built-in stage, by name."""
        configs = {"train": self.train, "refine": self.refine, "illuminant": self.illuminant}
        return {name: config for name, config in configs.items() if config is not None}

    def get_stage_configs(self) -> dict[str, StageConfig]:
        """Return the config of every stage, by its path in the spec."""
        custom_configs = {f"custom.{name}": config for name, config in self.custom.items()}
        return {**self.get_builtin_configs(), **custom_configs}

    def dump_explicit_settings(self) -> NestedDict:
        """Return the settings that a spec file or a command-line option set explicitly."""
        settings = self.model_dump(exclude={"extends"}, exclude_unset=True)
        return {key: value for key, value in settings.items() if value is not None}

    def get_identity_settings(self) -> NestedDict:
        """Return the spec without its defaults, budgets and file paths."""
        identity_keys = {"seed", "metric", "learn_from", "benchmark_margin"}
        settings = self.model_dump(include=identity_keys, exclude_defaults=True)
        if isinstance(self.learn_from, OptunaSource):
            # Only the file or database name counts, not its directory, host or credentials.
            location = self.learn_from.storage.partition("?")[0]
            settings["learn_from"]["storage"] = location.rpartition("/")[2]
        for name, config in self.get_builtin_configs().items():
            settings[name] = config.get_identity_settings()
        if self.custom:
            settings["custom"] = {
                name: config.get_identity_settings() for name, config in self.custom.items()
            }
        return settings
