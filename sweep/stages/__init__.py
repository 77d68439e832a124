"""The stages, each of which turns sections of a spec into searches."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sweep.stages.base import Stage


def get_stage_types() -> list[type[Stage]]:
    """Return the stage classes in execution order."""
    # Workers import this package for a single objective, and must not load every stage.
    from sweep.stages.custom import CustomStage
    from sweep.stages.decomposition.stage import DecompositionStage
    from sweep.stages.illuminant.stage import IlluminantStage

    return [DecompositionStage, IlluminantStage, CustomStage]
