"""Settings of the training data.

Field names and defaults are part of sweep names, shard keys and model files.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

from ipd.config.settings import Arguments, Settings, added_field, bounded_field, check_arguments
from ipd.errors import InputError


def _check_order(settings: Settings, min_name: str, max_name: str) -> None:
    """Raise InputError if the field `min_name` is greater than the field `max_name`."""
    min_value, max_value = getattr(settings, min_name), getattr(settings, max_name)
    if min_value > max_value:
        raise InputError(f"{min_name} ({min_value}) must not exceed {max_name} ({max_value})")


@dataclass(frozen=True)
class AlbedoParadigm(Settings):
    kd_share: float = bounded_field(0.5, 0, 1)
    """The fraction of samples that are kd trees. The rest are mondrians of rotated mondrians."""
    kd_depth: int = bounded_field(6, 0, 10)
    """The maximum depth of a kd tree."""
    kd_min_pixels: int = bounded_field(1000, 16, 16384)
    """The minimum area of a kd cell, in pixels."""
    mondrian_cells: int = bounded_field(4, 1, 16)
    """The maximum number of cells per side of a mondrian. The minimum is 1."""
    palette_power: float = bounded_field(0.5, 0, 1)
    """Photo colours are divided by their intensity to this power, to reduce the effect of
    shading."""


@dataclass(frozen=True)
class ShadingParadigm(Settings):
    sigmas_px: tuple[float, ...] = bounded_field((3.0, 6.0, 12.0, 16.0, 24.0), 0.5, 128)
    """The standard deviation of the Gaussian blur for each scale of noise."""
    weights: tuple[float, ...] = bounded_field((0.2, 0.2, 0.4, 1.0, 1.0), 0, 100)
    """The weight of each scale, after it is normalised to unit variance."""
    masks: int = bounded_field(3, 0, 32)
    """The maximum number of masks in a sample. Each is filled with independent shading."""
    kd_share: float = bounded_field(0.5, 0, 1)
    """The fraction of masks that are kd cells. The rest are cells of rotated mondrians."""
    kd_depth: int = bounded_field(6, 0, 10)
    """The maximum depth of a mask's kd tree."""
    kd_min_pixels: int = bounded_field(1000, 16, 16384)
    """The minimum area of a kd mask, in pixels."""
    darkest: float = bounded_field(0.2, 0.01, 1)
    """Each sample is rescaled so that this is its minimum encoded value."""
    brightest: float = bounded_field(1.0, 0.01, 1)
    """Each sample is rescaled so that this is its maximum encoded value."""

    def check(self) -> None:
        if len(self.sigmas_px) != len(self.weights) or not any(self.weights):
            raise InputError(
                f"weights must have one value for each of the {len(self.sigmas_px)} sigmas_px, "
                f"not all zero; got {list(self.weights)}"
            )
        _check_order(self, "darkest", "brightest")


@dataclass(frozen=True)
class BarsParadigm(Settings):
    count: int = bounded_field(0, 0, 32)
    """The maximum number of thin dark bars in a sample. If it is greater than 0, the network
    predicts an additional layer for grooves."""
    width_px: int = bounded_field(3, 1, 8)
    """The maximum width of a bar."""
    darkest: float = bounded_field(0.2, 0.01, 0.9)
    """The minimum encoded transmittance of a bar."""


@dataclass(frozen=True)
class Surfaces(Settings):
    darkest: float = bounded_field(0.15, 0.02, 0.9)
    """The minimum encoded lightness of a surface."""
    saturation: float = bounded_field(0.22, 0, 1)
    """The typical spread between a surface's log RGB values."""
    textured: float = bounded_field(0.45, 0, 1)
    """The fraction of surfaces that have a pattern."""
    repeated: float = bounded_field(0.35, 0, 1)
    """The fraction of surfaces that reuse another surface's material, so that only shading
    separates them."""
    photographed: float = bounded_field(0.0, 0, 1, added=True)
    """The fraction of patterns that come from your directory of albedo textures (`--textures`)."""


@dataclass(frozen=True)
class ShapesParadigm(Settings):
    count: int = bounded_field(10, 1, 64)
    """The maximum number of occluding shapes in a tile. The minimum is 1."""
    linked: float = bounded_field(0.7, 0, 1)
    """The fraction of shapes that have separate shading. The rest change only the albedo."""
    shadow: float = bounded_field(0.5, 0, 0.95)
    """The maximum fraction of light that a cast or contact shadow removes."""
    surfaces: Surfaces = Surfaces()


@dataclass(frozen=True)
class ScenesParadigm(Settings):
    objects: int = bounded_field(36, 2, 200)
    """The maximum number of objects in a scene."""
    samples: int = bounded_field(8, 1, 256)
    """The number of light paths per pixel of the 320 px render."""
    bounces: int = bounded_field(3, 1, 16)
    """The maximum number of reflections on a path. 1 gives direct light only."""
    gloss: float = bounded_field(0.2, 0, 1)
    """The fraction of objects that are glossy."""
    tiles_per_scene: int = bounded_field(20, 1, 100)
    """The number of tiles that are cropped from each render, each with new materials."""
    surfaces: Surfaces = Surfaces()


@dataclass(frozen=True)
class Shadows(Settings):
    sharpest_px: float = bounded_field(0.5, 0.1, 32)
    """The minimum penumbra width, as the standard deviation of a Gaussian blur."""
    softest_px: float = bounded_field(8.0, 0.1, 32)
    """The maximum penumbra width."""
    darkest: float = bounded_field(0.06, 0.005, 1)
    """The minimum ratio of the light in shadow to the light in the sun."""
    lightest: float = bounded_field(0.55, 0.005, 1)
    """The maximum ratio of the light in shadow to the light in the sun."""
    blueness: float = bounded_field(0.25, 0, 1)
    """The typical increase of log blue, and decrease of log red, in shadow under a clear sky."""

    def check(self) -> None:
        _check_order(self, "sharpest_px", "softest_px")
        _check_order(self, "darkest", "lightest")


@dataclass(frozen=True)
class SunParadigm(Settings):
    marks: int = bounded_field(4, 0, 32)
    """The maximum number of patches of other materials on the ground. The network must distinguish
    them from shadows."""
    grain: float = bounded_field(0.35, 0, 1)
    """The maximum log contrast of the ground's fine texture."""
    shadows: Shadows = Shadows()
    surfaces: Surfaces = Surfaces(textured=0.8, repeated=0.0)


@dataclass(frozen=True)
class RelitParadigm(Settings):
    context: Literal["tile", "photo"] = "tile"
    """The input from which the initial model predicts a tile's albedo. With `tile`, fine-tuning
    stays closer to that model."""
    shadows: Shadows = Shadows()


@dataclass(frozen=True)
class DistantLight(Settings):
    samples: int = bounded_field(4, 1, 256)
    """The number of ambient light paths per pixel of the 320 px render."""
    bounces: int = bounded_field(2, 1, 16)
    """The maximum number of reflections on a path. 1 gives direct light only."""
    relief: float = bounded_field(0.5, 0, 1)
    """The fraction of surfaces that have a bump map."""
    tiles_per_scene: int = bounded_field(32, 1, 100)
    """The number of tiles that are cropped from each render, each with new materials and
    lighting."""
    surfaces: Surfaces = Surfaces()


@dataclass(frozen=True)
class OutdoorsParadigm(DistantLight):
    overcast: float = bounded_field(0.3, 0, 1)
    """The fraction of tiles without direct sunlight."""
    haze: float = bounded_field(0.2, 0, 2)
    """The maximum optical depth of the air at the scene's median distance."""


@dataclass(frozen=True)
class ObjectsParadigm(DistantLight):
    count: int = bounded_field(6, 1, 64)
    """The maximum number of objects in a scene. The minimum is 1."""
    gloss: float = bounded_field(0.35, 0, 1)
    """The fraction of objects that have a specular highlight."""


@dataclass(frozen=True)
class ViewTracing(Settings):
    samples: int = bounded_field(4, 1, 64)
    """The number of light paths per pixel."""
    furniture: float = bounded_field(0.0, 0, 1)
    """The fraction of objects that come from your furniture libraries (`--furniture`). The rest
    are random shapes."""
    skies: float = bounded_field(0.0, 0, 1)
    """The fraction of scenes that are lit by one of your environment maps (`--skies`)."""


@dataclass(frozen=True)
class ViewPatterns(Settings):
    count: int = bounded_field(500, 1, 10_000)
    """The number of albedo maps, of paint masks and of reliefs."""
    photographed: float = bounded_field(0.0, 0, 1)
    """The fraction of albedo maps that come from your directory of textures (`--textures`)."""


@dataclass(frozen=True)
class ViewMaterials(Settings):
    textured: float = bounded_field(0.4, 0, 1)
    """The fraction of objects that have an albedo map. Floors have more, and walls fewer."""
    painted: float = bounded_field(0.25, 0, 1)
    """The fraction of objects with lettering, brush strokes or stains."""
    dark: float = bounded_field(0.12, 0, 1)
    """The fraction of objects whose reflectance is below 7%."""
    relief: float = bounded_field(0.4, 0, 1)
    """The fraction of objects with bumps, folds or engraving."""
    gloss: float = bounded_field(0.3, 0, 1)
    """The fraction of objects that have a specular highlight."""


@dataclass(frozen=True)
class ViewsParadigm(Settings):
    count: int = bounded_field(100, 1, 100_000)
    """The number of stored views in each family. Every sample has new materials and lighting."""
    development: float = bounded_field(0.0, 0, 1)
    """The strength of a camera's saturation, tone curve, flare, sharpening and chroma blur. Unlike
    `camera.in_albedo`, it leaves no trace of the shading in the target albedo."""
    tracing: ViewTracing = ViewTracing()
    patterns: ViewPatterns = ViewPatterns()
    materials: ViewMaterials = ViewMaterials()


VIEW_FAMILIES = ("room_views", "object_views", "street_views", "ground_views")


@dataclass(frozen=True)
class Mixture(Settings):
    paper: float = bounded_field(1.0, 0, 100)
    """The weight of the paper's independent albedo and shading."""
    shapes: float = bounded_field(0.0, 0, 100)
    """The weight of occluding 2-D shapes."""
    scenes: float = bounded_field(0.0, 0, 100)
    """The weight of path-traced rooms. They require the `render` extra."""
    renders: float = bounded_field(0.0, 0, 100)
    """The weight of tiles from your directory of renders with ground-truth albedo."""
    custom: float = bounded_field(0.0, 0, 100)
    """The weight of your custom generator."""
    sun: float = bounded_field(0.0, 0, 100, added=True)
    """The weight of flat ground with hard shadows, lit by sun and sky."""
    relit: float = bounded_field(0.0, 0, 100, added=True)
    """The weight of real tiles with the shadows of `sun` added. Their target is the albedo that the
    initial model predicts."""
    outdoors: float = bounded_field(0.0, 0, 100, added=True)
    """The weight of path-traced towns under sun, sky and haze. They require the `render` extra."""
    objects: float = bounded_field(0.0, 0, 100, added=True)
    """The weight of path-traced objects under one lamp. They require the `render` extra."""
    room_views: float = bounded_field(0.0, 0, 100, added=True)
    """The weight of whole views of furnished rooms. All views require the `render` extra."""
    object_views: float = bounded_field(0.0, 0, 100, added=True)
    """The weight of whole views of objects, on a table or a black background."""
    street_views: float = bounded_field(0.0, 0, 100, added=True)
    """The weight of whole views of towns."""
    ground_views: float = bounded_field(0.0, 0, 100, added=True)
    """The weight of whole views of the ground, with the shadows of objects."""
    replay: float = bounded_field(0.0, 0, 100, added=True)
    """The total weight of the generated families that the initial model was trained on. Their
    settings become the defaults, except sizes and those that need input files."""

    def check(self) -> None:
        if not any(self.to_dict().values()):
            raise InputError("paper and all other weights are 0; set at least one weight above 0")

    def get_view_weights(self) -> dict[str, float]:
        """Return the positive weights of the families of views."""
        return {k: weight for k, weight in self.to_dict().items() if weight and k in VIEW_FAMILIES}

    def get_tile_weights(self) -> dict[str, float]:
        """Return the positive weights of the other families, which store finished tiles."""
        return {k: w for k, w in self.to_dict().items() if w and k not in VIEW_FAMILIES}


@dataclass(frozen=True)
class ColourParadigm(Settings):
    spread: float = bounded_field(0.5, 0, 1)
    """Each channel of the light is (1 − spread) + spread·ξ, clipped to [0.1, 1.5]. The paper uses
    0.5."""
    prior: str | None = None
    """The file of a fitted illuminant prior. If it is set, the light is sampled from it instead."""


@dataclass(frozen=True)
class CameraEffects(Settings):
    blur: float = bounded_field(0.0, 0, 1)
    """The maximum blend weight of a 3×3 binomial blur."""
    noise: float = bounded_field(0.0, 0, 0.2)
    """The maximum standard deviation of the noise, in encoded values."""
    tone: float = bounded_field(0.0, 0, 1)
    """The maximum blend weight of an S-shaped tone curve."""
    exposure: float = bounded_field(0.0, 0, 1)
    """If it is greater than 0, tiles are auto-exposed with a random log gain of up to ± this value,
    and are clipped at 1."""
    jpeg: float = bounded_field(0.0, 0, 0.2)
    """The maximum quantisation step of the 8×8 discrete cosine transform."""
    in_albedo: bool = added_field(False)
    """Attribute noise, compression artefacts and the tone curve's contrast to the target albedo, so
    that the network does not predict them as shading."""


@dataclass(frozen=True)
class Paradigm(Settings):
    variant: Literal["base", "dark", "fragmented_albedo", "fragmented_shading"] = "base"
    """One of the paper's variants, which modify `albedo` or `shading`."""
    mixture: Mixture = Mixture()
    albedo: AlbedoParadigm = AlbedoParadigm()
    shading: ShadingParadigm = ShadingParadigm()
    bars: BarsParadigm = BarsParadigm()
    shapes: ShapesParadigm = ShapesParadigm()
    scenes: ScenesParadigm = ScenesParadigm()
    sun: SunParadigm = added_field(SunParadigm())
    relit: RelitParadigm = added_field(RelitParadigm())
    outdoors: OutdoorsParadigm = added_field(OutdoorsParadigm())
    objects: ObjectsParadigm = added_field(ObjectsParadigm())
    views: ViewsParadigm = added_field(ViewsParadigm())
    custom: str | None = None
    """Your generator of albedo and shading tiles, as `file.py:function` or `module:function`."""
    arguments: dict[str, Any] = added_field(Arguments())
    """Keyword arguments for `custom`. Each can be searched, and each value generates new shards."""
    colour: ColourParadigm = ColourParadigm()
    camera: CameraEffects = CameraEffects()
    dictionary_size: int = bounded_field(4000, 8, 1_000_000)
    """The number of samples in each dictionary, including the dictionary of real tiles."""
    seed: int = bounded_field(0, 0, 2**32 - 1)
    """The seed of the dictionaries."""

    def check(self) -> None:
        if self.mixture.custom and not self.custom:
            raise InputError(
                f"custom must name a generator, because mixture.custom is {self.mixture.custom:g}"
            )
        check_arguments(self.custom, self.arguments)

    def get_albedo_settings(self) -> AlbedoParadigm:
        """Return `albedo` with `variant` applied."""
        albedo = self.albedo
        if self.variant != "fragmented_albedo":
            return albedo
        return replace(_deepen_kd_tree(albedo), mondrian_cells=min(16, 2 * albedo.mondrian_cells))

    def get_shading_settings(self) -> ShadingParadigm:
        """Return `shading` with `variant` applied."""
        shading = self.shading
        if self.variant == "dark":
            return replace(shading, darkest=max(0.01, shading.darkest / 4))
        if self.variant == "fragmented_shading":
            return replace(_deepen_kd_tree(shading), masks=min(32, 4 * shading.masks))
        return shading


def _deepen_kd_tree[T: (AlbedoParadigm, ShadingParadigm)](settings: T) -> T:
    """Return a copy of `settings` whose kd trees have about 8 times as many cells."""
    return replace(
        settings,
        kd_depth=min(10, settings.kd_depth + 3),
        kd_min_pixels=max(16, settings.kd_min_pixels // 8),
    )
