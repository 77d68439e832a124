"""The decomposer's architecture settings, which a recipe selects and a model file stores."""

from dataclasses import dataclass
from typing import Any, Literal

from ipd.config.settings import Arguments, Settings, added_field, bounded_field, check_arguments
from ipd.errors import InputError

TILE_PX = 128
"""The tile size that the paper uses."""


@dataclass(frozen=True)
class Network(Settings):
    size: Literal["tiny", "small", "medium", "large"] = "small"
    """The U-Net's size: about 0.1, 1.0, 2.3 or 5.3 million parameters."""
    albedo: Literal["direct", "quotient"] = "direct"
    """`direct` predicts albedo, as in the paper. `quotient` divides the tile by the predicted
    shading, which leaves no residual."""
    colour: Literal["global", "local"] = "global"
    """Predict one light colour per tile, as in the paper, or one per pixel."""
    tile_px: int = bounded_field(TILE_PX, 64, 512, added=True)
    """The size of the square training tiles. It must be a multiple of 32."""
    custom: str | None = None
    """A torch module that replaces the U-Net, as `file.py:Class` or `module:Class`."""
    arguments: dict[str, Any] = added_field(Arguments())
    """Keyword arguments for the `custom` class. Each can be searched."""

    def check(self) -> None:
        check_arguments(self.custom, self.arguments)
        if self.tile_px % 32:
            raise InputError(f"tile_px: expected a multiple of 32, got {self.tile_px}")
