"""The OpenEXR decoder, which selects the colour layer of a multi-layer or multi-part file."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ipd.errors import InputError
from ipd.images.formats import DecodedImage
from ipd.images.pixels import SRGB_TO_XYZ, check_image_size, fill_non_finite, to_linear, to_rgb
from ipd.images.profiles import ColourConverter, convert_from_primaries

LINEAR_SRGB_INTEROP_ID = "lin_rec709_scene"
_OCIO_CONFIG = "ocio://studio-config-latest"
"""OpenColorIO's built-in colour spaces, which do not depend on the variable OCIO."""
_XYZ_PRIMARIES = (1, 0, 0, 1, 0, 0)
_MAIN_LAYER_NAMES = ("", "rgb", "rgba", "combined", "beauty", "image", "color", "c", "main")
"""The names that renderers use for the final image, in order of priority."""
_CHANNEL_ALIASES = {"red": "r", "green": "g", "blue": "b"}


class _Layer(NamedTuple):
    name: str
    part_index: int
    channel_indices: tuple[int, ...]


def _list_rgb_layers(part_index: int, spec: Any) -> list[_Layer]:
    """Return the layers of one part that have red, green and blue channels."""
    indices_by_layer: dict[str, dict[str, int]] = {}
    for index, full_name in enumerate(spec.channelnames):
        prefix, _, channel = full_name.rpartition(".")
        layer_name = prefix or spec.get_string_attribute("name")
        channel = _CHANNEL_ALIASES.get(channel.lower(), channel.lower())
        indices_by_layer.setdefault(layer_name, {})[channel] = index
    return [
        _Layer(name, part_index, (indices["r"], indices["g"], indices["b"]))
        for name, indices in indices_by_layer.items()
        if indices.keys() >= {"r", "g", "b"}
    ]


def _select_main_layer(specs: list[Any]) -> _Layer:
    """Return the layer that holds the final image. `specs` has an ImageSpec for each part."""
    layers = [layer for index, spec in enumerate(specs) for layer in _list_rgb_layers(index, spec)]
    for name in _MAIN_LAYER_NAMES:
        if matches := [layer for layer in layers if layer.name.rpartition(".")[2].lower() == name]:
            layers = matches
            break
    if len(layers) == 1:
        return layers[0]
    if layers:
        names = ", ".join(layer.name for layer in layers)
        raise InputError(f"cannot choose among the RGB layers {names}. Save only one of them.")
    channel_names = specs[0].channelnames
    if len(channel_names) == 1 or (channel_names[0] == "Y" and "RY" not in channel_names):
        return _Layer("", 0, (0,))
    raise InputError(f"expected R, G and B channels, got {', '.join(channel_names)}")


def _convert_from_xyz(pixels: np.ndarray) -> np.ndarray:
    return to_linear(to_rgb(pixels) @ np.linalg.inv(SRGB_TO_XYZ).T.astype(np.float32))


def _convert_from_interop_id(pixels: np.ndarray, interop_id: str) -> np.ndarray:
    """Convert from a colour space that is named as the ASWF Color Interop Forum recommends."""
    import OpenImageIO as oiio

    name = interop_id.removeprefix("ocio:")
    source = oiio.ImageBuf(np.ascontiguousarray(to_rgb(pixels)))
    image = oiio.ImageBufAlgo.colorconvert(
        source, name, LINEAR_SRGB_INTEROP_ID, unpremult=False, colorconfig=_OCIO_CONFIG
    )
    if image.geterror() or name == "data":
        raise InputError(f"the colour space {interop_id!r} (colorInteropID) is not supported")
    return to_linear(image.get_pixels("float"))


def _select_converter(specs: list[Any]) -> ColourConverter:
    """Return the converter that the first of `specs` with a colour space attribute declares."""
    for spec in specs:
        interop_id = spec.get_string_attribute("colorInteropID")
        chromaticities = spec.getattribute("chromaticities")
        if interop_id in (LINEAR_SRGB_INTEROP_ID, "lin_rec709_display"):
            return to_linear
        if interop_id and not (interop_id == "unknown" and chromaticities):
            return functools.partial(_convert_from_interop_id, interop_id=interop_id)
        if chromaticities and np.allclose(chromaticities[:6], _XYZ_PRIMARIES):
            return _convert_from_xyz  # its white point, (1/3, 1/3), is not the image's neutral
        if chromaticities:
            return functools.partial(convert_from_primaries, chromaticities=chromaticities, curve=1)
    return to_linear


def _check_layout(spec: Any) -> None:
    if spec.deep:
        raise InputError("a deep EXR image is not supported. Flatten it.")
    if spec.get_string_attribute("textureformat") == "CubeFace Environment":
        raise InputError("a cube map is not supported. Save each face as an image.")
    check_image_size(spec.height, spec.width)
    check_image_size(spec.full_height, spec.full_width)


def decode_exr(path: Path) -> DecodedImage:
    """Decode the display window as linear floats. Pixels outside the data window are 0."""
    import OpenImageIO as oiio

    file = oiio.ImageInput.open(str(path))
    if not file:
        raise OSError(oiio.geterror())
    specs: list[Any] = []
    while file.seek_subimage(len(specs), 0):
        specs.append(file.spec())
    _, part_index, channel_indices = _select_main_layer(specs)
    spec, min_index, max_index = specs[part_index], min(channel_indices), max(channel_indices)
    _check_layout(spec)
    if any(str(spec.channelformat(index)) == "uint" for index in channel_indices):
        raise InputError("EXR channels of type uint are not supported, only half and float")
    pixels = file.read_image(part_index, 0, min_index, max_index + 1, "float")
    if pixels is None:
        raise OSError(file.geterror())
    pixels = fill_non_finite(pixels[..., np.subtract(channel_indices, min_index)], path)
    image = oiio.ImageBuf(np.ascontiguousarray(pixels))
    image.set_origin(spec.x, spec.y)
    # The first part's colour space is the default for the other parts.
    converter = _select_converter([spec, specs[0]])
    return DecodedImage(image.get_pixels("float", spec.roi_full), converter)
