"""The settings that change a trained model's output."""

from dataclasses import dataclass
from typing import Literal

from ipd.config.settings import Settings, bounded_field
from ipd.errors import InputError


@dataclass(frozen=True)
class Inference(Settings):
    working_px: int = bounded_field(256, 64, 2048)
    """The long edge to which the photo is resized for the network. A smaller value gives each tile
    more context."""
    tile_px: int = bounded_field(0, 0, 1024, added=True)
    """The maximum tile size; 0 uses the training tile size. At 1.5 times `working_px`, one tile
    covers the entire photo."""
    tiles: int = bounded_field(7, 1, 32)
    """N_t: the number of tiles along each edge. More are used if these would leave gaps."""
    scales: int = bounded_field(3, 1, 9)
    """N_s: the number of scales, evenly spaced from 1/√2 to √2 times the working size."""
    flips: Literal["none", "mirror", "image", "tile"] = "none"
    """Also average over the mirror image (`mirror`), or over all 8 rotations and reflections of the
    image (`image`) or of each tile (`tile`)."""
    overview_px: int = bounded_field(0, 0, 2048, added=True)
    """If above 0, low-frequency shading comes from an extra pass with this long edge."""
    contrast: float = bounded_field(1.0, 0.5, 2, added=True)
    """The exponent applied to the albedo's lightness. An uncertain network predicts too little
    contrast."""
    balance: float = bounded_field(0.0, 0, 1, added=True)
    """The fraction of the colour cast, as `ipd illuminant` estimates it, that is removed before the
    network runs and then multiplied into the shading."""
    shadow_tint: float = bounded_field(0.0, 0, 1, added=True)
    """The fraction of the colour that shadows leave in the albedo that is moved to the shading."""
    post_iterations: int = bounded_field(2, 0, 32)
    """The number of least-norm steps that absorb the residual of the averaged layers."""
    post_per_scale: bool = False
    """Also apply those steps to each scale's layers."""
    remainder: Literal["albedo", "shading"] = "albedo"
    """The layer that receives the residual at full size, which is mostly fine detail."""
    dither_seed: int = bounded_field(0, 0, 2**32 - 1)
    """The random seed of the tile offsets."""
    precision: Literal["auto", "fp32"] = "auto"
    """`auto` uses bf16 on devices with hardware support for it."""

    def check(self) -> None:
        if 0 < self.tile_px < 64:
            raise InputError(f"tile_px: expected 0 or a value from 64 to 1024, got {self.tile_px}")
