"""Detects playing screens: image regions that are static in the scene while their content keeps changing.

The detector works on a downscaled grey image, whose pixels are called cells.
"""

import cv2
import numpy as np

from kod_proposals.core.array_types import AffineMatrix, BoolArray, Boxes, FloatArray, GreyImage, Ids, Matrix3, Scores
from kod_proposals.core.boxes import compute_areas, intersection_over_area, iou, warp_boxes
from kod_proposals.core.images import compute_box_scale, rescale_motion
from kod_proposals.core.matching import match_greedily
from kod_proposals.masks import MASK_SIZE
from kod_proposals.sensing.frames import Frame
from kod_proposals.tracking.tracks import APPEARANCE_DIM, FEATURES, TRACK_NUMBER_BITS, Tracks

GRID_SIDE_CELLS = 160  # The long side.

# Changes between two key frames.
CHANGE_THRESHOLD_GREY_LEVELS = 14
PATCH_SIDE_CELLS = 5  # A change counts only if it fills most of a patch, which a misaligned edge does not.
PATCH_FILL_THRESHOLD = 150  # Of 255.
EXPOSURE_SAMPLE_STRIDE_CELLS = 4

# The background is the cells outside the changed patches. Unless it is stable, as after a shake, no change counts.
MIN_BACKGROUND_FRACTION = 0.4
MAX_CHANGED_BACKGROUND_FRACTION = 0.04
BACKGROUND_NOISE_GREY_LEVELS = 1.5  # The tolerated mean difference, plus the contrast term below.
BACKGROUND_CONTRAST_WEIGHT = 0.25  # Multiplies the background's standard deviation.

# Counting each cell's changes.
CHANGE_COUNT_TIME_CONSTANT_S = 20.0  # Of the exponential decay.
CHANGE_COOLDOWN_S = 0.5  # Changes within this time count once, so a passing hand counts once or twice.
MIN_PLAYING_CHANGE_COUNT = 2.5

# Screens.
MIN_SCREEN_AREA_FRACTION = 0.01  # Of the frame.
MIN_SCREEN_FILL_FRACTION = 0.6  # The playing cells' fraction of the screen's box.
SCREEN_MATCH_IOU_THRESHOLD = 0.3  # Above this, a detection continues an earlier screen's track.
MIN_CONTENT_CONTAINED_FRACTION = 0.7  # A box is a screen's content if this fraction of it lies in the screen,
MAX_CONTENT_IOU = 0.6  # and its IoU with the screen is below this.

# Screens' tracks.
SCREEN_SCORE = 0.6
SCREEN_EPOCH_MODULUS = 2**30
_SCREEN_APPEARANCE = np.full(APPEARANCE_DIM, APPEARANCE_DIM**-0.5, np.float32)  # Independent of the content.


def are_screen_tracks(track_ids: Ids) -> BoolArray:
    """Return for each track id whether it is from a `ScreenDetector`."""
    return track_ids < 0


class ScreenDetector:
    """Gives each playing screen a track, since the proposer responds only to its changing content."""

    def __init__(self) -> None:
        self._previous_grey: GreyImage | None = None
        self._change_counts: FloatArray = np.zeros((0, 0), np.float32)
        self._cooldowns_s: FloatArray = np.zeros((0, 0), np.float32)
        self._residual_shift_cells: FloatArray = np.zeros(2)
        self._screen_ids: Ids = np.zeros(0, int)
        self._screen_boxes: Boxes = np.zeros((0, 4))
        self._detection_count = 0

    def apply_camera_motion(self, camera_motion: Matrix3) -> None:
        """Warp the screens' boxes from the previous frame to this one."""
        if len(self._screen_ids):
            self._screen_boxes = warp_boxes(self._screen_boxes, camera_motion)

    def process_key_frame(self, frame: Frame, motion: Matrix3, elapsed_s: float) -> None:
        """Detect the screens in `frame`. `motion` is the camera's in the `elapsed_s` since the previous key frame."""
        boxes = self._detect_screens(frame, motion, elapsed_s)
        # The track number is 0 and the epoch is negative, so these ids never collide with a tracker's.
        epochs = -(self._detection_count + 1 + np.arange(len(boxes)))
        ids = epochs << TRACK_NUMBER_BITS
        rows, previous_rows = match_greedily(iou(boxes, self._screen_boxes), SCREEN_MATCH_IOU_THRESHOLD)
        ids[rows] = self._screen_ids[previous_rows]
        self._screen_ids = ids
        self._screen_boxes = boxes
        self._detection_count = (self._detection_count + len(boxes)) % SCREEN_EPOCH_MODULUS

    def append_screen_tracks(self, tracks: Tracks, scores: Scores) -> tuple[Tracks, Scores]:
        """Return `tracks` and `scores`, followed by those of the screens."""
        screen_count = len(self._screen_ids)
        if not screen_count:
            return tracks, scores
        features = np.zeros((screen_count, len(FEATURES)), np.float32)
        features[:, [FEATURES.index("objectness"), FEATURES.index("support")]] = SCREEN_SCORE
        masks = np.ones((screen_count, MASK_SIZE, MASK_SIZE), bool)
        appearances = np.tile(_SCREEN_APPEARANCE, (screen_count, 1))
        screen_tracks = Tracks(
            self._screen_ids, self._screen_boxes, masks, features, appearances, np.ones(screen_count, bool)
        )
        return Tracks.concatenate([tracks, screen_tracks]), np.append(scores, np.full(screen_count, SCREEN_SCORE))

    def are_on_screen(self, boxes: Boxes) -> BoolArray:
        """Return for each box whether it is a part of a screen's content, and not that screen itself."""
        is_contained = intersection_over_area(boxes, self._screen_boxes) >= MIN_CONTENT_CONTAINED_FRACTION
        is_smaller = iou(boxes, self._screen_boxes) < MAX_CONTENT_IOU
        return np.any(is_contained & is_smaller, axis=1)

    def _detect_screens(self, frame: Frame, motion: Matrix3, elapsed_s: float) -> Boxes:
        """Update the change counts, and return the screens' boxes in the frame's pixels."""
        previous_grey = self._previous_grey
        grey = _to_grey_cells(frame)
        self._previous_grey = grey
        if previous_grey is None or previous_grey.shape != grey.shape:
            self._change_counts = np.zeros(grey.shape, np.float32)
            self._cooldowns_s = np.zeros(grey.shape, np.float32)
            return np.zeros((0, 4))
        box_scale = compute_box_scale(frame.image, grey)
        grid_motion = rescale_motion(motion, box_scale)
        self._warp_grids(grid_motion)
        is_counted = _find_changed_cells(previous_grey, grey, grid_motion) & (self._cooldowns_s <= 0)
        decay = np.float32(np.exp(-elapsed_s / CHANGE_COUNT_TIME_CONSTANT_S))
        self._change_counts = self._change_counts * decay + is_counted
        cooldowns_s = np.where(is_counted, np.float32(CHANGE_COOLDOWN_S), self._cooldowns_s)
        self._cooldowns_s = cooldowns_s - np.float32(elapsed_s)
        return _find_playing_boxes(self._change_counts) / box_scale

    def _warp_grids(self, grid_motion: AffineMatrix) -> None:
        """Warp the counts and cooldowns by an integer shift, to avoid blur. The residual is added to the next shift."""
        grid_size = self._change_counts.shape[::-1]
        centre = np.divide(grid_size, 2)
        shift = grid_motion @ (*centre, 1) - centre
        rounding = np.rint(shift + self._residual_shift_cells) - shift
        self._residual_shift_cells -= rounding
        rounded_motion = grid_motion.copy()
        rounded_motion[:, 2] += rounding
        self._change_counts = cv2.warpAffine(self._change_counts, rounded_motion, grid_size, flags=cv2.INTER_NEAREST)
        self._cooldowns_s = cv2.warpAffine(self._cooldowns_s, rounded_motion, grid_size, flags=cv2.INTER_NEAREST)


def _to_grey_cells(frame: Frame) -> GreyImage:
    long_side_px = max(frame.small.shape)
    grid_size = [max(PATCH_SIDE_CELLS, side * GRID_SIDE_CELLS // long_side_px) for side in frame.small.shape[1::-1]]
    return cv2.resize(cv2.cvtColor(frame.small, cv2.COLOR_BGR2GRAY), grid_size, interpolation=cv2.INTER_AREA)


def _find_playing_boxes(change_counts: FloatArray) -> Boxes:
    """Return the boxes, in cells, of the large and compact components of frequently changing cells."""
    is_playing = (change_counts >= MIN_PLAYING_CHANGE_COUNT).view(np.uint8)
    is_playing = cv2.morphologyEx(is_playing, cv2.MORPH_CLOSE, np.ones((PATCH_SIDE_CELLS, PATCH_SIDE_CELLS)))
    if not is_playing.any():
        return np.zeros((0, 4))
    component_statistics = cv2.connectedComponentsWithStats(is_playing)[2][1:].astype(float)
    boxes = component_statistics[:, :4]
    areas = component_statistics[:, 4]
    is_large = areas >= MIN_SCREEN_AREA_FRACTION * is_playing.size
    is_compact = areas >= MIN_SCREEN_FILL_FRACTION * compute_areas(boxes)
    return boxes[is_large & is_compact]


def _find_changed_cells(previous_grey: GreyImage, grey: GreyImage, grid_motion: AffineMatrix) -> BoolArray:
    """Return the cells that have changed by more than the camera's motion and the exposure explain."""
    predicted = cv2.warpAffine(
        previous_grey, grid_motion, grey.shape[::-1], dst=grey.copy(), borderMode=cv2.BORDER_TRANSPARENT
    )
    stride = EXPOSURE_SAMPLE_STRIDE_CELLS
    exposure_offset = float(np.median(predicted[::stride, ::stride] - grey[::stride, ::stride].astype(int)))
    compensated = cv2.add(grey, exposure_offset)

    # Compare with the range of each cell's neighbourhood, to tolerate a misalignment of one cell.
    neighbourhood = np.ones((3, 3))
    increases = cv2.subtract(compensated, cv2.dilate(predicted, neighbourhood))
    decreases = cv2.subtract(cv2.erode(predicted, neighbourhood), compensated)
    is_changed = (cv2.max(increases, decreases) > CHANGE_THRESHOLD_GREY_LEVELS).view(np.uint8)

    patch_size = (PATCH_SIDE_CELLS, PATCH_SIDE_CELLS)
    is_patch_centre = cv2.blur(is_changed * np.uint8(255), patch_size) > PATCH_FILL_THRESHOLD
    is_background = cv2.dilate(is_patch_centre.view(np.uint8), np.ones(patch_size)) == 0
    if not _is_background_stable(is_background, is_changed, predicted, compensated):
        return np.zeros(grey.shape, bool)
    return ~is_background


def _is_background_stable(
    is_background: BoolArray, is_changed: GreyImage, predicted: GreyImage, compensated: GreyImage
) -> bool:
    if is_background.mean() <= MIN_BACKGROUND_FRACTION:
        return False
    if is_changed[is_background].mean() > MAX_CHANGED_BACKGROUND_FRACTION:
        return False
    # After a cut between two low-contrast images, few cells change much, but all change a little.
    mean_difference = cv2.absdiff(compensated, predicted)[is_background].mean()
    tolerance = BACKGROUND_NOISE_GREY_LEVELS + BACKGROUND_CONTRAST_WEIGHT * compensated[is_background].std()
    return bool(mean_difference <= tolerance)
