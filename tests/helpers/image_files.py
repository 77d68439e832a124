"""Writers of camera and phone image formats, independent of the libraries that read them."""

import io
import struct
import zlib

import av
import numpy as np
import tifffile

CHROMATICITIES = {
    "sRGB": [(0.64, 0.33), (0.30, 0.60), (0.15, 0.06), (0.3127, 0.3290)],
    "Display P3": [(0.68, 0.32), (0.265, 0.69), (0.15, 0.06), (0.3127, 0.3290)],
    "Adobe RGB": [(0.64, 0.33), (0.21, 0.71), (0.15, 0.06), (0.3127, 0.3290)],
    "ProPhoto": [(0.7347, 0.2653), (0.1596, 0.8404), (0.0366, 0.0001), (0.3457, 0.3585)],
}
GAMMAS = {"sRGB": None, "Display P3": None, "Adobe RGB": 563 / 256, "ProPhoto": 1.8}
D50 = np.array([0.9642, 1.0, 0.8249])
BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
XYZ_TO_CAMERA = np.array(
    [[0.6722, -0.0635, -0.0963], [-0.4287, 1.246, 0.2028], [-0.0908, 0.2162, 0.5668]]
)
"""The matrix of a Canon EOS 5D Mark III."""
PRIMARIES = [[0.6, 0.05, 0.04], [0.05, 0.5, 0.06], [0.04, 0.06, 0.55]]
PATCHES = np.array([PRIMARIES, [[0.7, 0.4, 0.15], [0.2] * 3, [0.02] * 3]])
IMAGE = PATCHES.repeat(64, 0).repeat(64, 1).astype(np.float32)
"""A test chart in linear sRGB."""


def assert_matches_test_image(image, tolerance=0.015):
    assert image.shape == IMAGE.shape and image.dtype == np.float32
    assert np.abs(image[32::64, 32::64] - PATCHES).max() < tolerance


def split_channels(name, image):
    return {f"{name}{letter}": image[..., i].copy() for i, letter in enumerate("RGB")}


def insert_png_chunk(path, chunk_type, body, *, after_pixels=False):
    data, offset = path.read_bytes(), -12 if after_pixels else 33
    chunk = struct.pack(
        f">I4s{len(body)}sI", len(body), chunk_type, body, zlib.crc32(chunk_type + body)
    )
    path.write_bytes(data[:offset] + chunk + data[offset:])


def compute_rgb_to_d50(space):
    """Return the matrix from linear RGB in `space` to the ICC connection space (XYZ, D50)."""
    xyz = np.array([(x / y, 1, (1 - x - y) / y) for x, y in CHROMATICITIES[space]]).T
    rgb_to_xyz = xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3])
    gains = (BRADFORD @ D50) / (BRADFORD @ xyz[:, 3])
    return np.linalg.solve(BRADFORD, gains[:, None] * BRADFORD @ rgb_to_xyz)


def convert_primaries(space, linear_srgb):
    return linear_srgb @ np.linalg.solve(compute_rgb_to_d50(space), compute_rgb_to_d50("sRGB")).T


def encode_pixels(space, linear_srgb, dtype=np.uint8):
    linear = convert_primaries(space, linear_srgb).clip(0, 1)
    if GAMMAS[space]:
        encoded = linear ** (1 / GAMMAS[space])
    else:
        encoded = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return (encoded * np.iinfo(dtype).max).round().astype(dtype)


def _pack_fixed_point(numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def make_icc_profile(space):
    """Return a version 4 display profile with three primaries and one parametric curve."""
    if GAMMAS[space]:
        curve = b"para" + bytes(8) + _pack_fixed_point([GAMMAS[space]])
    else:
        parameters = [2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045]
        curve = b"para" + bytes(4) + b"\0\3\0\0" + _pack_fixed_point(parameters)
    tags = {b"wtpt": b"XYZ " + bytes(4) + _pack_fixed_point(D50)}
    for letter, primary in zip((b"r", b"g", b"b"), compute_rgb_to_d50(space).T, strict=True):
        tags |= {
            letter + b"XYZ": b"XYZ " + bytes(4) + _pack_fixed_point(primary),
            letter + b"TRC": curve,
        }
    return _pack_profile(b"\4\0\0\0mntrRGB XYZ ", tags)


def make_cmyk_profile():
    """Return a printer profile in which only K has an effect. It lowers L* from 100 to 0."""
    corners = bytes([255, 128, 128, 0, 128, 128]) * 8
    ramp = bytes(range(256))
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + _pack_fixed_point(np.eye(3).ravel())
    return _pack_profile(b"\2\0\0\0prtrCMYKLab ", {b"A2B0": table + ramp * 4 + corners + ramp * 3})


def _pack_profile(version_and_spaces, tags):
    table, offset = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, data in tags.items():
        table += name + struct.pack(">II", offset, len(data))
        offset += len(data)
    header = struct.pack(
        ">I4x16s12x4s28x", offset, version_and_spaces, b"acsp"
    ) + _pack_fixed_point(D50)
    return header.ljust(128, b"\0") + table + b"".join(tags.values())


def _pack_box(box_type, *parts):
    body = b"".join(parts)
    return struct.pack(">I", 8 + len(body)) + box_type + body


def _encode_frame(pixels, codec, bits):
    """Encode 8-bit `pixels` with FFmpeg. Return the frame and its MP4 decoder configuration."""
    with av.open(buffer := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream(codec, options={"crf": "4"})
        stream.cctx.height, stream.cctx.width = pixels.shape[:2]
        stream.cctx.pix_fmt = "yuv420p" if bits == 8 else f"yuv420p{bits}le"
        container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")) + stream.encode())
    with av.open(io.BytesIO(buffer.getvalue())) as container:
        return bytes(next(container.demux())), container.streams[0].codec_context.extradata


def write_heif(
    path, pixels, *, rotation_deg=0, profile=None, primaries=1, transfer=13, bits=8, crop_size=None
):
    """Write HEIC or AVIF, by suffix, with a tag for an anticlockwise rotation of `rotation_deg`."""
    brand, codec, item_type, config_type = {
        ".heic": (b"heic", "libx265", b"hvc1", b"hvcC"),
        ".avif": (b"avif", "libsvtav1", b"av01", b"av1C"),
    }[path.suffix.lower()]
    frame, decoder_config = _encode_frame(pixels, codec, bits)
    version_0 = bytes(4)
    properties = [
        _pack_box(config_type, decoder_config),
        _pack_box(b"ispe", version_0, struct.pack(">II", pixels.shape[1], pixels.shape[0])),
        _pack_box(b"pixi", version_0, bytes([3, bits, bits, bits])),
        _pack_box(b"colr", b"nclx", struct.pack(">HHHB", primaries, transfer, 6, 0)),
        *([_pack_box(b"colr", b"prof", profile)] if profile else []),
        *(
            [_pack_box(b"clap", struct.pack(">8I", crop_size[1], 1, crop_size[0], 1, 0, 1, 0, 1))]
            if crop_size
            else []
        ),
        _pack_box(b"irot", bytes([rotation_deg // 90])),
    ]
    indices = [
        index | 0x80 * (box[4:8] in (config_type, b"clap", b"irot"))  # 0x80 marks it essential
        for index, box in enumerate(properties, 1)
    ]
    associations = _pack_box(
        b"ipma", version_0, struct.pack(">IHB", 1, 1, len(indices)), bytes(indices)
    )

    def build_header(data_offset):
        return _pack_box(b"ftyp", brand, bytes(4), b"mif1", brand, b"miaf") + _pack_box(
            b"meta",
            version_0,
            _pack_box(b"hdlr", version_0, bytes(4), b"pict", bytes(13)),
            _pack_box(b"pitm", version_0, b"\0\1"),
            _pack_box(
                b"iloc",
                version_0,
                struct.pack(">BxHHHHII", 0x44, 1, 1, 0, 1, data_offset, len(frame)),
            ),
            _pack_box(
                b"iinf",
                version_0,
                b"\0\1",
                _pack_box(b"infe", b"\2\0\0\0\0\1\0\0", item_type, b"\0"),
            ),
            _pack_box(b"iprp", _pack_box(b"ipco", *properties), associations),
        )

    path.write_bytes(build_header(len(build_header(0)) + 8) + _pack_box(b"mdat", frame))


def _to_rationals(numbers):
    return [part for number in np.ravel(numbers) for part in (round(number * 10_000), 10_000)]


def write_dng(
    path,
    sensor,
    neutral,
    *,
    orientation=1,
    xyz_to_camera=XYZ_TO_CAMERA,
    raw_tags=(),
    edit_mosaic=np.asarray,
    **options,
):
    """Write linear camera RGB as a 14-bit Bayer mosaic, after a small black preview image.

    `edit_mosaic` maps the mosaic to the stored samples, and `options` are for `TiffWriter.write`.
    """
    black_level, white_level = 512, 16383
    rows, columns = np.indices(sensor.shape[:2])
    mosaic = (
        sensor[rows, columns, rows % 2 + columns % 2].clip(0, 1) * (white_level - black_level)
        + black_level
    )
    camera_tags = [
        (274, "H", 1, orientation),
        (50706, "B", 4, (1, 4, 0, 0)),
        (50708, "s", 0, "Synthetic camera"),
        (50728, "2I", 3, _to_rationals(neutral)),
    ]
    if xyz_to_camera is not None:
        camera_tags += [(50721, "2i", 9, _to_rationals(xyz_to_camera)), (50778, "H", 1, 21)]
    mosaic_tags = [
        (33421, "H", 2, (2, 2)),
        (33422, "B", 4, (0, 1, 1, 2)),
        (50714, "I", 1, black_level),
        (50717, "I", 1, white_level),
        *raw_tags,
    ]
    with tifffile.TiffWriter(path) as file:
        file.write(np.zeros((8, 12, 3), np.uint8), subfiletype=1, subifds=1, extratags=camera_tags)
        samples = edit_mosaic(mosaic.round().astype(np.uint16))
        file.write(samples, photometric="cfa", extratags=mosaic_tags, **options)
