"""Camera effects for square, gamma-encoded (B, C, H, W) tiles.

Each strength has the shape (B, 1, 1, 1), with one value per tile.
"""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_RGB_TO_YCBCR = [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]


def blur(tiles: Tensor, strength: Tensor) -> Tensor:
    """Interpolate by `strength` from `tiles` to their 3×3 binomial blur."""
    sums = F.pad(tiles, (1, 1, 1, 1), mode="replicate")
    sums = sums[:, :, :-1] + sums[:, :, 1:]
    sums = sums[:, :, :-1] + sums[:, :, 1:]
    sums = sums[..., :-1] + sums[..., 1:]
    return tiles.lerp((sums[..., :-1] + sums[..., 1:]).div_(16), strength)


def compute_tone_gain(brightness: Tensor, strength: Tensor) -> Tensor:
    """Return the factor that interpolates `brightness` by `strength` to the curve 3x² − 2x³."""
    x = brightness.clamp(max=1)
    return 1 + strength * (x * (3 - 2 * x) - 1)


def _transform_colours(tiles: Tensor, matrix: Tensor) -> Tensor:
    first, second, third = (tiles[:, i : i + 1] * matrix[:, i, None, None] for i in range(3))
    return first + second + third


class JpegSimulator:
    """Quantises the 8×8 DCT of YCbCr, more coarsely for high frequencies and for chroma."""

    def __init__(self, device: torch.device, tile_px: int) -> None:
        def to_tensor(array: np.ndarray) -> Tensor:
            return torch.tensor(array, dtype=torch.float32, device=device)

        block_dct = cv2.dct(np.eye(8), flags=cv2.DCT_ROWS).T
        self.dct = to_tensor(np.kron(np.eye(tile_px // 8), block_dct))
        self.rgb_to_ycbcr = to_tensor(np.array(_RGB_TO_YCBCR))
        self.ycbcr_to_rgb = to_tensor(np.linalg.inv(_RGB_TO_YCBCR))
        frequency = np.arange(tile_px) % 8
        self.quantisation_table = to_tensor(
            np.multiply.outer([1, 1.5, 1.5], 0.5 + np.add.outer(frequency, frequency) / 4)
        )

    def __call__(self, tiles: Tensor, strength: Tensor) -> Tensor:
        steps = self.quantisation_table * (strength + 1e-5)
        ycbcr = _transform_colours(tiles, self.rgb_to_ycbcr)
        quantised = (self.dct @ ycbcr @ self.dct.T).div_(steps).round_().mul_(steps)
        return _transform_colours(self.dct.T @ quantised @ self.dct, self.ycbcr_to_rgb)
