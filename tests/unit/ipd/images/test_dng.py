"""The levels, opcodes and compressions of DNG. Tests plant a distortion and recover from it."""

import struct

import numpy as np
import pytest
import tifffile

from ipd.errors import InputError
from ipd.images import read_image, read_sensor_image, read_sensor_matrix
from tests.helpers.image_files import IMAGE, XYZ_TO_CAMERA, assert_matches_test_image, write_dng

HEIGHT, WIDTH = IMAGE.shape[:2]
NEUTRAL = [0.7, 1, 0.4]
OPCODE_LIST_2, OPCODE_LIST_3 = 51009, 51022
CORNER_GAINS = 1 + np.random.default_rng(0).random((2, 2, 3))
Y, X = (np.indices((HEIGHT, WIDTH))[..., None] + 0.5) / np.reshape([HEIGHT, WIDTH], (2, 1, 1, 1))
GAINS = (1 - Y) * ((1 - X) * CORNER_GAINS[0, 0] + X * CORNER_GAINS[0, 1]) + Y * (
    (1 - X) * CORNER_GAINS[1, 0] + X * CORNER_GAINS[1, 1]
)


def create_opcode_tag(tag_code, opcode_id, *parameter_blocks, flags=0):
    data = struct.pack(">I", len(parameter_blocks)) + b"".join(
        struct.pack(">4I", opcode_id, 0x01030000, flags, len(block)) + block
        for block in parameter_blocks
    )
    return (tag_code, 7, len(data), data)


def pack_gain_map(corner_gains, top=0, left=0, pitch=1):
    plane_count = corner_gains.shape[2]
    area = struct.pack(">8I", top, left, HEIGHT, WIDTH, 0, plane_count, pitch, pitch)
    grid = struct.pack(">2I4dI", 2, 2, 1, 1, 0, 0, plane_count)
    return area + grid + corner_gains.astype(">f4").tobytes()


BAYER_GAIN_MAPS = create_opcode_tag(
    OPCODE_LIST_2,
    9,
    *(pack_gain_map(CORNER_GAINS[..., [y + x]], y, x, 2) for y in (0, 1) for x in (0, 1)),
    flags=1,
)
SQUARED_RADIUS = (((Y - 0.5) * HEIGHT) ** 2 + ((X - 0.5) * WIDTH) ** 2) / (64**2 + 96**2)
SQUARE_POLYNOMIAL = struct.pack(">9I3d", 0, 0, HEIGHT, WIDTH, 0, 3, 1, 1, 2, 0, 0, 1)
DISTORTIONS = {
    "GainMap": (IMAGE / GAINS, {"raw_tags": [BAYER_GAIN_MAPS]}),
    "GainMap in lossless JPEG": (
        IMAGE / GAINS,
        {
            "raw_tags": [BAYER_GAIN_MAPS],
            "compression": "jpeg",
            "compressionargs": {"lossless": True, "bitspersample": 16},
            "bitspersample": 16,
            "tile": (64, 64),
        },
    ),
    "GainMap in an active area": (
        IMAGE / GAINS,
        {
            "raw_tags": [BAYER_GAIN_MAPS, (50829, "I", 4, (4, 6, HEIGHT + 4, WIDTH + 6))],
            "edit_mosaic": lambda mosaic: np.pad(mosaic, ((4, 2), (6, 2))),
        },
    ),
    "GainMap after demosaicing": (
        IMAGE / GAINS,
        {"raw_tags": [create_opcode_tag(OPCODE_LIST_3, 9, pack_gain_map(CORNER_GAINS))]},
    ),
    "FixVignetteRadial": (
        IMAGE / (1 + 0.8 * SQUARED_RADIUS + 0.3 * SQUARED_RADIUS**2),
        {
            "raw_tags": [
                create_opcode_tag(OPCODE_LIST_3, 3, struct.pack(">7d", 0.8, 0.3, 0, 0, 0, 0.5, 0.5))
            ]
        },
    ),
    "MapPolynomial": (
        IMAGE**0.5,
        {"raw_tags": [create_opcode_tag(OPCODE_LIST_2, 8, SQUARE_POLYNOMIAL)]},
    ),
    "JPEG XL": (IMAGE, {"compression": 52546}),
    "JPEG XL with interleaved fields and a linearization table": (
        IMAGE,
        {
            "compression": 52546,
            "raw_tags": [
                (50975, "H", 1, 2),
                (52547, "H", 1, 2),
                (50712, "H", 8192, tuple(range(0, 16384, 2))),
            ],
            "edit_mosaic": lambda mosaic: np.block(
                [[mosaic[y::2, x::2] // 2 for x in (0, 1)] for y in (0, 1)]
            ),
        },
    ),
}


@pytest.mark.parametrize("name", DISTORTIONS)
def test_file_decodes_like_an_undistorted_one(tmp_path, name):
    sensor, options = DISTORTIONS[name]
    write_dng(path := tmp_path / "a.dng", sensor, NEUTRAL, orientation=8, **options)
    write_dng(reference_path := tmp_path / "reference.dng", IMAGE, NEUTRAL, orientation=8)
    assert_matches_test_image(np.rot90(read_sensor_image(path), -1), 0.003)
    assert np.abs(read_image(path) - read_image(reference_path))[32::64, 32::64].max() < 0.006
    assert np.linalg.inv(read_sensor_matrix(path)) == pytest.approx(XYZ_TO_CAMERA, abs=1e-3)


def test_demosaiced_jpeg_xl_dng_is_read(tmp_path):
    matrix = [part for value in XYZ_TO_CAMERA.ravel() for part in (round(value * 10_000), 10_000)]
    tifffile.imwrite(
        path := tmp_path / "a.dng",
        (IMAGE * 65535).astype(np.uint16),
        byteorder=">",
        photometric="linear_raw",
        planarconfig="contig",
        extrasamples=False,
        compression=52546,
        extratags=[(50706, "B", 4, (1, 7, 0, 0)), (50721, "2i", 9, matrix)],
    )
    assert_matches_test_image(read_sensor_image(path), 0.001)


def test_mandatory_opcode_that_is_not_supported_is_rejected(tmp_path):
    path = tmp_path / "a.dng"
    write_dng(path, IMAGE, NEUTRAL, raw_tags=[create_opcode_tag(OPCODE_LIST_2, 12, bytes(36))])
    with pytest.raises(InputError, match="opcode ScalePerRow in OpcodeList2 is not supported"):
        read_image(path)


def test_brightest_pixel_is_not_stretched_to_white(tmp_path):
    write_dng(path := tmp_path / "a.dng", IMAGE * (0.8 / 0.7), [1, 1, 1])
    assert_matches_test_image(read_sensor_image(path) * np.float32(0.7 / 0.8), 0.001)


def test_saturation_level_that_the_camera_reports_is_white(tmp_path):
    linear_response_limit = (50734, "2I", 1, (85, 100))
    sensor = np.full(IMAGE.shape, 0.85)
    write_dng(path := tmp_path / "a.dng", sensor, NEUTRAL, raw_tags=[linear_response_limit])
    assert read_image(path)[64, 64] == pytest.approx([1, 1, 1], abs=0.002)
    assert read_sensor_image(path)[64, 64] == pytest.approx([1, 1, 1], abs=0.002)
