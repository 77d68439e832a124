"""A camera's processing of gamma-encoded (B, 3, H, W) images, which is not a product of layers.

It changes hues in shadows, and adds halos to their edges.
"""

from torch import Tensor

from ipd.training.augmentation import blur, compute_tone_gain

DEVELOPMENT_RANGES = {
    "saturation": (0.0, 0.35),
    "tone": (0.0, 0.8),
    "flare": (-0.02, 0.05),
    "sharpening": (0.0, 1.3),
    "chroma_blur": (0.0, 1.0),
}
"""The range of each effect's strength. A strength of 0 has no effect."""
MIN_GAIN = 0.5
"""The lowest ratio of a developed value to the original. The shading is a quotient of developed
values, so it would have outliers where the albedo fell to 0."""


def _develop_image(original: Tensor, strengths: Tensor) -> Tensor:
    saturation, tone, flare, sharpening, chroma_blur = strengths.unbind(1)
    grey = original.mean(1, keepdim=True)
    image = (original + saturation * (original - grey)).clamp(min=0)
    image = image * compute_tone_gain(image, tone) + flare * (1 - image).clamp(min=0)
    grey = image.mean(1, keepdim=True)
    developed = blur(grey, -sharpening) + blur(image - grey, chroma_blur)
    return developed.maximum(MIN_GAIN * original)


def develop_layers(albedo: Tensor, image: Tensor, strengths: Tensor) -> tuple[Tensor, Tensor]:
    """Return the developed albedo and image. `strengths` is (B, DEVELOPMENT_RANGES, 1, 1, 1).

    The albedo is developed as if it were lit uniformly, so that it does not depend on the shading.
    """
    light_level = image.sum((1, 2, 3), keepdim=True) / albedo.sum((1, 2, 3), keepdim=True)
    uniformly_lit = _develop_image(albedo * light_level, strengths)
    return uniformly_lit / light_level, _develop_image(image, strengths)
