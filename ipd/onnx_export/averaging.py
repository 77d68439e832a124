"""The ONNX equivalent of `ipd.inference.averaging`. Images are (C, H, W) and gamma-encoded.

For a fixed long edge, there are only a few hundred possible image shapes. The tile grid of each is
computed at export time by the inference code, and the graph looks it up by a shape index.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ipd.decomposer import Layers
from ipd.inference import averaging
from ipd.inference.averaging import TileAxis
from ipd.inference.settings import Inference
from ipd.onnx_export.graph import SymbolicTensor, arange, concatenate
from ipd.onnx_export.resizing import (
    ImageSize,
    get_image_size,
    resize_antialiased,
    scale_to_long_edge,
)

_Predictor = Callable[[SymbolicTensor], SymbolicTensor]
_TileGrid = tuple[TileAxis, TileAxis]
# These functions are annotated for torch tensors, and use only methods that SymbolicTensor has.
_apply_orientation: Any = averaging.apply_orientation
_undo_orientation: Any = averaging.undo_orientation
_absorb_residual: Any = averaging.absorb_residual


def unstack_layers(stacked: SymbolicTensor, *, has_bars: bool) -> Any:
    """Return `Layers` that hold symbolic tensors."""
    channel_ranges = ((0, 3), (3, 4), (4, 7), (7, 8))[: 3 + has_bars]
    layers: Any = [stacked.slice(0, *channel_range) for channel_range in channel_ranges]
    return Layers(*layers)


def postprocess_layers(
    stacked: SymbolicTensor, image: SymbolicTensor, iterations: int, *, has_bars: bool
) -> SymbolicTensor:
    layers = unstack_layers(stacked, has_bars=has_bars)
    for _ in range(iterations):
        layers = _absorb_residual(layers, image)
    return concatenate([layer for layer in layers if layer is not None])


def _average(tensors: list[SymbolicTensor]) -> SymbolicTensor:
    return functools.reduce(operator.add, tensors) / len(tensors)


def _predict_tiles(
    predict: _Predictor, tiles: SymbolicTensor, settings: Inference
) -> SymbolicTensor:
    """Predict stacked layers, averaged over the tile orientations."""
    predictions = []
    for orientation in averaging.get_tile_orientations(settings):
        oriented_tiles = _apply_orientation(tiles, orientation)
        height, width = get_image_size(oriented_tiles)
        padded_tiles = oriented_tiles.pad([0, 0], [-height % 32, -width % 32], "reflect")
        prediction = predict(padded_tiles).slice(2, 0, height).slice(3, 0, width)
        predictions.append(_undo_orientation(prediction, orientation))
    return _average(predictions)


def _look_up_tile_axis(
    tile_axes: list[TileAxis], shape_index: SymbolicTensor, length_px: SymbolicTensor
) -> tuple[SymbolicTensor, SymbolicTensor]:
    """Select `tile_axes[shape_index]` in the graph.

    Returns:
        The (tile count, tile size) indices of the pixels that the tiles cover, and the
        (length_px, tile count × tile size) matrix that blends the tiles.
    """
    graph = shape_index.graph
    rows = [[axis.size_px, len(axis.offsets), *axis.offsets] for axis in tile_axes]
    column_count = max(map(len, rows))
    table = [row + [0] * (column_count - len(row)) for row in rows]
    entry = graph.add_constant(table, np.int16).to(np.int64).take(shape_index)
    tile_px, offsets = entry.take(0), entry.slice(0, 2, entry.take(1) + 2)
    positions = arange(tile_px)
    pixel_indices = offsets.unsqueeze(1) + positions
    # A weight depends only on the distance from the tile's edge, so one long window suffices.
    max_tile_px = max(axis.size_px for axis in tile_axes)
    long_window = averaging.compute_window(torch.device("cpu"), 2 * max_tile_px).numpy()
    window = graph.add_constant(long_window).take(positions.minimum(positions.flip(0)))
    is_covered = arange(length_px).reshape(-1, 1, 1).eq(pixel_indices).to(np.float32)
    weights = (is_covered * window).reshape(length_px, -1)
    return pixel_indices, weights / weights.sum(1, keepdim=True)


def _average_tiles(
    predict: _Predictor,
    image: SymbolicTensor,
    grids: list[_TileGrid],
    shape_index: SymbolicTensor,
    settings: Inference,
) -> SymbolicTensor:
    """Predict stacked layers on the tiles of `grids[shape_index]`, and blend them."""
    if all(len(axis.offsets) == 1 for grid in grids for axis in grid):
        return _predict_tiles(predict, image.unsqueeze(0), settings).take(0)
    (y_indices, y_weights), (x_indices, x_weights) = (
        _look_up_tile_axis([grid[axis] for grid in grids], shape_index, length_px)
        for axis, length_px in enumerate(get_image_size(image))
    )
    row_count, tile_height = get_image_size(y_indices)
    column_count, tile_width = get_image_size(x_indices)
    tiles = image.take(y_indices, 1).take(x_indices, 3).permute(1, 3, 0, 2, 4)
    predictions = _predict_tiles(predict, tiles.reshape(-1, 3, tile_height, tile_width), settings)
    mosaic = (
        predictions.reshape(row_count, column_count, -1, tile_height, tile_width)
        .permute(2, 0, 3, 1, 4)
        .reshape(-1, row_count * tile_height, column_count * tile_width)
    )
    return y_weights @ mosaic @ x_weights.permute(1, 0)


def _create_tile_grids(sizes: list[tuple[int, int]], settings: Inference) -> list[_TileGrid]:
    """Return a grid per scale and orientation, in the order in which inference dithers them."""
    rng = np.random.default_rng(settings.dither_seed)
    return [
        averaging.create_tile_grid(size[::-1] if orientation % 2 else size, settings, rng)
        for size in sizes
        for orientation in averaging.get_image_orientations(settings)
    ]


def average_layers(
    predict: _Predictor,
    get_image: Callable[[ImageSize], SymbolicTensor],
    photo_size: ImageSize,
    long_edge_px: int,
    settings: Inference,
    *,
    has_bars: bool,
) -> SymbolicTensor:
    """Return stacked layers at the largest scale, averaged over tiles, orientations and scales."""
    height, width = scale_to_long_edge(photo_size, long_edge_px)
    shape_index = height - width + (long_edge_px - 1)
    sizes_by_shape = [
        averaging.compute_scaled_sizes(
            long_edge_px + min(0, difference), long_edge_px - max(0, difference), settings.scales
        )
        for difference in range(1 - long_edge_px, long_edge_px)  # height - width
    ]
    grids_by_shape = [_create_tile_grids(sizes, settings) for sizes in sizes_by_shape]
    grids_by_view = map(list, zip(*grids_by_shape, strict=True))
    size_table = shape_index.graph.add_constant(sizes_by_shape, np.int64).take(shape_index)
    size_rows = [size_table.take(index) for index in range(settings.scales)]
    sizes = [(row.take(0), row.take(1)) for row in size_rows]
    layers_by_scale = []
    for size in sizes:
        image, predictions = get_image(size), []
        for orientation in averaging.get_image_orientations(settings):
            view = _apply_orientation(image, orientation)
            prediction = _average_tiles(predict, view, next(grids_by_view), shape_index, settings)
            predictions.append(_undo_orientation(prediction, orientation))
        stacked = _average(predictions)
        if settings.post_per_scale:
            iterations = settings.post_iterations
            stacked = postprocess_layers(stacked, image, iterations, has_bars=has_bars)
        layers_by_scale.append(resize_antialiased(stacked, sizes[-1]))
    return _average(layers_by_scale)
