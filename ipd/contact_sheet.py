"""Contact sheets: grids of thumbnails for visual inspection.

Thumbnails and sheets are (H, W, 3) uint8 sRGB images.
"""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from ipd.images import rescale_image, to_srgb8
from ipd.images.exposure import choose_white_level
from ipd.inference.full_size import Decomposition

GAP_PX = 4
CAPTION_HEIGHT_PX = 24


def render_layer_thumbnails(
    photo: np.ndarray, decomposition: Decomposition, long_edge_px: int = 320
) -> list[np.ndarray]:
    """Return thumbnails of a linear `photo`, its albedo, its shading and, if present, its bars."""

    def render_thumbnail(layer: np.ndarray, min_white_level: float = 1) -> np.ndarray:
        thumbnail = rescale_image(layer, long_edge_px / max(photo.shape[:2]))
        white_level = min(float(np.percentile(thumbnail, 99)), choose_white_level(thumbnail))
        return to_srgb8(thumbnail, max(white_level, min_white_level))

    # The scale of shading is arbitrary, so it is always normalised. The other layers are only
    # scaled down, if they would otherwise clip.
    thumbnails = [render_thumbnail(photo), render_thumbnail(decomposition.albedo)]
    thumbnails.append(render_thumbnail(decomposition.shading, min_white_level=1e-6))
    if decomposition.bars is not None:
        thumbnails.append(render_thumbnail(decomposition.bars))
    return thumbnails


def add_caption_row(
    rows: list[list[np.ndarray]], captions: Sequence[str]
) -> list[list[np.ndarray]]:
    """Return `rows` preceded by a row that has one caption per column."""
    width_px = max(cell.shape[1] for row in rows for cell in row)
    cells = [np.full((CAPTION_HEIGHT_PX, width_px, 3), 255, np.uint8) for _ in captions]
    for cell, caption in zip(cells, captions, strict=True):
        cv2.putText(
            cell, caption, (2, 17), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (30, 30, 30), 1, cv2.LINE_AA
        )
    return [cells, *rows]


def make_contact_sheet(rows: Iterable[Sequence[np.ndarray]]) -> np.ndarray:
    """Arrange rows of thumbnails on a white background."""
    rows = list(rows)
    pitch_px = max(cell.shape[1] for row in rows for cell in row) + GAP_PX
    row_offsets_px = np.cumsum([0] + [max(len(cell) for cell in row) + GAP_PX for row in rows])
    height_px, width_px = row_offsets_px[-1] - GAP_PX, pitch_px * max(map(len, rows)) - GAP_PX
    sheet = np.full((height_px, width_px, 3), 255, np.uint8)
    for top, row in zip(row_offsets_px, rows, strict=False):
        for column, cell in enumerate(row):
            left = column * pitch_px
            sheet[top : top + cell.shape[0], left : left + cell.shape[1]] = cell
    return sheet
