"""The steps from linear photos to their layers. Photos of one shape share each network call."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ipd.illuminant.casts import estimate_cast
from ipd.images import GAMMA, resize_image
from ipd.images.exposure import MAX_SDR_VALUE
from ipd.inference.averaging import (
    TilePredictor,
    average_layers,
    compute_scaled_sizes,
    postprocess_layers,
    resize_tensor,
    unstack_layers,
)
from ipd.inference.contrast import adjust_albedo_contrast, transfer_low_frequency_light
from ipd.inference.full_size import Decomposition, reconstruct_full_size
from ipd.inference.settings import Inference
from ipd.inference.tint import remove_shadow_tint

EXPOSURE = 0.85
"""A photo is scaled so that its 98th percentile of brightness has this gamma-encoded value."""
LIGHT_SOURCE_PERCENTILE, LIGHT_SOURCE_RATIO = 90, 8
"""In an HDR photo, values above this multiple of this percentile count as light sources."""
_MAX_CPU_BATCH_PIXELS, _MAX_GPU_BATCH_PIXELS = 3 * 2**17, 2**22
"""Limits on the total size of a batch at its largest scale. A CPU is slower beyond its caches."""

_Size = tuple[int, int]


def _scale_to_long_edge(photo: np.ndarray, long_edge_px: int) -> _Size:
    """Return the size (H, W) that has the photo's aspect ratio and the long edge `long_edge_px`."""
    size = photo.shape[:2]
    height, width = (max(1, round(length * long_edge_px / max(size))) for length in size)
    return height, width


def _to_linear_array(layer: Tensor) -> np.ndarray:
    """Convert a gamma-encoded (1 or 3, H, W) tensor to a linear (H, W, 3) array."""
    return layer.pow(GAMMA).expand(3, -1, -1).permute(1, 2, 0).contiguous().cpu().numpy()


def _clip_light_sources(photo: np.ndarray) -> np.ndarray:
    """Clip an HDR photo as a camera would, so that the sun does not determine its exposure.

    The clipped part returns at full size, in the shading.
    """
    if photo.max() <= MAX_SDR_VALUE:
        return photo
    level = float(np.percentile(photo[::3, ::3].mean(axis=2), LIGHT_SOURCE_PERCENTILE))
    return np.minimum(photo, max(MAX_SDR_VALUE, LIGHT_SOURCE_RATIO * level)) if level else photo


def _map_in_threads[T](function: Callable[..., T], *sequences: Iterable) -> list[T]:
    """Like `map`, on torch's number of threads. NumPy would use one core for each photo."""
    calls = list(zip(*sequences, strict=True))
    if (thread_count := min(len(calls), torch.get_num_threads())) == 1:
        return [function(*arguments) for arguments in calls]
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(lambda arguments: function(*arguments), calls))


class _NormalisedPhoto:
    """A photo without its colour cast and at the standard exposure, cached at each size."""

    def __init__(self, photo: np.ndarray, settings: Inference, device: torch.device) -> None:
        self._photo, self._settings, self._device = photo, settings, device
        size = _scale_to_long_edge(photo, settings.working_px)
        source = photo
        if max(photo.shape[:2]) > 2 * max(size):  # downsample a large photo once for all scales
            source = resize_image(photo, 2 * size[0], 2 * size[1])
        source = _clip_light_sources(source)
        self._cast: np.ndarray | None = None
        self._gains: np.ndarray | None = None
        if settings.balance:
            self._cast, self._gains = estimate_cast(source, settings.balance)
            source = source / self._gains
        self._source = source
        bright_level = float(np.percentile(source[::3, ::3].mean(axis=2), 98))
        self._white_level = max(bright_level, float(source.max()) / 50, 1e-12) / EXPOSURE**GAMMA
        self._linear_images: dict[_Size, np.ndarray] = {}
        self._encoded_images: dict[_Size, Tensor] = {}

    def _get_linear_image(self, size: _Size) -> np.ndarray:
        if size not in self._linear_images:
            image = resize_image(self._source, *size)
            self._linear_images[size] = image / np.float32(self._white_level)
        return self._linear_images[size]

    def _get_encoded_image(self, size: _Size) -> Tensor:
        if size not in self._encoded_images:
            image = torch.from_numpy(self._get_linear_image(size)).to(self._device)
            self._encoded_images[size] = image.permute(2, 0, 1).contiguous().pow(1 / GAMMA)
        return self._encoded_images[size]

    def _resize_layer(self, layer: Tensor, long_edge_px: int) -> Tensor:
        return resize_tensor(layer, _scale_to_long_edge(self._photo, long_edge_px))

    def get_network_input(self, size: _Size) -> Tensor:
        return self._get_encoded_image(size).clamp(max=1.2)

    def postprocess_layers(self, stacked: Tensor, overview: Tensor | None) -> Decomposition:
        """Post-process the averaged layers, and return them as linear arrays at their own size."""
        settings, size = self._settings, (stacked.shape[1], stacked.shape[2])
        residual = (unstack_layers(stacked).product() - self.get_network_input(size)).abs().mean()
        layers = unstack_layers(
            postprocess_layers(stacked, self._get_encoded_image(size), settings.post_iterations)
        )
        if overview is not None:
            layers = transfer_low_frequency_light(layers, unstack_layers(overview))
        if settings.contrast != 1:
            layers = adjust_albedo_contrast(layers, settings.contrast)
        if settings.shadow_tint:
            layers = remove_shadow_tint(layers, settings.shadow_tint, self._resize_layer)
        albedo, light = _to_linear_array(layers.albedo), _to_linear_array(layers.light())
        bars = None if layers.bars is None else _to_linear_array(layers.bars)
        return Decomposition(albedo, light, bars, float(residual), self._cast)

    def upsample_layers(self, layers: Decomposition) -> Decomposition:
        """Restore the photo's size, exposure and cast in the result of `postprocess_layers`."""
        size = (layers.albedo.shape[0], layers.albedo.shape[1])
        small_photo, light = self._get_linear_image(size), layers.shading
        if self._gains is not None:
            gains = resize_image(self._gains, *size)
            small_photo, light = small_photo * gains, light * gains
        remainder = self._settings.remainder
        albedo, shading = reconstruct_full_size(
            self._photo, self._white_level, small_photo, layers.albedo, light, remainder
        )
        bars = None if layers.bars is None else resize_image(layers.bars, *self._photo.shape[:2])
        return layers._replace(albedo=albedo, shading=shading, bars=bars)


def _decompose_batch(
    photos: Sequence[np.ndarray], predict: TilePredictor, settings: Inference, device: torch.device
) -> list[Decomposition]:
    """Decompose `photos`, which must have the same working size and overview size."""
    normalised_photos = _map_in_threads(
        lambda photo: _NormalisedPhoto(photo, settings, device), photos
    )

    def get_network_inputs(size: _Size) -> Tensor:
        return torch.cat([photo.get_network_input(size) for photo in normalised_photos])

    def predict_average(long_edge_px: int, scale_count: int) -> Sequence[Tensor]:
        size = _scale_to_long_edge(photos[0], long_edge_px)
        stacked = average_layers(
            predict, get_network_inputs, size, replace(settings, scales=scale_count)
        )
        return stacked.chunk(len(photos))

    layers = predict_average(settings.working_px, settings.scales)
    overviews = predict_average(settings.overview_px, 1) if settings.overview_px else None
    small_layers = [
        photo.postprocess_layers(layers[index], overviews[index] if overviews else None)
        for index, photo in enumerate(normalised_photos)
    ]
    return _map_in_threads(_NormalisedPhoto.upsample_layers, normalised_photos, small_layers)


@torch.inference_mode()
def decompose_photos(
    photos: Sequence[np.ndarray], predict: TilePredictor, settings: Inference, device: torch.device
) -> list[Decomposition]:
    """Return the layers of each linear (H, W, 3) photo. `predict` runs the network on `device`."""
    indices_by_sizes: dict[tuple[_Size, ...], list[int]] = defaultdict(list)
    for index, photo in enumerate(photos):
        long_edges_px = (settings.working_px, settings.overview_px)
        sizes = tuple(_scale_to_long_edge(photo, long_edge_px) for long_edge_px in long_edges_px)
        indices_by_sizes[sizes].append(index)
    max_pixels = _MAX_GPU_BATCH_PIXELS if device.type == "cuda" else _MAX_CPU_BATCH_PIXELS
    results: dict[int, Decomposition] = {}
    for (working_size, _), indices in indices_by_sizes.items():
        height, width = compute_scaled_sizes(*working_size, settings.scales)[-1]
        batch_size = max(1, max_pixels // (height * width))
        for start in range(0, len(indices), batch_size):
            batch_indices = indices[start : start + batch_size]
            batch = [photos[index] for index in batch_indices]
            layers = _decompose_batch(batch, predict, settings, device)
            results.update(zip(batch_indices, layers, strict=True))
    return [results[index] for index in range(len(photos))]
