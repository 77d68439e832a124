"""The ONNX equivalent of `Model.__call__`, and the check that its outputs match the model's."""

import logging
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from ipd.decomposer import Decomposer
from ipd.errors import InputError
from ipd.images import GAMMA, resize_image, to_linear, to_srgb8
from ipd.images.exposure import MAX_SDR_VALUE
from ipd.inference import contrast
from ipd.inference.averaging import stack_layers
from ipd.inference.model import Model
from ipd.inference.pipeline import EXPOSURE, LIGHT_SOURCE_PERCENTILE, LIGHT_SOURCE_RATIO
from ipd.inference.tint import remove_shadow_tint
from ipd.onnx_export.averaging import average_layers, postprocess_layers, unstack_layers
from ipd.onnx_export.casts import estimate_cast_gains
from ipd.onnx_export.full_size import reconstruct_full_size
from ipd.onnx_export.graph import OPSET, OnnxGraph, SymbolicTensor, to_int64_vector
from ipd.onnx_export.resizing import (
    ImageSize,
    get_image_size,
    resize_antialiased,
    resize_like_opencv,
    scale_to_long_edge,
)

TOLERANCE = 0.002
"""The maximum absolute error of a linear layer, relative to its maximum if that exceeds 1."""
_VALIDATION_SIZES_PX = ((150, 200), (700, 300))


class _StackedDecomposer(nn.Module):
    """A wrapper that returns a decomposer's layers as one tensor."""

    def __init__(self, decomposer: Decomposer) -> None:
        super().__init__()
        self.decomposer = decomposer

    def forward(self, tiles: Tensor) -> Tensor:
        return stack_layers(self.decomposer(tiles))


def export_network(decomposer: Decomposer) -> onnx.ModelProto:
    """Export the network alone, from (N, 3, H, W) encoded tiles to their stacked layers.

    N, H and W are dynamic. H and W must be multiples of 32.

    Raises:
        InputError: torch cannot export the network.
    """
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    dynamic_axes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _StackedDecomposer(decomposer).eval(),
                (torch.rand(2, 3, 192, 320),),
                dynamic_shapes=(dynamic_axes,),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch cannot export this network to ONNX: {cause}") from error
    assert program is not None
    return program.model_proto


def _transfer_low_frequency_light(layers: Any, overview: Any) -> Any:
    size = get_image_size(layers.shading)
    coarse_size = scale_to_long_edge(size, contrast.LOW_FREQUENCY_CELLS)
    log_light, overview_log_light = (
        resize_antialiased(source.light().log(), coarse_size) for source in (layers, overview)
    )
    graph, coarse_log_gain = log_light.graph, (overview_log_light - log_light).unsqueeze(0)
    log_gain = graph.add_node(
        "Resize", coarse_log_gain, "", "", to_int64_vector(graph, size), mode="cubic", axes=[2, 3]
    )
    return contrast.rescale_light(layers, log_gain.take(0).exp())  # type: ignore[arg-type]


def _clip_light_sources(photo: SymbolicTensor) -> SymbolicTensor:
    level = photo.slice(1, step=3).slice(2, step=3).mean(0).percentile(LIGHT_SOURCE_PERCENTILE)
    max_value = (LIGHT_SOURCE_RATIO * level).maximum(MAX_SDR_VALUE)
    return photo.minimum(max_value.where(level > 0, photo.amax()))


def _decompose(
    photo: SymbolicTensor, model: Model, network: onnx.ModelProto
) -> dict[str, SymbolicTensor]:
    """Return the layers of `photo` by name. All are (3, H, W), in linear sRGB."""
    settings, has_bars = model.resolved_inference, model.decomposer.bars
    photo_size = photo_height, photo_width = get_image_size(photo)
    height, width = scale_to_long_edge(photo_size, settings.working_px)
    # A large photo is first downsampled to twice the working size.
    is_large = photo_height.maximum(photo_width) > 2 * settings.working_px
    source_size = (
        (2 * height).where(is_large, photo_height),
        (2 * width).where(is_large, photo_width),
    )
    source = _clip_light_sources(resize_like_opencv(photo, source_size))
    gains = estimate_cast_gains(source, settings.balance) if settings.balance else None
    if gains:
        source = source / gains
    bright_level = source.slice(1, step=3).slice(2, step=3).mean(0).percentile(98)
    white_level = bright_level.maximum(source.amax() / 50).maximum(1e-12) / EXPOSURE**GAMMA

    def get_linear_image(size: ImageSize) -> SymbolicTensor:
        return resize_like_opencv(source, size) / white_level

    def get_network_input(size: ImageSize) -> SymbolicTensor:
        return (get_linear_image(size) ** (1 / GAMMA)).clamp(max=1.2)

    def resize_layer(layer: Any, long_edge_px: int) -> Any:
        return resize_antialiased(layer, scale_to_long_edge(photo_size, long_edge_px))

    def predict_tiles(tiles: SymbolicTensor) -> SymbolicTensor:
        return tiles.graph.inline_model(network, tiles)

    def predict_average(long_edge_px: int, scale_count: int) -> SymbolicTensor:
        inference = replace(settings, scales=scale_count)
        return average_layers(
            predict_tiles, get_network_input, photo_size, long_edge_px, inference, has_bars=has_bars
        )

    stacked = predict_average(settings.working_px, settings.scales)
    small_photo = get_linear_image(get_image_size(stacked))
    stacked = postprocess_layers(
        stacked, small_photo ** (1 / GAMMA), settings.post_iterations, has_bars=has_bars
    )
    layers = unstack_layers(stacked, has_bars=has_bars)
    if settings.overview_px:
        overview = unstack_layers(predict_average(settings.overview_px, 1), has_bars=has_bars)
        layers = _transfer_low_frequency_light(layers, overview)
    if settings.contrast != 1:
        layers = contrast.adjust_albedo_contrast(layers, settings.contrast)
    if settings.shadow_tint:
        layers = remove_shadow_tint(layers, settings.shadow_tint, resize_layer)
    light = layers.light() ** GAMMA
    if gains:
        gains = resize_like_opencv(gains, get_image_size(small_photo))
        small_photo, light = small_photo * gains, light * gains
    albedo, shading = reconstruct_full_size(
        photo, white_level, small_photo, layers.albedo**GAMMA, light, settings.remainder
    )
    outputs = {"albedo": albedo, "shading": shading}
    if has_bars:
        outputs["bars"] = resize_like_opencv(layers.bars**GAMMA, photo_size).take([0, 0, 0])
    return outputs


def build_onnx_model(model: Model, network: onnx.ModelProto, *, linear: bool = False) -> bytes:
    """Build the file that `export_onnx` returns, without validating it.

    `network` is the result of `export_network(model.decomposer)`.
    """
    graph = OnnxGraph()
    graph_input = SymbolicTensor(graph, "photo", np.float32 if linear else np.uint8)
    if linear:
        photo = graph_input.clamp(min=0)
    else:
        decoding_table = to_linear(np.arange(256, dtype=np.uint8)[None])[0, :, 0]
        photo = graph.add_constant(decoding_table).take(graph_input.to(np.int32))
    layers = _decompose(photo.permute(2, 0, 1), model, network)
    outputs = {name: layer.permute(1, 2, 0) for name, layer in layers.items()}
    return graph.to_model(graph_input, outputs).SerializeToString()


def create_onnx_session(onnx_bytes: bytes) -> Any:
    """Load a serialised ONNX model into onnxruntime, on the CPU."""
    return onnxruntime.InferenceSession(onnx_bytes, providers=["CPUExecutionProvider"])


def compute_max_error(model: Model, session: Any, photo: np.ndarray) -> float:
    """Return the error of `session` against `model` in fp32, as `TOLERANCE` defines it.

    `photo` must have the data type of the session's input.
    """
    fp32_model = replace(model, inference=replace(model.inference, precision="fp32"))
    expected_layers: Any = fp32_model(to_linear(photo))
    actual_layers = session.run(None, {"photo": photo})
    errors = [
        np.abs(actual - expected).max() / max(1, expected.max())
        for actual, expected in zip(actual_layers, expected_layers, strict=False)
    ]
    return float(np.max(errors))


def export_onnx(model: Model, *, linear: bool = False) -> bytes:
    """Export `model` with its inference settings, and validate the result on two synthetic photos.

    Args:
        model: The model to export.
        linear: If True, the input is float32 linear sRGB. Otherwise it is uint8 sRGB.

    Returns:
        A serialised ONNX model. Its input is `photo`, of shape (H, W, 3). Its outputs are `albedo`,
        `shading` and, if the model predicts them, `bars`: (H, W, 3) float32 in linear sRGB.

    Raises:
        InputError: The network cannot be exported, or the error exceeds `TOLERANCE`.
    """
    onnx_bytes = build_onnx_model(model, export_network(model.decomposer), linear=linear)
    session = create_onnx_session(onnx_bytes)
    random_colours = np.random.default_rng(0).random((9, 9, 3), np.float32)
    for height, width in _VALIDATION_SIZES_PX:
        photo = resize_image(random_colours, height, width)
        try:
            max_error = compute_max_error(model, session, photo if linear else to_srgb8(photo))
        except Exception as error:  # onnxruntime's exceptions have no common base class
            raise InputError(
                f"the exported network fails on a {width}×{height} photo: {error}"
            ) from None
        if not max_error <= TOLERANCE:
            raise InputError(
                f"the exported network differs from the model by {max_error:.2g} on a "
                f"{width}×{height} photo (tolerance {TOLERANCE}). Check whether its code branches "
                "on the input size."
            )
    return onnx_bytes
