"""The parts of DNG that LibRaw lacks: JPEG XL compression, and the opcodes that change values.

A file that uses them is rewritten in memory as an uncompressed DNG with linear values. Section and
tag names are those of Adobe's DNG specification 1.7.
"""

import io
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ipd.errors import InputError
from ipd.images.tiff import open_tiff, read_page_samples, read_tag_numbers

_RAW_PHOTOMETRICS = (32803, 34892)  # CFA and LinearRaw
_LOSSY_JPEG_COMPRESSION, _JPEG_XL_COMPRESSION = 34892, 52546
_OPCODE_TAGS_BY_STAGE = {1: 51008, 2: 51009, 3: 51022}
"""Stage 1 has the stored values, stage 2 the linear ones, and stage 3 the demosaiced ones."""
_OPCODE_NAMES = {
    **{3: "FixVignetteRadial", 7: "MapTable", 8: "MapPolynomial", 9: "GainMap"},
    **{10: "DeltaPerRow", 11: "DeltaPerColumn", 12: "ScalePerRow", 13: "ScalePerColumn"},
}
_GEOMETRIC_OPCODE_IDS = (1, 2, 4, 5, 6, 14)
"""Opcodes that warp, crop or replace defective pixels. They do not change colours."""
_SUPPORTED_STAGES = {"FixVignetteRadial": (2, 3), "GainMap": (2, 3), "MapPolynomial": (2,)}
_CAMERA_TAG_CODES = (
    *(271, 272, 274, 50708),  # make, model, orientation and unique model
    *range(50721, 50730),  # colour, calibration and reduction matrices, and white balance
    *(50778, 50779, 50964, 50965),  # calibration illuminants and forward matrices
)
_CFA_SIZE_TAG, _CFA_PATTERN_TAG = 33421, 33422
_MOSAIC_TAG_CODES = (_CFA_SIZE_TAG, _CFA_PATTERN_TAG, 50710, 50711)
_DNG_VERSION_TAG, _WHITE_LEVEL_TAG = 50706, 50717
_INTERLEAVE_TAGS_BY_AXIS = (50975, 52547)
_AREA_FORMAT = struct.Struct(">8I")


class _Opcode(NamedTuple):
    name: str
    stage: int
    parameters: bytes


def _read_opcodes(page: Any) -> Iterator[_Opcode]:
    """Yield the opcodes to apply. Raise InputError for a mandatory one that is not supported."""
    for stage, tag_code in _OPCODE_TAGS_BY_STAGE.items():
        stream = io.BytesIO(page.tags.valueof(tag_code, b""))
        for _ in range(int.from_bytes(stream.read(4))):
            opcode_id, flags, byte_count = struct.unpack(">I4xII", stream.read(16))
            name, parameters = _OPCODE_NAMES.get(opcode_id, str(opcode_id)), stream.read(byte_count)
            is_optional = flags & 1
            if stage in _SUPPORTED_STAGES.get(name, ()):
                yield _Opcode(name, stage, parameters)
            elif not is_optional and opcode_id not in _GEOMETRIC_OPCODE_IDS:
                raise InputError(f"the DNG opcode {name} in OpcodeList{stage} is not supported")


def _tile_pattern(pattern: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Repeat `pattern` along its first two axes to `size` (H, W)."""
    return pattern[np.arange(size[0]) % len(pattern)][:, np.arange(size[1]) % pattern.shape[1]]


def _read_linear_values(page: Any) -> np.ndarray:
    """Return the active area as (H, W, C) float32, where 0 is black and 1 is the white level."""
    samples = read_page_samples(page)
    is_float = samples.dtype.kind == "f"
    for axis, tag_code in enumerate(_INTERLEAVE_TAGS_BY_AXIS):
        if (factor := page.tags.valueof(tag_code, 1)) > 1:
            stored_order = np.argsort(np.arange(samples.shape[axis]) % factor, kind="stable")
            samples = samples.take(np.argsort(stored_order), axis)
    active_area = read_tag_numbers(page, "ActiveArea", (0, 0, *samples.shape[:2]))
    top, left, bottom, right = active_area.astype(int)
    samples = samples[top:bottom, left:right]
    table = read_tag_numbers(page, "LinearizationTable").astype(np.float32)
    values = table.take(samples, mode="clip") if table.size else samples.astype(np.float32)

    pattern_size = read_tag_numbers(page, "BlackLevelRepeatDim", (1, 1)).astype(int)
    pattern = read_tag_numbers(page, "BlackLevel", 0).astype(np.float32)
    black = _tile_pattern(pattern.reshape(*pattern_size, -1), values.shape)
    black += read_tag_numbers(page, "BlackLevelDeltaV", 0)[:, None, None]
    black += read_tag_numbers(page, "BlackLevelDeltaH", 0)[:, None]
    white = read_tag_numbers(page, "WhiteLevel", 1 if is_float else 2**page.bitspersample - 1)
    values -= black
    values /= white - black.max(axis=(0, 1))
    if is_float:  # an HDR merge can exceed its white level
        values /= max(1, values.max())
    return values.clip(0, 1, out=values)


def _parse_area(parameters: bytes, size: tuple[int, ...]) -> tuple[slice, slice, range]:
    """Return the rows, columns and planes that an opcode applies to. An empty area means all."""
    top, left, bottom, right, plane, count, row_pitch, column_pitch = _AREA_FORMAT.unpack_from(
        parameters
    )
    rows = slice(top, bottom or size[0], row_pitch)
    return rows, slice(left, right or size[1], column_pitch), range(plane, min(plane + count, 4))


def _compute_interpolation_matrix(
    indices: slice, length: int, origin: float, spacing: float, point_count: int
) -> np.ndarray:
    """Return the linear weights of a gain map's points along one axis, for each pixel index."""
    positions = ((np.arange(length)[indices] + 0.5) / length - origin) / (spacing or 1)
    distances = np.abs(positions.clip(0, point_count - 1)[:, None] - np.arange(point_count))
    return (1 - distances).clip(0).astype(np.float32)


def _apply_gain_map(
    values: np.ndarray, parameters: bytes, mosaic_colours: np.ndarray | None
) -> None:
    """Multiply `values` by a GainMap.

    Args:
        values: The linear values, which are modified.
        parameters: The opcode's parameters.
        mosaic_colours: If the map is for demosaiced planes but `values` is a mosaic, the plane
            index of each pixel. A smooth gain commutes with demosaicing.
    """
    rows, columns, planes = _parse_area(parameters, values.shape)
    header = struct.Struct(">2I4dI")
    row_count, column_count, row_spacing, column_spacing, top, left, plane_count = (
        header.unpack_from(parameters, _AREA_FORMAT.size)
    )
    points = np.frombuffer(parameters, ">f4", offset=_AREA_FORMAT.size + header.size)
    gain_map = points.reshape(row_count, column_count, plane_count)
    height, width = values.shape[:2]
    vertical = _compute_interpolation_matrix(rows, height, top, row_spacing, row_count)
    horizontal = _compute_interpolation_matrix(columns, width, left, column_spacing, column_count)
    for plane in planes:
        gains = vertical @ gain_map[..., min(plane, plane_count - 1)] @ horizontal.T
        if mosaic_colours is not None:
            values[rows, columns, 0] *= np.where(mosaic_colours[rows, columns] == plane, gains, 1)
        elif plane < values.shape[2]:
            values[rows, columns, plane] *= gains


def _apply_polynomial(values: np.ndarray, parameters: bytes) -> None:
    rows, columns, planes = _parse_area(parameters, values.shape)
    coefficients = np.frombuffer(parameters, ">f8", offset=_AREA_FORMAT.size + 4)
    area = values[rows, columns, planes.start : planes.stop]
    area[:] = np.polyval(coefficients[::-1].astype(np.float32), area)


def _correct_vignetting(values: np.ndarray, parameters: bytes) -> None:
    *coefficients, centre_x, centre_y = struct.unpack(">7d", parameters)
    y, x = (
        np.square(np.arange(length, dtype=np.float32) - centre * (length - 1))
        for length, centre in zip(values.shape, (centre_y, centre_x), strict=False)
    )
    squared_radius = (y[:, None] + x) / (y.max() + x.max())
    values *= np.polyval(np.array([*coefficients[::-1], 1], np.float32), squared_radius)[..., None]


def _apply_opcode(values: np.ndarray, opcode: _Opcode, page: Any) -> None:
    if opcode.name == "MapPolynomial":
        _apply_polynomial(values, opcode.parameters)
    elif opcode.name == "FixVignetteRadial":
        _correct_vignetting(values, opcode.parameters)
    elif opcode.stage == 3 and _CFA_PATTERN_TAG in page.tags:
        pattern = read_tag_numbers(page, _CFA_PATTERN_TAG).astype(np.uint8)
        pattern = pattern.reshape(page.tags.valueof(_CFA_SIZE_TAG))
        _apply_gain_map(values, opcode.parameters, _tile_pattern(pattern, values.shape))
    else:
        _apply_gain_map(values, opcode.parameters, None)
    values.clip(0, 1, out=values)


def _copy_tags(page: Any, tag_codes: tuple[int, ...]) -> list[tuple]:
    # The bytes from `astuple` would be written with twice the count for rational tags.
    return [
        (tag.code, tag.dtype, tag.count, tag.value) if tag.dataformat[0] == "2" else tag.astuple()
        for tag in page.tags
        if tag.code in tag_codes
    ]


def _encode_dng(values: np.ndarray, first_page: Any, raw_page: Any) -> bytes:
    """Return a 16-bit DNG of `values`, with the colour and mosaic tags of the original's pages."""
    import tifffile

    tags = _copy_tags(first_page, _CAMERA_TAG_CODES) + _copy_tags(raw_page, _MOSAIC_TAG_CODES)
    plane_count = values.shape[2]
    tags += [
        (_DNG_VERSION_TAG, "B", 4, (1, 4, 0, 0)),
        (_WHITE_LEVEL_TAG, "H", plane_count, (65535,) * plane_count),
    ]
    tifffile.imwrite(
        buffer := io.BytesIO(),
        (values * 65535 + 0.5).astype(np.uint16).squeeze(),
        byteorder=first_page.parent.byteorder,
        photometric=raw_page.photometric,
        planarconfig="contig" if plane_count > 1 else None,
        extrasamples=False,
        extratags=tags,
        metadata=None,
    )
    return buffer.getvalue()


def prepare_dng(data: bytes) -> bytes:
    """Return a DNG file that LibRaw reads correctly: `data` itself, or a rewritten copy.

    Raises:
        InputError: The file has a mandatory opcode that is not supported.
    """
    with open_tiff(data) as pages:
        raw_pages = (page for page in pages if page.photometric in _RAW_PHOTOMETRICS)
        if (page := next((page for page in raw_pages if not page.subfiletype), None)) is None:
            return data
        opcodes = list(_read_opcodes(page))
        is_lossy = page.compression == _LOSSY_JPEG_COMPRESSION
        names_applied_by_libraw = {"MapPolynomial"} if is_lossy else set()
        has_unapplied_opcodes = bool({opcode.name for opcode in opcodes} - names_applied_by_libraw)
        if page.compression != _JPEG_XL_COMPRESSION and not has_unapplied_opcodes:
            return data
        values = _read_linear_values(page)
        for opcode in opcodes:
            _apply_opcode(values, opcode, page)
        return _encode_dng(values, pages[0], page)
