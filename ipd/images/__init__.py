"""Reading, writing and resizing images.

Unless a function states otherwise, an image is an (H, W, 3) float32 array in linear sRGB. Its
values are non-negative, and 1 is white. They can exceed 1.
"""

from ipd.images.formats import SUPPORTED_FORMATS
from ipd.images.listing import expand_image_paths, list_images
from ipd.images.pixels import (
    GAMMA,
    SRGB_TO_XYZ,
    compute_max_channel,
    linear_to_srgb,
    rescale_image,
    resize_image,
    split_into_strips,
    srgb_to_linear,
    to_linear,
    to_srgb8,
)
from ipd.images.raw import is_raw_file
from ipd.images.reading import (
    SUFFIXES,
    read_image,
    read_pillow_image,
    read_sensor_image,
    read_sensor_matrix,
)
from ipd.images.writing import write_image

__all__ = [
    "GAMMA",
    "SRGB_TO_XYZ",
    "SUFFIXES",
    "SUPPORTED_FORMATS",
    "compute_max_channel",
    "expand_image_paths",
    "is_raw_file",
    "linear_to_srgb",
    "list_images",
    "read_image",
    "read_pillow_image",
    "read_sensor_image",
    "read_sensor_matrix",
    "rescale_image",
    "resize_image",
    "split_into_strips",
    "srgb_to_linear",
    "to_linear",
    "to_srgb8",
    "write_image",
]
