"""The stored names of the models that a sweep's custom stages register."""

from pydantic import Field

from sweep.study.header import StageMetadata, SweepHeader


class RegistrationMetadata(StageMetadata):
    """The `register` keys of the latest run. In the stored spec, `register` may be a setting."""

    KEY = "registered_models"
    model_names: dict[str, str] = Field(default_factory=dict)
    """The registered model's name, by stage."""


def get_model_name(header: SweepHeader, stage: str) -> str | None:
    """Return the name of the model that the custom stage `stage` registers, if any."""
    metadata = header.get_metadata(RegistrationMetadata)
    return metadata.model_names.get(stage) if metadata else None


def get_summary_name(stage: str) -> str:
    """Return the name of the stage summary with the registry's decision. No stage can have it."""
    return f"{stage} registry"
