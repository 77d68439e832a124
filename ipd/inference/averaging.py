"""Averaging the decomposer's output over dithered tiles, scales and orientations.

Images are gamma-encoded (C, H, W) tensors. "Stacked layers" are the result of `stack_layers`.
Several images of one size are concatenated along C, and so are their stacked layers.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ipd.decomposer import Layers
from ipd.inference.settings import Inference
from ipd.network_settings import TILE_PX

TilePredictor = Callable[[Tensor], Tensor]
"""Maps (B, 3, H, W) tiles to their stacked layers."""


def stack_layers(layers: Layers) -> Tensor:
    """Broadcast the layers to the albedo's size, and concatenate their channels."""
    size = layers.albedo.shape[-2:]
    expanded = [layer.expand(*layer.shape[:-2], *size) for layer in layers if layer is not None]
    return torch.cat(expanded, dim=-3)


def unstack_layers(stacked: Tensor) -> Layers:
    """Invert `stack_layers` for one image."""
    bars = stacked[7:] if len(stacked) > 7 else None
    return Layers(stacked[:3], stacked[3:4], stacked[4:7], bars)


def absorb_residual(layers: Layers, image: Tensor) -> Layers:
    """Apply the least-norm update of albedo and shading that gives `image`, to first order."""
    albedo, shading = layers.albedo, layers.shading
    residual = (image - layers.product()) / (
        layers.colour if layers.bars is None else layers.colour * layers.bars
    )
    shading_step = (albedo * residual).sum(0, keepdim=True) / (
        shading**2 + albedo.square().sum(0, keepdim=True)
    )
    shading_step = shading_step.maximum(-0.5 * shading)  # shading must stay positive
    albedo_step = (residual - albedo * shading_step) / shading
    return layers._replace(
        albedo=(albedo + albedo_step).clamp(min=0), shading=shading + shading_step
    )


def postprocess_layers(stacked: Tensor, image: Tensor, iteration_count: int) -> Tensor:
    """Apply `absorb_residual` to stacked layers `iteration_count` times."""
    layers = unstack_layers(stacked)
    for _ in range(iteration_count):
        layers = absorb_residual(layers, image)
    return stack_layers(layers)


def sample_tile_offsets(
    length: int, min_tile_count: int, rng: np.random.Generator, tile_px: int = TILE_PX
) -> list[int]:
    """Return distinct, dithered offsets of overlapping tiles that cover `length` pixels.

    Tiles of TILE_PX overlap by about 16 px or more.
    """
    max_offset = length - tile_px
    tile_count = max(min_tile_count, math.ceil(max_offset / (0.75 * tile_px)) + 1)
    offsets = np.linspace(0, max_offset, tile_count)
    max_dither = min(8, max_offset / tile_count / 2)
    offsets[1:-1] += rng.uniform(-1, 1, max(0, tile_count - 2)) * max_dither
    return np.unique(offsets.round().astype(int)).tolist()


class TileAxis(NamedTuple):
    """The size and offsets of the tiles along one axis."""

    size_px: int
    offsets: list[int]


def create_tile_grid(
    size: tuple[int, ...], settings: Inference, rng: np.random.Generator
) -> tuple[TileAxis, TileAxis]:
    """Return the vertical and the horizontal tiling of an image of `size` (H, W)."""
    tile_px = settings.tile_px or TILE_PX

    def create_axis(length: int) -> TileAxis:
        size_px = min(tile_px, length)
        if max(size) <= tile_px:
            return TileAxis(size_px, [0])
        return TileAxis(size_px, sample_tile_offsets(length, settings.tiles, rng, size_px))

    return create_axis(size[0]), create_axis(size[1])


def get_image_orientations(settings: Inference) -> Sequence[int]:
    return {"image": range(8), "mirror": (0, 4)}.get(settings.flips, (0,))


def get_tile_orientations(settings: Inference) -> Sequence[int]:
    return range(8 if settings.flips == "tile" else 1)


@functools.lru_cache(maxsize=512)
def compute_window(device: torch.device, tile_px: int = TILE_PX) -> Tensor:
    """Return a tile's 1D blending weights, which decay exponentially to nearly 0 at both ends."""
    edge_distance = torch.arange(tile_px).minimum(torch.arange(tile_px).flip(0)) + 0.5
    return (1 - (-edge_distance / 24).exp()).square().to(device)


def apply_orientation(x: Tensor, orientation: int) -> Tensor:
    """Rotate `x` by `orientation` (0 to 7) times 90°. From 4 upwards, mirror it first."""
    return (x.flip(-1) if orientation >= 4 else x).rot90(orientation % 4, (-2, -1))


def undo_orientation(x: Tensor, orientation: int) -> Tensor:
    x = x.rot90(-(orientation % 4), (-2, -1))
    return x.flip(-1) if orientation >= 4 else x


def resize_tensor(x: Tensor, size: tuple[int, ...]) -> Tensor:
    if x.shape[-2:] == size:
        return x
    return F.interpolate(x[None], size, mode="bilinear", antialias=True)[0]


def compute_scaled_sizes(height: int, width: int, scale_count: int) -> list[tuple[int, int]]:
    """Return the image size at each scale, in ascending order. No side is below TILE_PX."""
    factors = np.linspace(2**-0.5, 2**0.5, scale_count) if scale_count > 1 else [1.0]
    return [(max(TILE_PX, round(height * f)), max(TILE_PX, round(width * f))) for f in factors]


def count_network_pixels(working_size: tuple[int, int], settings: Inference) -> int:
    """Count the pixels in all the tiles that the network processes for one image."""
    rng = np.random.default_rng(0)
    sizes = compute_scaled_sizes(*working_size, settings.scales)
    grids = (create_tile_grid(size, settings, rng) for size in sizes)
    pixel_count = sum(
        math.prod(axis.size_px * len(axis.offsets) for axis in grid) for grid in grids
    )
    orientation_count = len(get_image_orientations(settings)) * len(get_tile_orientations(settings))
    return pixel_count * orientation_count


def _compute_mean_in_place(tensors: Iterable[Tensor]) -> Tensor:
    """Average `tensors` by accumulating them in the first, so that only two are in memory."""
    iterator = iter(tensors)
    count, total = 1, next(iterator)
    for tensor in iterator:
        count, total = count + 1, total.add_(tensor)
    return total.div_(count) if count > 1 else total


def _predict_padded(predict: TilePredictor, tiles: Tensor) -> Tensor:
    """Pad each side to a multiple of 32, because the network halves a tile five times.

    The concatenated images of each tile become separate items of the network's batch.
    """
    tile_count, _, height, width = tiles.shape
    tiles = tiles.reshape(-1, 3, height, width)
    if height % 32 or width % 32:
        tiles = F.pad(tiles, (0, -width % 32, 0, -height % 32), mode="reflect")
    return predict(tiles)[..., :height, :width].reshape(tile_count, -1, height, width)


def _average_tile_orientations(
    predict: TilePredictor, tiles: Tensor, settings: Inference
) -> Tensor:
    return _compute_mean_in_place(
        undo_orientation(
            _predict_padded(predict, apply_orientation(tiles, orientation)), orientation
        )
        for orientation in get_tile_orientations(settings)
    )


@functools.lru_cache(maxsize=512)
def _sum_windows(offsets: tuple[int, ...], tile_px: int, device: torch.device) -> Tensor:
    """Sum the windows along one axis. Photos of one shape share the cached result."""
    total = torch.zeros(offsets[-1] + tile_px, device=device)
    for offset in offsets:
        total[offset : offset + tile_px] += compute_window(device, tile_px)
    return total


def _average_tiles(
    predict: TilePredictor, image: Tensor, settings: Inference, rng: np.random.Generator
) -> Tensor:
    """Blend the stacked layers of overlapping tiles.

    The grid and the window are separable, so each axis is summed separately, in a fixed order.
    """
    device, (height, width) = image.device, image.shape[1:]
    (tile_height, tops), (tile_width, lefts) = create_tile_grid((height, width), settings, rng)
    if (tile_height, tile_width) == (height, width):
        return _average_tile_orientations(predict, image[None], settings)[0]
    columns = torch.stack([image[:, :, left : left + tile_width] for left in lefts])
    # A GPU is fastest with all tiles in one batch, and a CPU with batches that fit in its caches.
    batch_pixels = (1024 if image.is_cuda else 16 * min(4, torch.get_num_threads())) * TILE_PX**2
    row_pixels = len(image) // 3 * len(lefts) * tile_height * tile_width
    rows_per_batch = max(1, batch_pixels // row_pixels)
    column_sums = None
    for first_row in range(0, len(tops), rows_per_batch):
        batch_tops = tops[first_row : first_row + rows_per_batch]
        stacked = _average_tile_orientations(
            predict,
            torch.cat([columns[:, :, top : top + tile_height] for top in batch_tops]),
            settings,
        )
        if column_sums is None:
            column_sums = stacked.new_zeros((len(lefts), stacked.shape[1], height, tile_width))
        window = compute_window(device, tile_height)[:, None]
        for top, row in zip(batch_tops, stacked.split(len(lefts)), strict=True):
            column_sums[:, :, top : top + tile_height].addcmul_(row, window)
    assert column_sums is not None
    total = column_sums.new_zeros((column_sums.shape[1], height, width))
    for left, column in zip(lefts, column_sums, strict=True):
        total[:, :, left : left + tile_width].addcmul_(column, compute_window(device, tile_width))
    total_weight = torch.outer(
        _sum_windows(tuple(tops), tile_height, device),
        _sum_windows(tuple(lefts), tile_width, device),
    )
    return total.div_(total_weight)


def average_layers(
    predict: TilePredictor,
    get_image: Callable[[tuple[int, int]], Tensor],
    working_size: tuple[int, int],
    settings: Inference,
) -> Tensor:
    """Average the network's output over tiles, orientations and scales.

    Args:
        predict: Runs the network on a batch of tiles.
        get_image: Returns the image, or several concatenated images, at a size (H, W).
        working_size: The size (H, W) at a scale factor of 1.
        settings: The inference settings.

    Returns:
        Stacked layers at the largest scale, before the final post-processing.
    """
    rng = np.random.default_rng(settings.dither_seed)
    sizes = compute_scaled_sizes(*working_size, settings.scales)
    layers_by_scale = []
    for size in sizes:
        image = get_image(size)
        stacked = _compute_mean_in_place(
            undo_orientation(
                _average_tiles(predict, apply_orientation(image, orientation), settings, rng),
                orientation,
            )
            for orientation in get_image_orientations(settings)
        )
        if settings.post_per_scale:
            pairs = zip(stacked.chunk(len(image) // 3), image.split(3), strict=True)
            stacked = torch.cat(
                [postprocess_layers(*pair, settings.post_iterations) for pair in pairs]
            )
        layers_by_scale.append(resize_tensor(stacked, sizes[-1]))
    return _compute_mean_in_place(layers_by_scale)
