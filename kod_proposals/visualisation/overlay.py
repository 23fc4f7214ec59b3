"""Debug images: the visible candidates on a frame, a contact sheet of crops, and a saliency heat map."""

import colorsys

import cv2
import numpy as np

from kod_proposals.codecs.image import decode_image
from kod_proposals.core.array_types import BgrImage, FloatArray
from kod_proposals.core.boxes import non_max_suppression
from kod_proposals.masks import find_contours
from kod_proposals.observation.observations import VisibleCandidates

MAX_DRAWN_CANDIDATE_COUNT = 40
NMS_IOU_THRESHOLD = 0.5
REFERENCE_IMAGE_SIDE_PX = 800  # Lines and text are scaled up in a larger image.
HUE_STEP = 0.618  # The golden ratio gives consecutive ids distant hues.
TILE_SIDE_PX = 120
SHEET_ROW_COUNT = 4
SHEET_COLUMN_COUNT = 8
FONT = cv2.FONT_HERSHEY_SIMPLEX
FONT_SCALE = 0.4


def get_candidate_colour(candidate_id: int) -> list[float]:
    """Return a colour that depends only on `candidate_id`, as blue, green and red from 0 to 255."""
    return [255 * channel for channel in colorsys.hsv_to_rgb(candidate_id * HUE_STEP % 1, 0.8, 1)]


def select_candidates_to_draw(visible: VisibleCandidates, min_score: float) -> VisibleCandidates:
    """Apply `min_score` and non-maximum suppression. The best candidates come last, so they are drawn on top."""
    visible = visible[visible.scores >= min_score]
    indices = non_max_suppression(visible.boxes, visible.scores, NMS_IOU_THRESHOLD, MAX_DRAWN_CANDIDATE_COUNT)
    return visible[indices[::-1]]


def draw_candidates(image: BgrImage, visible: VisibleCandidates, labels: list[str]) -> BgrImage:
    """Return a copy of `image` with each candidate's contour and label. The boxes are in pixels of `image`."""
    canvas = image.copy()
    scale = max(1.0, max(image.shape) / REFERENCE_IMAGE_SIDE_PX)
    for row, label in enumerate(labels):
        colour = get_candidate_colour(int(visible.ids[row]))
        cv2.polylines(canvas, find_contours(visible.masks[row], visible.boxes[row]), True, colour, round(2 * scale))
        x, y = np.rint(visible.boxes[row, :2]).astype(int).tolist()
        (text_width, text_height), _ = cv2.getTextSize(label, FONT, FONT_SCALE * scale, round(scale))
        cv2.rectangle(canvas, (x, y, text_width + 4, text_height + 4), colour, cv2.FILLED)
        cv2.putText(canvas, label, (x + 2, y + text_height + 1), FONT, FONT_SCALE * scale, (0, 0, 0), round(scale))
    return canvas


def draw_contact_sheet(crops: list[tuple[str, bytes]]) -> BgrImage:
    """Return a grid of `crops`, given as pairs of a label and a JPEG. Crops that do not fit are omitted."""
    canvas = np.full((SHEET_ROW_COUNT * TILE_SIDE_PX, SHEET_COLUMN_COUNT * TILE_SIDE_PX, 3), 40, np.uint8)
    for index, (label, jpeg) in enumerate(crops[: SHEET_ROW_COUNT * SHEET_COLUMN_COUNT]):
        crop = decode_image(np.frombuffer(jpeg, np.uint8), "a crop")
        width, height = (max(1, side * (TILE_SIDE_PX - 20) // max(crop.shape)) for side in crop.shape[1::-1])
        row, column = divmod(index, SHEET_COLUMN_COUNT)
        top = row * TILE_SIDE_PX
        left = column * TILE_SIDE_PX
        tile = canvas[top : top + TILE_SIDE_PX, left : left + TILE_SIDE_PX]
        tile[18 : 18 + height, 2 : 2 + width] = cv2.resize(crop, (width, height), interpolation=cv2.INTER_AREA)
        cv2.putText(tile, label, (2, 13), FONT, FONT_SCALE, (255, 255, 255), 1)
    return canvas


def draw_heat_map(image: BgrImage, saliency: FloatArray) -> BgrImage:
    """Return `image` blended with a colour map of `saliency`, a 2D array of any size with values from 0 to 1."""
    levels = cv2.convertScaleAbs(cv2.resize(np.sqrt(saliency), image.shape[1::-1]), alpha=255)
    return cv2.addWeighted(image, 0.3, cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), 0.7, 0)
