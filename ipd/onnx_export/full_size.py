"""The ONNX equivalent of `ipd.inference.full_size`. Images are (C, H, W), in linear sRGB."""

from ipd.inference.full_size import BRIGHTNESS_OFFSET, EDGE_VARIANCE, MIN_SHADING_FRACTION
from ipd.onnx_export.graph import SymbolicTensor
from ipd.onnx_export.resizing import get_image_size, resize_like_opencv


def _compute_log_brightness(image: SymbolicTensor) -> SymbolicTensor:
    return (image.mean(0, keepdim=True) + BRIGHTNESS_OFFSET).log()


def _blur(image: SymbolicTensor) -> SymbolicTensor:
    """Apply a 3×3 box filter."""
    padded = image.pad([1, 1], [1, 1], "reflect").unsqueeze(0)
    return image.graph.add_node("AveragePool", padded, kernel_shape=[3, 3]).take(0)


def reconstruct_full_size(
    photo: SymbolicTensor,
    white_level: SymbolicTensor,
    small_photo: SymbolicTensor,
    albedo: SymbolicTensor,
    shading: SymbolicTensor,
    remainder: str,
) -> tuple[SymbolicTensor, SymbolicTensor]:
    """Return albedo in [0, 1] and shading, at the size of `photo`, whose product is `photo`.

    `small_photo`, `albedo` and `shading` have the working size. `small_photo` and `shading` are in
    units of `white_level`.
    """
    size, guide = get_image_size(photo), _compute_log_brightness(small_photo)
    detail = _compute_log_brightness(photo / white_level) - resize_like_opencv(guide, size)

    def upsample_guided(layer: SymbolicTensor) -> SymbolicTensor:
        target = _compute_log_brightness(layer)
        covariance = _blur(guide * target) - _blur(guide) * _blur(target)
        variance = (_blur(guide * guide) - _blur(guide).square()).clamp(min=0)
        slope = (_blur(covariance) / (_blur(variance) + EDGE_VARIANCE)).clamp(0, 1)
        log_layer = resize_like_opencv(layer.log(), size)
        return (log_layer + detail * resize_like_opencv(slope, size)).exp()

    scale = albedo.amax(0).percentile(99.5).maximum(1)
    if remainder == "shading":
        albedo = upsample_guided((albedo / scale).clamp(min=1e-3)).clamp(1e-4, 1)
        return albedo, photo / albedo
    bright_level = shading.slice(1, step=2).slice(2, step=2).percentile(95)
    min_shading = (MIN_SHADING_FRACTION * bright_level).maximum(1e-6)
    shading = (shading.square() + min_shading.square()).sqrt()
    shading = upsample_guided(shading * scale) * white_level
    albedo = photo / shading
    excess = albedo.amax(0, keepdim=True).clamp(min=1)
    return albedo / excess, shading * excess
